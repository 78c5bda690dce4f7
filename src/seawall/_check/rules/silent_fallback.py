"""Check 9: a remote failure is never turned into ordinary-looking data in silence."""

import ast
import re
from bisect import bisect_left
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.failures import Catch, catches, is_logged_below, logs
from seawall._check.model.flow import Flow
from seawall._check.model.intent import may_be_lost
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.results import holders_of_response, unchecked_responses, uses_of
from seawall._check.model.retry import STATUS
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    EXITS,
    LOOPS,
    always_exits,
    dotted,
    enclosing,
    find,
    following,
    is_constant,
    is_discarded,
    is_log,
    last_name,
    mentions,
    parent,
    receiver,
    start,
    walk,
)
from seawall._check.rules.contract import RuleVerdict, rule

_SIGNS_OF_FAILURE = (
    r"(?<![a-z])err|error|stderr|fail|degraded|stale|fallback|unavailable|unhealthy|unreachable|unknown|offline|^down$"
    r"|^[45]\d\d$|invalid|partial|in.progress|pending|timed_?out|^(from_cache|cached|timeout|retry)$"
)
_ABSENT = r"^(404|409|410|304)$|not.?found|no.?such|does.?not.?exist|exists|conflict|gone"
_TESTS_ONLY = (
    r"(^|_)(is|has|can|check|test|ping|probe|health\w*|ready|wait|exists|valid\w*|verify|try|detect|discover|guess)"
    r"(_|$)"
)
_TIDIES = (
    r"close|clean|shutdown|disconnect|teardown|__del__|__a?exit__|quit|stop|cancel|release|logout|rollback|telemetry"
)
_TESTS_BODY = rf"{STATUS}|^errors?(_\w+)?$|^success$"
_CACHES = r"functools\.(lru_)?cache(\(\))?"
_KEEPS_BODY = ("write", "write_bytes", "write_text", "ContentFile", "set", "save")
_PLAIN_CALLS = {"dict", "list", "set", "tuple", "str", "int", "float", "Decimal", "get", "sleep", "rollback", "jsonify"}


@rule(
    "silent-fallback",
    check="Fallback defined",
    section="Fallback and graceful degradation",
    why='An outage looks like "there is nothing": users act on wrong data, and no alarm goes off.',
    fix="Let the error out, or log and count it and mark the answer as degraded.",
    bad="""
        import requests

        def offers():
            try:
                return requests.get("https://offers.example/", timeout=2).json()
            except requests.RequestException:
                return []
    """,
    good="""
        import logging, requests

        def offers():
            try:
                return {"offers": requests.get("https://offers.example/", timeout=2).json()}
            except requests.RequestException:
                logging.exception("offers are unavailable")
                return {"offers": [], "degraded": True}
    """,
)
def silent_fallback(code: Codebase) -> Iterator[RuleVerdict]:
    for catch in catches(code):
        yield _judge_cache(catch, code) or _judge_handler(catch, code)
    retried = {retry.at for retry in code.retries}
    for outbound in code.outbounds.calls:
        asks_for_data = outbound.library.kind == "http" and outbound.verbs != {"head"}
        if asks_for_data and enclosing(outbound.call, LOOPS) not in retried:
            for holder in holders_of_response(outbound, code):
                if not any(logs(scope_of(each).node.body) for each in holder.calls[1:]):
                    yield from _judge_statuses(holder, code)
            yield from _judge_unchecked(outbound, code)
        if outbound.library.name == "requests":
            yield from _judge_truth_tests(outbound, code)
        if (guard := code.guards.around(outbound.call)) and guard.has_fallback:
            yield RuleVerdict("pass", outbound.call, "Seawall's Fallback", guard.name)


def _judge_cache(catch: Catch, code: Codebase) -> RuleVerdict | None:
    """A cache with no expiry keeps what a handler returns, though not what it raises."""
    function = catch.scope
    cache = next((each for each in function.decorators if re.fullmatch(_CACHES, code.reader.path(each))), None)
    if cache is None or not always_exits(catch.handler.body, (ast.Return,)) or find(catch.handler, ast.Raise):
        return None
    is_cleared = any(last_name(receiver(each)) == function.name for each in code.calls_named("cache_clear"))
    expires = any(re.search("ttl|expir", name) for name in function.positional)
    if is_cleared or expires or not catch.reaches or code.contexts.of(catch.at) == "script":
        return None
    message = f"`{last_name(cache)}` keeps what line {catch.handler.lineno} makes of a failure, long after the outage."
    return RuleVerdict("defect", catch.at, message, catch.dependency, fix_at=catch.handler)


