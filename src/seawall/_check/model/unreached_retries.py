"""Retries that never run, because the errors that they name are another library's or are caught on the way up."""

import ast

from seawall._check.model.calls import CallGraph
from seawall._check.model.libraries import raiser_of
from seawall._check.model.outbound import MOST_READ, Reach
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry, Obstacle
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of
from seawall._check.model.syntax import find, handlers_around, last_name

_CLIENTS = {"requests", "httpx", "aiohttp"}
"""None of these is built on another, so none raises another's errors."""
_MOST_HELPERS = 30


def obstacle_to(retry: FoundRetry, reaches: list[Reach], reader: Reader, graph: CallGraph) -> Obstacle | None:
    """Only a retry that is declared for a whole function is judged, since all that it repeats is in sight."""
    at = retry.use or retry.at
    remote = [each for each in reaches if each.outbound.is_slow]
    if not remote or not retry.catches or retry.reads_result or retry.declared_in or at not in owner_of(at).decorators:
        return None
    functions = [owner_of(at), *graph.below(find(retry.body, ast.Call), _MOST_HELPERS)]
    found = _wrong_library(retry, remote, functions, reader) or _caught_below(retry, remote, reader, graph)
    return found if found and not _is_raised_by_hand(retry, functions, reader) else None


def _wrong_library(
    retry: FoundRetry, remote: list[Reach], functions: list[LexicalScope], reader: Reader
) -> Obstacle | None:
    """An SDK may be built on any client. A handler for the named client's errors is a sign of one that is unseen."""
    named = {name.partition(".")[0] for name in retry.catches}
    used = {each.outbound.library.name for each in remote}
    if not (named <= _CLIENTS and used <= _CLIENTS and named.isdisjoint(used)):
        return None
    handlers = (each for function in functions for attempt in function.tries for each in attempt.handlers)
    if any(name.partition(".")[0] in named for each in handlers for name in reader.type_names(each.type)):
        return None
    return Obstacle(f"it names errors of {min(named)}, and the call is made with {min(used)}")


def _caught_below(retry: FoundRetry, remote: list[Reach], reader: Reader, graph: CallGraph) -> Obstacle | None:
    """Other libraries' errors, such as a database's, may come from calls that are not among the remote ones."""
    raisers = map(raiser_of, retry.catches)
    if not all(each and each.kind in ("http", "api", "rpc", "model", "mail") for each in raisers):
        return None
    handlers = [_handler_that_ends(each, retry.catches, reader, graph) for each in remote]
    if (first := handlers[0]) is None or not all(handlers):
        return None
    functions = {scope_of(call) for reach in remote for call in reach.calls[:MOST_READ]}
    checks = (each for function in functions for each in function.calls if last_name(each) == "raise_for_status")
    if not all(map(handlers_around, checks)):
        return None
    return Obstacle(f"the `except` at {scope_of(first).source.path.name}:{first.lineno} keeps its errors", first)


def _handler_that_ends(reach: Reach, errors: list[str], reader: Reader, graph: CallGraph) -> ast.ExceptHandler | None:
    """The `except` on the way up that takes all these errors, if neither it nor one before it lets any out."""
    for handler in (each for call in reversed(reach.calls[:MOST_READ]) for each in handlers_around(call)):
        calls = find(handler, ast.Call)
        below = (each for helper in graph.below(calls, _MOST_HELPERS) for each in find(helper.node.body, ast.Raise))
        if find(handler, ast.Raise) or any(last_name(each) == "retry" for each in calls) or any(below):
            return None
        caught = set(reader.type_names(handler.type))
        if caught & {"Exception", "BaseException"} or caught.issuperset(errors):
            return handler
    return None


def _is_raised_by_hand(retry: FoundRetry, functions: list[LexicalScope], reader: Reader) -> bool:
    """Whether a function raises an error of the same library, or one that may have been kept in a variable."""
    packages = {name.partition(".")[0] for name in retry.catches}
    raised = [each.exc for function in functions for each in find(function.node.body, ast.Raise) if each.exc]
    is_kept = any(isinstance(each, ast.Name) and each.id.islower() for each in raised)
    return is_kept or any(name.partition(".")[0] in packages for each in raised for name in reader.type_names(each))
