"""Lists and shapes as they appear in messages."""

from collections.abc import Iterable

SHOWN = 8


def listing(items: Iterable[object]) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(names[:SHOWN]) + rest


def dimensions(shape: Iterable[object]) -> str:
    return "x".join("?" if side is None else str(side) for side in shape) or "1"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
