"""The tables. What they hold must open in every later release: change them only through a new schema version.

A publisher adds one row to the outbox. A worker moves it to the queue, as one copy for each subscription. There, the
rows of one subscription and key form a *lane*. Only the row at the head of a lane can be leased, and those behind it
are moved past where claims read. So a hot or parked key costs each row one update, and slows no other key.

Times are milliseconds since 1970 by the database's clock, so that the workers' clocks do not matter.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGTEXT

from seawall.durable._message import MAX_NAME_LENGTH

VERSION = 1
MAX_SUBSCRIPTION_LENGTH = 100

# queue.position. Between these two, a row waits behind the head, and its position is its `seq`.
HEAD = 0
UNPLACED = 2**62

# queue.due_at. Between these two, it is the end of a delay, backoff or lease.
AT_ONCE = 0
NOT_DUE = 2**62  # behind the head, or dead. NULL would sort first, where MariaDB would read past every such row.

# queue.state
READY = "ready"
LEASED = "leased"
ALONE = "alone"  # leased, and suspected of killing workers, so nothing runs beside it
DONE = "done"  # its handler has committed, and the row is yet to be removed
DEAD = "dead"

# subscriptions.kind
HANDLER = "handler"
ROUTE = "route"
LISTENER = "listener"  # has no rows: its patterns are the topics to take in from a broker

# queue.subscription of the dead letters that belong to none. No subscription may have such a name.
UNCLAIMED = "(unclaimed)"
UNCLAIMED_INCOMING = "(unclaimed-incoming)"
UNREADABLE = "(unreadable)"

metadata = sa.MetaData()

NAME = sa.String(MAX_NAME_LENGTH)
SUBSCRIPTION = sa.String(MAX_SUBSCRIPTION_LENGTH)
TEXT = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def table(name: str, *parts: Any, **options: Any) -> sa.Table:
    """A table of ours. MySQL's defaults would take `abc` and `ABC` for one name."""
    for dialect in ("mysql", "mariadb"):
        options |= {f"{dialect}_engine": "InnoDB", f"{dialect}_charset": "utf8mb4", f"{dialect}_collate": "utf8mb4_bin"}
    return sa.Table(f"seawall_{name}", metadata, *parts, **options)


def _only(condition: str) -> dict[str, Any]:
    """Index only these rows, on the databases that can."""
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def _message_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("id", NAME, nullable=False),
        sa.Column("source", NAME, nullable=False),
        sa.Column("topic", NAME, nullable=False),
        sa.Column("message_key", NAME),
        sa.Column("payload", TEXT, nullable=False),
        sa.Column("headers", TEXT),
        sa.Column("created_at", sa.BigInteger),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("lane", sa.BigInteger, nullable=False),
    ]


MESSAGE_COLUMNS = [column.name for column in _message_columns()]

versions = table("schema", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

own_source = table("source", sa.Column("source", NAME, primary_key=True))  # one row, which the first worker writes

outbox = table(
    "outbox",
    sa.Column("seq", SERIAL, primary_key=True),
    *_message_columns(),
    sa.Column("due_at", sa.BigInteger, nullable=False),
)

queue = table(
    "queue",
    sa.Column("seq", SERIAL, primary_key=True),
    sa.Column("subscription", SUBSCRIPTION, nullable=False),
    *_message_columns(),
    sa.Column("queued_at", sa.BigInteger, nullable=False),
    sa.Column("due_at", sa.BigInteger, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False, server_default=sa.text(str(UNPLACED))),
    sa.Column("state", sa.String(16), nullable=False, server_default=READY),
    sa.Column("lease", sa.String(32)),
    sa.Column("attempts", sa.Integer, nullable=False, server_default=sa.text("0")),  # that failed
    sa.Column("losses", sa.Integer, nullable=False, server_default=sa.text("0")),  # of the worker, in a row
    sa.Column("replays", sa.Integer, nullable=False, server_default=sa.text("0")),
    sa.Column("errors", TEXT),
    sa.Column("dead_at", sa.BigInteger),
    sa.Index("seawall_queue_due", "subscription", "due_at", "seq"),
    sa.Index("seawall_queue_lane", "lane", "subscription", "position", **_only(f"position < {UNPLACED}")),
    sa.Index("seawall_queue_dead", "dead_at", **_only("dead_at IS NOT NULL")),
    sqlite_autoincrement=True,  # `seq` names a dead letter, so it is never used twice
)

subscriptions = table(
    "subscriptions",
    sa.Column("name", SUBSCRIPTION, primary_key=True),
    sa.Column("pattern", NAME, primary_key=True),  # empty if the subscription takes only rows addressed to it
    sa.Column("kind", sa.String(16), nullable=False),
)

leases = table(
    "leases",
    sa.Column("name", NAME, primary_key=True),
    sa.Column("holder", sa.String(32), nullable=False),
    sa.Column("expires_at", sa.BigInteger, nullable=False),
)

inbox = table(
    "inbox",
    sa.Column("digest", sa.String(64), primary_key=True),  # of the handler's name and the message's source, id, topic
    sa.Column("handler", SUBSCRIPTION, nullable=False),
    sa.Column("marked_at", sa.BigInteger, nullable=False),
    sa.Index("seawall_inbox_age", "handler", "marked_at"),
)
