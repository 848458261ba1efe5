"""A lower working resolution behind the same input: the network starts by shrinking its image."""

import math
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from edgeprune.network.core import (
    Network,
    annotate,
    args_of,
    clone,
    evaluating,
    example_inputs,
    inputs_of,
    is_stored,
    op_name,
    outputs_of,
    shape_of,
    store,
    tensor_of,
)
from edgeprune.network.layers import is_layer

Size = tuple[int, ...]

_RESIZE = "working_resolution"
_UPSAMPLINGS = tuple(
    getattr(torch.ops.aten, f"upsample_{way}2d").vec for way in ("nearest", "bilinear", "bicubic")
)


def working_image(net: Network) -> fx.Node:
    return next((node for node in net.graph.nodes if node.name == _RESIZE), inputs_of(net)[0])


def working_size(net: Network) -> tuple[int, ...]:
    return shape_of(working_image(net))[2:]


def resized(net: Network, size: tuple[int, ...]) -> Network | None:
    """None if the network cannot work at that size and still give outputs of the same shapes."""
    net, shapes = clone(net), [shape_of(output) for output in outputs_of(net)]
    image = inputs_of(net)[0]
    resize = next((node for node in net.graph.nodes if node.name == _RESIZE), None)
    if resize is None:
        with net.graph.inserting_after(inputs_of(net)[-1]):
            resize = net.graph.create_node(
                "call_function",
                torch.ops.aten.upsample_bilinear2d.vec,
                (image, [], False, None),
                name=_RESIZE,
            )
        resize.meta["shape"] = shape_of(image)
        image.replace_all_uses_with(resize, lambda user: user is not resize and op_name(user) != "sym_size")
    resize.args = (image, list(size), *args_of(resize)[2:])
    try:
        with evaluating(net):
            _Follower(net).run(*example_inputs(net))
    except RuntimeError:  # A size spelled out in the graph, as a flatten or a window of attention has.
        return None
    return net if shapes == [shape_of(output) for output in outputs_of(annotate(net))] else None


class _Follower(fx.Interpreter):
    """Runs the network at its new size, and rewrites the sizes that it spells out as they come up.

    A decoder scales its maps up to the sizes of earlier ones, though an output keeps its own. A transformer
    reshapes by its number of tokens, and adds an embedding of their positions.
    """

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self._net, self._outputs = net, outputs_of(net)
        self._maps: dict[Size, Size] = {}  # Each size of map, by what it was.
        self._tokens: dict[int, tuple[Size, int]] = {}  # By old count: their old map, and how many lead it.

    def run_node(self, n: fx.Node) -> Any:
        was = n.meta.get("shape", ())
        if n.target in _UPSAMPLINGS and n.name != _RESIZE:
            if size := was[2:] if n in self._outputs else self._maps.get(was[2:]):
                n.args = (n.args[0], list(size), *args_of(n)[2:-1], None)
        elif op_name(n) == "reshape" and cast(Tensor, self.env[args_of(n)[0]]).numel() != math.prod(was):
            n.update_arg(1, [self._count(side) if side in self._tokens else side for side in args_of(n)[1]])
        elif op_name(n) == "add" and len(was) == 3 and was[1] in self._tokens:
            for embedding in filter(is_stored, n.all_input_nodes):
                self._resample(embedding, *self._tokens[was[1]])
        value = super().run_node(n)
        if (
            n.op == "call_function"
            and len(was) == 4
            and (is_layer(n) or "pool" in op_name(n) or n.name == _RESIZE)
        ):
            self._maps.setdefault(was[2:], tuple(value.shape[2:]))
            self._tokens.setdefault(math.prod(was[2:]), (was[2:], 0))
        elif (
            op_name(n) == "cat" and len(was) == 3 and (last := shape_of(args_of(n)[0][-1])[1]) in self._tokens
        ):
            grid, leading = self._tokens[last]
            self._tokens.setdefault(was[1], (grid, leading + was[1] - last))
        return value

    def _count(self, old: int) -> int:
        grid, leading = self._tokens[old]
        return leading + math.prod(self._maps[grid])

    def _resample(self, node: fx.Node, grid: Size, leading: int) -> None:
        old = tensor_of(self._net, node)
        if old.ndim == 3 and old.shape[1] == leading + math.prod(grid):
            places = old[:, leading:].mT.unflatten(2, grid)
            places = F.interpolate(places, self._maps[grid], mode="bicubic", antialias=True)
            store(self._net, str(node.target), torch.cat([old[:, :leading], places.flatten(2).mT], 1))
        self.env[node] = tensor_of(self._net, node)
