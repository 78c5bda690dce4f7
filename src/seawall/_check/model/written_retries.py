"""Hand-written retries, told apart from loops that poll, page or serve by their control flow.

A retry leaves its loop when the call succeeds and goes round again when it fails. A poll or a pager goes round
again after a success. A worker never leaves, and is a retry only in that it connects again after a failure.
"""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from seawall._check.model.calls import CallGraph, bases_of
from seawall._check.model.flow import Flow, Path, status_tests
from seawall._check.model.libraries import is_one_of, is_third_party, raiser_of, unlisted_library
from seawall._check.model.loops import Loop, awaited_names, bound_of, call_behind, is_sleep, repeats, result_tests
from seawall._check.model.outbound import Outbounds
from seawall._check.model.pauses import pause_in
from seawall._check.model.reader import Reader
from seawall._check.model.retry import NOT_YET, FoundRetry
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    DEFINITIONS,
    LOOPS,
    ancestors,
    as_try,
    dotted,
    find,
    following,
    is_constant,
    is_log,
    last_name,
    mentions,
    receiver,
    start,
    walk,
)
from seawall._check.model.values import UNKNOWN

_BROAD = r"Exception$|Connect|Timeout|OSError|IOError|HTTP|Network|RateLimit|Unavailable|^[?]$"
_STOPS = r"KeyboardInterrupt|SystemExit|Cancel|GeneratorExit|TimeLimit|\bRetry$|\bIgnore$"
_CONSUMES = ("start_consuming", "drain_events", "run_forever", "listen")
_MOST_USES = 200
_MOST_TRIES = 10
_MOST_HELPERS = 4
_MOST_BEFORE = 12
BAD_REQUESTS = (400, 404, 422)
UNAVAILABLE = 503


