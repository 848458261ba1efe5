import numpy as np
import pytest

from edgeprune.harness.statistics import ROUNDS_FOR_A_VERDICT, percentile, sequential_median


@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy"])
def test_the_sequential_interval_rarely_ever_misses_though_read_after_every_round(draw):
    misses = 0
    for values in getattr(np.random.default_rng(0), draw)((300, 40)):
        looks = (sequential_median(values[:count]) for count in range(ROUNDS_FOR_A_VERDICT, 41))
        misses += any(not look.low <= 0 <= look.high for look in looks)
    assert 0 < misses <= 15


def test_no_bounds_until_there_are_enough_rounds():
    assert sequential_median([1.0] * 6).high is None
    assert sequential_median(range(7)).model_dump() == {"value": 3, "low": 0, "high": 6}
    assert percentile([[1.0, 2.0]], 50).high is None


def test_a_wild_round_is_outvoted():
    assert sequential_median([1.0] * 11 + [100.0]).high == 1


@pytest.mark.parametrize(("rank", "z"), [(50, 0), (90, 1.2816), (99, 2.3263)])
def test_percentile_intervals_cover_when_processes_differ(rank, z):
    random, truth = np.random.default_rng(0), np.exp(z * np.hypot(0.03, 0.05))
    covered = 0
    for _ in range(300):
        estimate = percentile(random.lognormal(0, 0.03, (10, 1)) * random.lognormal(0, 0.05, (10, 200)), rank)
        covered += estimate.low <= truth <= estimate.high
    assert covered >= 270


def test_more_samples_from_the_same_processes_do_not_narrow_the_interval():
    few, many = (percentile([[ms] * count for ms in (9, 10, 11)], 50) for count in (5, 5000))
    assert few == many
