"""Where torch's work runs on the host, at what precision, and in what batches."""

import ctypes
import math
import platform
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from edgeprune.data import Arrays, Run
from edgeprune.network.core import Network, clone, flatten

MAX_BATCH_VALUES = 1 << 28  # Activations in one training batch.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type that this device computes natively, else float32. Emulated bf16 is slower than FP32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast() -> torch.autocast:
    dtype = fast_dtype(best_device())
    return torch.autocast(best_device().type, dtype, enabled=dtype != torch.float32)


def reuse_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and training then spends its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 28)


def placed(net: Network) -> Network:
    """A copy on the best device, in the memory layout that its convolutions are quickest in."""
    net = clone(net).to(best_device())
    for parameter in net.parameters():
        parameter.data = _laid_out(parameter.data)
    return net


def to_tensors(arrays: Sequence[np.ndarray]) -> tuple[Tensor, ...]:
    return tuple(_laid_out(torch.from_numpy(array).to(best_device())) for array in arrays)


def _laid_out(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def runner(net: Network) -> Run:
    """The network as a function of arrays, at training precision."""
    net = placed(net)

    @torch.no_grad()
    def run(arrays: Arrays) -> Arrays:
        with autocast():
            return [output.float().cpu().numpy() for output in flatten(net(*to_tensors(arrays)))]

    return run


def batch_size_for(net: Network) -> int:
    values = sum(
        math.prod(node.meta.get("shape", ())) for node in net.graph.nodes if node.op == "call_function"
    )
    return max(2, min(64 if best_device().type == "cuda" else 32, MAX_BATCH_VALUES // values))
