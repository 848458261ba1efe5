"""Each stage's accuracy on the held-out split, and its latency and memory on the target."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx

from edgeprune import graph, harness, tasks
from edgeprune.data import Dataset, Run
from edgeprune.device import Device
from edgeprune.records import Accuracy, Speed, Stage, StageName

MIN_SAMPLES = 500  # A time budget may shorten the held-out split, but not below this.
TRIAL_SAMPLES, CHECKED_SAMPLES = 16, 256
SURE_ERRORS = 2.5  # Standard errors from the goal, past which a sample decides.
SAMPLE_GROWTH, REMEMBERED_BYTES = 1.3, 1 << 26


class Version(NamedTuple):
    """The model at one stage."""

    path: Path
    precision: str
    plain: onnx.ModelProto  # The float graph that it was made from.
    score: tasks.Score


class Assessor:
    def __init__(self, device: Device, dataset: Dataset, baseline: onnx.ModelProto, batch_size: int) -> None:
        self.device, self.task, self.val, self.batch_size = device, dataset.task, dataset.val, batch_size
        self.whole = dataset.val  # `val` may be a sample of it.
        self._plain = baseline
        self._reference = tasks.Remembered(lambda inputs: self._baseline(inputs))
        self._answers: dict[Path, dict] = {}  # For a sample that may yet have to grow.

    @cached_property
    def _baseline(self) -> graph.Runner:
        return graph.Runner(self._plain)

    def check_baseline(self, seconds: float | None) -> int:
        """Stop at once if the model is no better than guessing, or the user's metric is upside down.

        Gives the number of samples that the baseline can score in `seconds`.
        """
        if self.task.metric:
            tasks.check_direction(self._baseline, self.val.sample(32, 0), self.task)
        elif self.val.labelled:
            count = CHECKED_SAMPLES if self.task.kind == "classification" else CHECKED_SAMPLES // 8
            tasks.check_above_chance(tasks.evaluate(self._baseline, self.val.sample(count, 0), self.task))
        if seconds is None or len(self.val) <= MIN_SAMPLES:
            return len(self.val)
        trial = self.val.sample(TRIAL_SAMPLES, 0)
        inputs, started = trial.batch(range(len(trial))).inputs, time.monotonic()
        self._baseline(inputs)
        return max(MIN_SAMPLES, math.floor(seconds * len(trial) / (time.monotonic() - started)))

    def limit(self, count: int) -> None:
        if count < len(self.whole):
            self.val = self.whole.sample(count, 0)

    def grow(self) -> None:
        """The larger sample starts with the smaller, whose answers are kept."""
        self.val = self.whole.sample(math.ceil(len(self.val) * SAMPLE_GROWTH), 0)

    def in_doubt(self, before: tasks.Score, after: tasks.Score, allowed: float) -> bool:
        """Whether the whole split could put the drop on the other side of `allowed` from the sample."""
        drop, error = tasks.mean_and_error(before.per_sample - after.per_sample, before.metric)
        return abs(drop - allowed) < SURE_ERRORS * error * math.sqrt(1 - len(self.val) / len(self.whole))

    def version(self, path: Path, precision: str, plain: onnx.ModelProto) -> Version:
        with self._running(path, precision) as run:
            if self.val is not self.whole:
                run = tasks.Remembered(run, self._answers.setdefault(path, {}), REMEMBERED_BYTES)
            return Version(path, precision, plain, tasks.evaluate(run, self.val, self.task, self._reference))

    def stages(self, versions: Mapping[StageName, Version], seconds: float) -> list[Stage]:
        measured: dict[str, harness.Measurement] = {}
        if self.device.can_run:
            paths = {str(version.path): version.path for version in versions.values()}
            measured = harness.measure(paths, self.device, seconds=seconds, batch_size=self.batch_size)
        return [
            self._stage(name, version, measured.get(str(version.path))) for name, version in versions.items()
        ]

    def accuracy(self, version: Version) -> Accuracy:
        exact = self.device.can_run or version.precision == "fp32"
        score = version.score.model_dump(exclude={"chance"})
        return Accuracy(**score, basis="measured" if exact else "simulated")

    def _stage(self, name: StageName, version: Version, measured: harness.Measurement | None) -> Stage:
        macs, parameters = graph.count(version.plain)
        return Stage(
            name=name,
            precision=version.precision,
            accuracy=self.accuracy(version),
            latency=_speed(measured.latency) if measured else None,
            memory_bytes=measured.memory_bytes if measured else None,
            size_bytes=version.path.stat().st_size,
            macs=macs,
            parameters=parameters,
        )

    @contextmanager
    def _running(self, path: Path, precision: str) -> Iterator[Run]:
        """On the target, unless the host gives the very same answers with all of its cores."""
        device = self.device
        same_here = device.target.runtime == "onnxruntime" and device.is_local and not device.saturates
        if precision == "fp32" or same_here or not device.can_run:
            yield graph.Runner(graph.load(path))
        else:
            with device.open(path, self.batch_size) as session:
                yield session.run


def _speed(latency: harness.Latency) -> Speed:
    p50 = latency.p50
    return Speed(ms=p50.value, low_ms=p50.low, high_ms=p50.high, p99_ms=latency.p99_ms, basis="measured")
