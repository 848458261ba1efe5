"""Zeroes single weights by magnitude: any fraction of them, or two of every four as TensorRT wants."""

import torch
from torch import Tensor

from edgeprune.errors import InputError
from edgeprune.names import matching
from edgeprune.network.core import Network, args_of, clone, shape_of
from edgeprune.network.layers import is_dense, layer_name, layers_of

Masks = dict[str, Tensor]  # By weight name; True where the weight stays.


def choose_masks(net: Network, sparsity: float | str, scope: str, exclude: tuple[str, ...] = ()) -> Masks:
    """Weights that are zero already go first, so a sparser call keeps an earlier call's zeros."""
    layers = layers_of(net)
    spared = {name for pattern in exclude for name in matching(pattern, list(map(layer_name, layers)))}
    layers = [node for node in layers if layer_name(node) not in spared]
    if isinstance(sparsity, str):
        layers = [node for node in layers if is_dense(node) and shape_of(args_of(node)[1])[1] % 4 == 0]
    tensors = net.state_dict()
    sizes = {
        name: tensors[name].abs() for name in (args_of(node)[1].target for node in layers)
    }  # Tied: once.
    if not sizes:
        raise InputError("No layer can be made sparse. 2:4 needs ungrouped layers whose inputs divide by 4.")
    if isinstance(sparsity, str):
        return {name: _two_of_four(size) for name, size in sizes.items()}
    if scope == "local":
        return {name: _largest(size.flatten(), sparsity).view(size.shape) for name, size in sizes.items()}
    together = _largest(torch.cat([size.flatten() for size in sizes.values()]), sparsity)
    parts = together.split([size.numel() for size in sizes.values()])
    return {name: part.view(size.shape) for (name, size), part in zip(sizes.items(), parts, strict=True)}


def masked(net: Network, masks: Masks) -> Network:
    net = clone(net)
    tensors = net.state_dict()
    for name, mask in masks.items():
        tensors[name].mul_(mask)
    return net


def _largest(sizes: Tensor, sparsity: float) -> Tensor:
    going = sizes.topk(round(sparsity * len(sizes)), largest=False, sorted=False).indices
    return torch.ones_like(sizes, dtype=torch.bool).index_fill(0, going, False)


def _two_of_four(sizes: Tensor) -> Tensor:
    """For each output channel and kernel position, two of every four consecutive input channels."""
    fours = sizes.movedim(1, -1).unflatten(-1, (-1, 4))
    mask = torch.zeros_like(fours, dtype=torch.bool).scatter(-1, fours.topk(2).indices, True)
    return mask.flatten(-2).movedim(-1, 1)
