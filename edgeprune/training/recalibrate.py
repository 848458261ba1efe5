"""Repair by estimating BatchNorm's statistics again, on the pruned network."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from edgeprune.network.core import Network, moved, op_name
from edgeprune.training.hardware import CPU, placed

_TRAINING, _MOMENTUM = 5, 6  # Arguments of aten.batch_norm.


@torch.no_grad()
def recalibrate(net: Network, batches: Iterable[Sequence[Tensor]]) -> Network:
    net = placed(net)
    saved = {node: node.args for node in net.graph.nodes if op_name(node) == "batch_norm"}
    for seen, inputs in enumerate(batches if saved else (), 1):
        for node in saved:
            node.update_arg(_TRAINING, True)  # Dropout, which would inflate the variances, stays off.
            node.update_arg(_MOMENTUM, 1 / seen)  # A plain average.
        net.recompile()
        net(*inputs)
    for node, args in saved.items():
        node.args = args
    return moved(net, CPU)
