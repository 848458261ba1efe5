"""Model-ready arrays as a source of batches: an .npz, arrays, or a torch Dataset or DataLoader.

Torch's types are recognised by their attributes, so that measuring a model needs no torch.
"""

import hashlib
import re
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeprune.data.split import Batch
from edgeprune.data.store import Store
from edgeprune.data.wording import dimensions, listing
from edgeprune.errors import InputError

LABEL_NAMES = ("y", "label", "labels", "target", "targets", "mask")
MAX_STREAMED = 200_000

Fields = dict[str, np.ndarray]


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def fields(item: Any, name: str = "") -> Fields:
    """The arrays in a sample or batch, by key or position. Text, such as a file name, is dropped."""
    if isinstance(item, Mapping | tuple | list):
        pairs = (
            item.items() if isinstance(item, Mapping) else ((f"{name}#{n}", v) for n, v in enumerate(item))
        )
        return {key: array for part, value in pairs for key, array in fields(value, str(part)).items()}
    if hasattr(item, "getbands"):
        raise InputError(
            "The data set yields PIL images. Give it the transform that the model was trained with."
        )
    if hasattr(item, "detach"):
        item = (item.float() if item.is_floating_point() else item).detach().cpu()
    if not is_array(item) and not isinstance(item, int | float):
        return {}
    array = np.asarray(item)
    if array.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise InputError("The data hold NaN or infinity. Remove those samples or fill them in.")
    return {name: array} if array.dtype.kind in "biuf" else {}


class Columns:
    """Samples that are already in memory."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = fields(arrays)
        lengths = {array.shape[:1] for array in self.arrays.values()}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = listing(dimensions(array.shape) for array in self.arrays.values()) or "none"
            raise InputError(f"The arrays must have one row for each sample, but their shapes are: {shapes}.")
        self.count = lengths.pop()[0]

    def take(self, rows: np.ndarray, names: Iterable[str] | None = None) -> Fields:
        return {name: self.arrays[name][rows] for name in names or self.arrays}

    def strata(self, label: str) -> np.ndarray | None:
        labels = self.arrays[label]
        return labels.ravel() if labels.size == self.count and (labels == labels.round()).all() else None

    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self.arrays.values():
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


class Items:
    """Samples that the user's code makes. Each is asked for once, so random transforms do not move a score."""

    def __init__(
        self, count: int = 0, read: Callable[[int], Fields] | None = None, targets: Any = None
    ) -> None:
        self.count, self._read, self._targets = count, read, targets
        self._store = Store()
        self._first: Fields = {}

    def add(self, row: int, sample: Fields) -> None:
        self._first = self._first or sample
        before, now = ({name: array.shape for name, array in one.items()} for one in (self._first, sample))
        if before != now:
            raise InputError(
                f"Sample {row} has shapes {listing(map(dimensions, now.values()))}, but another has "
                f"{listing(map(dimensions, before.values()))}. Resize or pad them to one shape."
            )
        self._store.write(row, [sample[name].astype(like.dtype) for name, like in self._first.items()])

    def take(self, rows: np.ndarray, names: Iterable[str] | None = None) -> Fields:
        for row in rows.tolist():
            if row not in self._store and self._read:
                self.add(row, self._read(row))
        columns = {name: np.empty((len(rows), *like.shape), like.dtype) for name, like in self._first.items()}
        for n, row in enumerate(rows.tolist()):
            self._store.read(row, [column[n : n + 1] for column in columns.values()])
        return {name: columns[name] for name in names or columns}

    def strata(self, label: str) -> np.ndarray | None:
        return self._targets

    def digest(self) -> str:
        """Never the same twice: what the user's code will return cannot be known."""
        return uuid.uuid4().hex


Table = Columns | Items


def read_npz(path: Path) -> list[Table]:
    """`x` and `y`; or `x_train`, `y_train` and `x_val`, `y_val` (or `_test`)."""
    try:
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz of plain arrays. Write it with np.savez(path, x=x, y=y)."
        ) from error
    if text := [name for name, a in arrays.items() if name[0] == "y" and a.dtype.kind in "SU"]:
        raise InputError(f"'{text[0]}' in {path} holds text. Replace each class name by its output's number.")

    def part(suffix: str) -> Fields:
        return {m[1]: a for name, a in arrays.items() if (m := re.fullmatch(rf"(x\d*|y){suffix}", name))}

    train, val = part("") or part("_train"), part("_val(?:id)?") or part("_test")
    if not set(train) - {"y"}:
        raise InputError(
            f"{path} holds {listing(arrays) or 'nothing'}, but no 'x'. Name the inputs x and the labels y."
        )
    return [
        Columns({name: one[name] for name in sorted(one, key=lambda n: (len(n), n))})
        for one in (train, val)
        if one
    ]


def read_objects(data: Any) -> list[Table]:
    """One table, or two from a (train, val) pair."""
    return [_table(part) for part in (data if _is_pair(data) else [data])]


