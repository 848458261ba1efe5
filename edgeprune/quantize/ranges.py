"""A tensor's values as a histogram of fixed size, and the ways to choose its 8-bit range from that."""

from collections.abc import Callable

import numpy as np
from scipy.special import rel_entr

Range = tuple[float, float]

# A float's top bits (sign, exponent, 5 of the mantissa) are its bin, so no range is needed beforehand.
_SHIFT = 18
_BINS = 1 << (32 - _SHIFT)
_VALUES_PER_SAMPLE = 1 << 14
_PARTS = 8  # Of each 8-bit cell, for the entropy.


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.low = self.high = 0.0

    def add(self, values: np.ndarray, rng: np.random.Generator) -> None:
        flat = values.ravel()
        low, high = flat.min(initial=0), flat.max(initial=0)
        if not np.isfinite(high - low):
            return self.add(flat[np.isfinite(flat)], rng)
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        # An odd stride from a moving start favours no row or column.
        stride = flat.size // _VALUES_PER_SAMPLE | 1
        picked = flat[rng.integers(stride) :: stride]
        self.counts += np.bincount(picked.view(np.uint32) >> _SHIFT, minlength=_BINS)
        return None

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the filled bins in rising order, and their masses. Zero is exact, so is left out."""
        bins = np.flatnonzero(self.counts).astype(np.uint32)
        bins = bins[bins % (_BINS // 2) != 0]
        centres = ((bins << _SHIFT) | (1 << (_SHIFT - 1))).view(np.float32).astype(np.float64)
        order = np.argsort(centres)
        total = max(int(self.counts[bins].sum()), 1)
        return centres[order].clip(self.low, self.high), self.counts[bins[order]] / total


def choose(histogram: Histogram, method: str, symmetric: bool) -> Range:
    """The range to quantize over. It always holds zero."""
    values, masses = histogram.points()
    if not len(values) or method == "minmax":
        return histogram.low, histogram.high
    fractions = np.geomspace(1, 1 / 64, 48)
    if symmetric:
        highs = max(-histogram.low, histogram.high) * fractions
        lows = -highs
    else:
        sides = np.meshgrid(np.unique(histogram.low * fractions[::2]), np.unique(histogram.high * fractions))
        lows, highs = (side.ravel() for side in sides)
    best = np.argmin(_COSTS[method](values, masses, lows, highs))
    return float(lows[best]), float(highs[best])


def _beyond(
    values: np.ndarray, masses: np.ndarray, lows: np.ndarray, highs: np.ndarray, power: int
) -> np.ndarray:
    """For each range, the mean of (distance outside it) ** power."""
    total = np.zeros(len(lows))
    for limits, sign in ((lows, -1), (highs, 1)):
        distinct, index = np.unique(limits, return_inverse=True)
        distance = sign * (values - distinct[:, None])
        total += (np.where(distance > 0, distance**power, 0) @ masses)[index]
    return total


def _squared_error(values: np.ndarray, masses: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return ((highs - lows) / 255) ** 2 / 12 + _beyond(values, masses, lows, highs, 2)


def _percentile(values: np.ndarray, masses: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return np.where(_beyond(values, masses, lows, highs, 0) <= 1e-4, highs - lows, np.inf)


def _entropy(values: np.ndarray, masses: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """The KL divergence from the clipped values to what the 8-bit cells, each spread evenly, make of those within."""
    edges = np.concatenate([values[:1], (values[1:] + values[:-1]) / 2, values[-1:]])
    below = np.concatenate([[0], masses.cumsum()])
    costs = []
    for low, high in zip(lows, highs, strict=True):
        reached = np.interp(np.linspace(low, high, 256 * _PARTS + 1), edges, below)
        within = np.diff(reached)
        cells = within.reshape(256, _PARTS).mean(1).repeat(_PARTS) / (within.sum() or 1)
        within[[0, -1]] += reached[0], 1 - reached[-1]
        costs.append(rel_entr(within, cells + 1e-12).sum())
    return np.array(costs)


_COSTS: dict[str, Callable[..., np.ndarray]] = {
    "mse": _squared_error,
    "percentile": _percentile,
    "entropy": _entropy,
}
METHODS = (*_COSTS, "minmax")
