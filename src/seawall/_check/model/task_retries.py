"""The retries of task queues. A Celery task asks in its decorator, its base class or its body; others only declare."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from seawall._check.model.calls import bases_of
from seawall._check.model.error_types import is_in_dead_handler
from seawall._check.model.pauses import pause_of
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of, spelled_out
from seawall._check.model.syntax import (
    ancestors,
    argument,
    enclosing,
    find,
    is_constant,
    last_name,
    mentions,
    parent,
    receiver,
    start,
)
from seawall._check.model.values import UNKNOWN
from seawall._check.model.written_retries import BAD_REQUESTS, UNAVAILABLE, paths_to, sorts_out

_MOST_HELPERS = 4
_UNSEEN = ast.Constant(None)


def task_retries(scopes: list[LexicalScope], reader: Reader, imported: set[str]) -> Iterator[FoundRetry]:
    decorated = ((decorator, scope) for scope in scopes if scope.is_function for decorator in scope.decorators)
    found = [_declared(decorator, task, reader, imported) for decorator, task in decorated]
    if "celery" in imported:
        asking = (call for call in reader.calls_named("retry") if not is_in_dead_handler(call, reader))
        found += [_asked_for(call, reader) for call in asking]
        found += [_sent_again(call, reader) for call in reader.calls_named("delay", "apply_async")]
    return (retry for retry in found if retry and retry.attempts != 1)


def _declared(decorator: ast.expr, task: LexicalScope, reader: Reader, imported: set[str]) -> FoundRetry | None:
    made = spelled_out(decorator)
    name, body = last_name(made), list[ast.AST](task.node.body)
    if name == "actor" and imported & {"dramatiq", "django_dramatiq"}:
        retry = FoundRetry(decorator, "Dramatiq", body, pause="jittered", catches=["Exception"], attempts=21)
        if limit := task_option(decorator, "max_retries", reader):
            retry.attempts = None if (number := reader.number(limit)) is None else number + 1
            retry.bounded = not reader.is_only(limit, None)
        retry.selective = any(task_option(decorator, each, reader) for each in ("throws", "retry_when"))
        retry.is_default = limit is None or retry.bounded is True
        return retry
    if name == "defn" and reader.path(decorator).startswith("temporalio.activity"):
        return FoundRetry(decorator, "Temporal", body, catches=["Exception"], is_default=True)
    if not isinstance(made, ast.Call) or not (name.endswith("task") or name == "job"):
        return None
    if errors := task_option(made, "autoretry_for", reader):
        retry = _automatic(made, errors, task, reader)
        return retry if made is decorator else replace(retry, at=decorator, declared_in=made)
    asked = argument(made, "retries") or argument(made, "retry") or argument(made, "retry_on_error")
    if asked and reader.number(asked) != 0 and imported & {"huey", "rq", "django_rq", "taskiq", "procrastinate"}:
        return FoundRetry(decorator, "the task queue", body, catches=["Exception"], is_default=True)
    return None


def _asked_for(call: ast.Call, reader: Reader) -> FoundRetry | None:
    """`self.retry()`, in a task or in a helper to which the task hands itself."""
    function = scope_of(call)
    decorator = _task_decorator(receiver(call), function, reader, _MOST_HELPERS)
    if decorator is None and any(each.arg in ("exc", "countdown") for each in call.keywords):
        decorator = _UNSEEN  # Only Celery's `retry` has these.
    if decorator is None:
        return None
    retry = _described(call, decorator, function, reader)
    if countdown := argument(call, "countdown") or argument(call, "eta"):
        retry.pause = pause_of([countdown], reader)
    elif decorator is _UNSEEN:
        retry.pause = "unknown"
    if _after_error(retry, call, function, reader) or _after_status(retry, call, function, reader):
        return retry
    for caller in reader.callers.get(function, [])[:5] if not enclosing(call, ast.If) else ():
        if _after_error(retry, caller, scope_of(caller), reader):  # The function is a helper that only retries.
            retry.selective |= _sorts_what_it_is_given(call, caller, retry.handlers[0], reader)
            return retry
    reasons = [each.test for each in function.branches if start(each) < start(call)]
    if retry.pause != "growing" or not mentions(reasons, "error|fail|status_code|retryable"):
        return None
    retry.body, retry.selective = list((function if decorator is _UNSEEN else owner_of(decorator)).node.body), True
    return retry


def _sorts_what_it_is_given(call: ast.Call, caller: ast.Call, handler: ast.ExceptHandler, reader: Reader) -> bool:
    """Whether a helper asks for the retry only after a test of the error that it is handed."""
    helper = scope_of(call)
    parameters = (bound[0] for bound in helper.bindings.values() if bound[0].kind == "parameter")
    errors = [each.name for each in parameters if last_name(reader.given(each, caller)) == handler.name]
    return all(path.rests_on(errors, reader) for path in paths_to(call, helper.node.body, 400, reader))


def _sent_again(call: ast.Call, reader: Reader) -> FoundRetry | None:
    """A task that queues itself when it fails."""
    task = scope_of(call)
    if not enclosing(call, ast.ExceptHandler) or task not in reader.functions(receiver(call)):
        return None
    countdown = argument(call, "countdown") or argument(call, "eta")
    counts = bool(find([*call.args, *call.keywords], ast.BinOp))
    if not countdown and not counts:
        return None  # It may be going on from where it stopped.
    retry = FoundRetry(call, "Celery", pause=pause_of([countdown], reader) if countdown else "none")
    retry.bounded = True if counts else None if task.branches else False
    return retry if _after_error(retry, call, task, reader) else None


def _task_decorator(target: ast.expr | None, function: LexicalScope, reader: Reader, helpers: int) -> ast.expr | None:
    if not isinstance(target, ast.Name):
        return None
    if own := next((each for each in function.decorators if last_name(spelled_out(each)).endswith("task")), None):
        return own if target.id in (function.name, "self", *function.positional[:1]) else None
    if function.owner and target.id == "self":
        return _UNSEEN if any(base.startswith("celery.") for base in bases_of(function.owner, reader)) else None
    parameters = [each for each in function.bindings.get(target.id, []) if each.kind == "parameter"]
    for caller in reader.callers.get(function, [])[:5] if parameters and helpers else ():
        if found := _task_decorator(reader.given(parameters[0], caller), scope_of(caller), reader, helpers - 1):
            return found
    return None


def task_option(decorator: ast.expr, name: str, reader: Reader) -> ast.expr | None:
    if not isinstance(decorator := spelled_out(decorator), ast.Call):
        return None
    given = [value for _, value in reader.options(decorator, [name], ["retry_kwargs"]).given]
    inherited = (cls.bindings[name][-1].value for cls in _bases(decorator, reader) if name in cls.bindings)
    return given[0] if given else next(inherited, None)


def _bases(decorator: ast.Call, reader: Reader) -> list[LexicalScope]:
    base = argument(decorator, "base")
    classes = [value for value in reader.values(base) if isinstance(value, LexicalScope)] if base else []
    return [each for cls in classes for each in reader.lineage(cls) if isinstance(each, LexicalScope)]


def _automatic(decorator: ast.Call, errors: ast.expr, task: LexicalScope, reader: Reader) -> FoundRetry:
    retry = _described(decorator, decorator, task, reader)
    retry.catches = reader.type_names(errors)
    retry.selective = task_option(decorator, "dont_autoretry_for", reader) is not None
    backoff = task_option(decorator, "retry_backoff", reader)
    if backoff and reader.number(backoff) != 0:
        retry.pause = "growing" if reader.number(task_option(decorator, "retry_jitter", reader)) == 0 else "jittered"
    elif argument(decorator, "base") and not _bases(decorator, reader):
        retry.pause = "unknown"
    elif any("backoff" in reader.behind(each.node.body, 1) for each in reader.targets.get(decorator, [])):
        retry.pause = "unknown"  # The project's own decorator may set it.
    retry.declared_in = next((cls.node for cls in _bases(decorator, reader) if "autoretry_for" in cls.bindings), None)
    return retry


def _after_error(retry: FoundRetry, call: ast.Call, task: LexicalScope, reader: Reader) -> bool:
    around = (each for each in ancestors(call) if isinstance(each, ast.ExceptHandler))
    handler, attempt = next(((each, parent(each)) for each in around), (None, None))
    if handler is None or not isinstance(attempt, ast.Try):
        return False
    retry.catches, retry.handlers = reader.type_names(handler.type), [handler]
    retry.body = [*_before(handler, task), *attempt.body]
    unsorted = [path for path in paths_to(call, handler.body, 400, reader) if not path.rests_on([handler.name], reader)]
    retry.selective = not unsorted or sorts_out(iter(attempt.handlers[: attempt.handlers.index(handler)]), reader)
    return True


def _after_status(retry: FoundRetry, call: ast.Call, task: LexicalScope, reader: Reader) -> bool:
    """Outside an `except`, a `self.retry()` that a good answer can lead to is a poll."""
    branch = enclosing(call, ast.If)
    if paths_to(call, task.node.body, 200, reader):
        return False
    retry.body = _before(branch or call, task)
    statuses = (*BAD_REQUESTS[:1], 429, UNAVAILABLE)
    retry.statuses = {status for status in statuses if paths_to(call, task.node.body, status, reader)}
    return bool(retry.statuses)


def _before(node: ast.stmt | ast.ExceptHandler | ast.Call, task: LexicalScope) -> list[ast.AST]:
    return [each for each in task.node.body if (each.end_lineno or 0) < node.lineno]


def _described(at: ast.Call, decorator: ast.expr, task: LexicalScope, reader: Reader) -> FoundRetry:
    retry = FoundRetry(at, "Celery", list(task.node.body), pause="fixed", attempts=4)
    own = reader.option(at, "max_retries") if at is not decorator else None
    if limit := own if own and not is_constant(own, None) else task_option(decorator, "max_retries", reader):
        number, values = reader.number(limit), reader.values(limit)
        retry.attempts = None if number is None else number + 1
        retry.bounded = UNKNOWN in values or not any(is_constant(value, None) for value in values)
    return retry
