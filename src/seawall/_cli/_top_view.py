"""The screen of `seawall top`: the tables of recent metrics, fitted to a terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from seawall._metrics.recent import Recent
from seawall._metrics.tables import Cell, level_of, tables_of
from seawall._util.text import printable

_STYLES = ("", "yellow", "bold red")
_ROOMY_WIDTH = 100


def screen(recent: Recent, heading: str, width: int, height: int | None = None) -> RenderableType:
    """Within a `height`, the longest parts give up their least troubled lines, so that every part is seen."""
    parts = tables_of(recent)
    most = _most_lines([len(rows) for rows in parts.values()], height)
    lines: list[RenderableType] = [Text(heading, style="dim")]
    for headings, rows in parts.items():
        shown = rows if len(rows) <= most else rows[: most - 1]
        lines += [Text(), *([_table(headings, shown, width)] if headings else (_text(note) for [note] in shown))]
        if left_out := len(rows) - len(shown):
            lines.append(Text(f"and {left_out} more; --once prints them all", style="dim"))
    return Group(*lines)


def _most_lines(lengths: Sequence[int], height: int | None) -> int:
    """For the rows of any one part. Each part also takes a blank line and its headings."""
    longest = max(lengths, default=0)
    if height is None:
        return longest
    room = height - 1 - 2 * len(lengths)
    return next((most for most in range(min(longest, height), 2, -1) if sum(min(most, n) for n in lengths) <= room), 2)


def _table(headings: Sequence[str], rows: list[list[Cell]], width: int) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, int(width >= _ROOMY_WIDTH)))
    for column, heading in enumerate(headings):
        # In a narrow terminal only the name gives way.
        side = "left" if column == 0 or heading == "Breaker" else "right"
        table.add_column(heading, justify=side, no_wrap=column > 0, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*map(_text, (row[0]._replace(level=level_of(row)), *row[1:])))
    return table


def _text(cell: Cell) -> Text:
    return Text(printable(cell.text), style=_STYLES[cell.level])
