"""What pruning would see in a model."""

from typing import Any, NamedTuple

from edgeprune import models
from edgeprune.errors import InputError
from edgeprune.files import validated
from edgeprune.recipe import Source


class LayerFacts(NamedTuple):
    name: str
    op: str
    inputs: int
    outputs: int
    macs: int
    frozen: str | None  # Why some or all of its outputs cannot be pruned.


class GroupFacts(NamedTuple):
    layers: tuple[str, ...]  # Those whose outputs are pruned together.
    width: int
    unit_width: int  # Channels that go at a time: 1, or a head's or a convolution group's.


class Inspection(NamedTuple):
    layers: list[LayerFacts]
    groups: list[GroupFacts]
    blocks: list[tuple[str, ...]]  # The layers of each residual block that can be removed.


def inspect(**options: Any) -> Inspection:
    """Takes `model`, and optionally `weights`, `input_size` and `allow_pickle`."""
    asked = validated(Source, {key: value for key, value in options.items() if value is not None}, "Options")
    net = models.prepare_alone(
        asked.model, weights=asked.weights, input_size=asked.input_size, allow_pickle=asked.allow_pickle
    )
    from edgeprune.network.core import Network, op_name
    from edgeprune.network.layers import layer_name, layers_of, macs_of, widths_of
    from edgeprune.prune.blocks import residual_blocks
    from edgeprune.prune.channels import analyse

    if not isinstance(net, Network):
        raise InputError(
            "An ONNX file is never pruned, so it has no groups. `edgeprune bench --profile` lists its layers."
        )
    channels = analyse(net)
    return Inspection(
        [
            LayerFacts(
                layer_name(node),
                op_name(node),
                *widths_of(node),
                macs_of(node),
                channels.frozen.get(layer_name(node)),
            )
            for node in layers_of(net)
        ],
        [GroupFacts(group.layers, group.width, group.unit_width) for group in channels.groups],
        [block.layers for block in residual_blocks(net)],
    )
