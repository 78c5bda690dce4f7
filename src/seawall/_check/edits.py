"""Changes to a file's text. Fixes, suggested fixes and the masking of secrets are all lists of these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Position = tuple[int, int]
"""A line, from 1, and an offset into its UTF-8 bytes, as in a syntax tree."""


@dataclass(frozen=True, order=True)
class Edit:
    """Replaces a part of one line, so that several edits never move each other's lines. `text` may have line breaks."""

    line: int
    start: int
    end: int
    text: str


def insert(at: Position, text: str) -> Edit:
    return Edit(at[0], at[1], at[1], text)


def edited(lines: Sequence[str], edits: Iterable[Edit]) -> dict[int, str]:
    """The new text of each line that is touched, by its number. An edit inside a replaced part is dropped."""
    by_line: dict[int, list[Edit]] = {}
    for edit in sorted(set(edits)):
        by_line.setdefault(edit.line, []).append(edit)
    changed = {}
    for number, on_line in by_line.items():
        old, pieces, position = lines[number - 1].encode(), [], 0
        for edit in on_line:
            if edit.start >= position:
                pieces += [old[position : edit.start], edit.text.encode()]
            position = max(position, edit.end)
        changed[number] = b"".join([*pieces, old[position:]]).decode()
    return changed
