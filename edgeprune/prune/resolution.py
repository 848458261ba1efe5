"""A lower working resolution behind the same input: the network starts by shrinking its picture."""

import torch

from edgeprune.network.core import Network, annotate, args_of, clone, inputs_of, op_name, outputs_of, shape_of

_RESIZE = "working_resolution"


def working_size(net: Network) -> tuple[int, ...]:
    resize = next((node for node in net.graph.nodes if node.name == _RESIZE), inputs_of(net)[0])
    return shape_of(resize)[2:]


def resized(net: Network, size: tuple[int, ...]) -> Network | None:
    """None if the network cannot work at that size and still give outputs of the same shapes."""
    net, shapes = clone(net), [shape_of(output) for output in outputs_of(net)]
    picture = inputs_of(net)[0]
    resize = next((node for node in net.graph.nodes if node.name == _RESIZE), None)
    if resize is None:
        with net.graph.inserting_after(inputs_of(net)[-1]):
            resize = net.graph.create_node(
                "call_function",
                torch.ops.aten.upsample_bilinear2d.vec,
                (picture, [], False, None),
                name=_RESIZE,
            )
        picture.replace_all_uses_with(resize, lambda user: user is not resize and op_name(user) != "sym_size")
    resize.args = (picture, list(size), *args_of(resize)[2:])
    try:
        annotate(net)
    except RuntimeError:  # A size spelled out in the graph, as a flatten or a position embedding has.
        return None
    return net if shapes == [shape_of(output) for output in outputs_of(net)] else None
