"""The dense network as a source of targets."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgeprune import progress
from edgeprune.data import Split, Task
from edgeprune.data.store import Store, free_bytes
from edgeprune.network import Network
from edgeprune.recover import team
from edgeprune.recover.hardware import (
    autocast,
    distilling_batch_size,
    placed_to_run,
    sample_batches,
    to_tensors,
)
from edgeprune.recover.matching import leading_axes, output_match, with_features
from edgeprune.recover.views import MAX_SHIFT, View, Views
from edgeprune.tasks.losses import trains_on_labels

MAX_REMEMBERED_BYTES = 8 << 30  # On disk.
MIN_AGREEMENT = 0.93
TRIAL_BATCHES = 6


class Targets(NamedTuple):
    outputs: list[Tensor]
    features: list[Tensor]


class Teacher:
    """A classifier's answers hold under a shift, so they are computed once; others are computed at each step."""

    def __init__(self, net: Network, task: Task, split: Split, temperature: float) -> None:
        self.task, self.split = task, split
        self.batch_size = distilling_batch_size(net)
        self._net = placed_to_run(with_features(net, task))
        self.uses_labels = split.labelled and trains_on_labels(task)
        self._memory = Store()
        trial = split.sample(TRIAL_BATCHES * self.batch_size, 0)
        batches = list(sample_batches(trial, self.batch_size))
        self._axes: dict[int, Tensor] = {}  # By feature.
        answers = [self.answer(inputs) for inputs in batches]
        outputs = [torch.cat(parts) for parts in zip(*(answer.outputs for answer in answers), strict=True)]
        for index, parts in enumerate(zip(*(answer.features for answer in answers), strict=True)):
            if (axes := leading_axes(parts, outputs[0])) is not None:
                self._axes[index] = team.first(axes)
        self._example = self.answer(batches[0])
        self.match = output_match(task, outputs, temperature)
        self.views = self._harmless_views(batches, outputs[0])
        self._lag = self._mirror_lag(batches[0]) if self.views.mirror else 0

    @torch.no_grad()
    def answer(self, inputs: Sequence[Tensor]) -> Targets:
        with autocast():
            outputs, features = self._net(*inputs)
            for index, axes in self._axes.items():
                features[index] = (features[index].movedim(1, -1) @ axes).movedim(-1, 1)
        return Targets([output.float() for output in outputs], features)

    def targets(self, indices: np.ndarray, view: View, inputs: Sequence[Tensor]) -> Targets:
        """For these samples of `split`, where `inputs` is how `view` shows them."""
        if not self._memory:
            return self.answer(inputs)
        parts = self._blanks(len(indices))
        for n, index in enumerate(indices.tolist()):
            self._memory.read(index, _bytes_of(parts, n))
        parts = [part.to(inputs[0].device).float() for part in parts]
        count = len(self._example.outputs)
        return Targets(parts[:count], [view.features(part, self._lag) for part in parts[count:]])

    def remember(self, seconds: float = math.inf) -> None:
        """Answer for all of `split` now. Under a time limit, `split` shrinks to the samples that were reached."""
        fits = min(MAX_REMEMBERED_BYTES, free_bytes() // 4 // team.size()) // sum(
            part.nbytes for part in self._blanks(1)
        )
        holds = self.views == Views() or (
            self.task.kind == "classification" and len(self._example.outputs) == 1
        )
        if (
            self._memory
            or not holds
            or fits < min(len(self.split), 20_000 if seconds < math.inf else math.inf)
        ):
            return
        team.together(Teacher._memorise, self, self.split.sample(fits, 0), seconds)

    def _memorise(self, split: Split, seconds: float) -> None:
        """Each process answers for its part of every batch, and all of them end with the whole."""
        done, deadline = 0, time.monotonic() + seconds
        with progress.bar("Running the dense model", len(split)) as report:
            while done < len(split):
                parts = self._blanks(count := min(self.batch_size * team.size(), len(split) - done))
                if len(rows := np.arange(count)[team.rank() :: team.size()]):
                    outputs, features = self.answer(to_tensors(split.batch(done + rows).inputs))
                    for blank, part in zip(parts, (*outputs, *features), strict=True):
                        blank[rows] = part.cpu()
                parts = list(map(team.total, parts))
                for n in range(count):
                    self._memory.write(done + n, _bytes_of(parts, n))
                report(done := done + count)
                if team.total(time.monotonic() > deadline):
                    break
        self.split = split.subset(np.arange(done))

    def _blanks(self, count: int) -> list[Tensor]:
        like = (*self._example.outputs, *self._example.features)
        return [torch.zeros(count, *part.shape[1:], dtype=part.dtype) for part in like]

    def _mirror_lag(self, inputs: Sequence[Tensor]) -> float:
        """Padded strided layers centre their cells to the left, so mirroring a map misplaces it by up to a cell."""
        view = View(mirrored=True)
        pairs = list(
            zip(self._example.features, self.answer([view.picture(inputs[0])]).features, strict=True)
        )
        return min(
            (0, 0.5, 1),
            key=lambda lag: sum(float(view.features(a.float(), lag).dist(b.float())) for a, b in pairs),
        )

    def _harmless_views(self, batches: list[tuple[Tensor, ...]], scores: Tensor) -> Views:
        """A mirrored cat is a cat, but a mirrored road sign may be another sign. The dense network knows which."""
        if not self.split.images or len(batches[0]) > 1:
            return Views()
        if not self.match.classes:
            # Labels such as angles would go stale; the teacher's own answers never do.
            return Views(shift=not self.uses_labels, mirror=not self.uses_labels)
        margin = -scores.topk(2, dim=1).values.diff(dim=1)[:, 0]
        sure = torch.where(margin >= margin.median(), scores.argmax(1), -1)

        def harmless(view: View) -> bool:
            seen = torch.cat(
                [self.answer([view.picture(inputs[0])]).outputs[0].argmax(1) for inputs in batches]
            )
            wanted = view.labels(sure) if self.task.kind == "segmentation" else sure
            judged = (wanted >= 0) & (wanted < scores.shape[1])
            return bool((seen == wanted)[judged].float().mean() >= MIN_AGREEMENT)

        return Views(harmless(View(MAX_SHIFT / 2, -MAX_SHIFT / 2)), harmless(View(mirrored=True)))


def _bytes_of(parts: Sequence[Tensor], row: int) -> list[np.ndarray]:
    """Views, since NumPy has no bf16."""
    return [part[row].reshape(-1).view(torch.uint8).numpy() for part in parts]
