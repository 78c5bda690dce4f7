"""Moves committed messages from the outbox to the queue, one copy for each subscription.

It keeps no cursor and takes the oldest rows that no other worker has locked, so a row that commits after a later one
is found all the same. While the outbox has a backlog, it also takes a few rows of each other topic in turn, so that a
flood in one topic does not hold up the rest.

If a consumer has caught up and has room for all the batch's keys, each key's first copy is leased as it is written.
On PostgreSQL, the later ones are written behind their heads. That saves a claim, and a second write of each row.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import REGCLASS

from seawall._util import clock
from seawall.durable._db import own_source
from seawall.durable._db.causes import error_columns
from seawall.durable._db.schema import AT_ONCE, DEAD, HEAD, LEASED, MESSAGE_COLUMNS, NOT_DUE, UNCLAIMED, outbox, queue
from seawall.durable._db.sql import (
    BATCH,
    BATCH_BYTES,
    Dialect,
    Now,
    Row,
    Select,
    constant,
    delete_by_keys,
    for_keys,
    force_index,
    in_list,
    not_in_list,
    number,
    qualified_name,
    within,
)
from seawall.durable._queue import claims, failure_history, ordering
from seawall.durable._queue.claims import Demand, RowLease
from seawall.durable._queue.rows import delivery_columns, ordering_key_of, seq_of, size_of
from seawall.durable._queue.subscriptions import Subscription

NOBODY_SUBSCRIBES = "no subscription takes this topic"

_STAND_BACK_SECONDS = 1.0
_TOPICS_PER_CYCLE = 4
_ROWS_PER_TOPIC = 100

_TOPIC = sa.bindparam("topic", type_=sa.String())
_SUBSCRIPTION = sa.bindparam("name", type_=sa.String())
_HAS_KEY = outbox.c.message_key.is_not(None)
# Laid out so that `seq_of`, `size_of` and `ordering_key_of` read these rows too.
_LOCKED_COLUMNS = *outbox.c["seq", "topic"], _HAS_KEY, *outbox.c["due_at", "size", "ordering_key"]
_LOCK = sa.select(*_LOCKED_COLUMNS).with_for_update(skip_locked=True)
_OLDEST = force_index("PRIMARY", _LOCK.order_by(outbox.c.seq).limit(constant(BATCH)), outbox)
# With an equality, the planner might walk the primary key in place of the index.
_OLDEST_OF_TOPIC = force_index(
    "seawall_outbox_topic",
    _LOCK.where(outbox.c.topic >= _TOPIC, outbox.c.topic <= _TOPIC, outbox.c.seq > number("after"))
    .order_by(outbox.c.topic, outbox.c.seq)
    .limit(constant(_ROWS_PER_TOPIC)),
    outbox,
)
_NEXT_AND_LAST_TOPIC = sa.select(
    sa.select(sa.func.min(outbox.c.topic)).where(outbox.c.topic > _TOPIC).scalar_subquery(),
    sa.select(sa.func.max(outbox.c.topic)).scalar_subquery(),
)
_SEQUENCE = sa.func.pg_get_serial_sequence(sa.bindparam("table", type_=sa.Text()), queue.c.seq.name)
_MAY_DRAW = sa.select(sa.func.has_sequence_privilege(_SEQUENCE, "USAGE, UPDATE"))


@dataclass
class TopicRotation:
    """Where one worker is in its tour of the outbox's topics, and when the tour and its dispatching go on."""

    last_topic: str = ""
    resumes_at: float = 0.0
    stands_back_until: float = 0.0

    def stand_back(self) -> None:
        """Another worker is moving a backlog of the same keys. Locking the rows after its batch only delays it."""
        self.stands_back_until = clock.real_now() + _STAND_BACK_SECONDS


@dataclass(frozen=True)
class Batch:
    """Locked rows of the outbox. `left_behind` has, by key, each topic and its oldest row that is not among them."""

    rows: Sequence[Row] = ()
    left_behind: Mapping[int, list[tuple[str, int]]] = field(default_factory=dict)
    is_full: bool = False


@dataclass
class Dispatched:
    """By subscription: `leased` has the runs that this worker holds already, and `fed` those with rows to claim."""

    leased: dict[str, list[list[Row]]] = field(default_factory=dict)
    fed: set[str] = field(default_factory=set)
    crowded: set[str] = field(default_factory=set)  # those that were given several rows of one key
    unclaimed: Counter[str] = field(default_factory=Counter)
    moved: int = 0


