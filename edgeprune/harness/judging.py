"""Gathering the evidence for each of a gate's limits."""

from dataclasses import dataclass, field
from pathlib import Path

from edgeprune.device import Device
from edgeprune.errors import InputError
from edgeprune.harness.accuracy import score, unpruned
from edgeprune.harness.limits import MB, SAMPLED, LimitCheck, Limits, exact, growth, overall, sampled
from edgeprune.harness.measurement import Measurement
from edgeprune.harness.paths import PathLike
from edgeprune.harness.results import Accuracy, BenchEntry
from edgeprune.harness.rounds import Rounds, measure
from edgeprune.harness.settings import Settings
from edgeprune.harness.statistics import ROUNDS_FOR_A_VERDICT, Estimate

SAMPLES_FOR_P99 = 100


@dataclass
class LimitChecker:
    """`baseline` is a model to measure in this run, or a stored result."""

    model: Path
    baseline: Path | BenchEntry | None
    limits: Limits
    device: Device
    settings: Settings
    measurements: dict[str, Measurement] = field(default_factory=dict)
    scores: dict[str, Accuracy] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def size(self) -> list[LimitCheck]:
        size = self.model.stat().st_size
        found = {"max_size_mb": exact(size / MB)}
        if isinstance(self.baseline, Path):
            found["max_size_growth"] = growth(exact(size), exact(self.baseline.stat().st_size))
        elif self.baseline is not None:
            found["max_size_growth"] = growth(exact(size), exact(self.baseline.measurement.size_bytes))
        return self._checks(found)

    def accuracy(self, data: PathLike | None) -> list[LimitCheck]:
        """The score on this data is judged as it stands: the same files give the same verdict every time."""
        if data is None:
            return []
        ours = self._score("model", self.model, data)
        found = {"min_accuracy": exact(ours.score.value)}
        if self.limits.max_drop is not None and self.baseline is not None:
            if isinstance(self.baseline, Path):
                theirs = self._score("baseline", self.baseline, data)
            else:
                theirs = _stored_accuracy(self.baseline, ours)
            found["max_drop"] = exact(theirs.score.value - ours.score.value)
        return self._checks(found)

    def sampled(self) -> list[LimitCheck]:
        """Add rounds until every limit on latency and memory is met, one is broken, or time is up."""
        if not self.limits.among(SAMPLED):
            return []
        models = {"model": self.model}
        if self.limits.among(["max_slowdown", "max_memory_growth"]):
            if isinstance(self.baseline, Path):
                models["baseline"] = self.baseline
            else:
                self.notes.append(
                    "The baseline was measured in an earlier run, so the interval cannot show any change "
                    "in the device's load or temperature since. On a shared machine, give the model itself."
                )
        self.measurements = measure(
            models,
            self.device,
            seconds=self.settings.seconds,
            batch_size=self.settings.batch_sizes[0],
            interval_ms=self.settings.interval_ms,
            min_rounds=ROUNDS_FOR_A_VERDICT,
            min_samples=1 if self.limits.max_p99_ms is None else SAMPLES_FOR_P99,
            settled=lambda rounds: overall(self._so_far(rounds)) != "inconclusive",
        )
        return self._so_far({name: measured.rounds for name, measured in self.measurements.items()})

    def _so_far(self, rounds: Rounds) -> list[LimitCheck]:
        interleaved = "baseline" in rounds
        stored = self.baseline.measurement.rounds if isinstance(self.baseline, BenchEntry) else []
        theirs = rounds.get("baseline", stored)
        if theirs and theirs[0].batch_size != rounds["model"][0].batch_size:
            raise InputError(
                f"The model runs at batch {rounds['model'][0].batch_size} and the baseline at batch "
                f"{theirs[0].batch_size}. Export both for one batch size, and give it as --batch-size."
            )
        keys = self.limits.among(SAMPLED)
        return self._checks({key: sampled(key, rounds["model"], theirs, interleaved) for key in keys})

    def _score(self, role: str, path: Path, data: PathLike) -> Accuracy:
        reference = self.baseline if isinstance(self.baseline, Path) else unpruned(self.model)
        self.scores[role], notes = score(path, data, self.device, self.settings.batch_sizes[0], reference)
        self.notes += notes
        return self.scores[role]

    def _checks(self, found: dict[str, Estimate]) -> list[LimitCheck]:
        return [self.limits.check(key, found[key]) for key in self.limits.among(list(found))]


def _stored_accuracy(stored: BenchEntry, ours: Accuracy) -> Accuracy:
    if stored.accuracy is None or stored.accuracy.fingerprint != ours.fingerprint:
        raise InputError(
            "The stored baseline has no accuracy for this data. "
            "Store it again with edgeprune bench --data, or give the baseline model itself."
        )
    return stored.accuracy
