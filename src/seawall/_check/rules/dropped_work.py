"""The part of the `fire-and-forget` rule that judges an `except` which at most logs, so that work is lost."""

import ast
import re
from collections.abc import Container, Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import is_delivery, is_likely, is_repaired, only_removes
from seawall._check.model.entries import is_one_off_task, is_relay, is_task, queued_by
from seawall._check.model.failures import Catch, catches
from seawall._check.model.flow import Flow
from seawall._check.model.intent import (
    DELIVERS,
    is_best_effort,
    is_periodic,
    is_stand_in,
    is_tried_later,
    may_be_lost,
    only_reads,
)
from seawall._check.model.outbound import Reach
from seawall._check.model.results import ERROR_STATUS, has_result_readers
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    LOOPS,
    always_exits,
    dotted,
    enclosing,
    find,
    following,
    holds,
    is_constant,
    is_discarded,
    is_log,
    last_name,
    mentions,
    start,
    walk,
)
from seawall._check.rules.contract import GRAVEST_FIRST, RuleVerdict

HARMLESS = ("str", "repr", "format", "format_exc", "exc_info", "type", "get", "getattr", "len", "join")
_TIDIES = r"rollback|close|quit|(release|unlock)(_\w+)?"
_RECORDS = r"create|save|record|store|insert"
_REMOTE_NAMES = r"(^|[._])(storage|client|api|s3|es|(re|un)?index\w*|upload|download|sync)([._]|$)"
_SHOWS_ERROR = r"messages\.(error|warning)|flash|\w+\.(add_error|form_invalid)"
_MOST_STATEMENTS, _MOST_IN_A_HELPER = 6, 12


def dropped_work(code: Codebase) -> Iterator[RuleVerdict]:
    judged: set[LexicalScope] = set()
    remote: dict[ast.ExceptHandler, Catch] = {}
    for catch in catches(code):
        remote[catch.handler] = catch
        if verdict := _dropped_delivery(catch, code):
            judged.add(catch.scope)
            yield verdict
    retried = {handler for retry in code.retries for handler in retry.handlers}
    for task in (scope for scope in code.scopes if scope.tries and scope not in judged and is_task(scope)):
        ends = (each for each in _handlers_that_end(task, remote) if each[1] not in retried)
        verdicts = filter(None, (_dropped_task(attempt, each, remote.get(each), code) for attempt, each in ends))
        yield from sorted(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level))[:1]


def _handlers_that_end(
    task: LexicalScope, remote: Container[ast.ExceptHandler]
) -> Iterator[tuple[ast.Try, ast.ExceptHandler]]:
    """Those of its last step, and those that give up on a remote failure with the rest undone."""
    for attempt in (each for each in task.tries if not enclosing(each, ast.ExceptHandler)):
        is_last = all(map(_is_only_said, following(attempt)))
        for handler in attempt.handlers:
            gives_up = handler in remote and (is_last or always_exits(handler.body))
            if gives_up or (is_last and attempt in task.node.body):
                yield attempt, handler


def _is_only_said(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Return):
        return statement.value is None
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) and is_log(statement.value)


def _in_an_outage(block: list[ast.stmt], code: Codebase) -> Iterator[ast.stmt]:
    """The statements of a handler, without those that are only for another status than 503."""
    for statement in block:
        if isinstance(statement, ast.If) and (taken := Flow(code.reader, 503).decide(statement.test)) is not None:
            branch = statement.body if taken else statement.orelse
            yield from _in_an_outage(branch, code)
            if always_exits(branch):
                return
        else:
            yield statement


def _only_logs(handler: ast.ExceptHandler, code: Codebase) -> bool:
    """It may also tidy up and compose its message. What it returns is left to the caller to judge."""
    steps = list(_in_an_outage(handler.body, code))
    logged = {node for call in find(steps, ast.Call) if is_log(call) for node in walk(call)}
    for call in find(steps, ast.Call):
        name = last_name(call)
        if re.search(_RECORDS, name) or dotted(call).startswith("messages."):
            return False
        if call not in logged and name not in HARMLESS and not re.fullmatch(_TIDIES, name):
            return False
    said = {node.id for node in logged if isinstance(node, ast.Name)}
    later = {name.id for name in find(following(handler), ast.Name)}
    assigned = {dotted(target) for each in find(steps, ast.Assign) for target in each.targets}
    return assigned <= said - later and not find(steps, (ast.Raise, ast.AugAssign))