def lock_batch(connection: sa.Connection, dialect: Dialect, rotation: TopicRotation) -> Batch:
    if clock.real_now() < rotation.stands_back_until:
        return Batch()
    oldest = connection.execute(_OLDEST).all()
    rows = list(within(BATCH_BYTES, oldest, size=size_of))
    is_full, began = len(oldest) == BATCH or len(rows) < len(oldest), clock.real_now()
    rotates = is_full and began >= rotation.resumes_at
    if rotates:
        rows = sorted([*rows, *_lock_other_topics(connection, rotation, rows)], key=seq_of)
    left_behind = defaultdict(list)
    if keyed := [row for row in rows if row[2]]:
        keys, own = list(set(map(ordering_key_of, keyed))), list(map(seq_of, keyed))
        values = {"listed": keys, "own": own, "last": own[-1]}
        for key, topic, seq in connection.execute(_left_behind(dialect), values):
            left_behind[key].append((topic, seq))
    if rotates:
        # A row far down the outbox can have many older ones of its key. Looking at them gets a third of the time.
        rotation.resumes_at = began + 3 * (clock.real_now() - began)
    return Batch(rows, left_behind, is_full)


def dispatch(
    connection: sa.Connection,
    dialect: Dialect,
    batch: Batch,
    stored: Mapping[str, Subscription],
    caught_up: Mapping[str, Demand],
    lease: RowLease,
) -> Dispatched:
    """`caught_up` has the demands of the subscriptions in which nothing was due after the batch was locked."""
    takers = cache(partial(takers_of, stored=stored))
    rows = _without_overtakers(batch, takers)
    done, copies = Dispatched(moved=len(rows)), defaultdict(list)
    for row in rows:
        for name in takers(row[1]):
            copies[name].append(row)
    if unclaimed := copies.pop(UNCLAIMED, None):
        done.unclaimed.update(row.topic for row in unclaimed)
        history = failure_history.append(None, lease.since, NOBODY_SUBSCRIBES)
        for_keys(connection, _copy_dead(dialect), _seqs(unclaimed), name=UNCLAIMED, history=history)
    for name, its_rows in sorted(copies.items()):
        # MySQL has no RETURNING, and no subquery on the table that it inserts into.
        if dialect != "mysql" and name in caught_up:
            done.leased[name], its_rows = _start(connection, dialect, name, its_rows, caught_up[name], lease)
        if its_rows:
            for_keys(connection, _copy_ready(dialect), _seqs(its_rows), name=name)
            done.fed.add(name)
            if len(set(map(ordering_key_of, its_rows))) < len(its_rows):
                done.crowded.add(name)
    for_keys(connection, delete_by_keys(outbox, dialect), _seqs(rows))
    return done


def takers_of(topic: str, stored: Mapping[str, Subscription]) -> frozenset[str]:
    return frozenset([name for name, each in stored.items() if each.takes(topic)] or [UNCLAIMED])


def _lock_other_topics(connection: sa.Connection, rotation: TopicRotation, oldest: Sequence[Row]) -> Sequence[Row]:
    """The oldest rows of the next few topics, apart from those that have their share of the batch already."""
    shares = Counter(row[1] for row in oldest)
    rows: list[Row] = []
    for _ in range(_TOPICS_PER_CYCLE):
        topic, last = connection.execute(_NEXT_AND_LAST_TOPIC, {"topic": rotation.last_topic}).one()
        if topic and shares[topic] < min(_ROWS_PER_TOPIC, len(oldest)):
            rows += connection.execute(_OLDEST_OF_TOPIC, {"topic": topic, "after": seq_of(oldest[-1])}).all()
        rotation.last_topic = "" if topic in (None, last) else topic
        if not rotation.last_topic:
            break
    return within(BATCH_BYTES, rows, size=size_of)


def _without_overtakers(batch: Batch, takers: Callable[[str], frozenset[str]]) -> Sequence[Row]:
    """A row stays in the outbox while an older one of its key does, if some subscription takes them both."""
    if not batch.left_behind:
        return batch.rows
    staying = {key: dict(topics) for key, topics in batch.left_behind.items()}
    leaving = []
    for row in batch.rows:
        seq, topic, *_, key = row
        older = staying.get(key, {})
        if any(first < seq and takers(topic) & takers(other) for other, first in older.items()):
            older[topic] = min(seq, older.get(topic, seq))
        else:
            leaving.append(row)
    return leaving


