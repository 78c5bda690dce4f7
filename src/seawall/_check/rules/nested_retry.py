"""Check 6: one layer retries a call."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from seawall._check.model.codebase import Codebase
from seawall._check.model.error_types import ErrorTypes
from seawall._check.model.outbound import Outbound, Reach, host_of
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of
from seawall._check.model.summaries import Summary
from seawall._check.model.syntax import FUNCTIONS, LOOPS, argument, find, parent, start, words
from seawall._check.reading.meshes import MeshRetry, service_name
from seawall._check.rules.contract import GRAVEST_FIRST, Level, RuleVerdict, about_retry, rule

_NEAR = 1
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
def nested_retry(code: Codebase) -> Iterator[RuleVerdict]:
    retries_in: dict[object, list[FoundRetry]] = defaultdict(list)
    for retry in code.retries:
        if not retry.is_queued and not retry.reconnects:
            for place in _places(retry):
                retries_in[place].append(retry)
    inside = ((each, retry) for place, retries in retries_in.items() for retry in retries if (each := _start_of(place)))
    below = Summary(code.graph, inside, _MOST_INNER)
    errors = ErrorTypes(code.scopes, code.reader)
    for outer, reaches in code.retries.items():
        if outer.reconnects:
            continue
        level, message = _built_in(outer, reaches, code) if outer.body else ("pass", "")
        inners = list(islice(_inner(outer, retries_in, below, code), _MOST_INNER)) if outer.body else []
        sure = (each for each, is_far in inners if not each.doubt and _share_errors(outer, each, is_far, errors))
        if inner := next(sure, None):
            where = f"{scope_of(inner.at).source.path.name}:{start(inner.at)[0]}"
            level, message = "defect", f"This retry ({outer.tool}) repeats another ({inner.tool}, at {where})."
        elif inners and level != "defect":
            level, message = "review", "One retry is inside another; they may be for different failures."
        if level != "defect" and (found := _in_mesh(outer, reaches, code)):
            level, message = found
        if outer.is_default and level == "defect":
            level, message = "review", f"{outer.tool} retries a task that fails, and this one has retries of its own."
        yield about_retry(outer, RuleVerdict(level, outer.at, message, code.retried_dependency(outer)))


def _in_mesh(retry: FoundRetry, reaches: list[Reach], code: Codebase) -> tuple[Level, str] | None:
    """A proxy may retry the calls that this retry makes, or the requests in which it runs."""
    if not code.deployment.mesh_retries:
        return None
    bases = (argument(client, "base_url") for each in reaches for client in each.outbound.clients)
    urls = [*(each.outbound.url for each in reaches), *map(code.reader.text, bases)]
    called = {service_name(host_of(url)) for url in urls}
    for mesh in code.deployment.mesh_retries:
        if host := next((each for each in mesh.hosts if each in called), None):
            return "defect", f"This retry ({retry.tool}) repeats {_named(mesh)} for {host}."
    context = code.contexts.of(retry.body[0] if retry.body else next((each.site for each in reaches), retry.at))
    if retry.is_queued or context in ("task", "script"):
        return None
    folders = set(map(service_name, scope_of(retry.at).source.path.with_suffix("").parts[-5:]))
    remote = {service_name(host_of(each.url)) for each in code.outbounds.calls}
    above = [mesh for mesh in code.deployment.mesh_retries if remote.isdisjoint(mesh.hosts) or folders & {*mesh.hosts}]
    ours = [mesh for mesh in above if folders.intersection(mesh.hosts)]
    is_only_service = len({mesh.hosts for mesh in code.deployment.mesh_retries}) == 1
    if above and (ours or (is_only_service and context == "request")):
        return "defect", f"This retry ({retry.tool}) runs under {_named((ours or above)[0])}."
    return ("review", "A proxy retries requests to a service that may be this one.") if above else None


def _named(mesh: MeshRetry) -> str:
    return f"the retries that {mesh.tool} makes (at {mesh.file.name}:{mesh.line})"


def _start_of(place: object) -> ast.AST | None:
    return place.node.body[0] if isinstance(place, LexicalScope) and place.is_function else None


def _share_errors(outer: FoundRetry, inner: FoundRetry, is_far: bool, errors: ErrorTypes) -> bool:
    """Whether what the inner one gives up on is seen to be what the outer one tries again."""
    if "Seawall" in (outer.tool, inner.tool) or not _EVERYTHING.isdisjoint(outer.catches):
        return not is_far or inner.use is None  # A decorator far down is most often there for some lesser step.
    if not _EVERYTHING.isdisjoint(inner.catches) or inner.clients:
        return any("." in name or name.endswith(("ConnectionError", "TimeoutError")) for name in outer.catches)
    return errors.overlap(outer.catches, inner.catches) or bool(outer.statuses & inner.statuses)


def _places(retry: FoundRetry) -> set[object]:
    """The node, clients and functions whose use brings this retry into play."""
    decorated = {owner_of(retry.use)} if retry.use else {each for each in map(scope_of, retry.body) if each.decorators}
    is_decorator = isinstance(parent(retry.at), FUNCTIONS) and not isinstance(retry.at, ast.stmt)
    own = [] if is_decorator or retry.use or retry.clients or not retry.body else [scope_of(retry.at), retry.at]
    return {*retry.clients, *decorated, *own}


def _inner(
    outer: FoundRetry, retries_in: dict[object, list[FoundRetry]], below: Summary[FoundRetry], code: Codebase
) -> Iterator[tuple[FoundRetry, bool]]:
    """Each retry inside this one, and whether it is several functions down."""
    places: list[object] = [*find(outer.body, (*LOOPS, ast.Call))]
    called = [pair for call in find(outer.body, ast.Call) for pair in below.through(call)]
    far = {retry for retry, chain in called if chain.hops > _NEAR}
    places += [client for reach in code.retries[outer] for client in reach.outbound.clients]
    same_function = retries_in[scope_of(outer.body[0])][:10]
    stacked = [each for each in same_function if each.body == outer.body and start(each.at) > start(outer.at)]
    for each in chain(stacked, (retry for retry, _ in called), *(retries_in.get(place, []) for place in places)):
        # Seawall marks what it gave up on, so its own outer layers do not try again.
        if (each.at, each.use) != (outer.at, outer.use) and {each.tool, outer.tool} != {"Seawall"}:
            yield each, each in far


def _built_in(outer: FoundRetry, reaches: list[Reach], code: Codebase) -> tuple[Level, str]:
    retrying = [r.outbound for r in reaches if _retries_itself(r.outbound, code) and code.outbounds.failure_escapes(r)]
    found = [_sdk(outbound, code) for outbound in retrying if _receives_errors_of(outbound, outer)]
    if found and outer.catches and not any("." in name or name in _FROM_ANY_LIBRARY for name in outer.catches):
        message = "The project's own error is retried; it may stand for one that the library has retried already."
        found = [("review", message) if level == "defect" else (level, text) for level, text in found]
    elif outer.is_queued and outer.pause != "none":
        message = "A task is retried later, around a library's own quick retries; their attempts multiply."
        found = [("review", message) if level == "defect" else (level, text) for level, text in found]
    return min(found, key=lambda pair: GRAVEST_FIRST.index(pair[0]), default=("pass", ""))


def _retries_itself(outbound: Outbound, code: Codebase) -> bool:
    library = outbound.library
    if library.retries_in:
        options = (code.reader.options(each, library.retry_options, [library.retries_in]) for each in outbound.clients)
        return any(code.reader.number(value) for each in options for _, value in each.given)
    return bool(library.retries) and not outbound.carrier


def _receives_errors_of(outbound: Outbound, retry: FoundRetry) -> bool:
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
