"""One step of pruning: rank a network's channels once, then prune it in any of the ways that are open."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from edgeprune.cache import as_bytes
from edgeprune.names import matching
from edgeprune.network.core import Network
from edgeprune.network.layers import layer_name, producers_of, widths_of
from edgeprune.network.store import StoredNetwork
from edgeprune.plan import Step
from edgeprune.prune import allocation, importance
from edgeprune.prune.activations import rectified, smooth_activations
from edgeprune.prune.allocation import Allocation
from edgeprune.prune.blocks import residual_blocks, without_blocks
from edgeprune.prune.channels import Group, analyse
from edgeprune.prune.compensation import compensated
from edgeprune.prune.cost import CostModel
from edgeprune.prune.descent import descend
from edgeprune.prune.slicing import Keep, sliced
from edgeprune.prune.statistics import Probe, Statistics, gather
from edgeprune.training import distributed

# The estimate for a changed activation leaves out padded borders, where no bias can make up for it.
ACTIVATION_DOUBT = 2


class Student(NamedTuple):
    """A network, and which of the dense network's output channels each of its layers still has."""

    net: StoredNetwork
    kept: Annotated[
        dict[str, Tensor], as_bytes(safetensors.torch.save, safetensors.torch.load)
    ]  # By node name.
    steps: tuple[Step, ...] = ()  # How it was made from the dense network.

    @classmethod
    def of(cls, net: Network) -> "Student":
        widths = {node.name: widths_of(node)[1] for node in producers_of(net)}
        return cls(net, {name: torch.ones(width, dtype=torch.bool) for name, width in widths.items()})

    def grown_to(self, net: Network) -> "Student":
        """Return the student for a network made from this one by adding layers."""
        return Student(net, Student.of(net).kept | self.kept, self.steps)

    def after(self, step: Step) -> "Student":
        return self._replace(steps=(*self.steps, step))


class WidthLimits(NamedTuple):
    alignment: int
    caps: Mapping[str, float]  # By layer name, the most that it may lose; 0 leaves it whole.

    @classmethod
    def of(
        cls, net: Network, alignment: int, exclude: Sequence[str], caps: Mapping[str, float]
    ) -> "WidthLimits":
        """From glob patterns. Where several match a layer, the strictest holds."""
        names = [layer_name(node) for node in producers_of(net)]
        patterns = sorted({**caps, **dict.fromkeys(exclude, 0.0)}.items(), key=lambda item: -item[1])
        return cls(alignment, {name: cap for pattern, cap in patterns for name in matching(pattern, names)})


class ImportanceAnalysis:
    def __init__(
        self,
        student: Student,
        limits: WidthLimits,
        batches: Iterable[Sequence[Tensor]],
        probe: Probe,
        criterion: str = "obs",
        seed: int = 0,
        rectifies: bool = False,
    ) -> None:
        self.student, self.limits, self._batches = student, limits, batches
        self.channels = analyse(student.net)
        self.blocks = [
            block for block in residual_blocks(student.net) if not limits.caps.keys() & set(block.layers)
        ]
        self.statistics = Statistics()
        if criterion in importance.NEEDS_DATA and (self.channels.groups or self.blocks):
            smooth = smooth_activations(student.net, limits.caps) if rectifies else []
            self.statistics = distributed.together(
                gather, student.net, self.channels, self.blocks, batches, probe, seed, smooth
            )
        evidence = importance.Evidence(
            student.net, self.channels, self.statistics, np.random.default_rng(seed)
        )
        rankings = importance.rankings(criterion, evidence)
        self._orders, self._scores = [order for order, _ in rankings], [scores for _, scores in rankings]
        self._left = {
            layer_name(node): float(student.kept[node.name].float().mean())
            for node in producers_of(student.net)
        }

    def at_ratio(self, ratio: float, scope: str) -> Allocation:
        """The allocation that leaves 1 - `ratio` of the dense network's channels, in each group or in all."""
        groups = self.channels.groups
        left = np.array([self._left[group.layers[0]] for group in groups])
        ratios: list[float] = list(np.maximum(1 - (1 - ratio) / left, 0))
        if scope == "global" and groups:
            widths = np.array([group.width for group in groups])
            ratios = allocation.global_ratios(
                groups, self._scores, 1 - (1 - ratio) * (widths / left).sum() / widths.sum()
            )
        for nudge in (0, 1e-6):  # A width halfway between two aligned ones goes up, unless then nothing goes.
            counts = tuple(
                allocation.at_ratio(group, fraction + nudge, self.limits.alignment, self._floor(group))
                for group, fraction in zip(groups, ratios, strict=True)
            )
            if counts != tuple(len(group.units) for group in groups):
                break
        return Allocation(counts)

    def allocations(self, net: Network, cost: CostModel, free: Collection[str] = ()) -> Iterator[Allocation]:
        """Ever faster allocations for `net`, the analysed network at any working resolution. `free` nodes cost nothing."""
        groups = self.channels.groups
        options = [
            allocation.allowed_counts(group, self.limits.alignment, self._floor(group)) for group in groups
        ]
        blocks = [(block, self.statistics.blocks[block.sum]) for block in self.blocks]
        activations = {
            name: damage * ACTIVATION_DOUBT for name, damage in self.statistics.activations.items()
        }
        return descend(cost.costs(net, self.channels, free), options, self._scores, blocks, activations)

    def pruned(self, chosen: Allocation, net: Network | None = None, compensate: bool = True) -> Student:
        net, keep = net or self.student.net, self._keep(chosen)
        if compensate:
            net = compensated(net, self.channels, self.statistics, keep)
        net = sliced(net, self.channels, keep)
        kept = dict(self.student.kept)
        for name, units in self.channels.producers.items():
            kept[name] = kept[name].masked_scatter(kept[name], torch.from_numpy(keep[units]))
        net = without_blocks(net, chosen.dropped) if chosen.dropped else net
        if chosen.rectified:
            net = rectified(net, chosen.rectified, next(iter(self._batches)))
        return Student(net, kept, self.student.steps)

    def channels_kept(self, chosen: Allocation, node: str) -> Tensor | slice:
        """Which of that node's channels the allocation leaves."""
        axis = self.channels.tensors.get(node)
        return torch.from_numpy(self._keep(chosen)[axis.units]) if axis else slice(None)

    def _keep(self, chosen: Allocation) -> Keep:
        keep = np.ones(self.channels.unit_count, bool)
        for order, count in zip(self._orders, chosen.kept, strict=True):
            keep[order[: len(order) - count]] = False
        return keep

    def _floor(self, group: Group) -> int:
        fractions = [
            (1 - self.limits.caps[name]) / self._left[name]
            for name in group.layers
            if name in self.limits.caps
        ]
        return int(np.ceil(len(group.units) * min(max(fractions, default=0), 1) - 1e-4))
