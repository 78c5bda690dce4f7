"""How each driver's statement is stopped from outside, and how its connection is given up when the server is deaf.

A server-side timeout setting is no use here. A frozen server does not enforce it, it overrides the user's own, MySQL
has none for writes, and outside a transaction it would stay behind for a pooler's next client.
"""

import inspect
import math
import weakref
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any, ClassVar, TypeVar

from seawall._sql import libpq, private_names
from seawall._sql.autocommit import in_autocommit
from seawall._sql.conflicts import is_read_only, is_servers_refusal

R = TypeVar("R")

# A request to stop outlives the caller's wait by this much: it still spares a slow server the rest of the work.
LONGEST_INTERRUPT_SECONDS = 5.0

_LIBPQ_IDLE = 0
_MYSQL_IN_TRANSACTION = 1


class DriverConnection:
    """One connection. `connection` speaks DB-API; `driver` is the driver's own object, which differs if it is async.

    `connect` opens another connection like it. `wait` awaits from plain code, and is needed for async drivers.
    """

    # In this process: it connects at once, cannot be cut, and computes rows only as they are fetched.
    embedded: ClassVar[bool] = False
    dialect: ClassVar[str]

    def __init__(
        self,
        connection: Any,
        connect: Callable[[], Any],
        *,
        driver: Any = None,
        wait: Callable[[Awaitable[Any]], Any] | None = None,
    ) -> None:
        self.connection = connection
        self.driver = private_names.abortable(connection if driver is None else driver)
        self._connect = connect
        self._wait: Any = wait
        # It was cut, and the adapter must discard it.
        self.lost = False
        # Stopping a statement undid the whole transaction, and the server will not say so. Cleared by a rollback.
        self.undone = False
        # Stopping a statement failed the transaction: without a rollback, the server would take a commit for one.
        self.failed = False
        # Cursors with rows still to fetch. Each has `abandon()`, after which a fetch is an error.
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        # A statement of the open transaction is not known to be a read.
        self.has_written = False
        self._was_in_transaction = False
        self.remember_transaction_state()

    def in_transaction(self) -> bool | None:
        """Whether a transaction is open, by the server's last reply. None if the driver does not say."""
        return None

    def is_demoted(self, error: BaseException) -> bool:
        """Whether the error shows that the server takes no writes, so that the primary is now somewhere else."""
        return is_read_only(error)

    def blocks_greenlets(self) -> bool:
        """Whether, under gevent or eventlet, the driver waits without letting other greenlets run."""
        return True

    def commits_each_statement(self) -> bool:
        """Whether the statement that has just run was committed by itself."""
        return self.in_transaction() is False

    def may_have_committed(self, error: BaseException) -> bool:
        """Whether the write that has just failed ran in autocommit, and the server never said how it ended."""
        return not (self.embedded or is_servers_refusal(error)) and self.is_autocommitting()

    def is_autocommitting(self) -> bool:
        """Whether the step that is under way, or is about to begin, commits by itself."""
        if self._was_in_transaction:
            return False
        with suppress(Exception):  # A closed connection may refuse to say.
            return in_autocommit(self.connection, self.driver)
        return True

    def remember_transaction_state(self) -> None:
        self._was_in_transaction = bool(self.in_transaction())

    def forget_transaction_state(self) -> None:
        """Call before a step that we do not watch, so that it is not later taken for a direct commit."""
        self._was_in_transaction = False

    def was_committed_directly(self) -> bool:
        """Whether the transaction has ended since our last step. A direct rollback looks the same, and counts too."""
        return self._was_in_transaction and self.in_transaction() is False

    @classmethod
    def limit_connecting(cls, arguments: dict[str, Any], seconds: float) -> Callable[[Any], None]:
        """Have the driver end a `connect(**arguments)` that nobody waits for. Pass the connection to the result."""
        return lambda connection: None

    def run(self, seconds: float, sql: str, work: Callable[[], R]) -> R:
        """Run a statement or a commit, which has that many seconds, after whatever it takes to be able to stop it."""
        return work()

    def ran_out_of_time(self, error: Exception, took: float, seconds: float) -> bool:
        """Whether a limit that `run` set is behind the error."""
        return False

    def interrupt(self) -> None:
        """Ask the server to stop the running statement, and return once it has heard. Runs beside that statement."""
        raise NotImplementedError

    def was_stopped(self) -> None:
        """The last statement was interrupted."""

    def abort(self) -> None:
        """Make whatever waits on the connection fail now. Never blocks."""
        if not self.embedded:
            self.lost = True
            with suppress(Exception):  # each driver has its own way to say that it is closed already
                self._shut_down()

    def _shut_down(self) -> None:
        private_names.shut_down_socket(self.driver)

    def _ask(self, sql: str, connection: Any = None) -> tuple[Any, ...]:
        with closing((connection or self.connection).cursor()) as cursor:
            cursor.execute(sql)
            row = cursor.fetchone() if cursor.description else ()
        return tuple(row.values() if isinstance(row, dict) else row)


