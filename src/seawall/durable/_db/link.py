"""Limits how long a transaction can stay open when its socket is dead or its process is frozen.

For a dead socket, `Link` lets another thread abort the connection. For a frozen process, the server is given a time
limit, after which it ends the transaction by itself.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa

from seawall._sql.private_names import abortable, shut_down_socket

LIFT_MYSQL_LIMITS = "SET wait_timeout = @seawall_idle, innodb_lock_wait_timeout = @seawall_busy"
TIME_IS_UP = "the time for this transaction is up, and it was rolled back"
# After an abort, a thread that was waiting for the database has this many seconds to give its connection back itself.
_TIME_TO_WAKE = 0.25
_TIME_TO_END_A_STATEMENT = 0.25

# Entering it gives a pool another connection in place of an aborted one. It is left when the thread lets go of that.
Replacement = Callable[[], contextlib.AbstractContextManager[None]]


class Abandoned(TimeoutError):
    """The time for this transaction is up, and it can no longer commit."""


class Link:
    """The connection that one piece of work holds, which another thread may abort."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._driver: Any = None
        self._sqlite_writer: Any = None
        # A handler may give its connection back to the pool by itself, and from then on it is somebody else's.
        self._is_held: Callable[[], bool] | None = None
        self._replacement: Replacement | None = None
        self._replaced: contextlib.AbstractContextManager[None] | None = None
        self._is_aborted = False
        self.has_rolled_back_sqlite = False  # set just before an abort does so, from its own thread

    def connect(self, engine: sa.Engine) -> sa.Connection:
        self.check()
        connection = engine.connect()
        if self.follow(connection):
            return connection
        connection.close()
        raise Abandoned("the time for this transaction was up before it had a connection")

    def follow(self, connection: sa.Connection) -> bool:
        """Call this again when SQLAlchemy may have reconnected. See `hold`."""
        pooled = connection.connection
        return self.hold(pooled.driver_connection, lambda: pooled.is_valid)

    def hold(self, driver: Any, is_held: Callable[[], bool]) -> bool:
        """An abort cuts the driver's own connection object for as long as `is_held`. False if it has come already."""
        with self._lock:
            if not self._is_aborted:
                self._driver, self._is_held = abortable(driver), is_held
            return not self._is_aborted

    def let_go(self) -> None:
        with self._lock:
            replaced = self._replaced
            self._driver = self._is_held = self._replacement = self._replaced = None
        if replaced is not None:
            replaced.__exit__(None, None, None)

    def replace_on_abort(self, replacement: Replacement | None) -> None:
        """An aborted thread may run on for long, so its place in the pool is freed without it. None takes this back."""
        with self._lock:
            self._replacement = replacement

    def took_write_lock(self, driver: Any) -> None:
        """From now until `leave_write_lock`, an abort rolls this SQLite connection back from another thread.

        At any other time that is unsafe. Touching a connection that waits for a lock freezes the whole process, since
        sqlite3 keeps the GIL meanwhile, and touching one that is being closed crashes it.
        """
        if type(driver).__module__ != "sqlite3":
            return
        with self._lock:
            if self._is_aborted:
                driver.rollback()
            else:
                self._sqlite_writer = driver
        self.check()

    def leave_write_lock(self) -> None:
        """Call this before the transaction is committed, rolled back or begun anew."""
        with self._lock:
            self._sqlite_writer = None

    def check(self) -> None:
        if self._is_aborted:
            raise Abandoned(TIME_IS_UP)

    def release(self, connection: sa.Connection) -> None:
        self.let_go()
        if self._is_aborted and not connection.closed:
            connection.invalidate()
        connection.close()

    def abort(self) -> None:
        """Roll back what is open, and wake the thread that waits on it. This does not block."""
        self._is_aborted = True
        threading.Thread(target=self._shut_down, name="seawall-abort", daemon=True).start()

    def _shut_down(self) -> None:
        self._end_transaction()
        if self._replacement is not None:
            time.sleep(_TIME_TO_WAKE)
            with self._lock:
                if self._replacement is not None and self._is_held and self._is_held() and self._replaced is None:
                    replaced = self._replacement()
                    replaced.__enter__()
                    self._replaced = replaced

    def _end_transaction(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            if not (self._is_held and self._is_held()):
                return
            shut_down_socket(self._driver)
            if self._sqlite_writer is not None:
                self.has_rolled_back_sqlite = True
                _roll_back_sqlite(self._sqlite_writer)


@contextlib.contextmanager
def detached(pooled: sa.PoolProxiedConnection) -> Iterator[None]:
    """The `Replacement` for SQLAlchemy's pools."""
    driver: Any = pooled.dbapi_connection
    pooled.detach()
    yield
    with contextlib.suppress(Exception):  # the pool no longer closes it
        driver.close()


def _roll_back_sqlite(driver: Any) -> None:
    """Only a statement in the way is interrupted: beside a half-read result, an interrupt stops the rollback too."""
    interrupt = threading.Timer(_TIME_TO_END_A_STATEMENT, driver.interrupt)
    interrupt.start()
    try:
        try:
            driver.execute("PRAGMA query_only = ON")  # or its next write would take the lock again
        finally:
            driver.rollback()
    finally:
        interrupt.cancel()
        interrupt.join()  # the connection may be closed next


def postgresql_limits(*, idle: float, busy: float) -> str:
    """`LOCAL` settings end with the transaction, so none leaks through a pool or PgBouncer."""
    return (
        f"SET LOCAL idle_in_transaction_session_timeout = {math.ceil(idle * 1000)}; "
        f"SET LOCAL statement_timeout = {math.ceil(busy * 1000)}"
    )


def postgresql_limits_condition(milliseconds: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """A condition that always holds, and sets both limits as `postgresql_limits` does."""
    idle, busy = (
        sa.func.set_config(sa.literal_column(f"'{name}'"), milliseconds, sa.true()).is_not(None)
        for name in ("idle_in_transaction_session_timeout", "statement_timeout")
    )
    return idle & busy


def mysql_limits(*, idle: float, busy: float) -> str:
    """MySQL has these settings only for the session, so `LIFT_MYSQL_LIMITS` must follow the transaction."""
    return (
        "SET @seawall_idle = @@wait_timeout, @seawall_busy = @@innodb_lock_wait_timeout, "
        f"wait_timeout = {math.ceil(idle)}, innodb_lock_wait_timeout = {math.ceil(busy)}"
    )


def limit_mysql(connection: sa.Connection, *, idle: float, busy: float) -> None:
    connection.exec_driver_sql(mysql_limits(idle=idle, busy=busy))
    connection.info["seawall_limited"] = True


def lift_limits(connection: sa.Connection) -> None:
    """Undo `limit_mysql`, if it was called."""
    if connection.info.pop("seawall_limited", False):
        connection.exec_driver_sql(LIFT_MYSQL_LIMITS)
