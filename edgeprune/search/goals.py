"""The searches: rounds of cutting and training towards a latency, or as far as an accuracy allows."""

import math
import time
from collections.abc import Callable, Sequence

from edgeprune.prune.survey import Student
from edgeprune.search.candidates import Candidate, Candidates
from edgeprune.search.forecast import MILDEST_SHARE, MIN_STEP, holds, next_aim
from edgeprune.search.latency import LatencyModel
from edgeprune.search.rounds import Attempt, Cut, Rounds

# For each round, its share of the training that is left.
LATENCY_ROUNDS, ACCURACY_ROUNDS = (0.2, 1.0), (0.15, 0.2, 0.35, 1.0)
FIRST_WAY = 0.75  # How much of the way to a latency goal the first of two rounds goes.
AIM, SLACK = 0.955, 0.025  # A latency goal is aimed just under, so that it holds when measured again.
CORRECTIONS = 4
NEAR_ENOUGH = 0.95  # Of the aim. A model between this and the aim is corrected only if timing is cheap.
TIMING_SHARE = 0.04  # Of the time, for fitting the cost model.
CUT_COST, FACTORING_COST = 10, 4  # An optional step must leave the time of this many surveys.
LAST_RESORT_AIM = 0.5  # Of the allowed drop.
DEEPEST_SHARE = 0.4  # Of the latency, the least that the first cut leaves.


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
        count = 2 + sum(self._affords(CUT_COST * times) for times in (2, 8))
        shares, attempts = self.rounds.shares or ACCURACY_ROUNDS[-count:], self.rounds.attempts

        def cut() -> Cut:
            student, ms = self._next_cut(allowed, shares) if attempts else (self._first_cut(allowed), None)
            return self._cut(student, ms or self._timed(student), shares)

        self.rounds.run(shares, cut, self.latency.dense_ms)
        unsafe = len(attempts) == len(shares) and not self._safest(allowed)
        if unsafe and (mild := self._last_resort(allowed)):
            self.rounds.add(lambda: Cut(mild, self._timed(mild)), 0, self.latency.dense_ms)
        within = [one for one in attempts if one.drop.points <= allowed]
        return self._safest(allowed) or min(within, key=lambda attempt: attempt.drop, default=None)

    def _last_resort(self, allowed: float) -> Student | None:
        """A cut so mild that it needs no training, for when no round kept the goal with its margin."""
        nearest, candidates = min(self.rounds.attempts, key=lambda one: one.drop), self._dense.untrained()
        harm = LAST_RESORT_AIM * allowed * self._loss_per_point(nearest.student)
        if (share := candidates.share_at(harm)) > 1 / MIN_STEP:
            return None
        chosen = candidates.best(share)
        if chosen.harm > harm:  # Trying it has corrected the prediction.
            chosen = chosen.again(candidates.share_at(harm))
        return chosen.student if chosen.share <= 1 / MIN_STEP else None

    def _safest(self, allowed: float) -> Attempt | None:
        """The fastest attempt that kept the goal with its margin."""
        safe = [one for one in reversed(self.rounds.attempts) if holds(one.drop, allowed)]
        return min(safe, key=lambda attempt: attempt.latency_ms or 0, default=None)

    def _next_cut(self, allowed: float, shares: Sequence[float]) -> tuple[Student, float | None]:
        """The next round's start, and its latency where that is known."""
        attempts = self.rounds.attempts
        seen = [(self._standing(attempt)[1], attempt.drop) for attempt in attempts]
        unit = allowed / 2 if self.coach.task.metric else 1
        unmended = self.coach.unmended if self.schedule.trains else 1
        start, goal_ms = next_aim(seen, self.latency.dense_ms, shares, allowed, unit, unmended)
        student, now_ms = self._standing(None if start is None else attempts[start])
        if start is not None and goal_ms >= now_ms / MIN_STEP:
            return student, now_ms
        candidates, share = self._candidates(student), min(goal_ms / now_ms, 1 / MIN_STEP)
        candidate = candidates.near(share)
        return self._refined(candidates, candidate, max(share, candidate.share)).student, None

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
        return candidates.factored(candidate, share) if self._affords(FACTORING_COST) else candidate

    def _candidates(self, student: Student) -> Candidates:
        if student.net is self.coach.dense:
            return self._dense
        return Candidates(self.coach, student, self.latency, self.schedule.trains)

    def _loss_per_point(self, student: Student) -> float:
        drop = self.coach.drop(student.net)
        return self.coach.distance(student.net) / max(drop.points, drop.error, 1e-9)

    def _first_cut(self, allowed: float) -> Student:
        """As deep as training can be expected to mend. One score turns distillation loss into points."""
        chosen = self._dense.best(DEEPEST_SHARE)
        harm = allowed * self._loss_per_point(chosen.student)

        def moved(candidate: Candidate, cut: Callable[[float], Candidate]) -> Candidate:
            share = min(max(self._dense.share_at(harm), DEEPEST_SHARE), MILDEST_SHARE)
            return cut(share) if abs(math.log(share / candidate.share)) > math.log(MIN_STEP) else candidate

        chosen = moved(chosen, self._dense.best)  # Trying a cut corrects the prediction for the next.
        chosen = moved(chosen, chosen.again)
        return self._refined(self._dense, chosen, chosen.share).student

    def _corrected(
        self, candidates: Candidates, candidate: Candidate, aim_ms: float
    ) -> tuple[Candidate, float]:
        """Time the whole model and cut again, until it lands on the aim."""
        tried = [(candidate, self.latency.measure([candidate.student.net])[0])]
        while len(tried) <= CORRECTIONS and abs(tried[-1][1] / aim_ms - 1) > SLACK:
            last, last_ms = tried[-1]
            if self.latency.seconds_per_timing > self.schedule.seconds / (
                20 if NEAR_ENOUGH < last_ms / aim_ms < 1 else 4
            ):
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
