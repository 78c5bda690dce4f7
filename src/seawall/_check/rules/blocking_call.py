"""Check 8: nothing waits on an event loop's own thread."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from seawall._check.model.codebase import Codebase
from seawall._check.model.django_io import Access, django_accesses
from seawall._check.model.entries import queued_by
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.results import uses_of
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.summaries import Chain, Summary
from seawall._check.model.syntax import last_name, parent, quoted
from seawall._check.rules.contract import RuleVerdict, rule

_Wait = Outbound | Access | None
"""None stands for a sleep."""

_SHORTEST_SLEEP = 0.01
_MOST_CALLS = 5
_STARTS_UP = r"lifespan|start_?up|shutdown|^_*a?(main|setup|init\w*)$"
_HANDLER = """
    import fastapi, {}

    app = fastapi.FastAPI()

    @app.get("/rates")
    async def rates():
        {}
"""


@rule(
    "blocking-call",
    check="Isolation",
    section="Bulkhead and load shedding",
    why="While this call waits, its event loop serves nobody else, and no timeout on the loop can end it.",
    fix="Use the library's async client, or hand the call to a thread with `await asyncio.to_thread(...)`.",
    bad=_HANDLER.format("requests", 'return requests.get("https://rates.example/today", timeout=2).json()'),
    good=_HANDLER.format(
        "httpx",
        """async with httpx.AsyncClient(timeout=2) as client:
            return (await client.get("https://rates.example/today")).json()""",
    ),
)
def blocking_call(code: Codebase) -> Iterator[RuleVerdict]:
    coroutines = [scope for scope in code.scopes if _is_async(scope)]
    if not coroutines:
        return
    blocking: dict[ast.Call, _Wait] = {each.call: each for each in code.outbounds.calls if _blocks(each, code)}
    blocking.update(django_accesses(code))
    blocking.update(dict.fromkeys(_sleeps(code)))
    blocking = {call: each for call, each in blocking.items() if code.graph.is_in_place(call)}

    def stays_on_thread(call: ast.Call) -> bool:
        return (
            code.graph.is_in_place(call)
            and call in code.reader.targets
            and _is_plain(call, code)
            and not _is_async(scope_of(call))
        )

    in_plain_code = ((call, call) for call in blocking if not _is_async(scope_of(call)))
    below = Summary(code.graph, in_plain_code, 1, stays_on_thread)
    shared = code.contexts.reached_from(each for each in code.contexts.entries if _is_async(each))
    private = code.contexts.reached_from(_run_from_plain_code(code)) - shared
    for function in (each for each in coroutines if each not in private):
        for call in filter(code.graph.is_in_place, function.calls):
            callees = code.reader.targets.get(call, []) if _is_plain(call, code) else []
            found = [(call, None)] if call in blocking else [pair for f in callees for pair in below.of(f).items()]
            for last, chain in found[:1]:
                yield _judge(call, chain, blocking[last], function in shared, code)


def _judge(call: ast.Call, chain: Chain | None, wait: _Wait, is_shared: bool, code: Codebase) -> RuleVerdict:
    """`is_shared` says that an async handler leads here, so that other requests or messages are on the same loop."""
    outbound = wait if isinstance(wait, Outbound) else None
    calls = [call, *(chain.calls() if chain else ())]
    is_cached = any(scope_of(each).decorated("cache", "lru_cache") for each in calls[1:])
    runs_once = is_cached or re.search(_STARTS_UP, scope_of(call).name)
    if not is_shared and (runs_once or code.contexts.of(call) != "unknown"):
        return RuleVerdict("pass", call)  # The loop is this job's own, or is not yet serving.
    is_request = outbound and outbound.library.kind != "process"
    is_far = len(calls) > (_MOST_CALLS if is_shared and is_request else 2)  # Far down, it may lie on a rare branch.
    inner = f", in {quoted(calls[-1])}" if chain else ""
    verdict = RuleVerdict(
        "defect", call, f"{quoted(call)} blocks the event loop{inner}.", "sleep", cause=scope_of(calls[-1]).node
    )
    if outbound:
        about = Reach(call, outbound, chain)
        verdict = replace(verdict, dependency=code.dependency(outbound), about=about, cause=code.origin(outbound))
    elif isinstance(wait, Access):
        verdict = replace(verdict, dependency=wait.store)
    if runs_once or is_far or (isinstance(wait, Access) and not wait.is_remote):
        return replace(verdict, level="review", message="A call may block an event loop.")
    return verdict


def _run_from_plain_code(code: Codebase) -> Iterator[LexicalScope]:
    """The coroutines for which a plain function makes a loop. That of `main` is left out, since it may be a server."""
    for call in code.calls_named("async_to_sync", "run", "run_until_complete"):
        is_runner = last_name(call) != "run" or code.reader.path(call.func) == "asyncio.run"
        if (
            is_runner
            and call.args
            and scope_of(call).is_function
            and not re.search("main|serve|start|run$", scope_of(call).name)
        ):
            given = call.args[0]
            yield from code.reader.functions(given.func if isinstance(given, ast.Call) else given)
    yield from (scope for scope in code.scopes if scope.decorated("async_to_sync"))


def _is_plain(call: ast.Call, code: Codebase) -> bool:
    """Whether it surely calls a plain function: one that is named, and whose result is not awaited."""
    bindings = code.reader.bindings(call.func) if isinstance(call.func, ast.Name) else []
    if any(each.kind not in ("definition", "import") for each in bindings) or isinstance(parent(call), ast.Await):
        return False
    callees = code.reader.targets.get(call, [])
    return not any(_is_async(each) or each.decorated("sync_to_async", "database_sync_to_async") for each in callees)


def _is_async(function: LexicalScope) -> bool:
    return isinstance(function.node, ast.AsyncFunctionDef)


def _blocks(outbound: Outbound, code: Codebase) -> bool:
    """A gRPC stub is the same class in both styles. Most brokers' clients only add to a buffer, but Celery waits."""
    library = outbound.library
    if library.name == "Celery" and "celery" in code.imported and queued_by(outbound.call, code.reader):
        return not outbound.is_async
    waits = library.kind not in ("rpc", "broker") or library.name in ("pika", "Celery result")
    is_sure = not library.guessed or (not outbound.may_be_local and _is_no_coroutine(outbound.call, code))
    return waits and bool(outbound.routes) and is_sure and not outbound.is_async


def _is_no_coroutine(call: ast.Call, code: Codebase) -> bool:
    """An unlisted client may be an async one, but not if the result is dropped or at once taken apart."""
    return all(isinstance(parent(each), (ast.Expr, ast.Attribute, ast.Subscript)) for each in uses_of(call, code))


def _sleeps(code: Codebase) -> Iterator[ast.Call]:
    for call in code.calls_named("sleep"):
        seconds = code.reader.number(call.args[0]) if call.args else None
        if code.reader.path(call.func) == "time.sleep" and (seconds is None or seconds >= _SHORTEST_SLEEP):
            yield call
