"""Where Q/DQ goes, so that each runtime fuses the most."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from edgeprune.graph.edit import attribute, constant, dims, only_reader, operand, variables
from edgeprune.graph.layers import has_plain_bias, is_depthwise, is_layer, is_scaling, output_axis
from edgeprune.target import Target

CLIPS = ("Relu", "Clip")
_MOVES = ("Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_POOLS = ("AveragePool", "GlobalAveragePool")
# ONNX Runtime has a QLinear kernel for each of these.
_INTEGER = ("Add", "Concat", "LeakyRelu", "Mul", "Sigmoid", *_POOLS)

# Converting the input of a product with this few weights takes longer than the product.
_SMALL_MATRIX = 256
_FLOAT_PATCH_OUTPUTS = 16


@dataclass
class Placement:
    layers: list[ir.Node]  # those whose weights are quantized
    readers: dict[ir.Value, list[ir.Node]] = field(default_factory=dict)  # who reads each tensor in 8 bits
    integer: list[ir.Node] = field(default_factory=list)  # nodes that run from 8 bits to 8 bits

    def quantize(self, value: ir.Value, reader: ir.Node) -> None:
        self.readers.setdefault(value, []).append(reader)


def moves(node: ir.Node) -> bool:
    """Whether the node only picks and rearranges values, so that one scale serves before and after."""
    if node.op_type == "Resize":
        return attribute(node, "mode", "nearest") == "nearest"
    return node.op_type in _MOVES and (node.op_type != "MaxPool" or len(node.outputs) == 1)


def candidates(graph: ir.Graph, target: Target) -> list[ir.Node]:
    """The layers that INT8 can make faster on this target."""
    gains = _gains_on_gpu if target.backend.on_gpu else _gains_on_cpu
    return [
        node
        for node in graph
        if is_layer(node) and variables(node) and not is_scaling(node) and not _decodes(node) and gains(node)
    ]


def place(graph: ir.Graph, target: Target, in_float: Collection[str] = ()) -> Placement:
    placement = Placement([node for node in candidates(graph, target) if node.name not in in_float])
    for layer in placement.layers:
        placement.quantize(operand(layer, 0), layer)
    (_grow_integer_regions if target.backend.integer_regions else _quantize_fused_inputs)(graph, placement)
    return placement


def _decodes(layer: ir.Node) -> bool:
    """Whether the layer takes an expectation over a Softmax, as a detector does to get its boxes."""
    source = operand(layer, 0).producer()
    while source and moves(source):
        source = operand(source, 0).producer()
    if source and source.op_type == "Div":  # Spelt out.
        source = operand(source, 0).producer()
    return source is not None and source.op_type in ("Softmax", "Exp")


def _gains_on_cpu(layer: ir.Node) -> bool:
    if layer.op_type == "MatMul":
        return math.prod(dims(operand(layer, 1))) > _SMALL_MATRIX
    return has_plain_bias(layer) and not _only_gathers(layer)


def _only_gathers(layer: ir.Node) -> bool:
    """Whether it reads the image so cheaply that converting and transposing the image would take longer."""
    weight, strides = dims(operand(layer, 1)), list(attribute(layer, "strides", ()))
    patches = layer.op_type == "Conv" and weight[2:] == strides and math.prod(strides) >= weight[0]
    return patches and weight[0] <= _FLOAT_PATCH_OUTPUTS and operand(layer, 0).is_graph_input()


def _gains_on_gpu(layer: ir.Node) -> bool:
    stored, result = dims(operand(layer, 1)), dims(layer.outputs[0])
    outputs, inputs = stored[output_axis(layer)], stored[1 - output_axis(layer)]
    if layer.op_type in ("Gemm", "MatMul"):
        return min(inputs, outputs) >= 16 and any(size != 1 for size in result[:-1])
    if is_depthwise(layer):
        return outputs % 8 == 0
    if layer.op_type == "ConvTranspose" and attribute(layer, "group", 1) > 1:
        return False
    return any(size != 1 for size in result[2:]) and (min(inputs, outputs) >= 16 or outputs % 8 == 0)


def _grow_integer_regions(graph: ir.Graph, placement: Placement) -> None:
    """Grow integer regions from the convolutions, which ONNX Runtime fuses only with 8 bits on both sides."""
    chosen = set(placement.layers)
    # What reaches no layer through integer kernels is the tail, where values of different units meet.
    useful: set[ir.Node] = set()
    for node in reversed(graph):
        feeds = any(reader in useful for reader in node.successors())
        if (feeds and _has_integer_kernel(node)) or (
            is_layer(node) and not is_scaling(node) and not _decodes(node)
        ):
            useful.add(node)
    eight_bit: set[ir.Value] = set()
    for node in graph:
        inputs = variables(node)
        floats = [value for value in inputs if value not in eight_bit]
        # A Concat's output would be quantized anyway, so its float inputs may as well be.
        fed = len(floats) < (len(inputs) if node.op_type == "Concat" else 1) and _has_integer_kernel(node)
        free = node.op_type in CLIPS or node.op_type in _POOLS
        if (node in chosen and node.op_type == "Conv") or (fed and (node in useful or free)):
            placement.integer.append(node)
            eight_bit.update(node.outputs)
            for value in floats:
                placement.quantize(value, node)
            if is_scaling(node):
                placement.layers.append(node)
            for value in node.outputs:
                placement.readers[value] = list(value.consumers())


def _has_integer_kernel(node: ir.Node) -> bool:
    if node.domain or not variables(node):
        return node.op_type == "QuickGelu"
    if node.op_type in CLIPS:
        fixed = all(value is None or value.const_value is not None for value in node.inputs[1:])
        return fixed and only_reader(operand(node, 0)) is not None
    if node.op_type in _INTEGER:
        stored = (constant(node, index) for index in range(len(node.inputs)))
        return all(values is None or (values.size == 1 and node.op_type != "Concat") for values in stored)
    return moves(node) or is_scaling(node)


def _quantize_fused_inputs(graph: ir.Graph, placement: Placement) -> None:
    """A layer's output stays bare: TensorRT fuses it with what follows, up to the next Q."""
    convolved = {layer.outputs[0] for layer in placement.layers if layer.op_type == "Conv"}
    for node in graph:
        inputs = variables(node)
        if node.op_type == "Add" and len(inputs) == 2:
            branches = [value for value in inputs if value in convolved and only_reader(value)]
            if branches and (skip := inputs[inputs[0] is branches[0]]) in {*placement.readers, *convolved}:
                placement.quantize(skip, node)
        elif node.op_type == "Mul" and len(inputs) == 2 and only_reader(node.outputs[0]) in placement.layers:
            _quantize_excitation(node, placement)


def _quantize_excitation(product: ir.Node, placement: Placement) -> None:
    """Squeeze-and-excite's product fuses with no convolution, so it and its pool read 8 bits."""
    features, gate = sorted(variables(product), key=lambda value: set(dims(value)[2:]) == {1})
    if set(dims(gate)[2:]) == {1} and set(dims(features)[2:]) != {1}:
        placement.quantize(gate, product)
        for reader in features.consumers():
            placement.quantize(features, reader)
