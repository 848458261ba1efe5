"""Each stage's result, kept by what went into it: a stopped build carries on, and a second one reuses."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx

from edgeprune.cache import Entry, Ingredient, Shelf, digest
from edgeprune.data import Dataset
from edgeprune.device import Device
from edgeprune.network import Network
from edgeprune.network.store import described, deserialized, serialized
from edgeprune.pipeline import describe
from edgeprune.pipeline.clock import Clock
from edgeprune.recipe import Job
from edgeprune.records import Trial

# The model and the data are known by their contents, and the target by what each stage takes from it.
_NOT_SETTINGS = {*describe.SOURCES, "weights", "out", "target", "host", "previews", "distributed"}


def shelf_for(dataset: Dataset) -> Shelf:
    """What the user's own loader or functions will return cannot be known, so with those nothing is kept."""
    fingerprint = None if dataset.metric or dataset.loss else dataset.fingerprint
    return Shelf(fingerprint).within(repr(describe.versions()))


class Keeper:
    def __init__(self, dataset: Dataset, clock: Clock) -> None:
        self.shelf, self._clock = shelf_for(dataset), clock
        self.costs: dict[str, float] = defaultdict(float)  # Seconds by step, in whichever run did the work.
        self.reused: list[str] = []
        self._places: dict[str, Shelf] = {}
        self._dataset, self._notes = dataset, list[str]()

    @property
    def data_notes(self) -> list[str]:
        """Those of the run that read the most: broken files show only when they are decoded."""
        return max(self._dataset.notes, self._notes, key=lambda notes: sum(map(len, notes)))

    def stage(self, step: str, make: Callable[[], Entry], *ingredients: Ingredient) -> Entry:
        shelf = self._places[step] = self.shelf.within(*ingredients)
        with self._clock.step(step):
            if entry := shelf.get(step):
                self.reused.append(step)
            else:
                started = time.monotonic()
                facts, blob = make()
                shelf.put(step, entry := Entry([facts, time.monotonic() - started, self.data_notes], blob))
        facts, seconds, self._notes = entry.facts
        self.costs[step] += seconds
        return Entry(facts, entry.blob)

    def facts(self, step: str, make: Callable[[], Any], *ingredients: Ingredient) -> Any:
        return self.stage(step, lambda: Entry(make()), *ingredients).facts

    def forget(self, step: str) -> None:
        """Its latest result."""
        self._places.get(step, Shelf(None)).drop(step)


class Pruned(NamedTuple):
    net: Network | None  # None where the dense model is the answer.
    trials: list[Trial]

    def entry(self) -> Entry:
        trials = [trial.model_dump() for trial in self.trials]
        return (
            Entry([trials, described(self.net)], serialized(self.net)) if self.net else Entry([trials, None])
        )

    @classmethod
    def of(cls, entry: Entry) -> "Pruned":
        trials, graph = entry.facts
        return cls(graph and deserialized(graph, entry.blob), [Trial(**one) for one in trials])


def model_key(model: Network | onnx.ModelProto) -> str:
    if isinstance(model, Network):
        return digest(model.code, serialized(model))
    return digest(model.SerializeToString(deterministic=True))


def settings_key(job: Job) -> str:
    return job.model_dump_json(exclude=_NOT_SETTINGS)


def device_key(device: Device) -> str:
    state = device.state() if device.can_run else None
    return repr((device.target, state and (state.identity, state.versions)))
