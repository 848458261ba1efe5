"""Intervals whose unit is the round.

Samples from one process share its memory layout, its core and the machine's mood at that moment, so a
thousand of them say little more about the next process than ten do. Only rounds count as independent.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import betaln, stdtrit

ALPHA = 0.05


class Estimate(BaseModel):
    """A value with its 95% interval. A bound is None where the data cannot give one."""

    value: float
    low: float | None = None
    high: float | None = None


def percentile(rounds: Sequence[Sequence[float]], rank: float) -> Estimate:
    """A percentile of all the samples, with a t interval from how far the rounds' own lie from it.

    This is the "sectioning" interval of simulation analysis, on a log scale. It is for one look at
    finished data. A round too short to show the percentile reads low, which widens the interval.
    """
    value = float(np.percentile(np.concatenate(rounds), rank))
    count = len(rounds)
    if count < 2:
        return Estimate(value=value)
    distances = np.log([np.percentile(samples, rank) / value for samples in rounds])
    standard_error = math.sqrt(np.sum(distances**2) / (count - 1) / count)
    factor = math.exp(stdtrit(count - 1, 1 - ALPHA / 2) * standard_error)
    return Estimate(value=value, low=value / factor, high=value * factor)


def sequential_median(values: Sequence[float]) -> Estimate:
    """The median of one value a round, with an interval that may be looked at after every round.

    The chance that it ever misses, however long sampling goes on, is at most 5%, for any distribution.
    A wild round moves a bound by one rank, where it would blow up a t interval.
    """
    ordered = sorted(values)
    median = float(np.median(ordered))
    strays = _strays_allowed(len(ordered))
    if strays < 0:
        return Estimate(value=median)
    return Estimate(value=median, low=ordered[strays], high=ordered[-1 - strays])


def _strays_allowed(count: int) -> int:
    """The most of `count` values that may lie on one side of a number which is still ruled out as the median.

    At the true median each value is a fair coin toss, so the likelihood ratio of a Beta(1/2, 1/2) mixture
    of coins against the fair one is a martingale. By Ville's inequality it ever reaches 1/ALPHA with
    probability at most ALPHA. The answer is -1 until there are enough values to rule out anything.
    """
    strays = np.arange(count // 2)
    log_ratio = betaln(strays + 0.5, count - strays + 0.5) - betaln(0.5, 0.5) + count * math.log(2)
    return int(np.sum(log_ratio >= -math.log(ALPHA))) - 1


ROUNDS_FOR_A_VERDICT = next(count for count in range(1, 100) if _strays_allowed(count) >= 0)
