"""Check 11: a delivery that fails is not dropped."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.calls import thread_targets
from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import is_delivery, only_removes
from seawall._check.model.entries import is_one_off_task, is_relay, is_task
from seawall._check.model.flow import Flow, tests_status
from seawall._check.model.intent import DELIVERS, is_best_effort
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.results import holders_of_response, unchecked
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    LOOPS,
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
)
from seawall._check.rules.contract import RuleVerdict, rule
from seawall._check.rules.dropped_work import HARMLESS, dropped_work
from seawall._check.rules.unheard_failures import unheard_failures

_STARTS = ("create_task", "ensure_future", "start", "submit", "add_task")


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
def fire_and_forget(code: Codebase) -> Iterator[RuleVerdict]:
    for call in code.calls_named(*_STARTS):
        if is_discarded(call) or [dotted(each) for each in getattr(parent(call), "targets", [])] == ["_"]:
            yield from _detached(call, code)
    for outbound in code.outbounds.calls:
        if outbound.publishes or (outbound.writes and outbound.library.reports_later):
            yield _confirmed(outbound)
        elif outbound.library.kind == "mail" and _fails_silently(outbound):
            yield RuleVerdict("defect", outbound.call, "`fail_silently` drops a mail that fails.", outbound.dependency)
    dropped = list(dropped_work(code))
    yield from dropped
    yield from unheard_failures(
        code, {scope_of(each.handler) for each in dropped if each.handler and each.handler.body}
    )
    for outbound in code.outbounds.calls:
        if outbound.library.name in ("requests", "httpx") and not outbound.clients[1:] and outbound not in code.guard:
            yield from (each for reach in holders_of_response(outbound, code) for each in _refusal_ignored(reach, code))


def _fails_silently(mail: Outbound) -> bool:
    calls = (mail.call, *(call for route in mail.routes for call in route.calls))
    return any(is_constant(argument(call, "fail_silently"), True) for call in calls)


def _detached(call: ast.Call, code: Codebase) -> Iterator[RuleVerdict]:
    """Work that is started with nobody to hear how it ends."""
    name, first = last_name(call), argument(call, "func", 0)
    functions: list[LexicalScope] = []
    if name in ("create_task", "ensure_future") and isinstance(first, ast.Call):
        owner = f"{code.reader.path(call.func)} {dotted(receiver(call))}"
        if "TaskGroup" in owner or not re.search(r"^asyncio\.|loop$", owner):
            return
        functions, kind = code.reader.targets.get(first, []), "A task"
    elif name == "start" and not scope_of(call).mentions("^join$") and isinstance(receiver(call), (ast.Name, ast.Call)):
        decorated = [function for _, function in code.graph.wrapped_by.get(scope_of(call), ())]
        functions, kind = thread_targets(receiver(call), code.graph, code.reader) or decorated, "A thread"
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
        yield RuleVerdict("defect", call, message, code.dependency(writes[0].outbound))
    elif kind == "A task" or writes:
        yield RuleVerdict("review", call, f"{kind} is started, and nothing waits for its result.", "background work")


def _confirmed(publish: Outbound) -> RuleVerdict:
    call = publish.call
    heard = any(re.search("callback|on_delivery", keyword.arg or "callback") for keyword in call.keywords)
    heard |= any(argument(client, "error_cb") or "on_delivery" in ast.dump(client) for client in publish.clients)
    if publish.library.reports_later and is_discarded(call) and not heard:
        report = "this publish's delivery report" if publish.publishes else "the errors that this write returns"
        return RuleVerdict("defect", call, f"Nothing reads {report}.", publish.dependency)
    return RuleVerdict("pass", call)


def _has_reader(function: LexicalScope, code: Codebase) -> bool:
    """Whether it has a result that somebody may take. A queue takes none."""
    callers = code.graph.callers.get(function, [])
    says_false = any(is_constant(each, False) for each in function.results)  # A caller that drops that is reported.
    is_dropped = bool(callers) and not says_false and all(any(unchecked(each, code)) for each in callers)
    return bool(function.results) and not (is_dropped or is_task(function))


def _refusal_ignored(delivery: Reach, code: Codebase) -> Iterator[RuleVerdict]:
    """A function that delivers something, at most logs a 503, and tells its caller nothing."""
    request, scope, statement = delivery.outbound, scope_of(delivery.site), enclosing(delivery.site, ast.stmt)
    if not isinstance(statement, ast.Assign) or not any(
        tests_status(each.test, code.reader) for each in scope.branches
    ):
        return
    is_its_job = re.search(DELIVERS, scope.name.lower()) or is_one_off_task(scope)
    is_write = code.outbounds.is_write(delivery) or request.verbs == {"put"}
    is_task_input = is_one_off_task(scope) and scope not in code.periodic and not enclosing(statement, LOOPS)
    if not (is_write or is_task_input) or not (is_its_job or is_delivery(delivery, code)) or only_removes(delivery):
        return
    if enclosing(statement, ast.While) or mentions(request.clients, "hooks") or _has_reader(scope, code):
        return
    is_watched = not is_its_job and (not scope.is_function or code.contexts.of(statement) == "script")
    if is_watched or is_relay(scope) or is_best_effort(scope.name, request.url):
        return
    if any(reach.outbound is request and retry.statuses for retry, found in code.retries.items() for reach in found):
        return
    for path in Flow(code.reader, 503).paths([statement, *following(statement)]):
        later = [call for call in find(path.steps[1:], ast.Call) if last_name(call) not in (*HARMLESS, "json")]
        if path.end == "raise" or not all(map(is_log, later)) or find(path.steps[1:], (ast.Assign, ast.Assert)):
            return
        if not is_write and not later:
            return  # The rule on silent fallbacks judges that.
    what = "this delivery is answered with an error it" if is_write else "this is answered with an error its task"
    message = f"When {what} is dropped, with no second try."
    yield RuleVerdict("defect", delivery.site, message, code.dependency(request))
