"""The fence of one message on psycopg, sent together with BEGIN and COMMIT. It saves two round trips in five.

The statements do what `inbox.beginning` and `inbox.completion` do. They go straight to the driver as one text each,
with their values written in. Those are digests, tokens and numbers that Seawall made, and a handler's name, which has
no quote or backslash.
"""

from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from seawall._sql.private_names import raise_psycopg_error, send_to_psycopg
from seawall.durable._db.engines import is_read_only
from seawall.durable._db.link import postgresql_limits
from seawall.durable._db.schema import handler_transactions, inbox, queue
from seawall.durable._db.sql import POSTGRESQL_NOW
from seawall.durable._queue.consumer import LostLease
from seawall.durable._queue.rows import seq_of
from seawall.durable._worker.fence import Fence

_IDLE = 0  # libpq's status of a connection that is in no transaction
_NULL_OR_DUPLICATE = ("23502", "23505")


def fits(connection: sa.Connection, fence: Fence) -> bool:
    if connection.dialect.driver != "psycopg" or len(fence.jobs) != 1:
        return False
    driver: Any = connection.connection.driver_connection
    return driver.isolation_level is driver.read_only is driver.deferrable is None  # so a plain BEGIN will do


def begin(connection: sa.Connection, fence: Fence, limit: float) -> None:
    [(digest, job)] = fence.jobs.items()
    _send(
        connection,
        f"{postgresql_limits(idle=limit, busy=limit)}; INSERT INTO {_name(connection, handler_transactions)} "
        f"(digest, lease, began_at) VALUES ('{digest}', '{job.token}', {job.claimed_at}) ON CONFLICT DO NOTHING",
    )


def complete_and_commit(connection: sa.Connection, fence: Fence) -> None:
    """Without the lease, the digest is NULL. That fails the insert, as a record that exists does, and skips COMMIT."""
    [(digest, job)] = fence.jobs.items()
    leased = f"seq = {seq_of(job.rows[0])} AND lease = '{job.token}'"
    _send(
        connection,
        f"INSERT INTO {_name(connection, inbox)} (digest, handler, marked_at) "
        f"VALUES ((SELECT '{digest}' FROM {_name(connection, queue)} WHERE {leased} FOR SHARE), "
        f"'{job.stored.first_name}', {POSTGRESQL_NOW}); COMMIT",
    )


def _send(connection: sa.Connection, sql: str) -> None:
    pooled: Any = connection.connection
    driver = pooled.driver_connection
    if driver.pgconn.transaction_status == _IDLE:
        sql = f"BEGIN; {sql}"
    try:
        if connection.dialect.is_async:
            results = pooled.dbapi_connection.run_async(lambda _: send_to_psycopg(driver, sql))
        else:
            results = send_to_psycopg(driver, sql)
        raise_psycopg_error(driver, results)
    except driver.Error as error:
        if error.sqlstate in _NULL_OR_DUPLICATE and error.diag.table_name == inbox.name:
            raise LostLease from None
        if is_lost := driver.closed or is_read_only(error):
            connection.invalidate(error)
        raise sa.exc.DBAPIError.instance(None, None, error, driver.Error, connection_invalidated=is_lost) from error


def _name(connection: sa.Connection, table: sa.Table) -> str:
    return _quoted(connection.dialect, connection.schema_for_object(table), table.name)


@lru_cache(maxsize=64)
def _quoted(dialect: sa.Dialect, schema: str | None, name: str) -> str:
    return f"{dialect.identifier_preparer.quote_schema(schema)}.{name}" if schema else name
