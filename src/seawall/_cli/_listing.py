"""Prints a list of things whose ids and names an operator will copy into the next command."""

from collections.abc import Sequence

import click
from rich.cells import cell_len
from rich.console import Console

from seawall._cli._store import print_table
from seawall._util.text import printable

_GAP_BETWEEN_COLUMNS = 2


def print_listing(headings: Sequence[str], rows: Sequence[Sequence[object]], *, last_is_optional: bool = False) -> None:
    """Print a table in which only the last column wraps, or a block for each row if the terminal is too narrow.

    An optional last column is left out before the table is given up.
    """
    texts = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    *whole, last = (max(map(cell_len, column)) for column in zip(headings, *texts, strict=True))
    # A table that is too wide shrinks its widest column first, so the last one must remain the widest.
    needed = sum(whole) + _GAP_BETWEEN_COLUMNS * len(whole) + min(last, max(whole) + 1)
    console = Console()
    if needed <= console.width or not console.is_terminal:
        print_table(headings, rows)
        return
    if last_is_optional:
        print_listing(headings[:-1], [row[:-1] for row in rows])
        return
    blocks = ("\n".join(f"{name}: {text}" for name, text in zip(headings, row, strict=True) if text) for row in texts)
    click.echo("\n\n".join(blocks))
