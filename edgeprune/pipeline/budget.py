"""How a build's time is shared out."""

import math
import time
from collections.abc import Mapping

import torch

from edgeprune import network
from edgeprune.network import Network
from edgeprune.pipeline.clock import Clock
from edgeprune.recipe import Recipe
from edgeprune.recover.hardware import autocast, batch_size_for, placed
from edgeprune.recover.training import Length
from edgeprune.search.schedule import Schedule

# For the baseline's pass over the held-out split. With an accuracy to check, a whole pass is worth more: a sample
# that leaves the verdict in doubt has to be followed by one.
SCORING_SHARE, WHOLE_SCORING_SHARE = 0.07, 0.14
QUANTIZING_SHARE, QUANTIZING_SECONDS = 0.08, 20
MEASURING_SECONDS = 3.0
# Quantization-aware training: its share beside pruning, its time where there is no budget, and its most.
ROUNDED_SHARE, ROUNDED_SECONDS, ROUNDED_EPOCHS = 0.08, 60, 10

DENSE_EPOCHS = 4  # A pruned model gets several times as many in the same time.
MIN_SECONDS, MAX_SECONDS = 60, 1800


class Budget:
    def __init__(self, recipe: Recipe, clock: Clock, costs: Mapping[str, float]) -> None:
        """`costs` will hold what each step took for the dense model."""
        self.seconds, self._epochs, self._clock, self._costs = recipe.time_budget, recipe.epochs, clock, costs
        self._checks_accuracy = recipe.allowed_drop is not None

    def share(self, share: float) -> float | None:
        return self.seconds and self.seconds * share

    def samples_to_score(self, affordable: int, whole: int) -> int:
        """`affordable` is how many fit SCORING_SHARE."""
        worth_it = self._checks_accuracy and affordable * WHOLE_SCORING_SHARE / SCORING_SHARE >= whole
        return whole if worth_it else affordable

    def quantizing(self) -> float | None:
        """For each model. Too little, and a hard one stays in float, which costs more than training could win."""
        return self.seconds and max(
            self.seconds * QUANTIZING_SHARE, min(self.seconds / 4, QUANTIZING_SECONDS)
        )

    def schedule(self, hard_to_quantize: bool) -> Schedule:
        """Pruning gets all but what the later stages will need."""
        if self.seconds is None:
            return Schedule(epochs=self._epochs)
        later = (
            0.7 * self._costs["export"]
            + self._costs["quantize"]
            + ROUNDED_SHARE * self.seconds * hard_to_quantize
        )
        return Schedule(self._end(self.seconds) - later, self._epochs, self._costs["score"])

    def rounded_training(self) -> Length:
        """For quantization-aware training: whatever quantizing and scoring will leave."""
        if self.seconds is None:
            return (
                Length(ROUNDED_SECONDS, ROUNDED_EPOCHS)
                if self._epochs is None
                else Length(epochs=min(self._epochs, 1))
            )
        later = self.seconds * QUANTIZING_SHARE + self._costs["score"] / 2
        return Length(
            self._end(self.seconds) - later - time.monotonic(), 0 if self._epochs == 0 else ROUNDED_EPOCHS
        )

    def notes(self) -> list[str]:
        overrun = self.seconds and self._clock.elapsed > self.seconds
        note = f"The build took {self._clock.elapsed:.0f} s: its fixed steps did not fit the time budget."
        return [note] if overrun else []

    def _end(self, seconds: float) -> float:
        """When measuring and writing must begin."""
        return self._clock.started + 0.99 * seconds - MEASURING_SECONDS - 4


def default_seconds(dense: Network, samples: int) -> int:
    """Whole minutes: about what a few epochs of the dense model would take on this machine."""
    net, size = placed(dense), batch_size_for(dense)
    for _ in range(2):  # The first pass compiles kernels.
        started = time.monotonic()
        with torch.no_grad(), autocast():
            network.flatten(net(*network.example_inputs(net, size)))[0].cpu()
    epoch_seconds = 3 * (time.monotonic() - started) * max(samples, 2000) / size
    return min(MIN_SECONDS + 60 * math.floor(DENSE_EPOCHS * epoch_seconds / 60), MAX_SECONDS)
