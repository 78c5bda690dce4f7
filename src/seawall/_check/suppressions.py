"""`# seawall: ignore[rule] reason`, on a statement or on the comment lines just above it."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from seawall._check.reading.newer_syntax import parse_leniently
from seawall._check.reading.sources import SourceFile, Text

_MOST_LINES_ABOVE = 20
_COMMENT = re.compile(r"#\s*seawall:\s*ignore\b(?:\s*\[([^\]]*)\])?([^#]*)", re.IGNORECASE)


class Suppressions:
    def __init__(self, files: Iterable[Text], rules: Collection[str]) -> None:
        self.problems: list[tuple[Path, int, str]] = []
        self._files = {file.path: file for file in files if _COMMENT.search(file.text)}
        self._ignored: dict[tuple[Path, int], set[str]] = {}
        for path, file in self._files.items():
            for row, line in _python_comments(file.text) if isinstance(file, SourceFile) else enumerate(file.lines):
                if comment := _COMMENT.search(line):
                    self._note(path, row + 1, comment, rules)

    def _note(self, path: Path, line: int, comment: re.Match[str], rules: Collection[str]) -> None:
        named = {name.strip().lower() for name in (comment[1] or "").split(",")} - {""}
        if not named or not re.search(r"\w", comment[2]):
            lack = "a reason" if named else "a rule"
            self.problems.append((path, line, f"this comment needs {lack}: write `seawall: ignore[rule] reason`"))
            return
        self.problems += [(path, line, f"there is no rule {name!r}") for name in sorted(named - set(rules))]
        self._ignored[path, line] = named

    def cover(self, rule: str, path: Path, first: int, last: int) -> bool:
        if path not in self._files:
            return False
        highest = max(1, first - _MOST_LINES_ABOVE)
        while first > highest and self._files[path].lines[first - 2].lstrip().startswith("#"):
            first -= 1
        return any(rule in self._ignored.get((path, line), ()) for line in range(first, last + 1))


def _python_comments(text: str) -> Iterator[tuple[int, str]]:
    """As against the same words in a string."""
    root, source = parse_leniently(text)
    pending = [root]
    while pending:
        node = pending.pop()
        pending += node.children[::-1]
        if node.type == "comment":
            yield node.start_point[0], source[node.start_byte : node.end_byte].decode()
