"""What a worker renews while it lives: the leases of its claims, its row in the table of workers, its turn to listen.

A claimed row keeps the token of its claim, and the time at which to ask whether that claim lives. Renewals go to a
table of their own, so that they never conflict with the transaction of a handler, at any isolation level.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from seawall.durable._db.database import Database
from seawall.durable._db.schema import leases, queue, workers
from seawall.durable._db.sql import BATCH, Dialect, Now, delete_by_keys, dialect_of, for_keys, insert_if_new

_KEEP_DEAD_WORKERS_MS = 3600 * 1000


@dataclass(frozen=True)
class Renewal:
    """`tokens` are the claims that the worker holds, and `earlier` those that it may have renewed before.

    `about` is the worker's row in the table of workers. None says that the worker is leaving.
    """

    worker: str
    tokens: Collection[str]
    earlier: Collection[str]
    about: Mapping[str, object] | None


def is_renewed() -> sa.ColumnElement[bool]:
    """Whether the claim on the enclosing query's row has been renewed until after now."""
    return sa.exists().where(leases.c.name == queue.c.lease, leases.c.expires_at > Now()).correlate(queue)


def renew(connection: sa.Connection, dialect: Dialect, renewal: Renewal, seconds: float) -> None:
    """It touches only this worker's own rows, by their keys, and so never waits for another worker."""
    now = connection.scalars(sa.select(Now())).one()
    expires_at, its_row = now + round(seconds * 1000), workers.c.id == renewal.worker
    for_keys(connection, delete_by_keys(leases, dialect), sorted({*renewal.earlier, *renewal.tokens}))
    if renewal.tokens:
        rows = [{"name": token, "holder": renewal.worker, "expires_at": expires_at} for token in renewal.tokens]
        connection.execute(sa.insert(leases), rows)
    if renewal.about is None:
        connection.execute(sa.delete(workers).where(its_row))
        return
    about = {**renewal.about, "heartbeat_at": now, "expires_at": expires_at}
    if not connection.execute(sa.update(workers).where(its_row), about).rowcount:
        connection.execute(insert_if_new(workers, dialect), {**about, "id": renewal.worker, "started_at": now})


def purge(database: Database) -> None:
    """Delete what dead workers have left. Their rows stay for an hour, so that an operator can see them."""
    with database.open("read") as connection:
        for table in (leases, workers):
            [key], old = table.primary_key, table.c.expires_at < Now() - _KEEP_DEAD_WORKERS_MS
            keys = connection.scalars(sa.select(key).where(old).limit(100 * BATCH)).all()
            for_keys(connection, delete_by_keys(table, database.dialect).where(old), keys)


def take_turn(connection: sa.Connection, name: str, holder: str, seconds: float) -> bool:
    """Take the lease `name`, unless another holds it."""
    until = Now() + round(seconds * 1000)
    current = connection.execute(sa.select(leases.c.holder, leases.c.expires_at < Now()).where(leases.c.name == name))
    if (found := current.first()) is None:
        insert = insert_if_new(leases, dialect_of(connection.dialect.name))
        return connection.execute(insert.values(name=name, holder=holder, expires_at=until)).rowcount == 1
    if found[0] != holder and not found[1]:
        return False
    free = sa.update(leases).where(leases.c.name == name, (leases.c.holder == holder) | (leases.c.expires_at < Now()))
    return connection.execute(free.values(holder=holder, expires_at=until)).rowcount == 1


def keep_turn(connection: sa.Connection, name: str, holder: str, seconds: float) -> bool:
    """Extend the lease, or with 0 seconds give it up. False if it has been lost since it was taken."""
    mine = sa.update(leases).where(leases.c.name == name, leases.c.holder == holder)
    return connection.execute(mine.values(expires_at=Now() + round(seconds * 1000))).rowcount == 1
