"""One row for each caller and key. What it holds must open in every later release.

No statement here takes the queue's lock. Each change names the holder and state that it expects, and is void otherwise.
"""

from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from seawall._util import validation
from seawall.durable._db import schema
from seawall.durable._db.database import Database
from seawall.durable._db.sql import BATCH, Dialect, Now, delete_by_keys, for_keys, in_list, insert_if_new, number

KEEP = timedelta(days=30)
_LONGEST_KEEP = timedelta(days=36500).total_seconds()

# state
RUNNING = "running"
COMMITTED = "committed"  # the handler's transaction has committed a response, and the handler is yet to return
DONE = "done"
UNDONE = "undone"

# effect: what an undo has to reckon with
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
    sa.Column("headers", schema.TEXT),  # JSON: a list of [name, value]
    sa.Column("body", schema.TEXT),  # NULL if it was not kept. In base64, since aiomysql can fail to bind bytes
    sa.Index("seawall_idempotency_keys_expiry", "expires_at"),
)


class Record(NamedTuple):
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

READ = sa.select(*keys.c[Record._fields[:-1]], Now()).where(_THIS)
READ_LATEST = READ.with_for_update()
CHANGE = sa.update(keys).where(_AS_SEEN).values(_TIMES)
TAKE_OVER = CHANGE.where(keys.c.leased_until <= Now())
RENEW = sa.update(keys).where(_HELD, keys.c.state != DONE).values(leased_until=_TIMES["leased_until"])
DELETE = sa.delete(keys).where(_AS_SEEN)


def check_keep(keep: validation.Duration) -> float:
    if (seconds := validation.seconds("keep", keep)) > _LONGEST_KEEP:
        raise ValueError(f"keep must be under 100 years, not {keep!r}")
    return seconds


def read(connection: sa.Connection, digest: str) -> Record | None:
    row = connection.execute(READ, {"this": digest}).first()
    return None if row is None else Record._make(row)


@cache
def insert(dialect: Dialect) -> sa.Insert:
    return insert_if_new(keys, dialect).values(_TIMES)


@cache
def insert_or_lock(dialect: Dialect) -> sa.Insert:
    """Then the row exists, and is this transaction's alone. `INSERT IGNORE` would share its lock, and deadlock."""
    unchanged = {"state": keys.c.state}
    if dialect == "mysql":
        return mysql.insert(keys).values(_TIMES).on_duplicate_key_update(unchanged).inline()
    statement = sqlite.insert(keys) if dialect == "sqlite" else postgresql.insert(keys)
    return statement.values(_TIMES).on_conflict_do_update(index_elements=["digest"], set_=unchanged).inline()


def unlocked(connection: sa.Connection, dialect: Dialect, digests: list[str]) -> set[str]:
    """Those that no open transaction has written. Nobody can take the others over, and to renew them would block."""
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
