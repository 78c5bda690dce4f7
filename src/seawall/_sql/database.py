"""Runs each step on a SQL connection under a dependency: how long it may take, and whether it may be refused.

The SQLAlchemy and Django adapters both hand their connects, statements, commits and rollbacks to `ProtectedDatabase`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from seawall._calls import serving, trail
from seawall._calls.admission import LEAST_SECONDS_TO_FINISH
from seawall._calls.attempt import Attempt, current_attempt
from seawall._calls.deadlines import time_left
from seawall._calls.dependency import Dependency
from seawall._calls.errors import AttemptTimeout, BulkheadFull, DeadlineExceeded
from seawall._calls.executor import execute_sync
from seawall._sql.adapters import ConnectAdapter, LostError, OwnError, SqlAdapter
from seawall._sql.commits import committing, note_commit
from seawall._sql.drivers import DriverConnection
from seawall._sql.hosts import HostOrder
from seawall._sql.runners import Runner, Watch
from seawall._sql.statements import Effect, effect_of
from seawall._util import clock
from seawall._util.text import duration

R = TypeVar("R")

# How long a server has to obey an interrupt, before its connection is given up.
GRACE_SECONDS = 0.25
# The interrupt leaves a little early, so that the server has answered by the time that the caller's time is up.
_HEAD_START_SECONDS = 0.02
_HEAD_START_SHARE = 0.1
# A host is silent if connecting to it failed after this share of the timeout.
_SILENT_SHARE = 0.9

# SQL that does only these things is never refused, since that would leave the transaction open.
_ENDS_WORK = Effect.COMMIT | Effect.ROLLBACK | Effect.RELEASE
_MAY_COMMIT_BY_ITSELF = Effect.WRITE | Effect.RELEASE
# Most statements are reads, and skip the operations on flags, each of which takes a microsecond.
_READ = Effect.READ


class ProtectedDatabase:
    """`own_error` turns one of our errors into one that is also the adapter's, and `undone_error` makes the error for
    work in a transaction that no longer exists. After any error, an adapter discards a connection that is `lost`.
    `connection_error` does as `own_error` for a scripted fault.
    """

    def __init__(
        self,
        dependency: Dependency,
        runner: Runner,
        own_error: OwnError,
        undone_error: Callable[[str], Exception],
        connection_error: LostError | None = None,
    ) -> None:
        self.dependency = dependency
        self.runner = runner
        self.hosts = HostOrder()
        self._own_error, self._undone_error = own_error, undone_error
        self._connecting = ConnectAdapter(dependency, own_error, connection_error)
        alone = SqlAdapter(dependency, own_error, "a statement", connection_error)
        in_transaction = SqlAdapter(dependency, own_error, "a statement", connection_error)
        in_transaction.holds_locks = True
        self._run_alone: Callable[..., Any] = runner.protect(alone, self._attempt)
        self._run_in_transaction: Callable[..., Any] = runner.protect(in_transaction, self._attempt)
        self._commit = SqlAdapter(dependency, own_error, "the commit", connection_error)
        self._commit.is_never_refused = True

    def seconds_left(self) -> float:
        left, timeout = time_left(), self.dependency.timeout
        return timeout if left is None or left > timeout else left

    def connect(self, open_connection: Callable[[], R]) -> R:
        """Open a connection to a server, with retries."""
        connect = partial(self._open, open_connection)
        # The result goes in a tuple, so that the call does not attach its retry info to the connection.
        return self.runner.protect(self._connecting, lambda: (self._try_to_connect(connect),))()[0]

    def _open(self, open_connection: Callable[[], R]) -> R:
        return self.runner.connect(open_connection)

    def _try_to_connect(self, connect: Callable[[], R]) -> R:
        attempt, skipped = current_attempt(), self.hosts.skipped
        try:
            return connect()
        except BaseException:  # an async attempt ends by being cancelled
            if clock.now() - attempt.started >= _SILENT_SHARE * self.dependency.timeout:
                self.hosts.skip_one_more(than=skipped)
            raise

    def no_free_connection(self, seconds: float, own_error: OwnError) -> NoReturn:
        """Refuse a caller who has waited in vain for the pool. That says nothing about the server."""
        name, call = self.dependency.name, Attempt(SqlAdapter(self.dependency, own_error, "the pool"), None).call
        message = f"{name}: not called, all the pool's connections are in use and none came free in {duration(seconds)}"
        call.refused(BulkheadFull(message, dependency=name, retry_after=self.dependency.timeout))
        call.conclude()
        raise AssertionError("a refused call raises")

    def execute(self, driver_connection: DriverConnection, sql: str, work: Callable[[], R]) -> R:
        """Run a statement, or fetch more of its rows. It is never retried."""
        effect = effect_of(sql, driver_connection.dialect)
        _note_direct_commit(driver_connection)  # first, or a spent deadline would refuse what follows that commit
        work = partial(run_noting_commits, driver_connection, effect, work)
        if effect is not _READ and effect and effect in _ENDS_WORK:
            if Effect.ROLLBACK not in effect:
                self._refuse_if_undone(driver_connection, also=driver_connection.failed)
            elif driver_connection.undone:
                return None  # type: ignore[return-value]  # its savepoints went with the transaction
            result = self.finish(driver_connection, work)
            driver_connection.failed = False
            return result
        self._refuse_if_undone(driver_connection)
        run = self._run_in_transaction if driver_connection.in_transaction() else self._run_alone
        return run(driver_connection, sql, work)  # type: ignore[no-any-return]

    def ended_result_error(self) -> Exception:
        name = self.dependency.name
        message = f"{name}: a statement timed out, and stopping it ended this result before its last row"
        return self._own_error(AttemptTimeout(message, dependency=name))

    def commit(self, driver_connection: DriverConnection, work: Callable[[], None]) -> None:
        """Never refused, and never interrupted: PostgreSQL would report a commit that no replica has as a success."""
        self._refuse_if_undone(driver_connection, also=driver_connection.failed)
        _note_direct_commit(driver_connection)
        work = partial(run_noting_commits, driver_connection, Effect.COMMIT, work)
        attempt = partial(self.finish, driver_connection, work, "the commit")
        with serving.writing():
            if self.dependency._state.intercept is None:
                # It never waits to be admitted, so the blocking executor serves async drivers too, and cancels nothing.
                execute_sync(self._commit, attempt)()
            else:
                self.runner.protect(self._commit, attempt)()

    def rollback(self, driver_connection: DriverConnection, work: Callable[[], None]) -> None:
        """Never refused. If the server does not answer, losing the connection rolls back just as well."""
        driver_connection.undone = driver_connection.failed = False
        _note_direct_commit(driver_connection)
        driver_connection.has_written = False
        try:
            self.finish(driver_connection, work, prepare=False)
        except Exception:
            if not driver_connection.lost:
                raise
        finally:
            driver_connection.remember_transaction_state()

    def finish(
        self,
        driver_connection: DriverConnection,
        work: Callable[[], R],
        what: str = "the server",
        *,
        prepare: bool = True,
    ) -> R:
        """Run what must not be refused, but must not hang either."""
        left = self.seconds_left()
        # A commit that is cut has an unknown outcome, and a rollback that is cut costs the connection.
        watch = Watch(driver_connection, max(left, LEAST_SECONDS_TO_FINISH))

        def timeout_error() -> Exception:
            kind = DeadlineExceeded if left < self.dependency.timeout - _HEAD_START_SECONDS else AttemptTimeout
            name, limit = self.dependency.name, duration(left if driver_connection.embedded else watch.seconds)
            return self._own_error(kind(f"{name}: {what} did not answer in {limit}", dependency=name))

        return self._watched(watch, left, "" if prepare else None, work, timeout_error)

    def _attempt(self, driver_connection: DriverConnection, sql: str, work: Callable[[], R]) -> R:
        attempt = current_attempt()
        left = max(0.0, attempt.ends_at - clock.now())
        seconds = left - min(_HEAD_START_SECONDS, _HEAD_START_SHARE * left)
        watch = Watch(driver_connection, seconds, GRACE_SECONDS, interruptible=True)
        result = self._watched(watch, seconds, sql, work, attempt.timeout_error)
        if watch.fired:
            # Not to be trusted: MySQL's SLEEP() and GET_LOCK() answer an interrupt with a value.
            raise attempt.timeout_error()
        return result

    def _watched(
        self, watch: Watch, seconds: float, sql: str | None, work: Callable[[], R], timeout: Callable[[], Exception]
    ) -> R:
        if sql is not None:
            work = partial(watch.driver_connection.run, seconds, sql, work)
        try:
            return self.runner.run(watch, work)
        except Exception as error:
            if watch.fired or watch.driver_connection.ran_out_of_time(error, clock.real_now() - watch.began, seconds):
                raise timeout() from error
            raise
        finally:
            if watch.fired and watch.interruptible:
                watch.driver_connection.was_stopped()

    def _refuse_if_undone(self, driver_connection: DriverConnection, *, also: bool = False) -> None:
        if driver_connection.undone or also:
            why = "a statement timed out, and stopping it undid the whole transaction"
            raise self._undone_error(f"{self.dependency.name}: {why}; roll back before going on")


class ObservedDatabase(ProtectedDatabase):
    """In observe-only mode, each step is counted and runs with no limit. An adapter must set none of its own either."""

    def _open(self, open_connection: Callable[[], R]) -> R:
        return open_connection()

    def finish(
        self,
        driver_connection: DriverConnection,
        work: Callable[[], R],
        what: str = "the server",
        *,
        prepare: bool = True,
    ) -> R:
        return work()

    def _attempt(self, driver_connection: DriverConnection, sql: str, work: Callable[[], R]) -> R:
        return work()


def _note_direct_commit(driver_connection: DriverConnection) -> None:
    """Note a commit that the application has made on the driver's own connection since the last step."""
    if driver_connection.was_committed_directly():
        note_commit()
        driver_connection.remember_transaction_state()


