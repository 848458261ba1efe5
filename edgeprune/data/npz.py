"""Tables from an .npz file."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from edgeprune.data.tables import Columns, Fields, Table
from edgeprune.data.wording import listing
from edgeprune.errors import InputError


def read_npz(path: Path) -> list[Table]:
    """`x` and `y`; or `x_train`, `y_train` and `x_val`, `y_val` (or `_test`)."""
    try:
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz of plain arrays. Write it with np.savez(path, x=x, y=y)."
        ) from error
    if text := [name for name, a in arrays.items() if name[0] == "y" and a.dtype.kind in "SU"]:
        raise InputError(f"'{text[0]}' in {path} holds text. Replace each class name by its output's number.")

    def part(suffix: str) -> Fields:
        return {m[1]: a for name, a in arrays.items() if (m := re.fullmatch(rf"(x\d*|y){suffix}", name))}

    train, val = part("") or part("_train"), part("_val(?:id)?") or part("_test")
    if not set(train) - {"y"}:
        raise InputError(
            f"{path} holds {listing(arrays) or 'nothing'}, but no 'x'. Name the inputs x, the labels y."
        )
    return [
        Columns({name: one[name] for name in sorted(one, key=lambda n: (len(n), n))})
        for one in (train, val)
        if one
    ]
