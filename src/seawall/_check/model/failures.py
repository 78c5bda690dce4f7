"""What the code does when a remote call fails."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from seawall._check.model.codebase import Codebase
from seawall._check.model.flow import Flow
from seawall._check.model.libraries import Library, is_one_of, is_remote_error_of, raiser_of, unlisted_library
from seawall._check.model.outbound import MOST_READ, Reach
from seawall._check.model.retry import NOT_YET, STATUS
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import LOOPS, Region, block_of, enclosing, find, following, holds, is_log

_REFUSALS = (
    r"(?i:auth|token|permission|forbidden|denied|invalid|missing|empty|404|40[013]"
    r"|unsupported|unprocessable|malformed|toolarge)"
)
_BROAD = r"(.*\.)?(Exception|BaseException|ConnectionError|TimeoutError|[Tt]imeout)"


@dataclass(frozen=True)
class Catch:
    """An `except`, or a `with suppress(...)`, that receives a remote failure."""

    scope: LexicalScope
    attempt: ast.Try | ast.With
    handler: ast.ExceptHandler
    reaches: list[Reach]
    dependency: str
    is_specific: bool = False
    """It names the remote failure, as against every exception."""

    @property
    def at(self) -> ast.AST:
        return self.reaches[0].site if self.reaches else next(iter(find(self.attempt.body, ast.Call)), self.attempt)


_found: WeakKeyDictionary[Codebase, list[Catch]] = WeakKeyDictionary()
"""Several rules ask for the catches, which are slow to find."""


def catches(code: Codebase) -> list[Catch]:
    """Leaves out the handlers of a hand-written retry, which go round again."""
    if code not in _found:
        _found[code] = list(_catches(code))
    return _found[code]


def _catches(code: Codebase) -> Iterator[Catch]:
    retried = {retry.at for retry in code.retries if not retry.reconnects}
    stand_ins = _stand_ins(code)
    for scope in code.scopes:
        for attempt in scope.tries:
            if enclosing(attempt, LOOPS) not in retried and retried.isdisjoint(find(attempt.handlers, ast.Call)):
                handlers = {each: code.reader.type_names(each.type) for each in attempt.handlers}
                yield from _remote(scope, attempt, handlers, stand_ins, code)
        for block in (each for each in scope.suppressions if enclosing(each, LOOPS) not in retried):
            types = getattr(block.items[0].context_expr, "args", [])
            empty = ast.copy_location(ast.ExceptHandler(type=None, name=None, body=[]), block)
            names = [name for each in types for name in code.reader.type_names(each)]
            yield from _remote(scope, block, {empty: names}, stand_ins, code)


def _stand_ins(code: Codebase) -> dict[str, str]:
    """The project's errors that are mostly raised for a remote failure, each with the name of a dependency."""
    found: dict[str, str] = {}
    calls = (each for each in code.outbounds.calls if each.library.kind in ("http", "api", "rpc", "mail"))
    callers = {each.scope: each for each in calls}
    for outbound in callers.values():
        always = (each.body[-1] for each in _remote_handlers(outbound.call, code))
        for raised in (each for each in (*always, *_refusals(outbound.call, 503, code)) if isinstance(each, ast.Raise)):
            if logs(block_of(raised)):
                continue  # The failure has been told already.
            for name in code.reader.class_names(raised.exc)[:1] if raised.exc else ():
                made = code.reader.named.get(name, [])
                if not _is_ordinary(name) and 2 * sum(scope_of(each) in callers for each in made) > len(made):
                    found[name] = code.dependency(outbound)
    return found


def _remote_handlers(call: ast.Call, code: Codebase) -> list[ast.ExceptHandler]:
    attempt = enclosing(call, ast.Try)
    handlers = attempt.handlers if attempt and holds(attempt.body, call) else []
    return [each for each in handlers if not all(map(_is_ordinary, code.reader.type_names(each.type)))]


