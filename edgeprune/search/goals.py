"""The searches: rounds of cutting and training towards a latency, or as far as an accuracy allows."""

import math
import time

from edgeprune import progress
from edgeprune.prune.survey import Student
from edgeprune.search.candidates import Candidate, Candidates
from edgeprune.search.coach import Coach, Drop
from edgeprune.search.latency import LatencyModel
from edgeprune.search.schedule import Attempt, Schedule

# For each round: its share of the training that is left, and for a latency goal how much of the way it goes.
LATENCY_ROUNDS = ((0.2, 0.75), (1.0, 1.0))
ACCURACY_ROUNDS = (0.2, 0.35, 1.0)
AIM, SLACK = 0.955, 0.025  # A latency goal is aimed just under, so that it holds when measured again.
CORRECTIONS = 4
TIMING_SHARE = 0.04  # Of the time, for fitting the cost model.
CUT_COST = 10  # An optional step must leave the time of this many surveys.
MARGIN = 1.0  # Standard errors kept in hand.
# The first cut deepens in strides, while its expected loss is within reach of the goal.
STRIDE, FIRST_CUT_REACH, FIRST_CUT_SHARE = 1.25, 1.5, 0.06
MAX_STEP, MIN_STEP = 1.7, 1.04


class Search:
    def __init__(self, coach: Coach, schedule: Schedule, latency: LatencyModel) -> None:
        self.coach, self.schedule, self.latency = coach, schedule, latency
        self.attempts: list[Attempt] = []
        started = time.monotonic()
        self._dense = Candidates(coach, Student.of(coach.dense), latency, schedule.trains)
        self._survey_seconds = time.monotonic() - started
        coach.prepare(schedule.left())
        if latency.measures:
            affordable = schedule.seconds * TIMING_SHARE / max(latency.seconds_per_timing, 1e-3)
            latency.measure(self._dense.varied(int(min(affordable, 6))))

    def to_latency(self, goal_ms: float) -> Attempt | None:
        """The most accurate model found within `goal_ms`, or the nearest. None if the dense one is within it."""
        student, now_ms = Student.of(self.coach.dense), self.latency.dense_ms
        if now_ms <= goal_ms:
            return None
        for time_share, way in LATENCY_ROUNDS if self._affords(CUT_COST) else LATENCY_ROUNDS[-1:]:
            aim_ms = self.latency.dense_ms * (goal_ms * AIM / self.latency.dense_ms) ** way
            candidates = self._candidates(student)
            candidate = self._refined(candidates, candidates.best(aim_ms / now_ms), aim_ms / now_ms)
            if way == 1:
                candidate, now_ms = self._corrected(candidates, candidate, aim_ms)
            else:
                now_ms = self._timed(candidate.student)
            student, _ = self._recover(candidate.student, now_ms, time_share)
        return self.attempts[-1]

    def within_drop(self, allowed: float, memorised: float) -> Attempt | None:
        """The fastest model found that loses at most `allowed` points. None if only the dense one does.

        `memorised` is how many points better the dense model scores on training data than on unseen data.
        """
        safe, safe_ms, best = Student.of(self.coach.dense), self.latency.dense_ms, None
        student = self._first_cut(allowed, memorised)
        now_ms = self._timed(student)
        rounds = (
            ACCURACY_ROUNDS
            if self._affords(2 * CUT_COST)
            else ACCURACY_ROUNDS[-2 if self._affords(CUT_COST) else -1 :]
        )
        for index, time_share in enumerate(rounds):
            student, drop = self._recover(student, now_ms, time_share, memorised)
            slack = allowed - drop.points - min(MARGIN * drop.error, allowed / 2)
            if slack >= 0 and now_ms <= safe_ms:
                safe, safe_ms, best = student, now_ms, self.attempts[-1]
            if not (rounds_left := len(rounds) - index - 1):
                break
            # Longer training still wins some back, and each further cut costs more than the last.
            hope = self.schedule.trains * (0.1 * rounds_left) * max(drop.points, allowed / 2)
            step = math.exp(
                (slack + hope) / (2 + max(drop.points, allowed)) * (1 if rounds_left > 1 else 0.7)
            )
            goal_ms = now_ms / min(step, MAX_STEP)
            if step < 1 / MIN_STEP:  # Too far to train back: cut the last safe model by less.
                student, now_ms, goal_ms = safe, safe_ms, min(goal_ms * MIN_STEP, math.sqrt(now_ms * safe_ms))
            if goal_ms < now_ms / MIN_STEP:
                candidates, share = self._candidates(student), goal_ms / now_ms
                student = self._refined(candidates, candidates.best(share), share).student
                now_ms = self._timed(student)
        within = [attempt for attempt in self.attempts if attempt.drop <= allowed]
        return best or min(within, key=lambda attempt: attempt.drop, default=None)

    def _affords(self, surveys: float) -> bool:
        return self.schedule.seconds > surveys * self._survey_seconds

    def _refined(self, candidates: Candidates, candidate: Candidate, share: float) -> Candidate:
        return candidates.factored(candidate, share) if self._affords(CUT_COST) else candidate

    def _candidates(self, student: Student) -> Candidates:
        if student.net is self.coach.dense:
            return self._dense
        return Candidates(self.coach, student, self.latency, self.schedule.trains)

    def _first_cut(self, allowed: float, memorised: float) -> Student:
        """As deep as training can be expected to mend. One score turns distillation loss into points."""
        deadline = time.monotonic() + self.schedule.seconds * FIRST_CUT_SHARE
        chosen, gauge = self._dense.best(1 / STRIDE), self._dense.best(1 / STRIDE**3)
        drop = _unseen(self.coach.drop(gauge.student.net), memorised)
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

    def _recover(
        self, student: Student, ms: float, time_share: float, memorised: float = 0
    ) -> tuple[Student, Drop]:
        self.schedule.size = ms / self.latency.dense_ms
        if self.schedule.trains:
            student = self.coach.tune(student, self.schedule.take(time_share, self.coach.judging_seconds))
        else:
            student = self.coach.repair(student, self.schedule.seconds * time_share * 0.8)
        drop = _unseen(self.coach.drop(student.net), memorised)
        self.attempts.append(Attempt(student.net, time.monotonic(), drop.points, ms))
        progress.say(
            f"Round {len(self.attempts)}: {self.latency.dense_ms / ms:.2f}x the unpruned speed, "
            f"{drop.points:+.1f} points lost on training data set aside."
        )
        return student, drop


def _unseen(drop: Drop, memorised: float) -> Drop:
    """The drop to expect on unseen data. Pruning first forgets what was memorised, which costs nothing there."""
    if memorised <= 0 or drop.points <= 0:
        return drop
    return drop._replace(points=drop.points - 0.6 * memorised * (1 - math.exp(-drop.points / memorised)))
