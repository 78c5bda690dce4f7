"""Hands each step of a Django connection to `ProtectedDatabase`, while there is a deadline.

Without one nothing changes, so a migration or a management command takes as long as it needs. Once a request has
committed, its deadline is lifted and each step gets the request's whole timeout.

Django has a hook around statements alone. The other steps are wrapped on each connection's own object; no class is
touched.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from django import db
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db.transaction import TransactionManagementError

from seawall._calls import serving, trail
from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.deadline_only import DeadlineOnlyDependency
from seawall._calls.deadlines import detached, has_time_limit
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_sync
from seawall._sql.adapters import SqlAdapter
from seawall._sql.commits import note_commit
from seawall._sql.cursors import BoundedCursor
from seawall._sql.database import ObservedDatabase, ProtectedDatabase
from seawall._sql.drivers import LONGEST_INTERRUPT_SECONDS, DriverConnection
from seawall._sql.runners import BlockingRunner
from seawall._sql.statements import Effect, effect_of
from seawall._sql.watching import text_of
from seawall.django import _conf, _direct_use, _drivers, _private_names

R = TypeVar("R")

# Ours are Django's too, so that `except OperationalError` and the rollback in `atomic()` keep working.
_ERRORS = ClientErrors(timeout=db.OperationalError, connection=db.OperationalError)


@functools.cache
def dependencies() -> dict[str, Dependency]:
    """By the alias of each database that is protected."""
    given = _conf.get("DATABASES", {})
    if not isinstance(given, Mapping) or not all(isinstance(each, Dependency | None) for each in given.values()):
        raise ImproperlyConfigured("SEAWALL['DATABASES'] must give each alias a seawall.Dependency, or None")
    for alias in given:
        _conf.check_known(alias, list(db.connections), "SEAWALL['DATABASES'] names the unknown database")
    observing = _conf.observes_only()
    found = {
        alias: given[alias] if alias in given else _default_dependency(alias, observing) for alias in db.connections
    }
    return {alias: dependency for alias, dependency in found.items() if dependency is not None}


def name_of(alias: str) -> str:
    return "database" if alias == db.DEFAULT_DB_ALIAS else f"database-{alias}"


@functools.cache
def _default_dependency(alias: str, observe_only: bool) -> Dependency:
    # It needs no bulkhead: a thread has one connection, so the server's threads limit the calls.
    return DeadlineOnlyDependency(name_of(alias), observe_only=observe_only)


def protect_all(**signal: Any) -> None:
    """This thread's connections, before they are opened, so that connecting is bounded too."""
    for alias in dependencies():
        protect(db.connections[alias])


def protect(connection: Any, **signal: Any) -> None:
    if "_seawall_hooks" not in vars(connection) and connection.alias in dependencies():
        kind = _drivers.driver_connection_class(connection)
        dependency = dependencies()[connection.alias]
        connection._seawall_hooks = kind and _hooks_type(dependency)(connection, dependency, kind)


def _hooks_type(dependency: Dependency) -> type["_Hooks"]:
    if not dependency.settings.observe_only:
        return _Hooks
    return _ObservedHooks if apps.is_installed("seawall.django") else _HiddenHooks


def may_bypass(connection: Any) -> bool:
    """Whether Seawall's own SQL may go straight to the driver. After a timeout, it must be refused like any other."""
    hooks = vars(connection).get("_seawall_hooks")
    return not (hooks and hooks._driver_connection and hooks._driver_connection.failed)


def leave_if_demoted(connection: Any, error: db.Error) -> None:
    """For the error of a statement that went straight to the driver."""
    if (hooks := vars(connection).get("_seawall_hooks")) and hooks._bounded_connection():
        hooks._leave_if_demoted(error)


@functools.lru_cache(maxsize=64)
def _database_of(dependency: Dependency, database_type: type[ProtectedDatabase]) -> ProtectedDatabase:
    return database_type(dependency, BlockingRunner(), _ERRORS.blend, TransactionManagementError, _ERRORS.wrap)


