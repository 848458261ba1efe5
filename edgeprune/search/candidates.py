"""The best cut of a surveyed network for a given latency, over widths, blocks, stems and working resolutions."""

import copy
import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from edgeprune.network import Network
from edgeprune.prune.allocation import Plan, allowed_counts
from edgeprune.prune.survey import Student
from edgeprune.search.coach import Coach
from edgeprune.search.forecast import TRAINING_POWER
from edgeprune.search.fronts import Front, fronts_of
from edgeprune.search.latency import LatencyModel

# The share of the damage that outlasts ample training: of a smaller picture, whose detail is gone, of a fitted stem,
# and at most of a cut. The fewer weights there are for each sample, the more of a cut the data can teach again.
UNMENDED_BLUR, UNMENDED_STEM, UNMENDED_CUT, UNMENDED_PER_FREEDOM = 0.33, 0.1, 0.22, 0.011
CROWDED_FREEDOM = 4  # Well under this, the loss that training leaves grows as the weights get fewer.
NEAR = 0.93  # Of the share that was asked for.
FACTORING_GAIN = 1.3  # About where its damage overtakes that of removing more channels.


class Option(NamedTuple):
    """A cut that has not been made."""

    front: Front
    plan: Plan
    share: float  # Its predicted latency over the surveyed network's.


class Candidate(NamedTuple):
    student: Student
    share: float
    harm: float  # The distillation loss to expect once it has recovered.
    front: Front
    again: Callable[[float], "Candidate"]  # The same kind of candidate, at another share.


