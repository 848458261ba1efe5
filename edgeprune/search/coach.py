"""Surveys, repairs, trains and judges the pruned versions of one dense network."""

import math
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgeprune import tasks
from edgeprune.data import Dataset
from edgeprune.network import Network, flatten
from edgeprune.prune.factoring import Factoring
from edgeprune.prune.resolution import resized, working_size
from edgeprune.prune.survey import Limits, Student, Survey
from edgeprune.recipe import Recipe
from edgeprune.recover.hardware import autocast, placed, runner, sample_batches
from edgeprune.recover.objective import Lesson
from edgeprune.recover.rate import best_rate
from edgeprune.recover.recalibrate import recalibrate
from edgeprune.recover.refit import refit
from edgeprune.recover.teacher import Teacher
from edgeprune.recover.training import Length, fit

SURVEY_BATCHES, REFIT_BATCHES, PROBE_BATCHES = 10, 48, 6
TEACHER_SHARE = 0.25  # The most of the training time that the dense network's pass over the data may take.
TRIALS_COST = 60  # Finding the learning rate takes about as long as this many probes.
SAFE_RATE = 0.004
LATER_ROUNDS = 0.8  # Of the last round's learning rate.


class Drop(NamedTuple):
    """Points lost against the dense network on the training data set aside, with the standard error."""

    points: float
    error: float


class Coach:
    def __init__(self, dense: Network, dataset: Dataset, recipe: Recipe, alignment: int) -> None:
        self.dense, self.task, self.recipe = dense, dataset.task, recipe
        self.limits = Limits.of(dense, alignment, recipe.exclude, recipe.cap)
        # A search decides by the data set aside; a ratio only checks that training did no harm.
        count = len(dataset.train)
        aside = min(count // 8, 2500 if recipe.searches else 400)
        rest, self.aside = dataset.train.partition(max(aside, 1), recipe.seed)
        self.teacher = Teacher(dense, self.task, rest if len(rest) else self.aside, recipe.temperature)
        self.judging_seconds = 0.0  # What the last score took.
        self._last: tuple[Network, tasks.Score] | None = None
        self._whole = Length()  # Of all the training to come.
        self._rate: float | None = None
        self._random = np.random.default_rng(recipe.seed)

    def survey(self, student: Student) -> Survey:
        batches, probe = self._batches(SURVEY_BATCHES), self.teacher.match.probe
        return Survey(student, self.limits, batches, probe, self.recipe.importance, self._seed())

    def factoring(self, net: Network) -> Factoring:
        torch.manual_seed(self._seed())
        return Factoring(net, self._batches(PROBE_BATCHES), self.teacher.match.probe, self.limits.caps)

    def repair(self, student: Student, seconds: float = math.inf) -> Student:
        if self.recipe.repair == "bn":
            return student._replace(net=self.recalibrated(student.net))
        if self.recipe.repair == "none":
            return student
        size = working_size(student.net)
        dense = self.dense if size == working_size(self.dense) else resized(self.dense, size) or self.dense
        sample = self.teacher.split.sample(REFIT_BATCHES * self.teacher.batch_size, self._seed())
        repaired = refit(student.net, dense, student.kept, sample, time.monotonic() + seconds)
        return student._replace(net=min((repaired, student.net), key=self.distance))

    def recalibrated(self, net: Network) -> Network:
        return recalibrate(net, self._batches(SURVEY_BATCHES))

    def prepare(self, length: Length) -> None:
        """Have the dense network answer once, if that pays within a training of this length."""
        self._whole = length
        self.drop(self.dense)  # Now, so that later rounds know how long judging takes.
        if self.recipe.distill_weight and length.epochs > 1 and length.seconds > 0:
            self.teacher.remember(length.seconds * TEACHER_SHARE)

    def lesson(self) -> Lesson:
        teacher = self.teacher
        weight = self.recipe.distill_weight if teacher.split.labelled else 1
        return Lesson(self.task, teacher.split, teacher.views, teacher.batch_size, teacher, weight)

    def tune(self, student: Student, length: Length, masks: Mapping[str, Tensor] | None = None) -> Student:
        """Fine-tune. The start is kept if the result is worse."""
        if min(length) <= 0:
            return student
        lesson, started = self.lesson(), time.monotonic()
        before = self.distance(student.net)
        probing_seconds = time.monotonic() - started
        if self._rate is None:
            affordable = TRIALS_COST * probing_seconds < min(self._whole.seconds / 4, 0.8 * length.seconds)
            self._rate = (
                best_rate(student.net, lesson, Length(), self.distance, self._seed(), masks)
                if affordable
                else SAFE_RATE
            )
        length = length._replace(seconds=length.seconds - (time.monotonic() - started) - probing_seconds)
        if length.seconds <= 0:
            return student
        trained = fit(student.net, lesson, length, self._rate, self._seed(), masks)
        self._rate *= LATER_ROUNDS
        # Training on labels may rightly lead away from the dense network, so the score has the last word.
        better = self.distance(trained) < before or self.drop(trained).points < self.drop(student.net).points
        return student._replace(net=trained) if better else student

    @torch.no_grad()
    def distance(self, net: Network) -> float:
        """The distillation loss of the outputs: quicker and less noisy than a score."""
        net, losses = placed(net), []
        for inputs, wanted in self._probes:
            with autocast():
                losses.append(self.teacher.match.loss(flatten(net(*inputs)), wanted))
        return float(torch.stack(losses).mean().nan_to_num(math.inf))

    def drop(self, net: Network) -> Drop:
        losses = self.dense_score.soft - self._score(net).soft
        # One more lost sample is always possible, however well a few samples agree.
        return Drop(
            float(losses.mean()), math.hypot(losses.std() / math.sqrt(len(losses)), 100 / len(losses))
        )

    @cached_property
    def dense_score(self) -> tasks.Score:
        return self._score(self.dense)

    def _score(self, net: Network) -> tasks.Score:
        if self._last is None or self._last[0] is not net:
            started = time.monotonic()
            self._last = net, tasks.evaluate(runner(net), self.aside, self.task, self._reference)
            self.judging_seconds = time.monotonic() - started
        return self._last[1]

    @cached_property
    def _reference(self) -> tasks.Remembered:
        return tasks.Remembered(runner(self.dense))

    @cached_property
    def _probes(self) -> list[tuple[tuple[Tensor, ...], list[Tensor]]]:
        size = self.teacher.batch_size
        batches = sample_batches(self.aside.sample(PROBE_BATCHES * size, 0), size)
        return [(inputs, self.teacher.answer(inputs).outputs) for inputs in batches]

    def _batches(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        size = self.teacher.batch_size
        return sample_batches(self.teacher.split.sample(count * size, self._seed()), size)

    def _seed(self) -> int:
        return int(self._random.integers(2**31))
