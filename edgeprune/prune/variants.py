"""The ways in which a network can take in its image: at a lower resolution, through a fitted stem, with pooled tokens."""

import math
from typing import NamedTuple

from edgeprune.network.core import Network, inputs_of, shape_of
from edgeprune.prune import stems, tokens
from edgeprune.prune.resolution import resized, working_size

SMALLEST_SCALE = 0.4
MAX_RESOLUTIONS, MAX_PATCHES = 6, 3


class Variant(NamedTuple):
    """With no field, the network is as it was."""

    resolution: tuple[int, ...] | None = None
    patch: int | None = None  # The side of the patches that a fitted stem reads.
    pooling: str | None = None  # The node after which a transformer's tokens are pooled.


def variants(dense: Network, net: Network, may_resize: bool, may_replace_stem: bool) -> list[list[Variant]]:
    """List the variants of `net`, a pruned `dense`, in series that each run from the finest to the coarsest."""
    full, now, site = working_size(dense), working_size(net), stems.site_of(dense)
    may_resize = may_resize and len(full) == 2 and min(full) >= 16
    widest = 0 if site is None else int(site.stride / SMALLEST_SCALE) if may_resize else site.stride
    if patch := stems.patch_of(net):
        return [[Variant(), *(Variant(patch=side) for side in range(patch + 1, widest + 1)[:MAX_PATCHES])]]
    series = [[Variant(), *map(Variant, _resolutions(full, now) if may_resize else ())]]
    if may_replace_stem and (own := stems.site_of(net)):
        patches = range(math.ceil(own.stride * full[0] / now[0]), widest + 1)[:MAX_PATCHES]
        series.append([Variant(patch=side) for side in patches])
    if sites := tokens.pooling_sites(net):
        series.append([Variant(pooling=name) for name in sites])
    return series


def at_resolution(net: Network, variant: Variant) -> Network | None:
    """Return `net` at the variant's resolution, with no new stem yet, or None if it cannot work there."""
    size = variant.resolution
    if variant.pooling:
        return tokens.pooled(net, variant.pooling)
    if variant.patch and stems.patch_of(net):
        return stems.with_patches(net, variant.patch)
    if variant.patch and (site := stems.site_of(net)):
        size = site.working_size(shape_of(inputs_of(net)[0])[2:], variant.patch)
    return net if size in (None, working_size(net)) else resized(net, size)


def like(dense: Network, net: Network) -> Network:
    """Return `dense` on the same grids as `net`, a pruned version of it, so that their layers can be compared."""
    dense, site = at_resolution(dense, Variant(working_size(net))) or dense, tokens.pooling_of(net)
    return (site and tokens.pooled(dense, site.name)) or dense


def _resolutions(full: tuple[int, ...], now: tuple[int, ...]) -> list[tuple[int, ...]]:
    """List the sizes below `now`, in steps of about a tenth."""
    step = 2 ** int(math.log2(min(full) / 8))
    sides = range((min(now) - 1) // step * step, int(min(full) * SMALLEST_SCALE), -step)[:MAX_RESOLUTIONS]
    return [tuple(round(length * side / min(full) / step) * step for length in full) for side in sides]
