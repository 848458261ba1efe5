"""The time or the epochs that pruning may spend, handed out round by round."""

import math
import time

from edgeprune.recover.training import Length


class Schedule:
    def __init__(
        self, deadline: float = math.inf, epochs: float | None = None, scoring_seconds: float = 0
    ) -> None:
        """`scoring_seconds` is what the dense model would need after the deadline; a smaller one needs less."""
        self.deadline, self._scoring_seconds = deadline, scoring_seconds
        self.epochs = math.inf if epochs is None else epochs
        self.size = 0.5  # The share of the dense model's work that the latest model does.

    @property
    def seconds(self) -> float:
        return max(self.deadline - self._scoring_seconds * self.size - time.monotonic(), 0)

    @property
    def trains(self) -> bool:
        return self.epochs > 0

    def left(self) -> Length:
        return Length(self.seconds, self.epochs)

    def resume(self, left: Length) -> None:
        """Have no more than a stopped run still had."""
        self.deadline = min(
            self.deadline, time.monotonic() + left.seconds + self._scoring_seconds * self.size
        )
        self.epochs = left.epochs

    def take(self, share: float, reserve_seconds: float = 0) -> Length:
        """That share of what is left once `reserve_seconds` are put by."""
        length = Length(max(self.seconds - reserve_seconds, 0), self.epochs).part(share)
        if math.isfinite(self.epochs):
            self.epochs -= length.epochs
        return length
