"""What pruning asks of a latency model: above all, a network's latency as a function of its widths."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgeprune.network.core import Network
from edgeprune.prune.channels import Channels


class CostModel(Protocol):
    """Predicts latency on one target at one precision. `edgeprune.latency` has one for CPUs and one for GPUs."""

    @property
    def judges_structure(self) -> bool:
        """Whether it is good enough to say if a new stem or a pair of low-rank layers pays."""

    @property
    def least_speedup(self) -> float:
        """What it must predict for a lower resolution or a new stem, for that to be tried. At 0, all are."""

    def predict(self, net: Network) -> float:
        """Return the network's milliseconds."""

    def timed(self, net: Network, ms: float) -> "CostModel":
        """Return the model as corrected by one more timing."""

    def costs(self, net: Network, channels: Channels, free: Collection[str] = ()) -> "RowCosts":
        """Return the network's latency as a function of its widths. `free` nodes cost nothing."""

    def layer_ms(self, positions: float, taps: int, inputs: Any, outputs: Any) -> Any:
        """Price a dense layer that is in no network yet. The widths may be arrays."""


class Row(NamedTuple):
    """One part of the latency, which goes when its node goes and follows the widths of up to two tensors."""

    node: str
    first: str = ""
    second: str = ""


# It takes rows, and the fractions left of their first and second tensors, and gives the rows' milliseconds.
Price = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class RowCosts:
    """A network's latency, row by row, as a function of how many units each group keeps."""

    def __init__(
        self, rows: Sequence[Row], channels: Channels, price: Price, lookahead: int = 1, least_gain: float = 0
    ) -> None:
        """Where latency falls in steps, a group looks `lookahead` widths on for one that saves `least_gain` of its rows."""
        self._price, self._lookahead, self._least_gain = price, lookahead, least_gain
        self.nodes = np.array([row.node for row in rows])
        self.full = np.array([len(group.units) for group in channels.groups], float)
        shares = _shares(channels)
        # For each side of each row: the groups in its tensor, and the fraction of it that goes with a unit of each.
        shape = 2, len(rows), max(map(len, shares.values()), default=0)
        self._groups, self._fractions = np.zeros(shape, int), np.zeros(shape)
        touched = [set[int]() for _ in channels.groups]
        for index, row in enumerate(rows):
            for side, tensor in enumerate(row[1:]):
                for slot, (group, fraction) in enumerate(shares.get(tensor, ())):
                    self._groups[side, index, slot], self._fractions[side, index, slot] = group, fraction
                    touched[group].add(index)
        self.rows = [np.array(sorted(indices), int) for indices in touched]

    def ms(self, kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._price(rows, *self._left(kept, rows))

    def savings(self, kept: np.ndarray, group: int, counts: np.ndarray) -> np.ndarray:
        """Return, for the first few of these lower counts, the milliseconds saved in each of the group's rows."""
        rows, now, nearest = self.rows[group], kept[group], counts[: self._lookahead]
        options = np.array([now, *nearest])
        lost = now - options
        per_unit = (self._fractions[:, rows] * (self._groups[:, rows] == group)).sum(-1)
        ms = self._price(rows, *(self._left(kept, rows)[:, None] - lost[:, None] * per_unit[:, None]))
        saved = ms[0] - ms[1:]
        return saved * (saved.sum(1, keepdims=True) > self._least_gain * ms[0].sum())

    def _left(self, kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
        groups = self._groups[:, rows]
        return 1 - ((self.full[groups] - kept[groups]) * self._fractions[:, rows]).sum(-1)


def _shares(channels: Channels) -> dict[str, list[tuple[int, float]]]:
    """List each tensor's groups, with the fraction of the tensor that one unit of each makes up."""
    group_of = np.full(channels.unit_count, -1)
    for index, group in enumerate(channels.groups):
        group_of[group.units] = index
    return {
        name: [
            (group, count / len(axis.units) / len(channels.groups[group].units))
            for group, count in zip(*np.unique(group_of[axis.units], return_counts=True), strict=True)
            if group >= 0
        ]
        for name, axis in channels.tensors.items()
    }
