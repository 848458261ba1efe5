"""The one training loop: fine-tuning, distillation, quantization-aware training and training from scratch."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edgeprune import clock, progress
from edgeprune.cache import Cache
from edgeprune.network.core import Network, clone
from edgeprune.network.store import StoredNetwork
from edgeprune.plan import Run
from edgeprune.training import distributed
from edgeprune.training.hardware import best_device
from edgeprune.training.objective import Objective, TrainingConfig
from edgeprune.training.optimizer import Soap
from edgeprune.training.sampling import training_batches
from edgeprune.training.stepping import Stepper

# The learning rate falls in this many equal phases. The clock decides only how many steps each phase has, so
# those counts are enough to repeat a training exactly.
PHASES = 20
WARM_UP_STEPS = 20
CHECKPOINT_SECONDS = 30.0

Masks = Mapping[str, Tensor] | None


class Length(NamedTuple):
    """Training ends when the seconds or the epochs run out, unless `steps` gives each phase's steps outright."""

    seconds: float = math.inf
    epochs: float = math.inf
    steps: tuple[int, ...] | None = None

    def part(self, fraction: float) -> "Length":
        return Length(self.seconds * fraction, self.epochs * fraction)

    @property
    def is_empty(self) -> bool:
        return min(self.seconds, self.epochs) <= 0 or self.steps == ()


class Trained(NamedTuple):
    net: StoredNetwork
    runs: tuple[Run, ...] = ()


def fit(
    net: Network,
    config: TrainingConfig,
    length: Length,
    rate: float,
    seed: int,
    masks: Masks = None,
    checkpoints: Cache | None = None,
) -> Trained:
    """Train a copy of `net`, in which masked weights stay 0.

    If `checkpoints` holds a stopped training, the rest of its schedule is run, with a fresh optimizer.
    """
    start = (checkpoints and checkpoints.get(Trained)) or Trained(net)
    if start.runs:
        progress.say("Carrying on from an earlier run.")
        left = math.prod(1 - len(run.steps) / PHASES for run in start.runs)
        length, rate = length.part(left), start.runs[0].learning_rate * left
    trained = distributed.together(_fit, start, config, length, rate, seed, masks, checkpoints=checkpoints)
    if checkpoints:
        checkpoints.drop()
    return trained


def replay(
    net: Network, config: TrainingConfig, runs: Sequence[Run], seed: int, masks: Masks = None
) -> Trained:
    """Repeat the training that `fit` recorded as `runs`."""
    trained = Trained(net)
    for run in runs:
        length = Length(steps=run.steps)
        trained = distributed.together(_fit, trained, config, length, run.learning_rate, seed, masks)
    return trained


def halfway(start: Network, trained: Network) -> Network:
    net = clone(trained)
    for name, weight in net.named_parameters():
        weight.data.lerp_(start.get_parameter(name).data, 0.5)
    return net


def _fit(
    start: Trained,
    config: TrainingConfig,
    length: Length,
    rate: float,
    seed: int,
    masks: Masks,
    checkpoints: Cache | None = None,
) -> Trained:
    started = clock.now()
    due = started + CHECKPOINT_SECONDS
    torch.manual_seed(seed)
    config = config._replace(first_batch=config.first_batch + sum(sum(run.steps) for run in start.runs))
    # A student keeps its BatchNorm statistics and has no dropout, like the teacher that it must match.
    objective = Objective(start.net, config).train(config.teacher is None)
    held = [
        (objective.net.get_parameter(name), mask.to(best_device())) for name, mask in (masks or {}).items()
    ]
    for weight, mask in held:
        weight.register_hook(mask.mul)

    def trained(steps: Sequence[int]) -> Trained:
        net = clone(start.net)
        net.load_state_dict(objective.net.state_dict())
        return Trained(net, (*start.runs, Run(learning_rate=rate, steps=tuple(steps))))

    def after_step(steps: Sequence[int]) -> None:
        nonlocal due
        for weight, mask in held:
            weight.data *= mask
        if checkpoints and len(steps) < PHASES and (now := clock.now()) > due:
            checkpoints.put(Trained, trained(steps))
            due = now + max(CHECKPOINT_SECONDS, 50 * (clock.now() - now))

    length = length._replace(seconds=max(length.seconds - (clock.now() - started), 1e-9))
    return trained(descend(objective, config, length, rate, seed, after_step))


@torch.enable_grad()
def descend(
    objective: nn.Module,
    config: TrainingConfig,
    length: Length,
    rate: float,
    seed: int,
    after_step: Callable[[Sequence[int]], None] = lambda steps: None,
) -> list[int]:
    """Train a module whose forward is an example's loss, and return the number of steps in each phase.

    `rate` is a fraction of each filter's size. It rises for 20 steps or a quarter of the phases, whichever ends
    first, and falls linearly to zero. No step waits for the device, so the host stays ahead of a GPU.
    """
    random, shared = np.random.default_rng(seed), config.processes > 1
    optimizer = Soap(weight for weight in objective.parameters() if weight.requires_grad)
    # The user's own loss may do something else at each step.
    stepper = Stepper(
        distributed.parallel(objective) if shared else objective, optimizer, not (shared or config.task.loss)
    )
    steps: list[int] = []
    with progress.bar("Training", 1) as report:
        for phase, batch in zip(_phases(length, config), training_batches(config, seed), strict=False):
            steps += [0] * (phase + 1 - len(steps))
            steps[phase] += 1
            done = (phase + 0.5) / PHASES
            warmth = min(max(sum(steps) / WARM_UP_STEPS, 4 * done), 1)
            example = config.example(batch, config.policy.draw(random, 1 - done))
            stepper.step(example, rate * warmth * (1 - done))
            after_step(steps)
            report(done)
    return steps


def _phases(length: Length, config: TrainingConfig) -> Iterator[int]:
    """Yield the phase of each step. Processes that train together go by the mean of their clocks."""
    if length.steps is not None:
        yield from np.repeat(np.arange(len(length.steps)), length.steps).tolist()
        return
    started, done = clock.now(), 0.0
    for step in itertools.count(1):
        yield int(done * PHASES)
        spent = (clock.now() - started) / length.seconds / config.processes
        spent = distributed.total(spent) if config.processes > 1 else spent
        if (done := max(step / (length.epochs * config.steps_per_epoch), spent)) >= 1:
            return
