"""The one training loop: fine-tuning, distillation and training from scratch."""

import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgeprune import progress
from edgeprune.data import Batch
from edgeprune.network.core import Network, clone
from edgeprune.recover.hardware import best_device, fast_dtype
from edgeprune.recover.objective import Lesson, Objective
from edgeprune.recover.optimizer import Soap

WARM_UP_STEPS = 20


class Length(NamedTuple):
    """Training ends at whichever comes first."""

    seconds: float = math.inf
    epochs: float = math.inf

    def part(self, share: float) -> "Length":
        return Length(self.seconds * share, self.epochs * share)


@torch.enable_grad()
def fit(
    net: Network,
    lesson: Lesson,
    length: Length,
    rate: float,
    seed: int,
    masks: Mapping[str, Tensor] | None = None,
) -> Network:
    """A trained copy. The rate, a share of each filter's size, falls linearly to zero. Masked weights stay 0."""
    started = time.monotonic()
    steps = length.epochs * lesson.steps_per_epoch
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    # A student keeps its BatchNorm statistics and has no dropout, like the teacher that it must match.
    objective = Objective(net, lesson).train(lesson.teacher is None)
    optimizer, device = Soap(objective.parameters()), best_device()
    scaler = torch.amp.GradScaler(device.type, enabled=fast_dtype(device) == torch.float16)
    held = [(objective.net.get_parameter(name), mask.to(device)) for name, mask in (masks or {}).items()]
    for weight, mask in held:
        weight.register_hook(mask.mul)
    with progress.bar("Training", 1) as report:
        for step, (indices, batch) in enumerate(_batches(lesson, random)):
            done = max(step / steps, (time.monotonic() - started) / length.seconds)
            if done >= 1:
                break
            report(done)
            optimizer.param_groups[0]["lr"] = (
                rate * min(1, (step + 1) / min(WARM_UP_STEPS, steps / 4)) * (1 - done)
            )
            loss = objective(indices, batch, lesson.views.draw(random, 1 - done))
            if not loss.isfinite():
                continue
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            for weight, mask in held:
                weight.data *= mask
    trained = clone(net)
    trained.load_state_dict(objective.net.state_dict())
    return trained


def _batches(lesson: Lesson, random: np.random.Generator) -> Iterator[tuple[np.ndarray, Batch]]:
    """Shuffled epochs without end. On a GPU the next batch is read while this one trains."""

    def epochs() -> Iterator[np.ndarray]:
        while True:  # Batches of even size, since BatchNorm cannot train on a last batch of one.
            yield from np.array_split(random.permutation(len(lesson.split)), lesson.steps_per_epoch)

    if best_device().type == "cpu":
        yield from ((indices, lesson.split.batch(indices)) for indices in epochs())
    with ThreadPoolExecutor(1) as reader:
        for (indices, ready), _ in pairwise(
            (rows, reader.submit(lesson.split.batch, rows)) for rows in epochs()
        ):
            yield indices, ready.result()
