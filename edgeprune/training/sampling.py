"""The order in which training sees the samples."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from edgeprune.data import Split
from edgeprune.training import distributed
from edgeprune.training.feeding import Fed, Feed
from edgeprune.training.objective import TrainingConfig

MAX_REPEATS = 8  # More would have the network learn a class's few samples by heart.


def training_batches(config: TrainingConfig, seed: int) -> Iterator[Fed]:
    """Yield this process's part of each batch, without end.

    With a teacher, the first epoch follows the order in which it computes its targets, from `first_batch` on.
    """
    random, count = np.random.default_rng([seed, config.first_batch]), len(config.split)

    def epochs() -> Iterator[np.ndarray]:
        for epoch in itertools.count():
            if not config.teacher:
                order = random.permutation(count)
            else:
                order = balanced_epoch(config.split, random) if epoch else np.arange(count)
            # A few samples come twice, so that the batches are all of one size.
            batches = np.resize(order, (config.steps_per_epoch, math.ceil(count / config.steps_per_epoch)))
            first = config.first_batch % len(batches)
            for rows in (*batches[first:], *batches[:first]):
                if config.teacher and config.recalls:
                    config.teacher.remember(rows)
                enough = len(rows) >= 2 * config.processes
                yield rows[distributed.rank() :: config.processes] if enough else rows

    feed = config.teacher.feed if config.teacher else Feed(config.split, config.distill_weight < 1)
    extra = config.teacher.unlabelled if config.teacher and config.strong else None
    return _diluted(feed.batches(epochs()), extra, config, seed) if extra else feed.batches(epochs())


def _diluted(batches: Iterator[Fed], extra: Feed, config: TrainingConfig, seed: int) -> Iterator[Fed]:
    """Put unlabelled images in the part of each batch that needs no labels, in proportion to their number."""
    random, first = np.random.default_rng([seed, distributed.rank()]), next(batches)
    size = len(first.indices)
    count = math.ceil((size - config.mild_samples(size)) * len(extra) / (len(extra) + len(config.split)))
    drawn = extra.batches(random.integers(len(extra), size=count) for _ in itertools.count())
    for batch in itertools.chain([first], batches):
        if count:
            batch.inputs[0][-count:] = next(drawn).inputs[0]
        yield batch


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
