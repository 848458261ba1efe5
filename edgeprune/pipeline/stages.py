"""The costly stages of a build, each with the ingredients that its result is kept by."""

import math
import platform
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from edgeprune import models, progress, quantize, tasks
from edgeprune.cache import Entry
from edgeprune.network import Network
from edgeprune.pipeline import budget, describe, pruning
from edgeprune.pipeline.assessor import Assessor, Version
from edgeprune.pipeline.clock import Clock
from edgeprune.pipeline.deployer import NO_TRAINING, Deployer
from edgeprune.pipeline.keeping import Keeper, Pruned, device_key, model_key, settings_key
from edgeprune.recipe import Recipe
from edgeprune.records import Stage, StageName
from edgeprune.search.rounds import forget_rounds

PRUNING, MEASURING = "prune and fine-tune", "measure"


class Stages:
    def __init__(self, recipe: Recipe, subject: models.Subject, deployer: Deployer, clock: Clock) -> None:
        self.recipe, self.deployer, self.device, self.clock = recipe, deployer, deployer.device, clock
        self.dense, self.dataset = subject.model, subject.dataset
        self.keeper, self._dense_key = Keeper(self.dataset, clock), model_key(self.dense)
        self.budget = budget.Budget(recipe, clock, self.keeper.costs)
        self.versions: dict[StageName, Version] = {}
        self._notes: list[str] = []

    def choose_budget(self, dense: Network) -> int:
        choose = partial(budget.default_seconds, dense, len(self.dataset.train))
        self.budget.seconds = seconds = self.keeper.facts("load", choose, self._dense_key)
        return seconds

    def baseline(self, path: Path) -> onnx.ModelProto:
        """The dense model goes all the way first, so whatever the target refuses shows before any training."""
        plain = self.export(self.dense, self._dense_key)
        quantize.check_keep_float(plain, self.recipe.keep_float)
        self.deployer.save(plain, path)
        self.device.check(path)
        self.assessor = Assessor(self.device, self.dataset, plain, self.recipe.batch_size)
        seconds = self.budget.share(budget.SCORING_SHARE)
        check = partial(self.assessor.check_baseline, seconds)
        affordable = self.keeper.facts("check the baseline", check, self._dense_key, seconds)
        self.assessor.limit(self.budget.samples_to_score(affordable, len(self.dataset.val)))
        self.score("baseline", path, "fp32", plain)
        return plain

    def export(self, model: Network | onnx.ModelProto, key: str) -> onnx.ModelProto:
        def make() -> Entry:
            simplified = self.deployer.simplified(model)
            return Entry([self.deployer.parity, self.deployer.notes], simplified.SerializeToString())

        settings = (self.device.target.opset, self.recipe.batch_size, self.recipe.seed)
        (parity, notes), blob = self.keeper.stage("export", make, key, *settings)
        self.deployer.parity, self.deployer.notes = dict(parity), list(notes)
        with self.clock.step("export"):
            return self.deployer.fitted(onnx.ModelProto.FromString(blob))

    def compress(self, name: StageName, plain: onnx.ModelProto, last: bool) -> quantize.Compressed:
        """Only the model that will be deployed is worth training with its rounding."""

        def make() -> Entry:
            length = self.budget.rounded_training() if last else NO_TRAINING
            result = self.deployer.compress(plain, self.budget.quantizing(), length)
            return Entry({**vars(result), "model": None}, result.model.SerializeToString())

        recipe = self.recipe
        settings = repr(
            (recipe.precision, recipe.keep_float, recipe.allowed_drop, recipe.seed, last, recipe.epochs)
        )
        facts, blob = self.keeper.stage(
            "quantize", make, model_key(plain), device_key(self.device), settings, self.budget.seconds
        )
        compressed = quantize.Compressed(**facts | {"model": onnx.ModelProto.FromString(blob)})
        self.score(name, self.deployer.save(compressed.model), compressed.precision, plain)
        return compressed

    def score(self, name: StageName, path: Path, precision: str, plain: onnx.ModelProto) -> None:
        def make() -> dict:
            score = self.assessor.version(path, precision, plain).score
            return score.model_dump() | {"per_sample": score.per_sample.tolist()}

        place = precision != "fp32" and device_key(self.device)
        facts = self.keeper.facts(
            "score", make, path.read_bytes(), self._dense_key, len(self.assessor.val), place
        )
        score = tasks.Score(**facts | {"per_sample": np.array(facts["per_sample"])})
        self.versions[name] = Version(path, precision, plain, score)
        progress.say(f"{name.capitalize()}: {score.value:.1f} {score.metric} in {precision.upper()}.")

    def pruned(self, dense: Network, quantized: quantize.Compressed) -> Pruned:
        """A ratio depends on the target only through its alignment, so another target may reuse the model."""
        alignment = self.device.target.alignment[quantized.precision]
        target = (device_key(self.device), quantized.precision) if self.recipe.searches else alignment
        ingredients = (self._dense_key, settings_key(self.recipe), repr(target))

        def make() -> Entry:
            unseen, schedule = self.versions["baseline"].score, self.budget.schedule(quantized.hard)
            shelf = self.keeper.shelf.within(*ingredients)
            attempts, chosen = pruning.prune(
                dense, self.dataset, self.deployer, quantized, unseen, schedule, shelf
            )
            trials = [describe.trial(attempt, attempt is chosen, self.clock.started) for attempt in attempts]
            return Pruned(chosen.student.net if chosen else None, trials).entry()

        pruned = Pruned.of(self.keeper.stage(PRUNING, make, *ingredients))
        forget_rounds(self.keeper.shelf.within(*ingredients), len(pruned.trials))
        return pruned

    def measure(self) -> list[Stage]:
        def make() -> list[dict]:
            seconds = min(budget.MEASURING_SECONDS, self.budget.share(0.02) or math.inf)
            return [stage.model_dump() for stage in self.assessor.stages(self.versions, seconds)]

        machine = (
            self.recipe.host or platform.node()
        )  # Two with one kind of processor can differ by a quarter.
        files = (version.path.read_bytes() for version in self.versions.values())
        stages = self.keeper.facts(
            MEASURING, make, *files, machine, device_key(self.device), len(self.assessor.val)
        )
        return [Stage(**stage) for stage in stages]

    def settled(self, stages: list[Stage]) -> list[Stage]:
        """Where a sample of the held-out split leaves the verdict in doubt, more of it decides, whatever the time."""
        assessor, allowed, versions = self.assessor, self.recipe.allowed_drop, self.versions
        sampled, whole = len(assessor.val), len(assessor.whole)
        if sampled == whole:
            return stages
        scope = f"To keep to the time budget, accuracy is on {sampled} of {whole} held-out samples"
        while allowed is not None and assessor.in_doubt(
            versions["baseline"].score, versions["final"].score, allowed
        ):
            assessor.grow()
            for name in ("baseline", "final"):
                self.score(name, versions[name].path, versions[name].precision, versions[name].plain)
        if len(assessor.val) > sampled:
            scope += (
                f". That was too close to call, so the baseline and the final model got {len(assessor.val)}"
            )
        self._notes.append(f"{scope}.")
        return [
            one.model_copy(update={"accuracy": assessor.accuracy(self.versions[one.name])}) for one in stages
        ]

    def forget_timings(self) -> None:
        """And the model that a search chose by them."""
        for step in (MEASURING, PRUNING) if self.recipe.searches else (MEASURING,):
            self.keeper.forget(step)

    def notes(self) -> list[str]:
        notes = [*self.keeper.data_notes, *self._notes, *self.deployer.notes]
        if reused := [step for step in ("quantize", PRUNING, MEASURING) if step in self.keeper.reused]:
            notes.append(
                f"Taken from an earlier run: {', '.join(reused)}. `edgeprune cache --clear` forgets it."
            )
        return notes + self.budget.notes()
