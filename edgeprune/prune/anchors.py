"""A detector's outputs at a lower working resolution, in the shapes and the units that they had.

The detector decodes its boxes on its smaller grids, as it would for a smaller image. The coordinates are then scaled
back to the input's pixels, and each old anchor repeats the new one that covers it. NMS removes the repeats.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from edgeprune.network.core import Network, add_stored, args_of, outputs_of, shape_of, tensor_of
from edgeprune.prune.axes import Axes

_SCALED, _REPEATED = "input_pixels", "input_anchors"
_BOX_COORDINATES = 4


class Ending(NamedTuple):
    """What an earlier change of resolution did to an output."""

    gains: Tensor = torch.ones(())
    anchors: Tensor | slice = slice(None)
    axis: int | None = None  # That of the anchors.


def without_endings(net: Network) -> list[Ending]:
    """Take the scaling and the repeats off each output, in place, and return them."""
    endings = []
    for node in outputs_of(net):
        last, ending = node, Ending()
        if node.name.startswith(_REPEATED):
            node, ending = (
                args_of(node)[0],
                Ending(anchors=tensor_of(net, node.args[2]), axis=args_of(node)[1]),
            )
        if node.name.startswith(_SCALED):
            node, ending = args_of(node)[0], ending._replace(gains=tensor_of(net, node.args[1]))
        net.graph.output_node().replace_input_with(last, node)
        endings.append(ending)
    net.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return endings


def add_endings(net: Network, values: Sequence[Tensor], axes: Axes, earlier: Sequence[Ending]) -> bool:
    """Restore the outputs in place, and say whether they are decoded boxes and scores, for which that is right.

    `values` are the outputs at the new size, with NaN wherever a grid of anchors or strides went into them. Those
    channels are coordinates, and are taken to alternate between x and y.
    """
    aten, output, has_boxes, has_scores = torch.ops.aten, net.graph.output_node(), False, False
    for node, value, ending in zip(outputs_of(net), values, earlier, strict=True):
        was, last = shape_of(node), node
        shrunk = [axis for axis, side in enumerate(value.shape) if side != was[axis]]
        along = ending.axis or (shrunk[0] if value.ndim == 3 and len(shrunk) == 1 else None)
        if along and (anchors := axes.of(was[along], value.shape[along])):
            coordinates = value.isnan().any(along)[0] | (ending.gains != 1).flatten()
            has_boxes |= int(coordinates.sum()) >= _BOX_COORDINATES
            has_scores |= not coordinates.all()
            if coordinates.any():
                zooms = torch.where(coordinates, torch.tensor(axes.zoom)[coordinates.cumsum(0) % 2], 1)
                last = _call(net, _SCALED, aten.mul.Tensor, last, ending.gains / zooms.unsqueeze(along - 1))
            last = _call(
                net, _REPEATED, aten.index_select.default, last, along, anchors.nearest[ending.anchors]
            )
        elif value.isnan().any() or shrunk not in ([], [2, 3]):
            return False
        elif shrunk:  # The prototypes of masks.
            last = _call(net, "input_map", aten.upsample_bilinear2d.vec, last, list(was[2:]), False, None)
        output.replace_input_with(node, last)
    return has_boxes and has_scores


def _call(net: Network, name: str, target: Any, *args: Any) -> fx.Node:
    """Add a call at the end of the graph. Its tensors are stored, and never trained."""
    output = net.graph.output_node()
    args = tuple(
        add_stored(net, output, f"constants.{name}", one, trainable=False) if isinstance(one, Tensor) else one
        for one in args
    )
    with net.graph.inserting_before(output):
        return net.graph.create_node("call_function", target, args, name=name)
