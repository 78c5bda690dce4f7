"""The part of the `compensation` rule that judges a claim in a cache, which a failure leaves in its retry's way.

A claim is a key that the first comer sets, so that anyone who finds it set can skip the work.
"""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.intent import is_best_effort
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, owner_of
from seawall._check.model.syntax import (
    always_exits,
    argument,
    enclosing,
    find,
    following,
    holds,
    is_constant,
    is_log,
    last_name,
    mentions,
    quoted,
    receiver,
    start,
)
from seawall._check.rules.contract import RuleVerdict

_RELEASES = r"(^|_)a?(delete|release|unlock|unlink|unclaim|clear|remove|expire|eval|callback)(_|$)"
_TELLS_ATTEMPTS_APART = r"retries|attempt|^request$|uuid|task_id"
_LIFETIMES = ("ex", "timeout", "ttl", "expire")
_LONGER_THAN_A_RETRY = 600
"""Seconds. Celery waits 180 by default, and at most 600 when it backs off."""
_MOST_HELPERS = 10


def kept_claims(code: Codebase) -> Iterator[RuleVerdict]:
    retries: dict[LexicalScope, list[FoundRetry]] = {}
    for retry in code.retries:
        function = owner_of(retry.use or retry.at)
        if retry.is_queued or (retry.use or retry.at) in function.decorators:
            retries.setdefault(function, []).append(retry)
    for function, own in retries.items():
        for branch in function.branches:
            claim = _refused_by(branch, code)
            steps = _steps_that_claim(claim, code) if claim else []
            if not claim or not steps or is_best_effort(function.name):
                continue
            work = following(branch)
            failure = next(filter(None, (_failure_in(work, each, function, code) for each in own)), None)
            if failure is None or _may_be_released(function, branch, code):
                continue
            if mentions([claim, *_origins(claim, code)], _TELLS_ATTEMPTS_APART):
                continue
            if _lifetime([claim, *steps], code) < _LONGER_THAN_A_RETRY:
                yield RuleVerdict("review", claim, "A failure keeps this claim; it may expire before the retry.")
            else:
                message = f"A failure keeps the claim of {quoted(claim)}, so the retry finds it and skips the work."
                yield RuleVerdict("defect", claim, message, "background work", fix_at=failure)


def _refused_by(branch: ast.If, code: Codebase) -> ast.Call | None:
    """The call whose false result makes this branch skip the work, as if it were done."""
    if not isinstance(branch.test, ast.UnaryOp) or not always_exits(branch.body, (ast.Return, ast.Continue)):
        return None
    if any(last_name(each) in ("retry", "delay", "apply_async", "send") for each in find(branch.body, ast.Call)):
        return None  # The work is put off, and not skipped.
    tested: ast.expr | None = branch.test.operand
    if isinstance(tested, ast.Name):
        bindings = code.reader.bindings(tested)
        tested = bindings[0].value if len(bindings) == 1 else None
    tested = tested.value if isinstance(tested, ast.Await) else tested
    return tested if isinstance(tested, ast.Call) else None


def _steps_that_claim(call: ast.Call, code: Codebase) -> list[ast.Call]:
    """The call itself, or the calls with which its function sets a key that is not there yet."""
    if _sets_if_absent(call):
        return [call]
    inner = [each for function in code.graph.runs.get(call, ()) for each in function.calls]
    cached = [each for each in inner if each in code.outbounds.at and code.outbounds.at[each].library.kind == "cache"]
    sets = [each for each in cached if last_name(each) in ("set", "setex")]
    refuses = any(is_constant(each, False) for function in code.graph.runs.get(call, ()) for each in function.results)
    looks_first = refuses and any(last_name(each) in ("get", "exists") for each in cached)
    return list(filter(_sets_if_absent, inner)) or (sets if looks_first else [])


def _sets_if_absent(call: ast.Call) -> bool:
    if last_name(call) in ("add", "aadd"):
        return last_name(receiver(call)).endswith("cache")
    return last_name(call) == "setnx" or (last_name(call) == "set" and is_constant(argument(call, "nx"), True))


def _failure_in(work: list[ast.stmt], retry: FoundRetry, function: LexicalScope, code: Codebase) -> ast.AST | None:
    """The step of the claimed work that leads to this retry."""
    if (retry.use or retry.at) not in function.decorators:
        return (enclosing(retry.at, ast.Try) or retry.at) if holds(work, retry.at) else None
    remote = (each for each in code.outbounds.reached(work) if each.outbound.is_slow)
    return next((each.site for each in remote if code.outbounds.failure_escapes(each)), None)


def _may_be_released(function: LexicalScope, branch: ast.If, code: Codebase) -> bool:
    """Whether a handler, a `finally`, a context manager or the task's class may give the claim back."""
    tries = [each for each in function.tries if (each.end_lineno or 0) > branch.lineno]
    calls = find([part for each in tries for part in (*each.handlers, *each.finalbody)], ast.Call)
    calls += [each for each in function.calls if last_name(each) == "callback"]
    for retry in (each for each in function.calls if last_name(each) == "retry" and start(each) > start(branch)):
        calls += find(enclosing(retry, ast.If) or [], ast.Call)
    calls += [each for helper in code.graph.below(calls, _MOST_HELPERS) for each in helper.calls]
    managers = (each.context_expr for each in find(following(branch), ast.withitem))
    if any(isinstance(each, ast.Call) and each in code.graph.runs for each in managers):
        return True
    is_released = any(re.search(_RELEASES, last_name(each)) for each in calls if not is_log(each))
    return is_released or bool(code.reader.methods.get("on_retry"))


def _origins(claim: ast.Call, code: Codebase) -> list[ast.expr]:
    """What the variables in its arguments were set to."""
    names = find([*claim.args, *claim.keywords], ast.Name)
    return [each.value for name in names for each in code.reader.bindings(name) if each.value]


def _lifetime(calls: list[ast.Call], code: Codebase) -> float:
    """How many seconds the key stays. It is 0 where that cannot be seen."""
    given = [each for call in calls for name in _LIFETIMES if (each := argument(call, name))]
    given += [each for call in calls if last_name(call) in ("add", "aadd") for each in call.args[2:3]]
    if given:
        return float("inf") if is_constant(given[0], None) else code.reader.number(given[0]) or 0
    is_for_ever = last_name(calls[-1]) == "set" and len(calls[-1].args) == 2 and len(calls[-1].keywords) <= 1
    return float("inf") if is_for_ever and not argument(calls[-1], "px") else 0
