"""The record that channel tracing keeps: which channels must go together, and which may not go.

Every output channel of a layer gets an id. A tensor is described by an array of ids of its own rank, with
size 1 along each axis where the ids do not vary. Id 0 marks values that no layer of ours can remove.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import fx

from edgeprune.network.core import op_name, shape_of

Ids = NDArray[np.int32]


def compact(ids: Ids) -> Ids:
    for axis in range(ids.ndim):
        first = ids[(slice(None),) * axis + (slice(0, 1),)]
        if ids.shape[axis] > 1 and (ids == first).all():
            ids = first
    return np.ascontiguousarray(ids)


def varying_axes(ids: Ids) -> list[int]:
    return [axis for axis, size in enumerate(ids.shape) if size > 1]


def spread(vector: Ids, rank: int, axis: int) -> Ids:
    """The ids of a tensor that has these channels along `axis`."""
    shape = [1] * rank
    shape[axis] = len(vector)
    return compact(vector.reshape(shape))


class ChannelTracer:
    def __init__(self) -> None:
        self.count = 1
        self.tensors: dict[fx.Node, Ids] = {}
        self.sequences: dict[fx.Node, list[Ids]] = {}
        self.stored: dict[tuple[str, int], Ids] = {}  # (tensor name, axis) -> the channels along that axis
        self.broadcasts: list[tuple[fx.Node, fx.Node]] = []  # (stored tensor, the element-wise op on it)
        self.fixed: set[str] = set()  # Stored tensors that something reads whole.
        self.producers: dict[fx.Node, Ids] = {}
        self.consumers: dict[fx.Node, Ids] = {}
        self.normalised: list[Ids] = []
        self.frozen: list[tuple[Ids, str]] = []
        self._pairs: list[Ids] = [np.zeros((2, 1), np.int32)]

    def of(self, node: fx.Node) -> Ids:
        return self.tensors.get(node, np.zeros((1,) * len(shape_of(node)), np.int32))

    def fresh(self, size: int) -> Ids:
        self.count += size
        return np.arange(self.count - size, self.count, dtype=np.int32)

    def freeze(self, ids: Ids, reason: str) -> None:
        self.frozen.append((ids.ravel(), reason))

    def join(self, first: Ids, second: Ids, at: fx.Node) -> Ids:
        """Channels that meet, element by element, stay or go together. Returns ids for the meeting."""
        pairs = np.stack(np.broadcast_arrays(first, second))
        free = (pairs > 0).all(axis=0)
        self._pairs.append(pairs[:, free])
        self.freeze(pairs[:, ~free], f"meets a tensor of fixed width at {at.name}")
        return compact(pairs.max(axis=0))

    def mix(self, ids: Ids, axes: list[int], at: fx.Node) -> Ids:
        """Account for an op that combines values along `axes`, so cannot lose positions along them."""
        axes = [axis % ids.ndim for axis in axes]
        varying = varying_axes(ids)
        first = ids[tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(ids.ndim))]
        if varying and set(varying) <= set(axes):
            self.freeze(ids, f"{op_name(at)} works across these channels at {at.name}")
            return np.zeros_like(first)
        self.join(first, ids, at)
        return first

    def along(self, node: fx.Node, axis: int, at: fx.Node) -> Ids:
        """The channels of `node` as a vector, for an op that takes `axis` to be the channel axis."""
        ids = self.of(node)
        others = [other for other in range(ids.ndim) if other != axis % ids.ndim]
        return np.broadcast_to(self.mix(ids, others, at).ravel(), shape_of(node)[axis])

    def tie(self, tensor: fx.Node, axis: int, vector: Ids, at: fx.Node) -> None:
        """Slice a stored tensor with these channels. A layer that is used twice ties its uses together."""
        self.join(self.stored.setdefault((str(tensor.target), axis), vector), vector, at)

    def classes(self) -> Ids:
        """For each id, a label shared by the ids that go together."""
        first, second = np.concatenate(self._pairs, axis=1)
        links = coo_array((np.ones(len(first), bool), (first, second)), shape=(self.count, self.count))
        return connected_components(links, directed=False)[1]
