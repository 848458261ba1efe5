"""How good a model's outputs are. The losses, which need torch, are in `tasks.losses`."""

from edgeprune.tasks.comparison import Drop, paired_drop
from edgeprune.tasks.remembered import Remembered
from edgeprune.tasks.scoring import (
    Score,
    bounds,
    check_above_chance,
    check_direction,
    evaluate,
)

__all__ = [
    "Drop",
    "Remembered",
    "Score",
    "bounds",
    "check_above_chance",
    "check_direction",
    "evaluate",
    "paired_drop",
]
