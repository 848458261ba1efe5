"""Finds the channel groups of a network: the sets of channels that can be removed, and those that cannot.

A unit is the least that can be removed: one channel with all that is tied to it, or a whole attention head.
A group is the units that run through the same tensors, and so can stand in for each other.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import fx

from edgeprune.network.core import Network, is_stored, shape_of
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
    consumers: dict[
        str, Ids
    ]  # The input units of each layer, norm or product that sums over its input channels.
    frozen: dict[str, str]  # Why, by layer name.


def analyse(net: Network) -> Channels:
    tracer, units, reasons = _traced(net, ())
    # Where the places within a head turn out to be tied, as a rotary embedding may tie them, whole heads can still go.
    if stuck := {
        name
        for name, operands in tracer.narrowed.items()
        if any(ids.any() and not units[ids].any() for ids in operands)
    }:
        tracer, units, reasons = _traced(net, stuck)
    tensors = {node.name: axis for node, ids in tracer.tensors.items() if (axis := _axis(units[ids]))}
    tied = {key: units[ids] for key, ids in tracer.tied.items()}
    producers = {node: units[ids] for node, ids in tracer.producers.items()}
    unit_count = int(units.max()) + 1
    return Channels(
        groups=_groups(unit_count, list(tensors.values()), producers),
        unit_count=unit_count,
        tensors=tensors
        | {
            node.name: Axis(axis, vector)
            for (node, axis), vector in tied.items()
            if not is_stored(node) and vector.any()
        },
        stored={(str(node.target), axis): vector for (node, axis), vector in tied.items() if is_stored(node)},
        producers={node.name: vector for node, vector in producers.items()},
        consumers={name: units[ids] for name, ids in tracer.consumers.items()},
        frozen={
            layer_name(node): reasons[ids[units[ids] == 0][0]]
            for node, ids in tracer.producers.items()
            if not units[ids].all()
        },
    )


def _traced(net: Network, whole_heads: Collection[str]) -> tuple[ChannelTracer, Ids, np.ndarray]:
    tracer = ChannelTracer(whole_heads)
    for node in net.graph.nodes:
        if node.op in ("call_function", "output"):
            rules.trace(tracer, node)
    return tracer, *_settle(tracer)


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
            _adapt(tracer, units)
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


def _adapt(tracer: ChannelTracer, units: Ids) -> None:
    """Slice scales, tokens and attention biases along whichever axis lines up with the channels."""
    for tensor, ids, node in tracer.adapting:
        channels = _axis(units[ids])
        for axis, size in enumerate(shape_of(tensor)):
            facing = axis + ids.ndim - len(shape_of(tensor))
            if size > 1:
                vector = np.moveaxis(ids, facing, 0).reshape(ids.shape[facing], -1)[:, 0]
                follows = channels and channels.dim == facing
                tracer.tie(tensor, axis, vector if follows else np.zeros(size, np.int32), node)
    for (tensor, _), ids in tracer.tied.items():
        if tracer.is_read_whole(tensor):
            tracer.freeze(ids, f"{tensor.target if is_stored(tensor) else tensor.name} is also read whole")


def _groups(unit_count: int, tensors: list[Axis], producers: dict[fx.Node, Ids]) -> list[Group]:
    """Partition refinement: each tensor splits the sets of units by how often they occur in it."""
    signature, labels = np.zeros(unit_count, np.int64), 1
    for axis in tensors:
        units, counts = np.unique(axis.units, return_counts=True)
        kinds, split = np.unique(signature[units] * (counts.max() + 1) + counts, return_inverse=True)
        signature[units], labels = labels + split, labels + len(kinds)
    members, writers = defaultdict(list), defaultdict[int, dict[fx.Node, int]](dict)
    for unit in range(1, unit_count):
        members[int(signature[unit])].append(unit)
    for node, ids in producers.items():
        for written, count in zip(*np.unique(ids[ids > 0], return_counts=True), strict=True):
            writers[int(signature[written])][node] = int(count)
    return [_group(np.array(own, np.int32), writers[label]) for label, own in members.items()]


def _group(units: Ids, writers: dict[fx.Node, int]) -> Group:
    """`writers` holds each layer's count of channels in a unit."""
    widths = [
        count if loses_whole_groups(node) else max(1, count // groups_of(node))
        for node, count in writers.items()
    ]
    return Group(tuple(dict.fromkeys(map(layer_name, writers))), units, min(widths))
