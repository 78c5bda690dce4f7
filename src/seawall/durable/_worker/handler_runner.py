"""Runs a handler's attempts, in threads for a plain `def` and in tasks for an `async def`, and enforces the timeout.

A thread takes one delivery after another without going back to the event loop, which would cost more than a quick
handler does. One timer on the loop watches all the attempts. It abandons an attempt that overruns: the transaction is
cut off, the attempt counts as failed, and another thread or task takes its place.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass

from seawall._util import clock, events
from seawall.durable._db.sql import BATCH
from seawall.durable._message import Message
from seawall.durable._queue import inbox
from seawall.durable._queue.consumer import GiveUp, Outage
from seawall.durable._queue.rows import identity_of, message_of
from seawall.durable._worker.delivery import Delivery, DeliveryAttempt
from seawall.durable._worker.fence import Fence
from seawall.durable._worker.handlers import Handler
from seawall.durable._worker.runner import ConsumerRunner
from seawall.durable._worker.threads import as_exception
from seawall.durable._worker.transactions import HandlerTransaction
from seawall.durable.events import DuplicateDropped

# See `_keys_to_follow`.
_FEW_KEYS = 4
_NO_CONNECTION = (
    "the database is not available, or other handlers hold its connections: none came in time for a timeout of {:g} s"
)


@dataclass(eq=False, slots=True)
class _RunningAttempt:
    """An attempt in progress. Whoever removes it from the runner's `_calls` decides how the attempt ends."""

    attempt: DeliveryAttempt
    ends_at: float
    transaction: HandlerTransaction
    fence: Fence
    # Reported only if the attempt succeeds. Otherwise the copies come again, in a part of the batch or a later claim.
    dropped: tuple[DuplicateDropped, ...] = ()


