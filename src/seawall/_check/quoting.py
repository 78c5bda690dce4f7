"""The user's own lines as a report shows them, as they are or with a change, and always without their secrets."""

from collections.abc import Iterator, Sequence
from textwrap import dedent

from seawall._check.edits import Edit, edited
from seawall._check.masking import masked, masked_text, masks
from seawall._check.reading.sources import SourceFile, Text

_MOST_COLUMNS = 200
_AROUND = 1
"""How many unchanged lines are shown on each side of a change."""


def quote(file: Text, first: int, last: int) -> str:
    return dedent("\n".join(_lines(file, first, last)))


def hunks(file: Text, edits: Sequence[Edit]) -> Iterator[tuple[int, list[str]]]:
    """Each run of changed lines with its first line's number. A line starts with `-`, `+` or a space, as in a diff."""
    runs: list[tuple[int, int, list[Edit]]] = []
    for edit in sorted(edits):
        first, last = max(1, edit.line - _AROUND), min(len(file.lines), edit.line + _AROUND)
        if runs and first <= runs[-1][1] + 1:
            runs[-1][2].append(edit)
            runs[-1] = (runs[-1][0], last, runs[-1][2])
        else:
            runs.append((first, last, [edit]))
    for first, last, inside in runs:
        pairs = zip(_lines(file, first, last), _lines(file, first, last, inside), strict=True)
        yield first, [line for old, new in pairs for line in _compared(old, new.split("\n"))]


def outdented(change: list[str]) -> list[str]:
    """The lines of a change without the indent that they share, and without the blank ones."""
    lines = [line for line in change if line[1:].strip()]
    margin = min((len(line) - len(line[1:].lstrip()) for line in lines), default=1)
    return [line[0] + line[margin:] for line in lines]


def _compared(old: str, new: list[str]) -> list[str]:
    if old in new:
        return [f"{' ' if line == old else '+'}{line}" for line in new]
    return [f"-{old}", *(f"+{line}" for line in new if line.strip())]


def _lines(file: Text, first: int, last: int, edits: Sequence[Edit] = ()) -> list[str]:
    is_python = isinstance(file, SourceFile)
    changed = edited(file.lines, [*masks(file.text, first, last), *edits] if is_python else edits)
    hide = masked if is_python else masked_text
    return [
        "\n".join(hide(part[: 10 * _MOST_COLUMNS])[:_MOST_COLUMNS] for part in changed.get(number, line).split("\n"))
        for number, line in enumerate(file.lines[first - 1 : last], first)
    ]
