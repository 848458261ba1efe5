"""Rounds of cutting and recovering. Each is kept as it goes, so that a stopped run carries on."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from edgeprune import progress
from edgeprune.cache import Entry, Shelf
from edgeprune.network.layers import total_macs
from edgeprune.network.store import described, rebuilt
from edgeprune.prune.survey import Student
from edgeprune.recover.training import Checkpoint, Length
from edgeprune.search.coach import Coach
from edgeprune.search.drop import Drop
from edgeprune.search.schedule import Schedule

_TRAINING = "training"


class Cut(NamedTuple):
    """What a round starts from."""

    student: Student
    ms: float | None = None
    masks: dict[str, Tensor] | None = None


class Attempt(NamedTuple):
    """What a round ended with."""

    student: Student
    latency_ms: float | None
    drop: Drop
    ended: float  # On the monotonic clock.


class Rounds:
    def __init__(self, coach: Coach, schedule: Schedule, shelf: Shelf) -> None:
        self.coach, self.schedule, self._shelf = coach, schedule, shelf
        self.attempts: list[Attempt] = []
        self._stopped: tuple[Cut, Length] | None = None  # A round that was in training.
        self._facts: dict[str, Any] = {}  # The last that were kept.
        self._recall()

    @property
    def shares(self) -> Sequence[float] | None:
        """Those of the run that this one carries on."""
        return self._facts.get("shares")

    def run(
        self, shares: Sequence[float], cut: Callable[[], Cut], dense_ms: float | None = None
    ) -> list[Attempt]:
        """Each round trains for its share of what is left. `cut` goes by `attempts`."""
        if self._facts:
            progress.say(
                f"Carrying on from an earlier run, after {len(self.attempts)} of {len(shares)} rounds."
            )
            self.coach.prepare(self.schedule.left())
            self.coach.rate = self._facts["rate"]
            self.schedule.resume(Length(*self._facts["left"]))
        self._facts["shares"] = shares
        for share in shares[len(self.attempts) :]:
            self.add(cut, share, dense_ms)
        return self.attempts

    def add(self, cut: Callable[[], Cut], share: float, dense_ms: float | None) -> None:
        (start, length), self._stopped = self._stopped or (cut(), None), None
        macs = total_macs(start.student.net) / total_macs(self.coach.dense)
        # Latency falls more slowly than the arithmetic.
        self.schedule.size = start.ms / dense_ms if start.ms and dense_ms else macs**0.8
        student = self._trained(start, length, share) if share else start.student
        self.attempts.append(
            Attempt(student, start.ms, drop := self.coach.drop(student.net), time.monotonic())
        )
        self._keep(str(len(self.attempts)), Cut(student, start.ms), drop=drop)
        speed = f"{dense_ms / start.ms:.2f}x the unpruned speed, " if start.ms and dense_ms else ""
        progress.say(
            f"Round {len(self.attempts)}: {speed}{drop.points:+.2f} lost on training data set aside."
        )

    def _trained(self, start: Cut, length: Length | None, share: float) -> Student:
        def keep(checkpoint: Checkpoint) -> None:
            cut = start._replace(student=start.student._replace(net=checkpoint.net))
            self._keep(
                _TRAINING, cut, round=len(self.attempts), length=checkpoint.length, now=checkpoint.rate
            )

        if not self.schedule.trains and length is None:
            return start.student
        self.coach.prepare(self.schedule.left())
        reserve = self.coach.judging_seconds
        if length is None:
            return self.coach.tune(start.student, self.schedule.take(share, reserve), start.masks, keep)
        length = length._replace(seconds=min(length.seconds, self.schedule.seconds - reserve))
        return self.coach.tune(start.student, length, start.masks, keep, self._facts["now"])

    def _keep(self, name: str, cut: Cut, **facts: Any) -> None:
        facts |= {"shares": self.shares, "rate": self.coach.rate, "left": self.schedule.left(), "ms": cut.ms}
        parts = {"net": cut.student.net.state_dict(), "kept": cut.student.kept, "masks": cut.masks or {}}
        tensors = {
            f"{part}/{key}": one.contiguous().clone() for part in parts for key, one in parts[part].items()
        }
        self._shelf.put(
            name, Entry(facts | {"graph": described(cut.student.net)}, safetensors.torch.save(tensors))
        )

    def _recall(self) -> None:
        for entry in itertools.takewhile(bool, map(self._shelf.get, map(str, itertools.count(1)))):
            assert entry
            self._facts, cut = entry.facts, _cut_in(entry)
            self.attempts.append(Attempt(cut.student, cut.ms, Drop(*entry.facts["drop"]), time.monotonic()))
        if (entry := self._shelf.get(_TRAINING)) and entry.facts["round"] == len(self.attempts):
            self._facts, self._stopped = entry.facts, (_cut_in(entry), Length(*entry.facts["length"]))


def forget_rounds(shelf: Shelf, count: int) -> None:
    for name in (_TRAINING, *map(str, range(1, count + 1))):
        shelf.drop(name)


def _cut_in(entry: Entry) -> Cut:
    parts: dict[str, dict[str, Tensor]] = {"net": {}, "kept": {}, "masks": {}}
    for name, tensor in safetensors.torch.load(entry.blob).items():
        part, _, key = name.partition("/")
        parts[part][key] = tensor
    return Cut(
        Student(rebuilt(entry.facts["graph"], parts["net"]), parts["kept"]), entry.facts["ms"], parts["masks"]
    )
