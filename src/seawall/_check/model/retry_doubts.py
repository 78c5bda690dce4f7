"""Code that has a retry's shape and may be something else: a poll, a supervisor, a prompt or a lost race."""

import ast
import re

from seawall._check.model.flow import Flow
from seawall._check.model.libraries import is_one_of, is_third_party, raiser_of
from seawall._check.model.outbound import Reach
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    dotted,
    enclosing,
    find,
    is_constant,
    is_discarded,
    is_log,
    last_name,
    mentions,
    parent,
    start,
)

_UNFINISHED = r"^(pending|running|processing|in.progress|queued|ready|done|completed?|finished|issued|active)$"
_KNOCKS = ("ping", "connect", "connect_ex", "create_connection", "ensure_connection", "head", "get", "urlopen")
_CONNECTS = r"connect|(raw|ensure|get)_connection|ping"
_PROMPTS = (
    r"(click|typer)\.(prompt|confirm)|getpass\.getpass|prompt_toolkit\..*prompt|(rich\.prompt|questionary)\..*ask"
)
_LISTENS = ("subscribe", "psubscribe", "listen", "start_consuming", "drain_events")
_RACES = (
    r"deadlock|integrityerror|serializationfailure|could not serialize|staledata|watcherror|conditionalcheckfailed"
    r"|optimistic|concurrent.?(update|modif)|version.?conflict|precondition.?failed"
)
_DIVIDES = (ast.Div, ast.FloorDiv, ast.RShift)
_LOST_RACE = "it may be repeating a transaction that lost a race"
IS_WAITING = "it may be waiting for something to be ready"


def doubt_about(retry: FoundRetry, reaches: list[Reach], reader: Reader) -> str:
    if retry.tool in ("Seawall", "urllib3") or retry.reconnects:
        return ""
    if retry.catches and all(re.search(_RACES, name.lower()) for name in retry.catches):
        return _LOST_RACE
    if retry.is_queued:
        return _doubt_about_task(retry)
    if reaches and all(re.match(r"\w+://(localhost|127\.0\.0\.1)", each.outbound.url) for each in reaches):
        return IS_WAITING
    is_written = retry.tool in ("a loop", "recursion")
    tests = [branch.test for branch in find(retry.handlers, ast.If)]
    if _raises_until_finished(retry) or (is_written and (_only_knocks(reaches) or _only_connects(retry))):
        return IS_WAITING
    if not is_written:
        return IS_WAITING if _only_follows_success(retry, reaches, reader) else ""
    if _asks_for_less(retry):
        return "it asks for less each time"
    if re.search(_RACES, " ".join(retry.catches).lower()) or mentions(tests, _RACES):
        return _LOST_RACE
    calls = find(retry.at if retry.tool == "a loop" else retry.body, ast.Call)
    helpers = [each for call in calls for function in reader.targets.get(call, []) for each in function.calls]
    if any(_asks_a_person(call, reader) for call in (*calls, *helpers)):
        return "it may be asking a person again"
    starts_a_program = any(reader.path(call) == "subprocess.Popen()" for call in calls)
    if starts_a_program and not reaches and set(retry.catches) == {"OSError"}:
        return "it seems only to start a program on this machine"
    caught = (name for handler in retry.handlers for name in reader.type_names(handler.type))
    if retry.pause == "none" and not reaches and not any(map(_is_remote_error, caught)):
        return "no remote call was seen in it"
    return ""


def _asks_a_person(call: ast.Call, reader: Reader) -> bool:
    is_builtin = isinstance(call.func, ast.Name) and call.func.id in ("input", "getpass")
    return is_builtin or re.fullmatch(_PROMPTS, reader.path(call.func)) is not None


def _doubt_about_task(retry: FoundRetry) -> str:
    attempt = parent(retry.handlers[0]) if retry.handlers else None
    if (
        isinstance(attempt, ast.Try)
        and "Exception" not in retry.catches
        and mentions(attempt.body, "^(nowait|acquire)$")
    ):
        return "it may be waiting for a lock"
    is_own_error = retry.catches and not any("." in name or name == "Exception" for name in retry.catches)
    if is_own_error and all(re.search("Concurren|Busy|AlreadyRunning", name) for name in retry.catches):
        return "it may be waiting for its turn"
    raised = [last_name(each.exc) for each in find(retry.body, ast.Raise) if not enclosing(each, ast.ExceptHandler)]
    tests = [branch.test for branch in find(retry.body, ast.If)]
    return IS_WAITING if is_own_error and set(retry.catches) <= set(raised) and mentions(tests, _UNFINISHED) else ""


def _only_knocks(reaches: list[Reach]) -> bool:
    """Whether it asks only to see that an answer comes, and keeps nothing of it."""
    knocks = (each for each in reaches if not each.hops and last_name(each.site) in _KNOCKS)
    return bool(reaches) and len([each for each in knocks if _is_thrown_away(each.site)]) == len(reaches)


