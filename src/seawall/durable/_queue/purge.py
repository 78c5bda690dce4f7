"""Deletes the deduplication records that are older than `keep_marks`, apart from those that a queued copy still needs.

A copy may wait in the queue for months, behind a dead letter or as one. So the records of messages that have stalled
are spared one by one. For the messages that are moving, age is counted back from the oldest of them.
"""

import sqlalchemy as sa

from seawall.durable._db.database import Database
from seawall.durable._db.schema import handler_transactions, inbox, queue
from seawall.durable._db.sql import BATCH, Now, delete_by_keys, for_keys, force_index, in_list, number
from seawall.durable._queue import subscriptions
from seawall.durable._queue.inbox import Found, forget_transactions
from seawall.durable._queue.rows import digest

_STALLED_AFTER_MS = 3600 * 1000
_KEEP_TRANSACTIONS_MS = 30 * 24 * 3600 * 1000


def purge(database: Database, keep: float) -> int:
    """Returns how many records were deleted. Each transaction takes one batch."""
    keep_ms = round(keep * 1000)
    with database.open("read") as connection:
        now = connection.scalars(sa.select(Now())).one()
        _purge_transactions(connection, database, now - max(keep_ms, _KEEP_TRANSACTIONS_MS))
        if not (handlers := _with_old_records(connection, now - keep_ms)):
            return 0
        first_names = {name: each.first_name for name, each in subscriptions.load(connection).items()}
        stalled_before = now - min(keep_ms, _STALLED_AFTER_MS)
        moving = sa.select(queue.c.subscription, sa.func.min(queue.c.queued_at)).group_by(queue.c.subscription)
        moving = moving.where(queue.c.queued_at >= stalled_before)
        oldest = {first_names.get(name, name): since for name, since in connection.execute(moving)}
        needed = _needed_by_stalled(connection, database, first_names, stalled_before, now - keep_ms)
    cutoffs = {name: min(now, oldest.get(name, now)) - keep_ms for name in handlers}
    return sum(_purge_records(database, name, cutoff, needed) for name, cutoff in cutoffs.items())


def _with_old_records(connection: sa.Connection, cutoff: int) -> list[str]:
    handlers, name = [], ""
    while name := connection.scalars(sa.select(sa.func.min(inbox.c.handler)).where(inbox.c.handler > name)).one():
        if connection.scalar(sa.select(sa.exists().where(inbox.c.handler == name, inbox.c.marked_at < cutoff))):
            handlers.append(name)
    return handlers


def _needed_by_stalled(
    connection: sa.Connection, database: Database, first_names: dict[str, str], stalled_before: int, cutoff: int
) -> set[str]:
    """The digests of the old records that have a stalled copy. They are few, since most messages are no copies."""
    stalled = sa.select(*queue.c["seq", "subscription", "source", "id", "topic"])
    stalled = stalled.where(queue.c.queued_at < stalled_before, queue.c.seq > number("last"))
    page, last = force_index("PRIMARY", stalled.order_by(queue.c.seq).limit(BATCH), queue), 0
    old = sa.select(inbox.c.digest).where(in_list(inbox.c.digest, database.dialect), inbox.c.marked_at < cutoff)
    needed: set[str] = set()
    while rows := connection.execute(page, {"last": last}).all():
        digests = [digest(first_names.get(name, name), *message) for _, name, *message in rows]
        needed.update(each for (each,) in for_keys(connection, old, digests))
        last = rows[-1].seq
    return needed


def _purge_records(database: Database, handler: str, cutoff: int, needed: set[str]) -> int:
    old = sa.select(inbox.c.digest).where(inbox.c.handler == handler, inbox.c.marked_at < cutoff)
    old = old.order_by(inbox.c.marked_at).limit(BATCH).with_for_update(skip_locked=True)
    purged = spared = 0
    while True:
        with database.open("claim") as connection:
            digests = connection.scalars(old.offset(spared)).all()
            expired = [each for each in digests if each not in needed]
            for_keys(connection, delete_by_keys(inbox, database.dialect), expired)
        purged, spared = purged + len(expired), spared + len(digests) - len(expired)
        if len(digests) < BATCH:
            return purged


def _purge_transactions(connection: sa.Connection, database: Database, cutoff: int) -> None:
    """Settling deletes these rows. A few outlive their messages, as when a subscription is removed."""
    table, found = handler_transactions, Found()
    for each, lease in connection.execute(sa.select(table.c.digest, table.c.lease).where(table.c.began_at < cutoff)):
        found.begun.setdefault(each, []).append(lease)
    forget_transactions(connection, database.dialect, found, found.begun)
