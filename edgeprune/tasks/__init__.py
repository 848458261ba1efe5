"""How good a model's outputs are. The losses, which need torch, are in `tasks.losses`."""

from edgeprune.tasks.remembered import Remembered
from edgeprune.tasks.scoring import (
    Score,
    bounds,
    check_above_chance,
    check_direction,
    evaluate,
    mean_and_error,
)

__all__ = [
    "Remembered",
    "Score",
    "bounds",
    "check_above_chance",
    "check_direction",
    "evaluate",
    "mean_and_error",
]