def _only_connects(retry: FoundRetry) -> bool:
    if mentions(retry.body, "^select 1;?$"):
        return True
    calls = [each for each in find(retry.body, ast.Call) if not is_log(each)]
    return bool(calls) and all(re.fullmatch(_CONNECTS, last_name(each)) and _is_only_tried(each) for each in calls)


def _is_only_tried(call: ast.Call) -> bool:
    """An object's `connect` may leave it connected for later, but an engine's makes a connection that nobody keeps."""
    return is_discarded(call) and (last_name(call) != "connect" or "engine" in dotted(call).lower())


def keeps_listening(retry: FoundRetry) -> bool:
    """Whether a decorator restarts a subscriber, which is meant to run for ever."""
    calls = find(retry.body, ast.Call)
    is_endless = any(is_constant(each.test, True) for each in find(retry.body, ast.While))
    return is_endless and not find(retry.body, ast.Return) and any(last_name(each) in _LISTENS for each in calls)


def restarts_worker(retry: FoundRetry, reader: Reader) -> bool:
    """Whether all that it repeats is a function that serves in a loop, and so ends only by failing."""
    calls = [each for each in find(retry.body, ast.Call) if not is_log(each)]
    if retry.tool not in ("a loop", "recursion") or retry.pause == "none" or len(calls) != 1:
        return False
    functions = reader.targets.get(calls[0], [])
    workers = [each for each in functions if _serves(each)]
    return bool(workers) and 2 * len(workers) >= len(functions)


def _serves(function: LexicalScope) -> bool:
    last = function.node.body[-1]
    while isinstance(last, (ast.With, ast.AsyncWith)):
        last = last.body[-1]
    if not isinstance(last, ast.While) or find(last, (ast.Return, ast.Break, ast.Yield)):
        return False
    is_flag = isinstance(last.test, ast.Attribute) and last.test.attr not in map(last_name, function.stores)
    return is_constant(last.test, True) or is_flag


def _only_follows_success(retry: FoundRetry, reaches: list[Reach], reader: Reader) -> bool:
    """Whether the function raises each retried error itself, at a place to which an outage does not lead."""
    raises = [each for each in find(retry.body, ast.Raise) if each.exc]
    retried = {name.rpartition(".")[2] for name in retry.catches}
    asking = {each for each in raises if last_name(each.exc) in retried}
    is_own = all("." not in name or name.endswith(".TryAgain") for name in retry.catches)
    if not asking or not is_own or retried != {last_name(each.exc) for each in asking} or "Exception" in retried:
        return False
    requests = [each.site for each in reaches if each.outbound.library.kind == "http" and not each.hops]
    if not requests or any(enclosing(each, ast.ExceptHandler) or start(each) < start(requests[0]) for each in asking):
        return False
    outage = Flow(reader, 503).paths([each for each in retry.body if isinstance(each, ast.stmt)])
    return all(asking.isdisjoint(find(path.steps, ast.Raise)) for path in outage)


def _asks_for_less(retry: FoundRetry) -> bool:
    """Whether a failure divides a number from which the next request is made, such as the size of a batch."""
    divided = {dotted(each.target) for each in find(retry.handlers, ast.AugAssign) if isinstance(each.op, _DIVIDES)}
    for change in find(retry.handlers, ast.Assign):
        if any(isinstance(each.op, _DIVIDES) for each in find(change.value, ast.BinOp)):
            divided.add(dotted(change.targets[0]))
    given = {name.id for name in find(retry.body, ast.Name)}
    for assignment in reversed(find(retry.at, ast.Assign) if divided else []):
        if dotted(assignment.targets[0]) in given:
            given.update(name.id for name in find(assignment.value, ast.Name))
    return not divided.isdisjoint(given)


def _is_thrown_away(call: ast.Call) -> bool:
    statement = enclosing(call, ast.stmt)
    if not isinstance(statement, ast.Assign):
        return isinstance(statement, (ast.Expr, ast.If)) and last_name(parent(call)) != "json"
    kept = dotted(statement.targets[0])
    reads = [
        name for name in find(scope_of(call).node.body, ast.Name) if name.id == kept and parent(name) is not statement
    ]
    return bool(reads) and all(last_name(parent(each)) in ("status_code", "status", "ok", "close") for each in reads)


def _raises_until_finished(retry: FoundRetry) -> bool:
    branches = (enclosing(each, (ast.If, ast.ExceptHandler)) for each in find(retry.body, ast.Raise))
    return any(isinstance(branch, ast.If) and mentions(branch.test, _UNFINISHED) for branch in branches)


def _is_remote_error(name: str) -> bool:
    is_known = raiser_of(name) or is_third_party(name) or is_one_of("database_errors", name)
    return bool(is_known or re.search("Connect|Timeout|Transport|Network|HTTP", name))
