"""Work kept between runs, in files named by a hash of all that went into it."""

import hashlib
import json
import os
import shutil
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from edgeprune.files import atomic, cache_root

MAX_BYTES = 5 << 30
PARTS = ("stages", "device")  # Nothing else in the folder is ours to count or clear.

Ingredient = bytes | str | float | None


class Entry(NamedTuple):
    facts: Any  # Anything that JSON holds.
    blob: bytes = b""


class Shelf:
    """The entries that follow from some ingredients and from this very code. `Shelf(None)` keeps nothing."""

    def __init__(self, key: str | None) -> None:
        self._key = key

    def within(self, *ingredients: Ingredient) -> "Shelf":
        return Shelf(self._key and digest(self._key, *ingredients))

    def get(self, name: str) -> Entry | None:
        if not self._key:
            return None
        try:
            with self._path(name).open("rb") as file:
                (facts, checksum), blob = json.loads(file.readline()), file.read()
            self._path(name).touch()
        except (OSError, ValueError, TypeError):  # A power cut can leave a file empty, though it was renamed.
            return None
        return Entry(facts, blob) if zlib.crc32(blob) == checksum else None

    def put(self, name: str, entry: Entry) -> None:
        if self._key:
            _make_room(len(entry.blob))
            with atomic(self._path(name)) as scratch, scratch.open("wb") as file:
                file.writelines(
                    [json.dumps([entry.facts, zlib.crc32(entry.blob)]).encode(), b"\n", entry.blob]
                )

    def drop(self, name: str) -> None:
        if self._key:
            self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return cache_root() / "stages" / digest(_code(), self._key, name)


def digest(*ingredients: Ingredient) -> str:
    parts = (part if isinstance(part, bytes) else repr(part).encode() for part in ingredients)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def sizes() -> dict[Path, int]:
    """Bytes in each part of the cache."""
    folders = (cache_root() / part for part in PARTS)
    return {
        folder: sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) for folder in folders
    }


def clear() -> None:
    for part in PARTS:
        shutil.rmtree(cache_root() / part, ignore_errors=True)


@cache
def _code() -> str:
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _make_room(needed: int) -> None:
    """The entries used longest ago go first."""
    with suppress(FileNotFoundError):  # Another run may be doing the same.
        for entry in sorted(os.scandir(cache_root() / "stages"), key=lambda one: -one.stat().st_mtime):
            needed += entry.stat().st_size
            if needed > MAX_BYTES:
                os.unlink(entry)
