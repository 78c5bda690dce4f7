"""Deduplication records say which handler has had which message.

A deduplication record commits with its effect, so the effect happens once.
"""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall.durable._db.database import Database
from seawall.durable._db.schema import inbox, queue
from seawall.durable._db.sql import (
    BATCH,
    Dialect,
    Now,
    Select,
    Write,
    delete_by_keys,
    for_keys,
    in_list,
    insert_if_new,
    refuse_autocommit,
)
from seawall.durable._queue.rows import digest


def dedup_record(dialect: Dialect, handler: str, source: str, id: str, topic: str = "") -> Write:
    """Its row count is 0 if the deduplication record exists.

    If another transaction is writing it, it waits for that to end.

    A true copy has the same topic. With another, it is a second event that was given the same id, such as an order's.
    """
    return Write(_dedup_record(dialect), {"digest": digest(handler, source, id, topic), "handler": handler})


def first_time(tx: Session | sa.Connection, dedup_record: Write) -> bool:
    """Write the deduplication record in somebody else's transaction, and tell whether it is new."""
    # Not through the session, whose flush of a duplicate's objects could fail before it is known for a duplicate.
    connection = refuse_autocommit(tx, dedup_record.statement, "the mark")
    return bool(connection.execute(*dedup_record).rowcount)


def are_recorded(
    connection: sa.Connection, dialect: Dialect, handler: str, messages: Sequence[tuple[str, str, str]]
) -> list[bool]:
    digests = [digest(handler, source, id, topic) for source, id, topic in messages]
    found = {each for (each,) in for_keys(connection, _recorded(dialect), digests)}
    return [each in found for each in digests]


def purge(database: Database, keep: float) -> int:
    """Delete the deduplication records over `keep` seconds old, a batch to a transaction, and return how many."""
    with database.open("read") as connection:
        cutoffs = _cutoffs(connection, keep)
    total = 0
    for handler, cutoff in cutoffs.items():
        purged = BATCH
        while purged == BATCH:
            with database.open("claim") as connection:
                purged = _purge_batch(connection, database.dialect, handler, cutoff)
            total += purged
    return total


def _cutoffs(connection: sa.Connection, keep: float) -> dict[str, int]:
    """For each handler, the time before which its deduplication records may go.

    A copy may wait in the queue for months, behind a dead letter or as one. So age is counted back from the handler's
    oldest queued message, and a deduplication record is still there when that copy's turn comes.
    """
    now = connection.scalars(sa.select(Now())).one()
    oldest = sa.select(queue.c.subscription, sa.func.min(queue.c.queued_at)).group_by(queue.c.subscription)
    held = dict(connection.execute(oldest).all())
    found, handler = {}, ""
    while handler := connection.scalars(sa.select(sa.func.min(inbox.c.handler)).where(inbox.c.handler > handler)).one():
        found[handler] = min(now, held.get(handler, now)) - round(keep * 1000)
    return found


def _purge_batch(connection: sa.Connection, dialect: Dialect, handler: str, cutoff: int) -> int:
    old = sa.select(inbox.c.digest).where(inbox.c.handler == handler, inbox.c.marked_at < cutoff)
    digests = connection.scalars(old.order_by(inbox.c.marked_at).limit(BATCH)).all()
    for_keys(connection, delete_by_keys(inbox, dialect), digests)
    return len(digests)


@cache
def _dedup_record(dialect: Dialect) -> sa.Insert:
    return insert_if_new(inbox, dialect).values(marked_at=Now())


@cache
def _recorded(dialect: Dialect) -> Select:
    return sa.select(inbox.c.digest).where(in_list(inbox.c.digest, dialect))
