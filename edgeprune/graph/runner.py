"""Running a model on this machine, with ONNX Runtime."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from edgeprune.errors import StageError
from edgeprune.graph.layout import batch_axes, batch_first

MAX_CALLS = 8  # At once, each with its own activations in memory.

Arrays = Sequence[np.ndarray]


class Runner:
    """A model as a function of arrays, for any batch length. TensorRT's Q/DQ form is simulated in float."""

    def __init__(
        self,
        model: onnx.ModelProto,
        threads: int | None = None,
        keeps_memory: bool = True,
        native: bool = False,
    ):
        """A runner that keeps its memory between calls is quicker, and holds its peak for as long as it lives.

        A `native` model was quantized for this very CPU. Any other's 8-bit sums are kept exact, at over twice the time.
        """
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = keeps_memory
        options.log_severity_level = 4
        threads = threads or int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0)
        options.intra_op_num_threads, self._calls = threads, min(threads or os.cpu_count() or 1, MAX_CALLS)
        # Idle threads that spin would take the cores from whatever runs between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if _has_signed_quantizers(model):
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        elif not native and _sums_saturate():
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise StageError(f"ONNX Runtime cannot load the model: {error}") from error
        inputs, self.axes = self._session.get_inputs(), batch_axes(model)
        self.shapes = {entry.name: entry.shape for entry in inputs}
        first = inputs[0].shape[0] if inputs[0].shape else None
        self.batch_size: int | None = first if isinstance(first, int) and first > 0 else None

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs with the batch first, wherever the model has it."""
        step = self.batch_size or len(inputs[0])
        if step == len(inputs[0]):
            return batch_first(self.run(inputs), self.axes, step)
        with ThreadPoolExecutor(self._calls) as pool:  # One small call cannot keep all of its threads busy.
            return in_batches(self.run, step, self.axes, inputs, pool.map)

    def fill(self, array: np.ndarray) -> np.ndarray:
        """A short batch made up to the model's length."""
        return _filled(array, self.batch_size or len(array))

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """One call of the model, on exactly these arrays."""
        fed = dict(zip(self.shapes, inputs, strict=True))
        try:
            outputs = zip(self._session.get_outputs(), self._session.run(None, fed), strict=True)
        except Exception as error:
            raise StageError(f"ONNX Runtime cannot run the model: {error}") from error
        # For an input that is also an output, ONNX Runtime 1.22 and 1.23 return memory that they do not keep alive.
        return [np.array(fed[entry.name]) if entry.name in fed else array for entry, array in outputs]


def in_batches(
    run: Callable[[Arrays], Arrays],
    step: int,
    axes: Sequence[int | None],
    inputs: Arrays,
    each: Callable = map,
) -> list[np.ndarray]:
    """Any number of samples through a function of exactly `step`, whose outputs have the batch on `axes`."""
    total = len(inputs[0])
    starts = range(0, total, step)
    chunks = ([_filled(array[start : start + step], step) for array in inputs] for start in starts)
    results = [batch_first(outputs, axes, step) for outputs in each(run, chunks)]
    outputs = [np.concatenate(parts) for parts in zip(*results, strict=True)]
    return [output[:total] if len(output) == len(starts) * step else output for output in outputs]


def _filled(array: np.ndarray, length: int) -> np.ndarray:
    return np.resize(array, (length, *array.shape[1:]))


@cache
def _sums_saturate() -> bool:
    """Tell whether this CPU adds pairs of 8-bit products in 16 bits, as x86 does without VNNI."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> sums (uint8[8, 64] a, int8[64, 16] b) => (int32[8, 16] c) '
        "{ c = MatMulInteger(a, b) }"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"a": np.full((8, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())


def _has_signed_quantizers(model: onnx.ModelProto) -> bool:
    signed = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    return any(node.op_type == "QuantizeLinear" and node.input[-1] in signed for node in model.graph.node)
