"""Celery's retries, which a task asks for in its decorator, its base class or its body."""

import ast
from collections.abc import Iterator

from seawall._check.model.declared_retries import pause_of
from seawall._check.model.reader import Reader
from seawall._check.model.retry import Retry
from seawall._check.model.scopes import Scope
from seawall._check.model.syntax import (
    EXITS,
    ancestors,
    argument,
    dotted,
    enclosing,
    find,
    is_constant,
    last_name,
    mentions,
    start,
)
from seawall._check.model.values import UNKNOWN


def celery_retries(scopes: list[Scope], reader: Reader) -> Iterator[Retry]:
    return (retry for retry in _asked_for(scopes, reader) if retry.attempts != 1)


def _asked_for(scopes: list[Scope], reader: Reader) -> Iterator[Retry]:
    for task in scopes:
        decorator = next((d for d in task.decorators if last_name(d).endswith("task")), None)
        if decorator is None:
            continue
        if isinstance(decorator, ast.Call) and (automatic := task_option(decorator, "autoretry_for", reader)):
            yield _automatic(decorator, automatic, task, reader)
        for call in task.calls:
            if dotted(call.func) in ("self.retry", f"{task.name}.retry"):
                retry = _described(call, decorator, task, reader)
                if countdown := argument(call, "countdown") or argument(call, "eta"):
                    retry.pause = pause_of([countdown], reader)
                if _after_error(retry, task, reader) or _after_status(retry, task, reader):
                    yield retry


def task_option(decorator: ast.expr, name: str, reader: Reader) -> ast.expr | None:
    if not isinstance(decorator, ast.Call):
        return None
    given = [value for _, value in reader.options(decorator, [name], ["retry_kwargs"]).given]
    inherited = (cls.bindings[name][-1].value for cls in _bases(decorator, reader) if name in cls.bindings)
    return given[0] if given else next(inherited, None)


def _bases(decorator: ast.Call, reader: Reader) -> list[Scope]:
    base = argument(decorator, "base")
    classes = [value for value in reader.values(base) if isinstance(value, Scope)] if base else []
    return [each for cls in classes for each in reader.lineage(cls) if isinstance(each, Scope)]


def _automatic(decorator: ast.Call, errors: ast.expr, task: Scope, reader: Reader) -> Retry:
    retry = _described(decorator, decorator, task, reader)
    retry.catches = reader.type_names(errors)
    retry.selective = task_option(decorator, "dont_autoretry_for", reader) is not None
    backoff = task_option(decorator, "retry_backoff", reader)
    if backoff and reader.number(backoff) != 0:
        retry.pause = "growing" if reader.number(task_option(decorator, "retry_jitter", reader)) == 0 else "jittered"
    elif argument(decorator, "base") or decorator in reader.targets:  # A base class or wrapper may set it.
        retry.pause = "unknown"
    return retry


def _after_error(retry: Retry, task: Scope, reader: Reader) -> bool:
    handler = enclosing(retry.at, ast.ExceptHandler)
    if handler is None:
        return False
    retry.catches = reader.type_names(handler.type)
    attempt = enclosing(handler, ast.Try)
    retry.body = [*_before(handler, task), *(attempt.body if attempt else [])]
    branch = next(node for node in ancestors(retry.at) if isinstance(node, (ast.If, ast.ExceptHandler)))
    tests = (each for each in find(handler, ast.If) if each.lineno < start(retry.at)[0])
    earlier = attempt.handlers[: attempt.handlers.index(handler)] if attempt else []
    sorted_out = any(not mentions(each.type or each, "retry|timelimit|^ignore$") for each in earlier)
    retry.selective = branch is not handler or sorted_out or any(find(each, EXITS) for each in tests)
    return True


def _after_status(retry: Retry, task: Scope, reader: Reader) -> bool:
    """Outside an `except`, any other `self.retry()` is a poll."""
    branch = enclosing(retry.at, ast.If)
    if branch is None or not mentions(branch.test, "status_code"):
        return False
    retry.body, retry.statuses = _before(branch, task), {n for n in reader.numbers(branch.test) if n >= 429}
    return bool(retry.statuses)


def _before(node: ast.stmt | ast.ExceptHandler, task: Scope) -> list[ast.AST]:
    return [each for each in task.node.body if (each.end_lineno or 0) < node.lineno]


def _described(at: ast.Call, decorator: ast.expr, task: Scope, reader: Reader) -> Retry:
    retry = Retry(at, "Celery", list(task.node.body), pause="fixed", attempts=4)
    own = reader.option(at, "max_retries") if at is not decorator else None
    if limit := own if own and not is_constant(own, None) else task_option(decorator, "max_retries", reader):
        number, values = reader.number(limit), reader.values(limit)
        retry.attempts = None if number is None else number + 1
        retry.bounded = UNKNOWN in values or not any(is_constant(value, None) for value in values)
    return retry
