"""One file as text or as a syntax tree, or the reason why it cannot be one."""

import ast
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

import yaml

from seawall._check.reading.newer_syntax import lowered

_MOST_BYTES = 2_000_000
_NO_LINES: frozenset[int] = frozenset()
TOO_DEEP = "nested too deeply"


class Unreadable(Exception):
    """This file is left out, and the rest go on."""


@dataclass(frozen=True, eq=False)
class Text:
    path: Path
    text: str

    @cached_property
    def lines(self) -> list[str]:
        """Split only when asked for, which for most files is never."""
        return self.text.split("\n")


@dataclass(frozen=True, eq=False)
class SourceFile(Text):
    tree: ast.Module
    restated: frozenset[int] = frozenset()
    """The lines whose newer syntax was restated for the parser, so that the tree's columns do not fit them."""


def read_bytes(path: Path, most: int = _MOST_BYTES) -> bytes:
    try:
        if path.stat().st_size > most:
            raise Unreadable(f"larger than {most // 1_000_000} MB")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from error


def read_text(path: Path, most: int = _MOST_BYTES) -> str:
    try:
        return read_bytes(path, most).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise Unreadable("not UTF-8 text") from error


def read_pasted(path: Path) -> str:
    """Text from a wiki has no-break spaces, which YAML and Markdown would take for part of a name."""
    return read_text(path).replace("\N{NO-BREAK SPACE}", " ")


def cause_of(error: Exception) -> str:
    """PyYAML's own message quotes the line, which may hold a secret."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = re.sub(r"(alias|anchor|tag|handle) '.*'", r"\1", str(error.problem))  # As for `password: *abc`.
        return f"line {error.problem_mark.line + 1}: {problem}"
    return TOO_DEEP if isinstance(error, RecursionError) else " ".join(str(error).split())


def read_source(path: Path) -> SourceFile:
    try:
        text = decode_source(read_bytes(path))
        return SourceFile(path, text, *parse(text))
    except SyntaxError as error:
        raise Unreadable(f"line {error.lineno}: {error.msg}" if error.lineno else error.msg) from error
    except (ValueError, LookupError) as error:
        raise Unreadable(str(error)) from error
    except (RecursionError, MemoryError) as error:
        raise Unreadable(TOO_DEEP) from error


def parse(text: str) -> tuple[ast.Module, frozenset[int]]:
    """The tree, and the lines that had to be restated."""
    with warnings.catch_warnings(action="ignore"):  # Their invalid escapes are not our news.
        try:
            return ast.parse(text), _NO_LINES
        except SyntaxError as error:
            if error.msg.startswith("too many"):
                raise Unreadable(TOO_DEEP) from error
            older = lowered(text)
            pairs = enumerate(zip(text.split("\n"), older.split("\n"), strict=False), 1)
            return ast.parse(older), frozenset(number for number, (one, other) in pairs if one != other)
