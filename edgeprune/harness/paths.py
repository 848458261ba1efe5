"""The files that a run reads and writes, checked before any time is spent on measuring."""

import os
from collections.abc import Iterable
from pathlib import Path

from edgeprune.errors import InputError

PathLike = str | os.PathLike[str]
# Left unnoticed, such a file would pass any limit on size.
LFS_POINTER = b"version https://git-lfs"


def model_file(model: PathLike) -> Path:
    """The file to run: the one named, or the model.onnx of a build folder."""
    path = Path(model)
    if path.is_dir():
        if not (path / "model.onnx").is_file():
            raise InputError(f"{path} has no model.onnx. Give a build folder, an ONNX file or an engine.")
        path /= "model.onnx"
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give a build folder, an ONNX file or an engine.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Export or copy it again.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` first.")
    return path


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuse a report that could not be written, or would overwrite an input or another report."""
    taken = {Path(path).resolve() for path in inputs if path is not None}
    for path in (Path(output).resolve() for output in outputs if output is not None):
        if path in taken:
            raise InputError(f"This run also uses {path}, which would be overwritten. Choose another name.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file. Give the name of a file to write.")
        folder = next(parent for parent in path.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write {path}: {folder} is not a writable folder.")
        taken.add(path)
