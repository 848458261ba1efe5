"""Layers by the patterns that users type."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from edgeprune.errors import InputError, suggestion


def matching(pattern: str, names: Sequence[str]) -> set[str]:
    """The layers that a glob pattern matches, or whose parent module it does. None at all is an error."""
    found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
    if not found:
        raise InputError(
            f"'{pattern}' matches no layer.{suggestion(pattern, names)} "
            f"Layers have names such as {', '.join(names[:3])}."
        )
    return found
