"""The table of task results. Times in it are milliseconds since 1970, and lists and values are JSON."""

import json
import time
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from seawall.django import _enclosing
from seawall.django._tasks import framework
from seawall.durable._db.database import Database
from seawall.durable._db.schema import queue, task_results
from seawall.durable._db.sql import BATCH, Now, Select, Write, constant, delete_by_keys, for_keys, number, to_datetime
from seawall.durable._message import to_json

READY, RUNNING, FAILED, SUCCESSFUL = "READY", "RUNNING", "FAILED", "SUCCESSFUL"

Row = dict[str, Any]

_ERRORS_KEPT = 20
# Looking for messages reads the whole queue, which is spared as long as no task is this old and unfinished.
_LOOK_FOR_MESSAGE_AFTER_MS = 600_000

_INSERT = sa.insert(task_results).inline()
_UNLESS_SUCCESSFUL = sa.update(task_results).where(
    task_results.c.id == sa.bindparam("result", type_=sa.String()), task_results.c.status != SUCCESSFUL
)
# A thread that outlives its timeout must not overwrite what a later attempt has written.
_IN_ATTEMPT = _UNLESS_SUCCESSFUL.where(
    task_results.c.status == RUNNING, task_results.c.last_attempted_at == number("began")
)
_COLUMNS = task_results.c.keys()


def now() -> int:
    return round(time.time() * 1000)


def new_row(id: str, backend: str, call: dict[str, Any]) -> Row:
    """`call` is the data of the task's message."""
    given = {"id": id, "task": call["task"][:255], "backend": backend, "arguments": to_json(call)}
    return dict.fromkeys(_COLUMNS) | given | {"status": READY, "enqueued_at": now()}


def insert(row: Row) -> Write:
    return Write(_INSERT, row)


def update(id: str, **values: object) -> Write:
    return Write(_UNLESS_SUCCESSFUL, {**values, "result": id})


def end_attempt(row: Row, **values: object) -> Write:
    return Write(_IN_ATTEMPT, {**values, "result": row["id"], "began": row["last_attempted_at"]})


def run(write: Write) -> None:
    """On Django's connection, whether or not that is in a transaction."""
    with _enclosing.connection().cursor() as cursor:
        cursor.execute(*write.for_cursor(cursor.db.vendor))


def load(id: str) -> Row | None:
    """On Django's connection, so that a caller sees the task that it has just enqueued."""
    with _enclosing.connection().cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(_COLUMNS)} FROM {task_results.name} WHERE id = %s", [id])
        found = cursor.fetchone()
    return None if found is None else dict(zip(_COLUMNS, found, strict=True))


def task_result(row: Row, task: Any = None) -> Any:
    """Django's `TaskResult` for a row. Without `task`, it is imported by its path."""
    call = json.loads(row["arguments"])
    result = framework.base.TaskResult(
        task=task or _task(call, row["backend"]),
        id=row["id"],
        status=framework.base.TaskResultStatus(row["status"]),
        args=call["args"],
        kwargs=call["kwargs"],
        backend=row["backend"],
        errors=[framework.base.TaskError(**error) for error in json.loads(row["errors"] or "[]")],
        worker_ids=json.loads(row["worker_ids"] or "[]"),
        **{name: _time(row[name]) for name in ("enqueued_at", "started_at", "last_attempted_at", "finished_at")},
    )
    # Django has no public way for a backend to set it.
    object.__setattr__(result, "_return_value", json.loads(row["return_value"] or "null"))
    return result


def with_error(errors: str | None, kind: type, traceback: str) -> str:
    new = {"exception_class_path": f"{kind.__module__}.{kind.__qualname__}", "traceback": traceback}
    return json.dumps([*json.loads(errors or "[]"), new][-_ERRORS_KEPT:])


def purge(database: Database, backend: str, keep: float) -> None:
    _fail_those_without_a_message(database, backend)
    old = task_results.c.finished_at < Now() - round(keep * 1000)
    batch = sa.select(task_results.c.id).where(old, task_results.c.backend == backend).limit(BATCH)
    with database.open("read") as connection:
        while ids := connection.scalars(batch).all():
            for_keys(connection, delete_by_keys(task_results, database.dialect).where(old), ids)


def _fail_those_without_a_message(database: Database, backend: str) -> None:
    """An operator has deleted their messages, so they would be ready for ever."""
    is_unfinished = task_results.c.finished_at.is_(None)
    is_old = task_results.c.enqueued_at < Now() - _LOOK_FOR_MESSAGE_AFTER_MS
    waiting = sa.select(task_results.c.id).where(is_unfinished, is_old, task_results.c.backend == backend)
    with database.open("read") as connection:
        if connection.scalar(waiting.limit(1)) is None:
            return
        for id in connection.scalars(_not_in_queue(waiting)).all():
            this = task_results.c.id == id, is_unfinished
            errors = connection.scalar(sa.select(task_results.c.errors).where(*this))
            errors = with_error(errors, RuntimeError, "the task's message was deleted before the task had finished")
            connection.execute(
                sa.update(task_results).where(*this).values(status=FAILED, errors=errors, finished_at=now())
            )


def _not_in_queue(ids: Select) -> Select:
    """MySQL has no EXCEPT before 8.0.31, and a subquery might scan the queue for each id, which has no index there."""
    both = sa.union_all(ids.add_columns(constant(0).label("queued")), sa.select(queue.c.id, constant(1))).subquery()
    return sa.select(both.c.id).group_by(both.c.id).having(sa.func.max(both.c.queued) == constant(0))


def _task(call: dict[str, Any], backend: str) -> Any:
    task = import_string(call["task"])
    if not isinstance(task, framework.base.Task):
        raise ImportError(f"{call['task']} is not a task")
    return task.using(backend=backend, queue_name=call["queue"], run_after=_time(call["run_after"]))


def _time(milliseconds: int | None) -> datetime | None:
    if milliseconds is None:
        return None
    return to_datetime(milliseconds) if settings.USE_TZ else timezone.make_naive(to_datetime(milliseconds))
