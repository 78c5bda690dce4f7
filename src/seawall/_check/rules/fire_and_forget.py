"""Check 11: a delivery that fails is not dropped."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.calls import thread_targets
from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_relay, is_task
from seawall._check.model.failures import Catch, catches
from seawall._check.model.flow import Flow, tests_status
from seawall._check.model.intent import is_best_effort, is_periodic, is_tried_later
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.scopes import Scope, scope_of
from seawall._check.model.syntax import (
    argument,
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
)
from seawall._check.rules.contract import Verdict, rule

_DELIVERS = r"(^_*|_and_|^a|^async_|^do_)(send|publish|notify|deliver|emit|broadcast|push|post|forward|trigger)(_|$)"
_READS = r"_*a?(get|fetch|list|search|query|count|read|load|find|check)(_|$)"
_RECORDS = r"create|save|record|store|insert"
_STARTS = ("create_task", "ensure_future", "start", "submit", "add_task")
_HARMLESS = ("str", "repr", "format", "format_exc", "type", "get", "len")


@rule(
    "fire-and-forget",
    check="No dual write",
    section="Transactional outbox",
    why="When the delivery fails or the process stops, the message is gone, and its sender believes that it went.",
    fix="Store the message first and retry until it is confirmed, or wait for the result and let a failure out.",
    bad="""
        import asyncio, httpx

        async def notify(order):
            async with httpx.AsyncClient(timeout=2) as client:
                await client.post("https://hooks.example/paid", json=order)

        async def pay(order):
            asyncio.create_task(notify(order))
    """,
    good="""
        import httpx

        async def notify(order):
            async with httpx.AsyncClient(timeout=2) as client:
                (await client.post("https://hooks.example/paid", json=order)).raise_for_status()

        async def pay(order):
            await notify(order)
    """,
)
def fire_and_forget(code: Codebase) -> Iterator[Verdict]:
    for call in code.calls_named(*_STARTS):
        if is_discarded(call) or [dotted(each) for each in getattr(parent(call), "targets", [])] == ["_"]:
            yield from _detached(call, code)
    for outbound in code.outbounds.calls:
        if outbound.publishes or (outbound.writes and outbound.library.reports_later):
            yield _confirmed(outbound)
        elif outbound.library.kind == "mail" and _fails_silently(outbound):
            yield Verdict("defect", outbound.call, "`fail_silently` drops a mail that fails.", outbound.dependency)
    judged = set()
    for catch in catches(code):
        for verdict in _swallowed(catch, code):
            judged.add(catch.scope)
            yield verdict
    for task in (scope for scope in code.scopes if scope.tries and scope not in judged and is_task(scope)):
        yield from _always_succeeds(task, code)
    for outbound in code.outbounds.calls:
        if outbound.library.kind == "http" and outbound.verbs == {"post"} and not outbound.clients[1:]:
            yield from _refusal_ignored(outbound, code)


def _always_succeeds(task: Scope, code: Codebase) -> Iterator[Verdict]:
    """A task whose work ends in an `except Exception` that at most logs, so that its queue never sees a failure."""
    attempt = task.node.body[-1]
    if not isinstance(attempt, ast.Try) or len(attempt.handlers) != 1 or attempt.finalbody:
        return
    [handler] = attempt.handlers
    only_logs = all(is_log(call) or last_name(call) in _HARMLESS for call in find(handler, ast.Call))
    tells = find(handler, (ast.Raise, ast.Assign)) or any(each.value for each in find(handler, ast.Return))
    if handler.type is None or dotted(handler.type) != "Exception" or tells or not only_logs:
        return
    if is_best_effort(task.name) or is_periodic(task.name) or is_tried_later(attempt):
        return
    reaches = filter(code.outbounds.failure_escapes, code.outbounds.reached(attempt.body))
    change = next((each for each in reaches if each.hops <= 2 and _changes_by_http(each.outbound)), None)
    message = "This task logs any failure and then counts as done, so its work is dropped."
    if change:
        yield Verdict("defect", handler.type, message, code.dependency(change.outbound), change, handler=handler)
    else:
        yield Verdict("review", handler.type, message, "background work")


def _changes_by_http(outbound: Outbound) -> bool:
    return outbound.library.kind == "http" and bool(outbound.verbs) and outbound.verbs <= {"put", "patch", "delete"}


def _fails_silently(mail: Outbound) -> bool:
    calls = (mail.call, *(call for route in mail.routes for call in route.calls))
    return any(is_constant(argument(call, "fail_silently"), True) for call in calls)


def _detached(call: ast.Call, code: Codebase) -> Iterator[Verdict]:
    """Work that is started with nobody to hear how it ends."""
    name, first = last_name(call), argument(call, "func", 0)
    functions: list[Scope] = []
    if name in ("create_task", "ensure_future") and isinstance(first, ast.Call):
        owner = f"{code.reader.path(call.func)} {dotted(receiver(call))}"
        if "TaskGroup" in owner or not re.search(r"^asyncio\.|loop$", owner):
            return
        functions, kind = code.reader.targets.get(first, []), "A task"
    elif name == "start" and not scope_of(call).mentions("^join$") and isinstance(receiver(call), (ast.Name, ast.Call)):
        functions, kind = thread_targets(receiver(call), code.graph, code.reader), "A thread"
    elif (
        name in ("submit", "add_task") and first and re.search("Executor|BackgroundTasks", code.reader.path(call.func))
    ):
        functions, kind = code.reader.callbacks(first), "A background job"
    else:
        return
    reaches = [reach for function in functions for reach in code.outbounds.below(function, call)]
    reaches += code.outbounds.through(first) if isinstance(first, ast.Call) and not functions else []
    writes = [reach for reach in reaches if code.outbounds.is_write(reach) and reach.hops <= 3]
    serves = any(isinstance(loop, ast.While) for function in functions for loop in function.loops)
    purpose = " ".join([last_name(first), *(function.name for function in functions)]).lower()
    is_kept = kind == "A thread" and any(dotted(each) == dotted(receiver(call)) for each in scope_of(call).results[-5:])
    if writes and not serves and not is_kept and not is_best_effort(purpose):
        message = f"{kind} delivers a message, and nothing waits for its result."
        yield Verdict("defect", call, message, code.dependency(writes[0].outbound))
    elif kind == "A task" or writes:
        yield Verdict("review", call, f"{kind} is started, and nothing waits for its result.", "background work")


def _confirmed(publish: Outbound) -> Verdict:
    call = publish.call
    heard = any(re.search("callback|on_delivery", keyword.arg or "callback") for keyword in call.keywords)
    heard |= any(argument(client, "error_cb") or "on_delivery" in ast.dump(client) for client in publish.clients)
    if publish.library.reports_later and is_discarded(call) and not heard:
        report = "this publish's delivery report" if publish.publishes else "the errors that this write returns"
        return Verdict("defect", call, f"Nothing reads {report}.", publish.dependency)
    return Verdict("pass", call)


def _refusal_ignored(delivery: Outbound, code: Codebase) -> Iterator[Verdict]:
    """A function that is there to deliver something, and at most logs a 503."""
    scope, statement = delivery.scope, enclosing(delivery.call, ast.stmt)
    is_its_job = re.search(_DELIVERS, scope.name.lower()) or (is_task(scope) and "hook" in scope.name + delivery.url)
    if not is_its_job or scope.results or delivery.library.name not in ("requests", "httpx"):
        return
    if statement is None or enclosing(statement, ast.While) or mentions(delivery.clients, "hooks"):
        return
    if is_relay(scope) or is_best_effort(scope.name, delivery.url) or delivery in code.guard:
        return
    if any(reach.outbound is delivery and retry.statuses for retry, found in code.retries.items() for reach in found):
        return
    for path in Flow(code.reader, 503).paths([statement, *following(statement)]):
        later = [call for call in find(path.steps[1:], ast.Call) if last_name(call) not in (*_HARMLESS, "json")]
        if path.end == "raise" or not all(map(is_log, later)) or find(path.steps[1:], (ast.Assign, ast.Assert)):
            return
    if isinstance(statement, ast.Assign) and any(tests_status(each.test, code.reader) for each in scope.branches):
        message = "When this delivery is answered with an error it is dropped, with no second try."
        yield Verdict("defect", delivery.call, message, code.dependency(delivery))


def _may_come_round_again(catch: Catch, site: ast.Call, code: Codebase) -> bool:
    """A periodic check, or work that is marked as done only once it has gone, finds the same work next time."""
    marks = filter(code.database.writes, find(catch.attempt.body, ast.Call))
    is_marked = any(start(call) > start(site) and last_name(call) in ("update", "delete") for call in marks)
    return is_marked or is_periodic(catch.scope.name) or is_tried_later(catch.attempt)


def _is_their_job(write: Reach) -> bool:
    """Whether the functions on the way are there to deliver, as against doing so in the course of other work."""
    functions = map(scope_of, write.calls[1:])
    return all(
        re.search(_DELIVERS, each.name.lower()) or len(find(each.node.body, ast.stmt)) <= 12 for each in functions
    )


def _must_arrive(write: Reach, code: Codebase) -> bool:
    """Whether it is a mail, a change to billing, or the work of a function that nobody checks on."""
    scope = scope_of(write.site)
    is_receiver = scope.decorated("receiver") or scope in code.database.listeners
    is_sender = is_task(scope) or is_receiver or re.search(_DELIVERS, scope.name.lower()) is not None
    return is_sender or write.outbound.changes or write.outbound.library.kind == "mail"


def _tells_by_result(catch: Catch, code: Codebase) -> bool:
    """Whether only a success returns a value, and every caller takes the result."""
    ends = [*catch.attempt.body[-1:], *getattr(catch.attempt, "orelse", [])[-1:]]
    if not any(isinstance(each, ast.Return) and each.value and not is_constant(each.value, None) for each in ends):
        return False
    callers = code.reader.callers.get(catch.scope, [])
    return bool(callers) and not any(map(is_discarded, callers))


def _task_package(publish: ast.Call, code: Codebase) -> list[str]:
    """The name of the folder that holds the queued task, such as `telemetry`."""
    return [task.source.path.parent.name for task in code.reader.functions(receiver(publish)) if is_task(task)]


def _swallowed(catch: Catch, code: Codebase) -> Iterator[Verdict]:
    """An `except` that at most logs a failed delivery."""
    handler, scope = catch.handler, catch.scope
    writes = [reach for reach in catch.reaches if code.outbounds.is_write(reach) or reach.outbound.changes]
    writes = [write for write in writes if _is_their_job(write)]
    writes = [write for write in writes if write.outbound.publishes or write.outbound.library.kind != "cache"]
    writes = [write for write in writes if not re.match(_READS, last_name(write.site))]
    calls = [call for call in find(handler, ast.Call) if last_name(call) not in _HARMLESS]
    if any(re.search(_RECORDS, last_name(call)) or dotted(call).startswith("messages.") for call in calls):
        return
    results = [each.value for each in find(handler, ast.Return)]
    if not writes or not all(map(is_log, calls)) or find(handler, (ast.Raise, ast.Assign, ast.AugAssign)):
        return
    if any(value and not is_constant(value, None) for value in results):
        return
    after = [] if results else following(catch.attempt)
    publish = next((write for write in writes if write.outbound.publishes), None)
    told = find(after, ast.Raise) or any(is_constant(each.value, False) for each in find(after, ast.Return))
    if told or _tells_by_result(catch, code) or not (publish or _must_arrive(writes[0], code)) or is_relay(scope):
        return
    site = (publish or writes[0]).site
    is_safety_net = len(find(catch.attempt.body, ast.stmt)) > 6 and not re.search(_DELIVERS, scope.name.lower())
    if _may_come_round_again(catch, site, code):
        yield Verdict("review", site, "A failed delivery is dropped; a later run may make up for it.", catch.dependency)
    elif is_safety_net or is_best_effort(scope.name, *dotted(site).split(".")[-2:], *_task_package(site, code)):
        yield Verdict("review", site, "A failed delivery is dropped; it may be best effort.", catch.dependency)
    else:
        message = "When this delivery fails it is dropped, with no second try."
        yield Verdict("defect", site, message, catch.dependency, handler=handler)
