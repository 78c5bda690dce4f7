"""Hands each step of an engine to `ProtectedDatabase`.

The documented methods of this engine's own dialect object are wrapped, and so is its pool. No class and no other engine
is touched. Events would not do: there is none around a commit, a ping or the wait for the pool, and a `do_execute`
listener that runs the statement silences the listeners that the application adds after it.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Engine, Pool, QueuePool, event, exc
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.asyncio import AsyncEngine

from seawall._calls import serving
from seawall._calls.admission import LEAST_SECONDS_TO_FINISH
from seawall._calls.deadline_only import has_own_timeout
from seawall._calls.deadlines import has_time_limit, time_left
from seawall._calls.dependency import Dependency
from seawall._calls.errors import BulkheadFull, SeawallError
from seawall._sql.commits import committing
from seawall._sql.cursors import BoundedCursor
from seawall._sql.database import GRACE_SECONDS, ObservedDatabase, ProtectedDatabase, run_noting_commits
from seawall._sql.drivers import DRIVERS, LONGEST_INTERRUPT_SECONDS, DriverConnection
from seawall._sql.runners import BlockingRunner, TaskRunner
from seawall._sql.statements import effect_of
from seawall._util import clock
from seawall.sqlalchemy import _direct_use, _private_names
from seawall.sqlalchemy._errors import connection_error, own_error, pool_timeout
from seawall.sqlalchemy._pool_gauge import PoolGauge
from seawall.sqlalchemy._private_names import Empty, await_, greenlet_spawn, in_greenlet

AnyEngine = TypeVar("AnyEngine", Engine, AsyncEngine)

_PACKAGES = {"pysqlite": "sqlite3", "psycopg_async": "psycopg", "mysqldb": "MySQLdb"}
_DRIVER_CONNECTION, _END_SETUP = "seawall.driver_connection", "seawall.end_setup"

# By dialect, which an engine shares with the copies that `execution_options()` makes.
_dependencies: WeakKeyDictionary[Dialect, Dependency] = WeakKeyDictionary()


def protect(engine: AnyEngine, dependency: Dependency) -> AnyEngine:
    """Bound the engine's connecting, pool waits, statements and commits by `dependency`. Returns the same engine."""
    inner = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
    if not isinstance(inner, Engine):
        raise TypeError(f"protect takes an Engine or an AsyncEngine, not a {type(engine).__name__}")
    if not isinstance(dependency, Dependency):
        raise TypeError(f"protect needs a seawall.Dependency after the engine, not a {type(dependency).__name__}")
    kind = DRIVERS.get(_PACKAGES.get(inner.driver, inner.driver))
    if kind is None:
        raise ValueError(
            f"Seawall cannot stop a statement of the driver {inner.driver}: use one of {', '.join(DRIVERS)}"
        )
    if (earlier := _dependencies.get(inner.dialect)) is None:
        _dependencies[inner.dialect] = dependency
        hooks_type = _ObservedHooks if dependency.settings.observe_only else _Hooks
        hooks_type(inner, dependency, kind).install(inner)
    elif earlier is not dependency:
        raise ValueError(f"this engine is under the dependency {earlier.name!r} already")
    return engine


def dependency_of(engine: Engine | AsyncEngine) -> Dependency | None:
    return _dependencies.get(engine.dialect)


def _streams(context: Any) -> bool:
    """Whether the statement's rows stay on the server until they are fetched."""
    dialect = context.dialect
    by_default = dialect.server_side_cursors and not context.is_crud
    return bool(dialect.supports_server_side_cursors and context.execution_options.get("stream_results", by_default))


def _info_of(proxy: Any) -> dict[str, Any]:
    """What is kept with a pooled connection. During an engine's first queries, only its record has it."""
    return (_private_names.record_of(proxy) or proxy).info  # type: ignore[no-any-return]


