"""Proposes pruned versions of one network at a given latency: over widths, blocks, stems, resolutions and ranks."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from edgeprune import plan
from edgeprune.network import Network
from edgeprune.prune import stems
from edgeprune.prune.allocation import allowed_counts
from edgeprune.prune.analysis import Student
from edgeprune.prune.cost import CostModel
from edgeprune.prune.variants import Variant, variants
from edgeprune.search.goals import MIN_STEP
from edgeprune.search.pruner import Pruner

FACTORING_GAIN = 1.3  # Past this speed-up, low-rank layers do more damage than removing further channels.


class Proposal(NamedTuple):
    student: Student
    variant: Variant
    fraction: float  # Its predicted latency over its parent's.


class Proposer:
    def __init__(self, pruner: Pruner, parent: Student, cost: CostModel, new_stem: bool) -> None:
        """A `new_stem` is fitted only roughly, so it is for a search that trains."""
        self._pruner, self._parent, self._cost = pruner, parent, cost
        self._parent_ms, self._steps = self._cost.predict(parent.net), cache(self._all_steps)
        site = stems.site_of(parent.net) if new_stem and cost.judges_structure else None
        teacher = pruner.trainer.teacher
        # At a lower resolution a detector repeats its boxes, which only NMS removes.
        lacks_nms = teacher.task.boxes is not None and teacher.task.boxes.nms_iou >= 1
        may_resize = pruner.recipe.resize and teacher.split.images and not lacks_nms
        may_replace = site is not None and not pruner.limits.caps.keys() & site.layers
        found = variants(pruner.dense.net, parent.net, may_resize, may_replace)
        workable = ([one for one in series if self._pays(one)] for series in found)
        self._series = list(filter(None, workable))

    def ranked(self, fraction: float, factors: bool = False, for_trials: bool = False) -> list[Proposal]:
        """Propose variants at that fraction of the parent's latency, the one with the least validation loss first.

        Training recovers what pruning lost far better than what a lower resolution lost. Unless trials will settle
        that, the variant's loss with nothing pruned is therefore counted twice.
        """
        loss, factors = self._pruner.trainer.loss, factors and self._cost.judges_structure

        def lasting(variant: Variant) -> float:
            return 0 if for_trials else loss(self._pruner.variant(self._parent, variant) or self._parent.net)

        def merit(one: Proposal) -> tuple[float, float]:
            return max(one.fraction / MIN_STEP, fraction), loss(one.student.net) + lasting(one.variant)

        found = [self.at(series[0], fraction) for series in self._series]
        finest, previous = min(found, key=merit).variant, list(found)
        found += [self._factored(finest, fraction)] if factors else []
        for series, last in zip(self._series, previous, strict=True):
            for variant in series[1:]:  # Each series is followed for as long as its loss falls.
                if min(map(merit, found)) <= (fraction, 2 * lasting(variant)):
                    break
                found.append(self.at(variant, fraction))
                if merit(last) < merit(found[-1]):
                    break
                last = found[-1]
        if factors and for_trials and (best := min(found, key=merit).variant) != finest:
            found.append(self._factored(best, fraction))
        found.sort(key=merit)
        return [one for one in found if merit(one)[0] == merit(found[0])[0]]

    def reachable(self) -> list[float]:
        """List the fractions of the parent's latency that a lower resolution alone, or pruning alone, can give."""
        resized = (self._pruner.variant(self._parent, variant) for variant in self._series[0])
        fractions = [self._cost.predict(net) / self._parent_ms for net in resized if net]
        return fractions + [reached for _, reached in self._steps(Variant())]

    def at(self, variant: Variant, fraction: float) -> Proposal:
        """Prune the variant as little as brings it within `fraction`, or else as far as it can go."""
        steps = self._steps(variant)
        step, reached = next((pair for pair in steps if pair[1] <= fraction), steps[-1])
        return Proposal(self._pruner.prune(self._parent, step), variant, reached)

    def _factored(self, variant: Variant, fraction: float) -> Proposal:
        """Prune more mildly, and save the rest of the time with low-rank layers."""
        milder = self.at(variant, fraction * FACTORING_GAIN)
        factoring = self._pruner.factoring(milder.student)
        wanted_ms = (milder.fraction - fraction) * self._parent_ms
        step = plan.Factor(ranks=factoring.ranks(wanted_ms, self._cost, self._pruner.limits.alignment))
        student = self._pruner.factor(milder.student, factoring, step)
        return Proposal(student, variant, self._cost.predict(student.net) / self._parent_ms)

    def calibration_networks(self, count: int) -> Iterator[Network]:
        """Yield networks of very different shapes, whose timings tell the latency coefficients apart."""
        random, groups = np.random.default_rng(0), self._pruner.analysis(self._parent).channels.groups
        options = [allowed_counts(group, self._pruner.limits.alignment) for group in groups]
        for index in range(count):
            first, last = ((0.8, 0.0), (0.0, 0.8), (0.7, 0.7))[index % 3]
            ratios = np.clip(
                np.linspace(first, last, len(groups)) + random.uniform(-0.15, 0.15, len(groups)), 0, 0.99
            )
            units = tuple(int(one[int(ratio * len(one))]) for one, ratio in zip(options, ratios, strict=True))
            turn, series = divmod(index, len(self._series))
            variant = self._series[series][-(turn % 2)]  # The finest of each, and then the coarsest.
            yield self._pruner.prune(self._parent, plan.Prune(units=units, **variant._asdict())).net

    def _pays(self, variant: Variant) -> bool:
        """Whether the variant works and is enough faster than the parent, and a new stem than the old at that size."""
        net, least = self._pruner.variant(self._parent, variant), self._cost.least_speedup
        if net is None or variant == Variant() or not least:
            return net is not None
        ms = self._cost.predict(net)
        if self._pruner.new_stem(self._parent, variant):
            return self._unpruned_ms(variant) * least <= min(ms, self._parent_ms)
        return ms * least <= self._parent_ms

    def _unpruned_ms(self, variant: Variant) -> float:
        units = tuple(len(group.units) for group in self._pruner.analysis(self._parent).channels.groups)
        return self._cost.predict(
            self._pruner.prune(self._parent, plan.Prune(units=units, **variant._asdict())).net
        )

    def _all_steps(self, variant: Variant) -> list[tuple[plan.Prune, float]]:
        """List ever faster steps for the variant, each with its predicted fraction of the parent's latency."""
        net, site = self._pruner.variant(self._parent, variant), self._pruner.new_stem(self._parent, variant)
        assert net
        analysis = self._pruner.analysis(self._parent)
        allocations = list(analysis.allocations(net, self._cost, site.nodes if site else ()))
        steps = [
            plan.Prune(
                units=one.kept,
                dropped_blocks=tuple(block.sum for block in one.dropped),
                relus=one.rectified,
                **variant._asdict(),
            )
            for one in allocations
        ]
        stem_ms = self._unpruned_ms(variant) - allocations[0].latency_ms if site else 0
        fractions = ((one.latency_ms + stem_ms) / self._parent_ms for one in allocations)
        return list(zip(steps, fractions, strict=True))
