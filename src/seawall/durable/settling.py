"""Writes down how deliveries ended, those of a worker that died among them. Call under the queue's lock."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa

from seawall.calls.events import Event
from seawall.durable import errors, lanes
from seawall.durable.consumer import Consumer, Failure, Job
from seawall.durable.events import DeadLettered, DeliveryFailed
from seawall.durable.rows import delivery_columns, message_of, seq_of
from seawall.durable.schema import ALONE, AT_ONCE, DEAD, DONE, FRONT, LEASED, NOT_DUE, READY, queue
from seawall.durable.sql import Family, Select, delete_listed, for_listed, listed, number, through

WORKER_LOST = "the worker died, or lost its lease, while it had this message"

_BY_SEQ = queue.c.seq == number("row")
_UPDATE = sa.update(queue).where(_BY_SEQ)
_HISTORY = sa.select(queue.c.errors).where(_BY_SEQ)
_MESSAGE = sa.select(*delivery_columns(queue)).where(_BY_SEQ)


class Settlement:
    def __init__(self, connection: sa.Connection, family: Family, now: int, events: list[Event]) -> None:
        self._connection, self._family, self._now, self._events = connection, family, now, events
        self._finished_fronts: list[int] = []
        self._changes: list[dict[str, object]] = []

    def settle(self, jobs: Sequence[Job]) -> None:
        """Record the jobs of this worker. One whose lease has passed to another changes nothing."""
        # A handler that timed out may be committing just now, and the row lock waits to see.
        lock = any(job.consumer.handles and job.failure for job in jobs)
        fronts = for_listed(self._connection, _holders(self._family, lock), [seq_of(job.rows[0]) for job in jobs])
        holders = {seq: (lease, state) for seq, lease, state in fronts}
        passed: list[int] = []
        for job in jobs:
            seqs = list(map(seq_of, job.rows))
            lease, state = holders.get(seqs[0], (None, None))
            if lease != job.token:
                continue
            if job.failure is None or state == DONE:
                passed += seqs[1 : job.done]
                self._finished_fronts.append(seqs[0])
            else:
                passed += seqs[: job.done]
                self._fail(job, job.failure)
        for_listed(self._connection, delete_listed(queue, self._family), passed)
        self._write()

    def recover(self, consumer: Consumer, seqs: Sequence[int]) -> None:
        """Take back rows whose leases have run out, except those whose handlers are committing at this moment."""
        for row in for_listed(self._connection, _expired(self._family), seqs):
            if row.state == DONE:
                self._finished_fronts.append(row.seq)
            elif not consumer.handles:
                self._change(row.seq, row.attempts, row.errors, due_at=AT_ONCE)
            else:
                attempts, history = row.attempts + 1, errors.append(row.errors, self._now, WORKER_LOST)
                # Only a message that ran alone is surely the culprit.
                if row.state == ALONE and attempts >= consumer.retry.attempts:
                    self._bury(consumer, row.seq, row.topic, attempts, history, WORKER_LOST)
                else:
                    self._change(row.seq, attempts, history, due_at=AT_ONCE, losses=row.losses + 1)
                    self._events.append(DeliveryFailed(consumer.name, row.topic, row.id, attempts, WORKER_LOST, 0))
        self._write()

    def _fail(self, job: Job, failure: Failure) -> None:
        row = job.rows[job.done]
        attempts = row.attempts + failure.uses_attempt
        history = self._connection.scalar(_HISTORY, {"row": row.seq}) if row.attempts or row.replays else None
        if failure.uses_attempt:
            history = errors.append(history, self._now, failure.error, failure.traceback)
        if failure.retry_in is None:
            self._bury(job.consumer, row.seq, row.topic, attempts, history, failure.error)
        else:
            due_at = self._now + round(failure.retry_in * 1000) if failure.retry_in else AT_ONCE
            self._change(row.seq, attempts, history, due_at=due_at)

    def _bury(self, consumer: Consumer, seq: int, topic: str, attempts: int, history: str | None, error: str) -> None:
        try:
            message = message_of(self._connection.execute(_MESSAGE, {"row": seq}).one())
        except ValueError:  # its JSON was damaged in the table
            message = None
        if message is None or consumer.keeps_dead_letter(self._connection, message, error):
            self._change(seq, attempts, history, due_at=NOT_DUE)
            self._events.append(DeadLettered(consumer.name, topic, error))
        else:
            self._change(seq, attempts, history, due_at=AT_ONCE)
            self._finished_fronts.append(seq)

    def _change(self, seq: int, attempts: int, history: str | None, *, due_at: int, losses: int = 0) -> None:
        """The row stays at the front of its lane, or comes to it, and so holds back the rest."""
        self._changes.append(
            {"row": seq, "position": FRONT, "lease": None, "attempts": attempts, "losses": losses, "errors": history}
            | {"due_at": due_at, "state": DEAD if due_at == NOT_DUE else READY}
            | {"dead_at": self._now if due_at == NOT_DUE else None}
        )

    def _write(self) -> None:
        if self._changes:
            self._connection.execute(_UPDATE, self._changes)
        lanes.remove_fronts(self._connection, self._family, self._finished_fronts)
        self._changes, self._finished_fronts = [], []


@cache
def _holders(family: Family, lock: bool) -> Select:
    rows = sa.select(queue.c.seq, queue.c.lease, queue.c.state).where(listed(queue.c.seq, family))
    return through("PRIMARY", rows.with_for_update() if lock else rows, queue)


@cache
def _expired(family: Family) -> Select:
    columns = queue.c["seq", "id", "topic", "state", "attempts", "losses", "errors"]
    rows = sa.select(*columns).where(listed(queue.c.seq, family), queue.c.state.in_([LEASED, ALONE, DONE]))
    return through("PRIMARY", rows.with_for_update(skip_locked=True), queue)
