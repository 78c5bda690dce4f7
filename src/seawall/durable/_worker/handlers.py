"""Calls a handler so that its effect, its deduplication record and the check of its lease commit together."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from seawall._calls.deadlines import deadline
from seawall._calls.errors import Rejected
from seawall._util import validation
from seawall.durable._db.database import Database
from seawall.durable._db.schema import HANDLER
from seawall.durable._message import Message
from seawall.durable._queue import failure_history, inbox
from seawall.durable._queue.consumer import CallRefused, Consumer, GiveUp, LostLease, Outage, RunnerResources
from seawall.durable._queue.rows import identity_of, payload_of
from seawall.durable._typed_data import DataType, DoesNotFit
from seawall.durable._worker.delivery import DeliveryAttempt
from seawall.durable._worker.fence import Fence
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction

# Its second argument is a `Message`, or with `batch=` a list of them.
HandlerFunction = Callable[[Any, Any], object]
# Given the handler's timeout. It may be called on the event loop, so it must not connect.
TransactionFactory = Callable[[float], HandlerTransaction]

_LARGEST_BATCH = 1000
_LONGEST_RUN = 100


class Handler(Consumer):
    kind = HANDLER
    handles = deduplicates = True

    def __init__(
        self,
        database: Database,
        function: HandlerFunction,
        name: str,
        topics: Sequence[str],
        *,
        transaction: TransactionFactory | None = None,
        batch: int | None = None,
        data: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(name, topics, **settings)
        self._database, self._function, self._takes_list = database, function, batch is not None
        self._data_type = None if data is None else DataType(data)
        self.batch = 1 if batch is None else validation.count("batch", batch)
        if self.batch > _LARGEST_BATCH:
            raise ValueError(f"batch must be at most {_LARGEST_BATCH:,}, not {batch:,}")
        self.run_length = _LONGEST_RUN if self.batch == 1 else self.batch
        inner = function if inspect.isroutine(function) or hasattr(function, "func") else type(function).__call__
        self.is_async = inspect.iscoroutinefunction(inner)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"the handler {name!r} is a generator, so calling it would do nothing")
        if self.is_async and transaction:
            raise TypeError(f"the handler {name!r} has a transaction of its own kind, so it must be a plain def")
        try:
            inspect.signature(function).bind("tx", "message")
        except TypeError:
            raise TypeError(f"the handler {name!r} must take two arguments: tx and message") from None
        # Made now: if it cannot be, the application fails to start, and no message pays for it.
        engine = database.async_engine.sync_engine if self.is_async else database.engine
        self._transaction = transaction or partial(SessionTransaction, engine, limit=database.connection_limit(engine))

    def new_transaction(self) -> HandlerTransaction:
        return self._transaction(self.timeout)

    def thread_goes_idle(self) -> None:
        """Called in a thread that has no next message. Its transactions may have kept a connection open for one."""
        if release := getattr(self._transaction, "thread_goes_idle", None):
            release()

    def new_fence(self, attempt: DeliveryAttempt) -> Fence:
        return Fence(self._database.dialect, attempt)

    def run(self, transaction: HandlerTransaction, fence: Fence, messages: list[Message]) -> None:
        """One attempt of a plain `def`."""
        transaction.fence, argument = fence, self._argument(messages, fence.attempt)
        if fence.attempt.is_part_of_a_failed_batch:
            self._refuse_if_partly_committed(fence)
        try:
            with deadline(self.timeout):
                try:
                    result = self._function(transaction.open(), argument)
                    if inspect.iscoroutine(result):
                        result.close()
                        raise TypeError("the handler is a plain def that returned a coroutine: make it an async def")
                    transaction.commit()
                finally:
                    transaction.close()
        except Exception as error:
            self._raise_if_blameless(error, transaction.beginning or (_lost_connection(error) and self._is_down()))
            raise

    async def run_async(
        self, transaction: HandlerTransaction, fence: Fence, messages: list[Message], resources: RunnerResources
    ) -> None:
        """One attempt of an `async def`."""
        assert isinstance(transaction, SessionTransaction)
        transaction.fence, argument = fence, self._argument(messages, fence.attempt)
        if fence.attempt.is_part_of_a_failed_batch:
            await resources.threads.run(partial(self._refuse_if_partly_committed, fence))
        try:
            with deadline(self.timeout):
                has_returned = False
                try:
                    await self._function(transaction.open_async(), argument)  # type: ignore[misc]
                    has_returned = True
                finally:
                    await transaction.end_async(commit=transaction.commit if has_returned else None)
        except Exception as error:
            is_down = transaction.beginning or (_lost_connection(error) and await resources.threads.run(self._is_down))
            self._raise_if_blameless(error, is_down)
            raise

    def _argument(self, messages: list[Message], attempt: DeliveryAttempt) -> Message | list[Message]:
        if data_type := self._data_type:
            # The stored text has all the digits of a number. Of two copies of a message, the first is handled.
            rows = [job.rows[index] for job, index in reversed(attempt.items)]
            payloads = {identity_of(row): payload_of(row) for row in rows}
            try:
                messages = [
                    dataclasses.replace(each, data=data_type.read(payloads[each.id, each.source, each.topic]))
                    for each in messages
                ]
            except DoesNotFit as error:
                raise GiveUp(str(error)) from None
        return messages if self._takes_list else messages[0]

    def _raise_if_blameless(self, error: Exception, database_is_down: bool) -> None:
        """Raise the `Postpone` that stands for the error, if the message had no part in it."""
        if isinstance(error, LostLease):
            return
        if database_is_down:
            raise Outage(f"the database is not available: {failure_history.summarize(error)}") from error
        for cause in (error, error.__cause__):
            if isinstance(cause, Rejected) and not isinstance(error, GiveUp):
                raise CallRefused(failure_history.summarize(cause), cause.retry_after) from error

    def _is_down(self) -> bool:
        """If the database answers, the message itself may be what breaks the connection."""
        try:
            with self._database.open("read") as connection:
                connection.scalar(sa.select(1))
        except (sa.exc.SQLAlchemyError, TimeoutError):
            return True
        return False

    def _refuse_if_partly_committed(self, fence: Fence) -> None:
        """A claim checks this for each message. The parts of a batch run again without a new claim."""
        try:
            with self._database.open("read") as connection:
                found = inbox.look_up(connection, self._database.dialect, list(fence.jobs))
        except sa.exc.SQLAlchemyError as error:
            self._raise_if_blameless(error, database_is_down=True)
        if found.recorded:
            raise LostLease  # the whole batch did commit. Settling and the next claim find the records
        if found.begun:
            raise GiveUp(inbox.PARTLY_COMMITTED)


def _lost_connection(error: Exception) -> bool:
    return isinstance(error, sa.exc.OperationalError) or getattr(error, "connection_invalidated", False)
