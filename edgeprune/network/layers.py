"""The layers that hold weights: convolutions and Linear."""

import math

import torch
from torch import Tensor, fx

from edgeprune.batch_norm import affine
from edgeprune.network.core import (
    Network,
    add_stored,
    annotate,
    args_of,
    clone,
    is_stored,
    op_name,
    shape_of,
    store,
    tensor_of,
)

CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
GROUPS_ARGUMENT = 6


def is_layer(node: fx.Node) -> bool:
    return op_name(node) in ("linear", *CONVS, *TRANSPOSED_CONVS) and is_stored(node.args[1])


def layers_of(net: Network) -> list[fx.Node]:
    return list(filter(is_layer, net.graph.nodes))


def layer_name(node: fx.Node) -> str:
    """The name of the user's module, as `named_modules` gives it."""
    weight = args_of(node)[1].target
    return weight.rpartition(".")[0] or weight


def channel_axis(node: fx.Node) -> int:
    """Counted from the end, so it serves both the input and the output."""
    return 1 - len(shape_of(args_of(node)[1]))


def widths_of(node: fx.Node) -> tuple[int, int]:
    """Input and output channels."""
    return shape_of(args_of(node)[0])[channel_axis(node)], shape_of(node)[channel_axis(node)]


def groups_of(node: fx.Node) -> int:
    return 1 if op_name(node) == "linear" else args_of(node)[GROUPS_ARGUMENT]


def loses_whole_groups(node: fx.Node) -> bool:
    """Depthwise and many-group convolutions lose groups; the others lose the same places in each group."""
    groups = groups_of(node)
    return groups > 1 and groups >= min(8, shape_of(args_of(node)[1])[1])


def is_dense(node: fx.Node) -> bool:
    """Whether every output channel is one linear function of all the input channels."""
    return is_layer(node) and groups_of(node) == 1 and op_name(node) not in TRANSPOSED_CONVS


def decoded_softmax(layer: fx.Node) -> fx.Node | None:
    """The softmax that the layer takes an expectation over, as a detector does to get its boxes."""
    source = args_of(layer)[0]
    while op_name(source) in ("transpose", "permute", "reshape"):
        source = args_of(source)[0]
    return source if op_name(source) == "softmax" else None


def is_shared(net: Network, node: fx.Node) -> bool:
    """Whether another node reads one of this node's tensors, so that they cannot be changed for it alone."""
    names = {tensor.target for tensor in node.all_input_nodes if is_stored(tensor)}
    return any(
        other.target in names and set(other.users) - {node} for other in net.graph.find_nodes(op="get_attr")
    )


def macs_of(node: fx.Node) -> int:
    positions = shape_of(args_of(node)[0] if op_name(node) in TRANSPOSED_CONVS else node)
    return math.prod(shape_of(args_of(node)[1])) * math.prod(positions) // positions[channel_axis(node)]


def total_macs(net: Network) -> int:
    return sum(map(macs_of, layers_of(net)))


def bias_of(net: Network, node: fx.Node) -> Tensor:
    bias = args_of(node)[2]
    weight = tensor_of(net, node.args[1])
    return (
        weight.new_zeros(shape_of(node)[channel_axis(node)])
        if bias is None
        else tensor_of(net, bias).detach()
    )


def set_layer(net: Network, node: fx.Node, weight: Tensor, bias: Tensor) -> None:
    store(net, args_of(node)[1].target, weight)
    if node.args[2] is None:
        node.update_arg(2, add_stored(net, node, f"{layer_name(node)}.bias", bias))
    else:
        store(net, args_of(node)[2].target, bias)


@torch.no_grad()
def fold_batch_norms(net: Network) -> Network:
    """A copy with each BatchNorm merged into the layer before it, where that is exact."""
    net = clone(net)
    for norm in list(net.graph.nodes):
        if op_name(norm) != "batch_norm":
            continue
        layer, gain, shift, mean, variance, _, _, eps = args_of(norm)[:8]
        foldable = is_layer(layer) and op_name(layer) not in TRANSPOSED_CONVS and len(layer.users) == 1
        if (
            not foldable
            or mean is None
            or len(shape_of(layer)) + channel_axis(layer) != 1
            or is_shared(net, layer)
        ):
            continue
        scale, offset = affine(
            1 if gain is None else tensor_of(net, gain),
            0 if shift is None else tensor_of(net, shift),
            tensor_of(net, mean),
            tensor_of(net, variance),
            eps,
        )
        bias = bias_of(net, layer) * scale + offset
        weight = tensor_of(net, layer.args[1])
        set_layer(net, layer, weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), bias)
        norm.replace_all_uses_with(layer)
    return annotate(net)
