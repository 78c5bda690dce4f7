"""Check 6: one layer retries a call."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.retry import Retry
from seawall._check.model.scopes import Scope, scope_of
from seawall._check.model.syntax import FUNCTIONS, LOOPS, find, parent, start, words
from seawall._check.rules.contract import GRAVEST_FIRST, Level, Verdict, about_retry, rule

_MOST_HOPS = 3
_MOST_INNER = 20
_EVERYTHING = {"Exception", "BaseException"}
_FROM_ANY_LIBRARY = {*_EVERYTHING, "OSError", "ConnectionError", "TimeoutError"}


@rule(
    "nested-retry",
    check="No nested retries",
    section="Retry",
    why="Attempts multiply: three layers of three make 27 calls for one request, and outlast every timeout above.",
    fix="Keep the retry next to the failure, and switch the others off.",
    bad="""
        import openai, stamina

        client = openai.OpenAI(timeout=20)

        @stamina.retry(on=openai.APIConnectionError, attempts=3)
        def ask(question):
            return client.responses.create(model="small", input=question)
    """,
    good="""
        import openai, stamina

        client = openai.OpenAI(timeout=20, max_retries=0)

        @stamina.retry(on=openai.APIConnectionError, attempts=3)
        def ask(question):
            return client.responses.create(model="small", input=question)
    """,
)
def nested_retry(code: Codebase) -> Iterator[Verdict]:
    retries_in: dict[object, list[Retry]] = defaultdict(list)
    for retry in code.retries:
        if retry.tool != "Celery":  # A task retries only when a worker runs it, never inside a caller.
            for place in _places(retry):
                retries_in[place].append(retry)
    for outer, reaches in code.retries.items():
        level, message = _built_in(outer, reaches, code) if outer.body else ("pass", "")
        inners = list(islice(_inner(outer, retries_in, code), _MOST_INNER)) if outer.body else []
        if inner := next((each for each in inners if not each.doubt and _share_errors(outer, each)), None):
            where = f"{scope_of(inner.at).source.path.name}:{start(inner.at)[0]}"
            level, message = "defect", f"This retry ({outer.tool}) repeats another ({inner.tool}, at {where})."
        elif inners and level != "defect":
            level, message = "review", "One retry is inside another; they may be for different failures."
        yield about_retry(outer, Verdict(level, outer.at, message, code.retried_dependency(outer)))


def _share_errors(outer: Retry, inner: Retry) -> bool:
    """Whether what the inner one gives up on is seen to be what the outer one tries again."""
    if "Seawall" in (outer.tool, inner.tool) or not _EVERYTHING.isdisjoint(outer.catches):
        return True
    if not _EVERYTHING.isdisjoint(inner.catches) or inner.clients:
        return any("." in name or name.endswith(("ConnectionError", "TimeoutError")) for name in outer.catches)
    return bool((set(outer.catches) & set(inner.catches)) - {"?"} or outer.statuses & inner.statuses)


def _places(retry: Retry) -> set[object]:
    """The node, clients and functions whose use brings this retry into play."""
    decorated = {scope for scope in map(scope_of, retry.body) if scope.decorators}
    is_decorator = isinstance(parent(retry.at), FUNCTIONS) and not isinstance(retry.at, ast.stmt)
    own = [] if is_decorator or retry.clients or not retry.body else [scope_of(retry.at), retry.at]
    return {*retry.clients, *decorated, *own}


def _inner(outer: Retry, retries_in: dict[object, list[Retry]], code: Codebase) -> Iterator[Retry]:
    places: list[object] = [*find(outer.body, (*LOOPS, ast.Call)), *_called_from(outer, code)]
    places += [client for reach in code.retries[outer] for client in reach.outbound.clients]
    same_function = retries_in[scope_of(outer.body[0])][:10]
    stacked = [each for each in same_function if each.body == outer.body and start(each.at) > start(outer.at)]
    for each in chain(stacked, *(retries_in.get(place, []) for place in places)):
        # Seawall marks what it gave up on, so its own outer layers do not try again.
        if each is not outer and {each.tool, outer.tool} != {"Seawall"}:
            yield each


def _called_from(retry: Retry, code: Codebase) -> list[Scope]:
    own = {scope_of(statement) for statement in retry.body}
    found: dict[Scope, None] = {}
    calls = find(retry.body, ast.Call)
    for _ in range(_MOST_HOPS):
        layer = {
            f: None for call in calls for f in code.reader.targets.get(call, []) if f not in found and f not in own
        }
        found.update(layer)
        calls = [call for function in list(layer)[:50] for call in function.calls]
    return list(found)


def _built_in(outer: Retry, reaches: list[Reach], code: Codebase) -> tuple[Level, str]:
    retrying = [reach.outbound for reach in reaches if _retries_itself(reach.outbound, code)]
    found = [_sdk(outbound, code) for outbound in retrying if _receives_errors_of(outbound, outer)]
    if found and outer.catches and not any("." in name or name in _FROM_ANY_LIBRARY for name in outer.catches):
        message = "The project's own error is retried; it may stand for one that the library has retried already."
        found = [("review", message) if level == "defect" else (level, text) for level, text in found]
    return min(found, key=lambda pair: GRAVEST_FIRST.index(pair[0]), default=("pass", ""))


def _retries_itself(outbound: Outbound, code: Codebase) -> bool:
    library = outbound.library
    if library.retries_in:
        options = (code.reader.options(each, library.retry_options, [library.retries_in]) for each in outbound.clients)
        return any(code.reader.number(value) for each in options for _, value in each.given)
    return bool(library.retries) and not outbound.carrier


def _receives_errors_of(outbound: Outbound, retry: Retry) -> bool:
    """False for a retry that names only other libraries' errors."""
    ours = tuple(f"{module}." for module in outbound.library.modules)
    return not retry.catches or any("." not in name or name.startswith(ours) for name in retry.catches)


def _sdk(outbound: Outbound, code: Codebase) -> tuple[Level, str]:
    library = outbound.library
    calls = [outbound.call, *(call for route in outbound.routes for call in route.calls)]
    options = [
        code.reader.options(call, [*library.retry_options, "connection_pool"], library.holders) for call in calls
    ]
    totals = (
        code.reader.options(c, library.attempt_options, [*library.holders, *library.retry_options]) for c in calls
    )
    if any(code.reader.number(value) == 1 for each in totals for _, value in each.given):
        return "pass", ""
    for name, value in (pair for each in options for pair in each.given):
        text = code.reader.behind(value, 1) or words(value)
        if name == "connection_pool" or re.search(r"^(0|false|none)$", text, re.MULTILINE):
            return "pass", ""
        if not re.search(r"^\d+$", text, re.MULTILINE):
            return "review", f"Whether {library.name}'s own retries are off cannot be seen."
    unseen = not outbound.clients and "()" in outbound.routes[0].path
    if unseen or any(each.hidden or each.forwarded for each in options[1:]):
        return "review", f"Whether {library.name}'s own retries are off cannot be seen."
    return "defect", f"This retry repeats {library.name}'s built-in retries; `{library.retry_options[0]}` sets those."
