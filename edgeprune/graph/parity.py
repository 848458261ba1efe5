"""Comparing a model's outputs before and after a stage."""

import numpy as np

from edgeprune.errors import StageError
from edgeprune.graph.runner import Arrays

# Float32 sums taken in another order differ by about 1e-6.
EXACT = 1e-3
# An engine rounds in other places than the simulation does; past this it computes something else.
ENGINE_TOLERANCE = 0.5
# Channels whose sizes are within this factor are taken to share a unit.
_UNIT_GAP = 8
# Fewer values than this do not tell a channel's size.
_UNIT_SAMPLES = 16


def check_parity(stage: str, before: Arrays, after: Arrays, tolerance: float = EXACT) -> float:
    """The relative error that a stage brought in; a StageError that names it if that is too much."""
    shapes = [[array.shape for array in outputs] for outputs in (before, after)]
    if shapes[0] != shapes[1]:
        raise StageError(f"The {stage} stage changed the outputs' shapes from {shapes[0]} to {shapes[1]}.")
    error = relative_error(before, after)
    if error > tolerance:
        raise StageError(
            f"The {stage} stage changed the outputs by {error:.2%}, where {tolerance:.2%} is allowed."
        )
    return error


def relative_error(before: Arrays, after: Arrays) -> float:
    """Root-mean-square change over root-mean-square size, for the part of any output that changed most."""
    return max(_error(old, new) for old, new in zip(before, after, strict=True))


def _error(before: np.ndarray, after: np.ndarray) -> float:
    if before.shape != after.shape:
        return np.inf
    before, after = before.astype(np.float64), after.astype(np.float64)
    finite = np.isfinite(before)
    if not np.array_equal(finite, np.isfinite(after)):
        return np.inf
    if not finite.any():
        return 0.0
    before, after = np.where(finite, before, 0), np.where(finite, after, 0)
    signal, noise = before**2, (after - before) ** 2
    return max(_by_unit(signal, noise, axis) for axis in {min(1, before.ndim - 1), before.ndim - 1})


def _by_unit(signal: np.ndarray, noise: np.ndarray, axis: int) -> float:
    """Judge channels of different size apart, or boxes in pixels would hide the loss of scores in 0..1."""
    others = tuple(index for index in range(signal.ndim) if index != axis)
    enough = signal.size >= _UNIT_SAMPLES * signal.shape[axis]
    peaks, signal, noise = np.sqrt(signal.max(others)), signal.sum(others), noise.sum(others)
    largest_first = np.argsort(-peaks)
    ranked = peaks[largest_first]
    large = int((ranked * _UNIT_GAP >= ranked[0]).sum())
    # A second unit lies well below the first, with nothing between, and is not just dead channels.
    apart = (
        enough and large < len(ranked) and ranked[0] * 1e-5 < ranked[large] < ranked[large - 1] / _UNIT_GAP
    )
    units = np.split(largest_first, [large] if apart else [])
    return float(max(np.sqrt(noise[unit].sum() / (signal[unit].sum() + 1e-30)) for unit in units))
