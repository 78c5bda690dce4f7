"""The rules of an ordering key: while a subscription has placed rows with that key, exactly one of them is the head.

The head is also the key's lock. To `place` a row behind it, lock it with `lock_heads` or make it in the same
transaction. `remove_heads` needs it locked by an earlier statement, or else the store's exclusive lock.
"""

from collections.abc import Collection, Sequence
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
    pairs_for_keys,
    update_by_keys,
)
from seawall.durable._queue.rows import delivery_columns, ordering_key_of, seq_of

# Rows behind the head are read ahead only if they are this small, which bounds the memory of a claim.
_MAX_FOLLOWER_SIZE = 16 * 1024
_WORTH_A_QUERY = 8

# The values that make a row the head of its key. A unique index on `head_of` refuses a second head.
AS_HEAD = {"position": constant(HEAD), "head_of": queue.c.ordering_key}

_other = queue.alias("other")


def has_head(key: sa.ColumnElement[int], name: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    # Not EXISTS, which PostgreSQL may answer by reading every key into a hash table.
    head = _heads(name, _other.c.position).where(_other.c.ordering_key == key)
    return head.limit(constant(1)).scalar_subquery().is_not(None)


def lock_heads(connection: sa.Connection, dialect: Dialect, name: str, keys: Collection[int]) -> dict[int, bool]:
    """The keys that have a head, and for each whether it could be locked. Until the commit, nobody can remove it."""
    heads = pairs_for_keys(connection, _heads_of(dialect), list(keys), name=name)
    locked = {seq for (seq,) in for_keys(connection, _lock_shared(dialect), list(heads))}
    return {key: seq in locked for seq, key in heads.items()}


def place(connection: sa.Connection, dialect: Dialect, heads: Sequence[int], behind: Sequence[int]) -> None:
    for_keys(connection, _bring_forward(dialect), heads)
    for_keys(connection, _put_behind(dialect), behind)


def remove_heads(connection: sa.Connection, dialect: Dialect, seqs: Sequence[int]) -> None:
    """Delete rows that are at the head, and bring the next of each key forward."""
    if dialect == "postgresql":
        successors = for_keys(connection, _delete_returning_successors(), seqs)
    else:
        successors = for_keys(connection, _successors(dialect), seqs)
        for_keys(connection, delete_by_keys(queue, dialect), seqs)
    for_keys(connection, _bring_forward(dialect), [seq for (seq,) in successors if seq is not None])


def followers(
    connection: sa.Connection, dialect: Dialect, name: str, heads: Sequence[Row], most: int
) -> dict[int, list[Row]]:
    """By key, the next rows behind each head. Whoever has leased the head may go on to them, in order."""
    rows: list[Row] = []
    if dialect == "postgresql" and most:
        rows = for_keys(connection, _followers_of_all(), [seq_of(head) for head in heads], most=most)
    elif most >= _WORTH_A_QUERY:
        for head in heads:
            rows += connection.execute(
                _followers_of_one(), {"ordering_key": head.ordering_key, "name": name, "most": most}
            )
    runs: dict[int, list[Row]] = {}
    ended = set()
    for row in sorted(rows, key=seq_of):
        key = ordering_key_of(row)
        if row.payload is None:
            ended.add(key)
        elif key not in ended:
            runs.setdefault(key, []).append(row)
    return runs


def share_loss(connection: sa.Connection, dialect: Dialect, name: str, heads: Sequence[int], most: int) -> None:
    """Count a loss for the rows that may have followed these locked heads, whose worker has died."""
    seqs: list[int] = []
    if dialect == "postgresql":
        seqs += [seq for (seq,) in for_keys(connection, _seqs_behind_all(), heads, most=most)]
    else:
        for _, key in for_keys(connection, _keys_with_successors(dialect), heads):
            seqs += connection.scalars(_seqs_behind_one(), {"ordering_key": key, "name": name, "most": most})
    for_keys(connection, update_by_keys(queue, dialect).values(losses=1), seqs)


def _heads(name: sa.ColumnElement[str], *columns: sa.ColumnElement[Any]) -> Select:
    is_head = (_other.c.position == constant(HEAD)) & (_other.c.position < constant(UNPLACED))  # as the index has it
    return force_index("seawall_queue_lane", sa.select(*columns).where(_other.c.subscription == name, is_head), _other)


@cache
def _heads_of(dialect: Dialect) -> Select:
    name = sa.bindparam("name", type_=sa.String())
    # Only the index of keys gives this order. Without it, PostgreSQL may read all the subscription's rows.
    return (
        _heads(name, _other.c.seq, _other.c.ordering_key)
        .where(in_list(_other.c.ordering_key, dialect))
        .order_by(_other.c.ordering_key)
    )


@cache
def _lock_shared(dialect: Dialect) -> Select:
    rows = sa.select(queue.c.seq).where(in_list(queue.c.seq, dialect))
    return force_index("PRIMARY", rows.with_for_update(read=True, key_share=True, skip_locked=True), queue)


@cache
def _put_behind(dialect: Dialect) -> sa.Update:
    return update_by_keys(queue, dialect).values(position=queue.c.seq, due_at=NOT_DUE)


@cache
def _bring_forward(dialect: Dialect) -> sa.Update:
    return update_by_keys(queue, dialect).values(**AS_HEAD, due_at=AT_ONCE)


def _behind(
    *columns: sa.ColumnElement[Any], key: Any = queue.c.ordering_key, name: Any = queue.c.subscription
) -> Select:
    """The rows that wait behind a head. By default they have the key of the enclosing query's row."""
    rows = sa.select(*columns).where(_other.c.ordering_key == key, _other.c.subscription == name)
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


@cache
def _keys_with_successors(dialect: Dialect) -> Select:
    rows = sa.select(*queue.c["seq", "ordering_key"]).where(in_list(queue.c.seq, dialect), _successor().is_not(None))
    return force_index("PRIMARY", rows, queue)


@cache
def _seqs_behind_one() -> Select:
    name = sa.bindparam("name", type_=sa.String())
    return _behind(_other.c.position, key=number("ordering_key"), name=name).limit(number("most"))


@cache
def _seqs_behind_all() -> Select:
    return _of_each_head(_behind(_other.c.position).limit(number("most")))


def _of_each_head(behind: Select) -> Select:
    rows = behind.lateral()
    return sa.select(rows).select_from(queue.join(rows, sa.true())).where(in_list(queue.c.seq, "postgresql"))


def _waiting(**key: Any) -> Select:
    """A row that needs a lease of its own comes without its payload."""
    may_follow = (_other.c.size <= constant(_MAX_FOLLOWER_SIZE)) & (_other.c.losses == constant(0))
    payload = sa.case((may_follow, _other.c.payload)).label("payload")
    columns = [payload if column is _other.c.payload else column for column in delivery_columns(_other)]
    return _behind(*columns, **key).limit(number("most"))


@cache
def _followers_of_one() -> Select:
    return _waiting(key=number("ordering_key"), name=sa.bindparam("name", type_=sa.String()))


@cache
def _followers_of_all() -> Select:
    return _of_each_head(_waiting())
