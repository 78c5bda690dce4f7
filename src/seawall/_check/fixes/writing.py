"""The small edits from which fixes are made. Each adds text and leaves the rest of the line as its author wrote it."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from seawall._check.edits import Edit, Position, insert
from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Outbound
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import Binding, LexicalScope, scope_of
from seawall._check.model.syntax import ancestors, parent, start
from seawall._check.model.timeouts import Wait

_IMPORTS = (ast.Import, ast.ImportFrom)


class Unsafe(Exception):
    """This change could alter what the program means, so it is left to a person."""


@dataclass
class Project:
    """What a fix needs to know beyond its verdict."""

    code: Codebase
    seconds: float | None
    """The timeout that the team chose, if it has."""

    @cached_property
    def retries(self) -> dict[ast.AST, FoundRetry]:
        return {retry.at: retry for retry in self.code.retries}

    @cached_property
    def repeated_writes(self) -> set[ast.Call]:
        """The calls on the way from a retry to a write that shows no idempotency key."""
        reaches = (reach for reached in self.code.retries.values() for reach in reached if reach.outbound.writes)
        return {call for reach in reaches if not reach.outbound.scope.mentions("idempoten") for call in reach.calls}

    @cached_property
    def waits(self) -> dict[ast.AST, list[tuple[Outbound, Wait]]]:
        found: dict[ast.AST, list[tuple[Outbound, Wait]]] = {}
        for outbound, waits in self.code.waits.items():
            for wait in waits:
                found.setdefault(wait.at, []).append((outbound, wait))
        return found


def end(node: ast.AST) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def text_before(node: ast.AST) -> str:
    """What stands before the node on its line."""
    line, column = start(node)
    return scope_of(node).source.lines[line - 1].encode()[:column].decode()


def indent_of(node: ast.AST) -> str:
    line = scope_of(node).source.lines[start(node)[0] - 1]
    return line[: len(line) - len(line.lstrip())]


def wrap(node: ast.expr, before: str, after: str) -> list[Edit]:
    if any(isinstance(above, ast.JoinedStr) for above in ancestors(node)):
        raise Unsafe  # Before Python 3.12, the positions inside an f-string are not exact.
    return [insert(start(node), before), insert(end(node), after)]


def replace(node: ast.AST, text: str) -> Edit:
    (line, first), (last_line, last) = start(node), end(node)
    if line != last_line:
        raise Unsafe
    return Edit(line, first, last, text)


def add_keyword(call: ast.Call, name: str, value: str) -> list[Edit]:
    """A call that has each argument on its own line gets another line."""
    if any(each.arg in (name, None) for each in call.keywords) or any(isinstance(a, ast.Starred) for a in call.args):
        raise Unsafe  # The argument might then be given twice.
    if any(isinstance(above, ast.JoinedStr) for above in ancestors(call)):
        raise Unsafe
    if parent(call) is call.func:
        raise Unsafe  # It stands for what `run_in_executor(function, ...)` will call, and is not in the text.
    line, after = end(call)
    closing, lines = (line, after - 1), scope_of(call).source.lines
    given: list[ast.AST] = [*call.args, *call.keywords]
    if not given:
        return [insert(closing, f"{name}={value}")]
    last = max(given, key=end)
    if end(last) == end(call):
        raise Unsafe  # A lone generator shares the call's parentheses.
    tail, has_comma = _end_of_arguments(lines, end(last), closing)
    if tail[0] == line or lines[line - 1].encode()[: closing[1]].strip():
        return [insert(tail, f"{',' * (not has_comma)} {name}={value}")]
    if text_before(last).strip():
        return [insert(tail, f" {name}={value}," if has_comma else f", {name}={value}")]
    added = insert((line, 0), f"{indent_of(last)}{name}={value}{',' * has_comma}\n")
    return [added] if has_comma else [insert(tail, ","), added]


def _end_of_arguments(lines: list[str], last: Position, closing: Position) -> tuple[Position, bool]:
    """Where the last argument's own parentheses and comma end, and whether it has that comma."""
    tail, has_comma = last, False
    for number in range(last[0], closing[0] + 1):
        first = last[1] if number == last[0] else 0
        part = lines[number - 1].encode()[first : closing[1] if number == closing[0] else None]
        if code := part.partition(b"#")[0].rstrip(b" \t\\"):
            tail, has_comma = (number, first + len(code)), code.endswith(b",")
    return tail, has_comma


def bindings_at(node: ast.AST, name: str) -> Iterator[Binding]:
    """Whatever has this name in the scopes around the node."""
    scope: LexicalScope | None = scope_of(node)
    while scope:
        yield from scope.bindings.get(name, ())
        scope = scope.outer


def imported(node: ast.AST, module: str, member: str) -> tuple[str, list[Edit]]:
    """How to write a module's member at this node, and the import that the file lacks for it, if any."""
    top = scope_of(node).module
    body = top.node.body
    spellings = [(module, module, f"{module}.{member}"), (member, f"{module}.{member}", member)]
    for name, origin, spelling in spellings:
        found = list(bindings_at(node, name))
        is_right = all(each.kind == "import" and each.name == origin for each in found)
        if is_right and any(each.at in body and start(each.at) < start(node) for each in found):
            return spelling, []
    if "*" in top.bindings:
        raise Unsafe  # Any name may be taken.
    for name, _, spelling in spellings if module in sys.stdlib_module_names else reversed(spellings):
        if not any(bindings_at(node, name)):
            statement = f"import {module}" if name == module else f"from {module} import {member}"
            return spelling, [insert((_line_for_import(top, node, module), 0), f"{statement}\n")]
    raise Unsafe


def _line_for_import(top: LexicalScope, node: ast.AST, module: str) -> int:
    """Among the file's first imports, in alphabetical order where they have it."""
    earlier = [each for each in top.node.body if end(each)[0] < start(node)[0]]
    first = next((n for n, each in enumerate(earlier) if isinstance(each, _IMPORTS)), len(earlier))
    block: Sequence[ast.stmt] = list(takewhile(lambda each: isinstance(each, _IMPORTS), earlier[first:]))
    if re.search(r"patch_all\(|monkey_patch\(", top.source.text):  # Nothing may be imported before gevent patches.
        block = [each for each in earlier if isinstance(each, _IMPORTS)][-1:]
        if not block or re.search("gevent|eventlet", top.source.lines[block[0].lineno - 1]):
            raise Unsafe
    if not block or any(start(each)[1] for each in top.node.body):
        raise Unsafe  # With no import, or with `a; b` on one line, there is no sure place.
    for each in block:
        name = each.names[0].name if isinstance(each, ast.Import) else getattr(each, "module", None) or ""
        is_later = not isinstance(each, ast.Import) or name > module or name not in sys.stdlib_module_names
        if name == module or (module in sys.stdlib_module_names and name != "__future__" and is_later):
            return each.lineno if name != module else end(each)[0] + 1
    return end(block[-1])[0] + 1
