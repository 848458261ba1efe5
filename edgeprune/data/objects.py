"""Tables from Python objects: arrays, a torch Dataset or DataLoader, or a (train, val) pair of them.

Torch's types are recognised by their attributes, so that measuring a model needs no torch.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from edgeprune.data import identity
from edgeprune.data.tables import Columns, Fields, Items, Origin, Table, fields, is_array
from edgeprune.data.transforms import transform_settings
from edgeprune.errors import InputError

MAX_STREAMED = 200_000


def read_objects(data: Any) -> list[Table]:
    """Return one table, or one for each part of a (train, val) or (train, val, test) tuple."""
    return [_table(part) for part in (data if _is_split(data) else [data])]


def _is_split(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        return False
    if all(map(is_array, data)):
        return (
            len(data) == 2 and len(data[0]) != len(data[1]) and data[0].shape[1:] == data[1].shape[1:] != ()
        )
    batches = isinstance(data, list) and isinstance(data[0], tuple | list | Mapping)
    return not batches and not any(map(is_array, data))


def _table(data: Any) -> Table:
    if is_array(data) or isinstance(data, tuple | Mapping):
        return Columns(data)
    loader = data if getattr(data, "batch_size", None) and hasattr(data, "collate_fn") else None
    dataset = data if loader is None else loader.dataset
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if not streams and hasattr(dataset, "__getitem__") and not _is_batch_list(dataset):
        return _indexed(dataset, loader)
    if not isinstance(data, Iterable):
        raise InputError(f"The data are a {type(data).__name__}. Pass a path, DataLoader, Dataset or arrays.")
    return _streamed(map(fields, data) if streams and loader is None else _unbatched(data))


def _is_batch_list(data: Any) -> bool:
    return isinstance(data, list) and all(array.ndim for array in fields(data[:1]).values())


def _indexed(dataset: Any, loader: Any) -> Table:
    # A loader may cover part of its data set. Sorting undoes its shuffle, so a seed gives one split.
    rows = range(len(dataset)) if loader is None else sorted({int(row) for row in loader.sampler})
    if not rows:
        raise InputError("The data set is empty.")

    def read(n: int) -> Fields:
        if loader is None:
            return fields(dataset[rows[n]])
        sample = dataset[rows[n]]
        fields(sample)  # refuses PIL images more clearly than the collate function would
        return {name: array[0] for name, array in fields(loader.collate_fn([sample])).items()}

    base, places = dataset, np.asarray(rows)
    while hasattr(base, "indices") and hasattr(base, "dataset"):  # A Subset.
        base, places = base.dataset, np.asarray(base.indices)[places]
    targets = _targets(base)
    return Items(len(rows), read, None if targets is None else targets[places], origin=_origin(base, places))


def _targets(dataset: Any) -> np.ndarray | None:
    """Each sample's class, from where the usual data sets keep it. It only steers sampling."""
    targets = getattr(dataset, "targets", getattr(dataset, "tensors", [()])[-1])
    if len(targets) != len(dataset) or np.ndim(targets[0]) != 0:
        return None
    (array,) = fields(targets).values() if is_array(targets) else [np.asarray(targets)]
    return array if array.dtype.kind in "iu" else None


def _origin(dataset: Any, places: np.ndarray) -> Origin:
    """Read what torchvision's data sets keep. Their raw samples are the same whatever the transform draws."""
    if not any(kind.__name__ == "VisionDataset" for kind in type(dataset).__mro__):
        return Origin()
    settings, identities = None, None
    with suppress(InputError):  # The arrays are used as they come, so any transform will do.
        settings = transform_settings(dataset.transform)
    if hasattr(dataset, "imgs"):
        identities = partial(identity.of_files, [dataset.imgs[place][0] for place in places])
    elif is_array(getattr(dataset, "data", None)):

        def raw(row: int) -> list[np.ndarray]:
            sample = dataset.data[places[row]]
            return [np.asarray(sample)]

        identities = partial(identity.of_arrays, len(places), raw)
    renumbered = getattr(dataset, "target_transform", None)
    return Origin(
        () if renumbered else tuple(map(str, getattr(dataset, "classes", ()))), settings, identities
    )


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
