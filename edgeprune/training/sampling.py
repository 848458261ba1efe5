"""The order in which training sees the samples."""

import numpy as np

from edgeprune.data import Split

MAX_REPEATS = 8  # More would have the network learn a class's few samples by heart.


def balanced_epoch(split: Split, random: np.random.Generator) -> np.ndarray:
    """Return an epoch's indices in random order, with rare classes repeated at the cost of common ones.

    A class of n samples gets a part of the epoch that follows sqrt(n). Equal classes give a permutation.
    """
    order = random.permutation(count := len(split))
    if split.source.strata is None:
        return order
    _, classes, sizes = np.unique(split.source.strata[split.rows], return_inverse=True, return_counts=True)
    ends = np.cumsum(np.minimum(np.sqrt(sizes.mean() / sizes), MAX_REPEATS)[classes[order]])
    places = (np.arange(count) + random.random()) * ends[-1] / count
    return random.permutation(order[np.searchsorted(ends, places).clip(max=count - 1)])
