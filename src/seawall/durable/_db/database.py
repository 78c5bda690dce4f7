"""The store's own transactions.

Whatever moves rows within the queue holds one lock, on every database as SQLite has by nature. These transactions are
short and work in batches. In return they cannot deadlock or race, and no publisher or handler waits for that lock on
PostgreSQL or MySQL.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from seawall.durable._db import engines
from seawall.durable._db.link import Link, lift_limits, limit_mysql, postgresql_limits
from seawall.durable._db.schema import versions
from seawall.durable._db.sql import dialect_of
from seawall.durable._worker.threads import Threads

T = TypeVar("T")

# read: each statement by itself. write: holds the queue's lock. claim: as write, but PostgreSQL need not wait for the
# disk, because losing it only repeats a delivery.
Mode = Literal["read", "write", "claim"]

POSTGRESQL_LOCK = int.from_bytes(b"seawall")
_MAX_STUCK_THREADS = 32
# A queue's size swings faster than its statistics follow. Every statement of a claim has an index made for it.
_CLAIM_SETTINGS = "".join(
    f"; SET LOCAL {name} = off"
    for name in ("synchronous_commit", "enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
)
_LOCK_VERSION_ROW = sa.select(versions).with_for_update()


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
        self.lease = lease
        # How long a frozen worker may hold the lock, and how long the others wait for any answer.
        self._idle_limit = min(max(lease / 6, 1), 5)
        self.timeout = 3 * self._idle_limit + 1

    @cached_property
    def async_engine(self) -> AsyncEngine:
        if isinstance(self._given, AsyncEngine):
            return self._given
        return self._given_async or engines.async_engine(self._given)

    @cached_property
    def bookkeeping(self) -> sa.Engine:
        return engines.bookkeeping_engine(self.engine)

    @contextlib.contextmanager
    def open(self, mode: Mode, link: Link | None = None) -> Iterator[sa.Connection]:
        link = link or Link()
        connection = link.connect(self.bookkeeping)
        try:
            if mode == "read":
                yield connection
                return
            try:
                self._begin(connection, mode)
                yield connection
                link.check()
                connection.exec_driver_sql("COMMIT")
                lift_limits(connection)
            except BaseException:
                abandon(connection)
                raise
        finally:
            link.release(connection)

    async def call(self, threads: Threads, mode: Mode, work: Callable[[sa.Connection], T]) -> T:
        """Do `work` in a thread. If the database gives no answer in time, cut the connection."""
        if threads.busy > _MAX_STUCK_THREADS:
            raise TimeoutError(f"{threads.busy} earlier calls to the database have not ended")
        link = Link()

        def run() -> T:
            with self.open(mode, link) as connection:
                return work(connection)

        future = threads.run(run)
        try:
            async with asyncio.timeout(self.timeout):
                return await future
        except TimeoutError:
            raise TimeoutError(f"the database gave no answer within {self.timeout:g} s") from None
        finally:
            if future.cancelled():
                link.cut()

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
            connection.exec_driver_sql(
                f"BEGIN ISOLATION LEVEL READ COMMITTED; {limits}{_CLAIM_SETTINGS if mode == 'claim' else ''}; "
                f"SELECT pg_advisory_xact_lock({POSTGRESQL_LOCK})"
            )
        elif self.dialect == "mysql":
            limit_mysql(connection, idle=self._idle_limit, busy=self.timeout)
            connection.exec_driver_sql("BEGIN")
            connection.execute(_LOCK_VERSION_ROW).all()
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
