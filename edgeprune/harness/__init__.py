"""Latency, memory and accuracy of model files on a device, and the gate built on them. No torch here."""

from edgeprune.harness.measurement import Latency, Measurement, latency_ratio
from edgeprune.harness.rounds import measure
from edgeprune.harness.statistics import Estimate

__all__ = ["Estimate", "Latency", "Measurement", "latency_ratio", "measure"]
