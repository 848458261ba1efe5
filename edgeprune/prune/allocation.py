"""Decides how much each group loses: by a ratio, or by the least damage for each millisecond saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgeprune.prune.blocks import Block
from edgeprune.prune.channels import Group
from edgeprune.prune.cost import Workload

GLOBAL_FLOOR = 0.3  # Under a global threshold a group keeps at least this much of the average fraction.


@dataclass(frozen=True)
class Allocation:
    kept: tuple[int, ...]  # Units, for each group.
    dropped: tuple[Block, ...] = ()
    latency_ms: float = 0.0  # Predicted.
    damage: float = 0.0
    rectified: tuple[str, ...] = ()  # The activations that become ReLU.


def allowed_counts(group: Group, alignment: int, floor: int = 1) -> np.ndarray:
    """The unit counts that a group may keep, from all of them down: aligned, or halvings below one step."""
    size, step = len(group.units), group.step(alignment)
    aligned = np.arange(step, size, step)
    counts = np.unique([size, *aligned, *([step // 2] if step // 2 < size else [])])[::-1]
    return counts[counts >= min(max(floor, 1), size)]


def at_ratio(group: Group, ratio: float, alignment: int, floor: int = 1) -> int:
    """The aligned count nearest to the ratio. A group under two steps wide is aligned to a halving."""
    size = len(group.units)
    while group.step(alignment) > 1 and size < 2 * group.step(alignment):
        alignment //= 2
    step, wanted = group.step(alignment), size * (1 - ratio)
    smallest = max(1, min(step, 2 ** round(math.log2(max(wanted, 1)))))
    counts = [
        count for count in (size, *range(size // step * step, 0, -step), smallest) if floor <= count <= size
    ]
    return min(counts, key=lambda count: abs(count - wanted))


def global_ratios(groups: Sequence[Group], scores: Sequence[np.ndarray], ratio: float) -> list[float]:
    """Each group's ratio when one threshold on the scores removes `ratio` of all the channels."""
    most = 1 - GLOBAL_FLOOR * (1 - ratio)
    # A unit can go only after those ranked before it, so it counts as no cheaper than they are.
    candidates = [np.maximum.accumulate(score)[: int(most * len(score))] for score in scores]
    owners = np.repeat(np.arange(len(groups)), list(map(len, candidates)))
    owners = owners[np.argsort(np.concatenate(candidates), kind="stable")]
    channels_gone = np.cumsum(np.array([group.unit_width for group in groups])[owners])
    going = owners[channels_gone <= ratio * sum(group.width for group in groups)]
    return (np.bincount(going, minlength=len(groups)) / list(map(len, scores))).tolist()


def descend(
    workload: Workload,
    coefficients: np.ndarray,
    options: Sequence[np.ndarray],
    damages: Sequence[np.ndarray],
    blocks: Sequence[tuple[Block, float]],
    activations: Mapping[str, float],
) -> Iterator[Allocation]:
    """Ever faster allocations, each the last one plus the move with the least damage per millisecond.

    `options` are each group's allowed counts; `damages` what each removal adds, in the order of removal.
    """
    totals = [np.concatenate([[0], np.cumsum(damage)])[::-1] for damage in damages]  # By units kept.
    # Dropping a block and making an activation a ReLU are alike: some nodes no longer cost anything.
    parts = [*(block.nodes | {block.sum} for block, _ in blocks), *({name} for name in activations)]
    inside = np.array([np.isin(workload.nodes, list(part)) for part in parts], float)
    inside = inside.reshape(len(parts), len(workload.nodes))
    block_damages = np.array([*(cost for _, cost in blocks), *activations.values()])
    touches = workload.fractions.any(axis=0)
    # A group that lives wholly in a block: what it has lost already counts towards dropping that block.
    private = (1 - inside) @ touches == 0
    term_coefficients, kept, gone, damage = (
        coefficients[workload.kinds],
        workload.full.astype(int),
        list[int](),
        0.0,
    )
    while True:
        costs = workload.terms(kept) * term_coefficients
        dropped = tuple(blocks[index][0] for index in gone if index < len(blocks))
        rectified = tuple(name for index, name in enumerate(activations, len(blocks)) if index in gone)
        yield Allocation(tuple(kept.tolist()), dropped, float(costs.sum()), damage, rectified)
        following = np.array(
            [next(iter(counts[counts < now]), now) for counts, now in zip(options, kept, strict=True)]
        )
        so_far = np.array([total[now] for total, now in zip(totals, kept, strict=True)])
        candidates = np.where(np.eye(len(kept), dtype=bool), following, kept)
        saved = np.concatenate([costs.sum() - workload.terms(candidates) @ term_coefficients, inside @ costs])
        added = np.concatenate(
            [
                np.array([total[count] for total, count in zip(totals, following, strict=True)]) - so_far,
                np.maximum(block_damages - private @ so_far, block_damages / 4),
            ]
        )
        useful = saved > 1e-6 * costs.sum()
        if not useful.any():
            return
        move = int(np.argmin(np.where(useful, added / np.where(useful, saved, 1), np.inf)))
        damage += float(added[move])
        if move < len(kept):
            kept[move] = following[move]
        else:
            gone.append(move - len(kept))
            term_coefficients = term_coefficients * (1 - inside[move - len(kept)])
