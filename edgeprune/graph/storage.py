"""ONNX files."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from edgeprune.errors import InputError
from edgeprune.files import atomic
from edgeprune.graph.fitting import check_target
from edgeprune.target import Target


def load(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model in that file, with any weights that are stored beside it."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if path.stat().st_size + _external_bytes(model) > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError(f"{path} is over the 2 GiB that one ONNX file can hold. Use a smaller model.")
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


def save(model: onnx.ModelProto, path: str | os.PathLike[str], target: Target) -> None:
    """Write one file, which appears only if the target can take what is read back from it."""
    with atomic(Path(path)) as scratch:
        scratch.write_bytes(model.SerializeToString())
        check_target(load(scratch), target)


def _external_bytes(model: onnx.ModelProto) -> int:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return sum(int(entry.value) for entry in entries if entry.key == "length")
