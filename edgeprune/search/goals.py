"""The searches: rounds of cutting and training towards a latency, or as far as an accuracy allows."""

import math
import time
from collections.abc import Sequence

from edgeprune.prune.survey import Student
from edgeprune.search.candidates import Candidate, Candidates
from edgeprune.search.coach import Drop
from edgeprune.search.latency import LatencyModel
from edgeprune.search.rounds import Attempt, Cut, Rounds

# For each round, its share of the training that is left.
LATENCY_ROUNDS, ACCURACY_ROUNDS = (0.2, 1.0), (0.15, 0.2, 0.35, 1.0)
FIRST_WAY = 0.75  # How much of the way to a latency goal the first of two rounds goes.
AIM, SLACK = 0.955, 0.025  # A latency goal is aimed just under, so that it holds when measured again.
CORRECTIONS = 4
TIMING_SHARE = 0.04  # Of the time, for fitting the cost model.
CUT_COST = 10  # An optional step must leave the time of this many surveys.
# Standard errors kept in hand. A cut aims for more than a model needs, so that noise seldom wastes its training.
AIMED_MARGIN, NEEDED_MARGIN = 1.3, 0.7
# The first cut deepens in strides, while its expected loss is within reach of the goal.
STRIDE, FIRST_CUT_REACH, FIRST_CUT_SHARE = 1.25, 1.5, 0.06
MAX_STEP, MIN_STEP = 1.7, 1.04


