"""Reaches under the drivers' DB-API, to abort a connection or cancel its statement from outside.

Every private name of a SQL driver that Seawall uses is in this file. Seawall imports no driver itself, so the names are
checked on each connection that it takes charge of.
"""

import asyncio
import errno
import importlib
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from socket import SHUT_RDWR, SocketType
from typing import Any

from seawall._util.version_checks import require

# By the name of the driver's package.
_PRIVATE_NAMES = {"asyncpg": ["_cancel"], "pymysql": ["_sock", "_read_timeout"], "aiomysql": ["_writer"]}


def abortable(driver: Any) -> Any:
    """Make the driver's own connection object ready to be aborted, and return it. Call this while it is idle."""
    for kind in type(driver).__mro__:
        package = kind.__module__.partition(".")[0]
        require(package, driver, *_PRIVATE_NAMES.get(package, ()))
        # mysqlclient refuses `fileno()` while a statement runs, which is when an abort needs it.
        if package == "MySQLdb" and "fileno" not in vars(driver):
            with suppress(OSError, driver.Error):  # It is closed, and its next statement will say so.
                driver.fileno = _while_same_socket(driver.fileno())
    return driver


def shut_down_socket(driver: Any) -> None:
    """Make whatever waits on a `abortable` connection fail now. Any thread may call this, and it never blocks.

    Closing the connection instead would free what the waiting thread is using, and would not wake it. This does nothing
    for SQLite, which has no socket, or for asyncpg and aiomysql, whose sockets belong to their event loop.
    """
    owner = driver if hasattr(driver, "fileno") else getattr(driver, "_sock", None)
    if owner is not None:
        # A plain socket on the same descriptor, since a TLS socket would discard its state under the reader.
        # `SocketType` is the built-in class, which neither gevent nor a test's mock replaces.
        borrowed = SocketType(fileno=owner.fileno())
        try:
            borrowed.shutdown(SHUT_RDWR)
        finally:
            borrowed.detach()


def abort_aiomysql(driver: Any) -> None:
    driver._writer.transport.abort()


def cancel_asyncpg_statement(driver: Any) -> Awaitable[None]:
    # The public way is to cancel the task, which can leave the connection in a transaction that nobody knows of.
    return driver._cancel(asyncio.get_running_loop().create_future())  # type: ignore[no-any-return]


def set_pymysql_read_timeout(driver: Any, seconds: float | None) -> None:
    driver._read_timeout = seconds


def _while_same_socket(number: int) -> Callable[[], int]:
    """After an error the driver closes its socket, and the number may soon be somebody else's."""
    at_first = os.fstat(number)

    def fileno() -> int:
        if not os.path.samestat(os.fstat(number), at_first):
            raise OSError(errno.EBADF, "the connection's socket is closed")
        return number

    return fileno


def send_to_psycopg(driver: Any, sql: str) -> Any:
    """Run several statements in one round trip, with no BEGIN of the driver's. An async driver returns an awaitable."""
    psycopg, command = _psycopg(), sql.encode() if sql.isascii() else sql.encode(driver.info.encoding)
    if isinstance(driver, psycopg.Connection) and psycopg_waits_in_c():
        return [driver.pgconn.exec_(command)]  # one call gives up the GIL once, where the driver's loop does so often
    driver.pgconn.send_query(command)
    return driver.wait(psycopg.generators.execute(driver.pgconn))


def raise_psycopg_error(driver: Any, results: Any) -> None:
    """For what `send_to_psycopg` gave. The server stops at the first statement that fails."""
    psycopg = _psycopg()
    for result in results:
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            error = psycopg.errors.error_from_result(result, encoding=driver.info.encoding)
            raise error if error.sqlstate else psycopg.OperationalError(str(error))  # libpq has lost the connection


def psycopg_waits_in_c() -> bool:
    """It does unless gevent had patched the process before psycopg was imported, or it has no C part."""
    return bool(_psycopg().waiting.wait.__name__ == "wait_c")


@cache
def _psycopg() -> Any:
    psycopg = importlib.import_module("psycopg")
    require("psycopg", psycopg, "generators", "waiting")
    require("psycopg", psycopg.waiting, "wait")
    require("psycopg", psycopg.generators, "execute")
    require("psycopg", psycopg.errors, "error_from_result")
    return psycopg
