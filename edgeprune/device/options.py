"""What the agent is told about the target, and about an ONNX file that it cannot read for itself."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from edgeprune.agent.wire import Json
from edgeprune.errors import InputError
from edgeprune.target import FP32_NODES_KEY, PRECISION_KEY, Target

if TYPE_CHECKING:
    import onnx


def run_settings(target: Target) -> Json:
    return target.model_dump(include={"runtime", "threads", "dla_core", "sparsity", "workspace_mb"})


def build_options(path: Path, target: Target, batch_size: int) -> Json:
    from onnx import TensorProto

    model = read_onnx(path)
    fp16_in_graph = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    stated = metadata.get(PRECISION_KEY, "fp32")
    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    precision = "int8" if quantized else "fp16" if fp16_in_graph or stated != "fp32" else "fp32"
    if quantized and "int8" not in target.precisions:
        raise InputError(f"{path} is INT8, which {target.name} cannot run. Build it with --precision fp16.")
    return {
        **run_settings(target),
        "batch_size": batch_size,
        "precision": precision,
        "fp16_in_graph": fp16_in_graph,
        "fp32_layers": json.loads(metadata.get(FP32_NODES_KEY, "[]")),
    }


def read_onnx(path: Path) -> "onnx.ModelProto":
    """The model, which must be whole in its one file if it is to be copied or known by its hash."""
    import onnx

    from edgeprune.onnx_file import load

    model = load(path, external=False)
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise InputError(
            f"{path} keeps its weights in another file. Join them with onnx.save(onnx.load(OLD), NEW)."
        )
    return model