def _commit_two_phase(commit: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with committing():
        commit(*args, **kwargs)


class _Hooks:
    _database_type = ProtectedDatabase

    def __init__(self, engine: Engine, dependency: Dependency, kind: type[DriverConnection]) -> None:
        self._is_async = engine.dialect.is_async
        runner = TaskRunner(greenlet_spawn, await_) if self._is_async else BlockingRunner()
        self._database = self._database_type(dependency, runner, own_error, exc.PendingRollbackError, connection_error)
        self._kind = kind
        self._needs_deadline = not has_own_timeout(dependency)
        self._create = _private_names.connect_function(engine.pool)
        self._plain_rollback = engine.dialect.do_rollback

    def install(self, engine: Engine) -> None:
        hooks: dict[str, Callable[..., Any]] = {
            "do_execute": self._execute,
            "do_executemany": self._execute,
            "do_execute_no_params": self._execute,
            "do_commit": self._commit,
            "do_commit_twophase": _commit_two_phase,
            "do_rollback": self._rollback,
            "do_ping": self._ping,
        }
        if not self._kind.embedded:
            hooks |= {"get_isolation_level": self._housekeeping, "set_isolation_level": self._housekeeping}
            hooks["connect"] = self._driver_connect
            _private_names.replace_connect_function(engine.pool, self._connect)
        for name, hook in hooks.items():
            setattr(engine.dialect, name, functools.partial(hook, getattr(engine.dialect, name)))
        self._bound_pool_wait(engine.pool)
        event.listen(engine, "handle_error", self._keep_or_discard)
        event.listen(engine, "checkout", self._checked_out)

    def _is_left_alone(self, driver_connection: DriverConnection | None = None) -> bool:
        """Under a dependency with no timeout of its own, work that has no deadline runs as it would without Seawall.

        That may be a migration. After a timeout, steps are protected until the transaction rolls back.
        """
        if not self._needs_deadline or has_time_limit():
            return False
        if driver_connection is not None:
            if driver_connection.failed or driver_connection.undone:
                return False
            driver_connection.forget_transaction_state()
        return True

    def _bound_pool_wait(self, pool: Pool) -> Pool:
        if isinstance(pool, QueuePool):
            # `dispose()` makes a new pool. A listener for it would make the engine look for listeners at every step.
            recreate = pool.recreate
            pool.recreate = lambda: self._bound_pool_wait(recreate())  # type: ignore[method-assign,assignment,return-value]
            queue = _private_names.idle_connections(pool)
            gauge = PoolGauge(self._database.dependency.name, pool)
            queue.get = functools.partial(self._take_from_pool, gauge, queue.get)
        return pool

    def _take_from_pool(
        self, gauge: PoolGauge, get: Callable[..., Any], block: bool = True, timeout: float | None = None
    ) -> Any:
        if not block:
            return get(block, timeout)
        # This wait takes no slot of the bulkhead: those who have the connections need the slots to get done.
        seconds = self._database.seconds_left()
        if timeout is not None and timeout <= seconds:
            return gauge.wait(get, block, timeout)
        return gauge.wait(self._wait_for_pool, get, timeout, seconds)

    def _wait_for_pool(self, get: Callable[..., Any], pool_seconds: float | None, seconds: float) -> Any:
        with suppress(Empty):
            return get(True, seconds)
        self._database.no_free_connection(seconds, pool_timeout)

    def _connect(self, connection_record: Any = None) -> Any:
        if self._is_left_alone():
            return self._create(connection_record)
        connection = self._database.connect(lambda: self._create(connection_record))
        if connection_record is not None:
            self._limit_setup(connection, connection_record)
        return connection

    def _limit_setup(self, connection: Any, record: Any) -> None:
        """The "connect" listeners, SQLAlchemy's and the user's, talk to the driver directly."""
        driver_connection = record.info[_DRIVER_CONNECTION] = self._new_driver_connection(connection, record)
        left, most = time_left(), self._database.dependency.total_timeout
        seconds = max(most if left is None else min(left, most), LEAST_SECONDS_TO_FINISH) + GRACE_SECONDS
        record.info[_END_SETUP] = self._database.runner.later(seconds, driver_connection.abort)

    def _driver_connect(self, connect: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
        self._database.hosts.arrange(arguments)
        if self._is_async:
            return connect(*args, **arguments)
        seconds = max(self._database.dependency.timeout, LONGEST_INTERRUPT_SECONDS)
        lift_limit = self._kind.limit_connecting(arguments, seconds)
        connection = connect(*args, **arguments)
        lift_limit(connection)
        return connection

    def _checked_out(self, connection: Any, record: Any, proxy: Any) -> None:
        if end_setup := record.info.pop(_END_SETUP, None):
            end_setup()
        if (
            (driver_connection := record.info.get(_DRIVER_CONNECTION))
            and driver_connection.connection is connection
            and driver_connection.lost
        ):
            raise exc.DisconnectionError("the connection was given up after a timeout")
        self._watch_commits(proxy)

    def _watch_commits(self, proxy: Any) -> None:
        self._driver_connection(proxy).remember_transaction_state()
        _direct_use.watch(proxy)

    def _execute(self, execute: Callable[..., None], cursor: Any, sql: str, *args: Any, **kwargs: Any) -> None:
        context = kwargs.get("context") or args[-1]
        driver_connection = self._driver_connection(context.root_connection.connection)
        if self._is_left_alone(driver_connection):
            unbounded = functools.partial(execute, cursor, sql, *args, **kwargs)
            if serving.current.get() is None:
                driver_connection.has_written = True  # A request may yet make the commit.
                unbounded()
            else:  # A write in a `detached()` block is still the request's effect.
                run_noting_commits(driver_connection, effect_of(sql, self._kind.dialect), unbounded)
            return

        def work() -> None:
            execute(cursor, sql, *args, **kwargs)
            self._limit_fetches(cursor, context, driver_connection)

        self._database.execute(driver_connection, sql, work)

    def _limit_fetches(self, cursor: Any, context: Any, driver_connection: DriverConnection) -> None:
        """SQLite and a server-side cursor do their work as the rows are read."""
        is_lazy = driver_connection.embedded and not self._is_async and not context.is_crud and cursor.description
        if context.cursor is cursor and (is_lazy or _streams(context)):
            context.cursor = BoundedCursor(cursor, self._database, driver_connection)
            if is_lazy:
                context.cursor.read()

    def _commit(self, commit: Callable[[Any], None], proxy: Any) -> None:
        driver_connection, is_sent = self._driver_connection(proxy), False
        if self._is_left_alone(driver_connection):
            with committing(has_written=driver_connection.has_written):
                commit(proxy)
            driver_connection.has_written = False
            return

        def work() -> None:
            nonlocal is_sent
            is_sent = True
            commit(proxy)

        try:
            self._database.commit(driver_connection, work)
        except Exception:
            # SQLAlchemy takes a failed commit for the end of the transaction, but these leave it open.
            if not is_sent or self._stays_open_after_failed_commit():
                self._rollback(self._plain_rollback, proxy)
            raise

    def _stays_open_after_failed_commit(self) -> bool:
        return self._kind.embedded

    def _rollback(self, rollback: Callable[[Any], None], proxy: Any) -> None:
        self._database.rollback(self._driver_connection(proxy), lambda: rollback(proxy))

    def _ping(self, ping: Callable[[Any], bool], connection: Any) -> bool:
        try:
            return bool(self._housekeeping(ping, connection))
        except SeawallError:
            return False

    def _housekeeping(self, step: Callable[..., Any], connection: Any, *args: Any) -> Any:
        if self._is_async and not in_greenlet():
            return step(connection, *args)
        return self._database.finish(
            self._driver_connection(connection), lambda: step(connection, *args), prepare=False
        )

    def _keep_or_discard(self, context: ExceptionContext) -> None:
        connection = context.connection
        if connection is None or connection.closed or connection.invalidated:
            return
        driver_connection = _info_of(connection.connection).get(_DRIVER_CONNECTION)
        if driver_connection and driver_connection.lost:
            # One slow statement is no reason to reconnect the whole pool.
            context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
        elif driver_connection and self._is_demoted(driver_connection, context.original_exception):
            # Every pooled connection leads to the old primary. New ones look its name up again.
            context.is_disconnect = context.invalidate_pool_on_disconnect = True
        elif isinstance(context.original_exception, SeawallError):
            # SQLAlchemy assumes that any TimeoutError has left the connection in the middle of a reply.
            context.is_disconnect = False

    def _is_demoted(self, driver_connection: DriverConnection, error: BaseException) -> bool:
        return driver_connection.is_demoted(error)

    def _driver_connection(self, proxy: Any) -> DriverConnection:
        """The one that is kept with a pooled connection, or a temporary one for a bare connection."""
        connection = _direct_use.connection_of(proxy)
        if connection is proxy:
            return self._new_driver_connection(connection, None)
        info = _info_of(proxy)
        driver_connection: DriverConnection | None = info.get(_DRIVER_CONNECTION)
        if driver_connection is None or driver_connection.connection is not connection:
            record = _private_names.record_of(proxy)
            driver_connection = info[_DRIVER_CONNECTION] = self._new_driver_connection(connection, record)
        return driver_connection

    def _new_driver_connection(self, connection: Any, record: Any) -> DriverConnection:
        driver = connection.driver_connection if self._is_async else connection
        return self._kind(connection, functools.partial(self._create, record), driver=driver, wait=await_)


class _ObservedHooks(_Hooks):
    """In observe-only mode, every step is counted, and the engine keeps its own limits and connections."""

    _database_type = ObservedDatabase

    def _is_left_alone(self, driver_connection: DriverConnection | None = None) -> bool:
        return False

    def _wait_for_pool(self, get: Callable[..., Any], pool_seconds: float | None, seconds: float) -> Any:
        began = clock.real_now()
        try:
            return get(True, pool_seconds)
        finally:
            if clock.real_now() - began > seconds:
                self._database.dependency._state.would("refuse", BulkheadFull.reason)

    def _driver_connect(self, connect: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
        return connect(*args, **arguments)

    def _limit_setup(self, connection: Any, record: Any) -> None:
        pass

    def _watch_commits(self, proxy: Any) -> None:
        pass

    def _limit_fetches(self, cursor: Any, context: Any, driver_connection: DriverConnection) -> None:
        pass

    def _stays_open_after_failed_commit(self) -> bool:
        return False

    def _is_demoted(self, driver_connection: DriverConnection, error: BaseException) -> bool:
        return False