class HandlerRunner(ConsumerRunner):
    def __init__(self, handler: Handler, wake: Callable[[], None], *, draining: bool = False) -> None:
        super().__init__(handler, wake, draining=draining)
        self._handler = handler
        self._calls: dict[_RunningAttempt, bool] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None
        self._lock = threading.Lock()
        self._threads_at_work = 0
        self._uses_tx = True

    async def cut_short(self) -> None:
        self.give_back_reserve()
        tasks = list(self._tasks.values())
        # A thread that is between two attempts ends its delivery by itself, at once.
        give_up = clock.real_now() + 2
        while self._deliveries > len(self._finished) and clock.real_now() < give_up:
            for call in list(self._calls):
                if self._abandon(call):
                    self._finish(call.attempt.delivery)
            self.give_back_reserve()
            await asyncio.sleep(0.001)
        if tasks:
            await asyncio.wait(tasks, timeout=2)
        if self._timer:
            self._timer.cancel()
        self._resources.threads.close()

    def _keys_to_follow(self) -> int:
        """A message's record is written before the next of its key begins, so a run costs a transaction for each.

        A handler that does not use its own is better off with many keys at once, whose records are written together.
        """
        return BATCH if self._uses_tx or self.consumer.batch > 1 else _FEW_KEYS - self._deliveries

    def _fill_slots(self) -> None:
        if self._timer is None:
            self._watch()
        if self._handler.is_async:
            return super()._fill_slots()
        with self._lock:
            wanted = min(self.consumer.concurrency - self._threads_at_work, len(self._waiting))
            self._threads_at_work += wanted
        for _ in range(wanted):
            self._resources.threads.run(self._work_in_thread).add_done_callback(self._check_thread)

    def _check_thread(self, ended: asyncio.Future[None]) -> None:
        if isinstance(error := ended.exception(), Exception):
            self._break_down(error)

    def _work_in_thread(self) -> None:
        while True:
            with self._lock:
                if (delivery := self._take()) is None:
                    self._threads_at_work -= 1
                    break
            while call := self._next_call(delivery):
                error = None
                try:
                    contextvars.Context().run(self._run, call)  # no variable may leak to the next message
                except BaseException as raised:
                    error = as_exception(raised)
                if not self._returned(call, error):
                    return self._handler.thread_goes_idle()
            self._finish(delivery)
        self._handler.thread_goes_idle()

    async def _work(self, delivery: Delivery) -> None:
        try:
            await self._attempt_in_task(delivery)
        except Exception as error:
            self._break_down(error)

    async def _attempt_in_task(self, delivery: Delivery) -> None:
        """One attempt. The next gets a task of its own, so that nothing leaks from one message to another."""
        if (call := self._next_call(delivery)) is None:
            delivery.is_over = True
        else:
            error = None
            try:
                if messages := self._messages(call):
                    with self._reported(messages):
                        await self._handler.run_async(call.transaction, call.fence, messages, self._resources)
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as raised:
                error = as_exception(raised)
            if not self._returned(call, error):
                return
        del self._tasks[delivery]
        self._resume(delivery)

    def _run(self, call: _RunningAttempt) -> None:
        if messages := self._messages(call):
            with self._reported(messages):
                self._handler.run(call.transaction, call.fence, messages)

    def _next_call(self, delivery: Delivery) -> _RunningAttempt | None:
        if (attempt := self._next_attempt(delivery)) is None:
            return None
        handler = self._handler
        call = _RunningAttempt(
            attempt, clock.real_now() + handler.timeout, handler.new_transaction(), handler.new_fence(attempt)
        )
        self._calls[call] = True
        return call

    def _messages(self, call: _RunningAttempt) -> list[Message]:
        """Those of the attempt that are still to be handled. They are added to its fence."""
        messages = []
        for job, index in call.attempt.items:
            row, digest = job.rows[index], job.digests[index]
            if digest in job.recorded or digest in call.fence.jobs or digest in call.attempt.delivery.handled:
                id, _, topic = identity_of(row)
                call.dropped += (DuplicateDropped(self.consumer.name, topic, id),)
            elif digest in job.partly_committed:
                raise GiveUp(inbox.PARTLY_COMMITTED)
            elif self._takes(job, message := message_of(row)):
                messages.append(message)
                call.fence.jobs[digest] = job
        return messages

    def _returned(self, call: _RunningAttempt, error: Exception | None) -> bool:
        """End the attempt. False if it had been abandoned, and then its delivery is no longer the caller's."""
        if not self._calls.pop(call, False):
            self._resources.stuck.discard(call)
            return False
        if error is None:
            for event in call.dropped:
                events.emit(event)
            if call.fence.jobs:
                self._uses_tx = call.fence.has_begun
                call.fence.note_success()
        self._end(call.attempt, error)
        return True

    def _resume(self, delivery: Delivery) -> None:
        if delivery.is_over:
            self._finish(delivery)
        else:
            self._waiting.appendleft((delivery, clock.real_now()))
        self._fill_slots()

    def _watch(self) -> None:
        now, timeout = clock.real_now(), self.consumer.timeout
        calls = list(self._calls)
        wait = min((call.ends_at - now for call in calls if call.ends_at > now), default=timeout)
        self._timer = asyncio.get_running_loop().call_later(wait, self._watch, context=contextvars.Context())
        for call in calls:
            is_blameless = call.transaction.beginning or call.transaction.was_kept_waiting
            if call.ends_at <= now and self._abandon(call):
                late = f"the handler did not end within its timeout of {timeout:g} s"
                self._end(call.attempt, Outage(_NO_CONNECTION.format(timeout)) if is_blameless else TimeoutError(late))
                self._resume(call.attempt.delivery)

    def _abandon(self, call: _RunningAttempt) -> bool:
        """False if the attempt has returned meanwhile."""
        self._resources.stuck.add(call)
        if not self._calls.pop(call, False):
            self._resources.stuck.discard(call)
            return False
        call.transaction.abort()
        if self._handler.is_async:
            self._tasks.pop(call.attempt.delivery).cancel()
        else:
            with self._lock:
                self._threads_at_work -= 1
        return True
