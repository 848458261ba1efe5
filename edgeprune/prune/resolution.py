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
    flatten,
    inputs_of,
    is_stored,
    op_name,
    outputs_of,
    shape_of,
    store,
    tensor_of,
)
from edgeprune.network.layers import is_layer
from edgeprune.prune.anchors import add_endings, without_endings
from edgeprune.prune.axes import Axes, Size

_RESIZE = "working_resolution"
_ARITHMETIC = ("add", "sub", "mul", "div")
_UPSAMPLINGS = tuple(
    getattr(torch.ops.aten, f"upsample_{way}2d").vec for way in ("nearest", "bilinear", "bicubic")
)


def working_image(net: Network) -> fx.Node:
    return next((node for node in net.graph.nodes if node.name == _RESIZE), inputs_of(net)[0])


def working_size(net: Network) -> tuple[int, ...]:
    return shape_of(working_image(net))[2:]


def resized(net: Network, size: Size, covered: Size | None = None) -> Network | None:
    """Return the network at that working size, or None if it cannot work there and give outputs of the same shapes.

    `covered` is the part of the input that this size will stand for, where a stem's patches leave a margin unread.
    """
    net, shapes = clone(net), [shape_of(output) for output in outputs_of(net)]
    image, endings = inputs_of(net)[0], without_endings(net)
    whole = shape_of(image)[2:]
    sides = zip(size, working_size(net), whole, covered or whole, strict=True)
    axes = Axes([new / old * side / read for new, old, side, read in sides])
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
    follower = _Follower(net, axes)
    try:
        with evaluating(net):
            values = flatten(follower.run(*example_inputs(net)))
    except (RuntimeError, IndexError):  # A size spelled out in the graph, as a flatten or a window has.
        return None
    if (follower.has_grids or any(ending.axis for ending in endings)) and not add_endings(
        net, values, axes, endings
    ):
        return None
    return net if shapes == [shape_of(output) for output in outputs_of(annotate(net))] else None


class _Follower(fx.Interpreter):
    """Runs the network at its new size, and rewrites the sizes that it spells out as they come up.

    A decoder scales its maps up to the sizes of earlier ones, though an output keeps its own. A transformer
    reshapes by its number of tokens, and adds an embedding of their positions. A detector decodes its boxes
    with grids of anchors and strides, of which a smaller image has the top left corner.
    """

    def __init__(self, net: Network, axes: Axes) -> None:
        super().__init__(net)
        self._net, self._outputs, self._axes = net, outputs_of(net), axes
        self.has_grids = False
        self._maps: dict[Size, Size] = {}  # Each size of map, by what it was.
        self._tokens: dict[int, tuple[Size, int]] = {}  # By old count: their old map, and how many lead it.

    def run_node(self, n: fx.Node) -> Any:
        was = n.meta.get("shape", ())
        if n.target in _UPSAMPLINGS and n.name != _RESIZE:
            if size := was[2:] if n in self._outputs else self._maps.get(was[2:]):
                n.args = (n.args[0], list(size), *args_of(n)[2:-1], None)
        elif op_name(n) in ("reshape", "flatten"):
            self._axes.follow(n, self._shape(args_of(n)[0]), self._maps)
        elif op_name(n) == "add" and len(was) == 3 and was[1] in self._tokens:
            for embedding in filter(is_stored, n.all_input_nodes):
                self._resample(embedding, *self._tokens[was[1]])
        if op_name(n) in _ARITHMETIC and len(operands := sorted(n.all_input_nodes, key=is_stored)) == 2:
            self._crop(*operands)
        elif op_name(n) == "cat":
            parts, axis = args_of(n)
            self._axes.add_joined(
                *([shape(part)[axis] for part in parts] for shape in (shape_of, self._shape))
            )
        value = super().run_node(n)
        if (
            n.op == "call_function"
            and len(was) == 4
            and (is_layer(n) or "pool" in op_name(n) or n.name == _RESIZE)
        ):
            self._axes.add_map(was[2:], self._maps.setdefault(was[2:], tuple(value.shape[2:])))
            self._tokens.setdefault(math.prod(was[2:]), (was[2:], 0))
        elif (
            op_name(n) == "cat" and len(was) == 3 and (last := shape_of(args_of(n)[0][-1])[1]) in self._tokens
        ):
            grid, leading = self._tokens[last]
            self._tokens.setdefault(was[1], (grid, leading + was[1] - last))
        return value

    def _shape(self, node: fx.Node) -> Size:
        return tuple(cast(Tensor, self.env[node]).shape)

    def _crop(self, other: fx.Node, grid: fx.Node) -> None:
        """Fit a stored grid to the tensor that it meets. It runs as NaN, which marks the outputs that it goes into."""
        if not is_stored(grid) or "shape" not in other.meta:
            return
        values = cast(Tensor, self.env[grid])
        for axis in range(-min(values.ndim, len(shape_of(other))), 0):
            old, new = values.shape[axis], self._shape(other)[axis]
            if 1 < old == shape_of(other)[axis] != new and (places := self._axes.of(old, new)):
                values = values.index_select(axis, places.corner.to(values.device))
        if values is not self.env[grid]:
            store(self._net, str(grid.target), values)
            self.env[grid], self.has_grids = values * math.nan, True

    def _resample(self, node: fx.Node, grid: Size, leading: int) -> None:
        old = tensor_of(self._net, node)
        if old.ndim == 3 and old.shape[1] == leading + math.prod(grid):
            places = old[:, leading:].mT.unflatten(2, grid)
            places = F.interpolate(places, self._maps[grid], mode="bicubic", antialias=True)
            store(self._net, str(node.target), torch.cat([old[:, :leading], places.flatten(2).mT], 1))
        self.env[node] = tensor_of(self._net, node)
