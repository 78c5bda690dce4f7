"""Check 8: no transaction stays open while a remote call waits."""

import ast
import math
import re
from collections.abc import Iterator
from itertools import islice

from seawall._check.model.codebase import Codebase
from seawall._check.model.database import has_left_session
from seawall._check.model.deliveries import follows_failure, is_deferred, is_likely, is_queued_mail
from seawall._check.model.django_io import remote_file_accesses
from seawall._check.model.entries import is_relay
from seawall._check.model.outbound import MOST_READ, Reach
from seawall._check.model.scopes import scope_of
from seawall._check.model.summaries import Summary
from seawall._check.model.syntax import (
    ancestors,
    argument,
    can_both_run,
    enclosing,
    handlers_around,
    last_name,
    parent,
    quoted,
    start,
)
from seawall._check.model.transactions import Transaction, transactions
from seawall._check.rules.contract import GRAVEST_FIRST, RuleVerdict, rule
from seawall._check.rules.write_pairs import is_incidental

_LOCKS = ("select_for_update", "with_for_update")
_WAITS_FOR_FLUSH = ("add", "add_all", "merge")
_NEAR = 2
_MOST_BRANCHES = 2
_MOST_JUDGED, _MOST_EARLIER = 100, 200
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
    files = remote_file_accesses(code)
    files_below = Summary(code.graph, files.items(), 1)

    def through(call: ast.Call) -> list[Reach]:
        own = [Reach(call, files[call])] if call in files else []
        below = [Reach(call, outbound, chain) for outbound, chain in files_below.through(call) if chain.hops <= _NEAR]
        return [*code.outbounds.through(call), *(each for each in (*own, *below) if not follows_failure(each.site))]

    for transaction in transactions(code):
        reaches = (reach for call in transaction.calls for reach in through(call) if _waits(reach, code))
        if verdicts := [_judge(reach, transaction, code) for reach in islice(reaches, _MOST_JUDGED)]:
            yield min(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level))


def _waits(reach: Reach, code: Codebase) -> bool:
    is_far_guess = reach.outbound.may_be_local and reach.hops > _NEAR
    return reach.outbound.is_slow and not (is_far_guess or is_deferred(reach) or is_queued_mail(reach, code))


def _judge(reach: Reach, transaction: Transaction, code: Codebase) -> RuleVerdict:
    function, dependency = scope_of(reach.site), code.dependency(reach.outbound)
    used = _used_before(reach, transaction, code)
    held = [call for call in used if _holds_rows(call, transaction, code)]
    if not (held or (used and transaction.opened_by == "code")):
        return RuleVerdict("pass", reach.site)
    if transaction.opened_by == "session" and all(scope_of(each) is not function for each in held):
        return RuleVerdict("pass", reach.site)  # The helper that takes the locks is judged by itself.
    taken = (each for each in held if _has_surely_run(each, reach))
    surest = next((each for each in taken if _locks(each, code) or not is_incidental(each, code)), None)
    is_sure = not reach.outbound.may_be_local and is_likely(reach, code, _MOST_BRANCHES)
    if not surest or not is_sure or _is_meant(reach, held, code):
        message = "A remote call may be made while a transaction is open."
        return RuleVerdict("review", reach.site, message, dependency, reach, function.node)
    where = f"{scope_of(surest).source.path.name}:{start(surest)[0]}"
    message = f"{quoted(reach.site)} waits for a remote call while its transaction holds the locks taken at {where}."
    return RuleVerdict("defect", reach.site, message, dependency, reach, function.node)


def _has_surely_run(query: ast.Call, reach: Reach) -> bool:
    """False if an `except` parts the query from the call: one of the two then runs only after a failure."""
    step = next((each for each in reach.calls if scope_of(each) is scope_of(query)), reach.site)
    handling = [each for each in ancestors(step) if isinstance(each, ast.ExceptHandler)]
    has_failed = any(each in handling and _is_only_step(query, each) for each in handlers_around(query))
    return not has_failed and enclosing(query, ast.ExceptHandler) in (None, *handling)


def _is_only_step(query: ast.Call, handler: ast.ExceptHandler) -> bool:
    attempt = parent(handler)
    return isinstance(attempt, ast.Try) and attempt.body == [enclosing(query, ast.stmt)]


def _used_before(reach: Reach, transaction: Transaction, code: Codebase) -> list[ast.Call]:
    """The queries on the way to the call, since the last commit. A database begins a transaction at its first."""
    used: list[ast.Call] = []
    for step in reach.calls[:MOST_READ]:
        others = transaction.calls if step is reach.site else scope_of(step).calls
        around, here = set(ancestors(step)), start(step)
        earlier = sorted((each for each in others if start(each) < here and each not in around), key=start)
        for call in earlier[-_MOST_EARLIER:]:
            if code.database.may_end_transaction(call) and can_both_run(call, step):
                used.clear()
            elif _queries(call, code) and can_both_run(call, step) and not has_left_session(call, step):
                used.append(call)
    return used


def _queries(call: ast.Call, code: Codebase) -> bool:
    if last_name(call) in _WAITS_FOR_FLUSH and code.database.has_sessions:
        return False
    inner = (each for function in code.graph.runs.get(call, ()) for each in function.calls)
    return _locks(call, code) or _writes(call, code) or any(map(code.database.touches, (call, *inner)))


def _writes(call: ast.Call, code: Codebase) -> bool:
    return code.database.distance(call) in range(_NEAR)


def _holds_rows(call: ast.Call, transaction: Transaction, code: Codebase) -> bool:
    """A session sends what a helper gave it only at the next flush."""
    if code.database.has_sessions and transaction.opened_by != "code":
        is_sent = last_name(call) != "delete" or not call.args
        return _locks(call, code) or (code.database.writes(call) and is_sent)
    return _locks(call, code) or _writes(call, code)


def _locks(call: ast.Call, code: Codebase) -> bool:
    if last_name(call) in ("execute", "exec_driver_sql", "text") and call.args:
        return re.search(r"(?i)\bfor (no key )?update\b", code.reader.text(call.args[0])) is not None
    return last_name(call) in _LOCKS


def _is_meant(reach: Reach, held: list[ast.Call], code: Codebase) -> bool:
    """Whether the lock is there to let one worker alone make the call: it claims rows, or guards a token's refresh.

    Other workers queue behind the last two kinds of lock, so those are no excuse for a call that can wait for ever.
    """
    passes_over = any(argument(call, "skip_locked") or argument(call, "nowait") for call in held)
    is_mutex = any(last_name(call) in _LOCKS and last_name(parent(call)) == "get_or_create" for call in held)
    is_refresh = any(last_name(call) in _LOCKS for call in held) and re.search("refresh|token", last_name(reach.site))
    is_endless = any(each.how == "off" or each.seconds == math.inf for each in code.waits.get(reach.outbound, ()))
    return is_relay(scope_of(reach.site)) or passes_over or (bool(is_mutex or is_refresh) and not is_endless)
