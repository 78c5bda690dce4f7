"""What the code does when a remote call fails."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from seawall._check.model.codebase import Codebase
from seawall._check.model.libraries import is_one_of, raiser_of
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import Scope
from seawall._check.model.syntax import LOOPS, Region, enclosing, find, is_log

_BROAD = r"(.*\.)?(Exception|BaseException|ConnectionError|TimeoutError|[Tt]imeout)"


@dataclass(frozen=True)
class Catch:
    """An `except`, or a `with suppress(...)`, that receives a remote failure."""

    scope: Scope
    attempt: ast.Try | ast.With
    handler: ast.ExceptHandler
    reaches: list[Reach]
    dependency: str

    @property
    def at(self) -> ast.AST:
        return self.reaches[0].site if self.reaches else next(iter(find(self.attempt.body, ast.Call)), self.attempt)


def catches(code: Codebase) -> Iterator[Catch]:
    """Leaves out the handlers of a hand-written retry, which go round again."""
    retried = {retry.at for retry in code.retries if not retry.reconnects}
    for scope in code.scopes:
        for attempt in scope.tries:
            if enclosing(attempt, LOOPS) not in retried and retried.isdisjoint(find(attempt.handlers, ast.Call)):
                yield from _remote(scope, attempt, {h: code.reader.type_names(h.type) for h in attempt.handlers}, code)
        for block in (each for each in scope.suppressions if enclosing(each, LOOPS) not in retried):
            types = getattr(block.items[0].context_expr, "args", [])
            empty = ast.copy_location(ast.ExceptHandler(type=None, name=None, body=[]), block)
            yield from _remote(scope, block, {empty: [n for each in types for n in code.reader.type_names(each)]}, code)


def _remote(
    scope: Scope, attempt: ast.Try | ast.With, handlers: dict[ast.ExceptHandler, list[str]], code: Codebase
) -> Iterator[Catch]:
    reaches = [each for each in code.outbounds.reached(attempt.body) if each.outbound.library.kind != "process"]
    reaches = list(filter(code.outbounds.failure_escapes, reaches))
    for handler, names in handlers.items():
        raisers = [each for each in map(raiser_of, names) if each and each.kind not in ("process", "socket")]
        is_broad = any(re.fullmatch(_BROAD, name) for name in names)
        kinds = {raiser.kind for raiser in raisers}
        is_os = not {"OSError", "IOError"}.isdisjoint(names)
        libraries = ((reach, reach.outbound.library) for reach in reaches)
        if caught := [r for r, each in libraries if is_broad or each.kind in kinds or (is_os and each.raises_os_error)]:
            yield Catch(scope, attempt, handler, caught, code.dependency(caught[0].outbound))
        elif raisers and raisers[0].kind in ("http", "api", "rpc", "model", "mail", "cache"):
            yield Catch(scope, attempt, handler, [], raisers[0].name)
        if any(is_one_of("base_errors", name) for name in names):  # Later handlers get none of that library's errors.
            reaches = [reach for reach in reaches if reach.outbound.library.kind not in kinds]


def logs(region: Region) -> bool:
    return any(map(is_log, find(region, ast.Call)))
