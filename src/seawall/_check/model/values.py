"""What an expression may be, as far as reading can tell."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from seawall._check.model.scopes import Scope

MOST_VALUES = 12


@dataclass(frozen=True, slots=True)
class Foreign:
    """Something from outside the project, spelled as it is reached: `boto3.client().decrypt`."""

    path: str
    calls: tuple[ast.Call, ...] = ()
    """The calls along the path that can be seen. There are none for a client known only from an annotation."""
    subclass: Scope | None = None

    def then(self, step: str, call: ast.Call | None = None) -> "Foreign | Unknown":
        if len(self.path) > 200:
            return UNKNOWN
        return Foreign(self.path + step, (*self.calls, call) if call else self.calls, self.subclass)


@dataclass(frozen=True, slots=True)
class Instance:
    """An object of one of the project's classes."""

    of: Scope
    call: ast.Call | None = None
    inherited_only: bool = False
    """As `super()` sees it."""


@dataclass(frozen=True, slots=True)
class Package:
    location: str


class Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN = Unknown.UNKNOWN
_NOTHING_KNOWN = (UNKNOWN,)

Value = Foreign | Instance | Package | Scope | Unknown | ast.expr
"""A `Scope` is a function or class of the project, and an `ast.expr` is a literal or arithmetic."""
Values = tuple[Value, ...]


def union(groups: Iterable[Iterable[Value]]) -> Values:
    found: dict[Value, None] = {}
    for group in groups:
        found.update(dict.fromkeys(group))
        if len(found) > MOST_VALUES:
            return (*list(found)[:MOST_VALUES], UNKNOWN)
    return _NOTHING_KNOWN if len(found) == (UNKNOWN in found) else tuple(found)  # Most are, so they share one.