class Candidates:
    def __init__(self, coach: Coach, student: Student, latency: LatencyModel, trains: bool) -> None:
        self._coach, self._latency, self._trains = coach, latency, trains
        self._survey, self._net = coach.survey(student), student.net
        self._series = fronts_of(coach, student.net, grafts=trains and latency.measures)
        self._options = cache(self._all_options)
        self._compounding = (
            1.0  # The damage of the last best cut, over the sum of its parts' that was predicted.
        )

    def untrained(self) -> "Candidates":
        """From the same survey, those that no training will follow."""
        other = copy.copy(self)
        other._trains, other._series = False, self._series[:1]
        return other

    def best(self, share: float) -> Candidate:
        """The least harmed candidate within that share of the latency, else the fastest there is.

        Predictions run low for deep cuts, so each cut that they leave a chance is made and tried.
        """
        best: Candidate | None = None
        for series in reversed(self._series):
            for front in series:
                if best and best.share <= share and self._least_harm(front) >= best.harm:
                    break
                option = self._within(front, share)
                hoped = max(option.share, share), self._expected_harm(option, 1)
                if best is None or hoped < _merit(share, best):
                    best = min(filter(None, (best, self._made(option))), key=partial(_merit, share))
        assert best
        predicted = self._lasting(self._within(best.front, share).plan.damage)
        self._compounding = max((best.harm - self._least_harm(best.front)) / (predicted or math.inf), 1)
        return best

    def near(self, share: float) -> Candidate:
        """The best within that share or, where the steps are coarse, the next milder cut if it is nearer."""
        within = self.best(share)
        over = min((one.share for one in self._options(within.front) if one.share > share), default=math.inf)
        return within.again(over) if within.share / share < min(NEAR, share / over) else within

    def share_at(self, harm: float) -> float:
        """The least share of the latency that is expected to cost no more than that."""
        fronts = (takewhile(lambda front: self._least_harm(front) <= harm, series) for series in self._series)
        options = (option for front in chain(*fronts) for option in self._options(front))
        return min(
            (one.share for one in options if self._expected_harm(one, self._compounding) <= harm), default=1
        )

    def factored(self, rival: Candidate, share: float) -> Candidate:
        """`rival`, or if it does less harm a milder cut with low-rank layers. Only timing shows what they save."""
        if not self._latency.measures:
            return rival
        front, uncut = rival.front, rival.front.finished(rival.front.net)
        milder = self._at(front, share * FACTORING_GAIN)
        factoring = self._coach.factoring(milder.student.net)

        def at(share: float) -> Candidate:
            wanted_ms = (milder.share - share) * self._whole_ms
            net = factoring.saving(wanted_ms, self._prices, self._coach.limits.alignment)
            reached = self._latency.predict(net, self._prices) / self._whole_ms
            return Candidate(milder.student.grown_to(net), reached, self._harm(net, front), front, at)

        def merit(one: Candidate) -> tuple[float, float]:
            """From the uncut front, since a cut can happen to offset that one's own loss, which training mends."""
            net = one.student.net
            harm = self._harm(net, front, self._coach.distance(net, uncut))
            return _merit(share * 1.02, one._replace(harm=harm))

        return min(rival, at(share), key=merit)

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
            series = self._series[index % len(self._series)]
            nets.append(self._cut(series[min(index // len(self._series), len(series) - 1)], plan, False).net)
        return nets

    @cached_property
    def _prices(self) -> np.ndarray:
        """As they stand at first use, so that all shares are in one currency."""
        return self._latency.prices

    @cached_property
    def _unmended_cut(self) -> float:
        freedom = self._coach.lesson().freedom(self._coach.dense)
        return self._unmended(min(UNMENDED_PER_FREEDOM * freedom, UNMENDED_CUT))

    @cached_property
    def _whole_ms(self) -> float:
        return self._latency.predict(self._net, self._prices)

    def _least_harm(self, front: Front) -> float:
        """Before any channel goes."""
        blur = max(front.loss - self._series[0][0].loss, 0)
        if not self._trains:
            return blur
        stem = front.graft.damage if front.graft else 0
        return self._unmended(UNMENDED_BLUR) * blur + self._unmended(UNMENDED_STEM) * stem

    def _unmended(self, with_ample_training: float) -> float:
        return min(with_ample_training / self._coach.ample**TRAINING_POWER, 1)

    def _lasting(self, damage: float) -> float:
        """Of a cut's. Once the outputs say nothing, more damage is mostly an offset that a few steps mend."""
        if not self._trains:
            return damage
        blank = self._coach.blank_distance
        return self._unmended_cut * (blank * math.log1p(damage / blank) if damage > 0 else damage)

    def _crowding(self, net: Network) -> float:
        return 1 + (CROWDED_FREEDOM / self._coach.lesson().freedom(net)) ** 2 * self._trains

    def _expected_harm(self, option: Option, compounding: float) -> float:
        return self._least_harm(option.front) + compounding * self._lasting(option.plan.damage)

    def _harm(self, net: Network, front: Front, damage: float | None = None) -> float:
        if damage is None:
            damage = self._coach.distance(net) - front.loss - (front.graft.damage if front.graft else 0)
        lasting, present = self._lasting(damage), self._series[0][0].loss
        crowding = self._crowding(net) / self._crowding(self._net)
        return self._least_harm(front) + crowding * (present + lasting) - present

    def _all_options(self, front: Front) -> list[Option]:
        plans = list(
            self._survey.plans(front.net, self._prices, front.graft.site.nodes if front.graft else ())
        )
        stem_ms = self._latency.predict(front.finished(front.net), self._prices) - plans[0].latency_ms
        return [Option(front, plan, (plan.latency_ms + stem_ms) / self._whole_ms) for plan in plans]

    def _within(self, front: Front, share: float) -> Option:
        options = self._options(front)
        return next((option for option in options if option.share <= share), options[-1])

    def _at(self, front: Front, share: float) -> Candidate:
        return self._made(self._within(front, share))

    def _made(self, option: Option) -> Candidate:
        student = self._cut(option.front, option.plan)
        harm = self._harm(student.net, option.front)
        return Candidate(student, option.share, harm, option.front, partial(self._at, option.front))

    def _cut(self, front: Front, plan: Plan, compensate: bool = True) -> Student:
        student = self._survey.cut(plan, front.net, compensate)
        if front.graft is None:
            return student
        return student.grown_to(
            front.finished(student.net, self._survey.channels_kept(plan, front.graft.site.end))
        )


def _merit(share: float, candidate: Candidate) -> tuple[float, float]:
    return max(candidate.share, share), candidate.harm