def _start(
    connection: sa.Connection, dialect: Dialect, name: str, rows: list[Row], demand: Demand, lease: RowLease
) -> tuple[list[list[Row]], list[Row]]:
    """Copy rows straight to their places. Returns the runs that are leased, and the rows that are left to copy."""
    due = [row for row in rows if row[3] == AT_ONCE]
    firsts = {ordering_key_of(row): row for row in reversed(due)}
    is_crowded = len(firsts) < len(due)
    has_room = len(firsts) <= demand.keys and sum(map(size_of, firsts.values())) <= demand.bytes
    if not has_room or (is_crowded and not _can_draw_seqs(connection, dialect)):
        return [], rows
    values = {"name": name, "token": lease.token, "until": lease.until}
    heads = for_keys(connection, _copy_leased(dialect), sorted(map(seq_of, firsts.values())), **values)
    keys = set(map(ordering_key_of, heads))
    copied, behind = {seq_of(firsts[key]) for key in keys}, []
    if is_crowded:
        joinable = ordering.lock_heads(connection, dialect, name, firsts.keys() - keys) | dict.fromkeys(keys, True)
        behind = [row for row in due if joinable.get(ordering_key_of(row)) and seq_of(row) not in copied]
        for_keys(connection, _copy_behind(), _seqs(behind), name=name, table=qualified_name(connection, queue))
        copied.update(map(seq_of, behind))
    runs = claims.runs_of(connection, dialect, name, demand, heads, set(map(ordering_key_of, behind)))
    return runs, [row for row in rows if seq_of(row) not in copied]


def _can_draw_seqs(connection: sa.Connection, dialect: Dialect) -> bool:
    """For `_copy_behind`. A table that was cloned with LIKE does not own its sequence, which then cannot be found."""
    if dialect != "postgresql":
        return False
    if "seawall_can_draw" not in connection.info:
        connection.info["seawall_can_draw"] = connection.scalar(_MAY_DRAW, {"table": qualified_name(connection, queue)})
    return bool(connection.info["seawall_can_draw"])


def _seqs(rows: Sequence[Row]) -> list[int]:
    return list(map(seq_of, rows))


@cache
def _left_behind(dialect: Dialect) -> Select:
    rows = sa.select(outbox.c.ordering_key, outbox.c.topic, sa.func.min(outbox.c.seq)).group_by(
        outbox.c.ordering_key, outbox.c.topic
    )
    rows = rows.where(_HAS_KEY, in_list(outbox.c.ordering_key, dialect), outbox.c.seq < number("last"))
    return force_index("seawall_outbox_lane", rows.where(not_in_list(outbox.c.seq, dialect, "own")), outbox)


@cache
def _copy_ready(dialect: Dialect) -> sa.Insert:
    return _copy(dialect, due_at=outbox.c.due_at)


@cache
def _copy_dead(dialect: Dialect) -> sa.Insert:
    death = {name: sa.literal(value) for name, value in {"state": DEAD, **error_columns(NOBODY_SUBSCRIBES)}.items()}
    history = sa.bindparam("history", type_=sa.Text())
    return _copy(dialect, due_at=constant(NOT_DUE), dead_at=Now(), errors=history, **death)


@cache
def _copy_leased(dialect: Dialect) -> sa.Executable:
    """It passes over the rows whose keys have a head."""
    may_start = ~ordering.has_head(outbox.c.ordering_key, _SUBSCRIPTION)
    leased: dict[str, sa.ColumnElement[Any]] = {"state": sa.literal(LEASED), "due_at": number("until")}
    leased["lease"] = sa.bindparam("token", type_=sa.String())
    copy = _copy(dialect, may_start, position=constant(HEAD), head_of=outbox.c.ordering_key, **leased)
    return copy.returning(*delivery_columns(queue))


@cache
def _copy_behind() -> sa.Insert:
    """Such a row's position is its `seq`, so that is drawn here. PostgreSQL draws the numbers after it has sorted."""
    next_seq = sa.func.nextval(sa.select(sa.cast(_SEQUENCE, REGCLASS)).scalar_subquery())
    rows = _copies("postgresql", seq=next_seq, due_at=constant(NOT_DUE)).subquery()
    return sa.insert(queue).from_select([*rows.c.keys(), "position"], sa.select(rows, rows.c.seq.label("position")))


def _copy(dialect: Dialect, *conditions: sa.ColumnElement[bool], **values: sa.ColumnElement[Any]) -> sa.Insert:
    rows = _copies(dialect, *conditions, **values)
    return sa.insert(queue).from_select(rows.selected_columns.keys(), rows)


def _copies(dialect: Dialect, *conditions: sa.ColumnElement[bool], **values: sa.ColumnElement[Any]) -> Select:
    values |= {name: outbox.c[name] for name in MESSAGE_COLUMNS}
    values["source"], values["subscription"] = own_source.OF_OUTBOX_ROW, _SUBSCRIPTION
    values["queued_at"] = sa.case((outbox.c.due_at == constant(AT_ONCE), outbox.c.created_at), else_=outbox.c.due_at)
    source = sa.select(*(value.label(name) for name, value in values.items()))
    source = source.where(in_list(outbox.c.seq, dialect), *conditions).order_by(outbox.c.seq)
    return force_index("PRIMARY", source, outbox)