def _is_pair(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if all(map(is_array, data)):
        return len(data[0]) != len(data[1]) and data[0].shape[1:] == data[1].shape[1:] != ()
    batches = isinstance(data, list) and isinstance(data[0], tuple | list | Mapping)
    return not batches and not any(map(is_array, data))


def _table(data: Any) -> Table:
    if is_array(data) or isinstance(data, tuple | Mapping):
        return Columns(data)
    loader = data if getattr(data, "batch_size", None) and hasattr(data, "collate_fn") else None
    dataset = loader.dataset if loader else data
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if not streams and hasattr(dataset, "__getitem__") and not _is_batch_list(dataset):
        return _indexed(dataset, loader)
    if not isinstance(data, Iterable):
        raise InputError(
            f"Cannot read data from a {type(data).__name__}. Pass a path, a DataLoader, a Dataset or arrays."
        )
    return _streamed(map(fields, data) if streams and not loader else _unbatched(data))


def _is_batch_list(data: Any) -> bool:
    return isinstance(data, list) and all(array.ndim for array in fields(data[:1]).values())


def _indexed(dataset: Any, loader: Any) -> Table:
    # A loader may cover part of its data set. Sorting undoes its shuffle, so a seed gives one split.
    rows = sorted({int(row) for row in loader.sampler}) if loader else range(len(dataset))
    if not rows:
        raise InputError("The data set is empty.")

    def read(n: int) -> Fields:
        if loader is None:
            return fields(dataset[rows[n]])
        sample = dataset[rows[n]]
        fields(sample)  # refuses PIL images more clearly than the collate function would
        return {name: array[0] for name, array in fields(loader.collate_fn([sample])).items()}

    targets = _targets(dataset)
    return Items(len(rows), read, None if targets is None else targets[list(rows)])


def _targets(dataset: Any) -> np.ndarray | None:
    """Each sample's class, from where torch's and torchvision's data sets keep it. It only steers sampling."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        whole = _targets(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    targets = getattr(dataset, "targets", getattr(dataset, "tensors", [()])[-1])
    if len(targets) != len(dataset) or np.ndim(targets[0]) != 0:
        return None
    (array,) = fields(targets).values() if is_array(targets) else [np.asarray(targets)]
    return array if array.dtype.kind in "iu" else None


def _unbatched(batches: Iterable[Any]) -> Iterable[Fields]:
    for batch in map(Columns, batches):
        for row in range(batch.count):
            yield {name: array[row] for name, array in batch.arrays.items()}


def _streamed(samples: Iterable[Fields]) -> Table:
    table = Items()
    for row, sample in enumerate(samples):
        if row == MAX_STREAMED:
            raise InputError(
                f"The data stream goes past {MAX_STREAMED:,} samples. Cut it with itertools.islice."
            )
        table.add(row, sample)
        table.count += 1
    if not table.count:
        raise InputError("The data set is empty.")
    return table


class TableSource:
    """A table whose fields are dealt out to the model's inputs and, after them, the label."""

    def __init__(self, table: Table, input_names: Sequence[str]) -> None:
        self._table = table
        sample = table.take(np.array([0]))
        self._inputs, self._label = _deal(list(sample), input_names)
        self.labelled = self._label is not None
        self.strata = None if self._label is None else table.strata(self._label)
        first = sample[self._inputs[0]]
        if first.dtype == np.uint8 and first.ndim > 2:
            raise InputError(
                "The inputs are uint8, but arrays reach the model as they are. "
                "Scale them as in training and store them as float32, channels first."
            )
        # One channel could as well be a spectrogram, which must not be flipped.
        self.images = len(self._inputs) == 1 and first.ndim == 4 and first.shape[1] == 3

    def __len__(self) -> int:
        return self._table.count

    def readable(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows), dtype=bool)

    def batch(self, rows: np.ndarray) -> Batch:
        taken = self._table.take(rows)
        return Batch(
            tuple(taken[name] for name in self._inputs), None if self._label is None else taken[self._label]
        )

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """The labels of `rows`; for masks, the values that occur in them."""
        parts = (self.batch(part).labels for part in np.array_split(rows, len(rows) // 64 + 1))
        return np.concatenate(
            [np.unique(part) if part.ndim > 2 else part for part in parts if part is not None]
        )

    def notes(self) -> list[str]:
        return []


def _deal(names: list[str], wanted: Sequence[str]) -> tuple[list[str], str | None]:
    label = next(
        (name for name in LABEL_NAMES if name in names and (name not in wanted or name == "y")), None
    )
    rest = [name for name in names if name != label]
    inputs = list(wanted) if set(wanted) <= set(rest) else rest[: len(wanted)]
    if len(inputs) < len(wanted):
        raise InputError(
            f"The model takes {len(wanted)} inputs ({listing(wanted)}), but a sample holds {len(inputs)}. "
            "Give one array for each input, then the label."
        )
    after = [name for name in rest if name not in inputs and "#" in name]
    return inputs, label or next(iter(after), None)
