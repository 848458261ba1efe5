"""A lower working resolution behind the same input: the network starts by shrinking its picture."""

from typing import Any

import torch
from torch import Tensor, fx

from edgeprune.network.core import (
    Network,
    annotate,
    args_of,
    clone,
    evaluating,
    example_inputs,
    inputs_of,
    op_name,
    outputs_of,
    shape_of,
)

_RESIZE = "working_resolution"
_UPSAMPLINGS = tuple(
    getattr(torch.ops.aten, f"upsample_{way}2d").vec for way in ("nearest", "bilinear", "bicubic")
)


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
        resize.meta["shape"] = shape_of(picture)
        picture.replace_all_uses_with(resize, lambda user: user is not resize and op_name(user) != "sym_size")
    resize.args = (picture, list(size), *args_of(resize)[2:])
    try:
        with evaluating(net):
            _Follower(net).run(*example_inputs(net))
    except RuntimeError:  # A size spelled out in the graph, as a flatten or a position embedding has.
        return None
    return net if shapes == [shape_of(output) for output in outputs_of(annotate(net))] else None


class _Follower(fx.Interpreter):
    """A decoder scales its maps up to the sizes of earlier ones, so those sizes follow. An output keeps its own."""

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self._outputs = outputs_of(net)
        self._now: dict[tuple[int, ...], tuple[int, ...]] = {}  # Each size of map, by what it was.

    def run_node(self, n: fx.Node) -> Any:
        was = n.meta.get("shape", ())[2:]
        if n.target in _UPSAMPLINGS and n.name != _RESIZE:
            size = was if n in self._outputs else self._now.get(was)
            if size:
                n.args = (n.args[0], list(size), *args_of(n)[2:-1], None)
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.ndim == 4 and n.op == "call_function":
            self._now.setdefault(was, tuple(value.shape[2:]))
        return value
