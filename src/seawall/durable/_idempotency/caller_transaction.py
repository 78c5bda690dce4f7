"""The application's own transaction, whether it is SQLAlchemy's or a driver's. It stays the application's to end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from seawall.durable._db.sql import Write, refuse_autocommit
from seawall.durable._idempotency import table
from seawall.durable._store import Tx


class Cursor(NamedTuple):
    """Stands for `tx` on a connection that is not SQLAlchemy's: a cursor that takes `%s` marks, as Django's does."""

    cursor: Any
    dialect: str


def write(tx: Tx | Cursor, statement: sa.Insert | sa.Update, parameters: Mapping[str, Any]) -> int:
    return int(_run(tx, statement, parameters).rowcount)


def read(tx: Tx | Cursor, digest: str) -> table.Record | None:
    """The row as it is now, and not as the transaction's snapshot has it."""
    rows = _run(tx, table.READ_LATEST, {"this": digest}).fetchall()
    return table.Record(*rows[0]) if rows else None


def _run(tx: Tx | Cursor, statement: Any, parameters: Mapping[str, Any]) -> Any:
    if isinstance(tx, Cursor):
        tx.cursor.execute(*Write(statement, parameters).for_cursor(tx.dialect))
        return tx.cursor
    if not isinstance(tx, Session | scoped_session | sa.Connection):
        raise TypeError(f"tx must be a Session or Connection, not a {type(tx).__name__}: await acomplete or aundo")
    refuse_autocommit(tx() if isinstance(tx, scoped_session) else tx, statement, "the key")
    return tx.execute(statement, parameters)
