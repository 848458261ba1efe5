"""Picks the latency model for a target, and keeps the timings that correct it."""

from typing import TYPE_CHECKING, NamedTuple

import onnx

from edgeprune.gpus import Gpu, architecture_of, module_of
from edgeprune.latency import timings
from edgeprune.latency.cpu import CpuCost
from edgeprune.latency.gpu import GpuCost, fitted
from edgeprune.network.core import Network
from edgeprune.target import Target

if TYPE_CHECKING:
    from edgeprune.device.facts import Facts


class Estimator(NamedTuple):
    target: Target
    gpu: Gpu | None  # It is None for a CPU.
    batch_size: int = 1

    @classmethod
    def assumed(cls, target: Target, batch_size: int = 1) -> "Estimator":
        """Return the estimator for the GPU and power mode that the target names."""
        return cls(
            target, target.module.gpu(target.power_mode) if target.backend.on_gpu else None, batch_size
        )

    @classmethod
    def found(cls, target: Target, facts: "Facts", batch_size: int = 1) -> "Estimator":
        """If these are the facts of the target's own hardware, they replace what it assumes."""
        assumed = cls.assumed(target, batch_size)
        if (gpu := assumed.gpu) is None or not facts.fits(target):
            return assumed
        if module := module_of(facts.device_tree):
            gpu = module.gpu(facts.power_mode)
        elif facts.gpu:
            architecture = architecture_of(facts.gpu.capability)
            gpu = gpu._replace(name=facts.name, power_mode=facts.power_mode or "", architecture=architecture)
        if facts.gpu:
            gpu = gpu._replace(
                multiprocessors=facts.gpu.multiprocessors or gpu.multiprocessors,
                mhz=facts.gpu.max_mhz or gpu.mhz,
                gb_per_s=facts.gpu.gb_per_s or gpu.gb_per_s,
            )
        return assumed._replace(gpu=gpu)

    def cost(self, precision: str) -> CpuCost | GpuCost:
        if self.gpu is None or self.target.release is None:
            return CpuCost(narrowest=self.target.alignment.get(precision, 1))
        kept, on_gpu = tuple(timings.kept(self._setting(precision))), self.target.dla_core is None
        return GpuCost(
            self.gpu, precision, self.target.release, self.batch_size, kept, judges_structure=on_gpu
        )

    def keep(self, model: Network | onnx.ModelProto, precision: str, ms: float) -> None:
        """A CPU is timed in a moment, so its timings are not worth keeping."""
        if isinstance(cost := self.cost(precision), GpuCost):
            timings.keep(self._setting(precision), cost.table(model), ms)

    @property
    def error(self) -> float | None:
        """Return the median relative error, which is known only for a Jetson's GPU."""
        return (
            fitted().median_error if self.target.module.device_tree and self.target.dla_core is None else None
        )

    def caveat(self, precision: str) -> str:
        """Say what the estimates are for, and how far to trust them."""
        if not isinstance(cost := self.cost(precision), GpuCost):
            return "Latency is estimated for one typical x86 core in INT8, and is only a rough guide."
        text = f"Latency is estimated for the {self.gpu}"
        if cost.timings:
            text += f", corrected by {len(cost.timings)} of your own timings in {precision.upper()}"
        if self.error is None:
            return f"{text}. The model was fitted on Jetsons' GPUs, so its error on this target is not known."
        return (
            f"{text}. On model families that it was not fitted to, half of the estimates are within "
            f"{self.error:.0%} of the published timings, and nine in ten within {fitted().high_error:.0%}."
        )

    def _setting(self, precision: str) -> str:
        target, release = self.target, ".".join(map(str, self.target.release or ()))
        return f"{self.gpu}, {precision}, {target.runtime} {release}" + ", DLA" * (
            target.dla_core is not None
        )
