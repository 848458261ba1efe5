"""Rounds of pruning and fine-tuning within a budget, each kept as it goes so that a stopped build carries on."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from edgeprune.cache import Cache
from edgeprune.clock import Stopwatch
from edgeprune.prune.analysis import Student
from edgeprune.search.pruner import Pruner
from edgeprune.training.learning_rate import RATE_STEP
from edgeprune.training.loop import Length
from edgeprune.training.trainer import Hyperparameters


class Budget(NamedTuple):
    """The time or the epochs that the rounds may spend."""

    stopwatch: Stopwatch
    seconds: float = math.inf
    epochs: float = math.inf

    @property
    def trains(self) -> bool:
        return self.epochs > 0

    def left(self) -> Length:
        return Length(max(self.seconds - self.stopwatch.elapsed, 0), self.epochs)

    def without(self, seconds: float) -> "Budget":
        """Return the budget that is left once that much is put by for later."""
        return self._replace(seconds=self.seconds - seconds)

    def for_rounds(self, first: int, stop: int, weights: Sequence[float]) -> Length:
        """Return those rounds' training: by `weights`, their part of the epochs and of the seconds that remain."""
        (seconds, epochs), part = self.left()[:2], sum(weights[first:stop])
        return Length(seconds * part / sum(weights[first:]), epochs * part / sum(weights))


class Rounds:
    def __init__(self, pruner: Pruner, budget: Budget, cache: Cache) -> None:
        self.pruner, self.budget, self.cache = pruner, budget, cache
        self._settings: Hyperparameters | None = None

    def settings(self, student: Student) -> Hyperparameters:
        """Return the settings for all the rounds, as found on the first student."""
        arguments = student.net, self.budget.left(), self.pruner.seed(student), self.pruner.masks(student)
        find = partial(self.pruner.trainer.settings, *arguments)
        self._settings = self._settings or self.cache.within("settings").call(Hyperparameters, find)
        return self._settings

    @cached_property
    def _checking_seconds(self) -> float:
        """A training ends with two validation losses, each of which takes at most as long as the dense network's."""
        if not self.budget.trains or math.isinf(self.budget.seconds):
            return 0
        trainer, started = self.pruner.trainer, self.budget.stopwatch.elapsed
        trainer.loss(self.pruner.dense.net)
        return 2 * (self.budget.stopwatch.elapsed - started)

    def run(
        self, index: int, weights: Sequence[float], prune: Callable[[], Student], later_seconds: float
    ) -> Student:
        """Fine-tune what `prune` returns for this round's part of the budget, less `later_seconds`."""
        cache = self.cache.within(index)

        def train() -> Student:
            budget = self.budget.without(later_seconds + self._checking_seconds)
            student = cache.within("pruned").call(Student, prune)
            if budget.left().is_empty:
                return student
            settings, length = self.settings(student), budget.for_rounds(index, index + 1, weights)
            own = self.pruner.trainer.for_part(settings, student.net, weights[index] / sum(weights))
            trained = self.pruner.fine_tune(student, length, own, cache.within("checkpoint"))
            if trained.net is student.net:  # Training made it worse.
                self._settings = settings._replace(learning_rate=settings.learning_rate / RATE_STEP)
            return trained

        student = cache.within("trained").call(Student, train)
        cache.within("pruned").drop()
        return student
