"""Hand-written retries, told apart from loops that poll, page or serve.

A retry leaves its loop when the call succeeds and goes round again when it fails. A poll or a pager goes round
again after a success, and a worker never leaves.
"""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator

from seawall._check.model.declared_retries import pause_of
from seawall._check.model.libraries import raiser_of
from seawall._check.model.outbound import Outbounds
from seawall._check.model.reader import Reader
from seawall._check.model.retry import NOT_YET, STATUS, Pause, Retry
from seawall._check.model.scopes import Scope, scope_of
from seawall._check.model.syntax import (
    DEFINITIONS,
    EXITS,
    LOOPS,
    always_exits,
    ancestors,
    as_try,
    dotted,
    find,
    following,
    is_constant,
    last_name,
    mentions,
    parent,
    start,
    walk,
    words,
)

Loop = ast.For | ast.AsyncFor | ast.While

_LEAVES = (ast.Return, ast.Break)
_GIVES_UP = (ast.Return, ast.Break, ast.Raise)
_ATTEMPTS = r"attempt|retry|retries|tries|backoff"
_CLOCK = r"^(time|monotonic|now|utcnow|perf_counter|time_left)$|deadline|elapsed|expire"
_HTTP_STATUS = r"status_code|^ok$|is_success"
_PAGING = r"page|cursor|offset|next|^skip$"
_NETWORK = r"Exception|Connect|Timeout|OSError|IOError"


