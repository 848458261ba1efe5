"""Fitting a model to the opset and operators that a target's runtime has, and checking that it fits."""

import onnx
import onnx_ir as ir

from edgeprune.errors import InputError
from edgeprune.graph.edit import constant, pack, unpack
from edgeprune.graph.lowering import LOWERINGS, lower
from edgeprune.graph.opsets import convert_opset, ir_version, opset_of
from edgeprune.target import Target


def fit_target(proto: onnx.ModelProto, target: Target) -> onnx.ModelProto:
    """The same function, in the target's opset and operators. InputError if there is no such form."""
    if (opset_of(proto), proto.ir_version) != (target.opset, ir_version(target.opset)):
        proto = convert_opset(proto, target.opset)
    model = unpack(proto)
    for node in list(model.graph.all_nodes()):
        if node.op_type in LOWERINGS and not target.allows(node.op_type):
            lower(node, target.opset)
    fitted = pack(model)
    check_target(fitted, target)
    return fitted


def check_target(proto: onnx.ModelProto, target: Target) -> None:
    """Raise an InputError with the reason if the target's runtime would refuse the model."""
    if opset_of(proto) > target.opset or proto.ir_version > ir_version(target.opset):
        raise InputError(
            f"The model has opset {opset_of(proto)} and IR version {proto.ir_version}, but {target.name} "
            f"takes at most {target.opset} and {ir_version(target.opset)}. Build it for that target."
        )
    if target.release is None:
        return
    runtime = f"TensorRT {target.tensorrt_version}" if target.tensorrt_version else "TensorRT-RTX"
    nodes = list(ir.from_proto(proto).graph.all_nodes())
    if missing := sorted({node.op_type for node in nodes if not target.allows(node.op_type)}):
        raise InputError(
            f"{runtime} on {target.name} has no {', '.join(missing)}. Replace that in the model, "
            "move it into your own pre- or post-processing, or build for a newer TensorRT."
        )
    for node in nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and (
            fault := _quantizer_fault(node, target)
        ):
            raise InputError(
                f"{runtime} on {target.name} refuses '{node.name}': {fault}. "
                "Build from the float model, so that it is quantized for this target."
            )


def _quantizer_fault(node: ir.Node, target: Target) -> str | None:
    scale, zero = constant(node, 1), constant(node, 2)
    if "int8" not in target.precisions:
        return "it has no INT8"
    if zero is None or zero.dtype != "int8" or zero.any():
        return "quantization must be signed 8-bit with a zero point of 0"
    return None if scale is not None and (scale > 0).all() else "scales must be constants above zero"
