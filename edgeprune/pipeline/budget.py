"""How a build's time is shared out."""

import math
import time
from collections.abc import Mapping

import torch

from edgeprune import network
from edgeprune.network import Network
from edgeprune.recover.hardware import autocast, batch_size_for, placed

SCORING_SHARE = 0.15  # For the baseline's pass over the held-out split.
QUANTIZING_SHARE = 0.08  # For each model.
MEASURING_SECONDS = 3.0

DENSE_EPOCHS = 4  # A pruned model gets several times as many in the same time.
MIN_SECONDS, MAX_SECONDS = 60, 1800


def finishing_seconds(spent: Mapping[str, float]) -> float:
    """What the steps after pruning will take, scoring apart, going by what they took for the dense model."""
    return 0.7 * spent["export"] + spent["quantize"] + MEASURING_SECONDS + 4


def default_seconds(dense: Network, samples: int) -> int:
    """Whole minutes: about what a few epochs of the dense model would take on this machine."""
    net, size = placed(dense), batch_size_for(dense)
    for _ in range(2):  # The first pass compiles kernels.
        started = time.monotonic()
        with torch.no_grad(), autocast():
            network.flatten(net(*network.example_inputs(net, size)))[0].cpu()
    epoch_seconds = 3 * (time.monotonic() - started) * max(samples, 2000) / size
    return min(MIN_SECONDS + 60 * math.floor(DENSE_EPOCHS * epoch_seconds / 60), MAX_SECONDS)
