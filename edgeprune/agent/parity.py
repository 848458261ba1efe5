"""How far one model's outputs are from another's."""

from typing import Dict, List, Optional, Sequence

import numpy as np

# Channels whose sizes are within this factor are taken to share a unit.
_UNIT_GAP = 8
# Fewer values than this do not tell a channel's size.
_UNIT_SAMPLES = 16
# This much of each output's mean over samples is taken off, where there are samples enough to tell it.
_CENTRING = 0.8
_CENTRED_SAMPLES = 8
# Outputs are compared about this many values at a time, since that takes copies in float64.
_PIECE_VALUES = 1 << 20

Offsets = Sequence[Optional[np.ndarray]]


def engine_tolerance(simulated_error: float) -> float:
    """Return how far an engine may be from the float model. It rounds in other places than the simulation."""
    return 1.5 * simulated_error + 0.03


def relative_error(before: Sequence[np.ndarray], after: Sequence[np.ndarray], offsets: Offsets = ()) -> float:
    """Root-mean-square change over root-mean-square size, for the part of any output that changed most."""
    change = Change(offsets or [None] * len(before))
    change.add(before, after)
    return change.error()


def centred_error(expected: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> float:
    """Return the `relative_error` of what differs between samples, which a large constant part would hide."""
    return relative_error(expected, outputs, offsets_of([expected]))


def offsets_of(batches: Sequence[Sequence[np.ndarray]]) -> Offsets:
    """Return the constant part of each output, or None where it cannot be told."""
    offsets: List[Optional[np.ndarray]] = []
    for parts in zip(*batches):
        count = sum(map(len, parts))
        usable = count >= _CENTRED_SAMPLES and all(
            part.dtype.kind == "f" and np.isfinite(part).all() for part in parts
        )
        offsets.append(
            np.asarray(sum(part.sum(0, np.float32) for part in parts) * (_CENTRING / count))
            if usable
            else None
        )
    return offsets


class Change:
    """The `relative_error` of outputs that come a batch at a time. It keeps only sums by channel."""

    def __init__(self, offsets: Offsets) -> None:
        self._outputs, self._broken = [_Sums(offset) for offset in offsets], False

    def add(self, before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> None:
        self._broken |= [array.shape for array in before] != [array.shape for array in after]
        for sums, old, new in zip(self._outputs, before, after):
            if not self._broken and old.size:
                old, new = (array.reshape(-1, 1) if array.ndim < 2 else array for array in (old, new))
                step = max(1, _PIECE_VALUES // old[0].size)
                self._broken = not all(
                    sums.add(old[start : start + step], new[start : start + step])
                    for start in range(0, len(old), step)
                )

    def error(self) -> float:
        return np.inf if self._broken else max(sums.error() for sums in self._outputs)


class _Sums:
    def __init__(self, offset: Optional[np.ndarray]) -> None:
        self._offset, self._count, self._unequal, self._is_discrete = offset, 0, 0, False
        self._by_axis: Dict[int, np.ndarray] = {}  # Each channel's largest square, signal and noise.

    def add(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Return whether the same values are finite in both."""
        lost = ~np.isfinite(before)
        if (lost == np.isfinite(after)).any():
            return False
        self._count, self._is_discrete = self._count + before.size, before.dtype.kind != "f"
        self._unequal += int((before != after).sum()) if self._is_discrete else 0
        signal, noise = before.astype(np.float64), after.astype(np.float64)
        signal[lost] = noise[lost] = 0
        noise -= signal
        if self._offset is not None:
            signal -= self._offset
        signal *= signal
        noise *= noise
        for axis in {1, before.ndim - 1}:
            others = tuple(index for index in range(before.ndim) if index != axis)
            sums = self._by_axis.setdefault(axis, np.zeros((3, before.shape[axis])))
            peaks = np.maximum(sums[0], signal.max(others))
            sums[0] = peaks
            sums[1:] += signal.sum(others), noise.sum(others)
        return True

    def error(self) -> float:
        error = max((_by_unit(sums, self._count) for sums in self._by_axis.values()), default=0.0)
        # One flipped class or index is a small change, however far apart the two numbers are.
        return min(error, self._unequal / self._count) if self._is_discrete else error


def _by_unit(sums: np.ndarray, count: int) -> float:
    """Judge channels of different size apart, or boxes in pixels would hide the loss of scores in 0..1."""
    peaks, signal, noise = np.sqrt(sums[0]), sums[1], sums[2]
    enough = count >= _UNIT_SAMPLES * len(peaks)
    largest_first = np.argsort(-peaks)
    ranked = peaks[largest_first]
    large = int((ranked * _UNIT_GAP >= ranked[0]).sum())
    # A second unit lies well below the first, with nothing between, and is not just dead channels.
    apart = (
        enough and large < len(ranked) and ranked[0] * 1e-5 < ranked[large] < ranked[large - 1] / _UNIT_GAP
    )
    units = np.split(largest_first, [large] if apart else [])
    return float(max(np.sqrt(noise[unit].sum() / (signal[unit].sum() + 1e-30)) for unit in units))
