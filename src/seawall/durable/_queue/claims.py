"""Leases the next rows of one subscription, beside other workers that do the same.

A claim locks the rows that are due, and passes over those that others have locked. A row that is the head of its key
is leased. A new row is leased if its key has no head, and is otherwise put behind the head.

When keys come often, new rows are also placed ahead of need. A claim can then take a run of one key's
rows, and other keys do not wait behind them.
"""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import ALONE, AT_ONCE, HEAD, LEASED, UNPLACED, queue
from seawall.durable._db.sql import (
    BATCH,
    Dialect,
    Row,
    Select,
    constant,
    for_keys,
    force_index,
    in_list,
    not_in_list,
    number,
    update_by_keys,
)
from seawall.durable._queue import inbox, ordering, poison
from seawall.durable._queue.consumer import Consumer, Job
from seawall.durable._queue.leases import is_renewed
from seawall.durable._queue.rows import delivery_columns, ordering_key_of, seq_of, size_of
from seawall.durable._queue.subscriptions import Subscription

# More than one dispatch adds, so that placing catches up.
_PLACED_AT_ONCE = 2 * BATCH
# Rows are placed only among this many of the oldest that are ready, so that many keys do not make the search long.
_PLACING_HORIZON = 3 * BATCH
_NAME = sa.bindparam("name", type_=sa.String())


@dataclass(frozen=True)
class Demand:
    """A consumer has room for this many more keys and bytes.

    If it is `crowded`, new rows have lately had to wait behind a head, and the claim places more than it takes.
    Up to `followers` rows are also read from behind the heads, unless more than `keys_to_follow` keys have any.
    It passes over the rows that were postponed for one of the reasons in `left_to_others`.
    """

    consumer: Consumer
    keys: int
    bytes: int
    crowded: bool = False
    followers: int = 0
    keys_to_follow: int = BATCH
    left_to_others: Sequence[str] = ()


@dataclass(frozen=True)
class RowLease:
    """What all the rows that one cycle claims are held by."""

    since: int
    until: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Choice:
    """What to do with the rows that a claim has locked, by their `seq`."""

    lease: list[int] = field(default_factory=list)
    make_heads: list[int] = field(default_factory=list)
    put_behind: list[int] = field(default_factory=list)
    keys_with_more: set[int] = field(default_factory=set)
    suspect: int | None = None


def lock_ready(connection: sa.Connection, dialect: Dialect, name: str, most: int, *, crowded: bool) -> Sequence[Row]:
    """It locks no more heads than it can take, because other workers pass over whatever it has locked."""
    rows = connection.execute(_READY, {"name": name, "most": most}).all()
    if crowded and len(rows) == most:
        return [*rows, *_lock_new(connection, dialect, name, after=seq_of(rows[-1]))]
    return rows


def lock_timed(connection: sa.Connection, name: str, most: int, now: int, unwanted: Sequence[str]) -> Sequence[Row]:
    """Those whose delay, backoff or lease has ended, unless their last error is among the `unwanted`."""
    rows = _TIMED.where(sa.func.coalesce(queue.c.last_error, "").not_in(unwanted)) if unwanted else _TIMED
    return connection.execute(rows, {"name": name, "most": most, "now": now}).all()


def choose(
    connection: sa.Connection,
    dialect: Dialect,
    name: str,
    demand: Demand | None,
    ready: Sequence[Row],
    timed: Sequence[Row] = (),
) -> Choice:
    """Take from both by turns, so that neither new messages nor retries starve the other."""
    ready, timed = (_without_overtakers(connection, dialect, name, rows) for rows in (ready, timed))
    new_keys = {row[1] for row in (*ready, *timed) if row[2] == UNPLACED}
    # The keys that have a head, and whether a row may join each. It may not while another worker removes that head.
    joinable = ordering.lock_heads(connection, dialect, name, new_keys)
    choice, (keys, room) = Choice(), (demand.keys, demand.bytes) if demand else (0, 0)
    for row in filter(None, itertools.chain.from_iterable(itertools.zip_longest(timed, ready))):
        seq, key, position, _, size, attempts, losses, _ = row
        if position == UNPLACED and key in joinable:
            if joinable[key]:
                choice.put_behind.append(seq)
                choice.keys_with_more.add(key)
            continue
        joinable[key] = True
        if position == HEAD:
            choice.keys_with_more.add(key)
        if losses and demand and poison.is_suspect(demand.consumer, attempts, losses):
            choice.suspect = choice.suspect or seq
        elif len(choice.lease) < keys and room > 0:
            choice.lease.append(seq)
            room -= size
        elif position == UNPLACED:
            choice.make_heads.append(seq)
    return choice


