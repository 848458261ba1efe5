import math

import numpy as np
import pytest

from edgeprune.search.goals import MAX_STEP, AccuracyGoal, Measured, Move, SpeedGoal
from edgeprune.tasks import Drop


def point(speedup, points, error=0.1, abandoned=(), steps=0):
    return Measured(speedup, Drop(points, error, points, error, abandoned), steps)


def searched(goal, drop_at, trains):
    points = []
    for index in range(goal.max_rounds):
        parent, speedup = goal.next_move(points, index + 1 == goal.max_rounds, 500 * trains)
        start = 1 if parent is None else points[parent].speedup
        assert start <= speedup <= start * MAX_STEP**2  # Channels cannot be put back.
        steps = 500 * trains + (0 if parent is None else points[parent].steps)
        points.append(point(speedup, drop_at(speedup, index), steps=steps))
    return points


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_the_bracket_closes_on_any_rising_curve(seed, trains):
    random = np.random.default_rng(seed)
    allowed, limit, power = random.choice([0.5, 1, 5]), random.uniform(1.4, 5), random.uniform(1, 2.5)
    goal = AccuracyGoal(allowed)

    def drop_at(speedup, index):
        return allowed * ((speedup - 1) / (limit - 1)) ** power * 0.95 ** (index * trains)

    points = searched(goal, drop_at, trains)
    assert all(points[index].drop.points <= allowed for index in goal.ranked(points))
    assert math.log(points[goal.ranked(points)[0]].speedup) > 0.55 * math.log(limit)


@pytest.mark.parametrize("allowed", [0, 0.01, 1, 100])
def test_noise_and_ruin_never_rank_a_model_that_missed(allowed):
    for seed in range(50):
        random, goal = np.random.default_rng(seed), AccuracyGoal(allowed)
        points = searched(goal, lambda *_, random=random: random.choice([-3, 0, 0.5, 2, 90]), True)
        assert all(points[index].drop.points <= allowed for index in goal.ranked(points))


def test_a_model_with_its_margin_comes_before_a_faster_one_without():
    points = [point(2, 0.5, 0.3), point(3, 0.95, 0.3), point(4, 1.01, 0.3), point(0.9, 0, 0.3)]
    assert AccuracyGoal(1).ranked(points) == [0, 1]


def test_a_small_val_accepts_only_what_is_well_inside_the_goal():
    assert AccuracyGoal(1).ranked([point(2, 0.2, 2), point(3, 0.6, 2)]) == [0]


def test_a_model_that_abandons_a_class_is_a_miss():
    points = [point(2, 0.1, abandoned=((3, 24),))]
    assert AccuracyGoal(1).ranked(points) == [] and AccuracyGoal(30).ranked(points) == [0]
    assert AccuracyGoal(1).next_move(points, False, True).speedup < 2


def test_a_miss_is_kept_if_the_training_to_come_should_mend_it():
    goal, points = AccuracyGoal(1), [point(2, 1.3, steps=1)]
    assert goal.next_move(points, last=False, steps=2.2) == Move(0, 2)
    parent, speedup = goal.next_move(points, last=False, steps=20)
    assert parent == 0 and speedup > 2.3
    for last, steps in ((True, 2.2), (False, 0.5), (False, 0)):  # A last chance takes less risk.
        parent, speedup = goal.next_move(points, last, steps)
        assert parent is None and 1.4 < speedup <= 2


def test_a_speed_goal_takes_the_most_accurate_model_that_reaches_it():
    points = [point(1.5, 0), point(2.1, 3), point(2.5, 2)]
    assert SpeedGoal(2).ranked(points) == [2] and SpeedGoal(9).ranked(points) == [2]
    assert SpeedGoal(1.8).next_move(points, True, True).parent == 0


def test_a_miss_that_needs_the_later_rounds_too_is_trained_on():
    goal, points = AccuracyGoal(1), [point(2, 1.3, steps=1)]
    assert goal.next_move(points, last=False, steps=0.5).parent is None
    assert goal.next_move(points, last=False, steps=0.5, later=3) == Move(0, 2)


def test_the_first_aim_grows_with_the_training_to_come():
    aims = [AccuracyGoal(1).next_move([], False, steps, steps).speedup for steps in (1, 100, 500, 1e9)]
    assert 1 < aims[0] < aims[1] < aims[2] < aims[3] == MAX_STEP


def test_a_last_round_trains_on_a_model_that_lacks_only_its_margin():
    points = [point(1.9, 1.96, 0.2, steps=1), point(2.2, 1.95, 0.2, steps=8)]
    assert AccuracyGoal(2).next_move(points, last=True, steps=4) == Move(1, 2.2)
