"""What an expression may be, as far as reading can tell."""

import ast
from collections.abc import Iterable
from enum import Enum
from sys import intern
from typing import NamedTuple

from seawall._check.model.scopes import LexicalScope

MOST_VALUES = 12


class Foreign(NamedTuple):
    """Something from outside the project, spelled as it is reached: `boto3.client().decrypt`."""

    path: str
    calls: tuple[ast.Call, ...] = ()
    """The calls along the path that can be seen. There are none for a client known only from an annotation."""
    subclass: LexicalScope | None = None

    def then(self, step: str, call: ast.Call | None = None) -> "Foreign | Unknown":
        if len(self.path) > 200:
            return UNKNOWN
        return Foreign(intern(self.path + step), (*self.calls, call) if call else self.calls, self.subclass)


class Instance(NamedTuple):
    """An object of one of the project's classes."""

    of: LexicalScope
    call: ast.Call | None = None
    inherited_only: bool = False
    """As `super()` sees it."""


class Rows(NamedTuple):
    """A manager or a query of one of the project's models."""

    model: LexicalScope


class Package(NamedTuple):
    location: str


class Unknown(Enum):
    UNKNOWN = "unknown"
    __hash__ = object.__hash__  # That of Enum is written in Python, and slow.


UNKNOWN = Unknown.UNKNOWN
NOTHING_KNOWN = (UNKNOWN,)

Value = Foreign | Instance | Rows | Package | LexicalScope | Unknown | ast.expr
"""A `LexicalScope` is a function or class of the project, and an `ast.expr` is a literal or arithmetic."""
Values = tuple[Value, ...]


def union(groups: Iterable[Iterable[Value]]) -> Values:
    found: dict[Value, None] = {}
    for group in groups:
        for value in group:
            found[value] = None
        if len(found) > MOST_VALUES:
            return (*list(found)[:MOST_VALUES], UNKNOWN)
    return NOTHING_KNOWN if len(found) == (UNKNOWN in found) else tuple(found)  # Most are, so they share one.
