"""Surveys, repairs, trains and judges the pruned versions of one dense network."""

import math
import time
from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from edgeprune import tasks
from edgeprune.data import Dataset
from edgeprune.network import Network
from edgeprune.network.layers import total_macs
from edgeprune.prune import stems
from edgeprune.prune.factoring import Factoring
from edgeprune.prune.resolution import resized, working_size
from edgeprune.prune.survey import Limits, Student, Survey
from edgeprune.recipe import Recipe
from edgeprune.recover import team
from edgeprune.recover.hardware import autocast, placed_to_run, runner, sample_batches
from edgeprune.recover.matching import with_features
from edgeprune.recover.objective import Lesson
from edgeprune.recover.rate import RATE_STEP, best_rate, untried_rate
from edgeprune.recover.recalibrate import recalibrate
from edgeprune.recover.refit import refit
from edgeprune.recover.teacher import Teacher
from edgeprune.recover.training import Keep, Length, Masks, fit, halfway
from edgeprune.search.drop import Drop, expected_drop

SURVEY_BATCHES, REFIT_BATCHES, PROBE_BATCHES = 10, 48, 6
# The most samples that a search sets aside: more for a small network, which is quick to judge.
ASIDE_MACS, ASIDE_SAMPLES = 5e11, (2500, 10_000)
TEACHER_SHARE = 0.2  # The most of the training time that the dense network's pass over the data may take.
TRIALS_COST = 60  # Finding the learning rate takes about as long as this many probes.
TRAINING_COST = 1.4  # Of a sample in a typical student, over that of scoring it in the dense network.
AMPLE_EPOCHS = 8
LATER_ROUNDS = 0.9  # Of the last round's learning rate.


