"""Leases that their holder renews: those of claimed rows, and the turn to listen to a broker.

A claimed row keeps the token of its claim, and the time at which to ask whether that claim lives. Renewals go to a
table of their own, so that they never conflict with the transaction of a handler, at any isolation level.
"""

from collections.abc import Collection

import sqlalchemy as sa

from seawall.durable._db.schema import leases, queue
from seawall.durable._db.sql import Now


def is_renewed() -> sa.ColumnElement[bool]:
    """Whether the claim on the enclosing query's row has been renewed until after now."""
    return sa.exists().where(leases.c.name == queue.c.lease, leases.c.expires_at > Now()).correlate(queue)


def renew_claims(connection: sa.Connection, worker: str, tokens: Collection[str], expires_at: int) -> None:
    connection.execute(sa.delete(leases).where((leases.c.holder == worker) | (leases.c.expires_at < Now())))
    if tokens:
        rows = [{"name": token, "holder": worker, "expires_at": expires_at} for token in tokens]
        connection.execute(sa.insert(leases), rows)


def take_turn(connection: sa.Connection, name: str, holder: str, seconds: float) -> bool:
    """Take the lease `name` unless another holds it. Call under the queue's lock."""
    connection.execute(sa.delete(leases).where(leases.c.name == name, leases.c.expires_at < Now()))
    if current := connection.scalar(sa.select(leases.c.holder).where(leases.c.name == name)):
        return bool(current == holder) and keep_turn(connection, name, holder, seconds)
    connection.execute(sa.insert(leases).values(name=name, holder=holder, expires_at=Now() + round(seconds * 1000)))
    return True


def keep_turn(connection: sa.Connection, name: str, holder: str, seconds: float) -> bool:
    """Extend the lease, or with 0 seconds give it up. False if it has been lost since it was taken."""
    mine = sa.update(leases).where(leases.c.name == name, leases.c.holder == holder)
    return connection.execute(mine.values(expires_at=Now() + round(seconds * 1000))).rowcount == 1
