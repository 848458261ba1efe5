"""Upsampling that stays in 8 bits: ONNX Runtime has no integer ConvTranspose, and a slow nearest Resize."""

import math

import numpy as np
import onnx_ir as ir

from edgeprune.graph import layers
from edgeprune.graph.edit import add, attribute, constant, dims, operand, replace, variables

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def rewrite(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "Gather":
            _repeat_rows(node)
        if node.op_type not in ("ConvTranspose", "Resize"):
            continue
        before, after = dims(operand(node, 0)), dims(node.outputs[0])
        if len(before) == len(after) == 4 and all(before[1:]) and all(after[1:]):
            (_repeat_pixels if node.op_type == "Resize" else _spread_channels)(node, before, after)


def _repeat_rows(gather: ir.Node) -> None:
    """Along the last axis a Gather copies one value at a time, which takes longer than two transposes."""
    before, after = dims(operand(gather, 0)), dims(gather.outputs[0])
    if len(before) == len(after) == 3 and attribute(gather, "axis") in (2, -1) and 0 < before[2] < after[2]:
        rows = add(gather, "Transpose", gather.inputs[0], perm=[0, 2, 1])
        rows = add(gather, "Gather", rows, gather.inputs[1], axis=1)
        replace(gather, add(gather, "Transpose", rows, perm=[0, 2, 1]))


def _repeat_pixels(resize: ir.Node, before: list[int], after: list[int]) -> None:
    rule = [attribute(resize, name) for name in ("coordinate_transformation_mode", "nearest_mode")]
    if attribute(resize, "mode", "nearest") != "nearest" or rule != ["asymmetric", "floor"]:
        return
    scales = constant(resize, 2)
    # At any other ratio some pixels lie on an edge between two, and rounding decides which they repeat.
    certain = all(math.gcd(old, new) in (1, old) for old, new in zip(before[2:], after[2:], strict=True))
    if not certain or (scales is not None and (scales % 1).any()) or before[:2] != after[:2]:
        return
    # ONNX Runtime keeps channels last, so it cancels the transposes and copies whole pixels.
    x = add(resize, "Transpose", resize.inputs[0], perm=TO_CHANNELS_LAST)
    for axis in (3, 2):
        x = add(resize, "Gather", x, np.arange(after[axis]) * before[axis] // after[axis], axis=axis - 1)
    replace(resize, add(resize, "Transpose", x, perm=TO_CHANNELS_FIRST))


def _spread_channels(node: ir.Node, before: list[int], after: list[int]) -> None:
    """Where the kernels do not overlap, a 1 x 1 convolution gives each block of output pixels as channels."""
    if not layers.is_layer(node) or attribute(node, "group", 1) > 1 or any(attribute(node, "pads", ())):
        return
    inputs, outputs, down, across = dims(operand(node, 1))
    exact = after[2:] == [before[2] * down, before[3] * across] and set(
        attribute(node, "dilations", [1])
    ) == {1}
    if not exact or list(attribute(node, "strides", ())) != [down, across] or len(variables(node)) > 1:
        return
    weights = layers.weight(node).transpose(2, 3, 1, 0).reshape(-1, inputs, 1, 1)
    x = add(node, "Conv", node.inputs[0], weights, np.tile(layers.bias(node), down * across), name=node.name)
    x = add(node, "Transpose", x, perm=TO_CHANNELS_LAST)
    x = add(node, "Reshape", x, np.array([-1, before[3], down, across * outputs]))
    x = add(
        node, "Reshape", add(node, "Transpose", x, perm=[0, 2, 1, 3]), np.array([-1, *after[2:], outputs])
    )
    replace(node, add(node, "Transpose", x, perm=TO_CHANNELS_FIRST))
