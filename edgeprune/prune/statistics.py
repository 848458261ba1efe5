"""What each layer's input looks like on data, and how much the outputs care about it.

An error e in a layer's input, at one position, costs about e' M e / 2 of distillation loss, where M is the
covariance of the gradients that random output directions send back (Gauss-Newton, factored as in K-FAC).
That puts the damage done anywhere in the network on one scale, and needs no labels.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from edgeprune.network.core import Network, args_of, flatten, op_name, runnable, tensor_of
from edgeprune.network.layers import CONVS
from edgeprune.prune.blocks import Block
from edgeprune.prune.channels import Channels
from edgeprune.prune.taps import Tap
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
    moments: Tensor | None = None  # For a norm, each normalised channel's mean and mean square.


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
    sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
    tap, samples = Tap(net.eval(), channels, blocks, activations), 0
    for inputs in runnable(net, batches):
        with torch.enable_grad(), autocast():
            signal = probe(flatten(tap.run(*inputs)))
        anchors = [reading.anchor for reading in tap.readings.values()]
        gradients = torch.autograd.grad(signal, anchors, materialize_grads=True)
        samples += len(inputs[0])
        for (name, reading), gradient in zip(tap.readings.items(), gradients, strict=True):
            x, g = (_by_sample(tensor, reading.axis, len(inputs[0])) for tensor in (reading.value, gradient))
            _ACCUMULATORS[reading.kind](sums[name], net, reading.node, x, g)
    result, samples = Statistics(), distributed.total(samples)
    for name, total in sums.items():
        total.update({key: distributed.total(part) for key, part in total.items() if key != "shift"})
        if (kind := tap.readings[name].kind) == "change":
            (result.blocks, result.activations)[name in activations][name] = (
                float(total["effect"]) / samples / 2
            )
        else:
            result.layers[name] = (_finish_layer if kind == "layer" else _finish_channels)(total, samples)
    return result


def _by_sample(tensor: Tensor, axis: int, samples: int) -> Tensor:
    """As [samples, positions, channels]. A tensor that pools over its batch has fewer rows than samples."""
    width = tensor.shape[axis]
    return tensor.movedim(axis, -1).reshape(math.gcd(samples, tensor.numel() // width), -1, width)


def sampled_rows(values: Tensor, row_axes: int = 1) -> Tensor:
    """A float32 matrix of up to MAX_ROWS positions, each made of the last `row_axes` axes."""
    places = values.shape[:-row_axes]
    if places.numel() > MAX_ROWS:
        values = values[tuple(torch.randint(side, (MAX_ROWS,), device=values.device) for side in places)]
    return values.flatten(-row_axes).flatten(0, -2).float()


def _effects(total: dict[str, Any], rows: Tensor, x: Tensor, g: Tensor, centred: bool = True) -> Tensor:
    """For each sample and channel, the first-order change in the probe from putting the channel's mean in its place."""
    if "shift" not in total:
        total["shift"] = distributed.first(rows.mean(0) * centred)
    return ((x - total["shift"].to(x.dtype)) * g).sum(1, dtype=torch.float32)


def _add_change(total: dict[str, Any], net: Network, node: fx.Node, x: Tensor, g: Tensor) -> None:
    total["effect"] += _effects(total, sampled_rows(x), x, g).sum(1).square().sum()


def _add_layer(total: dict[str, Any], net: Network, node: fx.Node, x: Tensor, g: Tensor) -> None:
    x_rows, g_rows = sampled_rows(x), sampled_rows(g)
    # A constant moved into the bias would be wrong along a zero-padded border.
    padded = op_name(node) in CONVS and any(args_of(node)[4])
    effects = _effects(total, x_rows, x, g, not padded)
    total["effect"] += effects.square().sum()
    total["taylor"] += (effects + total["shift"] * g.sum(1, dtype=torch.float32)).abs().sum(0)
    x_rows = x_rows - total["shift"]
    total["rows"] += len(x_rows)
    total["sum"] += x_rows.sum(0) * (not padded)
    for key, rows in (("xx", x_rows), ("gg", g_rows)):
        total[key] += gram(rows) if rows.shape[1] <= MAX_FULL_WIDTH else rows.square().sum(0)


def _add_sum(total: dict[str, Any], net: Network, node: fx.Node, x: Tensor, g: Tensor) -> None:
    _add_channels(total, _effects(total, sampled_rows(x), x, g))


def _add_norm(total: dict[str, Any], net: Network, node: fx.Node, z: Tensor, g: Tensor) -> None:
    """Without channel j of n, the normalised values z become z (1 + z_j^2 / 2n) + z_j / n, to first order.

    The averages of those terms go into the norm's scale and shift, so only their variation does damage.
    """
    gain = args_of(node)[2]
    g = g.float() if gain is None else g * tensor_of(net, gain).detach()
    scaling, shifting = (
        (g * z).mean(2, keepdim=True) / 2,
        g.mean(2, keepdim=True) * (op_name(node) != "rms_norm"),
    )
    if op_name(node) == "group_norm":  # Its statistics are over all positions too.
        scaling, shifting = scaling.mean(1, keepdim=True), shifting.mean(1, keepdim=True)
    moments = torch.stack([z.mean((0, 1)), z.square().mean((0, 1))])
    total["moments"] += moments * len(z)
    total["rows"] += len(z)
    _add_channels(total, (shifting * (z - moments[0]) + scaling * (z.square() - moments[1])).sum(1))


def _add_channels(total: dict[str, Any], effects: Tensor) -> None:
    total["effect"] += effects.square().sum(0)
    total["taylor"] += effects.abs().sum(0)


_ACCUMULATORS = {"change": _add_change, "layer": _add_layer, "sum": _add_sum, "norm": _add_norm}


def _finish_channels(total: dict[str, Any], samples: int) -> LayerStatistics:
    """No channel can stand in for another, so each has a damage of its own: its curvature at a variance of 1."""
    curvature, taylor = (total[key].cpu() / samples for key in ("effect", "taylor"))
    moments = total["moments"].cpu() / total["rows"] if "moments" in total else None
    return LayerStatistics(
        torch.zeros_like(taylor), torch.ones_like(taylor), curvature, samples, taylor, moments
    )


def _finish_layer(total: dict[str, Any], samples: int) -> LayerStatistics:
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
