"""Keeps the one rule of a lane: while rows wait in it, one row is at its head. Call under the queue's lock."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import AT_ONCE, HEAD, NOT_DUE, UNPLACED, queue
from seawall.durable._db.sql import (
    Dialect,
    Row,
    Select,
    constant,
    delete_by_keys,
    for_keys,
    force_index,
    in_list,
    number,
    update_by_keys,
)
from seawall.durable._queue.rows import delivery_columns, lane_of, seq_of, size_of

# Rows behind the head are read ahead only if they are this small, which bounds the memory of a claim.
_MAX_FOLLOWER_SIZE = 16 * 1024
_FOLLOWERS_PER_CLAIM = 1000
_WORTH_A_QUERY = 8

_other = queue.alias("other")


def has_head(lane: Any = queue.c.lane, name: Any = queue.c.subscription) -> sa.ColumnElement[bool]:
    """Whether a row is at the head of a lane, by default that of the enclosing query's row."""
    in_lane = (_other.c.lane == lane) & (_other.c.subscription == name)
    at_head = (_other.c.position == constant(HEAD)) & (_other.c.position < constant(UNPLACED))  # as the index has it
    # Not EXISTS, which PostgreSQL may answer by reading every lane into a hash table.
    head = force_index("seawall_queue_lane", sa.select(_other.c.position).where(in_lane, at_head), _other)
    return head.limit(constant(1)).scalar_subquery().is_not(None)


def put_behind(connection: sa.Connection, dialect: Dialect, seqs: Sequence[int]) -> None:
    for_keys(connection, _put_behind(dialect), seqs)


def remove_heads(connection: sa.Connection, dialect: Dialect, seqs: Sequence[int]) -> None:
    """Delete rows that are at the head, and bring the next of each lane forward."""
    if dialect == "postgresql":
        successors = for_keys(connection, _delete_returning_successors(), seqs)
    else:
        successors = for_keys(connection, _successors(dialect), seqs)
        for_keys(connection, delete_by_keys(queue, dialect), seqs)
    for_keys(connection, _bring_forward(dialect), [seq for (seq,) in successors if seq is not None])


def followers(
    connection: sa.Connection, dialect: Dialect, name: str, heads: Sequence[Row], most: int
) -> dict[int, list[Row]]:
    """By lane, the next rows behind each head. Whoever has leased the head may go on to them, in order."""
    most = min(most, _FOLLOWERS_PER_CLAIM // len(heads))
    rows: list[Row] = []
    if dialect == "postgresql":
        rows = for_keys(connection, _followers_of_all(), [seq_of(head) for head in heads], most=most)
    elif most >= _WORTH_A_QUERY:
        for head in heads:
            rows += connection.execute(_followers_of_one(), {"lane": head.lane, "name": name, "most": most})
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
def _put_behind(dialect: Dialect) -> sa.Update:
    return update_by_keys(queue, dialect).values(position=queue.c.seq, due_at=NOT_DUE)


@cache
def _bring_forward(dialect: Dialect) -> sa.Update:
    return update_by_keys(queue, dialect).values(position=HEAD, due_at=AT_ONCE)


def _behind(*columns: sa.ColumnElement[Any], lane: Any = queue.c.lane, name: Any = queue.c.subscription) -> Select:
    """The rows that wait in a lane, by default that of the enclosing query's row."""
    rows = sa.select(*columns).where(_other.c.lane == lane, _other.c.subscription == name)
    rows = rows.where(_other.c.position > constant(HEAD), _other.c.position < constant(UNPLACED))
    return force_index("seawall_queue_lane", rows.order_by(_other.c.position), _other)


def _successor() -> sa.ColumnElement[Any]:
    return _behind(_other.c.position).limit(constant(1)).correlate(queue).scalar_subquery()


@cache
def _successors(dialect: Dialect) -> Select:
    return force_index("PRIMARY", sa.select(_successor()).where(in_list(queue.c.seq, dialect)), queue)


@cache
def _delete_returning_successors() -> sa.Executable:
    return delete_by_keys(queue, "postgresql").returning(_successor())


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
    return sa.select(waiting).select_from(queue.join(waiting, sa.true())).where(in_list(queue.c.seq, "postgresql"))
