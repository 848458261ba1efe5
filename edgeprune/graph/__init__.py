"""ONNX models: export, simplify, fit to a target, run and compare. No function changes its input."""

from edgeprune.graph.exporting import export
from edgeprune.graph.fitting import check_target, fit_target
from edgeprune.graph.layers import count
from edgeprune.graph.parity import check_parity
from edgeprune.graph.runner import Arrays, Runner
from edgeprune.graph.simplifying import simplify
from edgeprune.graph.storage import save
from edgeprune.onnx_file import load

__all__ = [
    "Arrays",
    "Runner",
    "check_parity",
    "check_target",
    "count",
    "export",
    "fit_target",
    "load",
    "save",
    "simplify",
]
