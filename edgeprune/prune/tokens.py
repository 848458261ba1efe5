"""Token pooling: from some block on, a vision transformer works on the mean of each 2x2 patches.

Its first blocks still see every patch. Class tokens, which lead the patches, pass unchanged.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor, fx

from edgeprune.network.core import (
    Network,
    annotate,
    args_of,
    clone,
    evaluating,
    example_inputs,
    op_name,
    outputs_of,
    shape_of,
)
from edgeprune.network.layers import is_layer
from edgeprune.prune.axes import Axes, Size
from edgeprune.prune.blocks import residual_blocks

DEPTHS = 2 / 3, 1 / 2, 1 / 3, 1 / 4  # The fractions of the residual blocks that may come before the pooling.
WINDOW = 2
_POOLED = "pooled_tokens"


def pooling_sites(net: Network) -> list[str]:
    """List the residual sums after which tokens might be pooled, the last first, and all before any present pooling."""
    nodes = {node.name: node for node in net.graph.nodes}
    sums = [nodes[block.sum] for block in residual_blocks(net)]
    sites = dict.fromkeys(sums[max(round(len(sums) * depth) - 1, 0)] for depth in DEPTHS if sums)
    present = pooling_of(net)
    return [site.name for site in sites if _grid(site) and (present is None or site < present)]


def pooling_of(net: Network) -> fx.Node | None:
    """Return the node after which tokens are pooled, if they are."""
    return next((unpooled(node) for node in net.graph.nodes if unpooled(node) is not node), None)


def unpooled(node: fx.Node) -> fx.Node:
    """Return what a pooling's result was made from, which has the same channels. Any other node is returned as it is."""
    return args_of(args_of(node)[0][0])[0] if node.name.startswith(_POOLED) else node


def pooled(net: Network, site: str) -> Network | None:
    """Return the network with its one pooling after that node, or None if the rest cannot work on fewer tokens."""
    net, shapes = clone(net), [shape_of(output) for output in outputs_of(net)]
    nodes = {node.name: node for node in net.graph.nodes}
    if not (grid := _grid(nodes[site])):
        return None
    for node in nodes.values():
        if unpooled(node) is not node:
            node.replace_all_uses_with(unpooled(node))
    net.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    try:
        with evaluating(net):
            _Follower(net, _pool_after(nodes[site], grid)).run(*example_inputs(net))
    except RuntimeError:  # A bias for each pair of tokens, say, or a reshape back into a map.
        return None
    return net if shapes == [shape_of(output) for output in outputs_of(annotate(net))] else None


def _grid(site: fx.Node) -> Size | None:
    """Return the size of the last map before the node, if the node has a token for each cell and a few more at most."""
    maps = [node for node in site.graph.nodes if node < site and is_layer(node) and len(shape_of(node)) == 4]
    if not maps or len(shape_of(site)) != 3:
        return None
    grid = shape_of(maps[-1])[2:]
    return grid if 0 <= shape_of(site)[1] - math.prod(grid) < min(grid) > WINDOW else None


def _pool_after(site: fx.Node, grid: Size) -> fx.Node:
    """No call spells out the width, since the channels are pruned by an analysis that was made without these."""
    aten, readers, leading = torch.ops.aten, set(site.users), shape_of(site)[1] - math.prod(grid)

    def call(target: Any, *args: Any, name: str = "token_pooling") -> fx.Node:
        return site.graph.create_node("call_function", target, args, name=name)

    with site.graph.inserting_before(site.next):
        first = call(aten.slice.Tensor, site, 1, 0, leading, 1)
        x = call(aten.slice.Tensor, site, 1, leading, torch.iinfo(torch.int64).max, 1)
        x = call(aten.reshape.default, x, [call(aten.sym_size.int, site, 0), *grid, -1])
        x = call(aten.permute.default, x, [0, 3, 1, 2])
        x = call(aten.avg_pool2d.default, x, [WINDOW] * 2, [WINDOW] * 2, [0, 0], True, False, None)
        x = call(aten.transpose.int, call(aten.flatten.using_ints, x, 2, -1), 1, 2)
        x = call(aten.cat.default, [first, x], 1, name=_POOLED)
    x.meta["shape"] = shape_of(site)
    site.replace_all_uses_with(x, readers.__contains__)
    return x


class _Follower(fx.Interpreter):
    """Runs the network, and rewrites the number of tokens in each reshape after the pooling."""

    def __init__(self, net: Network, pooling: fx.Node) -> None:
        super().__init__(net)
        self._pooling, self._axes = pooling, Axes(())

    def run_node(self, n: fx.Node) -> Any:
        if op_name(n) == "reshape" and n > self._pooling:
            self._axes.follow(n, tuple(cast(Tensor, self.env[args_of(n)[0]]).shape), {})
        return super().run_node(n)
