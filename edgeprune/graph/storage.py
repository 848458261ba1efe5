"""Writes an ONNX file for a target."""

import os
from pathlib import Path

import onnx

from edgeprune.files import atomic
from edgeprune.graph.fitting import check_target
from edgeprune.onnx_file import load
from edgeprune.target import Target


def save(model: onnx.ModelProto, path: str | os.PathLike[str], target: Target) -> None:
    """Write one file, which appears only if the target can take what is read back from it."""
    with atomic(Path(path)) as scratch:
        scratch.write_bytes(model.SerializeToString())
        check_target(load(scratch), target)
