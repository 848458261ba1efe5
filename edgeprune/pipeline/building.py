"""A build, top to bottom: baseline, prune, deploy, measure, report."""

import zlib

import torch

from edgeprune import graph, models, network, progress, quantize
from edgeprune.data import write_preprocess
from edgeprune.device import Device, write_bundle
from edgeprune.network import Network
from edgeprune.pipeline import describe, pruning, verdict
from edgeprune.pipeline.clock import Clock
from edgeprune.pipeline.deployer import Deployer
from edgeprune.pipeline.folder import OutputFolder
from edgeprune.pipeline.keeping import Pruned, model_key
from edgeprune.pipeline.stages import Stages
from edgeprune.recipe import Recipe
from edgeprune.records import Report, Speed, Stage
from edgeprune.recover.hardware import reuse_freed_memory
from edgeprune.report.previews import Preview, previews
from edgeprune.search.latency import LatencyModel

# An engine rounds in other places than the simulation does; past this it computes something else.
ENGINE_TOLERANCE = 0.5


class Build:
    def __init__(
        self, recipe: Recipe, subject: models.Subject, device: Device, out: OutputFolder, clock: Clock
    ) -> None:
        self.recipe, self.device, self.out, self.clock = recipe, device, out, clock
        self.dense, self.dataset = subject.model, subject.dataset
        self.deployer = Deployer(device, self.dataset, recipe, out.scratch)
        self.stages = Stages(recipe, subject, self.deployer, clock)
        self.notes = [*subject.notes, *device.notes]
        self.pruned = Pruned(None, [])

    @torch.random.fork_rng(devices=[])
    def run(self) -> Report:
        reuse_freed_memory()
        pruning.check_request(self.recipe, self.dense, self.device.target)
        prunes = pruning.prunes(self.recipe, self.dense)
        self._choose_budget(prunes)
        stages = self.stages
        plain = stages.baseline(self.out.staged / "baseline.onnx")
        compressed = quantized = stages.compress("quantized baseline", plain, last=not prunes)
        if isinstance(self.dense, Network) and prunes:
            self.pruned = stages.pruned(self.dense, quantized)
        if self.pruned.net:
            plain = stages.export(self.pruned.net, model_key(self.pruned.net))
            stages.score("pruned", self.deployer.save(plain), "fp32", plain)
            compressed = stages.compress("final", plain, last=True)
        else:
            stages.versions["final"] = stages.versions["quantized baseline"]
        results = stages.measure()
        if self._gains_nothing(results):
            self.notes.append("No pruned model was faster within the goal, so this one is only quantized.")
            trials = [trial.model_copy(update={"chosen": False}) for trial in self.pruned.trials]
            self.pruned, compressed = Pruned(None, trials), quantized
            stages.versions["final"] = stages.versions["quantized baseline"]
            results = [*results[:2], results[1].model_copy(update={"name": "final"})]
        results = stages.settled(results)
        self._estimate(results)
        self._write(compressed)
        report = self._report(results, compressed)
        if not report.passed:  # A busy machine may be to blame.
            stages.forget_timings()
        return report

    def previews(self) -> list[list[Preview]]:
        if not (self.recipe.previews and self.dataset.val.images):
            return []
        paths = (self.out.staged / name for name in ("baseline.onnx", "model.onnx"))
        return previews(self.dataset, [graph.Runner(graph.load(path)) for path in paths])

    def _choose_budget(self, prunes: bool) -> None:
        if (
            isinstance(self.dense, Network)
            and prunes
            and self.recipe.time_budget is self.recipe.epochs is None
        ):
            seconds = self.stages.choose_budget(self.dense)
            self.notes.append(
                f"The time budget is {seconds // 60} min; a longer --time-budget gives a better model."
            )
        for note in (*self.notes, *self.dataset.notes):
            progress.say(note)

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
        notes = [*self.notes, *self.stages.notes(), *compressed.notes]
        layers = []
        if isinstance(self.dense, Network):
            layers = describe.layers(self.dense, self._shipped())
            notes += describe.pruning_notes(self.recipe, self.dense, self._shipped())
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
