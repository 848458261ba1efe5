"""Really removes channels: slices the stored tensors and rewrites the sizes that the graph spells out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from edgeprune.network.core import Network, annotate, args_of, clone, op_name, shape_of, store
from edgeprune.network.layers import GROUPS_ARGUMENT, groups_of, is_layer, layers_of, loses_whole_groups
from edgeprune.prune.channels import Channels

Keep = NDArray[np.bool_]  # For each unit, whether it stays.


def sliced(net: Network, channels: Channels, keep: Keep) -> Network:
    """A copy of `net` without the units that `keep` rejects."""
    net = clone(net)
    tensors = net.state_dict()
    for node in net.graph.nodes:
        if node.op == "call_function" and node.all_input_nodes:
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


def _rewrite_sizes(node: fx.Node, channels: Channels, keep: Keep) -> None:
    name, args = op_name(node), args_of(node)
    source = node.all_input_nodes[0]
    before, after = channels.tensors.get(source.name), channels.tensors.get(node.name)
    if name in ("reshape", "expand") and after:
        shape = list(args[1])
        if shape[after.dim] != -1:
            shape[after.dim] = int(keep[after.units].sum())
        node.update_arg(1, shape)
    if before is None:
        return
    kept = keep[before.units]
    dim = before.dim - len(shape_of(source))
    if is_layer(node) and loses_whole_groups(node):
        node.update_arg(GROUPS_ARGUMENT, int(groups_of(node) * kept.sum() // len(kept)))
    elif name == "group_norm" and args[1] > 1:
        node.update_arg(1, int(args[1] * kept.sum() // len(kept)))
    elif name in ("layer_norm", "rms_norm") and dim == -1:
        node.update_arg(1, [int(kept.sum())])
    elif name == "slice" and args[1] in (dim, before.dim):
        start, stop, _ = slice(args[2], args[3]).indices(len(kept))
        node.args = (*args[:2], int(kept[:start].sum()), int(kept[:stop].sum()), 1)
    elif name in ("chunk", "split", "split_with_sizes") and args[2] in (dim, before.dim):
        split: Any = node.target
        sizes = [int(part.sum()) for part in split(torch.from_numpy(kept), args[1], 0)]
        node.target, node.args = torch.ops.aten.split_with_sizes.default, (source, sizes, args[2])