class WrittenRetries:
    def __init__(self, scopes: list[Scope], reader: Reader, outbounds: Outbounds) -> None:
        self._scopes = scopes
        self._reader = reader
        self._outbounds = outbounds
        self._wrapped: dict[Scope, list[ast.AST]] = defaultdict(list)
        for scope in scopes:
            for decorator in scope.decorators:
                for function in reader.functions(decorator.func if isinstance(decorator, ast.Call) else decorator):
                    self._wrapped[function] += scope.node.body

    def __iter__(self) -> Iterator[Retry]:
        for scope in self._scopes:
            yield from filter(None, (self._loop(loop, scope) for loop in scope.loops))
            yield from filter(None, (self._recursion(attempt, scope) for attempt in scope.tries))

    def _loop(self, loop: Loop, scope: Scope) -> Retry | None:
        if not isinstance(loop, ast.While) and not self._repeats(loop):
            return None
        if re.match(r"_*wait($|_for|_until)", scope.name):
            return None
        own = list(walk(loop.body, (*DEFINITIONS, *LOOPS)))
        retry = Retry(loop, "a loop", [*loop.body, *self._decorated_by(scope)])
        branches = [node for node in own if isinstance(node, ast.If) and self._tests_response(node.test)]
        for attempt in filter(None, map(as_try, own)):
            handlers = [each for each in attempt.handlers if _goes_round(each)]
            if handlers and self._ends_on_success(attempt, loop) and self._is_remote(attempt, handlers, loop, scope):
                self._catch(retry, handlers)
                retry.body = [*attempt.body, *self._decorated_by(scope)]
                break
        else:
            if not self._retries_statuses(loop, own, branches):
                return None
        retry.statuses |= self._statuses(branches)
        retry.pause = self._pause(own)
        retry.bounded, retry.attempts = self._bound(loop, own)
        retry.has_budget = mentions(loop, "budget")
        refreshes = retry.pause == "none" and mentions(loop, "^401$|unauthori|refresh|expired|login|authenticat")
        return None if refreshes or retry.attempts == 1 else retry

    def _repeats(self, loop: ast.For | ast.AsyncFor) -> bool:
        """Whether it does one thing several times, and not one thing for each item."""
        source = loop.iter
        if isinstance(source, ast.Call) and last_name(source) == "enumerate" and source.args:
            source = source.args[0]
        named = mentions([loop.target, source], f"{_ATTEMPTS}|delay")
        if last_name(source) in ("range", "count") and isinstance(source, ast.Call):
            calls = [c for c in find(loop.body, ast.Call) if self._outbounds.through(c) or last_name(c) == "bind"]
            used = dotted(loop.target) in {name.id for name in find(calls, ast.Name)}
            return named or not (used or len(source.args) == 3 or mentions(source, "^len$"))
        if self._reader.path(source).startswith(("tenacity", "stamina")):
            return False
        return mentions(loop.target, r"^(attempt|delay|backoff|wait|sleep)(_\w+)?$")

    def _decorated_by(self, scope: Scope | None) -> list[ast.AST]:
        return [*self._wrapped.get(scope, [])[:200], *self._decorated_by(scope.outer)] if scope else []

    def _tests_response(self, test: ast.expr) -> bool:
        numbers = self._reader.numbers(test) if mentions(test, STATUS) else set()
        return mentions(test, _HTTP_STATUS) or any(200 <= number < 600 for number in numbers)

    def _ends_on_success(self, attempt: ast.Try, loop: Loop) -> bool:
        if any(isinstance(each, ast.While) and is_constant(each.test, True) for each in attempt.body):
            return False
        success = [*attempt.body, *attempt.orelse]
        if always_exits(success, _GIVES_UP) and any(isinstance(node, _LEAVES) for node in walk(success)):
            return not self._polls(success)
        goes_round = any(isinstance(node, ast.Continue) for node in walk(attempt.handlers))
        if goes_round and always_exits(following(attempt), _LEAVES):
            return not self._polls([*success, *following(attempt)])
        if isinstance(loop, ast.While):
            awaited = loop.test.values if isinstance(loop.test, ast.BoolOp) else [loop.test]
            flags = {_awaited_name(test) for test in awaited}
            assigned = (each for each in success if isinstance(each, ast.Assign))
            if any(dotted(each.targets[0]) in flags and self._is_result(each) for each in assigned):
                return True
        exits = (each for each in walk(success) if isinstance(each, ast.If) and find(each, _LEAVES))
        counted = mentions(_header(loop), _ATTEMPTS)
        return any(self._tests_response(each.test) for each in exits) and counted and not self._waits_for_start(loop)

    def _is_result(self, assignment: ast.Assign) -> bool:
        """`done = True` or `reply = call()`, as against `done = reply.finished`."""
        value = assignment.value.value if isinstance(assignment.value, ast.Await) else assignment.value
        return isinstance(value, ast.Constant) or (isinstance(value, ast.Call) and bool(self._outbounds.through(value)))

    def _polls(self, success: list[ast.stmt]) -> bool:
        repeats = (node for node in walk(success, (*DEFINITIONS, *LOOPS)) if isinstance(node, ast.Continue))
        reasons = (
            next((a for a in ancestors(each) if isinstance(a, (ast.If, ast.ExceptHandler))), None) for each in repeats
        )
        return any(isinstance(reason, ast.If) and not self._tests_response(reason.test) for reason in reasons)

    def _waits_for_start(self, loop: Loop) -> bool:
        tests = [node.test for node in find(loop, ast.If)]
        return 202 in self._reader.numbers(tests) or mentions(loop, "pending|in.progress|processing|running|health")

    def _is_remote(self, attempt: ast.Try, handlers: list[ast.ExceptHandler], loop: ast.AST, scope: Scope) -> bool:
        caught = [name for handler in handlers for name in self._reader.type_names(handler.type)]
        if mentions(handlers, "locked") or any(
            last_name(c) in ("pop", "popleft", "next") for c in find(attempt.body, ast.Call)
        ):
            return False  # A wait for a lock, or a try at the next of several servers.
        if all(re.search(NOT_YET, name) for name in caught):
            return False
        if any(map(raiser_of, caught)):
            return True
        may_be_network = any(re.search(_NETWORK, name) or ("." not in name and not _builtin(name)) for name in caught)
        connects = any(call in self._outbounds.at for call in find(attempt.body, ast.Call))
        if connects or self._outbounds.reached([*attempt.body, *self._decorated_by(scope)]):
            return may_be_network
        named = re.search(_ATTEMPTS, f"{scope.qualified_name.lower()}\n{words(loop)}")
        network = any(re.search("Exception$|Connect|HTTP|Network|RateLimit|Unavailable|^[?]$", n) for n in caught)
        return bool(named and network and any(_is_sleep(call) for call in find(loop, ast.Call)))

    def _catch(self, retry: Retry, handlers: list[ast.ExceptHandler]) -> None:
        for handler in handlers:
            tests = [node.test for node in walk(handler.body) if isinstance(node, (ast.If, ast.IfExp))]
            tests += [node.subject for node in find(handler.body, ast.Match)]
            about_error = f"^{handler.name.lower()}$|{STATUS}" if handler.name else STATUS
            if re.search(about_error, self._reader.behind(tests, 1), re.MULTILINE):
                retry.selective = True
            else:
                retry.catches += self._reader.type_names(handler.type)
        above = parent(handlers[0])
        earlier = above.handlers[: above.handlers.index(handlers[0])] if isinstance(above, ast.Try) else []
        retry.selective = bool(earlier) or (retry.selective and not retry.catches)

    def _retries_statuses(self, loop: Loop, own: list[ast.AST], branches: list[ast.If]) -> bool:
        """A loop with no `except`, which goes round again on a bad status."""
        if not branches or self._waits_for_start(loop):
            return False
        reaches = (reach for node in own if isinstance(node, ast.Call) for reach in self._outbounds.through(node))
        if not any(reach.outbound.library.kind == "http" for reach in reaches):
            return False
        pages = mentions(loop.body, _PAGING) or any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own)
        if pages and not mentions(_header(loop), _ATTEMPTS):
            return False
        if isinstance(loop, ast.While) and self._tests_response(loop.test):
            return True
        if always_exits(loop.body, _GIVES_UP):
            return any(find(branch, ast.Continue) for branch in branches) and not self._polls(loop.body)
        for branch in branches:
            done = {True: branch.body, False: branch.orelse, None: []}[means_success(branch.test, self._reader)]
            if always_exits(done, _LEAVES):
                return True
            if self._is_all_but_failures(branch.test) and always_exits(branch.body, _LEAVES):
                return True
        return False

    def _is_all_but_failures(self, test: ast.expr) -> bool:
        negative = isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.NotEq, ast.NotIn, ast.Lt))
        return negative and all(number >= 400 for number in self._reader.numbers(test))

    def _statuses(self, branches: list[ast.If]) -> set[float]:
        named: set[float] = set()
        for branch in branches:
            positive = isinstance(branch.test, ast.Compare) and isinstance(branch.test.ops[0], (ast.Eq, ast.In))
            if positive and always_exits(branch.body, (ast.Continue,)):
                named |= {number for number in self._reader.numbers(branch.test) if 400 <= number < 600}
        if len(branches) == 1 and (success := means_success(branches[0].test, self._reader)) is not None:
            failure = (branches[0].orelse if success else branches[0].body) or following(branches[0])
            if not always_exits(failure, _GIVES_UP) and not mentions(failure, "raise_for_status"):
                named.add(400)
        return named

    def _pause(self, nodes: list[ast.AST]) -> Pause:
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        helpers = [f for call in calls if not self._outbounds.through(call) for f in self._reader.targets.get(call, [])]
        sleeps = [call for call in (*calls, *(call for helper in helpers for call in helper.calls)) if _is_sleep(call)]
        durations = [given for call in sleeps for given in [*call.args, *(k.value for k in call.keywords)][:1]]
        waiting = (node for node in nodes if isinstance(node, ast.While) and any(map(_is_sleep, find(node, ast.Call))))
        durations = [loop.test for loop in waiting] or durations
        if durations:
            return pause_of(durations, self._reader)
        waits = any(
            re.search("sleep|wait|backoff|back_off|delay|pause|throttle", dotted(call).lower()) for call in calls
        )
        return "unknown" if waits else "none"

    def _bound(self, loop: Loop, own: list[ast.AST]) -> tuple[bool | None, float | None]:
        if isinstance(loop, ast.While):
            endless = isinstance(loop.test, ast.Constant) or bool(_awaited_name(loop.test))
            if _counter_never_moves(loop):
                return False, None
            set_anyway = {dotted(each.targets[0]) for each in loop.body if isinstance(each, ast.Assign)}
            if not endless or _awaited_name(loop.test) in set_anyway:
                return True, None
        elif last_name(loop.iter) != "count":
            ends = [self._reader.number(each) for each in getattr(loop.iter, "args", [])[:2]]
            known = last_name(loop.iter) == "range" and ends and None not in ends
            return True, (ends[-1] or 0) - ((ends[0] or 0) if len(ends) == 2 else 0) if known else None
        changed: list[ast.expr] = [node.target for node in own if isinstance(node, ast.AugAssign)]
        changed += [node.targets[0] for node in own if isinstance(node, ast.Assign) and find(node.value, ast.BinOp)]
        changed += [] if isinstance(loop, ast.While) else [loop.target]
        counters = "|".join(
            [_CLOCK, _ATTEMPTS, *(f"^{last_name(each).lower()}$" for each in changed if last_name(each))]
        )
        tests = [
            node.test
            for node in own
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and find(node, EXITS))
        ]
        if mentions(tests, counters):
            return True, None
        delegated = any(isinstance(node, ast.Call) and mentions(node.func, f"{_ATTEMPTS}|^next$|^pop$") for node in own)
        stoppable = isinstance(loop, ast.While) and mentions(loop.test, "stop|shut|clos|exit|cancel")
        return (None if delegated or stoppable else False), None

    def _recursion(self, attempt: ast.Try, scope: Scope) -> Retry | None:
        for handler in attempt.handlers:
            again = [call for call in find(handler, ast.Call) if scope in self._reader.targets.get(call, [])]
            pause = self._pause(list(walk(handler))) if again else "none"
            counts = any(find(call, ast.BinOp) for call in again)
            if (pause != "none" or counts) and self._is_remote(attempt, [handler], attempt, scope):
                retry = Retry(again[0], "recursion", list(attempt.body), pause=pause)
                self._catch(retry, [handler])
                retry.bounded = counts or (
                    None if re.search(_ATTEMPTS, words(find(scope.node.body, ast.If))) else False
                )
                return retry
        return None


