"""The best cut of a surveyed network for a given latency, over widths, blocks and working resolutions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgeprune.network import Network
from edgeprune.prune.allocation import Plan, allowed_counts
from edgeprune.prune.resolution import resized, working_size
from edgeprune.prune.survey import Student, Survey
from edgeprune.search.coach import Coach
from edgeprune.search.latency import LatencyModel

SMALLEST_SCALE = 0.4
MAX_SIZES = 6


class Candidate(NamedTuple):
    student: Student
    share: float  # Its predicted latency over the surveyed network's.
    distance: float
    size: int  # Which of the working sizes it has.


class Candidates:
    def __init__(self, coach: Coach, student: Student, latency: LatencyModel) -> None:
        self._coach, self._latency = coach, latency
        self._survey: Survey = coach.survey(student)
        self._nets = [student.net, *_smaller(coach, student.net)]
        self._plans: dict[int, list[Plan]] = {}

    def best(self, share: float, sizes_from: int = 0) -> Candidate:
        """The least damaged candidate within that share of the latency, else the fastest there is."""
        found = [self.at_size(sizes_from, share)]
        for size in range(sizes_from + 1, len(self._nets)):
            if self._share(self._path(size - 1)[0]) <= share:
                break  # The last size needed no pruning at all.
            found.append(self.at_size(size, share))
            if (
                len(found) > 2
                and found[-2].share <= share
                and found[-1].distance > found[-2].distance > found[-3].distance
            ):
                break
        return min(found, key=lambda candidate: (max(candidate.share, share), candidate.distance))

    def at_size(self, size: int, share: float) -> Candidate:
        path = self._path(size)
        plan = next((plan for plan in path if self._share(plan) <= share), path[-1])
        student = self._survey.cut(plan, self._nets[size])
        return Candidate(student, self._share(plan), self._coach.distance(student.net), size)

    def varied(self, count: int) -> list[Network]:
        """Networks of very different shapes, whose timings tell the prices of the kinds of work apart."""
        random, nets = np.random.default_rng(0), []
        groups, alignment = self._survey.channels.groups, self._coach.limits.alignment
        for index in range(count):
            slope = np.linspace(*((0.8, 0), (0, 0.8), (0.7, 0.7))[index % 3], len(groups))
            cuts = np.clip(slope + random.uniform(-0.15, 0.15, len(groups)), 0, 0.99)
            options = (allowed_counts(group, alignment) for group in groups)
            plan = Plan(
                tuple(int(counts[int(cut * len(counts))]) for counts, cut in zip(options, cuts, strict=True))
            )
            net = self._nets[min(index, len(self._nets) - 1)]
            nets.append(self._survey.cut(plan, net, compensate=False).net)
        return nets

    def _share(self, plan: Plan) -> float:
        return plan.latency_ms / self._path(0)[0].latency_ms

    def _path(self, size: int) -> list[Plan]:
        if not self._plans:
            self._prices = self._latency.prices
        if size not in self._plans:
            self._plans[size] = list(self._survey.plans(self._nets[size], self._prices))
        return self._plans[size]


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
