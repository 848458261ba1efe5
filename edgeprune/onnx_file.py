"""Reads an ONNX file, and states the limit on a model's size."""

import os
from pathlib import Path
from typing import Annotated

import onnx
from google.protobuf.message import DecodeError

from edgeprune.cache import as_bytes
from edgeprune.errors import InputError, similar_file

StoredOnnx = Annotated[
    onnx.ModelProto, as_bytes(onnx.ModelProto.SerializeToString, onnx.ModelProto.FromString)
]


def check_size(what: object, size_bytes: int) -> None:
    if size_bytes > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"{what} has {size_bytes / 2**30:.1f} GiB of weights, over the 2 GiB that one ONNX file can hold. "
            "Compress its parts one at a time."
        )


def load(path: str | os.PathLike[str], external: bool = True) -> onnx.ModelProto:
    """The model in that file and, if `external`, any weights that are stored beside it."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.{similar_file(path)}")
    try:
        check_size(path, path.stat().st_size)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if external:
            check_size(path, path.stat().st_size + _external_bytes(model))
            onnx.load_external_data_for_model(model, str(path.parent))
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or is cut short. Export or copy it again.") from error
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} cannot be read: {error} If its weights are in a second file, keep the two together."
        ) from error
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph. Export or copy it again.")
    return model


def _external_bytes(model: onnx.ModelProto) -> int:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return sum(int(entry.value) for entry in entries if entry.key == "length")
