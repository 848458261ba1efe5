"""Finds a learning rate by short trials. The best one varies tenfold with the model and the damage done."""

import math
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

from edgeprune.network import Network
from edgeprune.training.hardware import answers_everywhere
from edgeprune.training.loop import Length, fit
from edgeprune.training.objective import TrainingConfig

RATE_STEP = 3
RATES = [0.012 * RATE_STEP**power for power in range(-2, 3)]
TRIAL_STEPS, FEWEST_TRIAL_STEPS = 24, 4
TRIAL_FRACTION = 0.04  # The most of the time for each trial.
UNDERFIT_RATE, TAUGHT_RATE = 0.025, 0.032  # A teacher holds back overfitting, so its floor falls more slowly.
# A trial on a badly damaged classifier likes more than a training of this many steps does.
MAX_TAUGHT_RATE, LONG_STEPS = 0.02, 1000


def best_rate(
    net: Network,
    config: TrainingConfig,
    length: Length,
    loss: Callable[[Network], float],
    seed: int,
    masks: Mapping[str, Tensor] | None = None,
) -> float:
    """Climbs from the middle rate towards the one whose trial ends with the least `loss`."""
    whole_steps = length.epochs * config.steps_per_epoch
    steps = max(FEWEST_TRIAL_STEPS, min(TRIAL_STEPS, whole_steps / 4))
    trial = Length(length.seconds * TRIAL_FRACTION, steps / config.steps_per_epoch)

    @cache
    def result(index: int) -> float:
        return (
            loss(fit(net, config, trial, RATES[index], seed, masks).net)
            if 0 <= index < len(RATES)
            else math.inf
        )

    index = len(RATES) // 2
    step = 1 if result(index + 1) < result(index) else -1
    while result(index + step) < result(index):
        index += step
    rate = RATES[index] * RATE_STEP ** _lowest_point(*map(result, (index - 1, index, index + 1)))
    if config.teacher and not answers_everywhere(net):
        rate = min(rate, MAX_TAUGHT_RATE * math.sqrt(max(LONG_STEPS / whole_steps, 1)))
    return _floored(rate, net, config)


def fine_tuning_rate(
    net: Network,
    config: TrainingConfig,
    length: Length,
    loss: Callable[[Network], float],
    seed: int,
    masks: Mapping[str, Tensor] | None = None,
) -> float:
    """Run trials, unless time limits the training to so few steps that they would take over a tenth of them."""
    if math.isinf(length.seconds) or _length_factor(config) == 1:
        return best_rate(net, config, Length(epochs=config.expected_epochs), loss, seed, masks)
    return max(_gentle_rate(net), _floored(0, net, config) * _length_factor(config))


def rate_for_part(rate: float, net: Network, config: TrainingConfig, part: float) -> float:
    """Lower the rate of a whole training for a part of it that has a schedule of its own."""
    factor = _length_factor(config, part) / max(_length_factor(config), 1e-9)
    return max(rate * factor, min(rate, _gentle_rate(net)))


def _length_factor(config: TrainingConfig, part: float = 1) -> float:
    """Return sqrt(steps / LONG_STEPS), up to 1. A short training has no time to recover from moving far."""
    samples = part * config.expected_epochs * len(config.split)
    return math.sqrt(min(samples / (config.teacher or config).batch_size / config.processes / LONG_STEPS, 1))


def _gentle_rate(net: Network) -> float:
    return RATES[1] * (2 if answers_everywhere(net) else 1)


def _floored(rate: float, net: Network, config: TrainingConfig) -> float:
    """A short trial cannot see what a network that only underfits will gain from moving far."""
    capacity = max(config.capacity(net), 1)
    return max(rate, TAUGHT_RATE / math.sqrt(capacity) if config.teacher else UNDERFIT_RATE / capacity)


def _lowest_point(before: float, middle: float, after: float) -> float:
    """Of the parabola through three losses, in steps from the middle one. A near tie so does not decide much."""
    bend = before - 2 * middle + after
    return (before - after) / bend / 2 if 0 < bend < math.inf else 0
