"""Leases the next rows of one subscription. Call under the queue's lock."""

import itertools
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import ALONE, AT_ONCE, HEAD, LEASED, UNPLACED, queue
from seawall.durable._db.sql import (
    Dialect,
    Row,
    Select,
    constant,
    for_keys,
    force_index,
    in_list,
    number,
    update_by_keys,
)
from seawall.durable._queue import inbox, ordering
from seawall.durable._queue.consumer import Consumer, Job
from seawall.durable._queue.leases import is_renewed
from seawall.durable._queue.rows import delivery_columns, lane_of, seq_of, size_of
from seawall.durable._queue.subscriptions import Subscription


@dataclass(frozen=True)
class Demand:
    """Room for this many more lanes and bytes. `window` is how many rows to look at."""

    consumer: Consumer
    lanes: int
    bytes: int
    window: int


@dataclass(frozen=True)
class Lease:
    """What all the rows that one round claims are held by."""

    until: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Choice:
    lease: list[int] = field(default_factory=list)
    put_behind: list[int] = field(default_factory=list)
    lanes_with_more: set[int] = field(default_factory=set)
    suspect: int | None = None


def ready_rows(connection: sa.Connection, demand: Demand) -> Sequence[Row]:
    return connection.execute(_READY, {"name": demand.consumer.name, "most": demand.window}).all()


def timed_rows(connection: sa.Connection, demand: Demand, now: int) -> Sequence[Row]:
    """Those whose delay, backoff or lease has ended."""
    return connection.execute(_TIMED, {"name": demand.consumer.name, "most": demand.window, "now": now}).all()


def choose(demand: Demand, ready: Iterable[Row], timed: Iterable[Row]) -> Choice:
    """Take from both by turns, so that neither new messages nor retries starve the other."""
    choice, room = Choice(), demand.bytes
    taken: set[int] = set()
    for row in filter(None, itertools.chain.from_iterable(itertools.zip_longest(timed, ready))):
        seq, lane, position, size, attempts, losses, _, has_head = row
        if position == UNPLACED and (has_head or lane in taken):
            choice.put_behind.append(seq)
            choice.lanes_with_more.add(lane)
        elif losses > 1 or (losses and attempts >= demand.consumer.retry.attempts):
            choice.suspect = choice.suspect or seq
        elif len(taken) < demand.lanes and room > 0:
            choice.lease.append(seq)
            taken.add(lane)
            room -= size
            if position == HEAD:
                choice.lanes_with_more.add(lane)
    return choice


def take(
    connection: sa.Connection, dialect: Dialect, consumer: Consumer, choice: Choice, lease: Lease, *, alone: bool
) -> list[list[Row]]:
    """Carry out the choice. For each lane taken, return its head and the rows that may follow on the same lease."""
    ordering.put_behind(connection, dialect, choice.put_behind)
    values = {"token": lease.token, "until": lease.until, "new_state": ALONE if alone else LEASED}
    heads = for_keys(connection, _lease(dialect), choice.lease, **values)
    if dialect == "mysql":
        heads = for_keys(connection, _leased(), choice.lease)
    heads.sort(key=seq_of)
    followers = {}
    if consumer.run_length > 1 and (crowded := [row for row in heads if lane_of(row) in choice.lanes_with_more]):
        followers = ordering.followers(connection, dialect, consumer.name, crowded, consumer.run_length - 1)
    return [[head, *followers.get(lane_of(head), ())] for head in heads]


def jobs_of(
    connection: sa.Connection,
    dialect: Dialect,
    consumer: Consumer,
    stored: Subscription,
    runs: Sequence[list[Row]],
    lease: Lease,
    *,
    alone: bool = False,
) -> list[Job]:
    jobs = [Job(consumer, stored, lease.token, rows, sum(map(size_of, rows)), alone) for rows in runs]
    if consumer.handles:
        messages = [(head.source, head.id, head.topic) for head, *_ in runs]
        marked = inbox.are_recorded(connection, dialect, consumer.name, messages)
        for job, handled_before in zip(jobs, marked, strict=True):
            job.handled_before = handled_before
    return jobs


def next_rows(name: sa.ColumnElement[str], *columns: sa.ColumnElement[Any]) -> Select:
    """A subscription's rows in the order in which they are due, without those whose claims have been renewed."""
    rows = sa.select(*columns).where(queue.c.subscription == name, queue.c.lease.is_(None) | ~is_renewed())
    return force_index("seawall_queue_due", rows.order_by(queue.c.due_at, queue.c.seq), queue)


_CANDIDATES = next_rows(
    sa.bindparam("name", type_=sa.String()),
    *queue.c["seq", "lane", "position", "size", "attempts", "losses", "lease"],
    ordering.has_head(),
).limit(number("most"))
# With an equality, the planner might walk the primary key in place of the index.
_READY = _CANDIDATES.where(queue.c.due_at <= constant(AT_ONCE))
_TIMED = _CANDIDATES.where(queue.c.due_at > constant(AT_ONCE), queue.c.due_at <= number("now"))


@cache
def _lease(dialect: Dialect) -> sa.Update:
    update = update_by_keys(queue, dialect).values(
        position=constant(HEAD), state=sa.bindparam("new_state"), lease=sa.bindparam("token"), due_at=number("until")
    )
    return update if dialect == "mysql" else update.returning(*delivery_columns(queue))


@cache
def _leased() -> Select:
    return force_index("PRIMARY", sa.select(*delivery_columns(queue)).where(in_list(queue.c.seq, "mysql")), queue)
