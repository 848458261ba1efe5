"""The quick clean-up that gives every model one form, whichever exporter wrote it."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeprune.batch_norm import affine
from edgeprune.graph import layers
from edgeprune.graph.edit import attribute, constant, only_reader, operand, pack, replace, settle, unpack


def tidy(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same function with layers named, constants folded and BatchNorm merged into the layers."""
    # Importing onnxscript takes a second, which reading or running a model should not cost.
    from onnxscript.optimizer import fold_constants_ir

    model = unpack(proto)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    layers.name_layers(model.graph)
    fold_constants_ir(model, onnx_shape_inference=True, should_fold=_transposes_a_weight)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
    settle(model)
    for node in model.graph:
        if node.op_type == "BatchNormalization":
            _merge_batch_norm(node)
    return pack(model)


def flush_denormals(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """Zero the layers' weights that are so small that they, or their products, stall a CPU; count them."""
    model, flushed = unpack(proto), 0
    for layer in filter(layers.is_layer, model.graph):
        for value in layer.inputs[1:]:
            if value is None or value.const_value is None or value.dtype != ir.DataType.FLOAT:
                continue
            values = value.const_value.numpy()
            if (tiny := (np.abs(values) < 1e-30) & (values != 0)).any():
                value.const_value = ir.tensor(np.where(tiny, np.float32(0), values))
                flushed += int(tiny.sum())
    return (pack(model) if flushed else proto), flushed


def _transposes_a_weight(node: ir.Node) -> bool | None:
    """True to fold a node whatever its size; None leaves the choice to the folder."""
    return True if node.op_type == "Transpose" else None


def batch_norm_terms(norm: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """What a BatchNormalization multiplies each channel by and then adds, if that is fixed."""
    gain, shift, mean, variance = (constant(norm, index) for index in range(1, 5))
    if gain is None or shift is None or mean is None or variance is None or len(norm.outputs) > 1:
        return None
    return affine(gain, shift, mean, variance, attribute(norm, "epsilon", 1e-5))


def _merge_batch_norm(norm: ir.Node) -> None:
    source = operand(norm, 0)
    layer = source.producer()
    if layer and only_reader(source) and layers.has_plain_bias(layer) and (terms := batch_norm_terms(norm)):
        layers.scale_outputs(layer, *terms)
        replace(norm, source)
