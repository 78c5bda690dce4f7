"""The table of keys, with one row for each caller and key, and its statements. Rows must open in every later release.

No statement takes the queue's lock. Each change names the holder and state that it expects, and otherwise does nothing.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.orm import Session, scoped_session

from seawall._util import validation
from seawall.durable._db import schema
from seawall.durable._db.database import Database
from seawall.durable._db.sql import (
    BATCH,
    Dialect,
    Now,
    Write,
    delete_by_keys,
    for_keys,
    in_list,
    insert_if_new,
    number,
    refuse_autocommit,
)

KEEP = timedelta(days=30)
_LONGEST_KEEP = timedelta(days=36500).total_seconds()

# state
RUNNING = "running"
COMMITTED = "committed"  # the handler's transaction has committed a response, and the handler is yet to return
DONE = "done"
UNDONE = "undone"

# effect: whether the request has changed anything. While it runs, this is what holds if its process dies.
NONE = "none"
APPLIED = "applied"
UNKNOWN = "unknown"

keys = schema.table(
    "idempotency_keys",
    sa.Column("digest", sa.String(64), primary_key=True),  # of the caller and the key, which may both be secret
    sa.Column("fingerprint", sa.String(64)),  # of the request, if one has come
    sa.Column("state", sa.String(16), nullable=False),
    sa.Column("effect", sa.String(16), nullable=False),
    sa.Column("holder", sa.String(32), nullable=False),
    sa.Column("leased_until", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.BigInteger, nullable=False),
    sa.Column("status", sa.Integer),
    sa.Column("headers", schema.TEXT),  # a JSON list of [name, value], encoded by `responses.py`
    sa.Column("body", schema.TEXT),  # NULL if it was not kept. It is text, since aiomysql can fail to bind bytes
    sa.Index("seawall_idempotency_keys_expiry", "expires_at"),
)


class KeyRecord(NamedTuple):
    fingerprint: str | None
    state: str
    effect: str
    holder: str
    leased_until: int
    expires_at: int
    status: int | None
    headers: str | None
    body: str | None
    now: int

    @property
    def is_leased(self) -> bool:
        return self.state in (RUNNING, COMMITTED) and self.leased_until > self.now

    @property
    def has_expired(self) -> bool:
        return self.expires_at <= self.now and not self.is_leased


# The parameters `lease` and `keep` are milliseconds from now.
_TIMES: dict[str, Any] = {"leased_until": Now() + number("lease"), "expires_at": Now() + number("keep")}
_THIS = keys.c.digest == sa.bindparam("this")
_HELD = _THIS & (keys.c.holder == sa.bindparam("held_by"))
_AS_SEEN = _HELD & (keys.c.state == sa.bindparam("seen_state"))
_EXPIRED = (keys.c.expires_at <= Now()) & (keys.c.leased_until <= Now())

READ = sa.select(*keys.c[KeyRecord._fields[:-1]], Now()).where(_THIS)
READ_LATEST = READ.with_for_update()
READ_UNLESS_LOCKED = READ.with_for_update(skip_locked=True)
CHANGE = sa.update(keys).where(_AS_SEEN).values(_TIMES)
TAKE_OVER = CHANGE.where(keys.c.leased_until <= Now())
RENEW = sa.update(keys).where(_HELD, keys.c.state != DONE).values(leased_until=_TIMES["leased_until"])
DELETE = sa.delete(keys).where(_AS_SEEN)


def check_keep(keep: validation.Duration) -> float:
    if (seconds := validation.seconds("keep", keep)) > _LONGEST_KEEP:
        raise ValueError(f"keep must be under 100 years, not {keep!r}")
    return seconds


def read(connection: sa.Connection, digest: str, *, unless_locked: bool = False) -> KeyRecord | None:
    row = connection.execute(READ_UNLESS_LOCKED if unless_locked else READ, {"this": digest}).first()
    return None if row is None else KeyRecord._make(row)


@cache
def insert(dialect: Dialect) -> sa.Insert:
    return insert_if_new(keys, dialect).values(_TIMES)


@cache
def insert_or_lock(dialect: Dialect) -> sa.Insert:
    """Insert the row if it is missing, and lock it either way. `INSERT IGNORE` takes a shared lock, and deadlocks."""
    unchanged = {"state": keys.c.state}
    if dialect == "mysql":
        return mysql.insert(keys).values(_TIMES).on_duplicate_key_update(unchanged).inline()
    statement = sqlite.insert(keys) if dialect == "sqlite" else postgresql.insert(keys)
    return statement.values(_TIMES).on_conflict_do_update(index_elements=["digest"], set_=unchanged).inline()


def unlocked(connection: sa.Connection, dialect: Dialect, digests: list[str]) -> set[str]:
    """The digests whose rows are not locked. A locked row needs no renewal, and renewing it would block."""
    free = sa.select(keys.c.digest).where(in_list(keys.c.digest, dialect)).with_for_update(skip_locked=True)
    return {digest for (digest,) in for_keys(connection, free, digests)}


def purge(database: Database) -> int:
    """Delete the expired keys, a batch to a transaction, and return how many."""
    oldest = sa.select(keys.c.digest).where(_EXPIRED).order_by(keys.c.expires_at).limit(BATCH)
    delete = delete_by_keys(keys, database.dialect).where(_EXPIRED)  # one may have been claimed anew in between
    total = 0
    while True:
        with database.open("read") as connection:
            digests = connection.scalars(oldest).all()
            total += connection.execute(delete, {"listed": digests}).rowcount if digests else 0
        if len(digests) < BATCH:
            return total


class Cursor(NamedTuple):
    """Stands for `tx` on a connection that is not SQLAlchemy's: a cursor with `%s` placeholders, as in Django."""

    cursor: Any
    dialect: str


