"""Every CUDA call that the agent makes, through pycuda."""

import atexit
import functools
from typing import Any, Callable, List, Sequence, Tuple

import numpy as np
import pycuda.driver as driver

from .wire import Json


def describe_gpu() -> Json:
    driver.init()
    device = driver.Device(0)
    return {
        "name": device.name(),
        "capability": device.compute_capability(),
        "memory_mb": device.total_memory() // 10**6,
        "pci_bus_id": device.pci_bus_id(),
    }


@functools.lru_cache(maxsize=None)
def activate() -> None:
    """Make current the primary context, which is the one that TensorRT uses."""
    driver.init()
    context = driver.Device(0).retain_primary_context()
    context.push()
    atexit.register(context.pop)


class Buffer:
    """One tensor, in page-locked host memory and on the GPU."""

    def __init__(self, shape: Tuple[int, ...], dtype: str) -> None:
        self.host = driver.pagelocked_empty(shape, np.dtype(dtype))
        self.device = driver.mem_alloc(max(1, self.host.nbytes))


class Pipeline:
    """Copy in, compute, copy out, on a stream of its own with an event between the steps."""

    def __init__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._stream = driver.Stream()
        self._events: List[Any] = [driver.Event() for _ in range(4)]

    def run(self, enqueue: Callable[[int], None]) -> Tuple[float, float]:
        """Milliseconds on the GPU's clock: of what `enqueue` puts on the stream, and of the whole."""
        stream = self._stream
        started, copied_in, computed, copied_out = self._events
        started.record(stream)
        for buffer in self._inputs:
            driver.memcpy_htod_async(buffer.device, buffer.host, stream)
        copied_in.record(stream)
        enqueue(stream.handle)
        computed.record(stream)
        for buffer in self._outputs:
            driver.memcpy_dtoh_async(buffer.host, buffer.device, stream)
        copied_out.record(stream)
        stream.synchronize()
        return copied_in.time_till(computed), started.time_till(copied_out)
