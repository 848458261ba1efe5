"""INT8 and FP16, written into the ONNX graph in the form that the target's runtime fuses."""

from edgeprune.quantize.compressing import Compressed, compress
from edgeprune.quantize.forms import apply_ranges, calibrate, check_keep_float, check_precision, draft

__all__ = [
    "Compressed",
    "apply_ranges",
    "calibrate",
    "check_keep_float",
    "check_precision",
    "compress",
    "draft",
]
