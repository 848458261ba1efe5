"""The drop to expect on unseen data, judged from training data set aside."""

import math
from typing import NamedTuple

import numpy as np

from edgeprune import tasks

FORGOTTEN_UNTRAINED = 0.6  # The share of what was memorised that a cut alone can lose. Training loses it all.
# What is still held falls a little faster than exponentially with the loss. Fitted to ResNet-20 on CIFAR-10.
FORGETTING_BEND = 0.125


class Drop(NamedTuple):
    """Points lost against the dense network, with the standard error."""

    points: float
    error: float


def expected_drop(dense: tasks.Score, ours: tasks.Score, unseen: float | None, trained: bool) -> Drop:
    """`unseen` is the dense network's score on held-out data, which may be better or worse than on these samples."""
    losses = dense.soft - ours.soft
    points, error = tasks.mean_and_error(losses, dense.metric)
    gap = 0 if unseen is None else dense.value - unseen
    if gap > (luck := dense.value - dense.low) and points > 0:  # Forgetting what was memorised costs nothing.
        memorised, forgotten = gap - luck**2 / gap, 1 if trained else FORGOTTEN_UNTRAINED
        held = math.exp(-(lost := points / memorised) - FORGETTING_BEND * lost**2)
        points -= forgotten * memorised * (1 - held)
        error *= 1 - forgotten * held / 2  # The credit takes up noise too, but is itself unsure.
    elif gap < 0 and dense.soft.var():  # Hard samples leave less to lose: regress that out.
        slope = np.mean((dense.soft - dense.soft.mean()) * losses) / dense.soft.var()
        points -= float(np.clip(slope, 0, 1)) * gap
    return Drop(points, error)