def means_success(test: ast.expr, reader: Reader) -> bool | None:
    """True for a test that holds for a good response alone, False for one that holds for every bad one."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return None if (meaning := means_success(inner, reader)) is None else not meaning
        case ast.Attribute(attr="ok" | "is_success"):
            return True
        case ast.Compare(left=ast.Attribute(attr="status_code" | "status" | "code"), ops=[op], comparators=[other]):
            numbers = reader.numbers(other)
            if numbers and isinstance(op, (ast.Eq, ast.In, ast.NotEq, ast.NotIn)) and max(numbers) < 300:
                return isinstance(op, (ast.Eq, ast.In)) if numbers & {200, 201} else None
            if numbers & {299, 300, 399, 400} and isinstance(op, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
                return isinstance(op, (ast.Lt, ast.LtE))
    return None


def _goes_round(handler: ast.ExceptHandler) -> bool:
    return bool(find(handler, ast.Continue)) or not always_exits(handler.body, _GIVES_UP)


def _counter_never_moves(loop: ast.While) -> bool:
    match loop.test:
        case ast.Compare(
            left=ast.Name(id=counter), ops=[ast.Lt() | ast.LtE()], comparators=[ast.Constant() | ast.Name()]
        ):
            scope = scope_of(loop)
            limit = [name.id for name in find(loop.test, ast.Name)]
            moved = any(start(each.at) > start(loop) for name in limit for each in scope.bindings.get(name, []))
            return scope.is_function and counter in scope.bindings and not moved
    return False


def _header(loop: Loop) -> list[ast.expr]:
    return [loop.test] if isinstance(loop, ast.While) else [loop.target, loop.iter]


def _awaited_name(test: ast.expr) -> str | None:
    """`x` for `not x` and `x is None`."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Name() | ast.Attribute() as name):
            return dotted(name)
        case ast.Compare(left=name, ops=[ast.Is()], comparators=[ast.Constant(value=None | False)]):
            return dotted(name)
    return None


def _is_sleep(call: ast.Call) -> bool:
    return last_name(call) == "sleep"


def _builtin(name: str) -> bool:
    return hasattr(builtins, name)
