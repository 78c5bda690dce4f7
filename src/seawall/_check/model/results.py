"""What becomes of a call's result: each function that only returns it hands the question to its callers."""

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_one_off_task
from seawall._check.model.flow import Flow
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.summaries import Chain
from seawall._check.model.syntax import (
    LOOPS,
    ancestors,
    enclosing,
    following,
    is_constant,
    is_log,
    mentions,
    parent,
    with_await,
)

ERROR_STATUS = r"^[45]\d\d$|http_[45]|bad_?request|server_?error|forbidden|unavailable|^abort$"
"""The words with which a view answers that its request failed."""
_MOST_RETURNS, _MOST_CALLERS, _MOST_HOLDERS = 4, 30, 200
_BODY = ("json", "text", "content", "iter_content", "iter_lines", "raw", "close")


class Unchecked(NamedTuple):
    site: ast.Call
    """The last call to be given the result."""
    reads: tuple[ast.Attribute, ...] = ()
    """What was read of it, there and on the way."""


def unchecked(call: ast.Call, code: Codebase, harmless: Collection[str] = (), depth: int = 0) -> Iterator[Unchecked]:
    """The places where the result ends up with nothing but a log, or one of these attributes, having used it."""
    uses = [parent(each) for each in uses_of(call, code) if not _is_logged(each) and not _is_none_test(each, harmless)]
    reads = tuple(each for each in uses if isinstance(each, ast.Attribute) and each.attr in harmless)
    if not all(isinstance(each, (ast.Return, ast.Expr)) or each in reads for each in uses):
        return
    if not any(isinstance(each, ast.Return) for each in uses) or _is_unread_task(scope_of(call), code):
        yield Unchecked(call, reads)
    elif depth < _MOST_RETURNS:
        for caller in code.graph.callers.get(scope_of(call), [])[:_MOST_CALLERS]:
            if code.graph.is_in_place(caller) and not _wraps(caller, code):
                found = unchecked(caller, code, harmless, depth + 1)
                yield from (Unchecked(each.site, reads + each.reads) for each in found)


def _is_unread_task(function: LexicalScope, code: Codebase) -> bool:
    """Whether its result goes only to a queue, from which nothing fetches results."""
    return is_one_off_task(function) and function not in code.graph.callers and not has_result_readers(code)


def has_result_readers(code: Codebase) -> bool:
    """Whether anything may take the result of a task: by its id, or as the next step of a chain."""
    return code.anywhere(r"AsyncResult|\b(chord|chain)\([^)]*\.s\(")


def unchecked_responses(request: Outbound, code: Codebase) -> Iterator[Unchecked]:
    """requests and httpx raise nothing for a 5xx, unless a hook or a subclass makes them."""
    is_plain = request.library.name in ("requests", "httpx") and not any(each.subclass for each in request.routes)
    if is_plain and not mentions([request.call, *request.clients], "hooks"):
        functions = {scope_of(each) for each in request.clients}
        raises = "hooks$|^allowed_methods$" if request.verbs == {"post"} else "hooks$|^status_forcelist$"
        if not any(each.is_function and each.mentions(raises) for each in functions):
            yield from unchecked(request.call, code, _BODY)


def holders_of_response(request: Outbound, code: Codebase) -> Iterator[Reach]:
    """The request itself, and each call of a wrapper that hands back its response even for a 503."""
    layer = [Reach(request.call, request)]
    for _ in range(_MOST_RETURNS):
        yield from layer
        wrappers = [each for each in layer if _is_returned_unjudged(each.site, code)]
        layer = [
            Reach(caller, request, Chain(each.site, each.chain, each.hops + 1))
            for each in wrappers
            for caller in code.graph.callers.get(scope_of(each.site), [])[:_MOST_CALLERS]
            if code.graph.is_in_place(caller) and not _wraps(caller, code)
        ][:_MOST_HOLDERS]


def _is_returned_unjudged(call: ast.Call, code: Codebase) -> bool:
    statement = enclosing(call, ast.stmt)
    if statement is None or not any(isinstance(parent(each), ast.Return) for each in uses_of(call, code)):
        return False
    paths = Flow(code.reader, 503).paths([statement, *following(statement)])
    return all(path.end == "return" for path in paths) and not enclosing(call, LOOPS)


def uses_of(call: ast.Call, code: Codebase) -> list[ast.expr]:
    """The names that read its result, or the call itself if no variable keeps that."""
    value = with_await(call)
    match parent(value):
        case ast.Assign(targets=[ast.Name()]) | ast.withitem(optional_vars=ast.Name()):
            return code.reads_of(value)
    return [value]


def _is_none_test(use: ast.expr, harmless: Collection[str]) -> bool:
    """That an object is there says nothing of its status."""
    test = parent(use)
    return bool(harmless) and isinstance(test, ast.Compare) and is_constant(test.comparators[0], None)


def _is_logged(use: ast.expr) -> bool:
    return any(isinstance(each, ast.Call) and is_log(each) for each in ancestors(use))


def _wraps(caller: ast.Call, code: Codebase) -> bool:
    """Whether a decorator stands in between, which may look at the result."""
    return any(each in code.graph.wrapped_by for each in code.graph.runs[caller])
