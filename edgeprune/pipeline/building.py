"""A build, top to bottom: baseline, prune, deploy, measure, report."""

import dataclasses
import math
import platform
import zlib
from functools import partial
from pathlib import Path

import onnx
import torch

from edgeprune import graph, models, network, progress, quantize, tasks
from edgeprune.cache import Entry
from edgeprune.data import write_preprocess
from edgeprune.device import Device, write_bundle
from edgeprune.network import Network
from edgeprune.pipeline import budget, describe, pruning, verdict
from edgeprune.pipeline.assessor import Assessor, Version
from edgeprune.pipeline.clock import Clock
from edgeprune.pipeline.deployer import Deployer
from edgeprune.pipeline.folder import OutputFolder
from edgeprune.pipeline.keeping import Keeper, Pruned, device_key, model_key, settings_key
from edgeprune.recipe import Recipe
from edgeprune.records import Report, Speed, Stage, StageName
from edgeprune.recover.hardware import reuse_freed_memory
from edgeprune.recover.training import Length
from edgeprune.report.previews import Preview, previews
from edgeprune.search.latency import LatencyModel
from edgeprune.search.rounds import forget_rounds

# An engine rounds in other places than the simulation does; past this it computes something else.
ENGINE_TOLERANCE = 0.5
PRUNING, MEASURING = "prune and fine-tune", "measure"