class Search:
    def __init__(self, rounds: Rounds, latency: LatencyModel) -> None:
        self.rounds, self.coach, self.schedule, self.latency = rounds, rounds.coach, rounds.schedule, latency
        started = time.monotonic()
        self._dense = Candidates(self.coach, Student.of(self.coach.dense), latency, self.schedule.trains)
        self._survey_seconds = time.monotonic() - started
        self.coach.prepare(self.schedule.left())
        if latency.measures:
            affordable = self.schedule.seconds * TIMING_SHARE / max(latency.seconds_per_timing, 1e-3)
            latency.measure(self._dense.varied(int(min(affordable, 6))))

    def to_latency(self, goal_ms: float) -> Attempt | None:
        """The most accurate model found within `goal_ms`, or the nearest. None if the dense one is within it."""
        dense_ms, attempts = self.latency.dense_ms, self.rounds.attempts
        if dense_ms <= goal_ms:
            return None
        shares = self.rounds.shares or LATENCY_ROUNDS[0 if self._affords(CUT_COST) else -1 :]

        def cut() -> Cut:
            student, now_ms = self._standing(attempts[-1] if attempts else None)
            last = len(attempts) == len(shares) - 1
            aim_ms = dense_ms * (goal_ms * AIM / dense_ms) ** (1 if last else FIRST_WAY)
            candidates = self._candidates(student)
            candidate = self._refined(candidates, candidates.best(aim_ms / now_ms), aim_ms / now_ms)
            if not last:
                return self._cut(candidate.student, self._timed(candidate.student), shares)
            candidate, ms = self._corrected(candidates, candidate, aim_ms)
            return self._cut(candidate.student, ms, shares)

        return self.rounds.run(shares, cut, dense_ms)[-1]

    def within_drop(self, allowed: float) -> Attempt | None:
        """The fastest model found that loses at most `allowed` points. None if only the dense one does."""
        count = 1 + sum(self._affords(CUT_COST * times) for times in (1, 2, 15))
        shares, attempts = self.rounds.shares or ACCURACY_ROUNDS[-count:], self.rounds.attempts

        def cut() -> Cut:
            rounds_left = len(shares) - len(attempts)
            student, ms = (
                self._next_cut(allowed, rounds_left) if attempts else (self._first_cut(allowed), None)
            )
            return self._cut(student, ms or self._timed(student), shares)

        within = [
            one for one in self.rounds.run(shares, cut, self.latency.dense_ms) if one.drop.points <= allowed
        ]
        return self._safest(allowed) or min(within, key=lambda attempt: attempt.drop, default=None)

    def _safest(self, allowed: float) -> Attempt | None:
        """The fastest attempt that kept the goal with its margin."""
        safe = [
            one for one in reversed(self.rounds.attempts) if _slack(one.drop, allowed, NEEDED_MARGIN) >= 0
        ]
        return min(safe, key=lambda attempt: attempt.latency_ms or 0, default=None)

    def _next_cut(self, allowed: float, rounds_left: int) -> tuple[Student, float | None]:
        """A step as long as the last round's slack allows, and its latency where that is known."""
        last = self.rounds.attempts[-1]
        (student, now_ms), lost = self._standing(last), last.drop.points
        # Longer training still wins some back, and each further cut costs more than the last.
        hope = self.schedule.trains * 0.1 * (rounds_left + 1) * max(lost, allowed / 2)
        stiffness = (allowed if self.coach.task.metric else 2) + max(lost, allowed)
        step = math.exp(
            (_slack(last.drop, allowed, AIMED_MARGIN) + hope)
            / (stiffness or 1)
            * (1 if rounds_left > 1 else 0.7)
        )
        goal_ms = now_ms / min(step, MAX_STEP)
        if step < 1 / MIN_STEP:  # Too far to train back: cut the last safe model by less.
            student, safe_ms = self._standing(self._safest(allowed))
            now_ms, goal_ms = safe_ms, min(goal_ms * MIN_STEP, math.sqrt(now_ms * safe_ms))
        if goal_ms >= now_ms / MIN_STEP:
            return student, now_ms
        candidates, share = self._candidates(student), goal_ms / now_ms
        return self._refined(candidates, candidates.best(share), share).student, None

    def _standing(self, attempt: Attempt | None) -> tuple[Student, float]:
        if attempt is None:
            return Student.of(self.coach.dense), self.latency.dense_ms
        return attempt.student, attempt.latency_ms or self.latency.dense_ms

    def _cut(self, student: Student, ms: float, shares: Sequence[float]) -> Cut:
        """A refit gains nothing where training follows."""
        seconds = self.schedule.seconds * shares[len(self.rounds.attempts)] * 0.8
        return Cut(student if self.schedule.trains else self.coach.repair(student, seconds), ms)

    def _affords(self, surveys: float) -> bool:
        return self.schedule.seconds > surveys * self._survey_seconds

    def _refined(self, candidates: Candidates, candidate: Candidate, share: float) -> Candidate:
        return candidates.factored(candidate, share) if self._affords(CUT_COST) else candidate

    def _candidates(self, student: Student) -> Candidates:
        if student.net is self.coach.dense:
            return self._dense
        return Candidates(self.coach, student, self.latency, self.schedule.trains)

    def _first_cut(self, allowed: float) -> Student:
        """As deep as training can be expected to mend. One score turns distillation loss into points."""
        deadline = time.monotonic() + self.schedule.seconds * FIRST_CUT_SHARE
        chosen, gauge = self._dense.best(1 / STRIDE), self._dense.best(1 / STRIDE**3)
        drop = self.coach.drop(gauge.student.net)
        points_per_loss = max(drop.points, drop.error) / max(self.coach.distance(gauge.student.net), 1e-9)
        share = chosen.share
        while time.monotonic() < deadline:
            deeper = self._dense.best(share / STRIDE, chosen.size)
            if deeper.share > share / MIN_STEP or deeper.harm * points_per_loss > FIRST_CUT_REACH * allowed:
                break
            chosen, share = deeper, deeper.share
        return self._refined(self._dense, chosen, share).student

    def _corrected(
        self, candidates: Candidates, candidate: Candidate, aim_ms: float
    ) -> tuple[Candidate, float]:
        """Time the whole model and cut again, until it lands on the aim."""
        tried = [(candidate, self.latency.measure([candidate.student.net])[0])]
        while len(tried) <= CORRECTIONS and abs(tried[-1][1] / aim_ms - 1) > SLACK:
            last, last_ms = tried[-1]
            if self.latency.seconds_per_timing > self.schedule.seconds / (4 if last_ms > aim_ms else 20):
                break
            share = last.share * aim_ms / last_ms
            following = last.again(share)
            if following.share > share * (1 + SLACK) or following.share == last.share:
                following = candidates.best(share)
            if any(following.share == earlier.share for earlier, _ in tried):
                break
            tried.append((following, self.latency.measure([following.student.net])[0]))
        return min(tried, key=lambda pair: (max(pair[1], aim_ms * (1 + SLACK)), -pair[1]))

    def _timed(self, student: Student) -> float:
        """Measured, unless engine builds are too slow to spend on every round."""
        if self.latency.seconds_per_timing < min(self.schedule.seconds, 600) * TIMING_SHARE:
            return self.latency.measure([student.net])[0]
        return self.latency.predict(student.net)


def _slack(drop: Drop, allowed: float, margin: float) -> float:
    return allowed - drop.points - margin * min(drop.error, allowed / 2)
