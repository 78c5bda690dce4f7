"""Runs the statements on a few threads, so that a thread and a task alike can stop waiting for the database.

The threads have no context: a request's spent deadline must not keep its response from being stored.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Generic, TypeVar

import sqlalchemy as sa

from seawall._util.pauses import Latch
from seawall.durable._db.database import Database
from seawall.durable._db.link import Link

T = TypeVar("T")

DATABASE_ERRORS = (sa.exc.SQLAlchemyError, OSError)


class DatabaseTask(Generic[T]):
    """Work on one connection, in another thread. Call `block` or `wait`, and then `result`."""

    def __init__(self, threads: futures.Executor, database: Database, work: Callable[[sa.Connection], T]) -> None:
        self._database, self._link, self._ended = database, Link(), Latch()
        self._abandoned = False
        self.future = threads.submit(self._run, work)
        ended = self._ended
        self.future.add_done_callback(lambda _: ended.open())

    def block(self, seconds: float) -> None:
        futures.wait([self.future], seconds)

    async def wait(self, seconds: float) -> None:
        await self._ended.wait(seconds)

    def result(self) -> T:
        if not self.future.done():
            raise TimeoutError("the database gave no answer in time")
        return self.future.result()

    def abandon(self) -> None:
        """Cancel the work if it has not begun. Otherwise let it run, but abort its connection after a timeout."""
        if not self._abandoned and not self.future.cancel() and not self.future.done():
            self._abandoned = True
            timer = threading.Timer(self._database.timeout, self._link.abort)
            timer.daemon = True
            timer.start()
            self.future.add_done_callback(lambda _: timer.cancel())

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        with self._database.open("read", self._link) as connection:
            return work(connection)
