"""Writes down how deliveries ended, those of a worker that died among them. Call under the queue's lock."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa

from seawall._util.events import Event
from seawall.durable._db.schema import ALONE, AT_ONCE, DEAD, DONE, HEAD, LEASED, NOT_DUE, READY, queue
from seawall.durable._db.sql import Dialect, Select, delete_by_keys, for_keys, force_index, in_list, number
from seawall.durable._queue import failure_history, ordering
from seawall.durable._queue.consumer import Consumer, Failure, Job
from seawall.durable._queue.rows import delivery_columns, message_of, seq_of
from seawall.durable.events import DeadLettered, DeliveryFailed

WORKER_LOST = "the worker died, or lost its lease, while it had this message"

_BY_SEQ = queue.c.seq == number("row")
_UPDATE = sa.update(queue).where(_BY_SEQ)
_HISTORY = sa.select(queue.c.errors).where(_BY_SEQ)
_MESSAGE = sa.select(*delivery_columns(queue)).where(_BY_SEQ)


class Settlement:
    def __init__(self, connection: sa.Connection, dialect: Dialect, now: int, events: list[Event]) -> None:
        self._connection, self._dialect, self._now, self._events = connection, dialect, now, events
        self._finished_heads: list[int] = []
        self._changes: list[dict[str, object]] = []

    def settle(self, jobs: Sequence[Job]) -> None:
        """Record the jobs of this worker. One whose lease has passed to another changes nothing."""
        # A handler that timed out may be committing just now, and the row lock waits to see.
        lock = any(job.consumer.handles and job.failure for job in jobs)
        heads = for_keys(self._connection, _holders(self._dialect, lock), [seq_of(job.rows[0]) for job in jobs])
        holders = {seq: (lease, state) for seq, lease, state in heads}
        passed: list[int] = []
        for job in jobs:
            seqs = list(map(seq_of, job.rows))
            lease, state = holders.get(seqs[0], (None, None))
            if lease != job.token:
                continue
            if job.failure is None or state == DONE:
                passed += seqs[1 : job.done]
                self._finished_heads.append(seqs[0])
            else:
                passed += seqs[: job.done]
                self._fail(job, job.failure)
        for_keys(self._connection, delete_by_keys(queue, self._dialect), passed)
        self._write()

    def recover(self, consumer: Consumer, seqs: Sequence[int]) -> None:
        """Take back rows whose leases have run out, except those whose handlers are committing at this moment."""
        for row in for_keys(self._connection, _expired(self._dialect), seqs):
            if row.state == DONE:
                self._finished_heads.append(row.seq)
            elif not consumer.handles:
                self._change(row.seq, row.attempts, row.errors, due_at=AT_ONCE)
            else:
                attempts, history = row.attempts + 1, failure_history.append(row.errors, self._now, WORKER_LOST)
                # Only a message that ran alone is surely the culprit.
                if row.state == ALONE and attempts >= consumer.retry.attempts:
                    self._dead_letter(consumer, row.seq, row.topic, attempts, history, WORKER_LOST)
                else:
                    self._change(row.seq, attempts, history, due_at=AT_ONCE, losses=row.losses + 1)
                    self._events.append(DeliveryFailed(consumer.name, row.topic, row.id, attempts, WORKER_LOST, 0))
        self._write()

    def _fail(self, job: Job, failure: Failure) -> None:
        row = job.rows[job.done]
        attempts = row.attempts + failure.uses_attempt
        history = self._connection.scalar(_HISTORY, {"row": row.seq}) if row.attempts or row.replays else None
        if failure.uses_attempt:
            history = failure_history.append(history, self._now, failure.error, failure.traceback)
        if failure.retry_in is None:
            self._dead_letter(job.consumer, row.seq, row.topic, attempts, history, failure.error)
        else:
            due_at = self._now + round(failure.retry_in * 1000) if failure.retry_in else AT_ONCE
            self._change(row.seq, attempts, history, due_at=due_at)

    def _dead_letter(
        self, consumer: Consumer, seq: int, topic: str, attempts: int, history: str | None, error: str
    ) -> None:
        try:
            message = message_of(self._connection.execute(_MESSAGE, {"row": seq}).one())
        except ValueError:  # its JSON was damaged in the table
            message = None
        if message is None or consumer.keeps_dead_letter(self._connection, message, error):
            self._change(seq, attempts, history, due_at=NOT_DUE)
            self._events.append(DeadLettered(consumer.name, topic, error))
        else:
            self._change(seq, attempts, history, due_at=AT_ONCE)
            self._finished_heads.append(seq)

    def _change(self, seq: int, attempts: int, history: str | None, *, due_at: int, losses: int = 0) -> None:
        """The row stays at the head of its lane, or comes to it, and so holds back the rest."""
        self._changes.append(
            {"row": seq, "position": HEAD, "lease": None, "attempts": attempts, "losses": losses, "errors": history}
            | {"due_at": due_at, "state": DEAD if due_at == NOT_DUE else READY}
            | {"dead_at": self._now if due_at == NOT_DUE else None}
        )

    def _write(self) -> None:
        if self._changes:
            self._connection.execute(_UPDATE, self._changes)
        ordering.remove_heads(self._connection, self._dialect, self._finished_heads)
        self._changes, self._finished_heads = [], []


@cache
def _holders(dialect: Dialect, lock: bool) -> Select:
    rows = sa.select(queue.c.seq, queue.c.lease, queue.c.state).where(in_list(queue.c.seq, dialect))
    return force_index("PRIMARY", rows.with_for_update() if lock else rows, queue)


@cache
def _expired(dialect: Dialect) -> Select:
    columns = queue.c["seq", "id", "topic", "state", "attempts", "losses", "errors"]
    rows = sa.select(*columns).where(in_list(queue.c.seq, dialect), queue.c.state.in_([LEASED, ALONE, DONE]))
    return force_index("PRIMARY", rows.with_for_update(skip_locked=True), queue)
