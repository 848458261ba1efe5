"""The ways in which a network can take in its picture: at lower resolutions, and through a cheaper stem."""

import math
from collections.abc import Iterator
from functools import cached_property

from torch import Tensor

from edgeprune.network.core import Network, inputs_of, shape_of
from edgeprune.prune import stems
from edgeprune.prune.resolution import resized, working_size
from edgeprune.search.coach import Coach

SMALLEST_SCALE = 0.4
MAX_SIZES, MAX_PATCHES = 6, 3


class Front:
    """`net` has the surveyed network's channels. With a `graft`, its cuts get a fitted stem with that `patch`."""

    def __init__(self, coach: Coach, net: Network, graft: "Graft | None" = None, patch: int = 0) -> None:
        self._coach, self.net, self.graft, self._patch = coach, net, graft, patch

    @cached_property
    def loss(self) -> float:
        """The distillation loss of `net`."""
        return self._coach.distance(self.net)

    def finished(self, cut: Network, channels: Tensor | slice = slice(None)) -> Network:
        if self.graft is None:
            return cut
        net = stems.grafted(cut, self.graft.site, self.graft.stem, channels)
        return stems.with_patches(net, self._patch) or net


class Graft:
    """A fitted stem for one network. It is made on first use."""

    def __init__(self, coach: Coach, own: Front, site: stems.Site) -> None:
        self._coach, self._own, self.site = coach, own, site

    @cached_property
    def stem(self) -> stems.Stem:
        return self._coach.stem(self._own.net, self.site)

    @cached_property
    def damage(self) -> float:
        net = stems.grafted(self._own.net, self.site, self.stem)
        return max(self._coach.distance(net) - self._own.loss, 0)


def fronts_of(coach: Coach, net: Network, grafts: bool) -> list[list[Front]]:
    """Series of fronts, each from the finest picture to the coarsest. The very first is the network as it is."""
    smaller = _wider_patches if stems.patch_of(net) else _resized
    series = [[Front(coach, one) for one in (net, *smaller(coach, net))]]
    site = stems.site_of(net) if grafts else None
    if site and not coach.limits.caps.keys() & site.layers:
        series.append(list(_with_stems(coach, series[0], Graft(coach, series[0][0], site))))
    return series


def _may_shrink(coach: Coach) -> bool:
    full = working_size(coach.dense)
    return coach.recipe.resize and coach.teacher.split.images and len(full) == 2 and min(full) >= 16


def _resized(coach: Coach, net: Network) -> Iterator[Network]:
    """In steps of about a tenth."""
    if not _may_shrink(coach):
        return
    full, now = working_size(coach.dense), working_size(net)
    step = 2 ** int(math.log2(min(full) / 8))
    for side in range((min(now) - 1) // step * step, int(min(full) * SMALLEST_SCALE), -step)[:MAX_SIZES]:
        size = tuple(round(length * side / min(full) / step) * step for length in full)
        if (smaller := resized(net, size)) is None:
            return
        yield smaller


def _patches(coach: Coach, finest: int) -> range:
    site = stems.site_of(coach.dense)
    widest = 0 if site is None else int(site.stride / SMALLEST_SCALE) if _may_shrink(coach) else site.stride
    return range(finest, widest + 1)[:MAX_PATCHES]


def _wider_patches(coach: Coach, net: Network) -> Iterator[Network]:
    wider = (stems.with_patches(net, patch) for patch in _patches(coach, (stems.patch_of(net) or 0) + 1))
    return filter(None, wider)


def _with_stems(coach: Coach, plain: list[Front], graft: Graft) -> Iterator[Front]:
    net, made = plain[0].net, {working_size(front.net): front.net for front in plain}
    full, now, stride = shape_of(inputs_of(net)[0])[2:], working_size(net), graft.site.stride
    for patch in _patches(coach, math.ceil(stride * full[0] / now[0])):
        size = graft.site.working_size(full, patch)
        if sized := made.get(size) or resized(net, size):
            yield Front(coach, sized, graft, patch)