def _judge_handler(catch: Catch, code: Codebase) -> RuleVerdict:
    handler, name = catch.handler, catch.scope.name.lower()
    if always_exits(handler.body, (ast.Raise,)):
        return RuleVerdict("pass", catch.at, "the error is raised", catch.dependency)
    after = [] if always_exits(handler.body) else [*getattr(catch.attempt, "finalbody", []), *following(catch.attempt)]
    tidies = re.search(_TIDIES, name) or all(re.search(_TIDIES, dotted(c)) for c in find(catch.attempt.body, ast.Call))
    heard = [each for each in handler.body if not _is_debug_log(each)]
    if _lets_through(catch):
        message = f"The handler at line {handler.lineno} passes a check that could not be made, with no log or metric."
        return RuleVerdict("defect", catch.at, message, catch.dependency, handler=handler)
    if tidies or re.search(_TESTS_ONLY, name) or not _has_silent_path(heard, handler.name, code):
        return RuleVerdict("pass", catch.at, "the error is handled", catch.dependency)
    if is_logged_below(catch, code):
        return RuleVerdict("pass", catch.at, "the error is handled", catch.dependency)
    if logs(after) or mentions(after, _SIGNS_OF_FAILURE) or find(after, ast.Raise) or _returns_flag(after):
        return RuleVerdict("pass", catch.at, "the error is handled", catch.dependency)
    gives_data = find(
        [*handler.body, *catch.attempt.body, *getattr(catch.attempt, "orelse", [])], (ast.Return, ast.Assign)
    )
    is_cache = catch.dependency == "redis" and not find(handler.body, ast.Return)
    waits = enclosing(catch.attempt, ast.While) or catch.scope.mentions("sleep")
    certain = [reach for reach in catch.reaches if not reach.outbound.may_be_local]
    log = "log" if heard == handler.body else "log above debug level"
    has_result = not all(is_constant(each, None) for each in catch.scope.results)
    if (
        not (gives_data and (has_result or after))
        or is_cache
        or waits
        or (heard != handler.body and not any(each.value for each in find(heard, ast.Return)))
        or _only_looks(catch)
        or may_be_lost(catch.attempt)
        or _is_not_done_yet(catch, code)
        or _is_told_by_callers(catch, code)
        or code.outbounds.reached(after)
        or any(isinstance(each.value, ast.Await) for each in find(after, ast.Return))  # It asks somewhere else.
        or (catch.reaches and not catch.is_specific and (not certain or certain[0].hops > 2))
    ):
        return RuleVerdict("review", catch.at, f"A failure is ignored with no {log} or metric.", catch.dependency)
    message = f"The handler at line {handler.lineno} hides a remote failure: no {log}, metric or flag."
    return RuleVerdict("defect", catch.at, message, catch.dependency, handler=handler)


def _lets_through(catch: Catch) -> bool:
    """A check that says yes when it fails."""
    match catch.handler.body:
        case [ast.Return(value=ast.Constant(value=True))]:
            return re.search(r"(^|_)(verify|valid\w*|allowed|authori[sz]ed?)(_|$)", catch.scope.name) is not None
    return False


def _is_debug_log(statement: ast.stmt) -> bool:
    """Production seldom keeps these."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and is_log(call) and last_name(call) == "debug"


def _only_looks(catch: Catch) -> bool:
    """Whether it tries one candidate after another, an address that few servers have, or only whether one answers."""
    rest = [*catch.attempt.body, *following(catch.attempt)]
    tries_each = enclosing(catch.attempt, ast.For) and find(rest, (ast.Return, ast.Break))
    knocks = [r for r in catch.reaches if r.outbound.verbs == {"head"} or (_is_get(r) and is_discarded(r.site))]
    discovers = any("/.well-known/" in each.outbound.url for each in catch.reaches)
    return bool(tries_each or knocks or discovers)


def _is_not_done_yet(catch: Catch, code: Codebase) -> bool:
    """A wait for a task's result also runs out while all is well."""
    is_timeout = all(name.endswith("TimeoutError") for name in code.reader.type_names(catch.handler.type))
    return is_timeout and {each.outbound.library.name for each in catch.reaches} == {"Celery result"}


def _is_told_by_callers(catch: Catch, code: Codebase) -> bool:
    """Whether the failure becomes None, and each caller tests for that and then raises, logs or admits it."""
    last = catch.handler.body[-1] if catch.handler.body else None
    if not isinstance(last, ast.Return) or not (last.value is None or is_constant(last.value, None)):
        return False
    callers = code.graph.callers.get(catch.scope, [])
    return bool(callers) and all(_reports_none(each) for each in callers)