def run_noting_commits(driver_connection: DriverConnection, effect: Effect, work: Callable[[], R]) -> R:
    """Run one step, and note any commit that it makes."""
    is_write = effect is not _READ and Effect.WRITE in effect
    has_written = driver_connection.has_written = driver_connection.has_written or is_write
    is_commit = effect is Effect.COMMIT
    # After `...; COMMIT; ...`, a conflict does not show which statement failed.
    if effect is not _READ and effect & Effect.ANY_COMMIT and not is_commit:
        note_commit(has_written=has_written)
    try:
        if is_commit:
            with committing(has_written=has_written):
                result = work()
        elif is_write and trail.current.get() is not None and driver_connection.is_autocommitting():
            with trail.pending_write(is_write):
                result = work()
        else:
            result = work()
    except BaseException as error:
        if is_write and driver_connection.may_have_committed(error):
            note_commit()
        if driver_connection.in_transaction() is False:  # the failure has undone the writes
            driver_connection.has_written = False
        raise
    finally:
        driver_connection.remember_transaction_state()
    if is_commit:
        driver_connection.has_written = False
    elif effect is not _READ and effect & _MAY_COMMIT_BY_ITSELF and driver_connection.commits_each_statement():
        note_commit(has_written=has_written)
        driver_connection.has_written = False
    return result