class _PostgreSQL(DriverConnection):
    dialect = "postgresql"

    def is_demoted(self, error: BaseException) -> bool:
        """A caller's own READ ONLY transaction gives the same error. PostgreSQL 14 and later say which it is."""
        settings = ("in_hot_standby", "default_transaction_read_only")
        return is_read_only(error) and any(self._reported_setting(name) != "off" for name in settings)

    def _reported_setting(self, name: str) -> str | None:
        setting: str | None = self.driver.info.parameter_status(name)
        return setting

    def was_stopped(self) -> None:
        self.failed = not self.connection.autocommit


class _Libpq(_PostgreSQL):
    _make_cancel_request: ClassVar[Callable[[Any], libpq.CancelRequest | None]]
    _cancel_request: libpq.CancelRequest | None = None
    _is_prepared = False

    def in_transaction(self) -> bool | None:
        return bool(self.driver.info.transaction_status != _LIBPQ_IDLE)

    @classmethod
    def limit_connecting(cls, arguments: dict[str, Any], seconds: float) -> Callable[[Any], None]:
        arguments.setdefault("connect_timeout", math.ceil(seconds))
        return super().limit_connecting(arguments, seconds)

    def run(self, seconds: float, sql: str, work: Callable[[], R]) -> R:
        if not self._is_prepared:
            self._cancel_request, self._is_prepared = type(self)._make_cancel_request(self.driver), True
        return work()


class Psycopg(_Libpq):
    _make_cancel_request = libpq.for_psycopg

    def in_transaction(self) -> bool | None:
        # This is asked around every step, and `info` would make two objects each time.
        return bool(self.driver.pgconn.transaction_status != _LIBPQ_IDLE)

    def blocks_greenlets(self) -> bool:
        return private_names.psycopg_waits_in_c()

    def interrupt(self) -> None:
        if self._cancel_request is None:
            if (request := self.driver.cancel_safe(timeout=LONGEST_INTERRUPT_SECONDS)) is not None:
                self._wait(request)
        elif inspect.iscoroutinefunction(self.driver.cancel_safe):
            self._wait(self._cancel_request.send_from_thread())
        else:
            self._cancel_request.send()


class Psycopg2(_Libpq):
    _make_cancel_request = libpq.for_psycopg2

    def blocks_greenlets(self) -> bool:
        return not libpq.psycopg2_has_wait_callback()

    def interrupt(self) -> None:
        if self._cancel_request is None:
            self.abort()
        else:
            self._cancel_request.send()


class Asyncpg(_PostgreSQL):
    def _reported_setting(self, name: str) -> str | None:
        return getattr(self.driver.get_settings(), name, None)

    def in_transaction(self) -> bool | None:
        return None if self.driver.is_closed() else bool(self.driver.is_in_transaction())

    def interrupt(self) -> None:
        self._wait(private_names.cancel_asyncpg_statement(self.driver))

    def _shut_down(self) -> None:
        self.driver.terminate()


class _MySQL(DriverConnection):
    dialect = "mysql"
    _SERVER = "@@hostname, @@port, @@server_id"
    _session: tuple[Any, ...] | None = None

    def in_transaction(self) -> bool | None:
        status = getattr(self.driver, "server_status", None)  # mysqlclient has none
        return None if status is None else bool(status & _MYSQL_IN_TRANSACTION)

    def commits_each_statement(self) -> bool:
        return bool(self.driver.get_autocommit()) and not self.in_transaction()

    def run(self, seconds: float, sql: str, work: Callable[[], R]) -> R:
        if self._session is None and sql:
            self._session = self._ask(f"SELECT CONNECTION_ID(), {self._SERVER}")
        return work()

    def interrupt(self) -> None:
        if self._session is None:
            return
        number, *server = self._session
        with closing(self._connect()) as other:
            # Behind a load balancer this may be another server, where the number is somebody else's session.
            if list(self._ask(f"SELECT {self._SERVER}", other)) == server:
                self._ask(f"KILL QUERY {int(number)}", other)