class Build:
    def __init__(
        self, recipe: Recipe, subject: models.Subject, device: Device, out: OutputFolder, clock: Clock
    ) -> None:
        self.recipe, self.device, self.out, self.clock = recipe, device, out, clock
        self.dense, self.dataset = subject.model, subject.dataset
        self.deployer = Deployer(device, self.dataset, recipe, out.scratch)
        self.keeper, self._dense_key = Keeper(self.dataset, clock), model_key(self.dense)
        self.budget = budget.Budget(recipe, clock, self.keeper.costs)
        self.notes = [*subject.notes, *device.notes]
        self.versions: dict[StageName, Version] = {}
        self.pruned = Pruned(None, [])

    @torch.random.fork_rng(devices=[])
    def run(self) -> Report:
        reuse_freed_memory()
        pruning.check_request(self.recipe, self.dense, self.device.target)
        prunes = pruning.prunes(self.recipe, self.dense)
        self._choose_budget(prunes)
        plain = self._baseline()
        compressed = quantized = self._quantize("quantized baseline", plain, last=not prunes)
        if isinstance(self.dense, Network) and prunes:
            self.pruned = self._prune(self.dense, quantized)
        if self.pruned.net:
            plain = self._export(self.pruned.net, model_key(self.pruned.net))
            self._score("pruned", self.deployer.save(plain), "fp32", plain)
            compressed = self._quantize("final", plain, last=True)
        else:
            self.versions["final"] = self.versions["quantized baseline"]
        stages = self._measure()
        if self._gains_nothing(stages):
            self.notes.append("No pruned model was faster within the goal, so this one is only quantized.")
            trials = [trial.model_copy(update={"chosen": False}) for trial in self.pruned.trials]
            self.pruned, compressed = Pruned(None, trials), quantized
            stages = [*stages[:2], stages[1].model_copy(update={"name": "final"})]
        self._estimate(stages)
        self._write(compressed)
        report = self._report(stages, compressed)
        if not report.passed:  # A busy machine may be to blame, so what rests on timings is not kept.
            for step in (MEASURING, PRUNING)[: 1 + self.recipe.searches]:
                self.keeper.forget(step)
        return report

    def previews(self) -> list[list[Preview]]:
        paths = (self.out.staged / name for name in ("baseline.onnx", "model.onnx") if self.recipe.previews)
        return previews(self.dataset, [graph.Runner(graph.load(path)) for path in paths])

    def _choose_budget(self, prunes: bool) -> None:
        if isinstance(self.dense, Network) and prunes and self.budget.seconds is self.recipe.epochs is None:
            choose = partial(budget.default_seconds, self.dense, len(self.dataset.train))
            self.budget.seconds = seconds = self.keeper.facts("load", choose, self._dense_key)
            self.notes.append(
                f"The time budget is {seconds // 60} min; a longer --time-budget gives a better model."
            )
        for note in (*self.notes, *self.dataset.notes):
            progress.say(note)

    def _baseline(self) -> onnx.ModelProto:
        """The dense model goes all the way first, so whatever the target refuses shows before any training."""
        plain = self._export(self.dense, self._dense_key)
        quantize.check_keep_float(plain, self.recipe.keep_float)
        path = self.deployer.save(plain, self.out.staged / "baseline.onnx")
        self.device.check(path)
        self.assessor = Assessor(self.device, self.dataset, plain, self.recipe.batch_size)
        seconds = self.budget.share(budget.SCORING_SHARE)
        check = partial(self.assessor.check_baseline, seconds)
        self.assessor.limit(self.keeper.facts("check the baseline", check, self._dense_key, seconds))
        self._score("baseline", path, "fp32", plain)
        return plain

    def _export(self, model: Network | onnx.ModelProto, key: str) -> onnx.ModelProto:
        def make() -> Entry:
            simplified = self.deployer.simplified(model)
            return Entry([self.deployer.parity, self.deployer.notes], simplified.SerializeToString())

        settings = (self.device.target.opset, self.recipe.batch_size, self.recipe.seed)
        (parity, notes), blob = self.keeper.stage("export", make, key, *settings)
        self.deployer.parity, self.deployer.notes = dict(parity), list(notes)
        with self.clock.step("export"):
            return self.deployer.fitted(onnx.ModelProto.FromString(blob))

    def _quantize(self, name: StageName, plain: onnx.ModelProto, last: bool) -> quantize.Compressed:
        """Only the model that will be deployed is worth training with its rounding."""

        def make() -> Entry:
            length = self.budget.rounded_training() if last else Length(0)
            result = self.deployer.compress(plain, self.budget.share(budget.QUANTIZING_SHARE), length)
            return Entry({**vars(result), "model": None}, result.model.SerializeToString())

        recipe = self.recipe
        settings = repr(
            (recipe.precision, recipe.keep_float, recipe.allowed_drop, recipe.seed, last, recipe.epochs)
        )
        facts, blob = self.keeper.stage(
            "quantize", make, model_key(plain), device_key(self.device), settings, self.budget.seconds
        )
        compressed = dataclasses.replace(quantize.Compressed(**facts), model=onnx.ModelProto.FromString(blob))
        self._score(name, self.deployer.save(compressed.model), compressed.precision, plain)
        return compressed

    def _score(self, name: StageName, path: Path, precision: str, plain: onnx.ModelProto) -> None:
        def make() -> dict:
            return self.assessor.version(path, precision, plain).score.model_dump()

        place = precision != "fp32" and device_key(self.device)
        facts = self.keeper.facts(
            "score", make, path.read_bytes(), self._dense_key, len(self.assessor.val), place
        )
        self.versions[name] = Version(path, precision, plain, score := tasks.Score(**facts))
        progress.say(f"{name.capitalize()}: {score.value:.1f} {score.metric} in {precision.upper()}.")

    def _prune(self, dense: Network, quantized: quantize.Compressed) -> Pruned:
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

    def _measure(self) -> list[Stage]:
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

    def _gains_nothing(self, stages: list[Stage]) -> bool:
        if not (self.recipe.searches and self.pruned.trials):
            return False
        before, after = stages[1].latency, stages[-1].latency
        return not self.pruned.net or bool(before and after and after.ms >= before.ms)

    def _estimate(self, stages: list[Stage]) -> None:
        """With no device, a goal in milliseconds is judged by the cost model."""
        if (
            isinstance(self.dense, Network)
            and not self.device.can_run
            and (self.recipe.speedup or self.recipe.latency_ms)
        ):
            model = LatencyModel(self.dense, self.device.target.runtime != "onnxruntime", None, None)
            for stage, net in ((stages[1], self.dense), (stages[-1], self._shipped())):
                stage.latency = Speed(ms=model.predict(net), basis="estimated")

    def _shipped(self) -> Network:
        return self.pruned.net or self.dense

    def _write(self, compressed: quantize.Compressed) -> None:
        staged, device, batch_size = self.out.staged, self.device, self.recipe.batch_size
        path = self.deployer.save(compressed.model, staged / "model.onnx")
        self.deployer.parity["quantize"] = compressed.error
        write_preprocess(staged, self.dataset, graph.Runner(compressed.model))
        if isinstance(self.dense, Network):
            network.save(self._shipped(), staged / "pruned")
        if device.target.runtime != "onnxruntime":
            with self.clock.step("build the engine"):
                if device.can_build:
                    device.build_engine(path, staged / "model.engine", batch_size)
                elif parser := device.check(path):
                    self.notes.append(f"{parser} parses model.onnx.")
                if device.can_run:
                    self.deployer.check_engine(compressed.model, path, ENGINE_TOLERANCE)
        if not device.can_run:
            command = write_bundle(staged / "bundle", path, device.target, batch_size)
            self.notes.append(f"To measure it, copy the bundle folder to the device and run: {command}")

    def _report(self, stages: list[Stage], compressed: quantize.Compressed) -> Report:
        notes = [
            *self.notes,
            *self.keeper.data_notes,
            *self.assessor.notes,
            *self.deployer.notes,
            *compressed.notes,
        ]
        layers = []
        if isinstance(self.dense, Network):
            layers = describe.layers(self.dense, self._shipped())
            notes += describe.pruning_notes(self.recipe, self.dense, self._shipped())
        if reused := [
            step for step in dict.fromkeys(self.keeper.reused) if step in ("quantize", PRUNING, MEASURING)
        ]:
            notes.append(
                f"Taken from an earlier run: {', '.join(reused)}. `edgeprune cache --clear` forgets it."
            )
        return Report(
            target=self.device.target.name,
            recipe=describe.settings(self.recipe),
            command=describe.command(self.recipe),
            stages=stages,
            checks=verdict.checks(self.recipe, stages),
            layers=layers,
            precisions=compressed.layers,
            trials=self.pruned.trials,
            parity=self.deployer.parity,
            compressed_bytes=len(zlib.compress(compressed.model.SerializeToString(), 1)),
            seconds={**self.clock.seconds, "total": self.clock.elapsed},
            device=self.device.state().model_dump() if self.device.can_run else {},
            versions=describe.versions(),
            notes=list(dict.fromkeys([*notes, *self.budget.notes()])),
        )
