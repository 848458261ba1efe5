"""The steps from the dense network to a pruned one. Each adds itself to the student's record, for `replay`."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from edgeprune import plan
from edgeprune.cache import Cache
from edgeprune.clock import Deadline, Stopwatch
from edgeprune.data import Dataset
from edgeprune.network import Network
from edgeprune.network.layers import fold_batch_norms
from edgeprune.prune import stems
from edgeprune.prune.allocation import Allocation
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.factoring import Factoring
from edgeprune.prune.importance import SLIMMING_RATE, slimming_penalty
from edgeprune.prune.sparsity import Masks, choose_masks, masked
from edgeprune.prune.variants import Variant, at_resolution, like
from edgeprune.prune.widening import with_output_projections
from edgeprune.recipe import Recipe
from edgeprune.training import distributed, loop
from edgeprune.training.objective import AMPLE_EPOCHS
from edgeprune.training.recalibrate import recalibrate
from edgeprune.training.refit import refit
from edgeprune.training.trainer import Hyperparameters, Trainer

STATISTICS_BATCHES = 10  # A few hundred images give each layer's covariance many rows for every channel.
REFIT_BATCHES = 48  # A refit has an unknown for every weight, so its last layers need more.


def starting_point(recipe: Recipe, dense: Network) -> Network:
    """Fold BatchNorm away, which trains a quarter faster, unless the method reads it or the raw weights.

    An embedding that is an output gets a projection, so that its stream can be narrowed.
    """
    if recipe.repair == "refit" and (recipe.ratio or recipe.searches):
        dense = with_output_projections(dense, recipe.exclude)
    reads_raw = recipe.importance in ("l1", "l2", "bn") or recipe.repair == "bn" or recipe.sparsity
    return dense if reads_raw else fold_batch_norms(dense)


class Pruner:
    """A step's result depends only on its arguments and the recipe, whatever else has been tried before it."""

    def __init__(
        self,
        dense: Network,
        dataset: Dataset,
        recipe: Recipe,
        alignment: int,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._stopwatch = stopwatch or Stopwatch()
        self.recipe, self.dense = recipe, Student.of(starting_point(recipe, dense))
        self.limits = WidthLimits.of(self.dense.net, alignment, recipe.exclude, recipe.cap)
        self._dataset, self._memos = dataset, dict[str, dict]()

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.dense.net, self._dataset, self.recipe)

    def replay(self, steps: Sequence[plan.Step]) -> Student:
        student = self.dense
        for step in steps:
            match step:
                case plan.Prune():
                    student = self.prune(student, step)
                case plan.Factor():
                    student = self.factor(student, self.factoring(student), step)
                case plan.Repair():
                    student = self.repair(student, Deadline(replay=step.expired_checks))
                case plan.Sparsify():
                    student = self.sparsify(student, step)
                case plan.FineTune():
                    train = partial(loop.replay, runs=step.runs)
                    student = self._trained(
                        student, train, step.expected_epochs, step.batch_size, step.strong, step.slimming
                    )
        return student

    def analysis(self, student: Student) -> ImportanceAnalysis:
        def make() -> ImportanceAnalysis:
            teacher, recipe, seed = self.trainer.teacher, self.recipe, self.seed(student)
            sample = teacher.split.sample(STATISTICS_BATCHES * teacher.batch_size, seed)
            batches = distributed.Shared(sample, teacher.batch_size)
            return ImportanceAnalysis(
                student, self.limits, batches, teacher.match.probe, recipe.importance, seed, recipe.searches
            )

        return self._once(student, "analysis", make)

    def variant(self, student: Student, variant: Variant) -> Network | None:
        return self._once(student, variant, partial(at_resolution, student.net, variant))

    def new_stem(self, student: Student, variant: Variant) -> stems.Site | None:
        """Return the layers that the variant replaces with a fitted stem, if it does."""
        return self._once(student, "site", partial(stems.site_of, student.net)) if variant.patch else None

    def prune(self, student: Student, step: plan.Prune) -> Student:
        def fit_stem(site: stems.Site) -> stems.Stem:
            torch.manual_seed(seed := self.seed(student))
            return stems.fitted_stem(student.net, site, self.trainer.batches(STATISTICS_BATCHES, seed))

        analysis, variant = self.analysis(student), Variant(step.resolution, step.patch, step.pooling)
        dropped = tuple(block for block in analysis.blocks if block.sum in step.dropped_blocks)
        allocation = Allocation(step.units, dropped, rectified=step.relus)
        compensate = self.recipe.searches or self.recipe.repair == "refit"
        pruned = analysis.pruned(allocation, self.variant(student, variant), compensate)
        if step.patch and (site := self.new_stem(student, variant)):
            stem = self._once(student, "stem", partial(fit_stem, site))
            net = stems.grafted(pruned.net, site, stem, analysis.channels_kept(allocation, site.end))
            pruned = pruned.grown_to(stems.with_patches(net, step.patch) or net)
        return pruned.after(step)

    def factoring(self, student: Student) -> Factoring:
        torch.manual_seed(seed := self.seed(student))
        batches = self.trainer.batches(STATISTICS_BATCHES // 2, seed)
        return Factoring(student.net, batches, self.trainer.teacher.match.probe, self.limits.caps)

    def factor(self, student: Student, factoring: Factoring, step: plan.Factor) -> Student:
        return student.grown_to(factoring.factored(step.ranks)).after(step)

    def repair(self, student: Student, deadline: Deadline) -> Student:
        net, dense, teacher = student.net, self.dense.net, self.trainer.teacher
        if self.recipe.repair == "bn":
            net = self._recalibrated(student)
        elif self.recipe.repair == "refit":
            dense = like(dense, net)
            sample = teacher.split.sample(REFIT_BATCHES * teacher.batch_size, self.seed(student))
            net = min(refit(net, dense, student.kept, sample, deadline), net, key=self.trainer.loss)
        return student._replace(net=net).after(plan.Repair(expired_checks=tuple(deadline.expired_checks)))

    def sparsify(self, student: Student, step: plan.Sparsify) -> Student:
        student = student.after(step)
        student = student._replace(net=masked(student.net, self.masks(student) or {}))
        return student if self.recipe.repair == "none" else student._replace(net=self._recalibrated(student))

    def masks(self, student: Student) -> Masks | None:
        """Return the masks of a student that has just been made sparse. Its zeros are its smallest weights."""
        if not student.steps or not isinstance(step := student.steps[-1], plan.Sparsify):
            return None
        return choose_masks(student.net, step.amount, self.recipe.scope, self.recipe.exclude)

    def fine_tune(
        self,
        student: Student,
        length: loop.Length,
        settings: Hyperparameters,
        checkpoints: Cache | None = None,
    ) -> Student:
        train = partial(loop.fit, length=length, rate=settings.learning_rate, checkpoints=checkpoints)
        return student if length.is_empty else self._trained(student, train, *settings[1:])

    def slim(self, student: Student, length: loop.Length) -> Student:
        train = partial(loop.fit, length=length, rate=SLIMMING_RATE)
        return student if length.is_empty else self._trained(student, train, AMPLE_EPOCHS, 0, slimming=True)

    def steps_had(self, student: Student | None) -> float:
        """Return all of a student's training, in batches of the usual size."""
        tunings = [step for step in (student.steps if student else ()) if isinstance(step, plan.FineTune)]
        samples = sum(step.batch_size * sum(run.steps) for step in tunings for run in step.runs)
        return samples and samples / self.trainer.teacher.batch_size

    def seed(self, student: Student) -> int:
        return int(np.random.default_rng([self.recipe.seed, len(student.steps)]).integers(2**31))

    def _trained(
        self,
        student: Student,
        train: Callable,
        epochs: float,
        batch_size: int,
        strong: bool = False,
        slimming: bool = False,
    ) -> Student:
        earlier = (run for step in student.steps if isinstance(step, plan.FineTune) for run in step.runs)
        config = self.trainer.config(
            epochs, batch_size, strong, first_batch=sum(sum(run.steps) for run in earlier)
        )
        config = config._replace(penalty=slimming_penalty(student.net) if slimming else None)
        before = self._stopwatch.seconds["fine-tune"]
        with self._stopwatch.step("fine-tune"):
            net, runs = train(student.net, config, seed=self.seed(student), masks=self.masks(student))
        net = net if slimming else self.trainer.best_of(student.net, net, epochs)
        samples = sum(runs[-1].steps) * config.batch_size if runs else 0
        self.trainer.timed(net, (self._stopwatch.seconds["fine-tune"] - before) / max(samples, 1))
        step = plan.FineTune(
            runs=runs, expected_epochs=epochs, batch_size=config.batch_size, slimming=slimming, strong=strong
        )
        return student._replace(net=net).after(step)

    def _recalibrated(self, student: Student) -> Network:
        return recalibrate(student.net, self.trainer.batches(STATISTICS_BATCHES, self.seed(student)))

    def _once[Result](self, student: Student, key: Any, make: Callable[[], Result]) -> Result:
        """Memoize for the dense network, which a search may return to, and for the latest other student."""
        if (name := repr(student.steps)) not in self._memos:
            self._memos = {"()": self._memos.get("()", {}), name: {}}
        if key not in (memo := self._memos[name]):
            memo[key] = make()
        return memo[key]