class PyMySQL(_MySQL):
    def blocks_greenlets(self) -> bool:
        return False

    @classmethod
    def limit_connecting(cls, arguments: dict[str, Any], seconds: float) -> Callable[[Any], None]:
        # Its connect_timeout leaves out the greeting and the login, and it has no public way to lift read_timeout.
        own = arguments.get("read_timeout")
        arguments["read_timeout"] = own or seconds
        return lambda connection: private_names.set_pymysql_read_timeout(connection, own)


class Mysqlclient(_MySQL):
    @classmethod
    def limit_connecting(cls, arguments: dict[str, Any], seconds: float) -> Callable[[Any], None]:
        arguments.setdefault("connect_timeout", math.ceil(seconds))
        return super().limit_connecting(arguments, seconds)


class Aiomysql(_MySQL):
    def _shut_down(self) -> None:
        private_names.abort_aiomysql(self.driver)


class Sqlite(DriverConnection):
    embedded = True
    dialect = "sqlite"
    _own_milliseconds: int | None = None
    _changes: int | None = None

    def in_transaction(self) -> bool | None:
        try:
            return bool(self.driver.in_transaction)
        except Exception:  # it is closed, which sqlite3 and aiosqlite report with different errors
            return None

    def remember_transaction_state(self) -> None:
        super().remember_transaction_state()
        self._changes = None if self.in_transaction() is None else self.driver.total_changes

    def forget_transaction_state(self) -> None:
        super().forget_transaction_state()
        self._changes = None

    def was_committed_directly(self) -> bool:
        """The count of changed rows also shows a transaction that both began and ended since our last step."""
        if self.in_transaction() is not False:
            return False
        return self._was_in_transaction or self._changes not in (None, self.driver.total_changes)

    def run(self, seconds: float, sql: str, work: Callable[[], R]) -> R:
        # An interrupt does not end the wait for a lock.
        milliseconds = math.ceil(seconds * 1000)
        if "busy_timeout" in sql[:100].lower():
            self._own_milliseconds = None  # the user is reading or changing it
        elif self._own_milliseconds is None:
            [self._own_milliseconds] = self._ask("PRAGMA busy_timeout")
        own = self._own_milliseconds or 0
        was_in_transaction = self.driver.in_transaction
        if milliseconds < own:
            self._ask(f"PRAGMA busy_timeout = {milliseconds}")
        try:
            return work()
        except Exception as error:
            if was_in_transaction and not self.driver.in_transaction and _sqlite_name(error) == "SQLITE_INTERRUPT":
                self.undone = True
            raise
        finally:
            if milliseconds < own:
                self._restore(f"PRAGMA busy_timeout = {own}")

    def _restore(self, pragma: str) -> None:
        try:
            self._ask(pragma)
        except Exception as error:
            # This pragma takes effect while it is compiled, so an interrupt that hits it comes too late to matter.
            if _sqlite_name(error) != "SQLITE_INTERRUPT":
                raise

    def was_stopped(self) -> None:
        # An interrupt stays in force, for the connection's next user too, until all its statements have ended.
        for reader in list(self.readers):
            reader.abandon()

    def ran_out_of_time(self, error: Exception, took: float, seconds: float) -> bool:
        return _sqlite_name(error).startswith("SQLITE_BUSY") and took >= seconds

    def interrupt(self) -> None:
        request = self.driver.interrupt()
        if request is not None:
            self._wait(request)


def _sqlite_name(error: BaseException) -> str:
    return getattr(error, "sqlite_errorname", "")


# By the name of the driver's package.
DRIVERS: dict[str, type[DriverConnection]] = {
    "psycopg": Psycopg,
    "psycopg2": Psycopg2,
    "asyncpg": Asyncpg,
    "pymysql": PyMySQL,
    "MySQLdb": Mysqlclient,
    "aiomysql": Aiomysql,
    "sqlite3": Sqlite,
    "aiosqlite": Sqlite,
}
