"""Deduplication records, which say that a handler has had a message. Each commits together with the effect.

A record is named by a digest of the handler and the message. A handler's transaction has two statements of Seawall's:

- `beginning` comes first, and adds a row to `handler_transactions`. Whatever commits the handler's writes commits that
  row too. If it is found without a record, the handler has committed by itself, and must not simply run again.
- `completion` comes last. It writes the record, provided that the worker still has the lease.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall.durable._db.link import postgresql_limits_condition
from seawall.durable._db.schema import handler_transactions, inbox, queue
from seawall.durable._db.sql import (
    Dialect,
    Now,
    Row,
    Write,
    batches,
    for_keys,
    in_list,
    insert_if_new,
    json_rows,
    plain_array,
    planned_afresh,
    refuse_autocommit,
)
from seawall.durable._message import to_json
from seawall.durable._queue.rows import digest, identity_of

PARTLY_COMMITTED = (
    "the handler committed some of its writes by itself, and did not finish. Another attempt would repeat them: "
    "undo them and replay this message, or finish its work and discard it"
)


@dataclass(frozen=True)
class Found:
    """Of some digests: those that have a record, and the leases under which a transaction has committed for each."""

    recorded: set[str] = field(default_factory=set)
    begun: dict[str, list[str]] = field(default_factory=dict)

    def partly_committed(self, digests: Iterable[str]) -> set[str]:
        return {each for each in digests if each in self.begun and each not in self.recorded}


def digest_of(handler: str, row: Row) -> str:
    """A true copy has the same topic. With another, it is a second event that was given the same id."""
    id, source, topic = identity_of(row)
    return digest(handler, source, id, topic)


def dedup_record(dialect: Dialect, handler: str, source: str, id: str, topic: str = "") -> Write:
    """Its row count is 0 if the record exists. If another transaction is writing it, it waits for that to end."""
    return Write(_record(dialect), {"digest": digest(handler, source, id, topic), "handler": handler})


def first_time(tx: Session | sa.Connection, record: Write) -> bool:
    """Write the record in somebody else's transaction, and tell whether it is new."""
    # Not through the session, whose flush of a duplicate's objects could fail before it is known for a duplicate.
    connection = refuse_autocommit(tx, record.statement, "the deduplication record")
    return bool(connection.execute(*record).rowcount)


def beginning(dialect: Dialect, digests_and_leases: Sequence[tuple[str, str]], limit: float) -> Write:
    """On PostgreSQL it also sets the transaction's time limits, which saves a round trip."""
    limits = {"limit": str(round(limit * 1000))} if dialect == "postgresql" else {}
    return Write(_beginning(dialect), {"rows": to_json(digests_and_leases), **limits})


def completion(dialect: Dialect, handler: str, messages: Sequence[tuple[str, str, int]]) -> Write:
    """For each digest, lease token and leased head. Its row count falls short if a lease is lost or a record exists.

    It locks the heads until the commit, so that no other worker can take the leases over in between.
    """
    return Write(_completion(dialect), {"rows": to_json(messages), "name": handler})


def write_records(connection: sa.Connection, dialect: Dialect, digests_and_handlers: Sequence[tuple[str, str]]) -> None:
    for batch in batches(sorted(digests_and_handlers)):
        connection.execute(_records(dialect), {"rows": to_json(batch)})


def look_up(connection: sa.Connection, dialect: Dialect, digests: Sequence[str]) -> Found:
    found = Found()
    for each, lease in for_keys(connection, _look_up(dialect), digests):
        if lease is None:
            found.recorded.add(each)
        else:
            found.begun.setdefault(each, []).append(lease)
    return found


def confirm(connection: sa.Connection, dialect: Dialect, digests: Sequence[str]) -> set[str]:
    """Forget the transactions of the digests that have a record. Returns the others, as after a failover."""
    if dialect == "postgresql":
        return {each for (each,) in for_keys(connection, _confirm(), digests)}
    found = look_up(connection, dialect, digests)
    forget_transactions(connection, dialect, found, found.recorded)
    return set(digests) - found.recorded


def forget_transactions(connection: sa.Connection, dialect: Dialect, found: Found, digests: Collection[str]) -> None:
    """Delete by the whole key. On MySQL, a part of it would wait for the open transaction of a frozen worker."""
    by_lease = defaultdict(list)
    for each in digests if found.begun else ():
        for lease in found.begun.get(each, ()):
            by_lease[lease].append(each)
    for lease, its_digests in by_lease.items():
        for_keys(connection, _forget(dialect), its_digests, token=lease)


@cache
def _record(dialect: Dialect) -> sa.Insert:
    return insert_if_new(inbox, dialect).values(marked_at=Now())


@cache
def _records(dialect: Dialect) -> sa.Insert:
    rows = json_rows(dialect, digest=sa.String(), handler=sa.String())
    return _insert(inbox, dialect, sa.select(rows.c.digest, rows.c.handler, Now()).where(sa.true()))


@cache
def _beginning(dialect: Dialect) -> sa.Insert:
    rows = json_rows(dialect, digest=sa.String(), lease=sa.String())
    limit = sa.bindparam("limit", type_=sa.Text())
    limited = postgresql_limits_condition(limit) if dialect == "postgresql" else sa.true()
    return _insert(handler_transactions, dialect, sa.select(rows.c.digest, rows.c.lease, Now()).where(limited))


@cache
def _completion(dialect: Dialect) -> sa.Insert:
    rows = json_rows(dialect, digest=sa.String(), lease=sa.String(), head=sa.BigInteger())
    held_by = sa.select(queue.c.lease).where(queue.c.seq == rows.c.head).with_for_update(read=True).scalar_subquery()
    name = sa.bindparam("name", type_=sa.String())
    records = sa.select(rows.c.digest, name, Now()).where(held_by == rows.c.lease)
    return _insert(inbox, dialect, planned_afresh(records, dialect, name))


def _insert(table: sa.Table, dialect: Dialect, rows: sa.SelectBase) -> sa.Insert:
    return insert_if_new(table, dialect).from_select(list(table.columns), rows)


@cache
def _look_up(dialect: Dialect) -> sa.Executable:
    begun = handler_transactions
    return sa.union_all(
        sa.select(begun.c.digest, begun.c.lease).where(in_list(begun.c.digest, dialect, plain=True)),
        sa.select(inbox.c.digest, sa.null()).where(in_list(inbox.c.digest, dialect, plain=True)),
    )


@cache
def _confirm() -> sa.Executable:
    given = sa.func.unnest(plain_array(inbox.c.digest.type)).column_valued("given")
    record = sa.select(inbox.c.digest).where(inbox.c.digest == given).correlate_except(inbox).scalar_subquery()
    missing = sa.select(given.label("digest")).where(record.is_(None)).cte("missing")
    begun = handler_transactions.c.digest
    is_recorded = in_list(begun, "postgresql", plain=True) & begun.not_in(sa.select(missing))
    return sa.select(missing).add_cte(sa.delete(handler_transactions).where(is_recorded).cte("forgotten"))


@cache
def _forget(dialect: Dialect) -> sa.Delete:
    table = handler_transactions
    delete = sa.delete(table).where(
        in_list(table.c.digest, dialect, plain=True), table.c.lease == sa.bindparam("token")
    )
    return delete.prefix_with(table.name).with_hint("FORCE INDEX (PRIMARY)") if dialect == "mysql" else delete