class _Hooks:
    _database_type = ProtectedDatabase

    def __init__(self, connection: Any, dependency: Dependency, kind: type[DriverConnection]) -> None:
        self._connection, self._database, self._kind = connection, _database_of(dependency, self._database_type), kind
        self._driver_connection: DriverConnection | None = None
        # The open transaction has a write that `ProtectedDatabase` did not run.
        self._has_written = False
        _direct_use.of(connection).listeners.append(self._before_unbounded_statement)
        self._plain_open = connection.get_new_connection
        hooks: dict[str, Callable[..., Any]] = {
            _private_names.COMMIT: self._commit,
            _private_names.ROLLBACK: self._rollback,
        }
        if not kind.embedded:
            hooks |= {"connect": self._connect, "get_new_connection": self._open, "is_usable": self._ping}
            hooks |= {"init_connection_state": self._maintenance, _private_names.SET_AUTOCOMMIT: self._maintenance}
        for name, hook in hooks.items():
            _private_names.wrap_method(connection, name, hook)
        # First, because `execute_wrapper()` takes the last one off when its block ends.
        connection.execute_wrappers.insert(0, self._execute)

    def _bounded_connection(self) -> DriverConnection | None:
        """None if the step runs unprotected. After a timeout, steps are protected until the transaction rolls back."""
        driver, driver_connection = self._connection.connection, self._driver_connection
        if driver is None:
            return None
        if driver_connection is None or driver_connection.connection is not driver:
            driver_connection = self._driver_connection = self._kind(driver, self._open_another)
        if driver_connection.failed or driver_connection.undone or driver_connection.lost or has_time_limit():
            return driver_connection
        driver_connection.forget_transaction_state()
        return None

    def _as_django_expects(
        self, driver_connection: DriverConnection, step: Callable[..., R], *arguments: Any, is_query: bool = False
    ) -> R:
        """Run a step. Its errors become Django's, and a connection that was lost is discarded."""
        try:
            return step(*arguments)
        except Exception:
            with self._connection.wrap_database_errors:
                raise
        finally:
            if driver_connection.lost and not (is_query and self._keeps_lost_connection()):
                self._discard()

    def _keeps_lost_connection(self) -> bool:
        """A transaction that `atomic()` did not begin keeps a lost connection until it rolls back.

        Otherwise Django would connect again, and commit the rest of the transaction without its beginning.
        """
        connection = self._connection
        return not (connection.autocommit or (connection.in_atomic_block and connection.commit_on_exit))

    def _discard(self) -> None:
        with suppress(db.Error):
            self._connection.close()

    def _with_drivers_errors(self, step: Callable[..., R], *arguments: Any) -> R:
        """Django's errors drop the codes by which a timeout, a lock and a conflict are told apart."""
        try:
            return step(*arguments)
        except db.Error as error:
            if isinstance(error, SeawallError) or not isinstance(error.__cause__, self._connection.Database.Error):
                raise
            cause: BaseException = error.__cause__
        raise cause

    def _execute(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
        try:
            return self._run_statement(execute, sql, params, many, context)
        except db.Error as error:
            self._leave_if_demoted(error)
            if self._connection.connection is None or self._connection.closed_in_transaction:
                # The ORM closes the cursor next, and mysqlclient's own error would then replace this one.
                with suppress(self._connection.Database.Error):
                    context["cursor"].close()
            raise

    def _leave_if_demoted(self, error: db.Error) -> None:
        """Django would keep the connection, since it still answers. The next one looks the primary's name up again."""
        if not ((driver_connection := self._driver_connection) and driver_connection.is_demoted(error)):
            return
        with suppress(self._connection.Database.Error):
            driver_connection.connection.close()  # or a pool would take it back
        self._discard()
        if drain := getattr(getattr(self._connection, "pool", None), "drain", None):  # psycopg-pool 3.3 and later
            drain()

    def _run_statement(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
        wrapper = context["cursor"]
        cursor = wrapper.cursor = wrapper.cursor.plain if isinstance(wrapper.cursor, _Rows) else wrapper.cursor
        text = text_of(sql, cursor)
        if (driver_connection := self._bounded_connection()) is None:
            self._before_unbounded_statement(text)
            return execute(sql, params, many, context)

        def work() -> Any:
            result = self._with_drivers_errors(execute, sql, params, many, context)
            if not self._needs_bounded_fetches(cursor):
                return result
            rows = wrapper.cursor = _Rows(cursor, self._database, driver_connection, self._as_django_expects)
            if driver_connection.embedded:
                # A write with RETURNING holds its lock until its last row is read.
                rows.read() if text.lstrip()[:6].upper() == "SELECT" else rows.read(None)
            return rows

        step = self._database.execute
        return self._as_django_expects(driver_connection, step, driver_connection, text, work, is_query=True)

    def _needs_bounded_fetches(self, cursor: Any) -> bool:
        """SQLite's cursor and a named one on PostgreSQL do their work as the rows are read."""
        return bool(cursor.description if self._kind.embedded else getattr(cursor, "name", None))

    def _before_unbounded_statement(self, sql: str) -> None:
        """One in a `detached()` block, or on the driver itself, has no deadline. It is still the request's effect."""
        if trail.current.get() is None:
            return
        effect = effect_of(sql, self._kind.dialect)
        if effect & Effect.ANY_COMMIT or (Effect.WRITE in effect and not self._connection.in_atomic_block):
            note_commit()
        elif Effect.WRITE in effect:
            self._has_written = True

    def _take_has_written(self) -> bool:
        """Call at the end of a transaction."""
        has_written, self._has_written = self._has_written, False
        if (driver_connection := self._driver_connection) is not None:
            has_written, driver_connection.has_written = has_written or driver_connection.has_written, False
        return has_written

    def _commit(self, commit: Callable[[], None]) -> None:
        has_written = self._take_has_written()
        if (driver_connection := self._bounded_connection()) is None:
            if has_written:
                trail.record_write()
            with serving.writing():
                return commit()
        driver_connection.has_written = has_written
        work = functools.partial(self._with_drivers_errors, commit)
        self._as_django_expects(driver_connection, self._database.commit, driver_connection, work)

    def _rollback(self, rollback: Callable[[], None]) -> None:
        self._take_has_written()
        if (driver_connection := self._bounded_connection()) is None:
            return rollback()
        self._as_django_expects(driver_connection, self._database.rollback, driver_connection, rollback)

    def _maintenance(self, step: Callable[..., R], *arguments: Any) -> R:
        if (driver_connection := self._bounded_connection()) is None:
            return step(*arguments)

        def work() -> R:
            with detached():  # its statements are not calls of their own, since none of them may be refused
                return self._with_drivers_errors(step, *arguments)

        def finish() -> R:
            try:
                return self._database.finish(driver_connection, work, prepare=False)
            except self._connection.Database.Error as error:
                self._count_as_failed_call(error)
                raise

        return self._as_django_expects(driver_connection, finish)

    def _count_as_failed_call(self, error: Exception) -> None:
        """The dependency then judges the error, so that a lost connection gets the same answer as in a query."""

        def fail() -> None:
            raise error

        adapter = SqlAdapter(self._database.dependency, _ERRORS.blend, "setting the connection up", _ERRORS.wrap)
        adapter.is_never_refused = True
        execute_sync(adapter, fail)()

    def _ping(self, is_usable: Callable[[], bool]) -> bool:
        try:
            return self._maintenance(is_usable)
        except db.Error:
            return False

    def _connect(self, connect: Callable[[], None]) -> None:
        self._driver_connection = None  # a pool may hand back the same connection, rolled back
        try:
            connect()
        except db.Error:
            self._discard()  # Django would keep a connection that is half set up
            raise

    def _open(self, open_plainly: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
        if not has_time_limit():
            return open_plainly(arguments)
        if getattr(self._connection, "pool", None):
            return self._take_from_pool()
        seconds = max(self._database.seconds_left(), LONGEST_INTERRUPT_SECONDS)
        return self._database.connect(lambda: self._open_within(seconds, dict(arguments)))

    def _open_another(self) -> Any:
        return self._open_within(LONGEST_INTERRUPT_SECONDS, self._connection.get_connection_params())

    def _open_within(self, seconds: float, arguments: dict[str, Any]) -> Any:
        self._database.hosts.arrange(arguments)
        lift_limit = self._kind.limit_connecting(arguments, seconds)
        driver = self._plain_open(arguments)
        lift_limit(driver)
        return driver

    def _take_from_pool(self) -> Any:
        """As Django does, which has no way to shorten the wait."""
        from psycopg import IsolationLevel
        from psycopg_pool import PoolTimeout

        connection, pool = self._connection, self._connection.pool
        level = connection.settings_dict["OPTIONS"].get("isolation_level")
        connection.isolation_level = IsolationLevel(level or IsolationLevel.READ_COMMITTED)
        seconds = min(self._database.seconds_left(), pool.timeout)
        pool.open()
        with suppress(PoolTimeout):
            driver = pool.getconn(seconds)
            if level is not None:
                driver.isolation_level = connection.isolation_level
            return driver
        self._database.no_free_connection(seconds, _ERRORS.blend)


class _ObservedHooks(_Hooks):
    """In observe-only mode, each step is counted, and Django opens, reads and keeps its connections as it would."""

    _database_type = ObservedDatabase

    def _execute(self, *statement: Any) -> Any:
        return self._run_statement(*statement)

    def _needs_bounded_fetches(self, cursor: Any) -> bool:
        return False

    def _open(self, open_plainly: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
        return open_plainly(arguments)


class _HiddenHooks(_ObservedHooks):
    """For `seawall run --observe-only` in a project without our app, where no write would keep an idempotency key."""

    def _execute(self, *statement: Any) -> Any:
        with trail.hidden():
            return super()._execute(*statement)

    def _before_unbounded_statement(self, sql: str) -> None:
        if trail.current.get() is not None:
            with trail.hidden():
                super()._before_unbounded_statement(sql)

    def _commit(self, commit: Callable[[], None]) -> None:
        with trail.hidden():
            super()._commit(commit)


class _Rows(BoundedCursor):
    """The cursor of SQLite, or of `iterator()` on PostgreSQL, which works as it is read."""

    def __init__(
        self,
        cursor: Any,
        database: ProtectedDatabase,
        driver_connection: DriverConnection,
        run_step: Callable[..., Any],
    ) -> None:
        super().__init__(cursor, database, driver_connection)
        self.plain, self._run_step = cursor, run_step

    def __iter__(self) -> Iterator[Any]:
        while rows := self.fetchmany(100):
            yield from rows

    def close(self) -> None:
        self._run_step(self._driver_connection, super().close, is_query=True)

    def _fetch(self, count: int | None) -> None:
        self._run_step(self._driver_connection, super()._fetch, count, is_query=True)
