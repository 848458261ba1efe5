"""What each layer's input looks like on data, and how much the outputs care about it.

An error e in a layer's input, at one position, costs about e' M e / 2 of distillation loss, where M is the
covariance of the gradients that random output directions send back (Gauss-Newton, factored as in K-FAC).
That puts the damage done anywhere in the network on one scale, and needs no labels.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from edgeprune.network.core import Network, args_of, flatten, op_name, shape_of
from edgeprune.network.layers import CONVS, channel_axis
from edgeprune.prune.blocks import Block
from edgeprune.prune.channels import Channels
from edgeprune.training import distributed
from edgeprune.training.hardware import autocast, gram, placed_for_gradients

MAX_FULL_WIDTH = 4096  # Wider inputs, which only a flatten gives, keep variances alone.
MAX_ROWS = 2048  # Positions sampled from each batch.

Probe = Callable[[list[Tensor]], Tensor]


@dataclass
class LayerStatistics:
    mean: Tensor
    covariance: Tensor  # Of the input channels. A vector of variances past MAX_FULL_WIDTH.
    curvature: Tensor  # M, in the same form.
    rows: int
    taylor: Tensor  # For each channel, the mean size of the first-order change from zeroing it.


@dataclass
class Statistics:
    layers: dict[str, LayerStatistics] = field(default_factory=dict)  # By consumer.
    blocks: dict[str, float] = field(default_factory=dict)  # The damage of dropping each, by its sum's name.
    activations: dict[str, float] = field(default_factory=dict)  # The damage of making each a ReLU.


def gather(
    net: Network,
    channels: Channels,
    blocks: Sequence[Block],
    batches: Iterable[Sequence[Tensor]],
    probe: Probe,
    seed: int = 0,
    activations: Collection[str] = (),
) -> Statistics:
    """`probe` maps outputs to a random scalar whose gradient has the loss's curvature as its covariance.

    Under torchrun, `batches` gives each process its own.
    """
    torch.manual_seed(seed + distributed.rank())
    net = placed_for_gradients(net)
    edges = {name: 0 for name, units in channels.consumers.items() if units.any()}
    edges |= {block.sum: block.operand for block in blocks}
    sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
    samples = 0
    for inputs in batches:
        tap = _Tap(net.eval(), edges, activations)
        with torch.enable_grad(), autocast():
            signal = probe(flatten(tap.run(*inputs)))
        gradients = torch.autograd.grad(signal, list(tap.values.values()), materialize_grads=True)
        samples += len(inputs[0])
        for (node, value), gradient in zip(tap.values.items(), gradients, strict=True):
            axis = channel_axis(node) if node.name in channels.consumers else _likely_channel_axis(node)
            x, g = (
                _by_sample(t.detach(), axis, len(inputs[0])) for t in (tap.changes.get(node, value), gradient)
            )
            _accumulate(sums[node.name], node, x, g, node.name in channels.consumers)
    result, samples = Statistics(), distributed.total(samples)
    for name, total in sums.items():
        total.update({key: distributed.total(part) for key, part in total.items() if key != "shift"})
        if name in channels.consumers:
            result.layers[name] = _finish(total, samples)
        else:
            (result.activations if name in activations else result.blocks)[name] = (
                float(total["effect"]) / samples / 2
            )
    return result


class _Tap(fx.Interpreter):
    """Keeps a private alias of one argument of some nodes, so its gradient is that one reader's alone."""

    def __init__(self, net: Network, edges: dict[str, int], activations: Collection[str]) -> None:
        super().__init__(net)
        self.edges, self.activations = edges, activations
        self.values: dict[fx.Node, Tensor] = {}
        self.changes: dict[fx.Node, Tensor] = {}  # What a ReLU would add to an activation's output.

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.name in self.activations:
            self.values[n] = value.requires_grad_()
            self.changes[n] = self.env[args_of(n)[0]].detach().relu() - value.detach()
        return value

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple, dict]:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        if n.name not in self.edges:
            return args, kwargs
        index = self.edges[n.name]
        self.values[n] = torch.ops.aten.alias(args[index]).requires_grad_()
        return (*args[:index], self.values[n], *args[index + 1 :]), kwargs


def _likely_channel_axis(node: fx.Node) -> int:
    return -1 if len(shape_of(node)) < 4 else 1


def _by_sample(tensor: Tensor, axis: int, samples: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(samples, -1, tensor.shape[axis])


def sampled_rows(values: Tensor, row_axes: int = 1) -> Tensor:
    """A float32 matrix of up to MAX_ROWS positions, each made of the last `row_axes` axes."""
    places = values.shape[:-row_axes]
    if places.numel() > MAX_ROWS:
        values = values[torch.unravel_index(torch.randint(places.numel(), (MAX_ROWS,)), places)]
    return values.flatten(-row_axes).flatten(0, -2).float()


def _accumulate(total: dict[str, Any], node: fx.Node, x: Tensor, g: Tensor, per_channel: bool) -> None:
    x_rows, g_rows = sampled_rows(x), sampled_rows(g)
    # A constant moved into the bias would be wrong along a zero-padded border.
    padded = op_name(node) in CONVS and any(args_of(node)[4])
    if "shift" not in total:
        total["shift"] = distributed.first(x_rows.mean(0) * (not padded))
    shift = total["shift"]
    effect = ((x - shift.to(x.dtype)) * g).sum(1, dtype=torch.float32)
    total["effect"] += (effect if per_channel else effect.sum(1)).square().sum()
    if per_channel:
        total["taylor"] += (effect + shift * g.sum(1, dtype=torch.float32)).abs().sum(0)
        x_rows = x_rows - shift
        total["rows"] += len(x_rows)
        total["sum"] += x_rows.sum(0) * (not padded)
        for key, rows in (("xx", x_rows), ("gg", g_rows)):
            total[key] += gram(rows) if rows.shape[1] <= MAX_FULL_WIDTH else rows.square().sum(0)


def _finish(total: dict[str, Any], samples: int) -> LayerStatistics:
    offset, covariance, curvature = (total[key].cpu() / total["rows"] for key in ("sum", "xx", "gg"))
    if covariance.ndim == 2:
        covariance = covariance - torch.outer(offset, offset)
        factored = covariance.diag() @ curvature.diag()
    else:
        covariance = (covariance - offset.square()).clamp(min=0)
        factored = covariance @ curvature
    # Errors at neighbouring positions add up, which the factored form misses: match the exact total.
    curvature = curvature * (total["effect"].cpu() / samples / factored.clamp(min=1e-30))
    return LayerStatistics(
        total["shift"].cpu() + offset,
        covariance,
        curvature,
        int(total["rows"]),
        total["taylor"].cpu() / samples,
    )
