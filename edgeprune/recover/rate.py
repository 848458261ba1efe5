"""Finds a learning rate by short trials. The best one varies tenfold with the model and the damage done."""

import math
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

from edgeprune.network import Network
from edgeprune.recover.hardware import answers_everywhere
from edgeprune.recover.objective import Lesson
from edgeprune.recover.training import Length, fit

RATES = (0.0013, 0.004, 0.012, 0.036, 0.1)
TRIAL_STEPS, FEWEST_TRIAL_STEPS = 24, 4
TRIAL_SHARE = 0.04  # The most of the time for each trial.
UNDERFIT_RATE = 0.025
LONG_RUN = 0.8  # A long training does best a little below the rate that wins a short one.


def best_rate(
    net: Network,
    lesson: Lesson,
    length: Length,
    loss: Callable[[Network], float],
    seed: int,
    masks: Mapping[str, Tensor] | None = None,
) -> float:
    """Climbs from the middle rate towards the one whose trial ends with the least `loss`."""
    steps = max(FEWEST_TRIAL_STEPS, min(TRIAL_STEPS, length.epochs * lesson.steps_per_epoch / 4))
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
    return _floored(RATES[index] * LONG_RUN, net, lesson)


def untried_rate(net: Network, lesson: Lesson) -> float:
    """For fine-tuning that has no time for trials."""
    return _floored(RATES[1] * (2 if answers_everywhere(net) else 1), net, lesson)


def _floored(rate: float, net: Network, lesson: Lesson) -> float:
    """A short trial cannot see what a network that only underfits will gain from moving far."""
    return max(rate, UNDERFIT_RATE / max(lesson.freedom(net), 1))
