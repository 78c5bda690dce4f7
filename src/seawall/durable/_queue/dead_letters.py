"""`store.dead_letters`: lists, replays and discards the messages that could not be delivered.

Until then, each stays in the queue and holds back the later messages with its key.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict, Unpack

import sqlalchemy as sa

from seawall._util import validation
from seawall.durable._db.database import Database
from seawall.durable._db.schema import (
    AT_ONCE,
    HANDLER,
    MESSAGE_COLUMNS,
    READY,
    UNCLAIMED,
    UNCLAIMED_INCOMING,
    UNREADABLE,
    queue,
)
from seawall.durable._db.sql import (
    Now,
    Row,
    Select,
    batches,
    delete_by_keys,
    for_keys,
    force_index,
    in_list,
    to_datetime,
    to_milliseconds,
    update_by_keys,
)
from seawall.durable._message import Message
from seawall.durable._queue import failure_history, ordering, subscriptions
from seawall.durable._queue.failure_history import RecordedError
from seawall.durable._queue.messages import has_number, readable_message
from seawall.durable._queue.rows import delivery_columns


@dataclass(frozen=True)
class DeadLetter:
    number: int
    subscription: str
    message: Message
    attempts: int
    replays: int
    died_at: datetime
    errors: tuple[RecordedError, ...]


@dataclass(frozen=True)
class Cause:
    """The dead letters of one subscription whose last errors differ only in their ids and numbers."""

    cause: str
    subscription: str
    count: int
    first_died_at: datetime
    last_died_at: datetime


class Filter(TypedDict, total=False):
    """Every condition given must hold. In `topic`, `*` stands for any text."""

    numbers: Collection[int]
    subscription: str
    cause: str
    topic: str
    key: str
    id: str
    since: datetime
    until: datetime


class DeadLetters:
    def __init__(self, database: Database, wake: Callable[[], None]) -> None:
        self._database, self._wake = database, wake

    def list(self, *, limit: int = 100, **conditions: Unpack[Filter]) -> list[DeadLetter]:
        """In the order in which they were queued."""
        rows = sa.select(*delivery_columns(queue), *queue.c["subscription", "dead_at", "errors"])
        rows = rows.where(*self._where(conditions)).order_by(queue.c.seq).limit(validation.count("limit", limit))
        with self._database.open("read") as connection:
            return [_letter(row) for row in connection.execute(rows)]

    def count(self, **conditions: Unpack[Filter]) -> int:
        counted = sa.select(sa.func.count()).where(*self._where(conditions))
        with self._database.open("read") as connection:
            return connection.scalars(counted).one()

    def causes(self) -> Sequence[Cause]:
        """The largest group first. The filters `cause` and `subscription` together choose one group."""
        with self._database.open("browse") as connection:
            return causes(connection)

    def replay(self, *, dry_run: bool = False, **conditions: Unpack[Filter]) -> int:
        """Give them their attempts anew, and return how many.

        One that nobody subscribed to goes to those who do now. It stays if there are none, as does an unreadable one.
        """
        replayed = sum(self._in_batches(conditions, lambda connection, rows: self._replay(connection, rows, dry_run)))
        self._wake()
        return replayed

    def discard(self, *, everything: bool = False, dry_run: bool = False, **conditions: Unpack[Filter]) -> int:
        """Delete them for good, so that their keys flow again, and return how many."""
        if not (conditions or everything):
            raise TypeError("say which dead letters to discard: give a filter, or everything=True")

        def remove(connection: sa.Connection, rows: Collection[Row]) -> int:
            ordering.remove_heads(connection, self._database.dialect, [row.seq for row in rows])
            return len(rows)

        discarded = self.count(**conditions) if dry_run else sum(self._in_batches(conditions, remove))
        self._wake()
        return discarded

    def _in_batches(self, conditions: Filter, act: Callable[[sa.Connection, Collection[Row]], int]) -> Iterator[int]:
        """Only over those that were dead at the start: what fails again meanwhile is left for somebody to see."""
        chosen = sa.select(queue.c.seq).where(*self._where(conditions))
        with self._database.open("read") as connection:
            dead_at_start = queue.c.dead_at <= connection.scalars(sa.select(Now())).one()
            seqs = sorted(connection.scalars(chosen.where(dead_at_start)))
        rows = sa.select(*queue.c["seq", "subscription", "topic"]).order_by(queue.c.seq)
        rows = force_index("PRIMARY", rows.where(in_list(queue.c.seq, self._database.dialect), dead_at_start), queue)
        for batch in batches(seqs):
            with self._database.open("write") as connection:
                done = act(connection, for_keys(connection, rows, batch))
            yield done

    def _replay(self, connection: sa.Connection, rows: Collection[Row], dry_run: bool) -> int:
        dialect, stored = self._database.dialect, subscriptions.load(connection).values()
        revived, adopted = [], set()
        copies: dict[str, list[int]] = {}
        for seq, subscription, topic in rows:
            if subscription in (UNCLAIMED, UNCLAIMED_INCOMING):
                for taker in stored:
                    if taker.takes(topic) and (subscription == UNCLAIMED or taker.kind == HANDLER):
                        copies.setdefault(taker.name, []).append(seq)
                        adopted.add(seq)
            elif subscription != UNREADABLE:
                revived.append(seq)
        if not dry_run:
            anew = {"state": READY, "due_at": AT_ONCE, "dead_at": None, "attempts": 0, "replays": queue.c.replays + 1}
            anew |= {"retries": 0, "last_error": None, "cause": None}
            for_keys(connection, update_by_keys(queue, dialect).values(anew), revived)
            for name, seqs in copies.items():
                # A delay that has not ended still holds.
                due_at = sa.case((queue.c.queued_at > Now(), queue.c.queued_at), else_=AT_ONCE)
                kept = [*MESSAGE_COLUMNS, "queued_at"]
                source: Select = sa.select(*(queue.c[column] for column in kept), sa.literal(name), due_at)
                source = source.where(in_list(queue.c.seq, dialect)).order_by(queue.c.seq)
                for_keys(connection, sa.insert(queue).from_select([*kept, "subscription", "due_at"], source), seqs)
            for_keys(connection, delete_by_keys(queue, dialect), sorted(adopted))
        return len(revived) + len(adopted)

    def _where(self, conditions: Filter) -> "Collection[sa.ColumnElement[bool]]":
        for name, value in conditions.items():
            if name not in Filter.__annotations__:
                raise TypeError(f"dead letters cannot be chosen by {name}")
            if value is None:  # as in `key=message.key`, which must not come to mean every key
                raise TypeError(f"{name}=None chooses nothing: leave it out to take any")
            if isinstance(value, datetime) and value.utcoffset() is None:
                raise ValueError(f"{name} needs a time zone, such as tzinfo=UTC")
        tests: dict[str, Callable[[Any], sa.ColumnElement[bool]]] = {
            "numbers": has_number,
            "cause": lambda cause: queue.c.cause == cause,
            "subscription": lambda name: queue.c.subscription == name,
            "topic": lambda pattern: queue.c.topic.in_(self._topics(pattern)),
            "key": lambda key: queue.c.message_key == key,
            "id": lambda id: queue.c.id == id,
            "since": lambda time: queue.c.dead_at >= to_milliseconds(time),
            "until": lambda time: queue.c.dead_at < to_milliseconds(time),
        }
        return [queue.c.dead_at.is_not(None), *(tests[name](value) for name, value in conditions.items())]

    def _topics(self, pattern: str) -> Collection[str]:
        if "*" not in pattern:
            return [pattern]
        with self._database.open("read") as connection:  # SQLite's LIKE would ignore the letter case
            topics = connection.scalars(sa.select(queue.c.topic).where(queue.c.dead_at.is_not(None)).distinct())
            return [topic for topic in topics if subscriptions.matches(pattern, topic)]


def causes(connection: sa.Connection) -> list[Cause]:
    """It reads one index, and no row."""
    dead_at, group = queue.c.dead_at, queue.c["cause", "subscription"]
    rows = sa.select(*group, sa.func.count(), sa.func.min(dead_at), sa.func.max(dead_at))
    rows = rows.where(queue.c.cause.is_not(None), dead_at.is_not(None)).group_by(*group)
    found = [
        Cause(cause, name, count, to_datetime(first), to_datetime(last))
        for cause, name, count, first, last in connection.execute(force_index("seawall_queue_cause", rows, queue))
    ]
    return sorted(found, key=lambda each: (-each.count, each.subscription, each.cause))


def _letter(row: Row) -> DeadLetter:
    attempts = row.attempts + row.retries
    message = dataclasses.replace(readable_message(row), attempt=attempts)
    died_at = to_datetime(row.dead_at)
    return DeadLetter(
        row.seq, row.subscription, message, attempts, row.replays, died_at, failure_history.read(row.errors)
    )
