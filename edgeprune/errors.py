"""The failures that a user can act on. Each message names the cause and the next step."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class EdgepruneError(Exception):
    """Base of every error that the command line prints without a traceback."""

    exit_code = 3


class InputError(EdgepruneError):
    """The model, data, options or files cannot be used as given."""

    exit_code = 2


class DeviceError(EdgepruneError):
    """The device, the link to it or its runtime failed."""


class StageError(EdgepruneError):
    """A stage failed, or changed the model's outputs by more than it may."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, led by a space, that offers the nearest choice; empty when none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def similar_file(missing: str | os.PathLike[str]) -> str:
    """The same for a path, at the first of its parts that does not exist."""
    path = Path(missing).expanduser()
    while not os.path.exists(path.parent):
        path = path.parent
    listable = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)
    return suggestion(path.name, os.listdir(path.parent)) if listable else ""
