"""Idle channels that bring a depthwise convolution to a width that ONNX Runtime's quick kernel takes."""

import numpy as np
import onnx_ir as ir

from edgeprune.graph import layers
from edgeprune.graph.edit import attribute, constant, dims, operand, set_attributes, set_input, variables

_MULTIPLE = 16
_CHANNELWISE = (
    *("Add", "AveragePool", "Clip", "GlobalAveragePool", "HardSigmoid"),
    *("LeakyRelu", "MaxPool", "Mul", "QuickGelu", "Relu", "Sigmoid"),
)


def rewrite(graph: ir.Graph) -> None:
    for node in graph:
        if layers.is_depthwise(node) and (extra := -attribute(node, "group") % _MULTIPLE):
            for value in _same_channels(node.outputs[0]):
                _widen(value, extra)


def _same_channels(start: ir.Value) -> list[ir.Value]:
    """The tensors that must be widened together; none unless convolutions make and read them all."""
    found = [start]
    for value in found:
        if (
            value.is_graph_output()
            or dims(value)[1:2] != dims(start)[1:2]
            or len(dims(value)) != len(dims(start))
        ):
            return []
        for node in (value.producer(), *value.consumers()):
            if node and _keeps_channels(node):
                found.extend(other for other in (*variables(node), node.outputs[0]) if other not in found)
            elif (
                not (node and layers.has_plain_bias(node) and node.op_type == "Conv")
                or attribute(node, "group", 1) > 1
            ):
                return []
    return found


def _keeps_channels(node: ir.Node) -> bool:
    if layers.is_depthwise(node):
        return layers.has_plain_bias(node) and dims(operand(node, 1))[0] == attribute(node, "group")
    stored = (constant(node, index) for index in range(len(node.inputs)))
    return node.op_type in _CHANNELWISE and all(values is None or values.size == 1 for values in stored)


def _widen(value: ir.Value, extra: int) -> None:
    value.shape = ir.Shape(
        [size + extra if axis == 1 else size for axis, size in enumerate(value.shape or ())]
    )
    source = value.producer()
    if source and source.op_type == "Conv":
        # Copies of the last channel stay within the tensor's range, whatever follows.
        set_input(source, 2, _padded(layers.bias(source), 0, extra, "edge"))
        set_input(source, 1, _padded(layers.weight(source), 0, extra, "edge"))
        if attribute(source, "group", 1) > 1:
            set_attributes(source, group=attribute(source, "group") + extra)
    for reader in value.consumers():
        if reader.op_type == "Conv" and attribute(reader, "group", 1) == 1:
            set_input(reader, 1, _padded(layers.weight(reader), 1, extra, "constant"))


def _padded(values: np.ndarray, axis: int, extra: int, mode: str) -> np.ndarray:
    return np.pad(values, [(0, extra * (index == axis)) for index in range(values.ndim)], mode)  # type: ignore[call-overload]
