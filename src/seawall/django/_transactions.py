"""Runs a handler or a task in `transaction.atomic()`, so that its ORM writes commit with its deduplication record."""

import asyncio
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.db import transaction

from seawall._sql.conflicts import is_conflict
from seawall._sql.statements import Effect, effect_of
from seawall._sql.watching import UNKNOWN, text_of
from seawall._util import clock
from seawall.django import _direct_use, _drivers, _enclosing, _orm, _pools
from seawall.durable._db import checked_cursor
from seawall.durable._db.link import LIFT_MYSQL_LIMITS, Link, mysql_limits, postgresql_limits
from seawall.durable._db.sql import Write, dialect_of
from seawall.durable._worker import psycopg_fence
from seawall.durable._worker.fence import Fence, must_come_first
from seawall.durable._worker.marker import Marker
from seawall.durable.sagas._definition import is_async

_IDLE = 0  # libpq's status of a connection that is in no transaction
# The event loops of the workers that run inside a test, on the test's own connection.
loops_in_tests: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
# Messages that follow each other in one thread count as one request for this long, and so share a connection.
_BURST_SECONDS = 1.0


class _Burst(threading.local):
    ends_at = 0.0


_burst = _Burst()


class AtomicTransaction:
    """A `HandlerTransaction`. `tx` is Django's connection, which the ORM finds by itself.

    Unless it `owns_thread`, it leaves old connections to whoever does: they may have a cursor open. If it
    `has_caller`, as an eager task does, that caller may have a transaction open without any `atomic()`.
    """

    def __init__(self, timeout: float, *, owns_thread: bool = True, has_caller: bool = False) -> None:
        self.beginning = self.was_kept_waiting = False
        self.fence: Fence | None = None
        self.marker: Marker | None = None
        # If this process freezes or loses its network, the server frees the locks after this many seconds.
        self._time_limit, self._owns_thread = math.ceil(timeout + 1), owns_thread
        self._has_caller, self._has_switched_to_autocommit = has_caller, False
        self._link = Link()
        self._block: transaction.Atomic | None = None
        self._outermost = self._needs_write_lock = self._has_limits = self._has_committed = self._is_fenced = False

    def open(self) -> Any:
        self.beginning = True
        connection = self._connection = _enclosing.connection()
        if self._owns_thread and clock.real_now() >= _burst.ends_at:
            close_old_connections()
            _burst.ends_at = clock.real_now() + _BURST_SECONDS if self.fence else 0.0
        direct_use = _direct_use.of(connection)
        connection.ensure_connection()
        driver = connection.connection
        self._link.hold(driver, lambda: connection.connection is driver)
        if pool := getattr(connection, "pool", None):
            self._link.replace_on_abort(partial(_pools.one_larger, pool))
        self._has_switched_to_autocommit = not self._has_caller and use_autocommit()
        # An eager task may run inside its caller's transaction, which is not ours to limit.
        self._outermost = connection.get_autocommit() and not connection.in_atomic_block
        self._begin()
        connection.execute_wrappers.append(self._before_statement)
        direct_use.listeners.append(self._before_direct_statement)
        if not direct_use.sees_driver and (self.fence or self.marker):
            self._before_direct_statement(UNKNOWN)
        self.beginning = False
        return connection

    def execute(self, write: Write) -> int:
        with noting_outages():
            return _enclosing.execute(write)

    def commit(self) -> None:
        self._connection.validate_no_broken_transaction()  # `atomic` would roll back, and say nothing
        if (fence := self.fence) and not (fence.can_be_left_to_settling and self._is_unused()):
            if self._takes_psycopg_fence():
                self._link.check()
                self._send(psycopg_fence.completion_and_commit(fence))
            else:
                fence.check(self.execute(fence.completion()))
            fence.is_recorded = True
        if self.marker and self.marker.was_written:
            self.execute(self.marker.deleting())
        self._link.leave_write_lock()
        self._link.check()
        with noting_outages():
            self._end(None)
        self._has_committed = True

    def close(self) -> None:
        connection = self._connection
        self._link.leave_write_lock()
        try:
            try:
                if self._block is not None:
                    self._end(RuntimeError("rolled back"))
            finally:
                self._link.let_go()  # first, so that a cut either shows below or does nothing
            self._link.check()
            if self._has_limits:
                self._ask(LIFT_MYSQL_LIMITS)
            if self._has_switched_to_autocommit and connection.connection is not None:
                connection.set_autocommit(False)
        except (db.Error, TimeoutError):
            with suppress(db.Error):
                _pools.close_for_good(connection)
        if self._owns_thread and not (self._has_committed and clock.real_now() < _burst.ends_at):
            self.thread_goes_idle()

    @staticmethod
    def thread_goes_idle() -> None:
        _burst.ends_at = 0.0
        close_old_connections()

    def abort(self) -> None:
        self._link.abort()

    def _begin(self) -> None:
        connection, block = self._connection, transaction.atomic(self._connection.alias)
        self._needs_write_lock = self._outermost and connection.vendor == "sqlite"
        with beginning_as(connection, None):
            block.__enter__()
        self._block = block
        self._changes_before, limit = getattr(connection.connection, "total_changes", None), self._time_limit
        if self._outermost and connection.vendor == "postgresql" and not self.fence:  # a fence sets them itself
            self._ask(postgresql_limits(idle=limit, busy=limit))
        elif self._outermost and connection.vendor == "mysql":
            self._has_limits = True
            self._ask(mysql_limits(idle=limit, busy=limit))

    def _before_statement(self, execute: Callable[..., Any], sql: object, values: Any, many: bool, context: Any) -> Any:
        text = text_of(sql, self._connection.connection)
        self._prepare_for(text)
        if self.marker:
            effect = self._effect_of(text)
            self._is_fenced &= Effect.ROLLBACK not in effect  # A savepoint may take the marker with it.
            if effect & Effect.ANY_COMMIT:
                self.execute(self.marker.writing(self._time_limit))
        try:
            result = execute(sql, values, many, context)
        except db.Error as error:
            # The handler may catch the error and go on, and only its later writes would then commit.
            if self._was_rolled_back(error):
                self._connection.needs_rollback = True
            raise
        return self._check_result(context["cursor"], result) if self._connection.vendor == "sqlite" else result

    def _check_result(self, wrapper: Any, result: Any) -> Any:
        with self._connection.wrap_database_errors:
            checked_cursor.check(self._link)
        wrapper.cursor = checked_cursor.CheckedCursor(wrapper.cursor, self._link)
        return result and wrapper.cursor  # sqlite3's `execute` returns its cursor

    def _before_direct_statement(self, sql: str) -> None:
        """Not every commit on the driver can be seen, so the fence or the marker must be there before any write."""
        if self._effect_of(sql) is Effect.ROLLBACK:
            # The next statement begins anew. Without the lock, SQLite would commit each one by itself.
            self._is_fenced = False
            self._needs_write_lock = self._outermost and self._connection.vendor == "sqlite"
            return
        self._prepare_for(sql)
        if self.marker and not self._is_fenced and not must_come_first(sql):
            self._is_fenced = True
            self.execute(self.marker.writing(self._time_limit))

    def _effect_of(self, sql: str) -> Effect:
        return effect_of(sql, dialect_of(self._connection.vendor))

    def _prepare_for(self, sql: str) -> None:
        self._link.check()
        if self._needs_write_lock:
            # SQLite's one lock is taken at the first statement, so a handler that is calling out blocks nobody. It
            # cannot be left to the first write: that fails at once if another has written since the first read.
            self.beginning = True
            driver = self._connection.connection
            # A write on the driver's own connection has taken the lock already, and must not be rolled back.
            if driver.total_changes == self._changes_before or not driver.in_transaction:
                with self._connection.wrap_database_errors:
                    driver.rollback()
                    driver.execute("BEGIN IMMEDIATE")
            self._link.took_write_lock(driver)
            self.beginning = self._needs_write_lock = False
        if (fence := self.fence) and not self._is_fenced and not must_come_first(sql):
            self.beginning = self._is_fenced = fence.has_begun = True
            if self._takes_psycopg_fence():
                self._send(psycopg_fence.beginning(fence, self._time_limit))
            else:
                self.execute(fence.beginning(self._time_limit))
            self.beginning = False

    def _takes_psycopg_fence(self) -> bool:
        """Not inside a test's transaction, which it would commit."""
        connection, driver = self._connection, self._connection.connection
        is_psycopg = driver is not None and _drivers.package_of(connection) == "psycopg"
        return self._outermost and is_psycopg and psycopg_fence.driver_fits(driver) and _orm.may_bypass(connection)

    def _send(self, sql: str) -> None:
        connection = self._connection
        try:
            with noting_outages(), connection.wrap_database_errors:
                psycopg_fence.send(connection.connection, sql)
        except db.Error as error:
            _orm.leave_if_demoted(connection, error)
            raise

    def _was_rolled_back(self, error: db.Error) -> bool:
        """Whether the error has ended the whole transaction. PostgreSQL refuses all further work by itself."""
        connection = self._connection
        if connection.vendor == "sqlite":
            return not connection.connection.in_transaction
        return bool(connection.vendor == "mysql" and is_conflict(error))

    def _is_unused(self) -> bool:
        """Statements on the driver's own connection pass Django by, so the driver is asked. MySQL's cannot say."""
        connection, driver = self._connection, self._connection.connection
        if (self.fence and self.fence.has_begun) or connection.vendor == "mysql":
            return False
        if connection.vendor == "sqlite":
            return bool(driver.total_changes == self._changes_before)
        return bool(driver.info.transaction_status == _IDLE)

    def _end(self, error: Exception | None) -> None:
        block, self._block = self._block, None
        assert block is not None
        with suppress(ValueError):
            self._connection.execute_wrappers.remove(self._before_statement)
            _direct_use.of(self._connection).listeners.remove(self._before_direct_statement)
        block.__exit__(None if error is None else type(error), error, None)

    def _ask(self, sql: str) -> None:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)


