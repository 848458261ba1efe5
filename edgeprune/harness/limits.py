"""A gate's limits, and the verdict on each."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from edgeprune.harness.measurement import Round, latency_ratio
from edgeprune.harness.statistics import Estimate, sequential_median

MB = 10**6
# Unrounded, 2.2 - 1.2 would fail a limit of 1.
DECIMALS = 9

Verdict = Literal["pass", "fail", "inconclusive"]
Positive = Annotated[float, Field(gt=0)]
Percent = Annotated[float, Field(gt=-100)]

# Each limit's name in reports, and its unit.
QUANTITIES = {
    "max_slowdown": ("slowdown", "%"),
    "max_latency_ms": ("median latency", "ms"),
    "max_p99_ms": ("p99 latency", "ms"),
    "max_memory_mb": ("memory", "MB"),
    "max_memory_growth": ("memory growth", "%"),
    "max_size_mb": ("file size", "MB"),
    "max_size_growth": ("file size growth", "%"),
    "min_accuracy": ("accuracy", "points"),
    "max_drop": ("accuracy drop", "points"),
}
RELATIVE = ("max_slowdown", "max_memory_growth", "max_size_growth", "max_drop")
SAMPLED = ("max_slowdown", "max_latency_ms", "max_p99_ms", "max_memory_mb", "max_memory_growth")
SCORED = ("min_accuracy", "max_drop")


class Limits(BaseModel):
    """A negative relative limit demands an improvement: `max_slowdown=-20` wants 20% less time."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_slowdown: Percent | None = None
    max_latency_ms: Positive | None = None
    max_p99_ms: Positive | None = None
    max_memory_mb: Positive | None = None
    max_memory_growth: Percent | None = None
    max_size_mb: Positive | None = None
    max_size_growth: Percent | None = None
    min_accuracy: Annotated[float, Field(ge=0, le=100)] | None = None
    max_drop: Percent | None = None

    def among(self, keys: Sequence[str]) -> list[str]:
        """Those of `keys` that are set."""
        return [key for key in keys if getattr(self, key) is not None]

    def check(self, key: str, estimate: Estimate) -> "LimitCheck":
        """Pass or fail only where the whole interval is on one side of the limit."""
        limit = getattr(self, key)
        verdict: Verdict = "inconclusive"
        if estimate.low is not None and estimate.high is not None:
            if key.startswith("min"):
                within, beyond = estimate.low >= limit, estimate.high < limit
            else:
                within, beyond = estimate.high <= limit, estimate.low > limit
            verdict = "pass" if within else "fail" if beyond else "inconclusive"
        name, unit = QUANTITIES[key]
        return LimitCheck(key=key, name=name, unit=unit, limit=limit, measured=estimate, verdict=verdict)


class LimitCheck(BaseModel):
    key: str
    name: str
    unit: str
    limit: float
    measured: Estimate
    verdict: Verdict


def overall(checks: Sequence[LimitCheck]) -> Verdict:
    verdicts = {check.verdict for check in checks}
    return "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"


def exact(value: float) -> Estimate:
    """A figure with no sampling noise."""
    value = round(value, DECIMALS)
    return Estimate(value=value, low=value, high=value)


def sampled(key: str, ours: Sequence[Round], theirs: Sequence[Round], interleaved: bool) -> Estimate:
    """The quantity that a limit in `SAMPLED` bounds, from the rounds so far."""
    if key == "max_slowdown":
        if interleaved:
            return growth(latency_ratio(ours, theirs), exact(1))
        return growth(_latency(ours, 50), _latency(theirs, 50))
    if key == "max_memory_growth":
        return growth(_memory(ours), _memory(theirs))
    if key == "max_memory_mb":
        return _memory(ours)
    return _latency(ours, 99 if key == "max_p99_ms" else 50)


def growth(new: Estimate, old: Estimate) -> Estimate:
    """`new` over `old` in percent, bounded by the two intervals' farthest ends."""
    return Estimate(
        value=_percent(new.value, old.value),
        low=_percent(new.low, old.high) if new.low and old.high else None,
        high=_percent(new.high, old.low) if new.high and old.low else None,
    )


def _percent(new: float, old: float) -> float:
    return round(100 * (new / old - 1), DECIMALS)


def _latency(rounds: Sequence[Round], rank: float) -> Estimate:
    # NumPy's default method reads a tail too low in a short round, which would pass a slow model.
    return sequential_median(
        [np.percentile(one.samples_ms, rank, method="median_unbiased") for one in rounds]
    )


def _memory(rounds: Sequence[Round]) -> Estimate:
    # A tiny model can read as zero bytes, which nothing can be divided by.
    return sequential_median([max(one.memory_bytes, 1) / MB for one in rounds])
