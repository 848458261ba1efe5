"""Lottery tickets (Frankle and Carbin, 2019): does a sparse network need the weights that it started with?"""

import math

import torch
from torch import fx, nn

from edgeprune.network.core import Network, clone, is_stored, op_name, tensor_of
from edgeprune.network.layers import is_layer
from edgeprune.pipeline.baseline import DEFAULT_EPOCHS
from edgeprune.prune.sparsity import Masks, choose_masks, masked
from edgeprune.studies.lab import Lab
from edgeprune.studies.results import DENSE, REINITIALISED, TICKET
from edgeprune.training.augmentation import AugmentationPolicy
from edgeprune.training.hardware import batch_size_for
from edgeprune.training.loop import Length, fit
from edgeprune.training.objective import TrainingConfig

# Where each norm's arguments start: its scale, its shift, and any running mean and variance.
_NORMS = {"batch_norm": 1, "instance_norm": 1, "layer_norm": 2, "group_norm": 2, "rms_norm": 2}

RATE = 0.05  # Suits random weights. One rate for every arm, so that only the weights differ.


def lottery(lab: Lab) -> None:
    """Each mask comes from the last ticket, trained: iterative magnitude pruning."""
    recipe, rewind = lab.recipe, lab.design.rewind
    generator = torch.Generator().manual_seed(recipe.seed)
    checkpoint = _train(lab, reinitialised(lab.dense, generator), rewind)
    trained = _train(lab, checkpoint, 1 - rewind)
    lab.record(DENSE, 0, lab.export(trained))
    for level in lab.levels:
        masks = choose_masks(trained, level, recipe.scope, recipe.exclude)
        trained = _train(lab, masked(checkpoint, masks), 1 - rewind, masks)
        lab.record(TICKET, level, lab.export(trained))
        control = _train(lab, masked(reinitialised(lab.dense, generator), masks), 1, masks)
        lab.record(REINITIALISED, level, lab.export(control))


@torch.no_grad()
def reinitialised(net: Network, generator: torch.Generator) -> Network:
    """A copy that has forgotten its training. The graph has no modules left to ask how they start."""
    net = clone(net)
    for parameter in net.parameters():  # Embeddings, layer scales and the like keep only their spread.
        parameter.normal_(float(parameter.mean()), float(parameter.std(correction=0)), generator=generator)
    for node in net.graph.nodes:
        if is_layer(node):
            nn.init.kaiming_uniform_(tensor_of(net, node.args[1]), math.sqrt(5), generator=generator)
            _fill(net, node, 2, (0,))
        elif op_name(node) in _NORMS:
            _fill(net, node, _NORMS[op_name(node)], (1, 0, 0, 1))
    return net


def _fill(net: Network, node: fx.Node, first: int, values: tuple[int, ...]) -> None:
    for argument, value in zip(node.args[first:], values, strict=False):
        if is_stored(argument):
            tensor_of(net, argument).fill_(value)


def _train(lab: Lab, net: Network, fraction: float, masks: Masks | None = None) -> Network:
    """For that fraction of a full training. Within a seed, every arm sees the samples in the same order."""
    if not fraction:
        return net
    recipe, dataset = lab.recipe, lab.dataset
    epochs = recipe.epochs or (math.inf if recipe.time_budget else DEFAULT_EPOCHS)
    policy = AugmentationPolicy(shift=dataset.train.images and dataset.task.kind != "regression")
    config = TrainingConfig(dataset.task, dataset.train, policy, batch_size_for(net))
    with lab.stopwatch.step("train"):
        length = Length(recipe.time_budget or math.inf, epochs).part(fraction)
        return fit(net, config, length, RATE, recipe.seed, masks).net
