"""Reading the kernel's files. They differ by board and release, so a missing one is no error."""

import glob
import os
import re
from typing import List, Optional


def rooted(path: str) -> str:
    """Where the board's `path` is: a container hides it, unless mounted under EDGEPRUNE_SYSROOT."""
    return os.environ.get("EDGEPRUNE_SYSROOT", "") + path


def find(pattern: str) -> List[str]:
    return sorted(glob.glob(glob.escape(rooted("")) + pattern))


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode("utf-8", "replace").strip("\0\n ")
    except OSError:  # absent, for root only, or a sensor that is powered down
        return ""


def number(path: str) -> Optional[int]:
    text = read(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def field(path: str, key: str) -> str:
    """The value on the first `key: value` line."""
    match = re.search(rf"^{key}[ \t]*:[ \t]*(.*)$", read(path), re.MULTILINE)
    return match.group(1) if match else ""


def kilobytes(path: str, key: str) -> int:
    return int(field(path, key).replace("kB", "") or 0)
