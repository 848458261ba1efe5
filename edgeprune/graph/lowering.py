"""Newer operators written with those that every runtime has."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from edgeprune.graph.edit import add, attribute, dims, operand, replace


def lower(node: ir.Node, opset: int) -> None:
    """Replace a node whose type is in `LOWERINGS`, in a graph of that opset."""
    replace(node, LOWERINGS[node.op_type](node, operand(node, 0), opset))


def _hard_swish(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    return add(node, "Mul", x, add(node, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _swish(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    alpha = attribute(node, "alpha", 1.0)
    return add(
        node, "Mul", x, add(node, "Sigmoid", x if alpha == 1 else add(node, "Mul", x, np.float32(alpha)))
    )


def _mish(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    return add(node, "Mul", x, add(node, "Tanh", add(node, "Softplus", x)))


def _gelu(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    if attribute(node, "approximate") == "tanh":
        cubic = add(node, "Mul", add(node, "Pow", x, np.float32(3)), np.float32(0.044715))
        curve = add(
            node, "Tanh", add(node, "Mul", add(node, "Add", x, cubic), np.float32(math.sqrt(2 / math.pi)))
        )
    else:
        curve = add(node, "Erf", add(node, "Div", x, np.float32(math.sqrt(2))))
    return add(node, "Mul", add(node, "Mul", x, add(node, "Add", curve, np.float32(1))), np.float32(0.5))


def _trailing_mean(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    axis = attribute(node, "axis", -1)
    axes = list(range(axis if axis < 0 else axis - len(dims(operand(node, 0))), 0))
    return (
        add(node, "ReduceMean", x, np.array(axes)) if opset >= 18 else add(node, "ReduceMean", x, axes=axes)
    )


def _rms_norm(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    power = _trailing_mean(node, add(node, "Pow", x, np.float32(2)), opset)
    size = add(node, "Sqrt", add(node, "Add", power, np.float32(attribute(node, "epsilon", 1e-5))))
    return add(node, "Mul", add(node, "Div", x, size), node.inputs[1])


def _layer_norm(node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    scaled = _rms_norm(node, add(node, "Sub", x, _trailing_mean(node, x, opset)), opset)
    return add(node, "Add", scaled, node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] else scaled


LOWERINGS: dict[str, Callable[[ir.Node, ir.Value, int], ir.Value]] = {
    "Gelu": _gelu,
    "HardSwish": _hard_swish,
    "LayerNormalization": _layer_norm,
    "Mish": _mish,
    "RMSNormalization": _rms_norm,
    "Swish": _swish,
}
