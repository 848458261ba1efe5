"""The user's own code: found by name, and called so that its failures are blamed on it."""

import contextlib
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from edgeprune.data import Arrays
from edgeprune.data.wording import first_line
from edgeprune.errors import EdgepruneError, InputError, suggestion
from edgeprune.models.spec import Named

SIGNATURE = "It takes the model's output and the labels as tensors, and returns one number."


def imported(named: Named) -> Any:
    where, name = named
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    # As when Python runs a script, the file can import its neighbours; a pickle may need them later, too.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    with blaming(f"Importing {where} failed"):
        source = _import_file(file) if file else importlib.import_module(where)
    try:
        return attrgetter(name)(source)
    except AttributeError as error:
        raise InputError(f"{where} has no '{name}'.{suggestion(name, dir(source))}") from error


def as_metric(given: Named | Callable[..., Any]) -> Callable[[Arrays, Arrays], float]:
    function = imported(given) if isinstance(given, Named) else given

    @torch.no_grad()
    def metric(outputs: Arrays, truth: Arrays) -> float:
        with blaming("--metric failed", SIGNATURE):
            value = float(function(*(_bare(list(map(torch.tensor, side))) for side in (outputs, truth))))
        if not math.isfinite(value):
            raise InputError(f"--metric gave {value} for a sample. Bound it, even where the output is exact.")
        return value

    return metric


def as_loss(given: Named | Callable[..., Any]) -> Callable[[Sequence[Tensor], Tensor], Tensor]:
    function = imported(given) if isinstance(given, Named) else given

    def loss(outputs: Sequence[Tensor], labels: Tensor) -> Tensor:
        with blaming("--loss failed", SIGNATURE):
            return function(_bare([output.float() for output in outputs]), labels).mean()

    return loss


def _bare(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    return tensors[0] if len(tensors) == 1 else tensors


def _import_file(file: Path) -> ModuleType:
    # Not under the file's own name, which is often "model" or "models" and could hide another module.
    spec = importlib.util.spec_from_file_location(f"_edgeprune_factory_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def blaming(what: str, step: str = "Fix that, then run again.") -> Iterator[None]:
    """The block runs other people's code, which can raise anything, or exit."""
    try:
        yield
    except EdgepruneError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} ({first_line(error)}). {step}") from error
