import numpy as np
import pytest

from edgeprune.search import forecast
from edgeprune.search.drop import Drop
from edgeprune.search.forecast import MAX_STEP, MIN_STEP, holds, next_aim

SHARES = (0.2, 0.35, 1.0)


def aim(*seen, unmended=0.5):
    return next_aim([(ms, Drop(points, 0.3)) for ms, points in seen], 10, SHARES, 2, 1, unmended)


def test_an_early_round_is_credited_with_the_training_to_come():
    assert aim((4, 2.2))[0] == 0 and aim((4, 2.2))[1] < 4


@pytest.mark.parametrize("unmended", [0.97, 1, 1.3])
def test_training_that_has_mended_little_is_not_counted_on(unmended):
    start, ms = aim((4, 2.2), unmended=unmended)
    assert start is None and ms > 4


def test_a_cut_that_went_too_far_is_made_again_from_the_last_model_that_is_slow_enough():
    start, ms = aim((5, 1), (2.5, 4))
    assert start == 0 and 2.5 * MIN_STEP < ms < 5


@pytest.mark.parametrize("seed", range(50))
def test_more_loss_never_brings_a_deeper_cut_and_no_start_has_to_grow(seed):
    random = np.random.default_rng(seed)
    seen = [(random.uniform(1, 9), random.uniform(-2, 8)) for _ in range(random.integers(1, 3))]
    start, ms = aim(*seen)
    assert min(seen)[0] / MAX_STEP <= ms <= (10 if start is None else seen[start][0] * MIN_STEP)
    assert aim(*seen[:-1], (seen[-1][0], seen[-1][1] + 3))[1] >= ms / MIN_STEP


def test_the_last_round_trains_on_a_near_miss_unless_several_rounds_have_missed():
    near = (4, Drop(2.3, 0.4))
    assert next_aim([near], 10, (0.35, 1), 2, 1, 0.5) == (0, 4)
    assert next_aim([(4, Drop(1.8, 0.4))], 10, (0.35, 1), 2, 1, 0.5) == (0, 4)  # Nor does it cut further.
    assert next_aim([near, near], 10, (0.2, 0.2, 1), 2, 1, 0.5)[0] is None


def test_a_model_must_be_inside_the_goal_by_part_of_its_error():
    assert holds(Drop(1.9, 0.1), 2) and not holds(Drop(1.9, 0.5), 2)


def test_the_last_round_backs_off_further_when_there_is_nothing_to_fall_back_on(monkeypatch):
    safe, unsafe = ((9.9, 0.5), (2.5, 5)), ((2.4, 6), (2.5, 5))
    aims = aim(*safe), aim(*unsafe)
    monkeypatch.setattr(forecast, "LAST_RETREAT_POWER", 1)
    assert aims[0] == aim(*safe) and aims[1][1] > MIN_STEP * aim(*unsafe)[1]
