"""How good a model's outputs are. The losses, which need torch, are in `tasks.losses`."""

from edgeprune.tasks.remembered import Remembered
from edgeprune.tasks.scoring import Score, check_above_chance, evaluate

__all__ = ["Remembered", "Score", "check_above_chance", "evaluate"]
