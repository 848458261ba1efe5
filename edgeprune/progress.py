"""Progress bars and notes. They are silent unless the caller is inside `showing()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing() -> Iterator[None]:
    """Draw the progress of everything in the block on standard error."""
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def say(text: str) -> None:
    if display := _display.get():
        display.console.print(text, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the amount done so far, out of `total`."""
    display = _display.get()
    if display is None:
        yield lambda done: None
        return
    task = display.add_task(description, total=total)
    try:
        yield lambda done: display.update(task, completed=done)
    finally:
        display.remove_task(task)
