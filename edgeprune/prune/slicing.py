"""Really removes channels: slices the stored tensors and rewrites the sizes that the graph spells out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from edgeprune.network.core import Network, annotate, args_of, clone, op_name, shape_of, store
from edgeprune.network.layers import GROUPS_ARGUMENT, groups_of, is_layer, layers_of, loses_whole_groups
from edgeprune.prune.attention import FUSED
from edgeprune.prune.channels import Channels
from edgeprune.prune.tokens import unpooled
from edgeprune.prune.tracer import FILLS

Keep = NDArray[np.bool_]  # For each unit, whether it stays.


def sliced(net: Network, channels: Channels, keep: Keep) -> Network:
    """A copy of `net` without the units that `keep` rejects."""
    net = clone(net)
    tensors = net.state_dict()
    for node in net.graph.nodes:
        if node.op == "call_function":
            _rewrite_shape(node, channels, keep)
            _rewrite_sizes(node, channels, keep)
    # Compensation may have given a layer a bias since it was analysed.
    biases = {
        (args_of(node)[2].target, 0): channels.producers[node.name]
        for node in layers_of(net)
        if node.args[2] and node.name in channels.producers
    }
    for (name, axis), units in (biases | channels.stored).items():
        if not keep[units].all():
            kept = torch.from_numpy(np.flatnonzero(keep[units])).to(tensors[name].device)
            tensors[name] = tensors[name].index_select(axis, kept)
            store(net, name, tensors[name])
    return annotate(net)


def _rewrite_shape(node: fx.Node, channels: Channels, keep: Keep) -> None:
    """For the ops that are told the shape of their result."""
    name, after = op_name(node), channels.tensors.get(node.name)
    if after is None or name not in ("reshape", "expand", "repeat", *FILLS):
        return
    place, count = int(name not in FILLS), int(keep[after.units].sum())
    shape = list(args_of(node)[place])
    if (
        name == "repeat"
    ):  # Only copies of a single value follow the channels; copies of channels stay as many.
        shape[after.dim] = count if shape[after.dim] == len(after.units) else shape[after.dim]
    elif isinstance(shape[after.dim], fx.Node) and name == "reshape":  # The heads share the batch's axis.
        shape[after.dim] = -1
    elif shape[after.dim] != -1:
        shape[after.dim] = count
    node.update_arg(place, shape)


def _rewrite_sizes(node: fx.Node, channels: Channels, keep: Keep) -> None:
    name, args, source = op_name(node), args_of(node), next(iter(node.all_input_nodes), None)
    if source is None or (before := channels.tensors.get(unpooled(source).name)) is None:
        return
    kept = keep[before.units]
    dim = before.dim - len(shape_of(source))
    if is_layer(node) and loses_whole_groups(node):
        node.update_arg(GROUPS_ARGUMENT, int(groups_of(node) * kept.sum() // len(kept)))
    elif name == "group_norm" and args[1] > 1:
        node.update_arg(1, int(args[1] * kept.sum() // len(kept)))
    elif name in ("layer_norm", "rms_norm") and dim == -1:
        node.update_arg(1, [int(kept.sum())])
    elif name == FUSED and dim == -1 and node.kwargs.get("scale") is None:  # The default follows the width.
        node.update_kwarg("scale", len(kept) ** -0.5)
    elif name == "slice" and args[1] in (dim, before.dim):
        start, stop, _ = slice(args[2], args[3]).indices(len(kept))
        node.args = (*args[:2], int(kept[:start].sum()), int(kept[:stop].sum()), 1)
    elif name in ("chunk", "split", "split_with_sizes") and args[2] in (dim, before.dim):
        split: Any = node.target
        sizes = [int(part.sum()) for part in split(torch.from_numpy(kept), args[1], 0)]
        node.target, node.args = torch.ops.aten.split_with_sizes.default, (source, sizes, args[2])
