import numpy as np
import pytest

from edgeprune.harness import Estimate
from edgeprune.studies.pairing import mean_of, verdict


@pytest.mark.parametrize(
    ("by_seed", "by_sample", "by_cell"), [(0, 0, 20), (0, 20, 5), (0.7, 10, 15), (3, 5, 5)]
)
def test_the_interval_covers_whichever_kind_of_chance_dominates(by_seed, by_sample, by_cell):
    random = np.random.default_rng(0)

    def covers():
        table = random.normal(0, by_seed, (3, 1)) + random.normal(0, by_sample, 500)
        found = mean_of(1 + table + random.normal(0, by_cell, (3, 500)))
        return found.low <= 1 <= found.high

    assert 0.92 <= np.mean([covers() for _ in range(1000)]) <= 0.99


def test_repeating_the_same_result_adds_no_confidence():
    once = np.random.default_rng(0).choice([-100.0, 0, 100], (1, 400), p=[0.03, 0.95, 0.02])
    assert mean_of(once.repeat(5, 0)).high == pytest.approx(mean_of(once).high)


def test_arms_that_never_disagree_tie_only_on_enough_samples():
    assert verdict(mean_of(np.zeros((3, 50))), 0.5) == "unresolved"
    assert verdict(mean_of(np.zeros((3, 2000))), 0.5) == "tie"


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.4, 0.4, "tie"),
        (0.1, 0.3, "tie"),
        (0.1, 2, "higher"),
        (-2, -0.1, "lower"),
        (-0.1, 0.6, "unresolved"),
    ],
)
def test_verdicts(low, high, expected):
    assert verdict(Estimate(value=(low + high) / 2, low=low, high=high), 0.5) == expected
