"""How fast a model an accuracy goal will allow once all the training is done, judged from the rounds so far."""

import math
from collections.abc import Sequence

from edgeprune.search.drop import Drop

# Standard errors kept in hand. A cut aims for more than a model needs, so that noise seldom wastes its training.
AIMED_MARGIN, NEEDED_MARGIN = 1.2, 0.7
# The points lost fall as this power of the training. With one unit added, they rise as this power of the speed.
TRAINING_POWER, SPEED_POWER = 0.42, 1.4
USUAL_MENDING = 0.25  # Of the distillation loss, in a round. After one that mends less, less is expected.
MAX_STEP, MIN_STEP = 2, 1.04
TOLERATED_STEP = 1.08  # A model that is this little too fast is trained on, which the margin mostly covers.
# Nothing can mend a last cut that goes too far, and with no earlier model to fall back on all the gain is lost.
LAST_STEP_POWER, LAST_RETREAT_POWER = 0.7, 1.4
LAST_TRUST = 0.5  # In the training to come, when several rounds have brought no such model.
MILDEST_SHARE = 0.8  # Of the latency, the most that a cut of the dense model leaves.


def holds(drop: Drop, allowed: float) -> bool:
    return drop.points <= _limit(drop, allowed, NEEDED_MARGIN)


def next_aim(
    seen: Sequence[tuple[float, Drop]],
    dense_ms: float,
    shares: Sequence[float],
    allowed: float,
    unit: float,
    unmended: float,
) -> tuple[int | None, float]:
    """Which round's model to go on from, or None for the dense one, and the latency to cut it to.

    `seen` is each round's latency and drop so far, and `shares` each round's share of the training then left.
    `unmended` is the share of the distillation loss that the latest round's training left.
    Channels cannot be put back, so after a cut that went too far the start is an earlier model, with less training.
    """
    left = [math.prod(1 - share for share in shares[:count]) for count in range(len(seen) + 1)]
    training_power = TRAINING_POWER * min(max(1 - unmended, 0) / USUAL_MENDING, 1)

    powers: tuple[float, float] = 1, 1  # Of a step forwards, and of one back.
    if len(seen) == len(shares) - 1:
        powers = LAST_STEP_POWER, 1
        if not any(holds(drop, allowed) for _, drop in seen):
            powers = 0, LAST_RETREAT_POWER
            training_power *= LAST_TRUST if len(seen) > 1 else 1

    def trained(index: int) -> float:
        """The share of the training that went into that round's model and those that it was cut from."""
        return sum(left[n] - left[n + 1] for n in range(index + 1) if seen[n][0] >= seen[index][0])

    def aim(index: int, inherited: float) -> float:
        """By the evidence of that round, for a start with that much training."""
        (ms, drop), floor = seen[index], max(unit / 3, 1e-9)
        kept = (trained(index) / (inherited + left[-1])) ** training_power
        expected = drop.points - max(drop.points, allowed / 2) * (1 - kept)
        room = max(_limit(drop, allowed, AIMED_MARGIN) + unit, floor) / max(expected + unit, floor)
        return ms / min(room ** (powers[room < 1] / SPEED_POWER), MAX_STEP)

    latest = len(seen) - 1
    for index in sorted(range(len(seen)), key=lambda index: (seen[index][0], -index)):
        ms, goal_ms = seen[index][0], aim(latest, trained(index))
        if math.sqrt(goal_ms * aim(index, trained(index))) <= ms * TOLERATED_STEP:
            return index, min(goal_ms, ms)
    return None, min(aim(latest, 0), max(dense_ms * MILDEST_SHARE, math.sqrt(dense_ms * max(seen)[0])))


def _limit(drop: Drop, allowed: float, margin: float) -> float:
    return allowed - margin * min(drop.error, allowed / 2)
