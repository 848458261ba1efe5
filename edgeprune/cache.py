"""Finished work kept between runs, in folders named by a hash of all that went into them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeprune.files import cache_root

MAX_ENTRIES = 20
PARTS = ("pruned", "device")  # Nothing else in the folder is ours to count or clear.


def entry(*ingredients: bytes | str) -> Path:
    """Where the result of these ingredients, and of this very code, is kept. It exists only once it is whole."""
    digest = hashlib.sha256()
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    for part in (*ingredients, *sources):
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return cache_root() / "pruned" / digest.hexdigest()


@contextmanager
def filling(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` if the block finishes. The oldest entries make room."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (inner := Path(scratch) / "entry").mkdir()
        yield inner
        with suppress(OSError):  # Another run got there first.
            inner.rename(path)
    with suppress(OSError):
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_ENTRIES]:
            shutil.rmtree(old)


def sizes() -> dict[Path, int]:
    """Bytes in each part of the cache."""
    folders = (cache_root() / part for part in PARTS)
    return {
        folder: sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) for folder in folders
    }


def clear() -> None:
    for part in PARTS:
        shutil.rmtree(cache_root() / part, ignore_errors=True)
