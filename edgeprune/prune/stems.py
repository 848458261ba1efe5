"""A cheaper stem: three thin layers, fitted to give what the layers that work on the largest maps gave.

Those layers hold few weights and lose few channels, so they end as much of a pruned network's time. The new stem
keeps the leading components of each patch of the image, and mixes neighbouring patches twice. Wider patches then
lower the working resolution, with no resize to pay for.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from edgeprune.network.core import (
    Network,
    add_stored,
    annotate,
    args_of,
    batching,
    clone,
    inputs_of,
    op_name,
    shape_of,
    store,
    tensor_of,
)
from edgeprune.network.layers import is_layer, layer_name, layers_of
from edgeprune.prune.resolution import resized, working_image
from edgeprune.training.hardware import autocast, placed_to_run
from edgeprune.training.optimizer import Soap
from edgeprune.training.stepping import Example, Stepper

STEM = "fitted_stem"  # What the new layers' names start with.
MIN_STRIDE, MAX_COLOURS = 4, 4
MAX_WEIGHT_FRACTION = 0.05  # A part that holds more of the weights does more than three thin layers can.
COMPONENTS, WIDTH = 16, 64
STEPS, RATE = 1000, 0.1
STEP_CELLS, HELD_CELLS = 2048, 1 << 18  # Cells of the grid: in one step, and in all the images held.


Stem = nn.Sequential


class Site(NamedTuple):
    """The part of a network that a stem can stand in for."""

    end: str  # The node whose value the stem gives.
    nodes: frozenset[str]
    layers: tuple[str, ...]
    stride: int  # From the working size to that value's grid.

    def working_size(self, size: Sequence[int], patch: int) -> tuple[int, ...]:
        """Of the rest of the network, behind a stem that reads such patches of an image of that size."""
        return tuple(side // patch * self.stride for side in size)


def site_of(net: Network) -> Site | None:
    """Up to the thinnest tensor that the whole image passes through, on the first grid that is coarse enough."""
    image = shape_of(working_image(net))
    if (
        len(inputs_of(net)) > 1
        or len(image) != 4
        or image[1] > MAX_COLOURS
        or patch_of(net)
        or batching(net).fixed
    ):
        return None
    maps = [node for node in _narrows(net) if len(shape_of(node)) == 4]
    grids = (shape_of(node)[2:] for node in maps if round(image[2] / shape_of(node)[2]) >= MIN_STRIDE)
    if min(grid := next(grids, (1,))) == 1:
        return None
    end = min((node for node in maps if shape_of(node)[2:] == grid), key=lambda node: shape_of(node)[1])
    inside, stride = [node for node in net.graph.nodes if not node > end], round(image[2] / grid[0])
    layers = list(filter(is_layer, inside))
    if (
        image[2:] != tuple(side * stride for side in grid)
        or all(args_of(layer)[3:4] == ([stride] * 2,) for layer in layers)  # It reads patches already.
        or _weights(layers) > MAX_WEIGHT_FRACTION * _weights(layers_of(net))
    ):
        return None
    return Site(end.name, frozenset(node.name for node in inside), tuple(map(layer_name, layers)), stride)


def patch_of(net: Network) -> int | None:
    """The side of the patches that the network's fitted stem reads, if it has one."""
    return next((args_of(node)[3][0] for node in net.graph.nodes if node.name == STEM), None)


def fitted_stem(net: Network, site: Site, batches: Iterable[Sequence[Tensor]]) -> Stem:
    prefix = clone(net)
    prefix.graph.output_node().args = ((working_image(prefix), _node(prefix, site.end)),)
    prefix, pairs, cells = placed_to_run(annotate(prefix)), [], math.prod(shape_of(_node(net, site.end))[2:])
    for inputs in batches:
        with torch.no_grad(), autocast():
            pairs.append(prefix(*inputs))
        if len(pairs) * len(inputs[0]) * cells >= HELD_CELLS:
            break
    images, values = map(torch.cat, zip(*pairs, strict=True))
    patches = _leading_components(images.float(), site.stride)
    mixing = _regressed(patches(images.float()), values, math.ceil(STEP_CELLS / cells))
    return Stem(patches, *mixing).cpu()