@contextmanager
def beginning_as(connection: Any, mode: str | None) -> Iterator[None]:
    """On SQLite, a transaction that is begun in this block has that mode. With None it takes no lock until it must."""
    if connection.vendor != "sqlite":
        yield
        return
    connection.ensure_connection()  # connecting would set the mode again
    usual, connection.transaction_mode = connection.transaction_mode, mode
    try:
        yield
    finally:
        connection.transaction_mode = usual


def close_old_connections() -> None:
    """What Django does around a request, so that `CONN_MAX_AGE` and `CONN_HEALTH_CHECKS` hold in a worker too."""
    _orm.protect_all()
    _direct_use.of(_enclosing.connection())
    for connection in db.connections.all(initialized_only=True):
        connection.queries_log.clear()
        if not connection.in_atomic_block:
            with suppress(db.Error):
                connection.close_if_unusable_or_obsolete()


def use_autocommit() -> bool:
    """With `AUTOCOMMIT` off in the settings, `atomic()` would commit nothing. Returns whether it had to switch.

    Unless the caller switches back, `close_old_connections` drops the connection for differing from the settings.
    """
    connection = _enclosing.connection()
    if connection.settings_dict["AUTOCOMMIT"] or connection.in_atomic_block or connection.get_autocommit():
        return False
    connection.rollback()
    connection.set_autocommit(True)
    return True


def with_fresh_connections(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A worker's threads live long, and would otherwise keep a connection that the server has closed."""

    def run(context: object) -> object:
        close_old_connections()
        try:
            return step(context)
        finally:
            close_old_connections()

    async def async_run(context: object) -> object:
        if asyncio.get_running_loop() in loops_in_tests:
            return await step(context)
        # A thread of its own for the ORM, as a request has.
        async with ThreadSensitiveContext():
            try:
                return await step(context)
            finally:
                await sync_to_async(db.connections.close_all)()

    return async_run if is_async(step) else run


class noting_outages:
    """Has the worker ask whether the database is down, before it holds such an error against the message."""

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, db.OperationalError | db.InterfaceError):
            vars(error)["connection_invalidated"] = True
