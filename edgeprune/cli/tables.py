"""Tables and lines on standard output. Whatever is in them is shown as text, never as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgeprune.harness.wording import printable


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """With no `columns`, the rows stand without a header."""
    headers = [Column(name, overflow="fold") for name in columns]
    table = Table(*headers, box=box.SIMPLE_HEAD, show_header=bool(columns))
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
