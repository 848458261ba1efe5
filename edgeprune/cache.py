"""Results kept between runs, in files named by a hash of all that went into them."""

import hashlib
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema

from edgeprune.files import atomic, cache_root

MAX_BYTES = 5 << 30
PARTS = ("stages", "device")  # Nothing else in the folder is ours to count or clear.

KeyPart = bytes | str | float | None
Value = TypeVar("Value")


def as_bytes(dump: Callable[[Any], bytes], load: Callable[[bytes], Any]) -> GetPydanticSchema:
    """Annotate a type that JSON cannot hold. Its bytes follow the JSON in the file, so nothing is pickled."""

    def write(value: Any, info: Any) -> int:
        info.context["blobs"].append(dump(value))
        return len(info.context["blobs"]) - 1

    schema = core_schema.with_info_plain_validator_function(
        lambda index, info: load(info.context["blobs"][index]),
        serialization=core_schema.plain_serializer_function_ser_schema(write, info_arg=True),
    )
    return GetPydanticSchema(lambda *_: schema)


class Cache:
    """Holds the values that follow from one key and from this very code. `Cache(None)` keeps nothing."""

    def __init__(self, key: str | None) -> None:
        self._key = key

    def within(self, *parts: KeyPart) -> "Cache":
        return Cache(self._key and digest(self._key, *parts))

    def call(self, kind: Any, make: Callable[[], Value]) -> Value:
        """Return the value that is kept, or else make it and keep it. `kind` is its type."""
        if (value := self.get(kind)) is None:
            self.put(kind, value := make())
        return value

    def get(self, kind: Any) -> Any:
        if not self._key:
            return None
        try:
            with self._path.open("rb") as file:
                (lengths, checksum), body = json.loads(file.readline()), file.read()
            self._path.touch()
        except (OSError, ValueError, TypeError):  # A power cut can leave a file empty, though it was renamed.
            return None
        if zlib.crc32(body) != checksum:
            return None
        text, *blobs = (body[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(lengths)]))
        return TypeAdapter(kind).validate_python(json.loads(text), context={"blobs": blobs})

    def put(self, kind: Any, value: Any) -> None:
        if not self._key:
            return
        blobs: list[bytes] = []
        parts = [json.dumps(TypeAdapter(kind).dump_python(value, context={"blobs": blobs})).encode(), *blobs]
        body = b"".join(parts)
        _make_room(len(body))
        with atomic(self._path) as scratch, scratch.open("wb") as file:
            file.writelines([json.dumps([list(map(len, parts)), zlib.crc32(body)]).encode(), b"\n", body])

    def drop(self) -> None:
        if self._key:
            self._path.unlink(missing_ok=True)

    @property
    def _path(self) -> Path:
        return cache_root() / "stages" / digest(_code(), self._key)


def digest(*parts: KeyPart) -> str:
    encoded = (part if isinstance(part, bytes) else repr(part).encode() for part in parts)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in encoded)).hexdigest()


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
