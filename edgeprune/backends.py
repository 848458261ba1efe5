"""What sets each runtime apart. Other modules ask a backend for a trait, and never for the runtime's name."""

from typing import NamedTuple


class Backend(NamedTuple):
    # The ONNX file is compiled on the device before it can run, which can take many minutes.
    builds_engines: bool
    on_gpu: bool
    # Activations are signed with a zero point of 0. Otherwise they are unsigned and asymmetric.
    symmetric: bool
    # A kernel is fused only with Q/DQ on both sides and an int32 bias, so INT8 must span whole regions of the
    # graph. Otherwise Q/DQ on a layer's inputs is enough, and the runtime fuses whatever follows the layer.
    integer_regions: bool


ONNX_RUNTIME = Backend(builds_engines=False, on_gpu=False, symmetric=False, integer_regions=True)
TENSORRT = Backend(builds_engines=True, on_gpu=True, symmetric=True, integer_regions=False)

BY_RUNTIME = {"onnxruntime": ONNX_RUNTIME, "tensorrt": TENSORRT, "tensorrt-rtx": TENSORRT}
