"""Finds the channel groups of a network: the sets of channels that can be removed, and those that cannot.

A unit is the least that can be removed: one channel with all that is tied to it, or a whole attention head.
A group is the units that run through the same tensors, and so can stand in for each other.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import fx

from edgeprune.network.core import Network, shape_of
from edgeprune.network.layers import groups_of, layer_name, loses_whole_groups
from edgeprune.prune import rules
from edgeprune.prune.tracer import ChannelTracer, Ids, compact, varying_axes


class Axis(NamedTuple):
    dim: int
    units: Ids  # The unit of each position along the axis; 0 where it is frozen.


@dataclass(frozen=True)
class Group:
    layers: tuple[str, ...]  # The layers whose outputs these are.
    units: Ids
    unit_width: int  # Channels in each unit, where a layer sees the fewest.

    @property
    def width(self) -> int:
        return len(self.units) * self.unit_width

    def step(self, alignment: int) -> int:
        """How many units make an aligned number of channels."""
        return alignment // math.gcd(alignment, self.unit_width)


@dataclass(frozen=True)
class Channels:
    groups: list[Group]
    unit_count: int  # Including unit 0, which stands for everything frozen.
    tensors: dict[str, Axis]  # By node name.
    stored: dict[tuple[str, int], Ids]  # By tensor name and axis.
    producers: dict[str, Ids]  # The output units of each layer, by node name.
    consumers: dict[str, Ids]  # The input units of each layer that sums over its input channels.
    frozen: dict[str, str]  # Why, by layer name.


def analyse(net: Network) -> Channels:
    tracer = ChannelTracer()
    for node in net.graph.nodes:
        if node.op in ("call_function", "output"):
            rules.trace(tracer, node)
    units, reasons = _settle(tracer)
    tensors = {node.name: axis for node, ids in tracer.tensors.items() if (axis := _axis(units[ids]))}
    producers = {node: units[ids] for node, ids in tracer.producers.items()}
    return Channels(
        groups=_groups(int(units.max()) + 1, list(tensors.values()), producers),
        unit_count=int(units.max()) + 1,
        tensors=tensors,
        stored={key: units[ids] for key, ids in tracer.stored.items()},
        producers={node.name: vector for node, vector in producers.items()},
        consumers={node.name: units[ids] for node, ids in tracer.consumers.items()},
        frozen={
            layer_name(node): reasons[ids[units[ids] == 0][0]]
            for node, ids in tracer.producers.items()
            if not units[ids].all()
        },
    )


def _axis(ids: Ids) -> Axis | None:
    ids = compact(ids)
    axes = varying_axes(ids)
    return Axis(axes[0], ids.ravel()) if axes else None


def _settle(tracer: ChannelTracer) -> tuple[Ids, np.ndarray]:
    """Tie and freeze until removing any units leaves every tensor a box. Returns each id's unit and reason."""
    units, reasons = _units(tracer)
    while True:
        for node, ids in tracer.tensors.items():
            resolved = compact(units[ids])
            axes = varying_axes(resolved)
            if len(axes) > 1:
                kept = max(axes, key=lambda axis: resolved.shape[axis])  # The longest gives the finest units.
                tracer.mix(ids, [axis for axis in range(ids.ndim) if axis != kept], node)
            elif not axes and resolved.any():
                tracer.freeze(ids, f"is a single channel or head at {node.name}")
        before = units
        units, reasons = _units(tracer)
        if np.array_equal(before, units):
            _tie_stored(tracer, units)
            _freeze_normalised_streams(tracer, units)
            units, reasons = _units(tracer)
            if np.array_equal(before, units):
                return units, reasons


def _units(tracer: ChannelTracer) -> tuple[Ids, np.ndarray]:
    classes = tracer.classes()
    reasons = np.full(classes.max() + 1, "", dtype=object)
    for ids, reason in reversed(tracer.frozen):
        reasons[classes[ids]] = reason
    free = reasons == ""
    free[classes[0]] = False
    return (np.cumsum(free) * free).astype(np.int32)[classes], reasons[classes]


def _tie_stored(tracer: ChannelTracer, units: Ids) -> None:
    """Slice scales, shifts and attention biases along whichever axis lines up with the channels."""
    for tensor, node in tracer.broadcasts:
        ids, channels = tracer.of(node), _axis(units[tracer.of(node)])
        for axis, size in enumerate(shape_of(tensor)):
            facing = axis + ids.ndim - len(shape_of(tensor))
            if size > 1:
                vector = np.moveaxis(ids, facing, 0).reshape(ids.shape[facing], -1)[:, 0]
                tracer.tie(
                    tensor,
                    axis,
                    vector if channels and channels.dim == facing else np.zeros(size, np.int32),
                    node,
                )
    for (name, _), ids in tracer.stored.items():
        if name in tracer.fixed:
            tracer.freeze(ids, f"{name} is also read whole")


def _freeze_normalised_streams(tracer: ChannelTracer, units: Ids) -> None:
    """Narrowing a transformer's embedding shifts the statistics of every LayerNorm, past what a refit recovers."""
    writers = np.zeros(units.max() + 1, int)
    for node, ids in tracer.producers.items():
        writers[units[ids]] += not loses_whole_groups(node)
    for ids in tracer.normalised:
        tracer.freeze(ids[writers[units[ids]] > 1], "is a residual stream that LayerNorm averages over")


def _groups(unit_count: int, tensors: list[Axis], producers: dict[fx.Node, Ids]) -> list[Group]:
    signature = np.zeros(unit_count, np.int64)
    for axis in tensors:
        counts = np.bincount(axis.units, minlength=unit_count)
        signature = np.unique(signature * (counts.max() + 1) + counts, return_inverse=True)[1]
    counts_by_layer = {node: np.bincount(ids, minlength=unit_count) for node, ids in producers.items()}
    groups = []
    for first in np.sort(np.unique(signature[1:], return_index=True)[1]) + 1:
        units = np.flatnonzero(signature[1:] == signature[first]).astype(np.int32) + 1
        writers = {node: int(counts[first]) for node, counts in counts_by_layer.items() if counts[first]}
        widths = [
            count if loses_whole_groups(node) else max(1, count // groups_of(node))
            for node, count in writers.items()
        ]
        groups.append(Group(tuple(dict.fromkeys(map(layer_name, writers))), units, min(widths)))
    return groups
