"""A test double of pycuda.driver. Work on a stream happens only at `synchronize`, on a made-up clock."""

import os

import numpy as np

_COPY_MS = 0.25
_contexts, _streams, _memory = [], {}, {}


def init():
    if "DOUBLE_CAPABILITY" not in os.environ:
        raise RuntimeError("cuInit failed: no CUDA-capable device is detected")


class Context:
    def push(self):
        _contexts.append(self)

    def pop(self):
        _contexts.pop()


class Device:
    def __init__(self, index):
        assert index == 0

    def name(self):
        return "GPU double"

    def compute_capability(self):
        return tuple(map(int, os.environ["DOUBLE_CAPABILITY"].split(".")))

    def total_memory(self):
        return 8 << 30

    def pci_bus_id(self):
        return "none"

    def retain_primary_context(self):
        return Context()


class DeviceAllocation:
    def __int__(self):
        return id(self)

    def __del__(self):
        del _memory[id(self)]


class Stream:
    handle = property(id)

    def __init__(self):
        self._pending, self._clock_ms = [], 0.0
        _streams[self.handle] = self

    def _add(self, ms, work):
        self._pending.append((ms, work))

    def synchronize(self):
        for ms, work in self._pending:
            self._clock_ms += ms
            work()
        self._pending = []


class Event:
    def record(self, stream):
        self._ms = None
        stream._add(0, lambda: setattr(self, "_ms", stream._clock_ms))

    def time_till(self, other):
        return other._ms - self._ms


def pagelocked_empty(shape, dtype):
    return np.full(shape, np.nan, dtype)


def mem_alloc(size):
    assert _contexts, "no CUDA context is current"
    allocation = DeviceAllocation()
    _memory[int(allocation)] = np.zeros(size, np.uint8)
    return allocation


def memcpy_htod_async(device, host, stream):
    stream._add(_COPY_MS, lambda: np.copyto(_memory[int(device)], host.reshape(-1).view(np.uint8)))


def memcpy_dtoh_async(host, device, stream):
    stream._add(_COPY_MS, lambda: np.copyto(host.reshape(-1).view(np.uint8), _memory[int(device)]))
