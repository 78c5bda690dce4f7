"""Leases the next rows of one subscription. Call under the queue's lock."""

import itertools
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable import inbox, lanes
from seawall.durable.consumer import Consumer, Job
from seawall.durable.leases import is_renewed
from seawall.durable.rows import delivery_columns, lane_of, seq_of, size_of
from seawall.durable.schema import ALONE, AT_ONCE, FRONT, LEASED, UNPLACED, queue
from seawall.durable.sql import Family, Row, Select, constant, for_listed, listed, number, through, update_listed
from seawall.durable.subscriptions import Subscription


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
        seq, lane, position, size, attempts, losses, _, has_front = row
        if position == UNPLACED and (has_front or lane in taken):
            choice.put_behind.append(seq)
            choice.lanes_with_more.add(lane)
        elif losses > 1 or (losses and attempts >= demand.consumer.retry.attempts):
            choice.suspect = choice.suspect or seq
        elif len(taken) < demand.lanes and room > 0:
            choice.lease.append(seq)
            taken.add(lane)
            room -= size
            if position == FRONT:
                choice.lanes_with_more.add(lane)
    return choice


def take(
    connection: sa.Connection, family: Family, consumer: Consumer, choice: Choice, lease: Lease, *, alone: bool
) -> list[list[Row]]:
    """Carry out the choice. For each lane taken, return its front and the rows that may follow on the same lease."""
    lanes.put_behind(connection, family, choice.put_behind)
    values = {"token": lease.token, "until": lease.until, "new_state": ALONE if alone else LEASED}
    fronts = for_listed(connection, _lease(family), choice.lease, **values)
    if family == "mysql":
        fronts = for_listed(connection, _leased(), choice.lease)
    fronts.sort(key=seq_of)
    followers = {}
    if consumer.run_length > 1 and (crowded := [row for row in fronts if lane_of(row) in choice.lanes_with_more]):
        followers = lanes.followers(connection, family, consumer.name, crowded, consumer.run_length - 1)
    return [[front, *followers.get(lane_of(front), ())] for front in fronts]


def jobs_of(
    connection: sa.Connection,
    family: Family,
    consumer: Consumer,
    stored: Subscription,
    runs: Sequence[list[Row]],
    lease: Lease,
    *,
    alone: bool = False,
) -> list[Job]:
    jobs = [Job(consumer, stored, lease.token, rows, sum(map(size_of, rows)), alone) for rows in runs]
    if consumer.handles:
        messages = [(front.source, front.id, front.topic) for front, *_ in runs]
        marked = inbox.are_marked(connection, family, consumer.name, messages)
        for job, handled_before in zip(jobs, marked, strict=True):
            job.handled_before = handled_before
    return jobs


def next_rows(name: sa.ColumnElement[str], *columns: sa.ColumnElement[Any]) -> Select:
    """A subscription's rows in the order in which they are due, without those whose claims have been renewed."""
    rows = sa.select(*columns).where(queue.c.subscription == name, queue.c.lease.is_(None) | ~is_renewed())
    return through("seawall_queue_due", rows.order_by(queue.c.due_at, queue.c.seq), queue)


_CANDIDATES = next_rows(
    sa.bindparam("name", type_=sa.String()),
    *queue.c["seq", "lane", "position", "size", "attempts", "losses", "lease"],
    lanes.has_front(),
).limit(number("most"))
# With an equality, the planner might walk the primary key in place of the index.
_READY = _CANDIDATES.where(queue.c.due_at <= constant(AT_ONCE))
_TIMED = _CANDIDATES.where(queue.c.due_at > constant(AT_ONCE), queue.c.due_at <= number("now"))


@cache
def _lease(family: Family) -> sa.Update:
    update = update_listed(queue, family).values(
        position=constant(FRONT), state=sa.bindparam("new_state"), lease=sa.bindparam("token"), due_at=number("until")
    )
    return update if family == "mysql" else update.returning(*delivery_columns(queue))


@cache
def _leased() -> Select:
    return through("PRIMARY", sa.select(*delivery_columns(queue)).where(listed(queue.c.seq, "mysql")), queue)
