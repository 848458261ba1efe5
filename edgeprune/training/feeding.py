"""Brings a split's batches to the training device without making it wait.

A GPU gets images as uint8 and normalises them itself. It keeps the samples if they fit, and a thread reads any others ahead.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgeprune.data import Split
from edgeprune.data.images import ImageSource
from edgeprune.training import hardware
from edgeprune.training.hardware import laid_out, pinned, uploaded
from edgeprune.training.rows import DeviceRows

READ_AHEAD = 4  # Batches. They cover a slow read, and each holds pinned memory.


class Fed(NamedTuple):
    indices: np.ndarray
    inputs: tuple[Tensor, ...]
    labels: Tensor | None


class Feed:
    def __init__(self, split: Split, with_labels: bool) -> None:
        self._split, self._with_labels = split, with_labels and split.labelled
        self._scaling: list[Tensor] = []
        self._reading = threading.Lock()
        self._kept: DeviceRows | None = None
        if not hardware.is_accelerated():
            return
        source = split.source
        if isinstance(source, ImageSource) and source.images and source.pixels.depth == 8:
            self._split = replace(split, source=source.unscaled())
            self._scaling = [uploaded(torch.from_numpy(part)) for part in source.scaling]
        # Box labels are padded to each batch's longest, so they have no one shape.
        ragged = self._with_labels and isinstance(source, ImageSource) and source.files.boxes
        if not ragged and DeviceRows.fit(len(split), like := self._read(np.arange(1))):
            self._kept = DeviceRows(len(split), like)

    def __len__(self) -> int:
        return len(self._split)

    def batch(self, indices: np.ndarray) -> Fed:
        return self._fed(indices, None if self._holds(indices) else self._read(indices))

    def batches(self, order: Iterable[np.ndarray]) -> Iterator[Fed]:
        if not hardware.is_accelerated():
            yield from map(self.batch, order)
            return
        # One thread is enough, since images are decoded by a pool of their own.
        with ThreadPoolExecutor(1) as reader:
            asked = ((rows, None if self._holds(rows) else reader.submit(self._read, rows)) for rows in order)
            coming = deque(islice(asked, READ_AHEAD))
            while coming:
                coming.extend(islice(asked, 1))
                indices, reading = coming.popleft()
                yield self._fed(indices, reading.result() if reading else None)

    def _holds(self, indices: np.ndarray) -> bool:
        return self._kept is not None and bool(self._kept.held[indices].all())

    def _read(self, indices: np.ndarray) -> list[Tensor]:
        with self._reading:  # The user's Dataset need not be safe in two threads.
            inputs, labels = self._split.batch(indices)
        arrays = [inputs[0].transpose(0, 2, 3, 1)] if self._scaling else list(inputs)
        arrays += [np.asarray(labels)] if self._with_labels else []
        return [pinned(torch.from_numpy(array)) for array in arrays]

    def _fed(self, indices: np.ndarray, read: list[Tensor] | None) -> Fed:
        if read is None:
            assert self._kept
            parts = self._kept.read(indices)
        else:
            parts = list(map(uploaded, read))
            if self._kept:
                self._kept.write(indices, parts)
        labels = parts.pop() if self._with_labels else None
        if self._scaling:
            scale, shift = self._scaling
            parts = [(parts[0] * scale).sub_(shift).permute(0, 3, 1, 2)]
        return Fed(indices, tuple(map(laid_out, parts)), labels)
