"""Evening out the channels of a tensor, so that its one scale suits them all.

A layer's output channels are multiplied by factors, which the next layers' weights divide out again. The
factors pass through ReLU, pooling and gating products. Any other reader, such as the gate itself, has its
input scaled back first, which takes time. From a LayerNormalization the same trade is known as smoothing.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from edgeprune.graph import Arrays, layers
from edgeprune.graph.edit import (
    add,
    attribute,
    constant,
    dims,
    operand,
    pack,
    redirect,
    set_input,
    unpack,
    variables,
)
from edgeprune.quantize.calibration import by_channel
from edgeprune.quantize.fusion import ends_its_kernel
from edgeprune.quantize.gates import SIGMOID_REACH
from edgeprune.quantize.watching import watch
from edgeprune.target import Target

_HOMOGENEOUS = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")
_GATE_REACH = {"HardSigmoid": 3.0, "Sigmoid": SIGMOID_REACH}
# A channel that is quiet during calibration may not stay so.
_LARGEST_FACTOR = 32


@dataclass
class _Region:
    source: ir.Node
    axis: int
    values: list[ir.Value]
    sinks: list[ir.Node] = field(default_factory=list)
    exits: list[tuple[ir.Node, ir.Value]] = field(default_factory=list)

    @property
    def start(self) -> str:
        return str(self.values[0].name)

    def watched(self) -> list[str]:
        """The tensors past the activation."""
        fed = ("Conv", "Gemm", "MatMul", "GlobalAveragePool")
        return [
            str(value.name) for value in self.values if any(node.op_type in fed for node in value.consumers())
        ]


def equalize(
    proto: onnx.ModelProto, target: Target, batches: Iterable[Arrays], sensitive: Collection[str]
) -> onnx.ModelProto:
    """The same function, evened out wherever that is free, and around the `sensitive` tensors at any cost."""
    model = unpack(proto)
    regions = [
        region
        for region in map(_region, model.graph)
        if region and (not region.exits or any(value.name in sensitive for value in region.values))
    ]
    axes = {name: region.axis for region in regions for name in (region.start, *region.watched())}
    if not axes:
        return proto
    lows: dict[str, np.ndarray] = {}
    peaks: dict[str, np.ndarray] = {}
    for tensors in watch(proto, axes, batches):
        for name, values in tensors:
            rows = by_channel(values, axes[name])
            lows[name] = np.minimum(lows.get(name, 0), rows.min(1))
            highest = np.maximum(rows.max(1), -lows[name])
            peaks[name] = np.maximum(peaks.get(name, 0), highest)
    for region in regions:
        factors = _factors(region, [peaks[name] for name in region.watched()])
        reach = max((_GATE_REACH.get(reader.op_type, 0) for reader, _ in region.exits), default=0)
        if reach and (target.backend.integer_regions or ends_its_kernel(region.source, target)):
            # Here the gate's input has 8 bits too, and its negative side grows with the factor.
            depth = (-lows[region.start]).clip(1e-6, reach)
            room = peaks[region.watched()[0]].max() / 2 / depth
            factors = np.minimum(factors, np.maximum(1, room))
        if np.isfinite(factors).all():
            _rescale(region, factors)
    return pack(model)


def _region(source: ir.Node) -> _Region | None:
    """Everything that the source's channels reach, up to the next layers."""
    if source.op_type == "LayerNormalization":
        stored = all(value is None or value.const_value is not None for value in source.inputs[1:])
        if not stored or len(dims(operand(source, 1))) != 1:
            return None
    elif not layers.has_plain_bias(source):
        return None
    region = _Region(source, 1 if source.op_type == "Conv" else -1, [source.outputs[0]])
    for value in region.values:
        if value.is_graph_output() or not dims(value):
            return None
        for node in value.consumers():
            if _absorbs(node, value, region.axis):
                region.sinks.append(node)
            elif not _passes(node, region):
                region.exits.append((node, value))
            elif node.outputs[0] not in region.values:
                region.values.append(node.outputs[0])
    products = [made for value in region.values if (made := value.producer()) and made.op_type == "Mul"]
    linear = all(sum(value in region.values for value in node.inputs) == 1 for node in products)
    return region if region.sinks and linear and (region.axis == 1 or not region.exits) else None


def _absorbs(node: ir.Node, value: ir.Value, axis: int) -> bool:
    if not layers.is_layer(node) or node.inputs[0] is not value or not dims(value):
        return False
    usual = node.op_type == "MatMul" or layers.has_plain_bias(node)
    return usual and (layers.channel_axis(node) - axis) % len(dims(value)) == 0


def _passes(node: ir.Node, region: _Region) -> bool:
    before, after = dims(operand(node, 0)), dims(node.outputs[0])
    if node.op_type == "Mul":
        channels = dims(region.values[0])
        return (
            all(len(dims(value)) == len(channels) > 0 for value in variables(node))
            and after[region.axis] == channels[region.axis]
        )
    if node.op_type in ("Flatten", "Reshape"):
        ranked = min(len(before), len(after)) > max(region.axis, 0)
        same = ranked and before[region.axis] == after[region.axis] != 0
        return same and (region.axis == -1 or before[0] == after[0] or attribute(node, "axis") == 1)
    return node.op_type in _HOMOGENEOUS and (region.axis == 1 or "Pool" not in node.op_type)


def _factors(region: _Region, peaks: list[np.ndarray]) -> np.ndarray:
    fractions = np.max([peak / (peak.max() or 1) for peak in peaks], axis=0)
    # A depthwise layer has a weight scale for each of these channels. Any other must share the burden.
    power = 1.0 if all(map(layers.is_depthwise, region.sinks)) else 0.5
    return (np.maximum(fractions, 1e-12) ** -power).clip(1, _LARGEST_FACTOR).astype(np.float32)


def _rescale(region: _Region, factors: np.ndarray) -> None:
    if region.source.op_type == "LayerNormalization":
        for index in (1, 2):
            if (stored := constant(region.source, index)) is not None:
                set_input(region.source, index, stored * factors)
    else:
        layers.scale_outputs(region.source, factors)
    for sink in region.sinks:
        set_input(sink, 1, layers.weight(sink) / layers.input_factors(sink, factors))
    for reader, value in region.exits:
        redirect(reader, value, add(reader, "Mul", value, layers.along(1 / factors, 1, len(dims(value)))))
