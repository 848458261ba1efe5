"""The search for an accurate INT8 form. Each step costs more, and runs only if the error calls for it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from edgeprune import progress
from edgeprune.graph.edit import dims, unpack, variables
from edgeprune.graph.layers import macs
from edgeprune.quantize import forms
from edgeprune.quantize.calibration import Batches, Statistics
from edgeprune.quantize.equalize import equalize
from edgeprune.quantize.grids import Grid, grid, groups
from edgeprune.quantize.placement import candidates, place
from edgeprune.quantize.ranges import METHODS, Range
from edgeprune.quantize.sensitivity import Judge
from edgeprune.target import Target

# Within this share of the tolerated error, no more time is spent.
_EASY = 0.6
# A tensor is worth slowing the model for if it alone gives this share of the tolerated error.
_HARMFUL = 0.2
_RETUNED_TENSORS = 6
# Moving one value through memory takes about as long as this many multiply-accumulates.
_MACS_PER_VALUE = 50


Train = Callable[[forms.Rehearsal], onnx.ModelProto | None]


@dataclass(frozen=True)
class Attempt:
    source: onnx.ModelProto
    prepared: onnx.ModelProto
    statistics: Statistics
    ranges: Mapping[str, Range]
    in_float: frozenset[str]
    model: onnx.ModelProto
    error: float = math.inf
    trained: bool = False


@dataclass
class Tuner:
    target: Target
    batches: Batches
    judge: Judge
    tolerance: float
    deadline: float
    train: Train | None = None

    def run(self, model: onnx.ModelProto, pinned: frozenset[str]) -> Attempt:
        started = time.monotonic()
        best = self._calibrated(model, pinned)
        # A further step takes about as long as the first did.
        self.deadline -= time.monotonic() - started
        if self._wants_better(best, self.tolerance * _EASY):
            best = _best(best, self._equalized(best))
        damage: dict[str, float] = {}
        if self._wants_better(best, self.tolerance):
            damage = self._damage(best)
            best = _best(best, self._retuned(best, damage))
        if self.train and best.error > self.tolerance:
            best = _best(best, self._trained(best, self.train))
        return self._mixed(best, damage) if self._wants_better(best, self.tolerance) else best

    def _wants_better(self, attempt: Attempt, error: float) -> bool:
        return attempt.error > error and time.monotonic() < self.deadline

    def _part_of_time(self, share: float) -> float:
        now = time.monotonic()
        return now + (self.deadline - now) * share

    def _grid(self, span: Range) -> Grid:
        return grid(*span, self.target)

    def _calibrated(self, model: onnx.ModelProto, pinned: frozenset[str]) -> Attempt:
        with progress.bar("Calibrating"):
            prepared = forms.prepare(model, self.target, pinned)
            statistics = forms.observe(prepared, self.target, self.batches(), self._part_of_time(0.25))
            ranges = statistics.ranges("mse", self.target)
            return self._scored(Attempt(model, prepared, statistics, ranges, pinned, prepared))

    def _scored(self, draft: Attempt) -> Attempt:
        means = draft.statistics.channel_means
        model = forms.quantize(draft.prepared, self.target, draft.ranges, means, draft.in_float)
        return replace(draft, model=model, error=self.judge.error(model))

    def _damage(self, attempt: Attempt) -> dict[str, float]:
        """The error from each quantized tensor alone, worst first."""
        placement = place(unpack(attempt.prepared).graph, self.target, attempt.in_float)
        names = sorted({name for group in groups(placement).values() for name in group})
        trials = {name: (name, self._grid(attempt.ranges[name])) for name in names}
        with progress.bar("Finding what INT8 harms"):
            damage = self.judge.damage(attempt.prepared, trials, 8, self._part_of_time(0.4))
        return dict(sorted(damage.items(), key=lambda entry: -entry[1]))

    def _equalized(self, attempt: Attempt) -> Attempt:
        damage = self._damage(attempt) if attempt.error > self.tolerance else {}
        harmful = {name for name, error in damage.items() if error > _HARMFUL * self.tolerance}
        plain = forms.plain(attempt.source, self.target.opset)
        evened = self._calibrated(equalize(plain, self.target, self.judge.samples, harmful), attempt.in_float)
        if not self._wants_better(evened, self.tolerance * _EASY):
            return evened
        # Long tails are common in hard models, and cutting them off may beat the least squared error.
        return _best(
            evened, self._scored(replace(evened, ranges=evened.statistics.ranges("percentile", self.target)))
        )

    def _retuned(self, attempt: Attempt, damage: Mapping[str, float]) -> Attempt:
        """The worst tensors each take the range that does the outputs least harm."""
        spans = {
            (name, method): attempt.statistics.range(name, method, self.target)
            for name in list(damage)[:_RETUNED_TENSORS]
            for method in METHODS
        }
        if not spans:
            return attempt
        trials = {key: (key[0], self._grid(span)) for key, span in spans.items()}
        errors = self.judge.damage(attempt.prepared, trials, 32, self._part_of_time(0.3))
        best_last = sorted(errors, key=lambda key: -errors[key])
        return self._scored(
            replace(attempt, ranges={**attempt.ranges, **{key[0]: spans[key] for key in best_last}})
        )

    def _trained(self, attempt: Attempt, train: Train) -> Attempt:
        """Training has its own time. It also takes up the rounding's drift, so the biases need no correction."""
        started = time.monotonic()
        trained = train(forms.rehearsal(attempt.prepared, self.target, attempt.ranges, attempt.in_float))
        self.deadline += time.monotonic() - started
        if trained is None:
            return attempt
        statistics = replace(attempt.statistics, channel_means={})
        return self._scored(replace(attempt, prepared=trained, statistics=statistics, trained=True))

    def _mixed(self, attempt: Attempt, damage: Mapping[str, float]) -> Attempt:
        """The fewest layers in float that meet the tolerance, taken by damage for the time they cost."""
        order = _float_order(unpack(attempt.prepared).graph, self.target, damage)
        failed, passed, best = 0, len(order) + 1, attempt
        while passed - failed > 1 and time.monotonic() < self.deadline:
            count = min(2 * failed + 1, (failed + passed) // 2)
            in_float = attempt.in_float.union(*order[:count])
            prepared = (
                attempt.prepared if attempt.trained else forms.prepare(attempt.source, self.target, in_float)
            )
            trial = self._scored(replace(attempt, prepared=prepared, in_float=in_float))
            failed, passed = (failed, count) if trial.error <= self.tolerance else (count, passed)
            if trial.error <= self.tolerance or trial.error < best.error > self.tolerance:
                best = trial
        return best


def _best(*attempts: Attempt) -> Attempt:
    return min(attempts, key=lambda attempt: attempt.error)


def _float_order(graph: ir.Graph, target: Target, damage: Mapping[str, float]) -> list[set[str]]:
    """Sets of layers, each of which frees one tensor from rounding: the best bargain first, and never all."""
    placement, work = place(graph, target), {layer: _work(layer) for layer in candidates(graph, target)}
    # However small a float layer is, what is around it must be converted, and loses its fusion.
    island = sum(work.values()) / (len(work) or 1) + 1
    bargains = []
    for value, readers in placement.readers.items():
        owners = work.keys() & set(readers)
        source = value.producer()
        while source and source in placement.integer and source not in work:
            source = variables(source)[0].producer()
        if source and source in placement.integer:
            owners.add(source)
        if owners and value.name in damage:
            bargains.append(
                (damage[str(value.name)] ** 2 / (island + sum(map(work.__getitem__, owners))), owners)
            )
    order, left = [], set(work)
    for _, owners in sorted(bargains, key=lambda bargain: -bargain[0]):
        if owners & left and left - owners:
            order.append({str(layer.name) for layer in owners})
            left -= owners
    return order


def _work(layer: ir.Node) -> int:
    return macs(layer) + _MACS_PER_VALUE * math.prod(dims(layer.outputs[0])[1:])