def place(connection: sa.Connection, dialect: Dialect, name: str) -> None:
    """Give the oldest new rows their places, for a subscription of which this worker takes nothing just now."""
    choice = choose(connection, dialect, name, None, _lock_new(connection, dialect, name, after=0))
    ordering.place(connection, dialect, choice.make_heads, choice.put_behind)


def take(
    connection: sa.Connection,
    dialect: Dialect,
    name: str,
    demand: Demand,
    choice: Choice,
    lease: RowLease,
    *,
    alone: bool,
) -> list[list[Row]]:
    """Carry out the choice, and return a run for each key taken."""
    ordering.place(connection, dialect, choice.make_heads, choice.put_behind)
    values = {"token": lease.token, "until": lease.until, "new_state": ALONE if alone else LEASED}
    heads = for_keys(connection, _lease(dialect), choice.lease, **values)
    if dialect == "mysql":
        heads = for_keys(connection, _leased(), choice.lease)
    return runs_of(connection, dialect, name, demand, sorted(heads, key=seq_of), choice.keys_with_more)


def runs_of(
    connection: sa.Connection, dialect: Dialect, name: str, demand: Demand, heads: list[Row], keys_with_more: set[int]
) -> list[list[Row]]:
    """Each leased head, with the rows that may follow it on the same lease."""
    followers = {}
    crowded = [row for row in heads if ordering_key_of(row) in keys_with_more]
    if 0 < len(crowded) <= demand.keys_to_follow:
        most = min(demand.consumer.run_length - 1, demand.followers // len(crowded))
        followers = ordering.followers(connection, dialect, name, crowded, most)
    return [[head, *followers.get(ordering_key_of(head), ())] for head in heads]


def jobs_of(
    connection: sa.Connection,
    dialect: Dialect,
    consumer: Consumer,
    stored: Subscription,
    runs: Sequence[list[Row]],
    lease: RowLease,
    *,
    alone: bool = False,
) -> list[Job]:
    jobs = [Job(consumer, stored, lease.token, rows, sum(map(size_of, rows)), lease.since, alone) for rows in runs]
    if consumer.deduplicates:
        name = stored.first_name
        for job in jobs:
            job.digests = [inbox.digest_of(name, row) for row in job.rows]
        found = inbox.look_up(connection, dialect, [each for job in jobs for each in job.digests])
        for job in jobs if found.recorded or found.begun else ():
            job.recorded = found.recorded.intersection(job.digests)
            job.partly_committed = found.partly_committed(job.digests)
    return jobs


def next_rows(name: sa.ColumnElement[str], *columns: sa.ColumnElement[Any]) -> Select:
    """A subscription's rows in the order in which they are due, without those whose leases have been renewed."""
    rows = sa.select(*columns).where(queue.c.subscription == name, queue.c.lease.is_(None) | ~is_renewed())
    return force_index("seawall_queue_due", rows.order_by(queue.c.due_at, queue.c.seq), queue)


def is_ready() -> sa.ColumnElement[bool]:
    """With an equality, the planner might walk the primary key in place of the index."""
    return queue.c.due_at <= constant(AT_ONCE)


def is_timed(now: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
    return (queue.c.due_at > constant(AT_ONCE)) & (queue.c.due_at <= now)


def _lock_new(connection: sa.Connection, dialect: Dialect, name: str, after: int) -> list[Row]:
    seqs = sorted(connection.scalars(_NEW, {"name": name, "after": after}))[:_PLACED_AT_ONCE]
    return sorted(for_keys(connection, _lock_if_new(dialect), seqs), key=seq_of)


def _without_overtakers(connection: sa.Connection, dialect: Dialect, name: str, rows: Sequence[Row]) -> Sequence[Row]:
    """Leave out each new row that comes after a new row of its key which this claim has passed over."""
    new = [row for row in rows if row[2] == UNPLACED]
    if not new or dialect == "sqlite":  # SQLite has one writer at a time
        return rows
    values = {"name": name, "last_seq": seq_of(new[-1]), "last_due": new[-1].due_at}
    first: dict[int, tuple[int, int]] = {}
    for key, due_at, seq in connection.execute(_passed_over(dialect), {**values, "listed": list(map(seq_of, new))}):
        first[key] = min(first.get(key, (due_at, seq)), (due_at, seq))

    def in_turn(seq: int, key: int, position: int, due_at: int, *_: object) -> bool:
        return position != UNPLACED or key not in first or (due_at, seq) < first[key]

    return [row for row in rows if in_turn(*row)] if first else rows


def _lock(rows: Select) -> Select:
    """This is FOR NO KEY UPDATE on PostgreSQL, which still lets other workers put rows behind a locked head."""
    return rows.with_for_update(key_share=True, skip_locked=True)


_CANDIDATE_COLUMNS = queue.c["seq", "ordering_key", "position", "due_at", "size", "attempts", "losses", "lease"]
_CANDIDATES = _lock(next_rows(_NAME, *_CANDIDATE_COLUMNS).limit(number("most")))
_READY = _CANDIDATES.where(is_ready())
_TIMED = _CANDIDATES.where(is_timed(number("now")))
_OLDEST = next_rows(_NAME, queue.c.seq, queue.c.position).where(is_ready()).limit(constant(_PLACING_HORIZON)).subquery()
_NEW = sa.select(_OLDEST.c.seq).where(_OLDEST.c.position == constant(UNPLACED), _OLDEST.c.seq > number("after"))


@cache
def _lock_if_new(dialect: Dialect) -> Select:
    rows = sa.select(*_CANDIDATE_COLUMNS).where(in_list(queue.c.seq, dialect), queue.c.position == constant(UNPLACED))
    return force_index("PRIMARY", _lock(rows), queue)


@cache
def _passed_over(dialect: Dialect) -> sa.Executable:
    """The new rows before the claim's last that are not its own. They are few, since other claims hold them."""
    due = number("last_due")
    others = sa.select(*queue.c["ordering_key", "due_at", "seq"]).where(
        queue.c.subscription == _NAME, queue.c.position == constant(UNPLACED), not_in_list(queue.c.seq, dialect)
    )
    others = force_index("seawall_queue_due", others, queue)
    # The lower bound keeps the scan short even if the planner walks the primary key.
    first = sa.select(queue.c.seq).where(queue.c.subscription == _NAME, queue.c.due_at >= due)
    first = force_index("seawall_queue_due", first.order_by(queue.c.due_at, queue.c.seq).limit(constant(1)), queue)
    since_first = queue.c.seq >= first.correlate(None).scalar_subquery()
    return sa.union_all(
        others.where(queue.c.due_at == due, since_first, queue.c.seq < number("last_seq")),
        others.where(queue.c.due_at > constant(AT_ONCE), queue.c.due_at < due),
    )


@cache
def _lease(dialect: Dialect) -> sa.Update:
    update = update_by_keys(queue, dialect).values(
        **ordering.AS_HEAD, state=sa.bindparam("new_state"), lease=sa.bindparam("token"), due_at=number("until")
    )
    return update if dialect == "mysql" else update.returning(*delivery_columns(queue))


@cache
def _leased() -> Select:
    return force_index("PRIMARY", sa.select(*delivery_columns(queue)).where(in_list(queue.c.seq, "mysql")), queue)