def _reports_none(call: ast.Call) -> bool:
    statement = enclosing(call, ast.stmt)
    kept = dotted(statement.targets[0]) if isinstance(statement, ast.Assign) else last_name(call)
    for branch in (
        (each for each in (statement, *following(statement)[:3]) if isinstance(each, ast.If)) if statement else ()
    ):
        if mentions(branch.test, f"^{re.escape(kept.lower())}$"):
            return bool(logs(branch) or find(branch, ast.Raise) or mentions(branch, _SIGNS_OF_FAILURE))
    return False


def _is_get(reach: Reach) -> bool:
    return reach.outbound.verbs == {"get"} and not reach.hops


def _has_silent_path(block: list[ast.stmt], error: str | None, code: Codebase) -> bool:
    """Whether some failure other than "not found" gets through this block with nothing said."""
    for position, statement in enumerate(block):
        if isinstance(statement, ast.If):
            rest = block[position + 1 :]
            absent = re.search(_ABSENT, code.reader.behind(statement.test, 1), re.MULTILINE)
            negated = any(
                isinstance(op, (ast.NotEq, ast.NotIn)) for c in find(statement.test, ast.Compare) for op in c.ops
            )
            negated |= isinstance(statement.test, ast.UnaryOp)
            if absent:
                return _has_silent_path([*(statement.body if negated else statement.orelse), *rest], error, code)
            if Flow(code.reader, 503).decide(statement.test) is False:
                return _has_silent_path([*statement.orelse, *rest], error, code)
            if not mentions(statement.test, STATUS) or negated:
                return not _speaks(block[position:], error)
            reraised = code.reader.numbers(statement.test) if always_exits(statement.body, (ast.Raise,)) else {500}
            return (
                max(reraised, default=0) >= 500
                and not _speaks([*statement.orelse, *rest], error)
                and not logs(statement)
            )
        if _speaks([statement], error):
            return False
        if isinstance(statement, EXITS):
            break
    return True


def _speaks(block: list[ast.stmt], error: str | None) -> bool:
    uses_error = any(name.id == error for name in find(block, ast.Name))
    acts = any(last_name(call) not in _PLAIN_CALLS for call in find(block, ast.Call))
    counts = find(block, (ast.Raise, ast.AugAssign, ast.Assert))
    return bool(uses_error or acts or counts or mentions(block, _SIGNS_OF_FAILURE) or _returns_flag(block))


def _returns_flag(block: list[ast.stmt]) -> bool:
    """A boolean says that something failed, and a sentence says why."""
    results = [each.value for each in walk(block) if isinstance(each, (ast.Return, ast.Assign)) and each.value]
    constants = [each.value for each in find(results, ast.Constant) if not _is_data(each)]
    return any(isinstance(value, bool) or (isinstance(value, str) and " " in value) for value in constants)


def _is_data(constant: ast.Constant) -> bool:
    """As in `{"in_stock": True}`. A key that admits the failure is a sign of failure."""
    return constant.value is True and isinstance(parent(constant), ast.Dict)


def _judge_unchecked(outbound: Outbound, code: Codebase) -> Iterator[RuleVerdict]:
    """A body that is used with no look at the status, here or where the response is returned to."""
    for site, reads in unchecked_responses(outbound, code):
        functions = {scope_of(each) for each in (site, *reads)}
        if any(each.mentions(_TESTS_BODY) or re.search(_TESTS_ONLY, each.name) for each in functions):
            continue
        later = (each for read in reads for each in scope_of(read).branches if start(each) > start(read))
        if any(logs(each) or find(each, ast.Raise) for each in later):
            continue  # What the body says is tested instead.
        if use := next(filter(None, (_taken_on_trust(each, code) for each in reads)), None):
            message = f"The status is never read, so line {use.lineno} takes an error's body for an answer."
            yield RuleVerdict("defect", site, message, code.dependency(outbound), cause=outbound.scope.node)
        elif reads and code.contexts.of(site) in ("request", "task"):
            message = "The status is never read, so an error's body may pass for an answer."
            yield RuleVerdict("review", site, message, code.dependency(outbound))