def grafted(net: Network, site: Site, stem: Stem, channels: Tensor | slice = slice(None)) -> Network:
    """`net` has kept these `channels` of what the stem gives."""
    net, aten = clone(net), torch.ops.aten
    end, value = _node(net, site.end), working_image(net)
    after = end.next
    for index, layer in enumerate(stem):
        call, args = aten.relu.default, tuple[Any, ...]()
        if isinstance(layer, nn.Conv2d):
            rows = channels if index == 3 else slice(None)
            stored = [
                add_stored(net, after, f"{STEM}.{index}.{name}", tensor[rows].contiguous().clone())
                for name, tensor in layer.state_dict().items()
            ]
            call, args = aten.conv2d.default, (*stored, list(layer.stride), list(layer.padding), [1, 1], 1)
        with net.graph.inserting_before(after):
            value = net.graph.create_node("call_function", call, (value, *args), name=STEM)
    end.replace_all_uses_with(value)
    return annotate(net)


def with_patches(net: Network, patch: int) -> Network | None:
    """A network with a fitted stem, reading patches of that side straight from its input. None if it cannot."""
    old, size = patch_of(net) or 0, shape_of(inputs_of(net)[0])[2:]
    working, covered = (tuple(side // patch * width for side in size) for width in (old, patch))
    if (smaller := resized(net, working, covered)) is None:
        return None
    layer = _node(smaller, STEM)
    # How much of each old pixel, stretched over the new patch, lies on each new one.
    overlap = torch.eye(old * patch).view(old, patch, patch, old).sum((1, 3)) / patch
    store(smaller, args_of(layer)[1].target, overlap.T @ tensor_of(smaller, layer.args[1]) @ overlap)
    layer.args = (inputs_of(smaller)[0], *layer.args[1:3], [patch] * 2, *layer.args[4:])
    return annotate(smaller)


def _node(net: Network, name: str) -> fx.Node:
    return next(node for node in net.graph.nodes if node.name == name)


def _weights(layers: Iterable[fx.Node]) -> int:
    return sum(math.prod(shape_of(args_of(layer)[1])) for layer in layers)


def _narrows(net: Network) -> Iterator[fx.Node]:
    """The tensors that are all that the rest of the network reads of the image."""
    live = set(inputs_of(net))
    for node in net.graph.nodes:
        if live.intersection(node.all_input_nodes) and op_name(node) != "sym_size":
            live = {earlier for earlier in live if any(user > node for user in earlier.users)} | {node}
            if len(live) == 1 and "shape" in node.meta:
                yield node


@torch.no_grad()
def _leading_components(images: Tensor, patch: int) -> nn.Conv2d:
    """Whitened, as training and INT8 both like them."""
    rows = F.pixel_unshuffle(images, patch).movedim(1, -1).flatten(0, 2)
    variances, axes = (part[..., -COMPONENTS:] for part in torch.linalg.eigh(torch.cov(rows.T)))
    weight = (axes * (variances + 0.1 * variances[0].abs() + 1e-5 * variances[-1] + 1e-20).rsqrt()).T
    layer = nn.Conv2d(images.shape[1], COMPONENTS, patch, patch, device=images.device).requires_grad_(False)
    layer.load_state_dict({"weight": weight.reshape(layer.weight.shape), "bias": -weight @ rows.mean(0)})
    return layer


@torch.enable_grad()
def _regressed(components: Tensor, values: Tensor, batch_size: int) -> list[nn.Module]:
    """The values are standardised for the fit, and that is then folded into the last layer."""
    spread, mean = torch.std_mean(values[: 16 * batch_size].float(), (0, 2, 3), keepdim=True)
    spread = (spread + spread.square().mean().sqrt()) / 2 + 1e-12
    last, ending = nn.Conv2d(WIDTH, values.shape[1], 2), nn.Sequential(*[nn.ReLU()] * bool(values.min() >= 0))
    model = nn.Sequential(nn.Conv2d(COMPONENTS, WIDTH, 2, padding=1), nn.ReLU(), last)
    model.to(values.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(example: Example) -> Tensor:
        (rows,) = example.inputs
        with autocast():
            guess = model(components[rows])
        return ((ending(guess * spread + mean) - values[rows]) / spread).square().mean()

    stepper = Stepper(loss, Soap(model.parameters()), replayable=True)
    for step, rows in enumerate(torch.randint(len(values), (STEPS, batch_size), device=values.device)):
        stepper.step(Example([rows]), RATE * min((step + 1) / 20, 1 - step / STEPS))
    last.weight.data *= spread.transpose(0, 1)
    assert last.bias is not None
    last.bias.data = last.bias.data * spread.flatten() + mean.flatten()
    return [*model, *ending]
