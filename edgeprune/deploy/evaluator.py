"""Scores ONNX models on validation or test data, on the host or on the target."""

from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import onnx

from edgeprune import graph, quantize, tasks
from edgeprune.data import Run, Split
from edgeprune.deploy.deployer import Deployer
from edgeprune.deploy.keys import device_key, model_key
from edgeprune.records import ScoreBasis
from edgeprune.tasks.scoring import StoredScore
from edgeprune.training.onnx_module import scoring_runner

CHECKED_SAMPLES = (
    256  # These tell a trained classifier from chance. An eighth serves where each has many labels.
)


class Samples(NamedTuple):
    """How many samples each kind of score gets."""

    verdict: int  # Of val, for the baseline and the final model.
    compared: int  # Of val, for the candidates.
    few: int  # Of val, for the stages that decide nothing.
    tested: int  # Of the test split.


class Evaluator:
    def __init__(self, deployer: Deployer, baseline: onnx.ModelProto) -> None:
        self.deployer, self.baseline, self._task = deployer, baseline, deployer.dataset.task
        self._cache = deployer.cache.within("score", model_key(baseline))
        # Each sample of a split starts with the smaller ones, so the baseline answers for each batch only once.
        self._reference = tasks.Remembered(lambda inputs: self._baseline(inputs))
        self._scores: dict[tuple, tasks.Score] = {}

    @cached_property
    def _baseline(self) -> Run:
        return self._runner(self.baseline)

    def _runner(self, model: onnx.ModelProto) -> Run:
        return scoring_runner(model, self.deployer.dataset.val.batch([0]).inputs)

    def check_baseline(self) -> float:
        """Refuse a model that only guesses, or a metric that is upside down. Return the seconds that a sample takes."""

        def check() -> float:
            count = CHECKED_SAMPLES if self._task.kind == "classification" else CHECKED_SAMPLES // 8
            sample, started = self.split("val", count), self.deployer.stopwatch.elapsed
            score = tasks.evaluate(self._reference, sample, self._task, self._reference)
            seconds = (self.deployer.stopwatch.elapsed - started) / len(sample)
            if self._task.metric:
                tasks.check_direction(self._reference, sample, self._task)
            tasks.check_class_order(score, self.deployer.dataset)
            tasks.check_above_chance(score)
            return seconds

        return self._cache.within("check").call(float, check)

    @property
    def data_notes(self) -> list[str]:
        """Return the data's notes from the run that read the most, since broken files show only when they are read."""
        cache, notes = self.deployer.cache.within("notes"), self.deployer.dataset.notes
        cache.put(
            list[str], notes := max(notes, cache.get(list[str]) or [], key=lambda one: sum(map(len, one)))
        )
        return notes

    def split(self, name: str, count: int) -> Split:
        return getattr(self.deployer.dataset, name).sample(count, 0)

    def score(
        self, model: onnx.ModelProto, count: int, split: str = "val", on_target: bool = False
    ) -> tasks.Score:
        """Score up to `count` samples. The host stands in for the target wherever it gives the very same answers."""
        device, samples = self.deployer.device, self.split(split, count)
        on_target = on_target and device.can_run and not device.answers_as_host

        def make() -> tasks.Score:
            with ExitStack() as stack, self.deployer.stopwatch.step("score"):
                run: Run = self._reference
                if on_target:
                    run = stack.enter_context(self.deployer.on_target(model))
                elif model is not self.baseline:
                    simulated = quantize.simulated(model)
                    run = (
                        graph.Runner(simulated, native=True)
                        if device.answers_as_host
                        else self._runner(simulated)
                    )
                return tasks.evaluate(run, samples, self._task, self._reference)

        if (
            key := (model_key(model), split, len(samples), on_target and device_key(device))
        ) not in self._scores:
            self._scores[key] = self._cache.within(*key).call(StoredScore, make)
        return self._scores[key]

    def basis(self, precision: str, on_target: bool = True) -> ScoreBasis:
        """Say what the score of a model in this precision is. FP32 gives the same answers everywhere."""
        device = self.deployer.device
        exact = precision == "fp32" or device.answers_as_host or (on_target and device.can_run)
        return "measured" if exact else "simulated"

    def drop(
        self, model: onnx.ModelProto, count: int, split: str = "val", on_target: bool = False
    ) -> tasks.Drop:
        return tasks.paired_drop(
            self.score(self.baseline, count, split), self.score(model, count, split, on_target)
        )