def _taken_on_trust(read: ast.Attribute, code: Codebase) -> ast.expr | None:
    """Where any body will do: it is used as it is, or a default stands in for a key that it lacks."""
    function, above = scope_of(read), parent(read)
    parsed = above if isinstance(above, ast.Call) and last_name(above) in ("json", "loads") else None
    if parsed is None:
        is_passed_on = function in code.handlers  # The client of a proxy sees the error for what it is.
        is_stored = isinstance(above, ast.Assign) and isinstance(above.targets[0], (ast.Attribute, ast.Subscript))
        is_kept = (isinstance(above, ast.Return) and not is_passed_on) or is_stored or last_name(above) in _KEEPS_BODY
        return read if is_kept and read.attr in ("text", "content") else None
    for call in (each for each in function.calls if last_name(each) == "get" and start(each) >= start(read)):
        has_default = len(call.args) == 2 or isinstance(parent(call), ast.BoolOp)
        wholes = (value for value in code.reader.foreign(receiver(call)) if value.path.endswith("()"))
        if has_default and any(parsed in value.calls[-1:] for value in wholes):
            return call
    return None


def _judge_truth_tests(request: Outbound, code: Codebase) -> Iterator[RuleVerdict]:
    """A response of requests' is false for any 4xx or 5xx, so `if response and not response.ok` never holds."""
    uses = uses_of(request.call, code)
    if any(isinstance(parent(each), ast.UnaryOp) for each in uses):
        return  # `not response` sees every failure.
    for use in uses:
        both = parent(use)
        parts = both.values if isinstance(both, ast.BoolOp) and isinstance(both.op, ast.And) else []
        later = (
            each for each in parts if start(each) > start(use) and dotted(use) in map(dotted, find(each, ast.Name))
        )
        if any(_looks_for_failure(each, code) for each in later):
            message = f"`{dotted(use)}` is false for any 4xx or 5xx, so this test never sees a failure."
            yield RuleVerdict("defect", use, message, code.dependency(request), fix_at=use)


def _looks_for_failure(test: ast.expr, code: Codebase) -> bool:
    failures = (Flow(code.reader, status).decide(test) for status in range(400, 600))
    return Flow(code.reader, 200).decide(test) is False and any(failures)


def _judge_statuses(request: Reach, code: Codebase) -> Iterator[RuleVerdict]:
    """`if response.ok: return data`, with nothing said otherwise."""
    holder = enclosing(request.site, (ast.Assign, ast.withitem))
    target = holder.targets[0] if isinstance(holder, ast.Assign) else getattr(holder, "optional_vars", None)
    scope = scope_of(request.site)
    if not isinstance(target, ast.Name) or re.search(_TESTS_ONLY, scope.name) or scope.mentions("raise_for_status"):
        return
    first = bisect_left(scope.branches, start(request.site), key=start)
    branches = [each for each in scope.branches[first : first + 20] if mentions(each.test, f"^{target.id.lower()}$")]
    if any(max(code.reader.numbers(each.test), default=0) >= 500 for each in branches) or enclosing(target, ast.While):
        return
    choices = (
        each for each in scope.results if isinstance(each, ast.IfExp) and not branches and not logs(scope.node.body)
    )
    for choice in (each for each in choices if mentions(each.test, f"^{target.id.lower()}$")):
        outcome = Flow(code.reader, 503).decide(choice.test)
        instead = choice.body if outcome else choice.orelse
        if outcome is not None and not find(instead, (ast.Name, ast.Call)) and not _speaks([ast.Return(instead)], None):
            message = f"A 5xx becomes an ordinary answer at line {choice.lineno}: no log, metric or flag."
            yield RuleVerdict("defect", request.site, message, code.dependency(request.outbound))
    for branch in branches:
        success, failure_too = (Flow(code.reader, status).decide(branch.test) for status in (200, 503))
        if success is None or failure_too in (None, success) or isinstance(parent(branch), ast.If):
            continue
        good, bad = (branch.body, branch.orelse) if success else (branch.orelse, branch.body)
        after = following(branch)
        failure = bad if always_exits(bad) else [*bad, *after]
        results = [each.value for each in find(good or after, ast.Return) if each.value]
        filled = {dotted(each.targets[0]) for each in find(good, ast.Assign) if mentions(each.value, "^json$")}
        results += [each.value for each in find(after, ast.Return) if each.value and dotted(each.value) in filled]
        gives_data = results and not _returns_flag(good)
        if gives_data and not _speaks(failure, target.id):
            message = f"A 5xx falls through the test at line {branch.lineno}: no log, metric or flag."
            yield RuleVerdict("defect", request.site, message, code.dependency(request.outbound))
        return
