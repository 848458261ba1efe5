"""The command line: arguments in; text and an exit code out. Each command imports its own needs."""

import sys

import typer

from edgeprune.cli import (
    bench,
    build,
    bundle,
    cache,
    demo,
    doctor,
    gate,
    inspect,
    merge,
    package,
    study,
    targets,
    train,
)
from edgeprune.errors import EdgepruneError
from edgeprune.install import require_torch

app = typer.Typer(
    help="Prune, quantize and benchmark PyTorch models for Jetson boards, NVIDIA GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _module in (
    build,
    train,
    inspect,
    package,
    bench,
    gate,
    bundle,
    merge,
    study,
    targets,
    doctor,
    cache,
    demo,
):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)


def _run() -> None:
    try:
        app(prog_name="edgeprune")
    except (ModuleNotFoundError, SyntaxError):  # The modules that need torch also need a newer Python.
        require_torch()
        raise


def main() -> None:
    try:
        _run()
    except (EdgepruneError, OSError, MemoryError) as error:
        from edgeprune.harness.wording import printable

        print(
            "Error:", *map(printable, str(error).splitlines() or ["Out of memory."]), sep=" ", file=sys.stderr
        )
        sys.exit(getattr(error, "exit_code", 3))
    except Exception:  # Python's own exit code, 1, would read as a missed goal.
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
