"""Prints warnings and errors to standard error, so that standard output stays one document."""

import re
import sys
from collections.abc import Iterable
from typing import NoReturn

COULD_NOT_RUN = 2
_BUILD_COMMAND = re.compile(
    r"(##(?:vso)?(?=\[)|:(?=:(?:error|warning|notice|debug|echo|(?:end)?group|(?:add|remove|set|save|stop)-)))",
    re.IGNORECASE,
)
"""What a build server obeys when it sees it in a log."""


def printable(text: str) -> str:
    """One line. Text from the checked project must steer neither the terminal nor a build server."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() or c == "\t" else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"  # A pipe on Windows lacks most characters.
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return _BUILD_COMMAND.sub(r"\1\\", text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(printable(f"seawall: warning: {warning}"), file=sys.stderr)


def give_up(error: Exception) -> NoReturn:
    print(printable_lines(f"seawall: {error}"), file=sys.stderr)
    sys.exit(COULD_NOT_RUN)
