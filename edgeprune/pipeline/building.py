"""A build, top to bottom: baseline, prune, deploy, measure, report."""

import math
import zlib
from pathlib import Path

import onnx
import torch

from edgeprune import graph, models, network, progress, quantize
from edgeprune.data import write_preprocess
from edgeprune.device import Device, write_bundle
from edgeprune.network import Network
from edgeprune.pipeline import budget, describe, keeping, pruning, verdict
from edgeprune.pipeline.assessor import Assessor, Version
from edgeprune.pipeline.clock import Clock
from edgeprune.pipeline.deployer import Deployer
from edgeprune.pipeline.folder import OutputFolder
from edgeprune.prune.resolution import working_size
from edgeprune.recipe import Recipe
from edgeprune.records import Report, Speed, Stage, StageName
from edgeprune.recover.hardware import reuse_freed_memory
from edgeprune.search.latency import LatencyModel
from edgeprune.search.schedule import Schedule

# An engine rounds in other places than the simulation does; past this it computes something else.
ENGINE_TOLERANCE = 0.5


class Build:
    def __init__(
        self, recipe: Recipe, subject: models.Subject, device: Device, out: OutputFolder, clock: Clock
    ) -> None:
        self.recipe, self.device, self.out, self.clock = recipe, device, out, clock
        self.dense, self.dataset = subject.model, subject.dataset
        self.deployer = Deployer(device, self.dataset, recipe, out.scratch)
        self.notes = [*subject.notes, *device.notes]
        self.versions: dict[StageName, Version] = {}
        self.pruned = keeping.Pruned(None, [])
        self.kept_at: Path | None = None
        self.seconds = recipe.time_budget

    @torch.random.fork_rng(devices=[])
    def run(self) -> Report:
        reuse_freed_memory()
        pruning.check_request(self.recipe, self.dense, self.device.target)
        self._choose_budget()
        compressed = quantized = self._baseline()
        if isinstance(self.dense, Network) and pruning.prunes(self.recipe, self.dense):
            with self.clock.step("prune and fine-tune"):
                self.pruned = self._prune(self.dense, quantized)
        if self.pruned.net:
            with self.clock.step("export"):
                plain = self.deployer.to_onnx(self.pruned.net)
            self._score("pruned", self.deployer.save(plain), "fp32", plain)
            compressed = self._quantize("final", plain)
        else:
            self.versions["final"] = self.versions["quantized baseline"]
        with self.clock.step("measure"):
            stages = self.assessor.stages(
                self.versions, min(budget.MEASURING_SECONDS, self._share(0.02) or math.inf)
            )
        if self._gains_nothing(stages):
            self.notes.append("No pruned model was faster within the goal, so this one is only quantized.")
            trials = [trial.model_copy(update={"chosen": False}) for trial in self.pruned.trials]
            self.pruned, compressed = keeping.Pruned(None, trials), quantized
            stages = [*stages[:2], stages[1].model_copy(update={"name": "final"})]
        self._estimate(stages)
        self._write(compressed)
        report = self._report(stages, compressed)
        if self.kept_at and not report.passed:  # A busy machine may be to blame, so a rerun starts afresh.
            keeping.forget(self.kept_at)
        return report

    def _choose_budget(self) -> None:
        unbounded = self.seconds is None and self.recipe.epochs is None
        if unbounded and isinstance(self.dense, Network) and pruning.prunes(self.recipe, self.dense):
            self.seconds = budget.default_seconds(self.dense, len(self.dataset.train))
            self.notes.append(
                f"The time budget is {self.seconds // 60} min; a longer --time-budget gives a better model."
            )
        for note in (*self.notes, *self.dataset.notes):
            progress.say(note)

    def _baseline(self) -> quantize.Compressed:
        """The dense model goes all the way first, so whatever the target refuses shows before any training."""
        with self.clock.step("export"):
            plain = self.deployer.to_onnx(self.dense)
            quantize.check_keep_float(plain, self.recipe.keep_float)
            path = self.deployer.save(plain, self.out.staged / "baseline.onnx")
            self.device.check(path)
        with self.clock.step("check the baseline"):
            self.assessor = Assessor(self.device, self.dataset, plain, self.recipe.batch_size)
            self.assessor.check_baseline()
            if seconds := self._share(budget.SCORING_SHARE):
                self.assessor.limit(seconds)
        quantized = self._quantize("quantized baseline", plain)
        self._score("baseline", path, "fp32", plain)
        self.versions = dict(reversed(self.versions.items()))
        return quantized

    def _prune(self, dense: Network, quantized: quantize.Compressed) -> keeping.Pruned:
        self.kept_at = keeping.place(dense, self.dataset, self.recipe, self.device, quantized.precision)
        if pruned := keeping.recall(self.kept_at):
            self.notes.append(
                "The pruned model is from an earlier run; `edgeprune cache --clear` forgets it."
            )
            return pruned
        unseen = self.versions["baseline"].score
        attempts, chosen = pruning.prune(
            dense, self.dataset, self.deployer, quantized, unseen, self._schedule()
        )
        trials = [describe.trial(attempt, attempt is chosen, self.clock.started) for attempt in attempts]
        pruned = keeping.Pruned(chosen.net if chosen else None, trials)
        keeping.keep(self.kept_at, pruned)
        return pruned

    def _quantize(self, name: StageName, plain: onnx.ModelProto) -> quantize.Compressed:
        with self.clock.step("quantize"):
            compressed = self.deployer.compress(plain, self._share(budget.QUANTIZING_SHARE))
            path = self.deployer.save(compressed.model)
        self._score(name, path, compressed.precision, plain)
        return compressed

    def _score(self, name: StageName, path: Path, precision: str, plain: onnx.ModelProto) -> None:
        with self.clock.step("score"):
            self.versions[name] = self.assessor.version(path, precision, plain)
        score = self.versions[name].score
        progress.say(f"{name.capitalize()}: {score.value:.1f} {score.metric} in {precision.upper()}.")

    def _share(self, share: float) -> float | None:
        return self.seconds and self.seconds * share

    def _schedule(self) -> Schedule:
        """Pruning gets all but what the later stages will need, going by what they took for the dense model."""
        if self.seconds is None:
            return Schedule(epochs=self.recipe.epochs)
        later = budget.finishing_seconds(self.clock.seconds)
        return Schedule(
            self.clock.started + 0.99 * self.seconds - later, self.recipe.epochs, self.clock.seconds["score"]
        )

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
            *self.dataset.notes,
            *self.assessor.notes,
            *self.deployer.notes,
            *compressed.notes,
        ]
        layers = []
        if isinstance(self.dense, Network):
            layers = describe.layers(self.dense, self._shipped())
            if (size := working_size(self._shipped())) != working_size(self.dense):
                notes.append(
                    f"The model shrinks its input to {size[0]}x{size[1]} as its first step; --no-resize forbids that."
                )
        if isinstance(self.recipe.sparsity, float) and self.recipe.sparsity:
            notes.append(
                "Unstructured zeros make the file compress better. They do not make this target faster."
            )
        if self.seconds and self.clock.elapsed > self.seconds:
            notes.append(
                f"The build took {self.clock.elapsed:.0f} s: its fixed steps did not fit the time budget."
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
            notes=list(dict.fromkeys(notes)),
        )