# The application's own transaction. Seawall writes in it, and the application commits it.
CallerTx = Session | scoped_session[Any] | sa.Connection | Cursor


def write_in(tx: CallerTx, statement: sa.Insert | sa.Update, parameters: Mapping[str, Any]) -> int:
    return int(_run_in(tx, statement, parameters).rowcount)


def read_in(tx: CallerTx, digest: str) -> KeyRecord | None:
    """The row as it is now, and not as the transaction's snapshot has it."""
    rows = _run_in(tx, READ_LATEST, {"this": digest}).fetchall()
    return KeyRecord(*rows[0]) if rows else None


def keep_from_committing(tx: CallerTx, error: Exception) -> None:
    """For an error that the application may catch, although its transaction must not commit. Its commit raises it."""
    if isinstance(tx, Cursor):
        return _roll_back_django_blocks(tx.cursor.db) if hasattr(tx.cursor, "db") else _refuse_writes(tx)
    connection = refuse_autocommit(tx() if isinstance(tx, scoped_session) else tx, CHANGE, "the key")
    doomed = connection.get_transaction()

    def refuse(_: sa.Connection) -> None:
        if connection.get_transaction() is doomed:
            connection.dialect.do_rollback(connection.connection)  # SQLAlchemy takes a failed commit for a rollback.
            raise error

    sa.event.listen(connection, "commit", refuse)


def _roll_back_django_blocks(connection: Any) -> None:
    """A block that has lost its savepoint leaves the rollback to the one around it. A `TestCase`'s own are spared."""
    blocks = sum(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
    for inner in range(1, blocks):
        connection.savepoint_ids[-inner] = None
    connection.needs_rollback = True


def _refuse_writes(tx: Cursor) -> None:
    """A bare cursor's commit cannot be stopped. So its transaction is replaced by one that cannot write."""
    # In autocommit the savepoint fails, which is right: nobody would end the new transaction.
    with suppress(Exception):
        for sql in ("SAVEPOINT seawall_key", "RELEASE SAVEPOINT seawall_key", "ROLLBACK"):
            tx.cursor.execute(sql)
        tx.cursor.execute("START TRANSACTION READ ONLY")  # SQLite has no such thing.


def _run_in(tx: CallerTx, statement: Any, parameters: Mapping[str, Any]) -> Any:
    if isinstance(tx, Cursor):
        tx.cursor.execute(*Write(statement, parameters).for_cursor(tx.dialect))
        return tx.cursor
    if not isinstance(tx, Session | scoped_session | sa.Connection):
        raise TypeError(f"tx must be a Session or Connection, not a {type(tx).__name__}: await acomplete or aundo")
    refuse_autocommit(tx() if isinstance(tx, scoped_session) else tx, statement, "the key")
    return tx.execute(statement, parameters)
