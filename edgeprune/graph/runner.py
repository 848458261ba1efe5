"""Running a model on this machine, with ONNX Runtime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort

from edgeprune.errors import StageError

Arrays = Sequence[np.ndarray]


class Runner:
    """A model as a function of arrays, for any batch length. TensorRT's Q/DQ form is simulated in float."""

    def __init__(self, model: onnx.ModelProto, threads: int | None = None):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or int(
            os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0
        )
        # Idle threads that spin would take the cores from whatever runs between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # An x86 host without VNNI would saturate on 8-bit weights that are meant for another CPU.
        exact = "disable_quant_qdq" if _has_signed_quantizers(model) else "x64quantprecision"
        options.add_session_config_entry(f"session.{exact}", "1")
        try:
            self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise StageError(f"ONNX Runtime cannot load the model: {error}") from error
        inputs = self._session.get_inputs()
        self.shapes = {entry.name: entry.shape for entry in inputs}
        first = inputs[0].shape[0] if inputs[0].shape else None
        self.batch_size: int | None = first if isinstance(first, int) and first > 0 else None

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        total, step = len(inputs[0]), self.batch_size
        if step is None or step == total:
            return self.run(inputs)
        starts = range(0, total, step)
        chunks = ([self.fill(array[start : start + step]) for array in inputs] for start in starts)
        with ThreadPoolExecutor(2) as pool:  # One small call cannot keep all of its threads busy.
            results = list(pool.map(self.run, chunks))
        outputs = [np.concatenate(parts) for parts in zip(*results, strict=True)]
        return [output[:total] if len(output) == len(starts) * step else output for output in outputs]

    def fill(self, array: np.ndarray) -> np.ndarray:
        """A short batch made up to the model's length, by repeating it."""
        return np.resize(array, (self.batch_size or len(array), *array.shape[1:]))

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """One call of the model, on exactly these arrays."""
        try:
            outputs = self._session.run(None, dict(zip(self.shapes, inputs, strict=True)))
        except Exception as error:
            raise StageError(f"ONNX Runtime cannot run the model: {error}") from error
        return [np.atleast_1d(output) for output in outputs]


def _has_signed_quantizers(model: onnx.ModelProto) -> bool:
    signed = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    return any(node.op_type == "QuantizeLinear" and node.input[-1] in signed for node in model.graph.node)
