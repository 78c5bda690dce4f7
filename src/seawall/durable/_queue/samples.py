"""The backlogs of the last day, counted once a minute by one of the workers, for the console's charts.

The outbox has a row for each minute that was counted. A subscription has none for a minute in which it was empty.
"""

from typing import NamedTuple

import sqlalchemy as sa

from seawall.durable._db.database import Database
from seawall.durable._db.schema import backlog_samples
from seawall.durable._db.sql import Now, insert_if_new
from seawall.durable._queue import status
from seawall.durable._queue.status import OUTBOX

MINUTE = 60_000
_KEPT_MINUTES = 24 * 60


class Sample(NamedTuple):
    minutes_ago: int
    backlog: int = 0
    retrying: int = 0
    dead_letters: int = 0


def record(database: Database) -> None:
    """Count this minute, unless another worker has. Whoever adds the outbox's row goes on to count the queue."""
    insert, sampled_at = insert_if_new(backlog_samples, database.dialect), backlog_samples.c.sampled_at
    with database.open("read") as connection:
        minute = _this_minute(connection)
        if connection.scalar(sa.select(sampled_at).where(sampled_at == minute).limit(1)):
            return
        published, since, now = status.read_outbox(connection)
        if not connection.execute(insert, _row(minute, OUTBOX, published, 0, 0, since and now - since)).rowcount:
            return
        rows = [
            _row(minute, each.name, each.backlog, each.retrying, each.dead_letters, (each.oldest_age or 0) * 1000)
            for each in status.read(connection).subscriptions
            if each.backlog or each.retrying or each.dead_letters
        ]
        if rows:
            connection.execute(insert, rows)
        connection.execute(sa.delete(backlog_samples).where(sampled_at < minute - _KEPT_MINUTES * MINUTE))


def read(connection: sa.Connection, names: list[str], minutes: int) -> dict[str, list[Sample]]:
    """For each name, a sample for each of the last `minutes` that was counted, the oldest first."""
    now, columns = _this_minute(connection), backlog_samples.c
    rows = sa.select(*columns["subscription", "sampled_at", "backlog", "retrying", "dead_letters"])
    rows = rows.where(columns.sampled_at >= now - minutes * MINUTE, columns.subscription.in_([OUTBOX, *names]))
    found = {(name, (now - at) // MINUTE): counts for name, at, *counts in connection.execute(rows)}
    counted = sorted((ago for name, ago in found if name == OUTBOX), reverse=True)
    return {name: [Sample(ago, *found.get((name, ago), ())) for ago in counted] for name in names}


def _this_minute(connection: sa.Connection) -> int:
    return connection.scalars(sa.select(Now())).one() // MINUTE * MINUTE


def _row(minute: int, name: str, backlog: int, retrying: int, dead: int, age: float | None) -> dict[str, object]:
    counts = {"backlog": backlog, "retrying": retrying, "dead_letters": dead}
    return {"sampled_at": minute, "subscription": name, **counts, "oldest_age_ms": round(age) if age else None}
