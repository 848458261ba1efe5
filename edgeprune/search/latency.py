"""The latency of candidate networks: predicted by the cost model, and corrected by timing on the target."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from edgeprune.network import Network
from edgeprune.prune import cost
from edgeprune.prune.channels import analyse

# Times networks at the final precision, side by side with the dense one, as shares of its latency.
TimeNetworks = Callable[[Sequence[Network]], list[float]]


class LatencyModel:
    def __init__(self, dense: Network, gpu: bool, dense_ms: float | None, timer: TimeNetworks | None) -> None:
        """With no `dense_ms` and no `timer` there is no device, and every figure is an estimate."""
        self._typical = self.prices = cost.typical_prices(gpu)
        self._timer = timer
        self.dense_ms = dense_ms or self.predict(dense)
        self._work, self._ms = [_work(dense)], [self.dense_ms]
        self.prices = cost.fitted_prices(self._typical, self._work, self._ms)
        self.seconds_per_timing = 0.0

    @property
    def measures(self) -> bool:
        return self._timer is not None

    def predict(self, net: Network, prices: np.ndarray | None = None) -> float:
        return float(_work(net) @ (self.prices if prices is None else prices))

    def measure(self, nets: Sequence[Network]) -> list[float]:
        """Time the networks where that is possible, and learn from it."""
        if self._timer is None or not nets:
            return list(map(self.predict, nets))
        started = time.monotonic()
        latencies = [share * self.dense_ms for share in self._timer(nets)]
        self.seconds_per_timing = (time.monotonic() - started) / len(nets)
        self._work += map(_work, nets)
        self._ms += latencies
        self.prices = cost.fitted_prices(self._typical, self._work, self._ms)
        return latencies


def _work(net: Network) -> np.ndarray:
    return cost.Workload(net, analyse(net)).by_kind()
