"""The dense network as a source of targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgeprune.data import Split, Task
from edgeprune.data.store import free_bytes
from edgeprune.network import Network
from edgeprune.tasks.losses import trains_on_labels
from edgeprune.training import distributed
from edgeprune.training.augmentation import MAX_SHIFT, Augmentation, AugmentationPolicy
from edgeprune.training.distillation import leading_axes, output_match, with_features
from edgeprune.training.feeding import Feed
from edgeprune.training.hardware import (
    autocast,
    distilling_batch_size,
    placed_to_run,
    sample_batches,
)
from edgeprune.training.rows import DeviceRows, DiskRows, row_bytes

MAX_REMEMBERED_BYTES = 8 << 30  # On disk.
MIN_AGREEMENT = 0.93
TRIAL_BATCHES = 6


class Targets(NamedTuple):
    outputs: list[Tensor]
    features: list[Tensor]

    @property
    def parts(self) -> list[Tensor]:
        return [*self.outputs, *self.features]


class Teacher:
    """A classifier's answers hold under a shift, so they can be computed once; others are computed at each step."""

    def __init__(
        self,
        net: Network,
        task: Task,
        split: Split,
        temperature: float,
        seed: int = 0,
        unlabelled: Split | None = None,
    ) -> None:
        self.task, self.split = task, split.sample(len(split), seed)
        self.batch_size = distilling_batch_size(net)
        self._net = placed_to_run(with_features(net, task))
        self.uses_labels = split.labelled and trains_on_labels(task)
        self.feed = Feed(self.split, self.uses_labels)
        self.unlabelled = unlabelled and Feed(unlabelled, False)
        trial = split.sample(TRIAL_BATCHES * self.batch_size, 0)
        batches = list(sample_batches(trial, self.batch_size))
        self._axes: dict[int, Tensor] = {}  # By feature.
        answers = [self.answer(inputs) for inputs in batches]
        outputs = [torch.cat(parts) for parts in zip(*(answer.outputs for answer in answers), strict=True)]
        for index, parts in enumerate(zip(*(answer.features for answer in answers), strict=True)):
            if (axes := leading_axes(parts, outputs[0])) is not None:
                self._axes[index] = distributed.first(axes)
        self._example = self.answer(batches[0])
        self.match = output_match(task, outputs, temperature)
        self.policy = self._invariant_policy(batches, outputs[0])
        self._lag = self._mirror_lag(batches[0]) if self.policy.mirror else 0
        self._memory = self._new_memory()

    @torch.no_grad()
    def answer(self, inputs: Sequence[Tensor]) -> Targets:
        with autocast():
            outputs, features = self._net(*inputs)
            for index, axes in self._axes.items():
                features[index] = (features[index].movedim(1, -1) @ axes).movedim(-1, 1)
        return Targets([output.float() for output in outputs], features)

    @property
    def remembers(self) -> bool:
        return self._memory is not None

    def recalled(self, indices: np.ndarray, augmentation: Augmentation) -> list[Tensor]:
        """Return the parts of the targets of samples that were passed to `remember`, under that augmentation."""
        assert self._memory
        outputs, features = self.targets([part.float() for part in self._memory.read(indices)])
        return [*outputs, *(augmentation.features(part, self._lag) for part in features)]

    def targets(self, parts: Sequence[Tensor]) -> Targets:
        count = len(self._example.outputs)
        return Targets(list(parts[:count]), list(parts[count:]))

    def remember(self, rows: np.ndarray) -> None:
        """Compute the targets of these samples, if they are to be stored and are not yet. Every process calls this.

        They are computed in fixed blocks, so their rounding does not depend on which samples were asked for first.
        """
        if not self._memory:
            return
        size = self.batch_size * distributed.size()
        for start in np.unique(rows[~self._memory.held[rows]] // size * size).tolist():
            block = np.arange(start, min(start + size, len(self.split)))
            parts = [part.new_zeros(len(block), *part.shape[1:]) for part in self._example.parts]
            if len(block[own := slice(distributed.rank(), None, distributed.size())]):
                for blank, part in zip(
                    parts, self.answer(self.feed.batch(block[own]).inputs).parts, strict=True
                ):
                    blank[own] = part
            self._memory.write(block, list(map(distributed.total, parts)))

    def _new_memory(self) -> DeviceRows | DiskRows | None:
        """Return where to keep the targets, unless they change with the augmentation or are too large."""
        count, like = len(self.split), self._example.parts
        invariant = self.policy == AugmentationPolicy() or (
            self.task.kind == "classification" and len(self._example.outputs) == 1
        )
        room = min(MAX_REMEMBERED_BYTES, free_bytes() // 4 // distributed.size())
        if not distributed.first(invariant and count * row_bytes(like) <= room):
            return None
        return (DeviceRows if DeviceRows.fit(count, like) else DiskRows)(count, like)

    def _mirror_lag(self, inputs: Sequence[Tensor]) -> float:
        """Padded strided layers centre their cells to the left, so mirroring a map misplaces it by up to a cell."""
        augmentation = Augmentation(mirrored=True)
        pairs = list(
            zip(self._example.features, self.answer([augmentation.image(inputs[0])]).features, strict=True)
        )
        return min(
            (0, 0.5, 1),
            key=lambda lag: sum(
                float(augmentation.features(a.float(), lag).dist(b.float())) for a, b in pairs
            ),
        )

    def _invariant_policy(self, batches: list[tuple[Tensor, ...]], scores: Tensor) -> AugmentationPolicy:
        """A mirrored cat is a cat, but a mirrored road sign may be another sign. The dense network knows which."""
        if not self.split.images or len(batches[0]) > 1:
            return AugmentationPolicy()
        if not self.match.classes:
            # Labels such as angles would go stale; the teacher's own answers never do.
            return AugmentationPolicy(shift=not self.uses_labels, mirror=not self.uses_labels)
        margin = -scores.topk(2, dim=1).values.diff(dim=1)[:, 0]
        sure = torch.where(margin >= margin.median(), scores.argmax(1), -1)

        def invariant(augmentation: Augmentation) -> bool:
            seen = torch.cat(
                [self.answer([augmentation.image(inputs[0])]).outputs[0].argmax(1) for inputs in batches]
            )
            wanted = augmentation.labels(sure) if self.task.kind == "segmentation" else sure
            judged = (wanted >= 0) & (wanted < scores.shape[1])
            return bool((seen == wanted)[judged].float().mean() >= MIN_AGREEMENT)

        return AugmentationPolicy(
            invariant(Augmentation(MAX_SHIFT / 2, -MAX_SHIFT / 2)), invariant(Augmentation(mirrored=True))
        )
