"""Where a database transaction is open: a block or decorator opens it, a framework, or a session by itself."""

import ast
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from seawall._check.model.codebase import Codebase
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import ancestors, find, mentions, parent

_ATOMIC_REQUESTS = r"""ATOMIC_REQUESTS["']\]?\s*[:=]\s*True|ATOMIC_REQUESTS=True"""
"""Django reads it only among a database's own settings."""
_SIGNS_OF_A_SESSION = ("with_for_update", "flush", "commit", "query", "execute", "scalars", "add", "delete")


class Transaction(NamedTuple):
    opened_by: Literal["code", "framework", "session"]
    calls: Sequence[ast.Call]
    """Those of its calls that are in the function in which it begins."""


def transactions(code: Codebase) -> Iterator[Transaction]:
    opens_transaction = code.database.opens_transaction
    whole = dict.fromkeys(each for each in code.scopes if any(map(opens_transaction, each.decorators)))
    yield from (Transaction("code", function.calls) for function in whole if function.is_function)
    for call in code.calls_named(*sorted(code.database.openers)):
        block = parent(item) if isinstance(item := parent(call), ast.withitem) else None
        if (
            isinstance(block, (ast.With, ast.AsyncWith))
            and scope_of(call) not in whole
            and not _is_in_block(block, code)
        ):
            yield Transaction("code", find(block.body, ast.Call))
    views = dict.fromkeys(each for each in _atomic_views(code) if each not in whole)
    yield from (Transaction("framework", view.calls) for view in views)
    signs = code.calls_named(*_SIGNS_OF_A_SESSION) if code.database.has_sessions else ()
    for function in dict.fromkeys(scope_of(call) for call in signs if _may_use_session(call, code)):
        if function.is_function and function not in whole and function not in views:
            yield Transaction("session", function.calls)


def _may_use_session(call: ast.Call, code: Codebase) -> bool:
    """Django's models have methods of the same names, and commit each write at once."""
    is_named = "django" not in code.imported or mentions(call.func, "session$|^db$|^with_for_update$")
    return is_named and not _is_in_block(call, code)


def has_atomic_requests(code: Codebase) -> bool:
    return code.anywhere(_ATOMIC_REQUESTS)


def _atomic_views(code: Codebase) -> Iterator[LexicalScope]:
    if has_atomic_requests(code) or ("pyramid" in code.imported and code.anywhere("pyramid_tm")):
        for view in (each for each in code.scopes if each in code.contexts.views):
            if not view.decorated("non_atomic_requests") and not isinstance(view.node, ast.AsyncFunctionDef):
                yield view


def _is_in_block(node: ast.AST, code: Codebase) -> bool:
    blocks = (each for each in ancestors(node) if isinstance(each, (ast.With, ast.AsyncWith)))
    return any(code.database.opens_transaction(item.context_expr) for block in blocks for item in block.items)
