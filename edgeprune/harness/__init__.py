"""Latency, memory and accuracy of model files on a device, and the gate built on them. No torch here."""

from edgeprune.harness.benchmark import bench
from edgeprune.harness.gating import gate
from edgeprune.harness.measurement import Latency, Measurement, latency_ratio
from edgeprune.harness.results import BenchResult, GateResult
from edgeprune.harness.rounds import measure
from edgeprune.harness.statistics import Estimate

__all__ = [
    "BenchResult",
    "Estimate",
    "GateResult",
    "Latency",
    "Measurement",
    "bench",
    "gate",
    "latency_ratio",
    "measure",
]
