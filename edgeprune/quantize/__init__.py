"""INT8 and FP16, written into the ONNX graph in the form that the target's runtime fuses."""

from edgeprune.quantize.compressing import Compressed, compress
from edgeprune.quantize.forms import Rehearsal, apply_ranges, calibrate, check_keep_float, draft

__all__ = [
    "Compressed",
    "Rehearsal",
    "apply_ranges",
    "calibrate",
    "check_keep_float",
    "compress",
    "draft",
]
