"""Moving a model to another opset. ONNX's converter goes up; going down it lacks the common operators."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from edgeprune.errors import InputError
from edgeprune.graph.edit import (
    add,
    attribute,
    constant,
    dims,
    operand,
    pack,
    replace,
    set_attributes,
    set_input,
    settle,
    unpack,
)
from edgeprune.graph.lowering import LOWERINGS, lower


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def ir_version(opset: int) -> int:
    """The IR version that came out with an opset: older tools refuse a later one."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def convert_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset_of(proto) < opset:
        try:
            proto = version_converter.convert_version(proto, opset)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(
                f"The model cannot be moved from opset {opset_of(proto)} to {opset}: {error}. "
                f"Export it again at opset {opset}."
            ) from error
    model, present = unpack(proto), opset_of(proto)
    if present > opset:
        for node in list(model.graph.all_nodes()):
            if node.op_type in LOWERINGS and not onnx.defs.has(node.op_type, opset):
                lower(node, opset)
            elif not node.domain:
                _restate(node, present, opset)
        settle(model)
        for node in model.graph.all_nodes():
            _drop_newer_defaults(node, present, opset)
    used = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    model.opset_imports[""], model.ir_version = opset, ir_version(opset)
    return pack(model)


def _restate(node: ir.Node, present: int, opset: int) -> None:
    """Say in the older way what an operator has since come to say differently."""
    kind, shape = node.op_type, dims(operand(node, 0)) if node.inputs and node.inputs[0] else []
    if kind.startswith("Reduce") and kind != "ReduceSum" and opset < 18:
        if (axes := constant(node, 1)) is not None and axes.size:
            set_attributes(node, axes=axes.tolist())
            node.resize_inputs(1)
            node.attributes.pop("noop_with_empty_axes", None)
    elif kind == "Split" and opset < 18 and (parts := attribute(node, "num_outputs")):
        if shape and (size := shape[attribute(node, "axis", 0)]) % parts:
            step = -(-size // parts)
            set_input(node, 1, np.array([step] * (parts - 1) + [size - step * (parts - 1)]))
        del node.attributes["num_outputs"]
    elif kind == "Reshape" and opset < 14:
        if (sizes := constant(node, 1)) is None or sizes.all():
            node.attributes.pop("allowzero", None)
    elif kind == "Shape" and opset < 15 and node.attributes:
        start, end = attribute(node, "start", 0), attribute(node, "end", np.iinfo(np.int32).max)
        whole = add(node, "Shape", node.inputs[0])
        replace(node, add(node, "Slice", whole, np.array([start]), np.array([end])))
    elif kind == "GridSample" and opset < 20 <= present:
        mode = attribute(node, "mode", "linear")
        set_attributes(node, mode=mode if mode == "nearest" else f"bi{mode}")
    elif kind == "RoiAlign" and opset < 16 <= present:
        # Before 16 there was one mode, and it is not the later default.
        mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
        if mode != "output_half_pixel":
            raise _too_new(node, "aligned boxes", opset)
        del node.attributes["coordinate_transformation_mode"]


def _drop_newer_defaults(node: ir.Node, present: int, opset: int) -> None:
    if node.domain:
        return
    if not onnx.defs.has(node.op_type, opset):
        raise _too_new(node, "that operator", opset)
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, present))
    if len(node.inputs) > old.max_input:
        raise _too_new(node, f"{len(node.inputs)} inputs", opset)
    for name in set(node.attributes) - set(old.attributes):
        default = new.attributes[name].default_value
        value = attribute(node, name)
        unit_dilation = name == "dilations" and set(value) == {1}
        if not unit_dilation and not (
            default.type and ir.serde.deserialize_attribute(default).value == value
        ):
            raise _too_new(node, f"{name}={value}", opset)
        del node.attributes[name]


def _too_new(node: ir.Node, feature: str, opset: int) -> InputError:
    return InputError(
        f"The model has a {node.op_type} ('{node.name}'), and opset {opset} cannot express {feature}. "
        "Replace that operation, or build for a target with a newer runtime."
    )