class Coach:
    def __init__(self, dense: Network, dataset: Dataset, recipe: Recipe, alignment: int) -> None:
        self.dense, self.task, self.recipe = dense, dataset.task, recipe
        self.limits = Limits.of(dense, alignment, recipe.exclude, recipe.cap)
        # A search decides by the data set aside; a ratio only checks that training did no harm.
        judgeable = int(np.clip(ASIDE_MACS / max(total_macs(dense), 1), *ASIDE_SAMPLES))
        aside = min(len(dataset.train) // 8, judgeable if recipe.searches else 400)
        rest, self.aside = dataset.train.partition(max(aside, 1), recipe.seed)
        self.teacher = team.replicated(
            Teacher, dense, self.task, rest if len(rest) else self.aside, recipe.temperature
        )
        self.judging_seconds = 0.0  # What the last score took.
        self._probing_seconds = 0.0
        self._scores: WeakKeyDictionary[Network, tasks.Score] = WeakKeyDictionary()
        self._probed: WeakKeyDictionary[Network, list[list[Tensor]]] = WeakKeyDictionary()
        self.ample = 1.0  # All the training, as a share of AMPLE_EPOCHS. At most 1.
        self.unseen: float | None = None  # The dense model's score on held-out data.
        self.rate: float | None = None  # For the next round.
        self.unmended = 0.0  # The share of the distillation loss that the last round's training left.
        self._whole: Length | None = None  # Of all the training.
        self._random = np.random.default_rng(recipe.seed)

    def survey(self, student: Student) -> Survey:
        size, probe = self.teacher.batch_size, self.teacher.match.probe
        batches = team.Shared(self.teacher.split.sample(SURVEY_BATCHES * size, self._seed()), size)
        return Survey(
            student, self.limits, batches, probe, self.recipe.importance, self._seed(), self.recipe.searches
        )

    def factoring(self, net: Network) -> Factoring:
        torch.manual_seed(self._seed())
        return Factoring(net, self._batches(PROBE_BATCHES), self.teacher.match.probe, self.limits.caps)

    def stem(self, net: Network, site: stems.Site) -> stems.Stem:
        torch.manual_seed(self._seed())
        return stems.fitted_stem(net, site, self._batches(SURVEY_BATCHES))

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
        if self._whole:
            return
        self._whole = length
        self.drop(self.dense)  # Now, so that later rounds know how long judging takes.
        epoch_seconds = TRAINING_COST * self.judging_seconds * len(self.teacher.split) / len(self.aside)
        self.ample = float(
            np.clip(min(length.epochs, length.seconds / epoch_seconds) / AMPLE_EPOCHS, 1e-3, 1)
        )
        if self.recipe.distill_weight and length.epochs > 1 and length.seconds > 0:
            self.teacher.remember(length.seconds * TEACHER_SHARE)

    def lesson(self) -> Lesson:
        teacher = self.teacher
        weight = self.recipe.distill_weight if teacher.uses_labels else 1
        return Lesson(
            self.task, teacher.split, teacher.views, teacher.batch_size, teacher, weight, self.ample
        )

    def tune(
        self,
        student: Student,
        length: Length,
        masks: Masks = None,
        keep: Keep | None = None,
        rate: float | None = None,
    ) -> Student:
        """Fine-tune. The start is kept if the result is worse. `rate` is that of a training that was stopped."""
        if min(length) <= 0:
            return student
        lesson, started = self.lesson(), time.monotonic()
        before, probing_seconds = self.distance(student.net), self._probing_seconds
        if self.rate is None:
            affordable = TRIALS_COST * probing_seconds < min(
                (self._whole or length).seconds / 12, length.seconds / 3
            )
            trials = (Length(epochs=(self._whole or length).epochs), self.distance, self._seed(), masks)
            self.rate = (
                best_rate(student.net, lesson, *trials) if affordable else untried_rate(student.net, lesson)
            )
        length = length._replace(seconds=length.seconds - (time.monotonic() - started) - probing_seconds)
        if length.seconds <= 0:
            return student
        trained = fit(student.net, lesson, length, rate or self.rate, self._seed(), masks, keep)
        if self.recipe.searches and self.ample < 1:  # Much of what a short training changes is noise.
            trained = min(trained, halfway(student.net, trained), key=self.distance)
        after = self.distance(trained)
        # Training on labels may rightly lead away from the dense network, so the score has the last word.
        better = after < before or self.drop(trained).points < self.drop(student.net).points
        self.rate *= LATER_ROUNDS if better else 1 / RATE_STEP
        self.unmended = after / max(before, 1e-30)
        return student._replace(net=trained) if better else student

    def distance(self, net: Network, other: Network | None = None) -> float:
        """The distillation loss of the outputs, from the dense network's or `other`'s. Less noisy than a score."""
        wanted = self._outputs(other) if other else [outputs for _, outputs in self._probes]
        losses = list(map(self.teacher.match.loss, self._outputs(net), wanted))
        return float(torch.stack(losses).mean().nan_to_num(math.inf))

    @torch.no_grad()
    def _outputs(self, net: Network) -> list[list[Tensor]]:
        if net not in self._probed:
            probes, started = self._probes, time.monotonic()
            run = placed_to_run(with_features(net, self.task))
            with autocast():
                self._probed[net] = [[part.float() for part in run(*inputs)[0]] for inputs, _ in probes]
            self._probing_seconds = time.monotonic() - started
        return self._probed[net]

    @cached_property
    def blank_distance(self) -> float:
        """That of a network that gives every sample the average answer."""
        losses = [
            self.teacher.match.loss([part.mean(0).expand_as(part) for part in wanted], wanted)
            for _, wanted in self._probes
        ]
        return max(float(torch.stack(losses).mean()), 1e-9)

    def drop(self, net: Network) -> Drop:
        trains = self._whole is not None and min(self._whole) > 0
        return expected_drop(self.dense_score, self._score(net), self.unseen, trains)

    @cached_property
    def dense_score(self) -> tasks.Score:
        return self._score(self.dense)

    def _score(self, net: Network) -> tasks.Score:
        if net not in self._scores:
            started = time.monotonic()
            self._scores[net] = tasks.evaluate(runner(net), self.aside, self.task, self._reference)
            self.judging_seconds = time.monotonic() - started
        return self._scores[net]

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
