"""A model loaded on the device, in a process of its own."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from edgeprune import progress
from edgeprune.agent.tensors import Input, pack, unpack
from edgeprune.agent.wire import Json
from edgeprune.device.process import AgentProcess
from edgeprune.errors import DeviceError, InputError

MESSAGE_BYTES = 8 << 20


class Timing(BaseModel):
    """Power and energy are None where there is no sensor, or the runs ended before its first reading."""

    compute_ms: list[float]
    total_ms: list[float]
    power_w: float | None = None
    energy_mj: float | None = None


class LayerTime(BaseModel):
    name: str
    op: str
    precision: str
    ms: float


class Session:
    def __init__(self, agent: AgentProcess, opened: Json, timing_only: bool = False) -> None:
        self._agent, self._timing_only = agent, timing_only
        self.cuda_graph: bool = opened["cuda_graph"]
        self._memory_bytes: int = opened["memory_bytes"]
        self.inputs = [Input(name, tuple(shape), dtype) for name, shape, dtype in opened["inputs"]]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for any number of samples, which are streamed and never stored on the device."""
        if self._timing_only:
            raise InputError(
                "A float model in INT8 has made-up scales, so it can be timed but not scored. "
                "Calibrate it with edgeprune build --ratio 0 --precision int8."
            )
        self._check_shapes(arrays)
        batch_size = self.inputs[0].shape[0]
        step = batch_size * max(1, MESSAGE_BYTES // sum(array[:batch_size].nbytes for array in arrays))
        results = []
        for start in range(0, len(arrays[0]), step):
            cut = [array[start : start + step] for array in arrays]
            blocks = [
                pack(np.ascontiguousarray(part, each.dtype))
                for each, part in zip(self.inputs, cut, strict=True)
            ]
            results.append([unpack(block) for block in self._agent.call("run", *blocks)])
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def time(self, runs: int, interval_ms: float = 0) -> Timing:
        """Time `runs` inferences, back to back or one every `interval_ms`."""
        paced_s = runs * interval_ms / 1000
        return Timing(**self._agent.call("time", expected_s=paced_s, runs=runs, interval_ms=interval_ms))

    def memory_bytes(self) -> int:
        """The most that loading and running the model takes, without Python and the runtime's libraries."""
        return self._memory_bytes

    def profile(self) -> list[LayerTime]:
        """Return each layer's time. A profiler that fails, or even crashes, costs only these figures."""
        try:
            return [LayerTime(**layer) for layer in self._agent.call("profile")]
        except DeviceError as error:
            progress.say(f"There are no times by layer. {error}")
            return []

    def _check_shapes(self, arrays: Sequence[np.ndarray]) -> None:
        wanted = [each.shape[1:] for each in self.inputs]
        given = [array.shape[1:] for array in arrays]
        if given != wanted:
            raise InputError(f"The model takes samples of shape {wanted}, and the data has {given}.")
        if len({len(array) for array in arrays}) != 1 or not len(arrays[0]):
            raise InputError("Every input needs the same number of samples, and at least one.")
