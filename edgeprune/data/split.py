"""Samples as the rest of edgeprune sees them: batches by index, whatever they are read from."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from edgeprune.data.identity import Identities
from edgeprune.data.preprocess import Preprocess
from edgeprune.data.task import Task
from edgeprune.errors import InputError

Indices: TypeAlias = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    inputs: tuple[np.ndarray, ...]
    labels: np.ndarray | None


class Source(Protocol):
    """Random access to samples, with labels as the user stored them."""

    labelled: bool
    images: bool
    strata: np.ndarray | None  # each sample's class, where that is known without reading the sample

    def __len__(self) -> int: ...
    def readable(self, rows: np.ndarray) -> np.ndarray: ...
    def batch(self, rows: np.ndarray) -> Batch: ...
    def labels(self, rows: np.ndarray) -> np.ndarray: ...
    def identities(self) -> Identities: ...
    def name(self, row: int) -> str: ...
    def notes(self) -> list[str]: ...


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a source. Narrowing it is free, and all views share what has been decoded."""

    source: Source
    rows: np.ndarray
    relabel: Callable[[np.ndarray], np.ndarray] = np.asarray
    run: int = 1  # How many samples of one class follow each other in a `sample`.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labelled(self) -> bool:
        return self.source.labelled

    @property
    def images(self) -> bool:
        """Whether the inputs are NCHW images, which may be shifted and flipped."""
        return self.source.images

    def batch(self, indices: Indices) -> Batch:
        """Fresh arrays, a row for every index: another sample of the split stands in for a broken file."""
        rows = self.subset(indices).rows
        sound = self.source.readable(rows)
        if not sound.all():
            rows = np.where(sound, rows, self._first_readable())
        inputs, labels = self.source.batch(rows)
        return Batch(inputs, None if labels is None else self.relabel(labels))

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))))

    def readable(self) -> "Split":
        """Without its broken files, for scoring. This decodes every image."""
        self._first_readable()
        return replace(self, rows=self.rows[self.source.readable(self.rows)])

    def subset(self, indices: Indices) -> "Split":
        return replace(self, rows=self.rows[np.asarray(indices, dtype=np.int64)])

    def sample(self, count: int, seed: int) -> "Split":
        """Up to `count` samples in random order, each class in proportion."""
        return self.partition(count, seed)[1]

    def partition(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """The rest, and `sample(count, seed)`. With one seed, a larger sample starts with the smaller."""
        random = np.random.default_rng(seed)
        order = random.permutation(len(self))
        if self.source.strata is not None:
            rows = self.rows[order]
            strata = self.source.strata[rows]
            order = order[_spread(strata, self.run, random)]
        return self.subset(np.sort(order[count:])), self.subset(order[:count])

    def _first_readable(self) -> int:
        for row in self.rows:
            if self.source.readable(row[None])[0]:
                return row
        raise InputError(" ".join(["No sample of the split could be read.", *self.source.notes()]))


def _spread(strata: np.ndarray, run: int, random: np.random.Generator) -> np.ndarray:
    """An order in which every class is spaced evenly, so that any leading part is stratified."""
    _, classes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rank = np.empty(len(strata))
    rank[np.argsort(classes, kind="stable")] = np.arange(len(strata))
    rank -= (counts.cumsum() - counts)[classes]
    place = (rank // run + 0.5) / np.ceil(counts / run)[classes]
    return np.lexsort(
        (random.random(len(strata)) if run == 1 else random.random(len(counts))[classes], place)
    )


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    val: Split
    preprocess: Preprocess
    digest: Callable[[], str | None]  # of the samples; it looks at every file, so only when asked
    remarks: tuple[str, ...] = ()
    metric: Callable[..., float] | None = None
    loss: Callable[..., Any] | None = None
    test: Split | None = None  # It is only reported on, and chooses nothing.
    assumed: tuple[
        str, ...
    ] = ()  # The fields of `preprocess.image` that neither the user nor the model stated.
    named_labels: bool = False  # Whether the data name their classes, and do not only number them.
    unlabelled: Split | None = None  # Further images, which only distillation reads.

    @property
    def task(self) -> Task:
        """What the model's first output is. A classifier given no labels is still "classification"."""
        known = self.preprocess
        return Task(known.task, known.boxes, self.metric, self.loss, known.probabilities)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.preprocess.classes

    @property
    def fingerprint(self) -> str | None:
        """Changes with the samples, the split and the preprocessing. None for samples that the user's code makes."""
        samples = self.digest()
        return samples and hashlib.sha256((samples + self.preprocess.model_dump_json()).encode()).hexdigest()

    @property
    def notes(self) -> list[str]:
        """Sentences for the user. Files are read on first use, so the list can grow during a run."""
        splits = filter(None, (self.train, self.val, self.unlabelled))
        return list(
            dict.fromkeys([*self.remarks, *(note for split in splits for note in split.source.notes())])
        )
