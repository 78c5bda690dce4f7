"""Signals: how a caller's transaction ends a saga's wait.

A signal is two inserts, and reads nothing: a row with its data, and a message for the `SignalRunner`. So it works at
any isolation level, and for a saga whose start has not committed yet.

No signal is missed, because each side writes before it reads. A worker commits that the saga waits, and only then looks
for the signal's row. The `SignalRunner` gets the message only after the signal has committed, and then looks whether
the saga waits. Whichever reads last sees the other's write.
"""

import uuid
from collections.abc import Iterable, Sequence
from functools import cache

import sqlalchemy as sa

from seawall._util.events import emit
from seawall.durable._db.schema import saga_signals
from seawall.durable._db.sql import Dialect, Now, Row, Write, insert_if_new
from seawall.durable._message import DEFAULT_MAX_BYTES, Message, check_name, dump_data
from seawall.durable._queue import rows
from seawall.durable._queue.consumer import Consumer, Job, RunnerResources
from seawall.durable.sagas import _machine, _records
from seawall.durable.sagas._batcher import Batchers
from seawall.durable.sagas._definition import SagaError, check_saga_name
from seawall.durable.sagas._machine import Action
from seawall.durable.sagas._records import Receipt, Stored, Timer
from seawall.durable.sagas.attempts import MAX_RESULT_BYTES
from seawall.durable.sagas.events import SignalIgnored

SUBSCRIPTION = "seawall:saga-signals"


def writes(dialect: Dialect, saga_id: str, name: str, data: object) -> tuple[Write, Write]:
    """Run the second only if the first adds a row. If it adds none, this signal has been sent before."""
    about = {"saga_id": check_name("saga's id", saga_id), "name": check_saga_name("a signal", name)}
    check_can_be_signalled(dialect, saga_id)
    message = Message(uuid.uuid4().hex, SUBSCRIPTION, about)
    return (
        Write(_insert(dialect), {**about, "data": dump_data(data, MAX_RESULT_BYTES)}),
        rows.addressed_to(SUBSCRIPTION, message, max_bytes=DEFAULT_MAX_BYTES),
    )


def check_can_be_signalled(dialect: Dialect, saga_id: str) -> None:
    """Such a signal would take the place of another saga's, which would then wait in vain."""
    if dialect == "mysql" and saga_id.endswith(" "):
        raise SagaError(f"the id {saga_id!r} cannot get signals, since this database ignores trailing spaces: strip it")


class SignalRunner(Consumer):
    """Wakes the saga that waits for a signal. It needs none of the saga's code, so any worker with waits can do it."""

    kind = "signal"
    handles = False

    def __init__(self, batchers: Batchers) -> None:
        super().__init__(SUBSCRIPTION, [], attempts=None, backoff=1, timeout=30, concurrency=100)
        self._batchers = batchers

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        batcher, name = self._batchers.of(resources), message.data["name"]
        while stored := await batcher.load(message.data["saga_id"]):
            history, action = stored.history, _machine.decide(stored.plan, stored.history)
            if not (action.step and action.step.name == name and action.step.waits_for == "signal"):
                if reason := _why_ignored(stored, action, name):
                    emit(SignalIgnored(stored.name, stored.id, name, reason))
                return
            if action.state == "stuck":  # The wait timed out after the pivot, and can still be completed.
                history = (*history, action.entry("retried", stored.now, "its signal has come"))
                action = _machine.decide(stored.plan, history)
            elif action.waiting_since is None:
                return
            change = _records.change(stored, history, action, stored.now, holder=stored.holder, timer=Timer())
            if await batcher.apply(change._replace(drops_message=True)):
                job.receipt = Receipt(stored.id, change.after.revision, stored.message_id)
                return

    def lost_commits(self, connection: sa.Connection, jobs: Sequence[Job]) -> Iterable[Job]:
        return _records.lost_commits(connection, jobs)


def _why_ignored(stored: Stored, action: Action, name: str) -> str | None:
    if not any(step.name == name and step.waits_for == "signal" for step in stored.plan):
        return "it has no wait of that name"
    is_too_late = action.undo or action.state in _records.ENDINGS
    if is_too_late and name not in _machine.results(stored.history):
        return f"it came too late: {action.reason}"
    return None


@cache
def _insert(dialect: Dialect) -> sa.Insert:
    return insert_if_new(saga_signals, dialect).values(created_at=Now())
