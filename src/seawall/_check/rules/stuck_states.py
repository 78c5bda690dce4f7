"""The part of the `compensation` rule that judges a row which is marked as in progress, or as paid, too early."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import is_deferred, is_likely, is_retried
from seawall._check.model.entries import makes_task
from seawall._check.model.intent import is_tried_later, makes_up_for_losses
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import LexicalScope, scope_of, spelled_out
from seawall._check.model.syntax import (
    ancestors,
    argument,
    can_both_run,
    handlers_around,
    last_name,
    mentions,
    parent,
    quoted,
    start,
)
from seawall._check.model.transactions import has_atomic_requests
from seawall._check.rules.contract import RuleVerdict

_STATE = r"(\w+_)?(status|state)"
_UNDER_WAY = r"(^|_)(in.?progress|processing|running|started|sending|syncing|uploading|importing|exporting)$"
_PAID = r"(^|_)(paid|refunded|charged|captured)$"
_MOST_LAYERS = 3


def stuck_states(code: Codebase) -> Iterator[RuleVerdict]:
    for function in filter(code.outbounds.may_wait, code.scopes):
        states = sorted(_states_set_in(function, code), key=start)
        for state in states:
            saved = next((each for each in code.database.writes_in(function) if _is_at_or_after(each, state)), None)
            if saved and (step := _stranding_step(state, saved, states[-1], code)):
                message = f"If {quoted(step.site)} fails, the row stays in the state that line {state.lineno} gave it."
                yield RuleVerdict("defect", step.site, message, code.dependency(step.outbound), fix_at=step.site)
                break


def _stranding_step(state: ast.expr, saved: ast.Call, last: ast.expr, code: Codebase) -> Reach | None:
    """A call between "in progress" and the function's last state, or the payment that "paid" claims."""
    is_begun = mentions(state, _UNDER_WAY) and not mentions(last, _UNDER_WAY)
    if not (is_begun or mentions(state, _PAID)) or code.database.in_transaction(saved):
        return None
    function = scope_of(saved)
    if has_atomic_requests(code) and function in code.contexts.in_requests:
        return None
    later = (each for each in function.calls if start(each) > start(saved) and can_both_run(saved, each))
    reaches = (reach for call in later for reach in code.outbounds.through(call) if _can_strand(reach, saved, code))
    if is_begun:
        step = next((each for each in reaches if start(each.site) < start(last)), None)
    else:
        step = next(filter(code.outbounds.is_payment, reaches), None)
    return step if step and not _may_be_reset(function, code) else None


def _states_set_in(function: LexicalScope, code: Codebase) -> Iterator[ast.expr]:
    """The values in `row.status = ...` and `rows.update(status=...)`."""
    for store in (each for each in function.stores if isinstance(each, ast.Attribute)):
        if re.fullmatch(_STATE, store.attr) and isinstance(assignment := parent(store), ast.Assign):
            yield assignment.value
    for write in filter(code.database.writes, code.database.writes_in(function)):
        yield from (each.value for each in write.keywords if re.fullmatch(_STATE, each.arg or ""))


def _is_at_or_after(write: ast.Call, state: ast.expr) -> bool:
    return write in ancestors(state) or start(write) > start(state)


def _can_strand(step: Reach, saved: ast.Call, code: Codebase) -> bool:
    if not step.outbound.is_slow or step.outbound.may_be_local or is_deferred(step) or not is_likely(step, code):
        return False
    is_guarded = any(isinstance(each, (ast.Try, ast.With, ast.AsyncWith)) for each in _blocks_around(step.site, code))
    is_uncommitted = last_name(saved) != "commit" and code.database.is_uncommitted(saved, step.site)
    is_caught_below = any(map(handlers_around, step.calls))
    return not (is_guarded or is_uncommitted or is_caught_below or is_retried(step, code) or is_tried_later(step.site))


def _blocks_around(call: ast.Call, code: Codebase) -> Iterator[ast.AST]:
    """Without the `with` blocks of libraries, which know nothing of the row."""
    for block in ancestors(call):
        items = block.items if isinstance(block, (ast.With, ast.AsyncWith)) else ()
        if not items or not all(code.reader.foreign(each.context_expr) for each in items):
            yield block


def _may_be_reset(function: LexicalScope, code: Codebase) -> bool:
    """Whether a caller, a decorator, a task's class or a job that looks for stuck rows may hear of the failure."""
    layer = [function]
    for _ in range(_MOST_LAYERS):
        callers = [call for each in layer for call in code.graph.callers.get(each, ())]
        decorators = [decorator for each in layer for decorator in each.decorators]
        if any(map(handlers_around, callers)) or any(_may_hear_failure(each, code) for each in decorators):
            return True
        layer = list(dict.fromkeys(map(scope_of, callers)))
    return any(makes_up_for_losses(each.name) for each in code.periodic) or code.anywhere(r"task_failure\.connect")


def _may_hear_failure(decorator: ast.expr, code: Codebase) -> bool:
    made = spelled_out(decorator)
    if makes_task(decorator):
        return isinstance(made, ast.Call) and any(argument(made, each) for each in ("base", "on_failure"))
    return bool(code.reader.functions(made.func if isinstance(made, ast.Call) else made))
