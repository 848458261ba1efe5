"""How the axes of a network's tensors shrink with its image, through maps that are flattened and joined."""

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, fx

from edgeprune.network.core import args_of, op_name, shape_of

Size = tuple[int, ...]


class Axis(NamedTuple):
    """The places along one axis, before and after it shrinks."""

    corner: Tensor  # For each new place, the old one in the same row and column of its map.
    nearest: Tensor  # For each old place, the new one that covers the same point of the image.


class Axes:
    """The axes that have been met, each known by its old and its new length."""

    def __init__(self, zoom: Sequence[float]) -> None:
        """`zoom` is the image's new size over its old, down and across."""
        self.zoom, self._known = zoom, dict[tuple[int, int], Axis]()

    def of(self, old: int, new: int) -> Axis | None:
        return Axis(torch.arange(old), torch.arange(old)) if old == new else self._known.get((old, new))

    def add_map(self, was: Size, now: Size) -> None:
        for old, new, zoom in zip(was, now, self.zoom, strict=True):
            nearest = ((torch.arange(old) + 0.5) * zoom).long().clamp(max=new - 1)
            self._known.setdefault((old, new), Axis(torch.arange(new), nearest))

    def add_joined(self, was: Sequence[int], now: Sequence[int]) -> None:
        """Record the axis that is made of these, end to end."""
        if parts := self._all(was, now):
            self._known[sum(was), sum(now)] = Axis(
                torch.cat([part.corner + sum(was[:index]) for index, part in enumerate(parts)]),
                torch.cat([part.nearest + sum(now[:index]) for index, part in enumerate(parts)]),
            )

    def follow(self, reshape: fx.Node, now: Size, maps: Mapping[Size, Size]) -> None:
        """Fit a reshape or a flatten to an operand whose shape is `now`. `maps` holds the new size of each map.

        Axes that have shrunk may be merged with others, or split into a map. Any other split keeps its old sizes.
        """
        was, result = shape_of(args_of(reshape)[0]), shape_of(reshape)
        ends = [list(accumulate(shape, operator.mul)) for shape in (was, result)]
        sides = list(result)
        for low, high in pairwise(sorted({1, *set(ends[0]) & set(ends[1])})):
            sources, targets = (
                [axis for axis, end in enumerate(own) if low < end <= high and shape[axis] > 1]
                for own, shape in zip(ends, (was, result), strict=True)
            )
            old, new = ([shape[axis] for axis in sources] for shape in (was, now))
            if old != new and len(targets) == 1:
                sides[targets[0]] = math.prod(new)
                self._add_merged(old, new)
            elif old != new and (grid := maps.get(tuple(result[axis] for axis in targets))):
                sides[targets[0]], sides[targets[1]] = grid
        if op_name(reshape) == "reshape":
            changes = zip(args_of(reshape)[1], result, sides, strict=True)
            reshape.update_arg(
                1, [side if spelled == before else spelled for spelled, before, side in changes]
            )

    def _add_merged(self, was: Sequence[int], now: Sequence[int]) -> None:
        if parts := self._all(was, now):
            corner = nearest = torch.zeros(1, dtype=torch.long)
            for part, old, new in zip(parts, was, now, strict=True):
                corner = (corner[:, None] * old + part.corner).flatten()
                nearest = (nearest[:, None] * new + part.nearest).flatten()
            self._known[math.prod(was), math.prod(now)] = Axis(corner, nearest)

    def _all(self, was: Sequence[int], now: Sequence[int]) -> list[Axis]:
        """Return these axes, or none unless every one is known."""
        parts = [axis for axis in map(self.of, was, now) if axis]
        return parts if len(parts) == len(was) else []
