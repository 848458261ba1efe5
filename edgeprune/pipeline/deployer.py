"""From a network to the files that a target runs, with the outputs compared after every stage."""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import onnx
import torch

from edgeprune import graph, network, quantize
from edgeprune.data import Arrays, Dataset
from edgeprune.device import Device
from edgeprune.network import Network
from edgeprune.quantize.compressing import TOLERANCE
from edgeprune.quantize.sensitivity import JUDGED_SAMPLES
from edgeprune.recipe import Recipe
from edgeprune.recover.rounding import train_rounded
from edgeprune.recover.training import Length

CALIBRATION_SAMPLES, CALIBRATION_BATCH = 256, 8
PARITY_SAMPLES = 4
NO_TRAINING, FEWEST_TRAINING_SECONDS = Length(0), 5
TIMING_SECONDS = 0.25  # For each model.


class Deployer:
    def __init__(self, device: Device, dataset: Dataset, recipe: Recipe, scratch: Path) -> None:
        self.device, self.target, self.recipe = device, device.target, recipe
        self._dataset = dataset
        self.parity: dict[str, float] = {}  # The worst relative change that each stage made.
        self.notes: list[str] = []
        self._calibration = dataset.train.sample(CALIBRATION_SAMPLES, recipe.seed)
        self._samples = self._calibration.batch(range(min(PARITY_SAMPLES, len(self._calibration)))).inputs
        self._paths = (scratch / f"{index}.onnx" for index in itertools.count())

    def to_onnx(self, model: Network | onnx.ModelProto) -> onnx.ModelProto:
        """Float32, simplified, and in the target's opset and operators."""
        return self.fitted(self.simplified(model))

    def simplified(self, model: Network | onnx.ModelProto) -> onnx.ModelProto:
        if isinstance(model, onnx.ModelProto):
            outputs: Arrays = graph.Runner(model)(self._samples)
        else:
            with torch.no_grad():
                tensors = network.flatten(model(*map(torch.tensor, self._samples)))
            model = self._export(model)
            outputs = self._compare("export", [tensor.numpy() for tensor in tensors], model)
        model, notes = graph.simplify(model, self._samples)
        self.notes += notes
        self._compare("simplify", outputs, model)
        return model

    def fitted(self, model: onnx.ModelProto) -> onnx.ModelProto:
        fitted = graph.fit_target(model, self.target)
        self.parity.setdefault("opset", 0)
        if fitted.graph.node != model.graph.node or fitted.opset_import != model.opset_import:
            self._compare("opset", graph.Runner(model)(self._samples), fitted)
        return fitted

    def compress(
        self, model: onnx.ModelProto, seconds: float | None, training: Length = NO_TRAINING
    ) -> quantize.Compressed:
        """`training` is for a model that calibration alone does not bring within the tolerance."""
        started = time.monotonic()

        def train(rehearsal: quantize.Rehearsal) -> onnx.ModelProto | None:
            # The calibration samples judge the result, so they are not trained on.
            rest, _ = self._dataset.train.partition(JUDGED_SAMPLES, self.recipe.seed)
            length = training._replace(seconds=training.seconds - (time.monotonic() - started))
            if length.seconds < FEWEST_TRAINING_SECONDS or not length.epochs or not len(rest):
                return None
            return train_rounded(rehearsal, rest, self._dataset.task, length, self.recipe.seed)

        allowed = None if self._dataset.metric else self.recipe.allowed_drop
        return quantize.compress(
            model,
            self.target,
            self.batches,
            precision=self.recipe.precision,
            keep_float=self.recipe.keep_float,
            time_models=self.time_models if self.device.can_run else None,
            seconds=seconds,
            train=train,
            tolerance=TOLERANCE
            * min(0.3 + 0.7 * (1 if allowed is None else allowed), 1),  # It suits a point.
        )

    def batches(self) -> Iterator[Arrays]:
        return (batch.inputs for batch in self._calibration.batches(CALIBRATION_BATCH))

    def save(self, model: onnx.ModelProto, path: Path | None = None) -> Path:
        path = path or next(self._paths)
        graph.save(model, path, self.target)
        return path

    def draft(self, net: Network, precision: str) -> onnx.ModelProto:
        """As fast as the deployed model will be, and made in a moment. Its outputs mean nothing."""
        return quantize.draft(graph.fit_target(self._export(net), self.target), self.target, precision)

    def time_models(self, models: Sequence[onnx.ModelProto]) -> list[float]:
        """Median latencies on the target, measured side by side."""
        paths = list(map(self.save, models))
        samples = self.device.time_models(paths, TIMING_SECONDS * len(paths))
        for path in paths:
            path.unlink()
        return list(map(median, samples))

    def check_engine(self, model: onnx.ModelProto, path: Path, tolerance: float) -> None:
        with self.device.open(path, self.recipe.batch_size) as session:
            outputs = session.run(self._samples)
        self.parity["engine"] = graph.check_parity(
            "engine", graph.Runner(model)(self._samples), outputs, tolerance
        )

    def _export(self, net: Network) -> onnx.ModelProto:
        return graph.export(net, network.example_inputs(net, self.recipe.batch_size), self.target.opset)

    def _compare(self, stage: str, before: Arrays, model: onnx.ModelProto) -> Arrays:
        after = graph.Runner(model)(self._samples)
        self.parity[stage] = max(graph.check_parity(stage, before, after), self.parity.get(stage, 0))
        return after
