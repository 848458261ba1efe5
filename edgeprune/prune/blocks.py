"""Finds residual blocks, and removes whole ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import fx

from edgeprune.network.core import Network, annotate, args_of, clone, is_stored, op_name, shape_of
from edgeprune.network.layers import is_layer, layer_name


@dataclass(frozen=True)
class Block:
    sum: str  # The node that adds the branch to the shortcut.
    operand: int  # Which argument of the sum is the branch.
    nodes: frozenset[str]  # What only the branch needs.
    layers: tuple[str, ...]


def residual_blocks(net: Network) -> list[Block]:
    """Every sum of a tensor and a branch of layers that starts from that same tensor."""
    blocks = []
    for node in net.graph.nodes:
        operands = args_of(node)[:2]
        if op_name(node) != "add" or node.kwargs or not all(_is_like(operand, node) for operand in operands):
            continue
        for index, (branch, shortcut) in enumerate((operands, operands[::-1])):
            inside = _only_for(branch, node, shortcut)
            entries = {source for member in inside for source in member.all_input_nodes} - set(inside)
            layers = tuple(layer_name(member) for member in reversed(inside) if is_layer(member))
            if layers and {entry for entry in entries if _is_activation(entry)} == {shortcut}:
                blocks.append(Block(node.name, index, frozenset(member.name for member in inside), layers))
    return blocks


def without_blocks(net: Network, blocks: Iterable[Block]) -> Network:
    net = clone(net)
    nodes = {node.name: node for node in net.graph.nodes}
    for block in blocks:
        total = nodes[block.sum]
        shortcut, readers = args_of(total)[1 - block.operand], list(total.users)
        total.replace_all_uses_with(shortcut)
        for reader in readers:
            if op_name(reader) == op_name(shortcut) == "relu":
                reader.replace_all_uses_with(shortcut)
    return annotate(net)


def _is_activation(node: fx.Node) -> bool:
    return "shape" in node.meta and not is_stored(node)


def _is_like(operand: object, node: fx.Node) -> bool:
    return (
        isinstance(operand, fx.Node)
        and _is_activation(operand)
        and shape_of(operand) == node.meta.get("shape")
    )


def _only_for(tail: fx.Node, total: fx.Node, shortcut: fx.Node) -> list[fx.Node]:
    """The calls after `shortcut` that nothing needs once `total` stops reading `tail`, last first."""
    inside: dict[fx.Node, None] = {}
    node = tail
    while node > shortcut:
        allowed = {total} if node is tail else inside.keys()
        if node.op == "call_function" and node.users.keys() <= allowed:
            inside[node] = None
        node = node.prev
    return list(inside)
