"""The latency of candidate networks: predicted by the cost model, and corrected by timings on the target."""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from edgeprune.network import Network
from edgeprune.prune import cost
from edgeprune.prune.channels import analyse

# It times networks at the final precision, beside the dense one, and returns their speed-ups over that.
Timer = Callable[[Sequence[Network]], list[float]]


class LatencyModel:
    def __init__(
        self, dense: Network, gpu: bool, dense_ms: float | None = None, timer: Timer | None = None
    ) -> None:
        """With no `dense_ms` and no `timer`, every figure is an estimate from typical coefficients."""
        self._typical = self.coefficients = cost.typical_coefficients(gpu)
        self._timer, self._work, self._ms = timer, list[np.ndarray](), list[float]()
        self.dense_ms = dense_ms or self.predict(dense)
        self.observe(dense, 1)

    @property
    def measures(self) -> bool:
        return self._timer is not None

    def frozen(self) -> "LatencyModel":
        """Return a model whose predictions later timings will not change."""
        return copy.copy(self)

    def predict(self, net: Network) -> float:
        return float(_work(net) @ self.coefficients)

    def observe(self, net: Network, speedup: float) -> None:
        self._work.append(_work(net))
        self._ms.append(self.dense_ms / speedup)
        self.coefficients = cost.fitted_coefficients(self._typical, self._work, self._ms)

    def speedups(self, nets: Sequence[Network]) -> list[float]:
        """Time the networks and learn from that, or with no timer predict them."""
        if self._timer is None:
            return [self.dense_ms / self.predict(net) for net in nets]
        for net, speedup in zip(nets, speedups := self._timer(nets), strict=True):
            self.observe(net, speedup)
        return speedups


def _work(net: Network) -> np.ndarray:
    return cost.Workload(net, analyse(net)).by_kind()
