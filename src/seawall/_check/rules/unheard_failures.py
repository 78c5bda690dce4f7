"""The part of the `fire-and-forget` rule that judges a failure which nothing catches, and nothing makes up for."""

import ast
from collections.abc import Container, Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import (
    branches,
    deliveries,
    is_delivery,
    is_repaired,
    is_retried,
    only_removes,
    speaks_of_retries,
)
from seawall._check.model.entries import is_one_off_task, is_relay, is_task, makes_task
from seawall._check.model.failures import catches
from seawall._check.model.flow import tests_status
from seawall._check.model.intent import is_best_effort, is_sender, is_tried_later
from seawall._check.model.outbound import Reach
from seawall._check.model.results import unchecked, unchecked_responses
from seawall._check.model.scopes import LexicalScope, scope_of, spelled_out
from seawall._check.model.syntax import (
    argument,
    enclosing,
    find,
    following,
    handlers_around,
    is_constant,
    is_log,
    last_name,
    mentions,
    quoted,
)
from seawall._check.rules.contract import Level, RuleVerdict

_TASKS_RETRY_BY_DEFAULT = r"task_annotations|TASK_ANNOTATIONS|CELERY_ANNOTATIONS|\bRetry\(max"
_MOST_CALLERS = 30


def unheard_failures(code: Codebase, judged: Container[LexicalScope]) -> Iterator[RuleVerdict]:
    """`judged` holds the functions that are already reported for dropping a delivery."""
    yield from _statuses(code)
    yield from _results(code, judged)
    yield from _single_attempts(code)


def _statuses(code: Codebase) -> Iterator[RuleVerdict]:
    """A delivery whose response nobody looks at, here or where it is returned to."""
    for request in (each for each in code.outbounds.calls if each.library.kind == "http" and each not in code.guard):
        for site, reads in unchecked_responses(request, code):
            delivery = next((each for each in deliveries([site], code) if each.outbound is request), None)
            if delivery and not reads and _must_arrive(site, code) and not handlers_around(site):
                message = "Nothing reads the answer to this delivery, so an error passes for success."
                level: Level = "defect" if _is_for_delivering(delivery, code) else "review"
                yield RuleVerdict(level, site, message, code.dependency(request), delivery, request.scope.node)


def _is_for_delivering(delivery: Reach, code: Codebase) -> bool:
    """A helper hands over its response so that it can be judged. Elsewhere, the request must be the function's job."""
    function = delivery.outbound.scope
    is_named = is_sender(function.qualified_name.replace(".", "_")) or function.mentions("web_?hook")
    return bool(delivery.hops) or is_named or is_one_off_task(function) or _is_last_step(delivery, code)


def _is_last_step(delivery: Reach, code: Codebase) -> bool:
    """The rules on retries and on consumers judge what those deliver."""
    statement, function = enclosing(delivery.site, ast.stmt), delivery.outbound.scope
    is_repeated = any(each.outbound is delivery.outbound for reaches in code.retries.values() for each in reaches)
    if statement is None or is_repeated or any(each.scope is function for each in code.consumers):
        return False
    return all(map(is_log, find(following(statement), ast.Call)))


def _results(code: Codebase, judged: Container[LexicalScope]) -> Iterator[RuleVerdict]:
    """A function says in its result that a delivery failed, and a caller drops that."""
    for function, delivery in _reporting_by_result(code).items():
        for caller in () if function in judged else code.graph.callers.get(function, [])[:_MOST_CALLERS]:
            for site, _ in unchecked(caller, code) if code.graph.is_in_place(caller) else ():
                if _must_arrive(site, code):
                    message = f"{quoted(site)} says in its result that a delivery failed, and nothing reads that."
                    yield RuleVerdict("defect", site, message, code.dependency(delivery.outbound), cause=function.node)


def _reporting_by_result(code: Codebase) -> dict[LexicalScope, Reach]:
    found: dict[LexicalScope, Reach] = {}
    for catch in catches(code):
        delivery = next((each for each in catch.reaches if each.hops <= 1 and is_delivery(each, code)), None)
        if delivery and _returns_failure(catch.handler.body, code):
            found[catch.scope] = delivery
    for request in (Reach(each.call, each) for each in code.outbounds.calls if each.library.kind == "http"):
        function = request.outbound.scope
        if function.results and is_delivery(request, code) and not function.mentions("^raise_for_status$"):
            branches = [each for each in function.branches if tests_status(each.test, code.reader)]
            is_said = any(_returns_failure(block, code) for each in branches for block in (each.body, each.orelse))
            if is_said or any(tests_status(each, code.reader) for each in function.results):
                found[function] = request
    return {function: each for function, each in found.items() if not is_retried(each, code) and not only_removes(each)}


def _returns_failure(block: list[ast.stmt], code: Codebase) -> bool:
    """Whether it returns False, alone or first, and has not stored the failure or queued another try."""
    result = block[-1].value if block and isinstance(block[-1], ast.Return) else None
    flag = result.elts[0] if isinstance(result, ast.Tuple) and result.elts else result
    keeps = (each for each in find(block, ast.Call) if code.database.writes(each) or each in code.outbounds.at)
    return is_constant(flag, False) and not any(keeps)


def _must_arrive(site: ast.Call, code: Codebase) -> bool:
    """A person watches a script, and clean-up after a failure can only do its best."""
    function = scope_of(site)
    is_aside = enclosing(site, ast.ExceptHandler) or is_best_effort(function.name, last_name(site))
    is_watched = not function.is_function or code.contexts.of(site) == "script"
    return not (is_aside or is_watched or is_relay(function) or is_tried_later(site))


def _single_attempts(code: Codebase) -> Iterator[RuleVerdict]:
    """Celery takes a task off its queue whether it succeeds or fails, and retries only when asked."""
    if "celery" not in code.imported or code.anywhere(_TASKS_RETRY_BY_DEFAULT):
        return
    for task in (each for each in code.scopes if is_one_off_task(each) and each not in code.retrying):
        if task in code.periodic:
            continue
        made = spelled_out(decorator := next(filter(makes_task, task.decorators)))
        if (isinstance(made, ast.Call) and argument(made, "base")) or mentions(task.decorators, "retry|backoff"):
            continue
        for delivery in deliveries(task.calls, code):
            is_its_job = is_sender(task.name) or not branches(delivery.site)
            if is_its_job and _has_one_attempt(delivery, code) and _must_arrive(delivery.site, code):
                message = "This task has no retry, so one passing failure loses its delivery."
                dependency = code.dependency(delivery.outbound)
                yield RuleVerdict("defect", delivery.site, message, dependency, delivery, fix_at=decorator)
                break


def _has_one_attempt(delivery: Reach, code: Codebase) -> bool:
    """A failure that is caught is judged by what its handler does."""
    is_handled = any(map(handlers_around, delivery.calls)) or is_retried(delivery, code)
    may_retry = delivery.outbound.library.retries or speaks_of_retries(delivery) or is_repaired(delivery, code)
    is_another_tasks = any(is_task(scope_of(each)) for each in delivery.calls[1:])
    return not (is_handled or may_retry or is_another_tasks)