def _dropped_task(
    attempt: ast.Try, handler: ast.ExceptHandler, catch: Catch | None, code: Codebase
) -> RuleVerdict | None:
    """A task that fails into a log, so that its queue never sees the failure."""
    task = scope_of(attempt)
    is_broad = handler.type is None or dotted(handler.type) == "Exception"
    results = [each.value for each in find(handler, ast.Return) if each.value]
    if not has_result_readers(code):  # Nobody is there to read a sentence.
        results = [each for each in results if not isinstance(each, (ast.JoinedStr, ast.Constant))]
    if not (catch or is_broad) or not _only_logs(handler, code) or not all(map(_only_admits_failure, results)):
        return None
    if is_best_effort(task.name) or is_periodic(task.name) or is_tried_later(attempt) or is_relay(task):
        return None
    at, message = handler.type or handler, "This task logs a failure and then counts as done, so its work is dropped."
    if not is_one_off_task(task) or task in code.periodic:
        return RuleVerdict("review", at, message, "background work")
    reaches = [each for each in catch.reaches if each.outbound.library.kind != "database"] if catch else []
    if catch and (reaches or not catch.reaches):
        return RuleVerdict("defect", at, message, catch.dependency, next(iter(reaches), None), handler=handler)
    seems_remote = any(re.search(_REMOTE_NAMES, dotted(call).lower()) for call in find(attempt.body, ast.Call))
    return RuleVerdict("defect" if seems_remote else "review", at, message, "background work", handler=handler)


def _only_admits_failure(result: ast.expr) -> bool:
    """A queue takes any result for a success."""
    flag = result.elts[0] if isinstance(result, ast.Tuple) and result.elts else result
    return is_constant(flag, None) or is_constant(flag, False)


def _dropped_delivery(catch: Catch, code: Codebase) -> RuleVerdict | None:
    handler, scope = catch.handler, catch.scope
    writes = [reach for reach in catch.reaches if _delivers(reach, code)]
    writes = [
        write for write in writes if _is_their_job(write) or (is_delivery(write, code) and is_likely(write, code))
    ]
    writes = [write for write in writes if write.outbound.publishes or write.outbound.library.kind != "cache"]
    writes = [write for write in writes if not only_reads(last_name(write.site))]
    if not writes or not _only_logs(handler, code) or _tells_caller(catch, code) or is_relay(scope):
        return None
    publish = next((write for write in writes if write.outbound.publishes), None)
    if not (publish or _must_arrive(writes[0], code)):
        return None
    site = (publish or writes[0]).site
    is_for_it = re.search(DELIVERS, scope.name.lower()) or is_one_off_task(scope)
    is_aside = publish and publish.hops > 1 and not re.search(DELIVERS, last_name(site).lower())
    is_long = len(find(catch.attempt.body, ast.stmt)) > _MOST_STATEMENTS and not _ends_with(publish or writes[0], catch)
    is_safety_net = (is_aside or is_long) and not is_for_it
    is_routine = scope in code.periodic or code.contexts.of(site) == "script"
    is_repeatable = not any(code.outbounds.is_write(each) or each.outbound.changes for each in writes)
    is_made_up_for = (is_routine and is_repeatable) or is_repaired(publish or writes[0], code)
    if is_made_up_for or _may_come_round_again(catch, site, code):
        return RuleVerdict(
            "review", site, "A failed delivery is dropped; a later run may make up for it.", catch.dependency
        )
    if not scope.is_function and code.contexts.of(site) == "script" and not enclosing(site, LOOPS):
        return RuleVerdict("review", site, "A failed delivery is dropped; whoever runs this sees it.", catch.dependency)
    names = (scope.name, (publish or writes[0]).outbound.url, *dotted(site).split(".")[-2:], *_task_package(site, code))
    is_expendable = is_best_effort(*names) or may_be_lost(catch.attempt) or is_stand_in(scope)
    if is_safety_net or is_expendable or all(map(only_removes, writes)):
        return RuleVerdict("review", site, "A failed delivery is dropped; it may be best effort.", catch.dependency)
    message = "When this delivery fails it is dropped, with no second try."
    return RuleVerdict("defect", site, message, code.dependency((publish or writes[0]).outbound), handler=handler)


def _ends_with(delivery: Reach, catch: Catch) -> bool:
    """Whether all that the `try` does leads up to this delivery, so that its handler is there for that."""
    last = next((each for each in reversed(catch.attempt.body) if not _is_only_said(each)), None)
    is_plain = isinstance(last, (ast.Expr, ast.Assign)) and holds([last], delivery.site)
    return is_plain and delivery.hops <= 1 and last_name(delivery.site) != "save"