class WrittenRetries:
    def __init__(self, scopes: list[LexicalScope], reader: Reader, graph: CallGraph, outbounds: Outbounds) -> None:
        self._scopes = scopes
        self._reader = reader
        self._graph = graph
        self._outbounds = outbounds

    def __iter__(self) -> Iterator[FoundRetry]:
        for scope in self._scopes:
            found = [self._loop(loop) for loop in scope.loops]
            if scope in self._reader.callers:
                calls = (call for call in scope.calls if scope in self._reader.targets.get(call, ()))
                found += [self._recursion(call, scope) for call in islice(calls, _MOST_TRIES)]
            for retry in filter(None, found):
                yield from self._for_each_use(retry, scope)

    def _for_each_use(self, retry: FoundRetry, scope: LexicalScope) -> list[FoundRetry]:
        """A decorator's retry is a different one for each function under it, and may be told which errors to catch."""
        found = []
        for use, function in self._graph.wrapped_by.get(scope, [])[:_MOST_USES]:
            catches = [name for each in retry.handlers for name in self._reader.type_names(self._given(each.type, use))]
            body = [*retry.body, *function.node.body]
            found.append(replace(retry, body=body, catches=catches if retry.catches else [], use=use))
        return found or [retry]

    def _given(self, errors: ast.expr | None, use: ast.expr) -> ast.expr | None:
        bindings = self._reader.bindings(errors) if isinstance(errors, ast.Name) else []
        if isinstance(use, ast.Call) and [binding.kind for binding in bindings] == ["parameter"]:
            return self._reader.given(bindings[0], use) or bindings[0].value or errors
        return errors

    def _loop(self, loop: Loop) -> FoundRetry | None:
        if not isinstance(loop, ast.While) and not self._may_repeat(loop):
            return None
        own = list(walk(loop.body, (*DEFINITIONS, *LOOPS)))
        after_errors = (self._after_errors(loop, node, attempt) for node in own if (attempt := as_try(node)))
        retry = next(filter(None, islice(after_errors, _MOST_TRIES)), None) or self._after_statuses(loop, own)
        retry = retry or self._after_false(loop, own)
        if retry is None:
            return None
        retry.statuses = self._statuses(loop, own, retry)
        retry.bounded, retry.attempts = (
            (True, None) if retry.reconnects else bound_of(loop, own, retry.body, self._reader)
        )
        retry.has_budget = mentions(loop, "budget")
        return None if retry.attempts == 1 else retry

    def _may_repeat(self, loop: ast.For | ast.AsyncFor) -> bool:
        leaves = any(isinstance(node, (ast.Return, ast.Break)) for node in walk(loop.body))
        return leaves and repeats(loop) and not self._reader.path(loop.iter).startswith(("tenacity", "stamina"))

    def _goes_round(self, path: Path, loop: Loop, status: int | None) -> bool:
        if path.end not in ("next", "continue"):
            return False
        if not isinstance(loop, ast.While):
            return True
        if Flow(self._reader, status).decide(loop.test) is False:
            return False
        awaited = awaited_names(loop.test)
        assignments = (step for step in path.steps if isinstance(step, ast.Assign))
        return not any(dotted(each.targets[0]) in awaited and self._is_result(each) for each in assignments)

    def _is_result(self, assignment: ast.Assign) -> bool:
        """`done = True` or `reply = call()`, as against `done = reply.finished`."""
        value = assignment.value.value if isinstance(assignment.value, ast.Await) else assignment.value
        if isinstance(value, ast.Call):
            whole = receiver(value) if last_name(value) in ("json", "read") else value
            return isinstance(whole, ast.Call) and (whole in self._outbounds.at or bool(self._outbounds.through(whole)))
        return isinstance(value, ast.Constant) and value.value is not None

    def _again(self, block: list[ast.stmt], loop: Loop, status: int | None) -> list[Path]:
        return [path for path in Flow(self._reader, status).paths(block) if self._goes_round(path, loop, status)]

    def _after_errors(self, loop: Loop, node: ast.AST, attempt: ast.Try) -> FoundRetry | None:
        assert isinstance(node, ast.stmt)
        rest = [*attempt.finalbody, *following(node)]
        failing = {each: self._again([*each.body, *rest], loop, UNAVAILABLE) for each in attempt.handlers}
        for_some_status = [each for each in attempt.handlers if self._again([*each.body, *rest], loop, 429)]
        handlers = [each for each in attempt.handlers if failing[each] or each in for_some_status]
        if not handlers:
            return None
        success = Flow(self._reader, 200).paths([node, *following(node)])
        steps = [step for each in handlers for path in failing[each] for step in path.steps] or list(handlers)
        steps += [each for each in loop.body if (each.end_lineno or 0) < node.lineno]
        retry = FoundRetry(loop, "a loop", list(attempt.body), pause=pause_in(steps, self._reader, self._outbounds))
        if self._reconnects(loop, attempt, success, retry):
            return replace(retry, selective=True, reconnects=True)
        if not self._ends_on_success(loop, success, attempt.body) or not self._is_remote(attempt, handlers, retry):
            return None
        for handler in handlers:
            self._catch(retry, handler, self._again([*handler.body, *rest], loop, 400), attempt)
        return retry

    def _ends_on_success(self, loop: Loop, paths: list[Path], body: list[ast.stmt]) -> bool:
        """A loop with a count may also go round for an empty answer. One that reads the answer to decide is a poll."""
        again = [path for path in paths if self._goes_round(path, loop, 200)]
        if not any(path.end != "raise" for path in paths if path not in again):
            return False
        if self._again(loop.body, loop, 202) and 202 in self._reader.numbers([n.test for n in find(loop, ast.If)]):
            return False
        if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Compare):
            return not again
        if any(map(self._outbounds.is_payment, self._outbounds.reached(body))):
            return True  # Nobody polls by paying.
        answers = {dotted(each.targets[0]) for each in find(body, ast.Assign)}
        return all(any(_is_empty(test, taken, answers) for test, taken in path.guesses) for path in again)

    def _reconnects(self, loop: Loop, attempt: ast.Try, success: list[Path], retry: FoundRetry) -> bool:
        """Whether it is a worker that opens a connection and serves it, and waits only when that fails."""
        if not isinstance(loop, ast.While) or retry.pause == "none":
            return False
        if any(path.end in ("return", "break") for path in success):
            return False
        steps = (step for path in success for step in path.steps if not isinstance(step, LOOPS))
        if any(map(is_sleep, find(steps, ast.Call))):
            return False
        calls = find(attempt.body, ast.Call)
        calls += [each for function in self._graph.below(calls, _MOST_HELPERS) for each in function.calls]
        made = (self._outbounds.at.get(call) for call in calls)
        connects = any(each and each.makes_client and each.library.kind in ("broker", "socket") for each in made)
        owner = scope_of(loop).owner
        is_consumer = owner and any(base.endswith("ConsumerMixin") for base in bases_of(owner, self._reader))
        serves = any(last_name(c) in _CONSUMES or (is_consumer and dotted(c) == "self.run") for c in calls)
        return connects or serves or any(is_one_of("long_connections", self._reader.path(c.func)) for c in calls)

    def _is_remote(self, attempt: ast.Try, handlers: list[ast.ExceptHandler], retry: FoundRetry) -> bool:
        caught = [name for handler in handlers for name in self._reader.type_names(handler.type)]
        calls = [call for call in find(attempt.body, ast.Call) if not is_log(call)]
        tests = [branch.test for branch in find(handlers, ast.If)]
        if mentions(tests, "locked|lock.?(not.?available|wait|timeout)|^55p03$") or any(
            last_name(call) in ("popleft", "next") or _pops(call) for call in calls
        ):
            return False  # It waits for a lock, or tries the next of several servers.
        if all(re.search(NOT_YET, name) or is_one_of("ordinary_errors", name) for name in caught):
            return False
        if any(raiser_of(name) or is_one_of("database_errors", name) for name in caught):
            return True
        used = {self._reader.path(call.func).partition(".")[0] for call in calls}
        if any(
            unlisted_library(module) for module in used & {name.partition(".")[0] for name in caught if "." in name}
        ):
            return True  # An unlisted SDK's call and its own error.
        may_be_network = any(re.search(_BROAD, name) for name in caught)
        uses = self._graph.wrapped_by.get(scope_of(retry.at), [])
        wrapped = [statement for _, function in uses[:_MOST_USES] for statement in function.node.body]
        if any(call in self._outbounds.at for call in calls) or self._outbounds.reached([*attempt.body, *wrapped]):
            return may_be_network or any(not is_one_of("builtin_errors", name) for name in caught)
        return may_be_network and retry.pause != "none" and any(map(self._is_opaque, calls))

    def _is_opaque(self, call: ast.Call, depth: int = 0) -> bool:
        """Whether it runs code that cannot be read, and so may leave the process."""
        if functions := self._graph.runs.get(call):
            inner = (each for function in functions for each in function.calls if not is_log(each))
            return depth < 2 and any(self._is_opaque(each, depth + 1) for each in inner)
        if UNKNOWN in self._reader.values(call.func):
            return not is_one_of("local_methods", last_name(call))
        path = self._reader.path(call.func)
        return is_third_party(path) or path.startswith("importlib.import_module()")

    def _catch(self, retry: FoundRetry, handler: ast.ExceptHandler, again: list[Path], attempt: ast.Try) -> None:
        """`again` holds the handler's ways to another attempt after a bad request."""
        retry.handlers.append(handler)
        if any(not path.rests_on([handler.name], self._reader) for path in again):
            retry.catches += self._reader.type_names(handler.type)
        earlier = (each for each in attempt.handlers[: attempt.handlers.index(handler)] if each not in retry.handlers)
        retry.selective = not retry.catches or sorts_out(earlier, self._reader)

    def _after_statuses(self, loop: Loop, own: list[ast.AST]) -> FoundRetry | None:
        """A loop that goes round again on a bad status, with no exception."""
        if not any(isinstance(node, ast.Call) and self._is_request(node) for node in own):
            return None
        if not status_tests([loop, *own], self._reader):
            return None
        asked = [path for path in Flow(self._reader, 200).paths(loop.body) if self._asks(path)]
        failing = self._again(loop.body, loop, UNAVAILABLE) or self._again(loop.body, loop, 429)
        failing = [path for path in failing if not path.rests_on(self._answers(own), self._reader)]
        if not any(map(self._asks, failing)) or not self._ends_on_success(loop, asked, loop.body):
            return None
        steps = [step for path in failing for step in path.steps]
        return FoundRetry(loop, "a loop", list(loop.body), pause=pause_in(steps, self._reader, self._outbounds))

    def _after_false(self, loop: Loop, own: list[ast.AST]) -> FoundRetry | None:
        """A loop that repeats a write until its function says that it worked. With a read, that is a poll."""
        for test, when_true, when_false in result_tests(loop, own):
            call = call_behind(test, own)
            if call is None or not any(map(_answers_false_for_failure, self._reader.targets.get(call, ()))):
                continue
            if not any(map(self._outbounds.is_write, self._outbounds.through(call))):
                continue
            failing = self._again(when_false, loop, None)
            if failing and (when_true is None or not self._again(when_true, loop, None)):
                pause = pause_in([step for path in failing for step in path.steps], self._reader, self._outbounds)
                return FoundRetry(loop, "a loop", [call], pause=pause, selective=True, reads_result=True)
        return None

    def _answers(self, own: list[ast.AST]) -> set[str]:
        """The variables that hold what the loop's request, or a function of the project, gave back."""
        assignments = (node for node in own if isinstance(node, ast.Assign))
        calls = ((each, call) for each in assignments for call in find(each.value, ast.Call))
        kept = (each for each, call in calls if self._is_request(call) or isinstance(each.targets[0], ast.Tuple))
        return {name.id for each in kept for name in find(each.targets, ast.Name)}

    def _is_request(self, call: ast.Call) -> bool:
        return any(reach.outbound.library.kind == "http" for reach in self._outbounds.through(call))

    def _asks(self, path: Path) -> bool:
        return any(map(self._is_request, find(path.steps, ast.Call)))

    def _statuses(self, loop: Loop, own: list[ast.AST], retry: FoundRetry) -> set[float]:
        """The statuses for which it surely goes round again: those that it names, and a bad request."""
        tests = status_tests([loop, *own], self._reader)
        if not tests or retry.reconnects:
            return set()
        variables = {name.id for name in find(tests, ast.Name) if name.id in scope_of(loop).bindings}
        variables -= {dotted(each.target) for each in own if isinstance(each, (ast.AugAssign, ast.For))}
        variables -= {dotted(getattr(loop, "target", None))}
        blocks = [[*each.body, *following(each)] for each in retry.handlers if set(walk(each)).intersection(tests)]
        if any(not any(test in set(walk(each)) for each in retry.handlers) for test in tests):
            blocks.append(loop.body)

        def is_retried(status: int) -> bool:
            paths = (path for block in blocks for path in self._again(block, loop, status))
            return any(
                (set(path.steps) & {*tests} or getattr(loop, "test", None) in tests)
                and not path.rests_on(variables, self._reader)
                for path in paths
            )

        named = {int(number) for numbers in tests.values() for number in numbers if 400 <= number < 600} - {401}
        is_default = is_retried(599)  # Then a 5xx is retried whether or not it is named.
        candidates = {*BAD_REQUESTS, *(status for status in named if status < 500 or not is_default)}
        found = set(filter(is_retried, candidates))
        if 404 in found and 422 not in named:
            found.discard(422)  # It stands for every other 4xx, and one example is enough.
        return {*found, UNAVAILABLE} if is_default else {*found}

    def _recursion(self, call: ast.Call, scope: LexicalScope) -> FoundRetry | None:
        passed = [b.value for name in find(call, ast.Name) for b in scope.bindings.get(name.id, ()) if b.value]
        counts = bool(find(call, ast.BinOp)) or any(map(_is_a_step, passed))
        for attempt in scope.tries:
            for handler in (each for each in attempt.handlers if call in find(each, ast.Call)):
                pause = pause_in([handler], self._reader, self._outbounds)
                retry = FoundRetry(call, "recursion", list(attempt.body), pause=pause)
                if (pause in ("none", "unknown") and not counts) or not self._is_remote(attempt, [handler], retry):
                    return None
                if not paths_to(call, handler.body, UNAVAILABLE, self._reader) + paths_to(
                    call, handler.body, 429, self._reader
                ):
                    return None
                self._catch(retry, handler, paths_to(call, handler.body, 400, self._reader), attempt)
                return self._bounded(retry, counts, scope)
        if not any(map(self._is_request, scope.calls)) or paths_to(call, scope.node.body, 200, self._reader):
            return None
        failing = [path for each in (UNAVAILABLE, 429) for path in paths_to(call, scope.node.body, each, self._reader)]
        pause = pause_in(list(failing[0].steps), self._reader, self._outbounds) if failing else "none"
        if not failing or (pause == "none" and not counts):
            return None
        body: list[ast.AST] = [each for each in scope.calls if start(each) < start(call)]
        retry = FoundRetry(call, "recursion", body, pause=pause)
        retry.statuses = {
            each for each in (400, 429, UNAVAILABLE) if paths_to(call, scope.node.body, each, self._reader)
        }
        return self._bounded(retry, counts, scope)

    def _bounded(self, retry: FoundRetry, counts: bool, scope: LexicalScope) -> FoundRetry:
        """A test of a parameter or a counter may end a recursion that does not pass on a count."""
        tested = {dotted(node) for branch in scope.branches for node in find(branch.test, (ast.Name, ast.Attribute))}
        changed = {dotted(each.target) for each in find(scope.node.body, ast.AugAssign)}
        switches = any(isinstance(each, ast.Constant) for each in walk(retry.at)) and tested & set(scope.bindings)
        retry.bounded = counts or (None if tested & changed or switches else False)
        return retry


