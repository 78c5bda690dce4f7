"""The store's own connections and transactions, apart from those of the application and its handlers.

Workers lock only the rows that they work on, so on PostgreSQL and MySQL they do not wait for each other. They also
hold the store's lock in shared mode. A rare change that must not meet a worker's transaction, such as a migration or a
replay, takes that lock exclusively. Publishers and handlers never take it. SQLite has one writer at a time by nature.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from seawall.durable._db import engines
from seawall.durable._db.connection_limit import ConnectionLimit
from seawall.durable._db.link import Link, lift_limits, limit_mysql, postgresql_limits
from seawall.durable._db.schema import versions
from seawall.durable._db.sql import dialect_of
from seawall.durable._worker.threads import Threads

T = TypeVar("T")

# read: each statement commits by itself.
# browse: as read, for an operator's lists. PostgreSQL must use the indexes made for them, and has a time limit.
# write: a transaction that keeps all workers' transactions out.
# shared: a transaction beside theirs.
# settle: as shared, for the queue's statements, which all have an index made for them.
# claim: as settle, but PostgreSQL need not wait for the disk, because losing it only repeats a delivery.
Mode = Literal["read", "browse", "write", "shared", "settle", "claim"]

POSTGRESQL_LOCK = int.from_bytes(b"seawall")
_MAX_STUCK_THREADS = 32
# A queue's size swings faster than its statistics follow, so the planner is not left to choose.
_USE_INDEXES = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
_SWITCHED_OFF: dict[Mode, tuple[str, ...]] = {
    "browse": _USE_INDEXES,
    "settle": _USE_INDEXES,
    "claim": (*_USE_INDEXES, "synchronous_commit"),
}
_MYSQL_LOCK = {shared: sa.select(versions).with_for_update(read=shared) for shared in (True, False)}


class Database:
    def __init__(
        self, given: str | sa.URL | sa.Engine | AsyncEngine, async_engine: AsyncEngine | None, lease: float
    ) -> None:
        self._given = given if isinstance(given, sa.Engine | AsyncEngine) else engines.parse(given)
        self.url = self._given if isinstance(self._given, sa.URL) else self._given.url
        engines.check_durable(self.url)
        self.dialect = dialect_of(self.url.get_backend_name())
        self.made_from_url = isinstance(self._given, sa.URL)
        self.engine = self._given if isinstance(self._given, sa.Engine) else engines.sync_engine(self._given)
        self._given_async = async_engine
        engines.reconnect_after_failover(self.engine)
        self._limits: dict[sa.Engine, ConnectionLimit] = {}
        self.lease = lease
        # How long a frozen worker may hold its locks, and how long the others wait for any answer.
        self._idle_limit = min(max(lease / 6, 1), 5)
        self.timeout = 3 * self._idle_limit + 1

    @cached_property
    def async_engine(self) -> AsyncEngine:
        given = self._given
        engine = given if isinstance(given, AsyncEngine) else self._given_async or engines.async_engine(given)
        engines.reconnect_after_failover(engine.sync_engine)
        return engine

    def connection_limit(self, engine: sa.Engine) -> ConnectionLimit:
        """What all this store's handlers together may take from the pool of one of its engines."""
        return self._limits.setdefault(engine, ConnectionLimit.of(engine))

    @cached_property
    def bookkeeping(self) -> sa.Engine:
        return engines.bookkeeping_engine(self.engine)

    @contextlib.contextmanager
    def open(self, mode: Mode, link: Link | None = None) -> Iterator[sa.Connection]:
        link = link or Link()
        connection = link.connect(self.bookkeeping)
        try:
            if mode == "read" or (mode == "browse" and self.dialect != "postgresql"):
                yield connection
                engines.note_healthy(connection)
                return
            try:
                self._begin(connection, mode)
                yield connection
                link.check()
                connection.exec_driver_sql("COMMIT")
                lift_limits(connection)
                engines.note_healthy(connection)
            except BaseException:
                abandon(connection)
                raise
        finally:
            link.release(connection)

    async def call(self, threads: Threads, mode: Mode, work: Callable[[sa.Connection], T], extra_time: float = 0) -> T:
        """Do `work` in a thread. If the database gives no answer in time, abort the connection."""
        if threads.busy > _MAX_STUCK_THREADS:
            raise TimeoutError(f"{threads.busy} earlier calls to the database have not ended")
        link, timeout = Link(), self.timeout + extra_time

        def run() -> T:
            with self.open(mode, link) as connection:
                return work(connection)

        future = threads.run(run)
        try:
            async with asyncio.timeout(timeout):
                return await future
        except TimeoutError:
            raise TimeoutError(f"the database gave no answer within {timeout:g} s") from None
        finally:
            if future.cancelled():
                link.abort()

    def close(self) -> None:
        if "bookkeeping" in vars(self):
            self.bookkeeping.dispose()
        if self.engine is not self._given:
            self.engine.dispose()

    async def close_async(self) -> None:
        """Async connections belong to their event loop, and must not outlive it in our pool."""
        if "async_engine" in vars(self) and self.async_engine not in (self._given, self._given_async):
            await self.async_engine.dispose()

    def _begin(self, connection: sa.Connection, mode: Mode) -> None:
        if self.dialect == "postgresql":
            limits = postgresql_limits(idle=self._idle_limit, busy=self.timeout)
            settings = "".join(f"; SET LOCAL {name} = off" for name in _SWITCHED_OFF.get(mode, ()))
            lock = "pg_advisory_xact_lock" if mode == "write" else "pg_advisory_xact_lock_shared"
            locking = "" if mode == "browse" else f"; SELECT {lock}({POSTGRESQL_LOCK})"
            connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL READ COMMITTED; {limits}{settings}{locking}")
        elif self.dialect == "mysql":
            limit_mysql(connection, idle=self._idle_limit, busy=self.timeout)
            connection.exec_driver_sql("BEGIN")
            connection.execute(_MYSQL_LOCK[mode != "write"]).all()
        else:
            # A deferred transaction that reads and then writes fails at once if another wrote in between.
            connection.exec_driver_sql("BEGIN IMMEDIATE")


def abandon(connection: sa.Connection) -> None:
    """Roll back a transaction that was begun in SQL, or else drop its connection."""
    try:
        connection.exec_driver_sql("ROLLBACK")
        lift_limits(connection)
    except sa.exc.SQLAlchemyError:
        connection.invalidate()
