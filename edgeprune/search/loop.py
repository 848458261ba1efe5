"""The search: each round prunes a candidate to the goal's next aim, fine-tunes it, deploys it and measures it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from edgeprune import plan, progress
from edgeprune.cache import Cache
from edgeprune.clock import Deadline
from edgeprune.deploy.candidate import Candidate
from edgeprune.prune.analysis import Student
from edgeprune.search.goals import MIN_STEP, AccuracyGoal, Measured, SpeedGoal
from edgeprune.search.latency import LatencyModel
from edgeprune.search.proposals import Proposal, Proposer
from edgeprune.search.rounds import Rounds
from edgeprune.tasks import Drop
from edgeprune.training.loop import Length

# For each round, the multiple of its overhead that the time must allow. Three rounds aim nearly as well as five.
ROUND_COSTS = 0, 1.2, 2.5, 6, 6
# Of the training left, for each rung of successive halving; five rounds spend under a third.
TRIAL_FRACTION = 0.04
MIN_TRIAL_STEPS = 16  # Fewer steps are all warm-up, and rank proposals no better than no training does.
CORRECTIONS = 3  # Each takes most of the error out of a speed goal's aim, and costs a timing.
KEPT_CANDIDATES = 10  # Two whole searches. Each one that is kept is loaded into memory.


@dataclass
class Search:
    goal: AccuracyGoal | SpeedGoal
    rounds: Rounds
    latency: LatencyModel
    deploy: Callable[[Student, bool], Candidate]  # It is told whether the round is the last.
    measure_drop: Callable[[Candidate], Drop]
    deploy_seconds: float  # What those two took for the latest candidate.
    times_quickly: bool  # If so, timings are spent on each candidate and on fitting the latency model.
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def points(self) -> list[Measured]:
        """Candidates that differ only in their training share a speed, or noise would favour the less trained one."""
        steps, alike = self.rounds.pruner.steps_had, defaultdict(list)
        for one in self.candidates:
            alike[_structure(one)].append(one.speedup)
        return [
            Measured(fmean(alike[_structure(one)]), self.measure_drop(one), steps(one.student))
            for one in self.candidates
        ]

    def run(self, kept: Cache, name: str) -> None:
        """Fill `candidates`, starting with those that earlier searches left in `kept` under other names."""
        stopwatch, keys = self.rounds.budget.stopwatch, kept.get(list[str]) or []
        for key in keys:
            if not key.startswith(name) and (candidate := kept.within(key).get(Candidate)):
                self._add(candidate._replace(finished_at=0), "From an earlier build")
        index, count = 0, 1
        while index < count:
            count = self.rounds.cache.within(index, "count").call(int, partial(self._round_count, index))
            key = f"{name} {index}"
            if not (candidate := kept.within(key).get(Candidate)):
                student = self._round(index, count)
                started = stopwatch.elapsed
                candidate = self.deploy(student, index + 1 == count)
                kept.within(key).put(Candidate, candidate)
                kept.put(list[str], keys := [*keys, key][-KEPT_CANDIDATES:])
                self.rounds.cache.within(index).within("trained").drop()
                self.measure_drop(candidate)
                self.deploy_seconds = stopwatch.elapsed - started
            self._add(candidate, f"Round {(index := index + 1)}")

    def _add(self, candidate: Candidate, title: str) -> None:
        assert candidate.student
        if self.times_quickly:
            self.latency.observe(candidate.student.net, candidate.speedup)
        else:  # Timings may have corrected the model since the candidate was made.
            candidate = candidate._replace(
                speedup=self.latency.dense_ms / self.latency.predict(candidate.student.net)
            )
        self.candidates.append(candidate)
        estimated, simulated = ("", "") if self.times_quickly else (" (estimated)", " (simulated)")
        progress.say(
            f"{title}: {candidate.speedup:.2f}x the unpruned speed{estimated}, "
            f"a drop of {self.measure_drop(candidate)} on val{simulated}."
        )

    def _round_count(self, index: int) -> int:
        """Return the rounds that there will be in all."""
        overheads = self.rounds.budget.left().seconds / self._overhead()
        counts = range(index + 1, self.goal.max_rounds + 1)
        count = max((n for n in counts if (n - index) * ROUND_COSTS[n - 1] <= overheads), default=index + 1)
        if self.times_quickly and not index:
            networks = self._proposer(self.rounds.pruner.dense).calibration_networks(count + 1)
            self.latency.speedups(list(networks))
        return count

    def _overhead(self) -> float:
        """Proposing and setting up a training take about as long as deploying and scoring, which are measured."""
        return 2 * self.deploy_seconds + 1e-9

    def _round(self, index: int, count: int) -> Student:
        """Later rounds train for longer, since they are the ones whose candidates are deployed."""
        later_seconds = self.deploy_seconds + (count - index - 1) * self._overhead()
        weights, last = range(1, count + 1), index + 1 == count
        # The rounds before the last aim at the end of their own training, so that the last has a model to fall back on.
        budget, stop = self.rounds.budget.without(later_seconds), max(count - 1, index + 1)
        lengths = [budget.for_rounds(index, end, weights) for end in (stop, count)]
        return self.rounds.run(index, weights, partial(self._start, last, lengths), later_seconds)

    def _start(self, last: bool, lengths: Sequence[Length]) -> Student:
        """`lengths` are the training by whose end the round's aim should be safe, and all that is left."""
        pruner, budget = self.rounds.pruner, self.rounds.budget.without(self.deploy_seconds)
        latest = (self.candidates and self.candidates[-1].student) or pruner.dense
        steps, all_steps = (pruner.trainer.steps_in(length, latest.net) for length in lengths)
        points = self.points
        move = self.goal.next_move(points, last, steps, all_steps - steps)
        parent = None if move.parent is None else self.candidates[move.parent]
        student = (parent and parent.student) or pruner.dense
        fraction = (1 if move.parent is None else points[move.parent].speedup) / move.speedup
        if fraction >= 1:
            return student
        if self.goal.must_land(last):
            proposer = self._proposer(student)
            student = self._corrected(proposer, proposer.ranked(fraction)[0], move.speedup)
        else:
            length = Length(budget.left().seconds / fraction, budget.epochs).part(TRIAL_FRACTION)
            student = self._chosen(student, fraction, length)
        # A refit gains nothing where fine-tuning follows.
        return pruner.repair(student, Deadline(budget.left().seconds / 2)) if not budget.trains else student

    def _chosen(self, parent: Student, fraction: float, trial_length: Length) -> Student:
        """With no time for trials, a new stem or low-rank layers that lost once are not worked out again."""
        trainer = self.rounds.pruner.trainer
        trials = int(trainer.steps_in(trial_length, parent.net) / MIN_TRIAL_STEPS)
        thorough = trials > 1 or not parent.steps
        proposer = self._proposer(parent, thorough)
        factors = thorough or any(isinstance(step, plan.Factor) for step in parent.steps)
        proposals = proposer.ranked(self.goal.moderated(fraction, proposer.reachable), factors, trials > 1)
        students = [one.student for one in proposals[: max(trials, 1)]]
        return self._halved(students, trainer.epochs_in(trial_length, parent.net))

    def _proposer(self, parent: Student, new_stem: bool = True) -> Proposer:
        return Proposer(self.rounds.pruner, parent, self.latency.cost, new_stem and self.rounds.budget.trains)

    def _halved(self, students: list[Student], epochs: float) -> Student:
        """Successive halving: share the epochs among the students, and go on with the better half."""
        pruner, trainer = self.rounds.pruner, self.rounds.pruner.trainer
        while len(students) > 1:
            length = Length(epochs=epochs / len(students))
            settings = trainer.for_part(self.rounds.settings(students[0]), students[0].net, TRIAL_FRACTION)
            trained = (pruner.fine_tune(student, length, settings) for student in students)
            students = sorted(trained, key=lambda student: trainer.loss(student.net))[: len(students) // 2]
        return students[0]

    def _corrected(self, proposer: Proposer, proposal: Proposal, aim: float) -> Student:
        """Time the whole model and prune again, until it lands within half a MIN_STEP of the aim."""
        tried = [(proposal, self.latency.speedups([proposal.student.net])[0])]
        while len(tried) <= CORRECTIONS and abs(math.log(tried[-1][1] / aim)) > math.log(MIN_STEP) / 2:
            fraction = proposal.fraction * tried[-1][1] / aim
            if (proposal := proposer.at(proposal.variant, fraction)).fraction > fraction:
                proposal = proposer.ranked(fraction)[0]
            if any(proposal.fraction == earlier.fraction for earlier, _ in tried):
                break
            tried.append((proposal, self.latency.speedups([proposal.student.net])[0]))
        return max(tried, key=lambda pair: (min(pair[1], aim / math.sqrt(MIN_STEP)), -pair[1]))[0].student


def _structure(candidate: Candidate) -> str:
    assert candidate.student
    return repr([step for step in candidate.student.steps if isinstance(step, plan.Prune | plan.Factor)])
