"""A torch module to ONNX, at exactly the opset asked for."""

import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from edgeprune.errors import InputError
from edgeprune.graph.opsets import convert_opset
from edgeprune.graph.tidy import tidy

if TYPE_CHECKING:
    import torch

_DYNAMO_OPSET = 18  # the oldest that the exporter really writes
_TORCHSCRIPT_OPSET = 17  # has LayerNormalization, which convert_opset takes apart where it must


def export(
    net: "torch.nn.Module", example: Sequence["torch.Tensor"], opset: int, dynamic_batch: bool = False
) -> onnx.ModelProto:
    """`net` in evaluation mode, for inputs shaped like `example`, with any batch size if asked."""
    import torch

    from edgeprune.network import flatten

    modes = {module: module.training for module in net.modules()}
    net.eval()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = net(*example)
            names = {
                "input_names": _names("input", example, len(example)),
                "output_names": _names("output", outputs, len(flatten(outputs))),
            }
            traced = None if dynamic_batch else _trace(net, tuple(example), names)
            model = traced or _compile(net, tuple(example), names, dynamic_batch)
    finally:
        net.train(modes[net])
        for module, training in modes.items():
            module.training = training
    return convert_opset(tidy(model), opset)


def _names(stem: str, structure: Any, count: int) -> list[str]:
    if isinstance(structure, Mapping) and len(structure) == count:
        return [str(key) for key in structure]
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _trace(net: "torch.nn.Module", example: tuple[Any, ...], names: dict[str, Any]) -> onnx.ModelProto | None:
    """The TorchScript exporter's model. It is many times quicker, but knows fewer operators."""
    import torch

    file: Any = io.BytesIO()
    try:
        # Its constant folding would lose the weights' names, from which the layers get theirs.
        torch.onnx.export(
            net,
            example,
            file,
            dynamo=False,
            opset_version=_TORCHSCRIPT_OPSET,
            do_constant_folding=False,
            **names,
        )
    except Exception:  # the other exporter gets its turn, and its failure is the one reported
        return None
    return onnx.load_from_string(file.getvalue())


def _compile(
    net: "torch.nn.Module", example: tuple[Any, ...], names: dict[str, Any], dynamic_batch: bool
) -> onnx.ModelProto:
    import torch

    shapes = None
    if dynamic_batch:
        # torch.export takes a size of 1 for a constant.
        example = tuple(torch.cat([tensor[:1]] * 2) for tensor in example)
        shapes = tuple({0: "batch"} for _ in example)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        program = torch.onnx.export(
            net, example, dynamo=True, opset_version=_DYNAMO_OPSET, dynamic_shapes=shapes,
            optimize=False, verbose=False, **names,
        )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"The model cannot be written as ONNX: {cause} Replace that, or move it out of the model."
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto
