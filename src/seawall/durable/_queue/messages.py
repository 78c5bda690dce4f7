"""`store.messages`: what is in the queue and why it waits, with the ways to retry now or cancel a delay.

Each state is one range of an index, so that a page of it is quick however long the queue is.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

import sqlalchemy as sa

from seawall._util import validation
from seawall.durable._db.database import Database
from seawall.durable._db.index_reads import distinct_values, unindexed
from seawall.durable._db.schema import AT_ONCE, NOT_DUE, UNPLACED, outbox, queue, subscription_states, workers
from seawall.durable._db.sql import (
    Now,
    Row,
    Select,
    batches,
    constant,
    delete_by_keys,
    force_index,
    to_datetime,
    update_by_keys,
)
from seawall.durable._message import Message
from seawall.durable._queue import failure_history, pausing
from seawall.durable._queue.failure_history import RecordedError
from seawall.durable._queue.rows import delivery_columns, message_of

ListedState = Literal["retrying", "in_flight", "delayed", "ready", "dead"]

# A saga's timer also has a future `due_at`, but it is placed from the start, and is no delayed message.
IS_DELAYED = (queue.c.due_at > Now()) & (queue.c.due_at < constant(NOT_DUE)) & (queue.c.position == constant(UNPLACED))
IS_RETRYING = queue.c.failing_since.is_not(None) & queue.c.lease.is_(None)

_SUMMARY = (
    *queue.c["seq", "subscription", "id", "topic", "message_key", "attempts", "retries", "lease", "position"],
    *queue.c["queued_at", "due_at", "failing_since", "dead_at", "last_error", "cause"],
    Now().label("now"),
)


@dataclass(frozen=True)
class QueuedMessage:
    """One subscription's copy of a message. A `blocked` one waits for an earlier message with its key.

    `due_at` is its next try, or the end of its delay. Only `get` fills in `message` and `errors`.
    """

    number: int
    subscription: str
    state: ListedState | Literal["blocked"]
    id: str
    topic: str
    key: str | None
    failures: int
    queued_at: datetime
    due_at: datetime | None
    failing_since: datetime | None
    died_at: datetime | None
    last_error: str | None
    cause: str | None
    message: Message | None = None
    errors: tuple[RecordedError, ...] = ()


class Messages:
    def __init__(self, database: Database, wake: Callable[[], None]) -> None:
        self._database, self._wake = database, wake

    def list(
        self,
        state: ListedState,
        *,
        subscription: str | None = None,
        cause: str | None = None,
        id_or_key: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[QueuedMessage]:
        """Retrying messages come longest failing first, dead ones latest first, and the rest in their turn."""
        with self._database.open("browse") as connection:
            rows = self._select(connection, state, _SUMMARY, subscription, cause)
            if id_or_key is not None:
                rows = rows.where((queue.c.id == id_or_key) | (queue.c.message_key == id_or_key))
            rows = rows.limit(validation.count("limit", limit)).offset(offset or None)
            return [_summary(row) for row in connection.execute(rows)]

    def count(self, state: ListedState, *, subscription: str | None = None, at_most: int | None = None) -> int:
        """With `at_most`, counting stops there."""
        with self._database.open("browse") as connection:
            rows = self._select(connection, state, [constant(1).label("one")], subscription)
            counted = rows.limit(at_most).subquery()
            return connection.scalars(sa.select(sa.func.count()).select_from(counted)).one()

    def get(self, number: int) -> QueuedMessage | None:
        """With its data and its history of failures. None if it has left the queue."""
        with self._database.open("read") as connection:
            summary = connection.execute(sa.select(*_SUMMARY).where(has_number([number]))).first()
            whole = sa.select(*delivery_columns(queue), queue.c.errors).where(has_number([number]))
            row = connection.execute(whole).first()
        if summary is None or row is None:
            return None
        errors = failure_history.read(row.errors)
        return dataclasses.replace(_summary(summary), message=readable_message(row), errors=errors)

    def retry_now(self, *, numbers: Collection[int] | None = None, subscription: str | None = None) -> int:
        """End the wait of these retrying messages, or of all, and return how many. It also lifts a `Retry-After`."""
        with self._database.open("read") as connection:
            chosen = sa.select(queue.c.seq, queue.c.subscription).where(IS_RETRYING)
            if numbers is not None:
                chosen = chosen.where(has_number(numbers))
            if subscription is not None:
                chosen = chosen.where(queue.c.subscription == pausing.stored_name(connection, subscription))
            rows = connection.execute(chosen).all()
        make_due = update_by_keys(queue, self._database.dialect).where(IS_RETRYING).values(due_at=AT_ONCE)
        count = self._in_batches(make_due, [row.seq for row in rows])
        if names := {row.subscription for row in rows}:
            with self._database.open("write") as connection:
                held = sa.update(subscription_states).where(subscription_states.c.name.in_(names))
                connection.execute(held.values(held_until=None))
        self._wake()
        return count

    def cancel(self, *, numbers: Collection[int] | None = None, id: str | None = None) -> int:
        """Delete messages whose delay has not ended, and return how many. An `id` names every subscription's copy."""
        if (numbers is None) == (id is None):
            raise TypeError("say which delayed messages to cancel: give either numbers= or id=")
        count = 0
        if id is not None:
            # The outbox comes first, so that a message which a worker moves meanwhile is found in the queue.
            is_delayed = outbox.c.due_at > Now()
            with self._database.open("read") as connection:
                seqs = connection.scalars(sa.select(outbox.c.seq).where(outbox.c.id == id, is_delayed)).all()
            count += self._in_batches(delete_by_keys(outbox, self._database.dialect).where(is_delayed), seqs)
        with self._database.open("read") as connection:
            if numbers is None:
                chosen = self._select(connection, "delayed", [queue.c.seq]).where(queue.c.id == id)
            else:
                chosen = sa.select(queue.c.seq).where(has_number(numbers))
            seqs = connection.scalars(chosen).all()
        return count + self._in_batches(delete_by_keys(queue, self._database.dialect).where(IS_DELAYED), seqs)

    def _in_batches(self, change: sa.Update | sa.Delete, seqs: Sequence[int]) -> int:
        """Each batch is a short transaction of its own, since it keeps the workers out."""
        count = 0
        for batch in batches(seqs):
            with self._database.open("write") as connection:
                count += connection.execute(change, {"listed": batch}).rowcount
        return count

    def _select(
        self,
        connection: sa.Connection,
        state: ListedState,
        columns: Sequence[sa.ColumnElement[Any]],
        subscription: str | None = None,
        cause: str | None = None,
    ) -> Select:
        if state not in get_args(ListedState):
            raise ValueError(f"state must be one of {', '.join(get_args(ListedState))}, not {state!r}")
        rows: Select = sa.select(*columns).select_from(queue)
        if subscription is not None:
            by_other_index = state == "retrying" or (state == "dead" and cause is None)
            name = unindexed(queue.c.subscription, self._database.dialect) if by_other_index else queue.c.subscription
            rows = rows.where(name == subscription)
        if cause is not None:
            rows = rows.where(queue.c.cause == cause)
        if state == "dead":
            index = "seawall_queue_dead" if cause is None else "seawall_queue_cause"
            rows = rows.where(queue.c.dead_at.is_not(None)).order_by(queue.c.dead_at.desc(), queue.c.seq.desc())
            return force_index(index, rows, queue)
        if state == "retrying":
            rows = rows.where(IS_RETRYING).order_by(queue.c.failing_since, queue.c.subscription, queue.c.seq)
            return force_index("seawall_queue_failing", rows, queue)
        if subscription is None:
            rows = rows.where(queue.c.subscription.in_(distinct_values(connection, queue.c.subscription)))
            rows = rows.order_by(queue.c.subscription)
        if state == "in_flight":
            # A claim's `due_at` is at most one lease away, which spares reading the delays that end later.
            longest = connection.scalar(sa.select(sa.func.max(workers.c.expires_at - workers.c.heartbeat_at)))
            latest = Now() + max(longest or 0, round(self._database.lease * 1000))
            rows = rows.where(queue.c.lease.is_not(None), queue.c.due_at > constant(AT_ONCE), queue.c.due_at <= latest)
        elif state == "delayed":
            rows = rows.where(IS_DELAYED)
        else:
            rows = rows.where(queue.c.due_at <= Now(), queue.c.lease.is_(None), queue.c.failing_since.is_(None))
        return force_index("seawall_queue_due", rows.order_by(queue.c.due_at, queue.c.seq), queue)


def has_number(numbers: Collection[int]) -> sa.ColumnElement[bool]:
    return queue.c.seq.in_([number for number in numbers if 0 < number < 2**63])


def readable_message(row: Row) -> Message:
    """As `message_of`, but JSON that was damaged in the table is given as text."""
    try:
        return message_of(row)
    except ValueError:
        return Message(row.id, row.topic, row.payload, row.message_key, source=row.source)


def _summary(row: Row) -> QueuedMessage:
    state = _state_of(row)
    due_at = row.due_at if state in ("retrying", "delayed") and row.due_at != AT_ONCE else None
    return QueuedMessage(
        number=row.seq,
        subscription=row.subscription,
        state=state,
        id=row.id,
        topic=row.topic,
        key=row.message_key,
        failures=row.attempts + row.retries,
        queued_at=to_datetime(row.queued_at),
        due_at=due_at and to_datetime(due_at),
        failing_since=row.failing_since and to_datetime(row.failing_since),
        died_at=row.dead_at and to_datetime(row.dead_at),
        last_error=row.last_error,
        cause=row.cause,
    )


def _state_of(row: Row) -> ListedState | Literal["blocked"]:
    if row.dead_at is not None:
        return "dead"
    if row.lease is not None:
        return "in_flight"
    if row.failing_since is not None:
        return "retrying"
    if row.due_at == NOT_DUE:
        return "blocked"
    return "delayed" if row.due_at > row.now else "ready"
