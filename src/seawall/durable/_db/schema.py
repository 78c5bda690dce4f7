"""The tables. What they hold must open in every later release, so change them only through a new schema version.

A publisher adds one row to the outbox. A worker moves it to the queue, as one copy for each subscription. Each row has
an *ordering key*, a hash of its message's key. Of a subscription's rows with one ordering key, only the first, the
*head*, can be leased. The rows behind it are marked as not due, so claims never read them, and a busy or blocked key
slows no other key.

Version 2 only added columns, indexes and tables. A process of the release before can therefore still publish.

Times are milliseconds since 1970 by the database's clock, so that the workers' clocks do not matter.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGTEXT

from seawall.durable._message import MAX_NAME_LENGTH

VERSION = 2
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
RETRYING = "retrying"  # it waits after a failure that used an attempt
POSTPONED = "postponed"  # it waits after a failure that used none
DEAD = "dead"
# Version 1 also wrote "done", for a leased row whose handler had committed. Its deduplication record says the same.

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
        sa.Column("lane", sa.BigInteger, key="ordering_key", nullable=False),  # The database knows it as `lane`.
    ]


MESSAGE_COLUMNS = [column.key for column in _message_columns()]

versions = table("schema", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

own_source = table("source", sa.Column("source", NAME, primary_key=True))  # one row, which the first worker writes

outbox = table(
    "outbox",
    sa.Column("seq", SERIAL, primary_key=True),
    *_message_columns(),
    sa.Column("due_at", sa.BigInteger, nullable=False),
    sa.Index("seawall_outbox_topic", "topic", "seq"),
    sa.Index("seawall_outbox_lane", "ordering_key", "seq", **_only("message_key IS NOT NULL")),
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
    sa.Column("head_of", sa.BigInteger),  # the ordering key, while the row is its head
    sa.Column("retries", sa.Integer, nullable=False, server_default=sa.text("0")),  # failures that used no attempt
    sa.Column("failing_since", sa.BigInteger),  # NULL before the first failure, and again in a dead letter
    sa.Column("last_error", TEXT),
    sa.Column("cause", NAME),  # the last error without its ids and numbers, by which failures are grouped
    sa.Index("seawall_queue_head", "head_of", "subscription", unique=True, **_only("head_of IS NOT NULL")),
    sa.Index("seawall_queue_failing", "failing_since", "subscription", **_only("failing_since IS NOT NULL")),
    sa.Index("seawall_queue_cause", "cause", "subscription", "dead_at", **_only("cause IS NOT NULL")),
    sa.Index("seawall_queue_due", "subscription", "due_at", "seq"),
    sa.Index("seawall_queue_lane", "ordering_key", "subscription", "position", **_only(f"position < {UNPLACED}")),
    sa.Index("seawall_queue_dead", "dead_at", **_only("dead_at IS NOT NULL")),
    sqlite_autoincrement=True,  # `seq` names a dead letter, so it is never used twice
)

subscriptions = table(
    "subscriptions",
    sa.Column("name", SUBSCRIPTION, primary_key=True),
    sa.Column("pattern", NAME, primary_key=True),  # empty if the subscription takes only rows addressed to it
    sa.Column("kind", sa.String(16), nullable=False),
)

# A subscription has a row here only once it has been paused, held or renamed.
subscription_states = table(
    "subscription_states",
    sa.Column("name", SUBSCRIPTION, primary_key=True),
    sa.Column("paused_at", sa.BigInteger),  # while it is set, no worker takes the subscription's messages
    sa.Column("paused_by", NAME),
    sa.Column("held_until", sa.BigInteger),  # the end of a pause that the receiver asked for, with Retry-After
    sa.Column("former_names", TEXT),  # JSON: a list, the oldest first
)

workers = table(
    "workers",
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("host", NAME, nullable=False),
    sa.Column("pid", sa.BigInteger, nullable=False),
    sa.Column("subscriptions", TEXT, nullable=False),  # JSON: each name, with what `Consumer.describe` returned
    sa.Column("in_flight", sa.Integer, nullable=False),
    sa.Column("started_at", sa.BigInteger, nullable=False),
    sa.Column("heartbeat_at", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.BigInteger, nullable=False),  # after this, the worker counts as dead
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

# A handler's transaction starts by adding a row here, which is deleted with the message. If the row has committed and
# the deduplication record has not, then the handler committed a part of its work by itself.
handler_transactions = table(
    "handler_transactions",
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("lease", sa.String(32), primary_key=True),
    sa.Column("began_at", sa.BigInteger, nullable=False),
)

# How far each listener has read in a broker's log, for when the broker forgets it.
broker_positions = table(
    "broker_positions",
    sa.Column("listener", SUBSCRIPTION, primary_key=True),
    sa.Column("log", NAME, primary_key=True),
    sa.Column("position", TEXT, nullable=False),
)

backlog_samples = table(
    "backlog_samples",
    sa.Column("sampled_at", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("subscription", SUBSCRIPTION, primary_key=True),
    sa.Column("backlog", sa.BigInteger, nullable=False),
    sa.Column("retrying", sa.BigInteger, nullable=False),
    sa.Column("dead_letters", sa.BigInteger, nullable=False),
    sa.Column("oldest_age_ms", sa.BigInteger),
)

saga_signals = table(
    "saga_signals",
    sa.Column("saga_id", NAME, primary_key=True),
    sa.Column("name", NAME, primary_key=True),
    sa.Column("data", TEXT, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False),
    sa.Index("seawall_saga_signals_age", "created_at"),
)

# The results of Django's tasks. `arguments`, `return_value`, `errors` and `worker_ids` are JSON.
task_results = table(
    "task_results",
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("task", NAME, nullable=False),
    sa.Column("backend", NAME, nullable=False),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("arguments", TEXT, nullable=False),
    sa.Column("return_value", TEXT),
    sa.Column("errors", TEXT),
    sa.Column("worker_ids", TEXT),
    sa.Column("enqueued_at", sa.BigInteger, nullable=False),
    sa.Column("started_at", sa.BigInteger),
    sa.Column("last_attempted_at", sa.BigInteger),
    sa.Column("finished_at", sa.BigInteger),
    sa.Index("seawall_task_results_age", "finished_at"),
)

# The version that brought each table, column and index. Those that are not named are in version 1.
ADDED_IN = dict.fromkeys(
    [
        *(each.name for each in (subscription_states, workers, handler_transactions)),
        *(each.name for each in (broker_positions, backlog_samples, saga_signals, task_results)),
        *(f"seawall_queue.{name}" for name in ("head_of", "retries", "failing_since", "last_error", "cause")),
        *("seawall_queue_head", "seawall_queue_failing", "seawall_queue_cause"),
        *("seawall_outbox_topic", "seawall_outbox_lane"),
        *("seawall_sagas.waiting_for", "seawall_sagas.wakes_at", "seawall_sagas_name", "seawall_sagas_started"),
    ],
    2,
)
