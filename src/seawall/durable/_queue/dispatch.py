"""Moves committed messages from the outbox to the queue, one copy for each subscription.

It keeps no cursor and reads what is there, so a row that commits after a later one is found all the same. Where a
consumer has caught up and has room for the whole batch, its copies are leased as they are written, which saves a claim.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db import own_source
from seawall.durable._db.schema import AT_ONCE, DEAD, HEAD, LEASED, MESSAGE_COLUMNS, NOT_DUE, UNCLAIMED, outbox, queue
from seawall.durable._db.sql import (
    BATCH,
    BATCH_BYTES,
    Dialect,
    Now,
    Row,
    constant,
    delete_by_keys,
    for_keys,
    force_index,
    in_list,
    number,
    within,
)
from seawall.durable._queue import failure_history, ordering
from seawall.durable._queue.claims import Demand, Lease
from seawall.durable._queue.rows import delivery_columns, lane_of, seq_of, size_of
from seawall.durable._queue.subscriptions import Subscription

NOBODY_SUBSCRIBES = "no subscription takes this topic"

# Laid out so that `seq_of`, `size_of` and `lane_of` read these rows too.
_OLDEST = sa.select(*outbox.c["seq", "topic", "size", "lane"]).order_by(outbox.c.seq).limit(constant(BATCH))
_SUBSCRIPTION = sa.bindparam("name", type_=sa.String())


@dataclass
class Dispatched:
    """By subscription: `leased` has the rows that this worker holds already, and `fed` those with others to claim."""

    leased: dict[str, list[Row]] = field(default_factory=dict)
    fed: set[str] = field(default_factory=set)
    unclaimed: Counter[str] = field(default_factory=Counter)
    more: bool = False


def dispatch(
    connection: sa.Connection,
    dialect: Dialect,
    stored: Mapping[str, Subscription],
    now: int,
    caught_up: Mapping[str, Demand],
    lease: Lease,
) -> Dispatched:
    """`caught_up` has the demands of subscriptions in which nothing is due, so that no older row is overtaken."""
    oldest = connection.execute(_OLDEST).all()
    rows = within(BATCH_BYTES, oldest, size=size_of)
    done = Dispatched(more=len(oldest) == BATCH or len(rows) < len(oldest))
    copies = _by_subscription(rows, stored)
    if unclaimed := copies.pop(UNCLAIMED, None):
        done.unclaimed.update(row.topic for row in unclaimed)
        history = failure_history.append(None, now, NOBODY_SUBSCRIBES)
        for_keys(connection, _copy_dead(dialect), _seqs(unclaimed), name=UNCLAIMED, history=history)
    for name, batch in copies.items():
        # MySQL has no RETURNING, and no subquery on the table that it inserts into.
        if dialect != "mysql" and name in caught_up and _can_all_start(batch, caught_up[name]):
            values = {"name": name, "token": lease.token, "until": lease.until}
            done.leased[name] = for_keys(connection, _copy_leased(dialect), _seqs(batch), **values)
            taken = set(map(lane_of, done.leased[name]))
            batch = [row for row in batch if lane_of(row) not in taken]
        if batch:
            for_keys(connection, _copy_ready(dialect), _seqs(batch), name=name)
            done.fed.add(name)
    for_keys(connection, delete_by_keys(outbox, dialect), _seqs(rows))
    return done


def _by_subscription(rows: Sequence[Row], stored: Mapping[str, Subscription]) -> dict[str, list[Row]]:
    topics = {topic for _, topic, _, _ in rows}
    takers = {topic: [name for name, each in stored.items() if each.takes(topic)] or [UNCLAIMED] for topic in topics}
    copies = defaultdict(list)
    for row in rows:
        _, topic, _, _ = row
        for name in takers[topic]:
            copies[name].append(row)
    return copies


def _can_all_start(rows: Sequence[Row], demand: Demand) -> bool:
    """Whether each has a lane to itself, and the consumer has room for them all."""
    return len(set(map(lane_of, rows))) == len(rows) <= demand.lanes and sum(map(size_of, rows)) <= demand.bytes


def _seqs(rows: Sequence[Row]) -> list[int]:
    return list(map(seq_of, rows))


@cache
def _copy_ready(dialect: Dialect) -> sa.Insert:
    return _copy(dialect, due_at=outbox.c.due_at)


@cache
def _copy_dead(dialect: Dialect) -> sa.Insert:
    history = sa.bindparam("history", type_=sa.Text())
    return _copy(dialect, due_at=constant(NOT_DUE), state=sa.literal(DEAD), dead_at=Now(), errors=history)


@cache
def _copy_leased(dialect: Dialect) -> sa.Executable:
    """It passes over the rows that must wait: for their delay, or behind the head of their lane."""
    may_start = (outbox.c.due_at == constant(AT_ONCE)) & ~ordering.has_head(outbox.c.lane, _SUBSCRIPTION)
    token = sa.bindparam("token", type_=sa.String())
    copy = _copy(
        dialect, may_start, due_at=number("until"), position=constant(HEAD), state=sa.literal(LEASED), lease=token
    )
    return copy.returning(*delivery_columns(queue))


def _copy(dialect: Dialect, *conditions: sa.ColumnElement[bool], **values: sa.ColumnElement[Any]) -> sa.Insert:
    values |= {name: outbox.c[name] for name in MESSAGE_COLUMNS}
    values["source"], values["subscription"] = own_source.OF_OUTBOX_ROW, _SUBSCRIPTION
    values["queued_at"] = sa.case((outbox.c.due_at == constant(AT_ONCE), outbox.c.created_at), else_=outbox.c.due_at)
    source = sa.select(*values.values()).where(in_list(outbox.c.seq, dialect), *conditions).order_by(outbox.c.seq)
    return sa.insert(queue).from_select(list(values), force_index("PRIMARY", source, outbox))