def _delivers(reach: Reach, code: Codebase) -> bool:
    """A task that fails to remove or update something is judged as a whole."""
    outbound = reach.outbound
    alters = outbound.alters and not outbound.writes and not is_task(scope_of(reach.site))
    return code.outbounds.is_write(reach) or outbound.changes or outbound.verbs == {"put"} or alters


def _may_come_round_again(catch: Catch, site: ast.Call, code: Codebase) -> bool:
    """A periodic check, or work that is marked as done only once it has gone, finds the same work next time."""
    steps = [*catch.attempt.body, *getattr(catch.attempt, "orelse", [])]
    if always_exits(catch.handler.body, (ast.Continue,)):
        steps += following(catch.attempt)
    marks = [call for call in find(steps, ast.Call) if start(call) > start(site) and code.database.writes(call)]
    is_swept = not is_one_off_task(catch.scope) and code.contexts.of(site) in ("script", "task")
    is_swept = is_swept or _finds_its_own_rows(site, code)
    is_marked = any(last_name(call) in ("update", "delete") or is_swept for call in marks)
    return is_marked or is_periodic(catch.scope.name) or is_tried_later(catch.attempt)


def _finds_its_own_rows(site: ast.Call, code: Codebase) -> bool:
    """Whether its function is told nothing, and goes through the rows of a query."""
    function, loop = scope_of(site), enclosing(site, ast.For)
    is_told = any(name not in ("self", "cls") for name in function.positional) or function in code.contexts.in_requests
    return not is_told and loop is not None and code.database.gives_rows(loop.iter)


def _is_their_job(write: Reach) -> bool:
    """Whether the functions on the way are there to deliver, as against doing so in the course of other work."""
    return all(
        re.search(f"{DELIVERS}|(^|_)e?mail$", each.name.lower())
        or len(find(each.node.body, ast.stmt)) <= _MOST_IN_A_HELPER
        for each in map(scope_of, write.calls[1:])
    )


def _must_arrive(write: Reach, code: Codebase) -> bool:
    """Whether it is a mail, a change to billing, or work that nobody checks on."""
    scope = scope_of(write.site)
    is_receiver = scope.decorated("receiver") or scope in code.database.listeners
    is_sender = any(re.search(DELIVERS, name.lower()) for name in (scope.name, last_name(write.site)) if name != "post")
    is_parsed = any(last_name(call) in ("json", "loads") for call in scope.calls)
    is_unread = is_discarded(write.site) or not (scope.results or is_parsed)
    is_watched = not scope.is_function or code.contexts.of(write.site) == "script"  # A person reads what it says.
    is_unchecked = is_unread and not is_watched and (write.hops <= 2 or is_likely(write, code))
    is_vital = write.outbound.changes or write.outbound.library.kind == "mail"
    is_consumer = any(each.scope is scope for each in code.consumers)  # The rule on dead letters judges those.
    return is_task(scope) or is_receiver or is_sender or is_vital or (is_unchecked and not is_consumer)


def _tells_caller(catch: Catch, code: Codebase) -> bool:
    """Whether a failure shows in the result, and somebody takes that."""
    own = [each.value for each in find(catch.handler, ast.Return)]
    after = [] if own else following(catch.attempt)
    if find(after, ast.Raise) or (not own and _tells_user(catch.attempt)):
        return True
    callers = code.reader.callers.get(catch.scope, [])
    is_ignored = is_task(catch.scope) or (bool(callers) and all(map(is_discarded, callers)))
    results = [each for each in own if each and not is_constant(each, None)]
    if results or any(is_constant(each.value, False) for each in find(after, ast.Return)):
        return not (is_ignored and all(map(_only_admits_failure, results)))
    ends = [*catch.attempt.body[-1:], *getattr(catch.attempt, "orelse", [])[-1:]]
    returns = any(isinstance(each, ast.Return) and each.value and not is_constant(each.value, None) for each in ends)
    return returns and bool(callers) and not any(map(is_discarded, callers))


def _tells_user(attempt: ast.Try | ast.With) -> bool:
    """Whether a success leaves the function, and what comes after shows an error."""
    rest = following(attempt)
    shows_error = any(re.fullmatch(_SHOWS_ERROR, dotted(each)) for each in find(rest, ast.Call))
    return always_exits(attempt.body, (ast.Return,)) and (shows_error or mentions(rest, ERROR_STATUS))


def _task_package(publish: ast.Call, code: Codebase) -> list[str]:
    """The name of the folder that holds the queued task, such as `telemetry`."""
    return [task.source.path.parent.name for task in queued_by(publish, code.reader)]
