"""More faults for `retry-classification`: a status test that is never made, and retries that cannot work."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_task, makes_task
from seawall._check.model.error_types import is_in_dead_handler
from seawall._check.model.flow import tests_status
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of
from seawall._check.model.syntax import ancestors, dotted, find, last_name, mentions, parent, start
from seawall._check.model.task_retries import task_option
from seawall._check.rules.contract import RuleVerdict, about_retry

_CARRIES_RESPONSE = r"requests\.(exceptions\.)?(HTTPError|RequestException)"
_CLASSIFIES = r"retry|retri|transient|give_?up|fatal|permanent"
_RETRY_SETTINGS = ("max_retries", "default_retry_delay", "retry_backoff")
_MOST_HELPERS = 30
_ABORTS = r"django\.db\.(utils\.)?(Operational|Database|Integrity)Error"


def skipped_status_tests(code: Codebase) -> Iterator[RuleVerdict]:
    """A response of requests' is false for any 4xx or 5xx, so `if error.response and ...` never reads the status."""
    if "requests" not in code.imported:
        return
    for error, region in _request_errors(code):
        function = scope_of(region)
        for response in (each for each in find(region, ast.Attribute) if dotted(each) == f"{error}.response"):
            if not _guards_status(response, function, code):
                continue
            if function in code.retrying or re.search(_CLASSIFIES, function.name.lower()):
                message = f"`{error}.response` is false for any 4xx or 5xx, so the retry never sees the status."
                yield RuleVerdict("defect", response, message)
            else:
                yield RuleVerdict("review", response, "An error's response is tested for truth, and is always false.")


def _request_errors(code: Codebase) -> Iterator[tuple[str, ast.AST]]:
    """Each variable that holds an error of requests', and the code in which it does."""

    def is_requests(types: ast.expr | None) -> bool:
        return any(re.fullmatch(_CARRIES_RESPONSE, name) for name in code.reader.type_names(types))

    for handler in (each for scope in code.scopes for attempt in scope.tries for each in attempt.handlers):
        if handler.name and is_requests(handler.type) and not is_in_dead_handler(handler, code.reader):
            yield from ((handler.name, statement) for statement in handler.body)
    for call in code.calls_named("isinstance"):
        if len(call.args) == 2 and last_name(call.args[1]) in ("HTTPError", "RequestException"):
            body = scope_of(call).node.body if is_requests(call.args[1]) else []
            yield from ((dotted(call.args[0]), statement) for statement in body)


def _guards_status(response: ast.Attribute, function: LexicalScope, code: Codebase) -> bool:
    """Whether its truth decides if the status is compared, as against only logged."""
    above = parent(response)
    if isinstance(above, ast.BoolOp) and isinstance(above.op, ast.And):
        return any(tests_status(each, code.reader) for each in above.values[above.values.index(response) + 1 :])
    if isinstance(above, ast.If):
        return any(tests_status(each.test, code.reader) for each in find(above.body, ast.If))
    if isinstance(above, ast.IfExp) and above.test is response and last_name(above.body) == "status_code":
        kept = dotted(whole.targets[0]) if isinstance(whole := parent(above), ast.Assign) else None
        return any(dotted(each.left) == kept for each in find(function.node.body, ast.Compare))
    return False


def doomed_retries(code: Codebase) -> Iterator[RuleVerdict]:
    """After a database error, Django's transaction takes no more queries, unless a savepoint was rolled back."""
    for retry in (each for each in code.retries if not each.is_queued and each.body):
        is_for_database = any(re.fullmatch(_ABORTS, name) for name in retry.catches)
        if is_for_database and _is_in_transaction(retry, code) and not _may_have_savepoint(retry, code):
            message = f"This retry ({retry.tool}) is inside the transaction that the error aborts; put it around it."
            yield about_retry(
                retry, RuleVerdict("defect", retry.use or retry.at, message, fix_at=retry.use or retry.at)
            )


def _is_in_transaction(retry: FoundRetry, code: Codebase) -> bool:
    at = retry.use or retry.at
    outer = [each for each in owner_of(at).decorators if start(each) < start(at)]
    outer += [item.context_expr for each in ancestors(at) if isinstance(each, ast.With) for item in each.items]
    return any(map(code.database.opens_transaction, outer))


def _may_have_savepoint(retry: FoundRetry, code: Codebase) -> bool:
    at = retry.use or retry.at
    inner = [each for each in owner_of(at).decorators if start(each) > start(at)]
    inner += [each for function in code.graph.below(find(retry.body, ast.Call), 5) for each in function.decorators]
    return mentions([*retry.body, *inner], "^(atomic|savepoint)")


def idle_settings(code: Codebase) -> Iterator[RuleVerdict]:
    """Celery's `max_retries` only limits the retries that `autoretry_for` or a call of `retry` asks for."""
    if "celery" not in code.imported or code.anywhere("task_annotations|TASK_ANNOTATIONS|CELERY_ANNOTATIONS"):
        return
    asking = {scope_of(each) for each in code.calls_named("retry")}
    for task in filter(is_task, code.scopes):
        decorator = next(filter(makes_task, task.decorators))
        given = [each for each in _RETRY_SETTINGS if code.reader.number(task_option(decorator, each, code.reader))]
        if not given or task in code.retrying or not code.reader.path(decorator).startswith("celery."):
            continue
        if any(task_option(decorator, each, code.reader) for each in ("autoretry_for", "base")):
            continue
        functions = {task, *code.graph.below(list(task.calls), _MOST_HELPERS)}
        selves = (each for each in find(task.node.body, ast.Name) if each.id in ("self", "task"))
        is_handed_on = any(not isinstance(parent(each), ast.Attribute) for each in selves)
        if len(task.decorators) == 1 and not is_handed_on and functions.isdisjoint(asking):
            message = f"`{given[0]}` is set, but nothing asks for a retry, so this task has none."
            is_remote = any(each.outbound.is_slow for each in code.outbounds.reached(task.node.body))
            yield RuleVerdict(
                "defect" if is_remote else "review", decorator, message, "background work", fix_at=task.node
            )


def misplaced_errors(code: Codebase) -> Iterator[RuleVerdict]:
    """The first parameter of Celery's `retry` holds the task's arguments, so an error there breaks the retry."""
    for retry in (each for each in code.retries if each.tool == "Celery" and last_name(each.at) == "retry"):
        for given in getattr(retry.at, "args", [])[:1]:
            if dotted(given) and any(each.name == dotted(given) for each in retry.handlers):
                message = f"`{dotted(given)}` is passed as the task's arguments, so the retry cannot run."
                yield RuleVerdict("defect", given, message, code.retried_dependency(retry), fix_at=given)
