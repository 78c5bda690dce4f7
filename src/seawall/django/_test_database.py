"""Lets the store work inside a project's tests, where a connection of its own would see nothing.

A `TestCase` never commits, and a SQLite database in memory is private to Django. There the store borrows Django's
connection, and `drain()` runs an ordinary worker whose threads are all replaced by the test's own.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import sqlalchemy as sa
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from seawall.django import _enclosing, _engines, _private_names, _transactions
from seawall.durable import Worker
from seawall.durable._db.database import Database, Mode
from seawall.durable._db.link import Link
from seawall.durable._queue.consumer import Consumer, RunnerResources
from seawall.durable._worker.maintenance import Maintenance
from seawall.durable._worker.registry import HasRegistry
from seawall.durable._worker.runner import ConsumerRunner
from seawall.durable._worker.threads import Threads, as_exception

T = TypeVar("T")


def must_borrow() -> bool:
    """Whether only this thread's Django connection can see the project's data."""
    connection = _enclosing.connection()
    return any(map(_private_names.is_from_test_case, connection.atomic_blocks)) or _engines.in_memory(connection.alias)


class DjangoDatabase(Database):
    """Outside a test it is an ordinary `Database`."""

    @contextlib.contextmanager
    def open(self, mode: Mode, link: Link | None = None) -> Iterator[sa.Connection]:
        if not must_borrow():
            with super().open(mode, link) as connection:
                yield connection
            return
        if self.dialect != "sqlite" and self.engine.dialect.server_version_info is None:
            self.engine.connect().close()  # The dialect learns from its first connection which SQL the server takes.
            self.engine.dispose()  # An open connection would keep the test database from being dropped.
        django = _enclosing.connection()
        with transaction.atomic(django.alias):
            pool = sa.NullPool(lambda: _Borrowed(django.connection))
            with sa.Engine(pool, self.engine.dialect, self.engine.url).connect() as connection:
                yield connection

    async def call(self, threads: Threads, mode: Mode, work: Callable[[sa.Connection], T], extra_time: float = 0) -> T:
        if asyncio.get_running_loop() not in _transactions.loops_in_tests:
            return await super().call(threads, mode, work, extra_time)

        def run() -> T:
            with self.open(mode) as connection:
                return work(connection)

        return await sync_to_async(run)()


def drain(store: HasRegistry) -> None:
    async def work() -> None:
        _transactions.loops_in_tests.add(asyncio.get_running_loop())
        await _TestWorker(store).run(drain=True)

    async_to_sync(work)()
    connection = _enclosing.connection()
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:  # A handler's time limits would last as long as the test's transaction.
            for name in ("idle_in_transaction_session_timeout", "statement_timeout"):
                cursor.execute(f"SET LOCAL {name} TO DEFAULT")


class _Borrowed:
    """The driver's connection, for SQLAlchemy. Only Django may end its transaction or close it."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return (lambda: None) if name in ("commit", "rollback", "close") else getattr(self._connection, name)


class _TestWorker(Worker):
    def __init__(self, store: HasRegistry) -> None:
        super().__init__(store)
        self._maintenance = Maintenance(self._database, [])

    def _runner_for(self, consumer: Consumer) -> ConsumerRunner:
        runner = super()._runner_for(consumer)
        runner._resources = RunnerResources(_TestThread(consumer.name))
        return runner


class _TestThread(Threads):
    """Under `async_to_sync`, `sync_to_async` runs a function in the calling thread, which is the test's."""

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        def call() -> T:
            try:
                return function()
            except (SystemExit, StopIteration) as error:
                raise as_exception(error) from error

        # Not the task itself, which a step's timeout would cancel.
        return asyncio.shield(sync_to_async(call)())
