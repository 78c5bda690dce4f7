"""The fence on psycopg, sent together with BEGIN and COMMIT. That saves two round trips in five.

The statements do what `inbox.beginning` and `inbox.completion` do. They go straight to the driver as one text each,
with their values written in. Those are digests, tokens and numbers that Seawall made, and a handler's name, which has
no quote or backslash. So they are also planned afresh: a plan prepared while the queue was empty would scan it all.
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


def fits(connection: sa.Connection) -> bool:
    if connection.dialect.driver != "psycopg":
        return False
    driver: Any = connection.connection.driver_connection
    needs_plain_begin = driver.isolation_level is driver.read_only is driver.deferrable is None
    return needs_plain_begin or bool(driver.pgconn.transaction_status != _IDLE)


def begin(connection: sa.Connection, fence: Fence, limit: float) -> None:
    rows = ", ".join(f"('{digest}', '{job.token}', {job.claimed_at})" for digest, job in fence.jobs.items())
    _send(
        connection,
        f"{postgresql_limits(idle=limit, busy=limit)}; INSERT INTO {_name(connection, handler_transactions)} "
        f"(digest, lease, began_at) VALUES {rows} ON CONFLICT DO NOTHING",
    )


def complete_and_commit(connection: sa.Connection, fence: Fence) -> None:
    """Without the lease, a digest is NULL. That fails the insert, as a record that exists does, and skips COMMIT."""
    jobs = sorted(fence.jobs.items())
    rows = ", ".join(f"('{digest}', '{job.token}', {seq_of(job.rows[0])})" for digest, job in jobs)
    _send(
        connection,
        f"INSERT INTO {_name(connection, inbox)} (digest, handler, marked_at) "
        f"SELECT (SELECT digest FROM {_name(connection, queue)} WHERE seq = head AND lease = token FOR SHARE), "
        f"'{jobs[0][1].stored.first_name}', {POSTGRESQL_NOW} FROM (VALUES {rows}) AS given (digest, token, head); "
        "COMMIT",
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
