"""The one training loop: fine-tuning, distillation, quantization-aware training and training from scratch."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edgeprune import progress
from edgeprune.data import Batch
from edgeprune.network.core import Network, clone
from edgeprune.recover import team
from edgeprune.recover.hardware import best_device, fast_dtype
from edgeprune.recover.objective import Lesson, Objective
from edgeprune.recover.optimizer import Soap

WARM_UP_STEPS = 20
CHECKPOINT_SECONDS = 30.0


class Length(NamedTuple):
    """Training ends at whichever comes first."""

    seconds: float = math.inf
    epochs: float = math.inf

    def part(self, share: float) -> "Length":
        return Length(self.seconds * share, self.epochs * share)


class Checkpoint(NamedTuple):
    """The rate falls in a straight line, so the rest of a training is `fit` with these."""

    net: Network
    length: Length
    rate: float


Keep = Callable[[Checkpoint], None]
Masks = Mapping[str, Tensor] | None


def fit(
    net: Network,
    lesson: Lesson,
    length: Length,
    rate: float,
    seed: int,
    masks: Masks = None,
    keep: Keep | None = None,
) -> Network:
    """A trained copy. Masked weights stay 0. `keep` is handed a checkpoint now and then."""
    return team.together(_fit, Checkpoint(net, length, rate), lesson, seed, masks, keep=keep)


def halfway(start: Network, trained: Network) -> Network:
    net = clone(trained)
    for name, weight in net.named_parameters():
        weight.data.lerp_(start.get_parameter(name).data, 0.5)
    return net


def _fit(start: Checkpoint, lesson: Lesson, seed: int, masks: Masks, keep: Keep | None = None) -> Network:
    started = time.monotonic()
    due = started + CHECKPOINT_SECONDS
    torch.manual_seed(seed)
    # A student keeps its BatchNorm statistics and has no dropout, like the teacher that it must match.
    objective = Objective(start.net, lesson).train(lesson.teacher is None)
    held = [
        (objective.net.get_parameter(name), mask.to(best_device())) for name, mask in (masks or {}).items()
    ]
    for weight, mask in held:
        weight.register_hook(mask.mul)

    def trained() -> Network:
        net = clone(start.net)
        net.load_state_dict(objective.net.state_dict())
        return net

    def after_step(left: float) -> None:
        nonlocal due
        for weight, mask in held:
            weight.data *= mask
        if keep and (now := time.monotonic()) > due:
            keep(Checkpoint(trained(), start.length.part(left), start.rate * left))
            due = now + max(CHECKPOINT_SECONDS, 50 * (time.monotonic() - now))

    seconds = max(start.length.seconds - (time.monotonic() - started), 1e-9)
    descend(objective, lesson, start.length._replace(seconds=seconds), start.rate, seed, after_step)
    return trained()


@torch.enable_grad()
def descend(
    objective: nn.Module,
    lesson: Lesson,
    length: Length,
    rate: float,
    seed: int,
    after_step: Callable[[float], None] = lambda left: None,
) -> None:
    """Train a module whose forward is a batch's loss. The rate, a share of each filter's size, falls to zero."""
    started, random, device = time.monotonic(), np.random.default_rng(seed), best_device()
    steps, shared = length.epochs * lesson.steps_per_epoch, lesson.processes > 1
    model = team.parallel(objective) if shared else objective
    optimizer = Soap(weight for weight in objective.parameters() if weight.requires_grad)
    scaler = torch.amp.GradScaler(device.type, enabled=fast_dtype(device) == torch.float16)
    done = 0.0
    with progress.bar("Training", 1) as report:
        for step, (indices, batch) in enumerate(_batches(lesson, random), 1):
            optimizer.param_groups[0]["lr"] = rate * min(1, step / min(WARM_UP_STEPS, steps / 4)) * (1 - done)
            optimizer.zero_grad()
            loss = model(indices, batch, lesson.views.draw(random, 1 - done))
            scaler.scale(loss).backward()
            news = [loss.item(), (time.monotonic() - started) / length.seconds / lesson.processes]
            summed, spent = team.total(news) if shared else news
            if math.isfinite(summed):
                scaler.step(optimizer)
                scaler.update()
            done = max(step / steps, spent)
            after_step(max(1 - done, 1e-9))
            if done >= 1:
                return
            report(done)


def _batches(lesson: Lesson, random: np.random.Generator) -> Iterator[tuple[np.ndarray, Batch]]:
    """This process's part of shuffled epochs without end. On a GPU the next batch is read while this one trains."""

    def epochs() -> Iterator[np.ndarray]:
        while True:  # Batches of even size, since BatchNorm cannot train on a last batch of one.
            for rows in np.array_split(random.permutation(len(lesson.split)), lesson.steps_per_epoch):
                enough = len(rows) >= 2 * lesson.processes
                yield rows[team.rank() :: lesson.processes] if enough else rows

    if best_device().type == "cpu":
        yield from ((indices, lesson.split.batch(indices)) for indices in epochs())
    with ThreadPoolExecutor(1) as reader:
        for (indices, ready), _ in pairwise(
            (rows, reader.submit(lesson.split.batch, rows)) for rows in epochs()
        ):
            yield indices, ready.result()
