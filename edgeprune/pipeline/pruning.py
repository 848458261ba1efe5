"""The pruning stage: it gives a plan, a ratio or a search its time and its means to measure."""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from edgeprune import progress
from edgeprune.cache import Cache
from edgeprune.clock import Deadline
from edgeprune.deploy.candidate import Candidate
from edgeprune.deploy.deployer import Deployer
from edgeprune.deploy.evaluator import Evaluator
from edgeprune.deploy.keys import device_key, model_key, settings_key
from edgeprune.device import EngineBuildError
from edgeprune.errors import InputError
from edgeprune.latency.estimator import Estimator
from edgeprune.network import Network
from edgeprune.pipeline.budget import QUANTIZING_FRACTION, Allowances
from edgeprune.plan import Plan
from edgeprune.prune.analysis import Student
from edgeprune.recipe import GOALS
from edgeprune.search.goals import AccuracyGoal, SpeedGoal
from edgeprune.search.latency import LatencyModel
from edgeprune.search.loop import Search
from edgeprune.search.pruner import Pruner
from edgeprune.search.ratio import prune_to_ratio
from edgeprune.search.rounds import Budget, Rounds
from edgeprune.training.loop import Length


@dataclass(frozen=True)
class Pruning:
    dense: Network
    quantized: Candidate  # The dense model as it would be deployed.
    deployer: Deployer
    allowances: Allowances
    publish: Callable[[Network], None]  # It is handed each trained network before anything can fail.

    def replay(self, plan: Plan) -> Candidate:
        try:
            student = self._pruner().replay(plan.steps)
        except (ValueError, LookupError) as error:
            raise InputError(
                f"The plan's steps do not fit this model ({error}). Has it been edited?"
            ) from error
        self.publish(student.net)
        return self.deployer.repeat(self.deployer.export(student.net), plan.quantization)._replace(
            student=student
        )

    def at_ratio(self) -> Candidate:
        """A ratio depends on the target only through its alignment, so another target may reuse the model."""
        recipe, budget = self.deployer.recipe, self._budget().without(self._deploy_seconds())
        cache = self.deployer.cache.within(
            model_key(self.dense), settings_key(recipe, "max_drop"), self._alignment()
        )
        student = cache.call(Student, lambda: prune_to_ratio(Rounds(self._pruner(), budget, cache)))
        deployed = cache.within(device_key(self.deployer.device), recipe.allowed_drop)
        return deployed.call(Candidate, partial(self._deployed, student, True))

    def search(self, evaluator: Evaluator) -> tuple[list[Candidate], list[Candidate]]:
        """Return the candidates that are fit to deploy, the best first, and all that were tried."""
        recipe, device, pruner = self.deployer.recipe, self.deployer.device, self._pruner()
        latency = self._latency_model(pruner.dense.net)
        goal: AccuracyGoal | SpeedGoal = AccuracyGoal(recipe.allowed_drop or 0)
        if not recipe.seeks_accuracy:
            goal = SpeedGoal(recipe.speedup or latency.dense_ms / (recipe.latency_ms or math.inf))
            if goal.speedup <= 1:
                return [], []
            if latency.measures and not device.times_quickly:  # Every engine then comes before the training.
                goal = goal._replace(max_rounds=1)
        # A search that was stopped has its name still, and so finds its rounds again.
        name = self.search_cache().call(str, lambda: uuid.uuid4().hex)
        search = Search(
            goal,
            Rounds(pruner, self._budget(), self.search_cache().within(name)),
            latency,
            self._timed,
            lambda candidate: evaluator.drop(candidate.compressed.model, self.allowances.samples.compared),
            self._deploy_seconds(),
            times_quickly=device.times_quickly,
        )
        search.run(self._candidates_cache(), name)
        return [search.candidates[index] for index in goal.ranked(search.points)], search.candidates

    def search_cache(self) -> Cache:
        return self._candidates_cache().within(settings_key(self.deployer.recipe))

    def _candidates_cache(self) -> Cache:
        """Candidates serve any goal and any budget."""
        method = settings_key(self.deployer.recipe, *GOALS, "max_drop", "time_budget", "epochs")
        target = device_key(self.deployer.device), self.quantized.compressed.precision
        return self.deployer.cache.within("candidates", model_key(self.dense), method, *target)

    def _alignment(self) -> int:
        return self.deployer.target.alignment[self.quantized.compressed.precision]

    def _pruner(self) -> Pruner:
        deployer = self.deployer
        return Pruner(self.dense, deployer.dataset, deployer.recipe, self._alignment(), deployer.stopwatch)

    def _budget(self) -> Budget:
        seconds = self.allowances.seconds * (1 - QUANTIZING_FRACTION * self.quantized.compressed.hard)
        epochs = math.inf if self.deployer.recipe.epochs is None else self.deployer.recipe.epochs
        later = self.allowances.closing_seconds() + self._engine_check_seconds
        return Budget(self.deployer.stopwatch, seconds - later, epochs)

    @cached_property
    def _engine_check_seconds(self) -> float:
        device, export_seconds = self.deployer.device, self.deployer.stopwatch.seconds["export"]
        return (
            self.allowances.engine_check_seconds(export_seconds)
            if device.can_run and not device.times_quickly
            else 0
        )

    def _deploy_seconds(self) -> float:
        quantizing = min(self.quantized.seconds, self.allowances.quantizing_seconds(self._forces_int8()))
        scoring = self.allowances.scoring_seconds(self.allowances.samples.compared)
        return self.deployer.stopwatch.seconds["export"] + quantizing + scoring

    def _forces_int8(self) -> bool:
        """Where val will judge a candidate, it gets the baseline's INT8 however much that changes its outputs."""
        return self.deployer.recipe.seeks_accuracy and self.quantized.compressed.precision == "int8"

    def _latency_model(self, dense: Network) -> LatencyModel:
        """Where a timing needs an engine, only a goal in speed is worth it."""
        deployer, device = self.deployer, self.deployer.device
        estimator = Estimator.found(device.target, device.facts, deployer.recipe.batch_size)
        if not (device.times_quickly or (device.can_run and not deployer.recipe.seeks_accuracy)):
            return LatencyModel(dense, estimator.cost(self.quantized.compressed.precision))
        compressed = deployer.buildable(self.quantized).compressed

        def timer(nets: Sequence[Network]) -> list[float] | None:
            drafts = (deployer.draft(net, compressed.precision) for net in nets)
            try:
                dense_ms, *latencies = deployer.time_models([compressed.model, *drafts])
            except EngineBuildError:  # Only the real model is worth the search for a form that builds.
                progress.say("TensorRT could not build a draft, so its latency is estimated.")
                return None
            for net, ms in zip(nets, latencies, strict=True):
                estimator.keep(net, compressed.precision, ms)
            return [dense_ms / ms for ms in latencies]

        cost = estimator.cost(compressed.precision)
        return LatencyModel(dense, cost, deployer.time_models([compressed.model])[0], timer)

    def _deployed(self, student: Student, last: bool) -> Candidate:
        self.publish(student.net)
        deployer, exported, forced = self.deployer, self.deployer.export(student.net), self._forces_int8()
        spent = deployer.stopwatch.elapsed + self._engine_check_seconds
        qat = self.allowances.qat(deployer.recipe.epochs, spent) if last else Length(0)
        precision = "int8" if forced else deployer.recipe.precision
        deadline, timed = Deadline(self.allowances.quantizing_seconds(forced)), deployer.device.times_quickly
        return deployer.quantize(exported, precision, deadline, qat, timed)._replace(student=student)

    def _timed(self, student: Student, last: bool) -> Candidate:
        candidate = self._deployed(student, last)
        if self.deployer.device.times_quickly:
            dense_ms, ms = self.deployer.time_models(
                [self.quantized.compressed.model, candidate.compressed.model]
            )
            candidate = candidate._replace(speedup=dense_ms / ms)
        return candidate._replace(finished_at=self.deployer.stopwatch.elapsed)
