"""Code that has a retry's shape and may be something else: a poll, a supervisor, a prompt or a lost race."""

import ast
import re

from seawall._check.model.libraries import is_one_of, is_third_party, raiser_of
from seawall._check.model.outbound import Reach
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import scope_of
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
        return ""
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
