"""Runs the tasks of one queue, and keeps their results up to date.

A task's writes commit together with its successful result. That an attempt has begun, or has failed, is written outside
that transaction, so that others can see it and a rollback does not erase it.
"""

import dataclasses
import json
import os
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa
from django import db

from seawall.django._coroutines import run_here
from seawall.django._tasks import framework, results
from seawall.django._transactions import AtomicTransaction, close_old_connections, noting_outages, use_autocommit
from seawall.durable import GiveUp, InvalidMessage, Message
from seawall.durable._db.database import Database
from seawall.durable._db.schema import task_results
from seawall.durable._message import DEFAULT_MAX_BYTES, dump_data, to_json
from seawall.durable._queue import failure_history
from seawall.durable._queue.consumer import LostLease, Postpone
from seawall.durable._worker.fence import Fence
from seawall.durable._worker.handlers import Handler
from seawall.durable._worker.transactions import HandlerTransaction
from seawall.durable.sagas._definition import is_async


@dataclasses.dataclass
class _TaskAttempt:
    """What the handler's function is given as the message's data. `row` is the result as it now stands."""

    row: results.Row
    task_result: Any = None


def _has_committed(attempt: _TaskAttempt) -> bool:
    """An attempt can raise after its commit, as when an `on_commit` callback fails."""
    if attempt.row["status"] != results.SUCCESSFUL:
        return False
    stored = results.load(attempt.row["id"]) or {}
    return all(stored.get(name) == attempt.row[name] for name in ("status", "last_attempted_at"))


class TaskHandler(Handler):
    """`attempts` counts only the failures that are not transient. Those that are go by `retry_for`."""

    def __init__(self, database: Database, name: str, backend: Any, *, attempts: int, **settings: Any) -> None:
        transaction = partial(AtomicTransaction, owns_thread=False)
        super().__init__(database, self._call, name, [], transaction=transaction, attempts=attempts, **settings)
        self.retry = dataclasses.replace(self.retry, counts_every_failure=False)
        self._alias, self._sender = backend.alias, type(backend)

    def run(self, transaction: HandlerTransaction, fence: Fence, messages: list[Message]) -> None:
        [message], [(job, index)] = messages, fence.attempt.items
        close_old_connections()
        try:
            attempt = _TaskAttempt(self._begin(message))
            try:
                attempt.task_result = results.task_result(attempt.row)
                self._announce(framework.signals.task_started, attempt)
                super().run(transaction, fence, [dataclasses.replace(message, data=attempt)])
            except LostLease:
                raise
            except Exception as error:
                with suppress(db.Error):  # The task's own error matters more.
                    if _has_committed(attempt):
                        self._announce(framework.signals.task_finished, attempt)
                    else:
                        self._fail(attempt, error, is_last=job.rows[index].attempts + 1 >= self.retry.attempts)
                raise
            self._announce(framework.signals.task_finished, attempt)
        finally:
            close_old_connections()

    def keeps_dead_letter(self, connection: sa.Connection, message: Message, error: str) -> bool:
        """After a crash or the end of `retry_for`, no attempt has marked the task as failed."""
        found = connection.execute(
            sa.select(*task_results.c["status", "errors"]).where(task_results.c.id == message.id)
        )
        if (row := found.first()) and row.status in (results.READY, results.RUNNING):
            errors = row.errors if row.status == results.READY else results.with_error(row.errors, RuntimeError, error)
            failed = results.update(message.id, status=results.FAILED, errors=errors, finished_at=results.now())
            connection.execute(*failed)
        return True

    def _begin(self, message: Message) -> results.Row:
        use_autocommit()
        if (row := results.load(message.id)) is None:  # A dead letter can be replayed after its result was purged.
            results.run(results.insert(row := results.new_row(message.id, self._alias, message.data)))
        now, workers = results.now(), [*json.loads(row["worker_ids"] or "[]"), f"{socket.gethostname()}:{os.getpid()}"]
        values = {"status": results.RUNNING, "worker_ids": to_json(workers), "finished_at": None}
        values |= {"started_at": row["started_at"] or now, "last_attempted_at": now}  # type: ignore[dict-item]
        results.run(results.update(message.id, **values))
        return row | values

    def _call(self, tx: object, message: Message) -> None:
        attempt: _TaskAttempt = message.data
        result, task = attempt.task_result, attempt.task_result.task
        context = [framework.base.TaskContext(task_result=result)] if task.takes_context else []
        call = partial(run_here, task.func) if is_async(task.func) else task.func
        with noting_outages():
            returned = call(*context, *result.args, **result.kwargs)
            try:
                # A key that is a number becomes text. Refusing it would undo the work that the task has done.
                text = dump_data(json.loads(json.dumps(framework.normalize_json(returned))), DEFAULT_MAX_BYTES)
            except (TypeError, ValueError, InvalidMessage) as error:
                raise GiveUp(f"what the task returned cannot be kept: {error}") from error
            values = {"status": results.SUCCESSFUL, "return_value": text, "finished_at": results.now()}
            results.run(results.update(message.id, **values))
        attempt.row |= values

    def _fail(self, attempt: _TaskAttempt, error: Exception, *, is_last: bool) -> None:
        is_postponed = isinstance(error, Postpone)
        is_final = isinstance(error, GiveUp) or (is_last and not is_postponed and self.retry.uses_attempt(error))
        cause = error.__cause__ if is_postponed and error.__cause__ else error
        values = {
            "status": results.FAILED if is_final else results.READY,
            "errors": results.with_error(attempt.row["errors"], type(cause), failure_history.trace(cause)),
            "finished_at": results.now() if is_final else None,
        }
        use_autocommit()  # the attempt may have lost its connection
        results.run(results.end_attempt(attempt.row, **values))
        attempt.row |= values
        if is_final:
            self._announce(framework.signals.task_finished, attempt)

    def _announce(self, signal: Any, attempt: _TaskAttempt) -> None:
        """A receiver's error is logged by Django, and does not change how the task ended."""
        if attempt.task_result is not None:
            signal.send_robust(self._sender, task_result=results.task_result(attempt.row, attempt.task_result.task))
