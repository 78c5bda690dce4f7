"""A worker's reads and writes of sagas. Those that pile up during one query go together in the next."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import sqlalchemy as sa

from seawall.durable._db.database import Database, Mode
from seawall.durable._db.sql import Row, Write
from seawall.durable._queue import failure_history
from seawall.durable._queue.consumer import Outage, RunnerResources
from seawall.durable._worker.marker import Marker
from seawall.durable._worker.threads import Threads
from seawall.durable.sagas import _records
from seawall.durable.sagas._records import Change, Stored

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_MOST_AT_ONCE = 100
_LOCAL_STEPS_AT_ONCE = 10


class SagaBatcher:
    """For one consumer in one worker, and so for one event loop."""

    def __init__(self, database: Database) -> None:
        self.database, dialect = database, database.dialect
        # Each local step takes a connection from the application's pool.
        self.local_slots = asyncio.Semaphore(_LOCAL_STEPS_AT_ONCE)
        self._loads = _Batches[str, Row | None](
            database, "read", lambda connection, ids: _records.read_all(connection, dialect, ids)
        )
        self._changes = _Batches(database, "shared", _records.apply_all)
        self._signals = _Batches[tuple[str, str], str | None](
            database, "read", lambda connection, wanted: _records.read_signals(connection, dialect, wanted)
        )
        self._markers = _Batches[Marker, list[Write]](
            database, "read", lambda connection, markers: [each.committed(connection) for each in markers]
        )
        # On PostgreSQL many saves make one statement, which needs neither a transaction nor the store's lock.
        self._saves = _Batches(database, "read", _records.save_all) if dialect == "postgresql" else self._changes

    async def load(self, id: str) -> Stored | None:
        row = await self._loads.ask(id)
        return None if row is None else _records.decode(row)  # here, so that a damaged row fails no other

    async def apply(self, change: Change) -> bool:
        return await (self._saves if len(change.writes) == 1 else self._changes).ask(change)

    async def signal(self, id: str, name: str) -> str | None:
        """The signal's data as JSON, or None if it has not come."""
        return await self._signals.ask((id, name))

    async def committed(self, marker: Marker) -> list[Write]:
        return await self._markers.ask(marker)


class Batchers:
    """A store's consumers outlive its workers, and may serve several at once. Each worker gets its own batcher."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_threads: weakref.WeakKeyDictionary[Threads, SagaBatcher] = weakref.WeakKeyDictionary()

    def of(self, resources: RunnerResources) -> SagaBatcher:
        if resources.threads not in self._by_threads:
            self._by_threads[resources.threads] = SagaBatcher(self._database)
        return self._by_threads[resources.threads]


class _Batches(Generic[Question, Answer]):
    def __init__(
        self, database: Database, mode: Mode, work: Callable[[sa.Connection, Sequence[Question]], Sequence[Answer]]
    ) -> None:
        self._database, self._mode, self._work, self._threads = database, mode, work, Threads("sagas")
        self._waiting: list[tuple[Question, asyncio.Future[Answer]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def ask(self, question: Question) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append((question, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve(), context=contextvars.Context())  # outside any trace
        try:
            return await answer
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError, OSError) as error:
            raise Outage(f"the database is not available: {failure_history.summarize(error)}") from error

    async def _serve(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_MOST_AT_ONCE], self._waiting[_MOST_AT_ONCE:]
            if batch := [each for each in batch if not each[1].cancelled()]:
                await self._answer(*zip(*batch, strict=True))

    async def _answer(self, questions: Sequence[Question], futures: Sequence[asyncio.Future[Answer]]) -> None:
        try:
            answers = await self._database.call(self._threads, self._mode, lambda tx: self._work(tx, questions))
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)
        else:
            for future, answer in zip(futures, answers, strict=True):
                if not future.done():
                    future.set_result(answer)
