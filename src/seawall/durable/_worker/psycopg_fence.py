"""The fence on psycopg, sent together with BEGIN and COMMIT. That saves two round trips in five.

The statements do what `inbox.beginning` and `inbox.completion` do. They go straight to the driver as one text each,
with their values written in. Those are digests, tokens and numbers that Seawall made, and a handler's name, which has
no quote or backslash. So they are also planned afresh: a plan prepared while the queue was empty would scan it all.

The first three functions take SQLAlchemy's connection. Django's transactions use the rest, which take the driver's.
"""

from typing import Any

import sqlalchemy as sa

from seawall._sql.private_names import raise_psycopg_error, send_to_psycopg
from seawall.durable._db.engines import is_read_only
from seawall.durable._db.link import postgresql_limits
from seawall.durable._db.schema import handler_transactions, inbox, queue
from seawall.durable._db.sql import POSTGRESQL_NOW, schema_prefix
from seawall.durable._queue.consumer import LostLease
from seawall.durable._queue.rows import seq_of
from seawall.durable._worker.fence import Fence
from seawall.sqlalchemy._private_names import await_

_IDLE = 0  # libpq's status of a connection that is in no transaction
_NULL_OR_DUPLICATE = ("23502", "23505")


def fits(connection: sa.Connection) -> bool:
    return connection.dialect.driver == "psycopg" and driver_fits(connection.connection.driver_connection)


def begin(connection: sa.Connection, fence: Fence, limit: float) -> None:
    _send_on(connection, beginning(fence, limit, schema_prefix(connection, queue)))


def complete_and_commit(connection: sa.Connection, fence: Fence) -> None:
    _send_on(connection, completion_and_commit(fence, schema_prefix(connection, queue)))


def driver_fits(driver: Any) -> bool:
    """Whether this connection of psycopg's can take what `send` sends."""
    needs_plain_begin = driver.isolation_level is driver.read_only is driver.deferrable is None
    return not driver.pgconn.pipeline_status and (needs_plain_begin or driver.pgconn.transaction_status != _IDLE)


def beginning(fence: Fence, limit: float, prefix: str = "") -> str:
    rows = ", ".join(f"('{digest}', '{job.token}', {job.claimed_at})" for digest, job in fence.jobs.items())
    return (
        f"{postgresql_limits(idle=limit, busy=limit)}; INSERT INTO {prefix}{handler_transactions.name} "
        f"(digest, lease, began_at) VALUES {rows} ON CONFLICT DO NOTHING"
    )


def completion_and_commit(fence: Fence, prefix: str = "") -> str:
    """Without the lease, a digest is NULL. That fails the insert, as a record that exists does, and skips COMMIT."""
    jobs = sorted(fence.jobs.items())
    rows = ", ".join(f"('{digest}', '{job.token}', {seq_of(job.rows[0])})" for digest, job in jobs)
    return (
        f"INSERT INTO {prefix}{inbox.name} (digest, handler, marked_at) "
        f"SELECT (SELECT digest FROM {prefix}{queue.name} WHERE seq = head AND lease = token FOR SHARE), "
        f"'{jobs[0][1].stored.first_name}', {POSTGRESQL_NOW} FROM (VALUES {rows}) AS given (digest, token, head); "
        "COMMIT"
    )


def send(driver: Any, sql: str) -> None:
    """Raises `LostLease`, or the driver's own error. An async driver must be called from SQLAlchemy's greenlet."""
    if driver.pgconn.transaction_status == _IDLE:
        sql = f"BEGIN; {sql}"
    try:
        results = send_to_psycopg(driver, sql)
        raise_psycopg_error(driver, results if isinstance(results, list) else await_(results))
    except driver.Error as error:
        if error.sqlstate in _NULL_OR_DUPLICATE and error.diag.table_name == inbox.name:
            raise LostLease from None
        raise


def _send_on(connection: sa.Connection, sql: str) -> None:
    driver: Any = connection.connection.driver_connection
    try:
        send(driver, sql)
    except driver.Error as error:
        if is_lost := driver.closed or is_read_only(error):
            connection.invalidate(error)
        raise sa.exc.DBAPIError.instance(None, None, error, driver.Error, connection_invalidated=is_lost) from error
