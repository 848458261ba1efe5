"""Latency on a CPU: each op's work, of a few kinds, at a coefficient for each kind.

The coefficients start from typical values, and are then fitted to whole models timed on the target, so they take in
its fusion and conversions.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from edgeprune.latency.correction import corrected
from edgeprune.network.core import Network, args_of, op_name, shape_of
from edgeprune.network.layers import CONVS, channel_axis, is_layer, loses_whole_groups, macs_of
from edgeprune.network.recurrent import hidden_size, is_recurrent, time_axis
from edgeprune.prune.activations import SMOOTH
from edgeprune.prune.channels import Channels
from edgeprune.prune.cost import Row, RowCosts

# Nanoseconds for each unit of work in INT8, on one x86 core with VNNI.
_TYPICAL_NS = {
    "macs": 0.0016,
    "stem macs": 0.005,  # Few input channels cannot fill the vector units.
    "image": 0.6,  # Each value that the first layer reads is first rearranged and converted.
    "depthwise macs": 0.01,
    "attention macs": 0.01,
    "reads": 0.012,
    "taps": 0.64,  # A CPU looks up each position of the kernel, however few channels it has.
    "writes": 0.044,
    "weights": 0.02,
    "elements": 0.08,
    "activations": 0.28,  # Smooth ones. A CPU leaves 8 bits for them.
    "resampling": 0.6,
    "calls": 2000.0,
}
KINDS = list(_TYPICAL_NS)
TYPICAL_MS = np.array(list(_TYPICAL_NS.values())) / 1e6
_FREE = {"relu", "relu6", "hardtanh", "batch_norm", "dropout", "reshape", "flatten", "unsqueeze", "getitem"}
_RESAMPLINGS = ("upsample_bilinear2d", "upsample_bicubic2d")
_COEFFICIENT_SPREAD = 0.7  # In natural logs.


class _Term(NamedTuple):
    kind: int
    amount: float
    row: Row
    # For each of the row's tensors, the fraction of its width that is always paid for.
    floors: tuple[float, float]

    @property
    def padded(self) -> float:
        return self.amount * max(self.floors[0], 1) * max(self.floors[1], 1)


@dataclass(frozen=True)
class CpuCost:
    coefficients: np.ndarray = field(default_factory=TYPICAL_MS.copy)
    timings: tuple[tuple[np.ndarray, float], ...] = ()  # The work of each kind, and its milliseconds.
    # A convolution with fewer channels than this is no quicker: it leaves vector lanes idle.
    narrowest: int = 1
    least_speedup = 0.0  # Candidates are timed, and that judges their variants.

    @property
    def judges_structure(self) -> bool:
        return bool(self.timings)

    def predict(self, net: Network) -> float:
        return float(self._work(net) @ self.coefficients)

    def by_node(self, net: Network) -> dict[fx.Node, float]:
        return {
            node: float(sum(term.padded * self.coefficients[term.kind] for term in terms))
            for node in net.graph.nodes
            if (terms := list(self._terms(node)))
        }

    def timed(self, net: Network, ms: float) -> "CpuCost":
        timings = (*self.timings, (self._work(net), ms))
        work, measured_ms = map(np.array, zip(*timings, strict=True))
        coefficients = corrected(TYPICAL_MS, work.__matmul__, measured_ms, _COEFFICIENT_SPREAD)
        return replace(self, coefficients=coefficients, timings=timings)

    def costs(self, net: Network, channels: Channels, free: Collection[str] = ()) -> RowCosts:
        terms = [term for node in net.graph.nodes if node.name not in free for term in self._terms(node)]
        ms = np.array([term.amount * self.coefficients[term.kind] for term in terms])
        floors = np.array([term.floors for term in terms]).reshape(-1, 2)

        def price(at: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return ms[at] * np.maximum(first, floors[at, 0]) * np.maximum(second, floors[at, 1])

        return RowCosts([term.row for term in terms], channels, price)

    def layer_ms(self, positions: float, taps: int, inputs: Any, outputs: Any) -> Any:
        fan_in = taps * inputs
        work = {
            "macs": positions * fan_in * outputs,
            "weights": fan_in * outputs,
            "reads": positions * fan_in,
            "taps": positions * taps * (taps > 1),
            "writes": positions * outputs,
            "calls": 1,
        }
        return sum(self.coefficients[KINDS.index(kind)] * amount for kind, amount in work.items())

    def _work(self, net: Network) -> np.ndarray:
        work = np.zeros(len(KINDS))
        for node in net.graph.nodes:
            for term in self._terms(node):
                work[term.kind] += term.padded
        return work

    def _terms(self, node: fx.Node) -> Iterator[_Term]:
        for kind, amount, *tensors in _amounts(node):
            pads = op_name(node) in CONVS and kind != "weights"
            floors = [
                self.narrowest / shape_of(one)[1]
                for one in tensors[: 1 if kind == "stem macs" else 2]
                if pads
            ]
            first, second, *_ = *floors, 0.0, 0.0
            yield _Term(
                KINDS.index(kind), amount, Row(node.name, *(one.name for one in tensors)), (first, second)
            )


def _amounts(node: fx.Node) -> Iterator[tuple]:
    """Yield each kind of work, its amount, and the tensors whose widths the amount follows."""
    if is_recurrent(node):
        yield from _recurrent_amounts(node)
    if node.op != "call_function" or "shape" not in node.meta or op_name(node) in _FREE:
        return
    outputs = math.prod(shape_of(node))
    yield "calls", 1
    if is_layer(node):
        source, weight = args_of(node)[:2]
        sides = (node,) if loses_whole_groups(node) else (node, source)
        fan_in = shape_of(weight)[1]
        kind = "macs" if fan_in >= 8 else "depthwise macs" if loses_whole_groups(node) else "stem macs"
        yield kind, macs_of(node), *sides
        yield "weights", math.prod(shape_of(weight)), *sides
        positions, taps = outputs / shape_of(node)[channel_axis(node)], math.prod(shape_of(weight)[2:])
        if kind == "macs":
            yield "reads", positions * taps * fan_in, source
        if kind == "stem macs" and op_name(source) in ("placeholder", *_RESAMPLINGS):
            yield "image", math.prod(shape_of(source))
        if kind != "stem macs" and taps > 1:
            yield "taps", positions * taps
        yield "writes", outputs, node
    elif op_name(node) in SMOOTH:
        yield "activations", outputs, node
    elif op_name(node) == "scaled_dot_product_attention":
        yield "attention macs", 2 * outputs * shape_of(args_of(node)[1])[-2], node
    elif op_name(node) in ("matmul", "bmm"):
        yield "attention macs", outputs * shape_of(args_of(node)[0])[-1], node
    else:
        sized = [source for source in node.all_input_nodes if "shape" in source.meta]
        largest = max([node, *sized], key=lambda tensor: math.prod(shape_of(tensor)))
        kind = "resampling" if op_name(node) in _RESAMPLINGS else "elements"
        yield kind, math.prod(shape_of(largest)), largest


def _recurrent_amounts(node: fx.Node) -> Iterator[tuple]:
    source, result = args_of(node)[0], next(iter(node.users))
    from_inputs = shape_of(source)[-1] / (shape_of(source)[-1] + hidden_size(node))
    yield "calls", shape_of(source)[time_axis(node)]
    yield "attention macs", macs_of(node) * from_inputs, result, source  # Like those, they stay in float.
    yield "attention macs", macs_of(node) * (1 - from_inputs), result, result
