"""Compares two models' scores on the same samples: the paired drop, and what became of each class."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from edgeprune.tasks.scoring import Score, Z

# A class is abandoned if it keeps under half of its score, and chance cannot explain that: the test's null
# hypothesis is that each of its right answers is lost with this probability.
_ORDINARY_LOSS = 0.25
_ALPHA = 0.05


class Drop(NamedTuple):
    """The baseline's score minus the model's, so that a positive drop is a loss."""

    points: float
    error: float  # The standard error.
    smoothed: float  # The same two for `Score.smoothed`.
    smoothed_error: float
    abandoned: tuple[
        tuple[int, float], ...
    ] = ()  # Each class that was given up, with the points that it lost.

    def __str__(self) -> str:
        return "{:.2f} [{:.2f}, {:.2f}]".format(self.points, *self.interval)

    @property
    def interval(self) -> tuple[float, float]:
        """Return the ends of the 95% interval."""
        return self.points - Z * self.error, self.points + Z * self.error

    def abandoned_past(self, allowed: float) -> list[int]:
        return [number for number, lost in self.abandoned if lost > allowed]

    def within(self, allowed: float) -> bool:
        return self.points <= allowed + 1e-9 and not self.abandoned_past(allowed)

    def resolves(self, allowed: float) -> bool:
        """Tell whether there are samples enough to distinguish a drop of `allowed` from none."""
        return Z * self.error <= allowed


def paired_drop(before: Score, after: Score) -> Drop:
    return Drop(
        *_mean_and_error(before.per_sample - after.per_sample, before.metric),
        *_mean_and_error(before.smoothed - after.smoothed, before.metric),
        _abandoned(before, after),
    )


def _mean_and_error(differences: np.ndarray, metric: str) -> tuple[float, float]:
    """One more wrong class is always possible, however well a few samples agree, so top-1 adds that to the error."""
    count = len(differences)
    error = np.hypot(differences.std() / np.sqrt(count), 100 / count * metric.startswith("top-1"))
    return float(differences.mean()), float(error)


def _abandoned(before: Score, after: Score) -> tuple[tuple[int, float], ...]:
    """Apply a binomial test to each class, with Bonferroni's correction for their number."""
    found = []
    for number, (old, count) in before.by_class.items():
        new = after.by_class[number].value
        right, lost = round(old * count / 100), round((old - new) * count / 100)
        if new < old / 2 and lost and bdtrc(lost - 1, right, _ORDINARY_LOSS) < _ALPHA / len(before.by_class):
            found.append((number, old - new))
    return tuple(found)
