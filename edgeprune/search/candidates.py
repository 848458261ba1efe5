"""The best cut of a surveyed network for a given latency, over widths, blocks and working resolutions."""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from edgeprune.network import Network
from edgeprune.prune.allocation import Plan, allowed_counts
from edgeprune.prune.resolution import resized, working_size
from edgeprune.prune.survey import Student
from edgeprune.search.coach import Coach
from edgeprune.search.latency import LatencyModel

SMALLEST_SCALE = 0.4
MAX_SIZES = 6
# The share of the damage that outlasts training: of a smaller picture, whose detail is gone, and of a cut.
UNMENDED = (0.5, 0.25)
FACTORING_GAIN = 1.3  # About where its damage overtakes that of removing more channels.


class Candidate(NamedTuple):
    student: Student
    share: float  # Its predicted latency over the surveyed network's.
    harm: float  # The distillation loss to expect once it has recovered.
    size: int  # Which of the working sizes it has.
    again: Callable[[float], "Candidate"]  # The same kind of candidate, at another share.


class Candidates:
    def __init__(self, coach: Coach, student: Student, latency: LatencyModel, trains: bool) -> None:
        self._coach, self._latency, self._unmended = coach, latency, UNMENDED if trains else (1, 1)
        self._survey = coach.survey(student)
        self._nets = [student.net, *_smaller(coach, student.net)]
        self._path = cache(lambda size: list(self._survey.plans(self._nets[size], self._prices)))
        self._uncut = cache(lambda size: coach.distance(self._nets[size]))

    def best(self, share: float, sizes_from: int = 0) -> Candidate:
        """The least harmed candidate within that share of the latency, else the fastest there is."""
        best = self._at_size(sizes_from, share)
        for size in range(sizes_from + 1, len(self._nets)):
            if best.share <= share and self._unmended[0] * self._uncut(size) >= best.harm:
                break  # The smaller picture alone does more harm.
            best = min(best, self._at_size(size, share), key=partial(_merit, share))
        return best

    def factored(self, rival: Candidate, share: float) -> Candidate:
        """`rival`, or if it does less harm a milder cut with low-rank layers. Only timing shows what they save."""
        if not self._latency.measures:
            return rival
        milder = self._at_size(rival.size, share * FACTORING_GAIN)
        factoring, whole_ms = self._coach.factoring(milder.student.net), self._path(0)[0].latency_ms

        def at(share: float) -> Candidate:
            net = factoring.saving(
                (milder.share - share) * whole_ms, self._prices, self._coach.limits.alignment
            )
            reached = self._latency.predict(net, self._prices) / whole_ms
            return Candidate(
                milder.student.grown_to(net), reached, self._harm(net, rival.size), rival.size, at
            )

        return min(rival, at(share), key=partial(_merit, share * 1.02))

    def varied(self, count: int) -> list[Network]:
        """Networks of very different shapes, whose timings tell the prices of the kinds of work apart."""
        random, nets = np.random.default_rng(0), []
        groups, alignment = self._survey.channels.groups, self._coach.limits.alignment
        for index in range(count):
            first, last = ((0.8, 0.0), (0.0, 0.8), (0.7, 0.7))[index % 3]
            slope = np.linspace(first, last, len(groups))
            cuts = np.clip(slope + random.uniform(-0.15, 0.15, len(groups)), 0, 0.99)
            options = (allowed_counts(group, alignment) for group in groups)
            plan = Plan(
                tuple(int(counts[int(cut * len(counts))]) for counts, cut in zip(options, cuts, strict=True))
            )
            net = self._nets[min(index, len(self._nets) - 1)]
            nets.append(self._survey.cut(plan, net, compensate=False).net)
        return nets

    @cached_property
    def _prices(self) -> np.ndarray:
        """As they stand at first use, so that all shares are in one currency."""
        return self._latency.prices

    def _at_size(self, size: int, share: float) -> Candidate:
        path, whole_ms = self._path(size), self._path(0)[0].latency_ms
        plan = next((plan for plan in path if plan.latency_ms <= share * whole_ms), path[-1])
        student = self._survey.cut(plan, self._nets[size])
        again = partial(self._at_size, size)
        return Candidate(student, plan.latency_ms / whole_ms, self._harm(student.net, size), size, again)

    def _harm(self, net: Network, size: int) -> float:
        return float(
            np.dot(self._unmended, (self._uncut(size), self._coach.distance(net) - self._uncut(size)))
        )


def _merit(share: float, candidate: Candidate) -> tuple[float, float]:
    return max(candidate.share, share), candidate.harm


def _smaller(coach: Coach, net: Network) -> Iterator[Network]:
    """The network at ever lower working resolutions, in steps of about a tenth."""
    full, now = working_size(coach.dense), working_size(net)
    if not (coach.recipe.resize and coach.teacher.split.images and len(full) == 2 and min(full) >= 16):
        return
    step = 2 ** int(math.log2(min(full) / 8))
    for side in range((min(now) - 1) // step * step, int(min(full) * SMALLEST_SCALE), -step)[:MAX_SIZES]:
        size = tuple(round(length * side / min(full) / step) * step for length in full)
        if (smaller := resized(net, size)) is None:
            return
        yield smaller
