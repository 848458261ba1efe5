"""Finds a learning rate by short trials. The best one varies tenfold with the model and the damage done."""

import math
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

from edgeprune.network import Network
from edgeprune.recover.hardware import answers_everywhere
from edgeprune.recover.objective import Lesson
from edgeprune.recover.training import Length, fit

RATE_STEP = 3
RATES = [0.012 * RATE_STEP**power for power in range(-2, 3)]
TRIAL_STEPS, FEWEST_TRIAL_STEPS = 24, 4
TRIAL_SHARE = 0.04  # The most of the time for each trial.
UNDERFIT_RATE, TAUGHT_RATE = 0.025, 0.032  # A teacher holds back overfitting, so its floor falls more slowly.
# A trial on a badly damaged classifier likes more than a training of this many steps does.
MAX_TAUGHT_RATE, LONG_STEPS = 0.02, 1000


def best_rate(
    net: Network,
    lesson: Lesson,
    length: Length,
    loss: Callable[[Network], float],
    seed: int,
    masks: Mapping[str, Tensor] | None = None,
) -> float:
    """Climbs from the middle rate towards the one whose trial ends with the least `loss`."""
    whole_steps = length.epochs * lesson.steps_per_epoch
    steps = max(FEWEST_TRIAL_STEPS, min(TRIAL_STEPS, whole_steps / 4))
    trial = Length(length.seconds * TRIAL_SHARE, steps / lesson.steps_per_epoch)

    @cache
    def result(index: int) -> float:
        return (
            loss(fit(net, lesson, trial, RATES[index], seed, masks)) if 0 <= index < len(RATES) else math.inf
        )

    index = len(RATES) // 2
    step = 1 if result(index + 1) < result(index) else -1
    while result(index + step) < result(index):
        index += step
    rate = RATES[index] * RATE_STEP ** _lowest_point(*map(result, (index - 1, index, index + 1)))
    if lesson.teacher and not answers_everywhere(net):
        rate = min(rate, MAX_TAUGHT_RATE * math.sqrt(max(LONG_STEPS / whole_steps, 1)))
    return _floored(rate, net, lesson)


def untried_rate(net: Network, lesson: Lesson) -> float:
    """For fine-tuning that has no time for trials."""
    return _floored(RATES[1] * (2 if answers_everywhere(net) else 1), net, lesson)


def _floored(rate: float, net: Network, lesson: Lesson) -> float:
    """A short trial cannot see what a network that only underfits will gain from moving far."""
    freedom = max(lesson.freedom(net), 1)
    return max(rate, TAUGHT_RATE / math.sqrt(freedom) if lesson.teacher else UNDERFIT_RATE / freedom)


def _lowest_point(before: float, middle: float, after: float) -> float:
    """Of the parabola through three losses, in steps from the middle one. A near tie so does not decide much."""
    bend = before - 2 * middle + after
    return (before - after) / bend / 2 if 0 < bend < math.inf else 0
