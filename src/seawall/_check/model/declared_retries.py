"""Retries that are asked for with arguments: the helper libraries, urllib3 and Seawall."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

from seawall._check.model.guards import Guard, Guards
from seawall._check.model.libraries import table
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry, Pause
from seawall._check.model.scopes import LexicalScope, defined_by
from seawall._check.model.syntax import FUNCTIONS, argument, find, last_name, parent, receiver, walk, words
from seawall._check.model.values import UNKNOWN


@dataclass(frozen=True)
class Retrier:
    name: str
    made_by: str
    stop: list[str]
    """Options that end it. The first is a count, or holds a call to `counted_by`."""
    positional: list[str] = field(default_factory=list)
    counted_by: str = ""
    never: str = "(?!)"
    default_attempts: int | None = None
    first_try: int = 0
    """1 if the count leaves out the first attempt."""
    needs_number: bool = False
    misses_generators: bool = False
    misses_coroutines: bool = False
    wait: list[str] = field(default_factory=list)
    jittered: str = "(?!)"
    jitter_by_default: bool = False
    jitter_switch: str = ""
    jitter_range: str = ""
    """An option that is random if it is a pair, and a fixed step if it is a number."""
    catches: str = ""
    filter: str = ""
    result_test: str = ""
    """For a helper that looks at results and not at errors, the option that judges them."""
    statuses: str = ""
    methods: list[str] = field(default_factory=list)


@cache
def _retriers() -> list[Retrier]:
    return [Retrier(**entry) for entry in table()["retrier"]]


@lru_cache(maxsize=20_000)
def _retrier_of(path: str) -> Retrier | None:
    if not re.search("retry|backoff|adapter", path, re.IGNORECASE):
        return None
    return next((retrier for retrier in _retriers() if re.fullmatch(retrier.made_by, path)), None)


def helper_retries(scopes: list[LexicalScope], reader: Reader) -> Iterator[FoundRetry]:
    bodies: dict[ast.AST, list[ast.AST]] = defaultdict(list)
    for scope in scopes:
        for decorator in scope.decorators:
            for value in reader.foreign(decorator):
                if value.calls:
                    bodies[value.calls[0]] += scope.node.body
                elif (retrier := _retrier_of(value.path)) and not _is_idle(decorator, retrier):
                    yield _described(decorator, retrier, {}, reader, list(scope.node.body))
        for loop in scope.loops:
            for value in reader.foreign(loop.iter) if not isinstance(loop, ast.While) else []:
                bodies[value.calls[0] if value.calls else loop] += loop.body
    for call, callees in reader.library_calls.items():
        for value in callees if call.args else []:
            if value.calls and _retrier_of(value.path.partition("()")[0]):
                bodies[value.calls[0]] += _statements([call.args[0]], reader)
    sessions = _sessions_by_policy(list(reader.calls_named("mount", "PoolManager")), reader)
    for call in reader.library_calls:
        if (retrier := _retrier_of(reader.path(call.func))) and (retry := _helper(call, retrier, reader)):
            retry.body, retry.clients = bodies[call], sessions[call]
            if not _is_idle(call, retrier):
                yield retry


def _is_idle(use: ast.expr, retrier: Retrier) -> bool:
    """Making a generator or a coroutine cannot fail, so a decorator that does not know them never runs one again."""
    function = parent(use)
    if retrier.misses_coroutines and isinstance(function, ast.AsyncFunctionDef):
        return True
    if not retrier.misses_generators or not isinstance(function, FUNCTIONS):
        return False
    return bool(find(function.body, (ast.Yield, ast.YieldFrom)))


def _statements(callables: list[ast.AST], reader: Reader) -> list[ast.AST]:
    found: list[ast.AST] = []
    for node in callables:
        functions = [defined_by(node)] if isinstance(node, FUNCTIONS) else []
        functions += reader.functions(node) if isinstance(node, ast.expr) else []
        found += [statement for function in functions for statement in function.node.body] or [node]
    return list(dict.fromkeys(found))


def _sessions_by_policy(mounts: list[ast.Call], reader: Reader) -> dict[ast.Call, list[ast.Call]]:
    sessions: dict[ast.Call, list[ast.Call]] = defaultdict(list)
    for mount in mounts:
        made = [value.calls[0] for value in reader.foreign(receiver(mount)) if value.calls] or [mount]
        adapters = [call for value in reader.foreign(argument(mount, "adapter", 1)) for call in value.calls]
        inner = [argument(adapter, "max_retries") for adapter in adapters] + [argument(mount, "retries")]
        for policy in [*adapters, *(call for each in inner for value in reader.foreign(each) for call in value.calls)]:
            sessions[policy] += made
    return sessions


def _helper(call: ast.Call, retrier: Retrier, reader: Reader) -> FoundRetry | None:
    given = dict(zip(retrier.positional, call.args, strict=False))
    names = [*retrier.stop, *retrier.wait, *retrier.methods, retrier.catches, retrier.filter, retrier.statuses]
    options = reader.options(call, [*names, retrier.jitter_switch, retrier.result_test])
    given.update(options.given)
    count = given.get(retrier.stop[0])
    if (retrier.needs_number and not reader.number(count)) or _polls(retrier, given, reader):
        return None
    retry = _described(call, retrier, given, reader, [])
    if options.hidden or options.forwarded:
        retry.bounded, retry.pause, retry.selective = retry.bounded or None, "unknown", True
    return None if retry.attempts == 1 else retry


def _polls(retrier: Retrier, given: dict[str, ast.expr], reader: Reader) -> bool:
    """Whether it goes round only for a result that is not there yet."""
    condition = given.get(retrier.result_test or retrier.catches)
    text = reader.behind(condition, 1) if condition else ""
    tests = set(re.findall(r"^retry_\w+", text, re.MULTILINE))
    by_result = retrier.result_test or (tests and tests <= {"retry_if_result", "retry_if_not_result"})
    return bool(by_result) and not re.search(r"status_code|^ok$|^[45]\d\d$", text, re.MULTILINE)


def _described(
    at: ast.AST, retrier: Retrier, given: dict[str, ast.expr], reader: Reader, body: list[ast.AST]
) -> FoundRetry:
    retry = FoundRetry(at, retrier.name, body, pause=_pause(retrier, given, reader))
    stops = {name: given[name] for name in retrier.stop if name in given}
    live = [each for each in stops.values() if not reader.is_only(each, None) and reader.number(each) != -1]
    live = [each for each in live if not re.search(retrier.never, words(each))]
    count = given.get(retrier.stop[0])
    if retrier.counted_by and count:
        calls = [
            made for node in walk(count) if isinstance(node, ast.expr) for v in reader.foreign(node) for made in v.calls
        ]
        count = next((argument(c, "max_attempt_number", 0) for c in calls if last_name(c) == retrier.counted_by), None)
    if (number := reader.number(count)) is not None and number >= 0:
        retry.attempts = number + retrier.first_try
    elif not stops:
        retry.attempts = retrier.default_attempts
    switched_off = len(stops) == len(retrier.stop) or (retrier.statuses and retrier.stop[0] in stops)
    retry.bounded = bool(live or (retrier.default_attempts and not switched_off))
    if retrier.catches:
        retry.catches, retry.selective = _caught(given.get(retrier.catches), reader)
        retry.selective |= retrier.filter in given
    if statuses := given.get(retrier.statuses):
        retry.statuses = reader.numbers(statuses)
    for methods in (given[name] for name in retrier.methods if name in given):
        anything = reader.is_only(methods, None) or reader.is_only(methods, False)
        retry.resends_posts = anything or bool(re.search(r"^(post|patch)$", reader.behind(methods, 1), re.MULTILINE))
    return retry


def _pause(retrier: Retrier, given: dict[str, ast.expr], reader: Reader) -> Pause:
    if retrier.jitter_by_default:
        switch = given.get(retrier.jitter_switch)
        return "growing" if reader.is_only(switch, None) or reader.number(switch) == 0 else "jittered"
    waits = {name: given[name] for name in retrier.wait if name in given and reader.number(given[name]) != 0}
    text = "\n".join([*waits, reader.behind(waits.values())])
    spread = waits.get(retrier.jitter_range)
    if re.search(retrier.jittered, text) or (spread and reader.number(spread) is None):
        return "jittered"
    if retrier.counted_by and any(UNKNOWN in reader.values(each) or "wait_" not in text for each in waits.values()):
        return "unknown"
    if not waits or "wait_none" in text:
        return "none"
    return "growing" if re.search("exponential|increment|factor|chain|jitter", text) else "fixed"


def _caught(condition: ast.expr | None, reader: Reader) -> tuple[list[str], bool]:
    """The types that a `retry=` or `on=` names, and whether it also tests the error."""
    if condition is None:
        return ["Exception"], False
    values = reader.values(condition)
    parts = [part for value in values if isinstance(value, ast.BinOp) for part in find(value, ast.Call)]
    calls = parts or [value.calls[0] for value in reader.foreign(condition) if value.calls]
    predicates = [call for call in calls if last_name(call).startswith("retry_")]
    if not predicates:
        is_test = any(isinstance(v, ast.Lambda) or (isinstance(v, LexicalScope) and v.is_function) for v in values)
        return ([], True) if is_test else (reader.type_names(condition), False)
    if [last_name(call) for call in predicates] == ["retry_if_not_exception_type"]:
        return ["?"], True
    by_type = [call for call in predicates if last_name(call) == "retry_if_exception_type"]
    types = [argument(call, "exception_types", 0) for call in by_type]
    joined = any(isinstance(value, ast.BinOp) and isinstance(value.op, ast.BitAnd) for value in values)
    return [name for each in types for name in reader.type_names(each)], joined or not by_type


def seawall_retries(guards: Guards, reader: Reader) -> Iterator[FoundRetry]:
    for guard, covered in guards.protected.items():
        if guard.has("retry") and not reader.is_only(argument(guard.use, "idempotent"), False):
            yield seawall_retry(guard, reader, _statements(covered, reader))


def seawall_retry(guard: Guard, reader: Reader, body: list[ast.AST]) -> FoundRetry:
    retry = FoundRetry(guard.use, "Seawall", body, attempts=3, pause="jittered", selective=True, has_budget=True)
    if transient := guard.setting("transient"):
        retry.statuses = reader.numbers(transient)
        if "Exception" in reader.type_names(transient):
            retry.catches, retry.selective = ["Exception"], False
    for made in (value.calls[0] for value in reader.foreign(guard.setting("retry")) if value.calls):
        if attempts := argument(made, "attempts", 0):
            retry.attempts = reader.number(attempts)
        jitter = argument(made, "jitter")
        retry.pause = "growing" if reader.is_only(jitter, None) or "none" in reader.strings(jitter) else "jittered"
        retry.has_budget = not reader.is_only(argument(made, "budget"), None)
    return retry
