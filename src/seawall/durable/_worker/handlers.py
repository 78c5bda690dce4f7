"""Runs a handler so that its effect, its deduplication record and the check of its lease commit together, or not at
all.
"""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from seawall._calls.deadlines import deadline
from seawall._calls.errors import Rejected
from seawall.durable._db.database import Database
from seawall.durable._db.schema import DONE, HANDLER, queue
from seawall.durable._db.sql import Row, Write, number
from seawall.durable._message import Message
from seawall.durable._queue import failure_history, inbox
from seawall.durable._queue.consumer import Consumer, GiveUp, Job, LostLease, Postpone, RunnerResources
from seawall.durable._queue.rows import seq_of
from seawall.durable._worker.threads import as_exception
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction

HandlerFunction = Callable[[Any, Message], object]
# Given the handler's timeout. It is called on the event loop, so it must not connect.
TransactionFactory = Callable[[float], HandlerTransaction]

_FENCE = (
    sa.update(queue)
    .where(queue.c.seq == number("row"), queue.c.lease == sa.bindparam("token", type_=sa.String()))
    .values(state=DONE)
)


class Handler(Consumer):
    kind = HANDLER
    handles = True

    def __init__(
        self,
        database: Database,
        function: HandlerFunction,
        name: str,
        topics: Sequence[str],
        *,
        transaction: TransactionFactory | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(name, topics, **settings)
        self._database, self._function, self._transaction = database, function, transaction
        inner = function if inspect.isroutine(function) or hasattr(function, "func") else type(function).__call__
        self._is_async = inspect.iscoroutinefunction(inner)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"the handler {name!r} is a generator, so calling it would do nothing")
        if self._is_async and transaction:
            raise TypeError(f"the handler {name!r} has a transaction of its own kind, so it must be a plain def")
        try:
            inspect.signature(function).bind("tx", "message")
        except TypeError:
            raise TypeError(f"the handler {name!r} must take two arguments: tx and message") from None
        # Made now: if it cannot be, the application fails to start, and no message pays for it.
        engine = database.async_engine.sync_engine if self._is_async else database.engine
        self._session = partial(SessionTransaction, engine)

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        transaction: HandlerTransaction
        work: asyncio.Future[None]
        with deadline(self.timeout):
            if self._is_async:
                transaction = self._session(self.timeout)
                work = asyncio.create_task(self._run_async(transaction, message, job))
            else:
                transaction = (self._transaction or self._session)(self.timeout)
                work = resources.threads.run(lambda: self._run(transaction, message, job))
            try:
                await asyncio.wait([work], timeout=self.timeout)
            finally:
                was_beginning = transaction.beginning
                if not work.done():
                    self._abandon(transaction, work, resources)
        try:
            if not work.done():
                raise TimeoutError(f"the handler did not end within its timeout of {self.timeout:g} s")
            work.result()
        except Exception as error:
            if was_beginning or (_lost_connection(error) and not await self._database_answers(resources)):
                raise Postpone(f"the database is not available: {failure_history.summarize(error)}") from error
            for cause in (error, error.__cause__):
                if isinstance(cause, Rejected) and not isinstance(error, GiveUp):
                    raise Postpone(failure_history.summarize(cause), cause.retry_after) from error
            raise

    def _run(self, transaction: HandlerTransaction, message: Message, job: Job) -> None:
        try:
            result = self._function(transaction.open(), message)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("the handler is a plain def that returned a coroutine: make it an async def")
            self._commit(transaction, message, job)
        finally:
            transaction.close()

    async def _run_async(self, transaction: SessionTransaction, message: Message, job: Job) -> None:
        session = transaction.open_async()
        try:
            await self._function(session, message)  # type: ignore[misc]
            await session.run_sync(lambda _: self._commit(transaction, message, job))
        except (SystemExit, asyncio.CancelledError) as error:
            raise as_exception(error) from error
        finally:
            await session.run_sync(lambda _: transaction.close())

    def _commit(self, transaction: HandlerTransaction, message: Message, job: Job) -> None:
        """The lease is checked last, so that its row is locked for no longer than the commit takes."""
        dedup_record = inbox.dedup_record(self._database.dialect, self.name, message.source, message.id, message.topic)
        if not transaction.execute(dedup_record):
            return  # somebody else had the effect meanwhile, and ours is rolled back
        if not transaction.execute(Write(_FENCE, {"row": seq_of(job.rows[0]), "token": job.token})):
            raise LostLease
        transaction.commit()

    def _abandon(self, transaction: HandlerTransaction, work: asyncio.Future[None], resources: RunnerResources) -> None:
        def forget(ended: asyncio.Future[None]) -> None:
            resources.stuck.discard(ended)
            if not ended.cancelled():
                ended.exception()

        transaction.cut()
        if self._is_async:
            work.cancel()
        resources.stuck.add(work)
        work.add_done_callback(forget)

    async def _database_answers(self, resources: RunnerResources) -> bool:
        """If it does, the message itself may be what breaks the connection, so the attempt counts."""
        try:
            await self._database.call(resources.threads, "read", lambda connection: connection.scalar(sa.select(1)))
        except (sa.exc.SQLAlchemyError, TimeoutError):
            return False
        return True


def _lost_connection(error: Exception) -> bool:
    return isinstance(error, sa.exc.OperationalError) or getattr(error, "connection_invalidated", False)
