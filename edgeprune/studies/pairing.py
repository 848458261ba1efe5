"""Intervals over two sources of chance at once: which samples were held out, and which seeds were run."""

import math

import numpy as np
from scipy.special import stdtrit

from edgeprune.harness.statistics import ALPHA, Estimate
from edgeprune.studies.results import Verdict


def mean_of(points: np.ndarray) -> Estimate:
    """The mean of a [seeds, samples] table of scores, or of differences between two arms' scores.

    Every seed is scored on the same samples, so the two are crossed random effects. The variance between
    samples already holds the noise of single cells; only what the seeds vary by beyond that is added.
    """
    seeds, samples = points.shape
    mean, by_seed, by_sample = float(points.mean()), points.mean(1), points.mean(0)
    # Where a sample is right or wrong, one more wrong one: arms that never disagreed are not thereby proved equal.
    square = _spread(by_sample.var(), samples) + (_t(samples) * 100 / samples) ** 2 * bool(
        (points % 100 == 0).all()
    )
    if seeds > 1:
        noise = (points - by_seed[:, None] - by_sample).var() / max(samples - 1, 1)
        square += _spread(max(by_seed.var() - noise, 0), seeds)
    return Estimate(value=mean, low=mean - math.sqrt(square), high=mean + math.sqrt(square))


def verdict(difference: Estimate, margin: float) -> Verdict:
    """A tie needs the whole interval inside the margin. Finding no difference is not enough."""
    assert difference.low is not None and difference.high is not None
    if -margin <= difference.low and difference.high <= margin:
        return "tie"
    return "higher" if difference.low > 0 else "lower" if difference.high < 0 else "unresolved"


def _spread(variance: float, count: int) -> float:
    """The squared half-width of a t interval, from the variance of `count` values about their own mean."""
    return _t(count) ** 2 * variance / max(count - 1, 1)


def _t(count: int) -> float:
    return float(stdtrit(max(count - 1, 1), 1 - ALPHA / 2))
