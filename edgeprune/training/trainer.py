"""Fine-tunes the pruned versions of one dense network, and measures how far they are from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from edgeprune import clock, tasks
from edgeprune.data import Dataset
from edgeprune.network import Network
from edgeprune.recipe import Recipe
from edgeprune.training import distributed
from edgeprune.training.distillation import with_features
from edgeprune.training.hardware import (
    autocast,
    fullest_batch_size,
    is_accelerated,
    laid_out,
    placed_for_gradients,
    placed_to_run,
    runner,
    sample_batches,
)
from edgeprune.training.learning_rate import LONG_STEPS, fine_tuning_rate, rate_for_part
from edgeprune.training.loop import Length, Masks, halfway
from edgeprune.training.objective import AMPLE_EPOCHS, TrainingConfig
from edgeprune.training.teacher import Teacher

LOSS_BATCHES = 6  # The validation batches on which the distillation loss is measured.
SCORED_SAMPLES = 400
MIN_BATCH_SIZE = 8
MIN_EPOCH_STEPS = 8  # With fewer, a batch is so much of the data that its noise no longer regularises.
STEP_OVERHEAD = 1.5  # The data and the optimizer add about half to the network's own passes.
# With time for this many epochs beside a live teacher, new views of the samples teach more than further passes do.
STRONG_EPOCHS = 6


class Hyperparameters(NamedTuple):
    learning_rate: float
    expected_epochs: float
    batch_size: int = 0  # By default it is the teacher's.
    strong: bool = False  # See `TrainingConfig`.


class Trainer:
    def __init__(self, dense: Network, dataset: Dataset, recipe: Recipe) -> None:
        self.dense, self._dataset, self._recipe = dense, dataset, recipe
        self.teacher = teacher = distributed.replicated(
            Teacher, dense, dataset.task, dataset.train, recipe.temperature, recipe.seed, dataset.unlabelled
        )
        val = dataset.val.sample(LOSS_BATCHES * teacher.batch_size, 0)
        self._val = [(one, teacher.answer(one).outputs) for one in sample_batches(val, teacher.batch_size)]
        self._losses: WeakKeyDictionary[Network, float] = WeakKeyDictionary()
        self._trained_seconds: WeakKeyDictionary[Network, float] = WeakKeyDictionary()
        self._seconds: WeakKeyDictionary[Network, float] = WeakKeyDictionary()

    def config(
        self,
        expected_epochs: float = math.inf,
        batch_size: int = 0,
        strong: bool = False,
        first_batch: int = 0,
    ) -> TrainingConfig:
        teacher = self.teacher
        weight = self._recipe.distill_weight if teacher.uses_labels else 1
        size = batch_size or teacher.batch_size
        return TrainingConfig(
            teacher.task,
            teacher.split,
            teacher.policy,
            size,
            teacher,
            weight,
            expected_epochs,
            first_batch,
            strong,
        )

    def settings(self, net: Network, length: Length, seed: int, masks: Masks) -> Hyperparameters:
        """Choose the settings for all of a build's training, which is `length` long and starts from `net`.

        Where time cuts it short, a CPU gets smaller batches: further steps then gain more than less noisy ones.
        A GPU takes no less time for a smaller batch, and gets a larger one where the steps are ample.
        """
        teacher, epochs = self.teacher, self.epochs_in(length, net, live=True)
        fewest = 1 if teacher.unlabelled else STRONG_EPOCHS if teacher.policy.shift else math.inf
        strong = self.config().distill_weight > 0 and math.inf > fewest <= epochs
        epochs, usual, count = self.epochs_in(length, net, strong), teacher.batch_size, len(teacher.split)
        least = MIN_BATCH_SIZE if math.isfinite(length.seconds) and not is_accelerated() else usual
        most = max(usual, min(fullest_batch_size(net), count // MIN_EPOCH_STEPS))
        size = int(min(max(epochs * count / LONG_STEPS, least), most))
        rate = fine_tuning_rate(net, self.config(epochs, size, strong), length, self.loss, seed, masks)
        return Hyperparameters(rate, epochs, size, strong)

    def for_part(self, settings: Hyperparameters, net: Network, part: float) -> Hyperparameters:
        """Return the settings for a training that is that part of all the build's."""
        rate = rate_for_part(settings.learning_rate, net, self.config(settings.expected_epochs), part)
        return settings._replace(learning_rate=rate)

    def batches(self, count: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
        size = self.teacher.batch_size
        return sample_batches(self.teacher.split.sample(count * size, seed), size)

    @torch.no_grad()
    def loss(self, net: Network) -> float:
        """Return the distillation loss of the outputs on validation data, which is far less noisy than a score."""
        if net not in self._losses:
            run = placed_to_run(with_features(net, self.teacher.task))
            with autocast():
                outputs = [[part.float() for part in run(*inputs)[0]] for inputs, _ in self._val]
            losses = torch.stack(list(map(self.teacher.match.loss, outputs, (one for _, one in self._val))))
            self._losses[net] = float(losses.mean().nan_to_num(math.inf))
        return self._losses[net]

    def epochs_in(self, length: Length, net: Network, live: bool = False) -> float:
        """Estimate how many epochs of `net` fit in `length`, with a teacher that is `live` or remembers if it can."""
        if math.isinf(length.seconds):
            return length.epochs
        if not (seconds := self._trained_seconds.get(net, 0)):
            seconds = STEP_OVERHEAD * self._passes_seconds(net)
            seconds += self._teacher_seconds if live or not self.teacher.remembers else 0
        return min(
            length.epochs, length.seconds * distributed.size() / max(seconds * len(self.teacher.split), 1e-9)
        )

    def steps_in(self, length: Length, net: Network) -> float:
        """Estimate the same in batches of the usual size."""
        return self.epochs_in(length, net) * self.config().steps_per_epoch

    def timed(self, net: Network, sample_seconds: float) -> None:
        """Record what the training that gave `net` took, which then stands in for the estimate."""
        self._trained_seconds[net] = sample_seconds

    @cached_property
    def _teacher_seconds(self) -> float:
        return self._sample_seconds(lambda inputs: self.teacher.answer(inputs).outputs[0].sum())

    @torch.enable_grad()
    def _passes_seconds(self, net: Network) -> float:
        """Time a sample's forward and backward pass."""

        def passes(inputs: Sequence[Tensor]) -> Tensor:
            with autocast():
                total = torch.stack([part.float().sum() for part in run(*inputs)[0]]).sum()
            if total.requires_grad:
                total.backward()
            return total

        if net not in self._seconds:
            run = placed_for_gradients(with_features(net, self.teacher.task))
            self._seconds[net] = self._sample_seconds(passes)
        return self._seconds[net]

    def _sample_seconds(self, work: Callable[[Sequence[Tensor]], Tensor]) -> float:
        """A GPU is timed on a full batch, since on a small one it would mostly wait for the host."""
        first = self._val[0][0]
        count = fullest_batch_size(self.dense) or min(len(first[0]), 2 * MIN_BATCH_SIZE)
        inputs = [laid_out(part[torch.arange(count) % len(part)]) for part in first]
        for _ in range(2):  # The first pass compiles kernels.
            started = clock.now()
            work(inputs).item()  # A GPU has finished only once this is known.
        return (clock.now() - started) / count

    def best_of(self, start: Network, trained: Network, expected_epochs: float) -> Network:
        """Return `trained`, unless validation data favours `start` or the weights halfway between the two."""
        if (
            self._recipe.searches and expected_epochs < AMPLE_EPOCHS
        ):  # Much of a short training's change is noise.
            trained = min(trained, halfway(start, trained), key=self.loss)
        # Training on labels may rightly lead away from the dense network, so the score has the last word.
        better = self.loss(trained) < self.loss(start) or self._score(trained) > self._score(start)
        return trained if better else start

    def _score(self, net: Network) -> float:
        val = self._dataset.val.sample(SCORED_SAMPLES, 0)
        return float(tasks.evaluate(runner(net), val, self._dataset.task, runner(self.dense)).smoothed.mean())
