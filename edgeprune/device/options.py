"""What the agent is told about the target, and about an ONNX file that it cannot read for itself."""

from pathlib import Path
from typing import TYPE_CHECKING

from edgeprune.agent.wire import Json
from edgeprune.errors import InputError
from edgeprune.target import Target

if TYPE_CHECKING:
    import onnx

# A weakly typed FP16 model is an FP32 graph, so its file says here what it is meant to run in.
PRECISION_KEY = "edgeprune.precision"
_NORMALIZATION = ("Pow", "ReduceMean", "Add", "Sqrt", "Div")


def run_settings(target: Target) -> Json:
    return target.model_dump(include={"runtime", "threads", "dla_core", "sparsity", "workspace_mb"})


def build_options(path: Path, target: Target, batch_size: int) -> Json:
    from onnx import TensorProto

    model = read_onnx(path)
    fp16_in_graph = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    stated = {entry.key: entry.value for entry in model.metadata_props}.get(PRECISION_KEY, "fp32")
    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    precision = "int8" if quantized else "fp16" if fp16_in_graph or stated != "fp32" else "fp32"
    if quantized and "int8" not in target.precisions:
        raise InputError(f"{path} is INT8, which {target.name} cannot run. Build it with --precision fp16.")
    return {
        **run_settings(target),
        "batch_size": batch_size,
        "precision": precision,
        "fp16_in_graph": fp16_in_graph,
        "fp32_layers": _normalization_steps(model.graph),
    }


def read_onnx(path: Path) -> "onnx.ModelProto":
    """The model, which must be whole in its one file if it is to be copied or known by its hash."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX file, or is cut short. Export or copy it again.") from error
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise InputError(
            f"{path} keeps its weights in another file. Join them with onnx.save(onnx.load(OLD), NEW)."
        )
    return model


def _normalization_steps(graph: "onnx.GraphProto") -> list[str]:
    """The nodes of each spelt-out LayerNorm, whose squares overflow FP16 once a deviation passes 256."""
    producers = {output: node for node in graph.node for output in node.output}
    chains = [[node] for node in graph.node if node.op_type == _NORMALIZATION[-1]]
    for op_type in reversed(_NORMALIZATION[:-1]):
        chains = [
            [producers[name], *chain]
            for chain in chains
            for name in chain[0].input
            if name in producers and producers[name].op_type == op_type
        ]
    return sorted({node.name for chain in chains for node in chain})
