"""For each goal, which candidate the next round starts from and how fast it aims, and which are fit to deploy.

Both go by measurements: each candidate's speed-up over the quantized baseline, and its paired drop on val.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgeprune.tasks import Drop

MARGIN = 0.7  # Standard errors kept in hand, since choosing the fastest that passes favours a lucky one.
MAX_MARGIN = 0.75  # Of the allowed drop. With all of it, a small val would pass no model, however exact.
# A first round aims blindly: at that speed-up, given that much training.
FIRST_AIM, FIRST_AIM_STEPS = 2, 1000
MAX_STEP = 2.5  # The most speed-up that one round adds. Importance scores are local, and mislead past this.
MIN_STEP = 1.05  # A smaller speed-up is lost in the timing noise, and not worth any damage.
# A drop is taken to follow (speed-up - HARMLESS)^SPEED_POWER / steps^TRAINING_POWER. That only aims the rounds.
HARMLESS, SPEED_POWER, TRAINING_POWER = 0.8, 1.5, 0.3
MAX_RECOVERY = 2.5  # Part of a drop is detail or capacity that is gone, which no training brings back.
CAUTION = 0.25  # The headroom that a last round keeps in hand, if a miss would lose half of its speed.
SPEED_MARGIN = 1.045  # A speed goal is aimed just past, so that it holds when it is measured again.


class Measured(NamedTuple):
    speedup: float
    drop: Drop
    steps: float = 0  # All the training on its way from the dense model, in batches of the usual size.


class Move(NamedTuple):
    parent: int | None  # An index of the points, or None for the dense model.
    speedup: float  # If this is the parent's own, the parent is only trained further.


class AccuracyGoal(NamedTuple):
    """Brackets the fastest model that loses at most `allowed` points."""

    allowed: float
    max_rounds: int = 5  # Steps of up to MAX_STEP then reach past any speed-up that is seen in practice.

    def next_move(self, points: Sequence[Measured], last: bool, steps: float, later: float = 0) -> Move:
        """Aim at the fastest model that should be safe after that many more `steps`.

        A faster one that needs the `later` steps too is trained on instead, since going back would lose its training.
        """
        if not points:
            reach = ((steps + later) / FIRST_AIM_STEPS or 1) ** (TRAINING_POWER / SPEED_POWER)
            aim = min(max(HARMLESS + (FIRST_AIM - HARMLESS) * reach, math.sqrt(FIRST_AIM)), MAX_STEP)
            return Move(None, math.sqrt(aim) if last else aim)
        move = self._move(points, steps, 1)
        patient = self._move(points, steps + later, 1).parent
        if not last and patient is not None and points[patient].speedup > move.speedup:
            return Move(patient, points[patient].speedup)
        fallback = next((points[n].speedup for n in self.ranked(points)), 1)
        if last:
            move = self._move(points, steps, 1 + CAUTION * min(math.log2(max(move.speedup / fallback, 1)), 1))
        start = 1 if move.parent is None else points[move.parent].speedup
        trains_on = steps and move.parent is not None and not (last and move.parent in self._safe(points))
        return (
            move._replace(speedup=start * (1 if trains_on else MIN_STEP))
            if move.speedup < start * MIN_STEP
            else move
        )

    def _move(self, points: Sequence[Measured], steps: float, wanted: float) -> Move:
        """Go on from the fastest candidate that training should bring to the `wanted` headroom, as far as that lasts."""

        def spare(point: Measured, start: float) -> float:
            """Return the log of the headroom over `wanted`, at the point's speed and `steps` after `start`."""
            recovery = ((start + steps) / point.steps) ** TRAINING_POWER if point.steps and steps else 1
            return math.log(self._headroom(point.drop, min(recovery, MAX_RECOVERY)) / wanted)

        hopeful = [n for n, one in enumerate(points) if one.speedup > 1 and spare(one, one.steps) >= 0]
        parent = max(hopeful + self._safe(points), key=lambda n: (points[n].speedup, n), default=None)
        speedup, start = (1, 0) if parent is None else (points[parent].speedup, points[parent].steps)
        low, aim = math.log(speedup - HARMLESS), math.log(speedup * MAX_STEP - HARMLESS)
        if parent is not None:
            aim = min(aim, low + (above := max(spare(points[parent], start), 0)) / SPEED_POWER)
        for miss in (one for one in points if one.speedup > speedup):
            high, below = math.log(miss.speedup - HARMLESS), max(-spare(miss, start), 0)
            # Regula falsi on the logarithms, or with no lower point the model's own slope.
            slope = SPEED_POWER if parent is None else max((above + below) / (high - low), 1e-9)
            aim = min(aim, high - below / slope)
        return Move(parent, max(HARMLESS + math.exp(aim), speedup))

    def moderated(self, fraction: float, reachable: Callable[[], list[float]]) -> float:
        """Raise an aim to the nearest fraction that can be had, and to at most halfway to the floor, in logarithms.

        Where the steps are coarse or fixed costs dominate, a modest aim could otherwise strip the network bare.
        """
        aim = max(fraction, math.sqrt(min(fractions := reachable())))
        return max(aim, min(fractions, key=lambda one: abs(math.log(one / aim))))

    def must_land(self, last: bool) -> bool:
        """Whether the round has to hit its aim. Here the aim is only a guess at what will hold the accuracy."""
        return False

    def ranked(self, points: Sequence[Measured]) -> list[int]:
        """List the candidates with their margin, fastest first; then, if val resolves the goal, others within it."""
        safe = sorted(self._safe(points), key=lambda n: (-points[n].speedup, points[n].drop.smoothed))
        within = [
            n
            for n, (speedup, drop, _) in enumerate(points)
            if n not in safe and speedup > 1 and drop.within(self.allowed) and drop.resolves(self.allowed)
        ]
        return safe + sorted(within, key=lambda n: points[n].drop.smoothed)

    def _safe(self, points: Sequence[Measured]) -> list[int]:
        return [n for n, one in enumerate(points) if one.speedup > 1 and self._headroom(one.drop) >= 1 - 1e-9]

    def _headroom(self, drop: Drop, recovery: float = 1) -> float:
        """Return (allowed + unit) / (bound + unit), which is at least 1 for a safe candidate.

        The bound is the smoothed drop plus its margin, or the drop itself or an abandoned class's if that is more.
        Any loss is first divided by `recovery`. The unit keeps the ratio finite where nothing is lost.
        """
        margin = min(MARGIN * drop.smoothed_error, MAX_MARGIN * self.allowed)
        losses = drop.smoothed, drop.points, *(min(lost, 3 * self.allowed + 1) for _, lost in drop.abandoned)
        smoothed, *others = (min(loss, loss / recovery) for loss in losses)
        unit = max(self.allowed / 8, drop.smoothed_error) or 1
        return (self.allowed + unit) / max(max(smoothed + margin, *others) + unit, unit / 2)


class SpeedGoal(NamedTuple):
    """Seeks the most accurate model with that speed-up. A first round goes three quarters of the way."""

    speedup: float
    max_rounds: int = 2  # One round to choose the resolution and the stem, and one to land on the goal.

    def next_move(self, points: Sequence[Measured], last: bool, steps: float, later: float = 0) -> Move:
        aim = (self.speedup * SPEED_MARGIN) ** (1 if last else 0.75)
        slower = [n for n, one in enumerate(points) if steps and 1 < one.speedup <= aim * MIN_STEP]
        parent = max(slower, key=lambda n: (points[n].speedup, n), default=None)
        return Move(parent, aim if parent is None or points[parent].speedup < aim else points[parent].speedup)

    def moderated(self, fraction: float, reachable: Callable[[], list[float]]) -> float:
        return fraction

    def must_land(self, last: bool) -> bool:
        return last

    def ranked(self, points: Sequence[Measured]) -> list[int]:
        """Return the most accurate candidate that is fast enough, or else the fastest."""
        return sorted(
            range(len(points)), key=lambda n: (-min(points[n].speedup, self.speedup), points[n].drop.smoothed)
        )[:1]
