"""What training minimises: the label loss, distillation from the dense network, or a blend."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeprune.data import Split, Task
from edgeprune.network.core import Network, outputs_of, shape_of
from edgeprune.tasks.losses import label_loss
from edgeprune.training import distributed
from edgeprune.training.augmentation import Augmentation, AugmentationPolicy
from edgeprune.training.distillation import FeatureMatch, with_features
from edgeprune.training.feeding import Fed
from edgeprune.training.hardware import (
    answers_everywhere,
    autocast,
    best_device,
    placed_for_gradients,
)
from edgeprune.training.stepping import Example
from edgeprune.training.teacher import Teacher

FEATURE_WEIGHT = 8
AMPLE_EPOCHS = 8
MAX_FEATURE_WEIGHTS = 15.0, 100.0  # In a training of about one epoch, and in an ample one.
LABELLED_FRACTION = 0.25  # Of a strongly augmented batch is only shifted, so that its labels hold.
FIT_BATCHES, MAX_FIT_VALUES = 8, 1 << 24


class TrainingConfig(NamedTuple):
    """What to train on."""

    task: Task
    split: Split
    policy: AugmentationPolicy
    batch_size: int
    teacher: Teacher | None = None
    distill_weight: float = 0  # The labels get the rest.
    expected_epochs: float = math.inf  # Of all the training that the network will get.
    first_batch: int = 0  # The steps that it has had already, after which the data go on.
    strong: bool = False  # Whether the teacher answers at each step, for strongly augmented images.
    penalty: Callable[[Network], Tensor] | None = None
    alone: bool = False  # Whether this process trains by itself, even under torchrun.

    @property
    def processes(self) -> int:
        """Each takes `batch_size` samples a step."""
        return 1 if self.alone else distributed.size()

    @property
    def recalls(self) -> bool:
        """Whether the teacher's targets come from its memory."""
        return bool(self.teacher and self.distill_weight and self.teacher.remembers and not self.strong)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.split) / self.batch_size / self.processes)

    def capacity(self, net: Network) -> float:
        """Return sqrt(weights / samples). A network with much can overfit, and one with little can only underfit."""
        return math.sqrt(sum(weight.numel() for weight in net.parameters()) / len(self.split))

    def mild_samples(self, batch_size: int) -> int:
        """Return how many samples at the start of a batch get only the augmentation that keeps their labels."""
        return math.ceil(batch_size * LABELLED_FRACTION) if self.strong else batch_size

    def example(self, batch: Fed, augmentation: Augmentation) -> Example:
        """Augment a batch, with its labels and its remembered targets."""
        indices, inputs, labels = batch
        count = self.mild_samples(len(indices))
        if self.strong:
            mild, rest = augmentation.image(inputs[0][:count]), inputs[0][count:]
            inputs = (torch.cat([mild, self.policy.distorted(rest)]) if len(rest) else mild,)
        elif augmentation != Augmentation():
            inputs = (augmentation.image(inputs[0]),)
        if labels is not None and self.task.kind == "segmentation":
            labels = augmentation.labels(labels)
        return Example(
            inputs,
            [labels[:count]] if labels is not None and self.distill_weight < 1 else [],
            self.teacher.recalled(indices, augmentation) if self.teacher and self.recalls else [],
        )


class Objective(nn.Module):
    """A trainable copy of the network, with the loss of a batch as its forward."""

    def __init__(self, net: Network, config: TrainingConfig) -> None:
        super().__init__()
        self.config, self.size = config, shape_of(outputs_of(net)[0])[2:]
        self.net = placed_for_gradients(with_features(net, config.task))
        # Features hold back overfitting, but take room and steps that a small network or a short training needs.
        most = (
            1
            if answers_everywhere(net)
            else np.interp(config.expected_epochs, (1.2, AMPLE_EPOCHS), MAX_FEATURE_WEIGHTS)
        )
        self.feature_weight = min(FEATURE_WEIGHT * config.capacity(net), float(most))
        self.matches = nn.ModuleList()
        self.teacher = config.teacher if config.distill_weight else None
        if self.teacher:
            self.matches.extend(self._fitted_matches(self.teacher))

    def forward(self, example: Example) -> Tensor:
        config, inputs = self.config, example.inputs
        with autocast():
            outputs, features = self.net(*inputs)
        loss = config.penalty(self.net) if config.penalty else torch.zeros((), device=best_device())
        for labels in example.labels:
            if config.task.kind == "segmentation" and labels.shape[1:] == self.size != outputs[0].shape[2:]:
                thinned = F.interpolate(labels[:, None].float(), outputs[0].shape[2:], mode="nearest-exact")
                labels = thinned[:, 0].long()
            labelled = [output[: len(labels)] for output in outputs] if config.strong else outputs
            loss = loss + (1 - config.distill_weight) * label_loss(config.task, labelled, labels)
        if self.teacher:
            targets = self.teacher.targets(example.targets) if config.recalls else self.teacher.answer(inputs)
            distance = self.teacher.match.loss(outputs, targets.outputs)
            loss = loss + config.distill_weight * (
                distance + self.feature_weight * self.feature_error(features, targets.features)
            )
        return loss

    def feature_error(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor | float:
        with autocast():
            errors = [match(a, b) for match, a, b in zip(self.matches, ours, theirs, strict=True)]
        return sum(errors) / max(len(errors), 1)

    @torch.no_grad()
    def _fitted_matches(self, teacher: Teacher) -> list[FeatureMatch]:
        pairs: list[tuple[list[Tensor], list[Tensor]]] = []
        rows = np.arange(min(len(teacher.split), FIT_BATCHES * teacher.batch_size))
        teacher.remember(rows)
        for indices in np.array_split(rows, math.ceil(len(rows) / teacher.batch_size)):
            inputs = teacher.feed.batch(indices).inputs
            recalled = teacher.recalled(indices, Augmentation()) if teacher.remembers else None
            targets = teacher.targets(recalled) if recalled else teacher.answer(inputs)
            with autocast():
                pairs.append((self.net(*inputs)[1], targets.features))
            if len(pairs) * sum(part.numel() for part in pairs[0][0]) > MAX_FIT_VALUES:
                break
        ours, theirs = (map(torch.cat, zip(*side, strict=True)) for side in zip(*pairs, strict=True))
        return list(map(FeatureMatch, ours, theirs))
