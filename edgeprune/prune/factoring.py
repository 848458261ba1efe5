"""Splits a layer into two thin ones: a k x k convolution into k x 1 then 1 x k, a Linear into two.

The weights, whitened by the covariance of their inputs and weighted by the curvature of the loss at their
outputs, are cut to their leading singular vectors. This reaches the layers whose channels are all in use.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional as F

from edgeprune.network.core import (
    Network,
    add_stored,
    annotate,
    args_of,
    clone,
    flatten,
    op_name,
    runnable,
    shape_of,
    store,
    tensor_of,
)
from edgeprune.network.layers import (
    is_dense,
    is_shared,
    layer_name,
    layers_of,
    macs_of,
    stored_name,
    widths_of,
)
from edgeprune.prune.cost import CostModel
from edgeprune.prune.statistics import Probe, sampled_rows
from edgeprune.training.hardware import autocast, gram, placed_for_gradients

FIRST_FACTOR = ".factor"  # Added to a layer's name. The second factor keeps the name.
MIN_WIDTH, MAX_SIDE = 32, 1024


class Factors(NamedTuple):
    first: Tensor  # [inputs x kernel rows, components], giving components of equal variance, as INT8 likes.
    second: Tensor  # [outputs x kernel columns, components]
    damages: np.ndarray  # Of leaving out each component.


class Factoring:
    def __init__(
        self, net: Network, batches: Iterable[Sequence[Tensor]], probe: Probe, spared: Collection[str]
    ) -> None:
        self.net = net
        names = {layer_name(node) for node in layers_of(net)}
        spared = {
            *spared,
            *(name.removesuffix(FIRST_FACTOR) for name in names if name.endswith(FIRST_FACTOR)),
        }
        self._layers = {
            node.name: node
            for node in layers_of(net)
            if _suits(node)
            and not is_shared(node)
            and layer_name(node).removesuffix(FIRST_FACTOR) not in spared
        }
        moments = (
            _moments(placed_for_gradients(net), self._layers.keys(), batches, probe) if self._layers else {}
        )
        self._factors = {name: _factor(net, self._layers[name], *pair) for name, pair in moments.items()}

    def ranks(self, wanted_ms: float, cost: CostModel, alignment: int) -> dict[str, int]:
        """Choose the least damaging ranks that save about that much, or as much as can be saved."""
        options = {name: self._options(name, cost, alignment) for name in self._factors}
        ranks: dict[str, int] = {}
        for damage_per_ms in np.geomspace(1e-6, 1e6, 1200):
            best = {name: _best_row(table, damage_per_ms) for name, table in options.items()}
            ranks = {name: int(row[0]) for name, row in best.items() if row[0]}
            if sum(row[2] for row in best.values()) >= wanted_ms:
                break
        return ranks

    def factored(self, ranks: Mapping[str, int]) -> Network:
        net = clone(self.net)
        for node in layers_of(net):
            if node.name in ranks:
                _split(net, node, self._factors[node.name], ranks[node.name])
        return annotate(net)

    def _options(self, name: str, cost: CostModel, alignment: int) -> np.ndarray:
        """Rows of rank, damage and milliseconds saved. Rank 0 leaves the layer whole."""
        node, damages = self._layers[name], self._factors[name].damages
        (inputs, outputs), (rows, columns), stride = widths_of(node), _kernel(node), _geometry(node)[0][1]
        places = macs_of(node) / (inputs * outputs * rows * columns)
        ranks = np.arange(max(alignment, 16), len(damages), max(alignment, 16))
        split = cost.layer_ms(places * stride, rows, inputs, ranks) + cost.layer_ms(
            places, columns, ranks, outputs
        )
        saved = cost.layer_ms(places, rows * columns, inputs, outputs) - split
        return np.vstack(
            [np.zeros(3), np.column_stack([ranks, np.cumsum(damages[::-1])[::-1][ranks], saved])]
        )


def _kernel(node: fx.Node) -> tuple[int, ...]:
    return shape_of(args_of(node)[1])[2:] or (1, 1)


def _geometry(node: fx.Node) -> list[list[int]]:
    """Strides, padding and dilations, each for rows and columns."""
    return [list(pair) * (2 // len(pair)) for pair in args_of(node)[3:6] or ([1], [0], [1])]


def _suits(node: fx.Node) -> bool:
    if not is_dense(node) or op_name(node) not in ("conv2d", "linear") or _geometry(node)[2] != [1, 1]:
        return False
    sides = [width * size for width, size in zip(widths_of(node), _kernel(node), strict=True)]
    return min(widths_of(node)) >= MIN_WIDTH and max(sides) <= MAX_SIDE


def _moments(
    net: Network, names: Collection[str], batches: Iterable[Sequence[Tensor]], probe: Probe
) -> dict[str, list[Tensor]]:
    """For each layer, the second moments of the input's columns of pixels and the gradient's rows of pixels."""
    layers = [node for node in layers_of(net) if node.name in names]
    sums: dict[str, list[Any]] = defaultdict(lambda: [0, 0])
    for inputs in runnable(net, batches):
        run = fx.Interpreter(net, garbage_collect_values=False)
        with torch.enable_grad(), autocast():
            signal = probe(flatten(run.run(*inputs)))
        gradients = torch.autograd.grad(signal, [run.env[node] for node in layers], materialize_grads=True)
        for node, g in zip(layers, gradients, strict=True):
            x = run.env[args_of(node)[0]].detach()
            if op_name(node) == "conv2d":
                (rows, columns), (strides, padding, _) = _kernel(node), _geometry(node)
                x = F.pad(x, (0, 0, padding[0], padding[0])).unfold(2, rows, strides[0]).movedim(1, -2)
                # A strided layer's gradient reaches each input pixel through only some of the kernel's columns.
                spaced = g.new_zeros(*g.shape[:3], (g.shape[3] - 1) * strides[1] + 2 * columns - 1)
                spaced[..., columns - 1 : spaced.shape[3] - columns + 1 : strides[1]] = g
                g = spaced.unfold(3, columns, 1).movedim(1, -2)
            for side, values in enumerate((x, g)):
                sample = sampled_rows(values, 1 if op_name(node) == "linear" else 2)
                positions = values[0].numel() / sample.shape[1] if side else 1
                sums[node.name][side] += gram(sample) * (positions / len(sample))
    return {name: [moment.cpu() for moment in pair] for name, pair in sums.items()}


def _best_row(table: np.ndarray, damage_per_ms: float) -> np.ndarray:
    damage, saved_ms = table[:, 1], table[:, 2]
    net_damage = damage - damage_per_ms * saved_ms
    return table[int(net_damage.argmin())]


def _factor(net: Network, node: fx.Node, inputs: Tensor, gradients: Tensor) -> Factors:
    left, right = (
        torch.linalg.cholesky(moment + torch.diag(0.02 * moment.diag() + 1e-3 * moment.diag().mean() + 1e-20))
        for moment in (inputs, gradients)
    )
    weight = tensor_of(net, node.args[1]).detach().reshape(*widths_of(node)[::-1], *_kernel(node))
    matrix = (
        weight.flip(3).permute(1, 2, 0, 3).reshape(len(left), len(right))
    )  # Gradients meet the kernel reversed.
    u, sizes, vh = torch.linalg.svd(left.T @ matrix @ right, full_matrices=False)
    first = torch.linalg.solve_triangular(left.T, u, upper=True)
    second = torch.linalg.solve_triangular(right.T, vh.T * sizes, upper=True)
    return Factors(first, second, sizes.double().square().numpy())


def _split(net: Network, node: Any, factors: Factors, rank: int) -> None:
    (inputs, outputs), (rows, columns), (strides, padding, dilations) = (
        widths_of(node),
        _kernel(node),
        _geometry(node),
    )
    first = factors.first[:, :rank].T.reshape(rank, inputs, rows, 1)
    second = factors.second[:, :rank].reshape(outputs, 1, columns, rank).flip(2).movedim(-1, 1)
    down: tuple = ([strides[0], 1], [padding[0], 0], dilations, 1)
    across: tuple = ([1, strides[1]], [0, padding[1]], dilations, 1)
    if op_name(node) == "linear":
        first, second, down, across = first.flatten(1), second.flatten(1), (), ()
    source, weight, bias = node.args[:3]
    stored = add_stored(net, node, f"{stored_name(node)}{FIRST_FACTOR}.weight", first.contiguous())
    with net.graph.inserting_before(node):
        thin = net.graph.create_node(
            "call_function", node.target, (source, stored, None, *down), name=f"{node.name}_factor"
        )
    store(net, weight.target, second.contiguous())
    node.args = (thin, weight, bias, *across)