def _remote(
    scope: LexicalScope,
    attempt: ast.Try | ast.With,
    handlers: dict[ast.ExceptHandler, list[str]],
    stand_ins: dict[str, str],
    code: Codebase,
) -> Iterator[Catch]:
    reaches = [each for each in code.outbounds.reached(attempt.body) if each.outbound.library.kind != "process"]
    reaches = list(filter(code.outbounds.failure_escapes, reaches))
    for handler, names in handlers.items():
        raisers = [each for each in map(raiser_of, names) if each and each.kind not in ("process", "socket")]
        is_broad = any(re.fullmatch(_BROAD, name) for name in names)
        kinds = {raiser.kind for raiser in raisers}
        is_os = not {"OSError", "IOError"}.isdisjoint(names)
        own = {name for name in names if "." not in name and not _is_ordinary(name) and not is_broad}
        own_remote = any(is_one_of("remote_errors", name) and not is_one_of("builtin_errors", name) for name in own)
        modules = {module for raiser in raisers for module in raiser.modules}
        modules |= {name.partition(".")[0] for name in names if is_remote_error_of(name.partition(".")[0], name)}
        caught = [
            reach
            for reach in reaches
            if is_broad
            or reach.outbound.library.kind in kinds
            or not modules.isdisjoint(reach.outbound.library.modules or [reach.outbound.library.name])
            or (own_remote and reach.outbound.library.kind in ("http", "api", "rpc", "mail"))
            or (is_os and reach.outbound.library.raises_os_error)
            or (own and _is_raised_as(own, reach, code))
        ]
        if caught:
            yield Catch(scope, attempt, handler, caught, code.dependency(caught[0].outbound), not is_broad)
        elif raisers and raisers[0].kind in ("http", "api", "rpc", "model", "mail", "cache"):
            yield Catch(scope, attempt, handler, [], raisers[0].name, is_specific=True)
        elif sdk := next(filter(None, map(_unlisted_raiser, names)), None):
            yield Catch(scope, attempt, handler, [], sdk.name, is_specific=True)
        elif dependency := next(filter(None, map(stand_ins.get, names)), None):
            yield Catch(scope, attempt, handler, [], dependency, is_specific=True)
        if any(is_one_of("base_errors", name) for name in names):  # Later handlers get none of that library's errors.
            reaches = [reach for reach in reaches if reach.outbound.library.kind not in kinds]


def _unlisted_raiser(error: str) -> Library | None:
    """The unlisted SDK that has this error, if it is named like a remote failure."""
    is_remote = "." in error and is_one_of("remote_errors", error) and not _is_ordinary(error)
    return unlisted_library(error.partition(".")[0]) if is_remote else None


def _is_ordinary(error: str) -> bool:
    """Whether it is an answer, such as "not found" or "not allowed", and no failure of the dependency."""
    groups = ("ordinary_errors", "client_errors", "builtin_errors")
    return any(is_one_of(group, error) for group in groups) or re.search(f"{NOT_YET}|{_REFUSALS}", error) is not None


def _is_raised_as(errors: set[str], reach: Reach, code: Codebase) -> bool:
    """Whether a function on the way turns the call's failure into one of these errors of the project's own."""
    for call in reach.calls[1:MOST_READ]:
        refusals = _refusals(call, 503, code) if call is reach.outbound.call else []
        if _raises_one_of(errors, [*_remote_handlers(call, code), *refusals], code):
            return True
    return False


def is_logged_below(catch: Catch, code: Codebase) -> bool:
    """Whether it catches only the project's own errors, which are logged wherever a failure becomes one."""
    errors = set(code.reader.type_names(catch.handler.type))

    def is_logged(reach: Reach) -> bool:
        handlers = (each for call in reach.calls[1:MOST_READ] for each in _remote_handlers(call, code))
        raising = [each for each in handlers if _raises_one_of(errors, each, code)]
        refusals = [each for each in _refusals(reach.outbound.call, 503, code) if _raises_one_of(errors, each, code)]
        return bool(raising) and all(map(logs, raising)) and all(logs(block_of(each)) for each in refusals)

    is_own = catch.is_specific and not any("." in name for name in errors)
    return is_own and bool(catch.reaches) and all(map(is_logged, catch.reaches))


def is_raised_for(status: int, errors: set[str], reach: Reach, code: Codebase) -> bool:
    """Whether an answer with this status surely becomes one of these errors of the project's own."""
    request = reach.outbound.call
    return reach.outbound.library.kind == "http" and _raises_one_of(errors, _refusals(request, status, code), code)


def _raises_one_of(errors: set[str], region: Region, code: Codebase) -> bool:
    return any(not errors.isdisjoint(code.reader.class_names(each.exc)) for each in find(region, ast.Raise) if each.exc)


def _refusals(request: ast.Call, status: int, code: Codebase) -> list[ast.AST]:
    """The statements with which an answer of this status surely ends in an exception."""
    attempt = enclosing(request, ast.Try)
    statement = attempt if attempt and holds(attempt.body, request) else enclosing(request, ast.stmt)
    if statement is None or not scope_of(request).mentions(STATUS):
        return []
    paths = Flow(code.reader, status).paths([statement, *following(statement)])
    if not all(path.end == "raise" for path in paths):
        paths = [path for path in paths if path.end == "raise" and not path.guesses]
    return [each for path in paths for each in find(path.steps, ast.Raise)[-1:]]


def logs(region: Region) -> bool:
    return any(map(is_log, find(region, ast.Call)))