def paths_to(call: ast.Call, block: list[ast.stmt], status: int, reader: Reader) -> list[Path]:
    """The ways to a call in a block, from a few statements before it."""
    end = bisect_right(block, start(call), key=start)
    around = {call, *ancestors(call)}
    paths = Flow(reader, status).paths(block[max(0, end - _MOST_BEFORE) : end])
    return [path for path in paths if not around.isdisjoint(path.steps)]


def sorts_out(handlers: Iterator[ast.ExceptHandler], reader: Reader) -> bool:
    """Whether these earlier handlers take some kind of failure away from a retry."""
    return any(not re.search(_STOPS, name) for handler in handlers for name in reader.type_names(handler.type))


def _answers_false_for_failure(function: LexicalScope) -> bool:
    handlers = [handler for attempt in function.tries for handler in attempt.handlers]
    given = (each.value for each in find(handlers, ast.Return))
    return any(each is None or is_constant(each, False) or is_constant(each, None) for each in given) or any(
        last_name(each) in ("ok", "is_success") or (isinstance(each, ast.Compare) and mentions(each, "^status_code$"))
        for each in function.results
    )


def _is_a_step(value: ast.expr) -> bool:
    """As in `tries = given + 1`."""
    return isinstance(value, ast.BinOp) and isinstance(value.right, ast.Constant) and value.right.value == 1


def _pops(call: ast.Call) -> bool:
    return last_name(call) == "pop" and not any(isinstance(getattr(each, "value", 0), str) for each in call.args)


def _is_empty(test: ast.expr, taken: bool, answers: set[str]) -> bool:
    """Whether a test that went this way found the answer to be empty."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return _is_empty(inner, not taken, answers)
        case ast.Compare(left=ast.Name(id=name), ops=[op], comparators=[other]) if is_constant(other, None):
            return name in answers and isinstance(op, ast.Is) == taken
        case ast.Attribute(value=answer, attr="choices" | "content" | "text"):
            return _is_empty(answer, taken, answers)
    return isinstance(test, ast.Name) and test.id in answers and not taken
