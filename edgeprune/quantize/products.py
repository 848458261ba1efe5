"""Matrix products and softmaxes as ONNX Runtime computes them quickest on a CPU."""

import math

import numpy as np
import onnx_ir as ir

from edgeprune.graph import layers
from edgeprune.graph.edit import add, attribute, constant, dims, only_reader, operand, replace

# Up to here the two products of a resize cost less than ONNX Runtime's Resize.
_LARGEST_BLOCK = 16
_FEWEST_PLACES = 256


def rewrite(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "MatMul" and layers.is_layer(node):
            _join_bias(node)
        elif node.op_type == "Resize" and operand(node, 0).is_graph_input():
            _shrink_by_products(node)
        elif node.op_type == "Softmax" and 13 <= graph.opset_imports[""] <= 17:
            _spell_out_softmax(node)


def _spell_out_softmax(node: ir.Node) -> None:
    """Over a short axis that is not the last, ONNX Runtime transposes twice and then works on short rows."""
    x, sizes = operand(node, 0), dims(operand(node, 0))
    axis = attribute(node, "axis", -1) % (len(sizes) or 1)
    if not sizes or math.prod(sizes[axis + 1 :]) < _FEWEST_PLACES:
        return
    odds = add(node, "Exp", add(node, "Sub", x, add(node, "ReduceMax", x, axes=[axis])))
    reader = only_reader(node.outputs[0])
    if axis == 1 and reader and all(sizes[1:]) and (values := _bin_values(reader, sizes)) is not None:
        # An expectation, as a detector takes for each edge of a box: one product gives both of its sums.
        rows = add(node, "Reshape", odds, np.array([-1, sizes[1], math.prod(sizes[2:])]))
        sums = add(node, "MatMul", np.stack([values, np.ones_like(values)]), rows)
        parts = (add(node, "Slice", sums, *np.array([[row], [row + 1], [1]])) for row in (0, 1))
        replace(reader, add(node, "Reshape", add(node, "Div", *parts), np.array([-1, 1, *sizes[2:]])))
    else:
        replace(node, add(node, "Div", odds, add(node, "ReduceSum", odds, np.array([axis]))))


def _bin_values(reader: ir.Node, sizes: list[int]) -> np.ndarray | None:
    """Return the weights of a convolution that only takes one weighted sum of the channels at each place."""
    weights = constant(reader, 1) if reader.op_type == "Conv" else None
    if weights is None or weights.size != sizes[1] or dims(reader.outputs[0])[1:] != [1, *sizes[2:]]:
        return None
    return None if layers.bias(reader).any() else weights.ravel()


def _join_bias(product: ir.Node) -> None:
    """MatMul and Add as a Gemm. ONNX Runtime would join them too, but too late for an integer kernel."""
    total, (inputs, outputs) = only_reader(product.outputs[0]), dims(operand(product, 1))
    if total is None or total.op_type != "Add":
        return
    index = int(total.inputs[0] is product.outputs[0])
    if (bias := constant(total, index)) is None or bias.shape != (outputs,):
        return
    x = operand(product, 0)
    sizes = dims(total.outputs[0])
    shape: np.ndarray | ir.Value = np.array([size or -1 for size in sizes])
    if not sizes or sizes.count(0) > 1:
        leading = add(product, "Slice", add(product, "Shape", x), np.array([0]), np.array([-1]))
        shape = add(product, "Concat", leading, np.array([outputs]), axis=0)
    rows = add(product, "Reshape", x, np.array([-1, inputs]))
    joined = add(product, "Gemm", rows, product.inputs[1], total.inputs[index], name=product.name)
    replace(total, add(product, "Reshape", joined, shape))


def _shrink_by_products(resize: ir.Node) -> None:
    """A bilinear reduction from p pixels to q repeats one small matrix, down the image and across it."""
    before, after = dims(operand(resize, 0)), dims(resize.outputs[0])
    centred = attribute(resize, "coordinate_transformation_mode", "half_pixel").endswith("half_pixel")
    if attribute(resize, "mode") != "linear" or not centred or len(after) != 4 or before[:2] != after[:2]:
        return
    # Given scales, Resize samples by those and not by the ratio of the sizes.
    scales = constant(resize, 2)
    if not all(before[1:]) or not all(after[1:]) or (scales is not None and scales.size):
        return
    sizes = list(zip(before[2:], after[2:], strict=True))
    if not all(old / 2 < new < old <= _LARGEST_BLOCK * math.gcd(old, new) for old, new in sizes):
        return
    down, across = (
        _interpolation(old // math.gcd(old, new), new // math.gcd(old, new)) for old, new in sizes
    )
    x = add(resize, "Reshape", resize.inputs[0], np.array([-1, down.shape[1], before[3]]))
    x = add(resize, "Reshape", add(resize, "MatMul", down, x), np.array([-1, across.shape[1]]))
    x = add(resize, "MatMul", x, across.T.copy())
    replace(resize, add(resize, "Reshape", x, np.array([-1, *after[1:]])))


def _interpolation(old: int, new: int) -> np.ndarray:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(old))).astype(np.float32)
