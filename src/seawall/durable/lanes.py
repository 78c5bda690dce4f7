"""Keeps the one rule of a lane: while rows wait in it, one row is at its front. Call under the queue's lock."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable.rows import delivery_columns, lane_of, seq_of, size_of
from seawall.durable.schema import AT_ONCE, FRONT, NOT_DUE, UNPLACED, queue
from seawall.durable.sql import (
    Family,
    Row,
    Select,
    constant,
    delete_listed,
    for_listed,
    listed,
    number,
    through,
    update_listed,
)

# Rows behind the front are read ahead only if they are this small, which bounds the memory of a claim.
_MAX_FOLLOWER_SIZE = 16 * 1024
_FOLLOWERS_PER_CLAIM = 1000
_WORTH_A_QUERY = 8

_other = queue.alias("other")


def has_front(lane: Any = queue.c.lane, name: Any = queue.c.subscription) -> sa.ColumnElement[bool]:
    """Whether a row is at the front of a lane, by default that of the enclosing query's row."""
    in_lane = (_other.c.lane == lane) & (_other.c.subscription == name)
    at_front = (_other.c.position == constant(FRONT)) & (_other.c.position < constant(UNPLACED))  # as the index has it
    # Not EXISTS, which PostgreSQL may answer by reading every lane into a hash table.
    front = through("seawall_queue_lane", sa.select(_other.c.position).where(in_lane, at_front), _other)
    return front.limit(constant(1)).scalar_subquery().is_not(None)


def put_behind(connection: sa.Connection, family: Family, seqs: Sequence[int]) -> None:
    for_listed(connection, _put_behind(family), seqs)


def remove_fronts(connection: sa.Connection, family: Family, seqs: Sequence[int]) -> None:
    """Delete rows that are at the front, and bring the next of each lane forward."""
    if family == "postgresql":
        successors = for_listed(connection, _delete_returning_successors(), seqs)
    else:
        successors = for_listed(connection, _successors(family), seqs)
        for_listed(connection, delete_listed(queue, family), seqs)
    for_listed(connection, _bring_forward(family), [seq for (seq,) in successors if seq is not None])


def followers(
    connection: sa.Connection, family: Family, name: str, fronts: Sequence[Row], most: int
) -> dict[int, list[Row]]:
    """By lane, the next rows behind each front. Whoever has leased the front may go on to them, in order."""
    most = min(most, _FOLLOWERS_PER_CLAIM // len(fronts))
    rows: list[Row] = []
    if family == "postgresql":
        rows = for_listed(connection, _followers_of_all(), [seq_of(front) for front in fronts], most=most)
    elif most >= _WORTH_A_QUERY:
        for front in fronts:
            rows += connection.execute(_followers_of_one(), {"lane": front.lane, "name": name, "most": most})
    runs: dict[int, list[Row]] = {}
    ended = set()
    for row in sorted(rows, key=seq_of):
        lane = lane_of(row)
        if size_of(row) > _MAX_FOLLOWER_SIZE:
            ended.add(lane)
        elif lane not in ended:
            runs.setdefault(lane, []).append(row)
    return runs


@cache
def _put_behind(family: Family) -> sa.Update:
    return update_listed(queue, family).values(position=queue.c.seq, due_at=NOT_DUE)


@cache
def _bring_forward(family: Family) -> sa.Update:
    return update_listed(queue, family).values(position=FRONT, due_at=AT_ONCE)


def _behind(*columns: sa.ColumnElement[Any], lane: Any = queue.c.lane, name: Any = queue.c.subscription) -> Select:
    """The rows that wait in a lane, by default that of the enclosing query's row."""
    rows = sa.select(*columns).where(_other.c.lane == lane, _other.c.subscription == name)
    rows = rows.where(_other.c.position > constant(FRONT), _other.c.position < constant(UNPLACED))
    return through("seawall_queue_lane", rows.order_by(_other.c.position), _other)


def _successor() -> sa.ColumnElement[Any]:
    return _behind(_other.c.position).limit(constant(1)).correlate(queue).scalar_subquery()


@cache
def _successors(family: Family) -> Select:
    return through("PRIMARY", sa.select(_successor()).where(listed(queue.c.seq, family)), queue)


@cache
def _delete_returning_successors() -> sa.Executable:
    return delete_listed(queue, "postgresql").returning(_successor())


def _waiting(**lane: Any) -> Select:
    payload = sa.case((_other.c.size <= constant(_MAX_FOLLOWER_SIZE), _other.c.payload)).label("payload")
    columns = [payload if column is _other.c.payload else column for column in delivery_columns(_other)]
    return _behind(*columns, **lane).limit(number("most"))


@cache
def _followers_of_one() -> Select:
    return _waiting(lane=number("lane"), name=sa.bindparam("name", type_=sa.String()))


@cache
def _followers_of_all() -> Select:
    waiting = _waiting().lateral()
    return sa.select(waiting).select_from(queue.join(waiting, sa.true())).where(listed(queue.c.seq, "postgresql"))
