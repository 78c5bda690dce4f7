"""Check 8: no row stays locked while a remote call waits."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.database import OPENERS, opens_transaction
from seawall._check.model.entries import is_relay
from seawall._check.model.outbound import MOST_READ, Reach
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    ancestors,
    argument,
    can_both_run,
    enclosing,
    find,
    last_name,
    parent,
    quoted,
    receiver,
    start,
)
from seawall._check.rules.contract import GRAVEST_FIRST, RuleVerdict, rule

_SLOW = ("http", "api", "rpc", "model", "mail")
_LOCKS = ("select_for_update", "with_for_update")
_ENDS = ("commit", "rollback")
_NEAR = 2
_VIEW = """
    import requests
    from django.db import transaction

    def ship(order_id):
        {}
"""


@rule(
    "open-transaction",
    check="Isolation",
    section="Bulkhead and load shedding",
    why="While the call waits, its rows stay locked and its connection is taken. A rollback does not undo the call.",
    fix="Make the call before the transaction begins or after it commits, or leave it to an outbox.",
    bad=_VIEW.format("""with transaction.atomic():
            order = Order.objects.select_for_update().get(id=order_id)
            order.rate = requests.get("https://rates.example/today", timeout=2).json()
            order.save()"""),
    good=_VIEW.format("""rate = requests.get("https://rates.example/today", timeout=2).json()
        with transaction.atomic():
            order = Order.objects.select_for_update().get(id=order_id)
            order.rate = rate
            order.save()"""),
)
def open_transaction(code: Codebase) -> Iterator[RuleVerdict]:
    for calls in _transactions(code):
        reaches = (reach for call in calls for reach in code.outbounds.through(call) if _waits(reach))
        if verdicts := [_judge(reach, calls, code) for reach in reaches]:
            yield min(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level))


def _transactions(code: Codebase) -> Iterator[list[ast.Call]]:
    """The calls of each transaction, as far as they are in the function that opens it."""
    whole = dict.fromkeys(each for each in code.scopes if any(map(opens_transaction, each.decorators)))
    # A session of SQLAlchemy's begins by itself, so a lock is the only sign of its transaction.
    whole.update((scope_of(call), None) for call in code.calls_named("with_for_update") if not _block_around(call))
    yield from (list(function.calls) for function in whole if function.is_function)
    for call in code.calls_named(*OPENERS):
        block = parent(item) if isinstance(item := parent(call), ast.withitem) else None
        if isinstance(block, (ast.With, ast.AsyncWith)) and scope_of(call) not in whole and not _block_around(block):
            yield find(block.body, ast.Call)


def _block_around(node: ast.AST) -> bool:
    blocks = (each for each in ancestors(node) if isinstance(each, (ast.With, ast.AsyncWith)))
    return any(opens_transaction(item.context_expr) for block in blocks for item in block.items)


def _waits(reach: Reach) -> bool:
    """A lambda is most often for `on_commit`."""
    library = reach.outbound.library
    if library.kind not in _SLOW or (library.guessed and reach.hops > _NEAR):
        return False
    return not any(enclosing(call, ast.Lambda) for call in reach.calls)


def _judge(reach: Reach, calls: list[ast.Call], code: Codebase) -> RuleVerdict:
    outbound, function = reach.outbound, scope_of(reach.site)
    held = _held_during(reach, calls, code)
    if not held:
        return RuleVerdict("pass", reach.site)
    surest = next((each for each in held if _surely_locks(each, code)), None)
    is_sure = outbound.routes and not outbound.library.guessed and reach.hops <= _NEAR
    if not surest or not is_sure or _is_meant(function, held):
        message = "A remote call may be made while a transaction holds locks."
        return RuleVerdict("review", reach.site, message, code.dependency(outbound), reach, function.node)
    where = f"{scope_of(surest).source.path.name}:{start(surest)[0]}"
    message = f"{quoted(reach.site)} waits for a remote call while its transaction holds the locks taken at {where}."
    return RuleVerdict("defect", reach.site, message, code.dependency(outbound), reach, function.node)


def _held_during(reach: Reach, calls: list[ast.Call], code: Codebase) -> list[ast.Call]:
    """The locks and writes on the way to the call, since the last commit."""
    held: list[ast.Call] = []
    for step in reach.calls[:MOST_READ]:
        others = calls if step is reach.site else scope_of(step).calls
        around = set(ancestors(step))
        for call in sorted((each for each in others if start(each) < start(step) and each not in around), key=start):
            if last_name(call) in _ENDS and can_both_run(call, step):
                held.clear()
            elif (_locks(call, code) or code.database.distance(call) is not None) and can_both_run(call, step):
                held.append(call)
    return held


def _locks(call: ast.Call, code: Codebase) -> bool:
    if last_name(call) in ("execute", "exec_driver_sql", "text") and call.args:
        return re.search(r"(?i)\bfor (no key )?update\b", code.reader.text(call.args[0])) is not None
    return last_name(call) in _LOCKS


def _surely_locks(call: ast.Call, code: Codebase) -> bool:
    """Nobody waits for a new row, and `save` makes one unless its object was read first."""
    if last_name(call) == "save" and isinstance(row := receiver(call), ast.Name):
        sources = [last_name(each.value) for each in code.reader.bindings(row)]
        is_old = bool(sources) and {"get", "get_object_or_404"}.issuperset(sources)
        changes_rows = is_old or argument(call, "update_fields") is not None
    else:
        changes_rows = last_name(call) in ("update", "bulk_update", "execute") and not code.database.inserts(call)
    return _locks(call, code) or (changes_rows and code.database.writes(call))


def _is_meant(function: LexicalScope, held: list[ast.Call]) -> bool:
    """Whether the lock is there to let one worker alone make the call: it claims a queue's rows, or makes its own."""
    passes_over = any(argument(call, "skip_locked") or argument(call, "nowait") for call in held)
    is_mutex = any(last_name(call) in _LOCKS and last_name(parent(call)) == "get_or_create" for call in held)
    return is_relay(function) or passes_over or is_mutex
