"""One consumer at work in one worker: how much it may take on, and what each attempt's end means."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable

from seawall._policies.retry import Retry
from seawall._util import events
from seawall.durable import hooks
from seawall.durable._db.sql import BATCH, Row
from seawall.durable._queue import failure_history
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import Consumer, Failure, GiveUp, Job, LostLease, Postpone, RunnerResources
from seawall.durable._queue.rows import message_of
from seawall.durable._worker.threads import Threads
from seawall.durable.events import Delivered, DeliveryFailed, DeliveryPostponed, DuplicateDropped, LeaseLost

_MAX_BYTES_HELD = 32 * 1024 * 1024
_MAX_STUCK = 32
# A run of one key's messages is written down at least this often, so that a crash repeats little of it.
_RUN_SECONDS = 1.0

# This many postponements with no success between them are an outage. Then only a few messages try, now and again.
_OUTAGE_STREAK = 5
_PROBES = 10
_POSTPONEMENT = Retry(base=0.25, cap=2.0, jitter="additive")
_LONGEST_POSTPONEMENT = 3600

_HANDED_BACK = Failure("the worker stopped", None, retry_in=0, uses_attempt=False)


class ConsumerRunner:
    def __init__(self, consumer: Consumer, on_finish: Callable[[Job], None]) -> None:
        self.consumer = consumer
        self.running: dict[Job, asyncio.Task[None]] = {}
        self.crowded = False
        self.stopping = False
        self._on_finish = on_finish
        self._resources = RunnerResources(Threads(consumer.name), set())
        self._bytes = 0
        self._streak = 0
        self._probings = 0
        self._next_probe = 0.0

    @property
    def jammed(self) -> bool:
        """So many attempts have outlived their timeout that it takes no more. Only a restart may help."""
        return len(self._resources.stuck) >= _MAX_STUCK

    def demand(self) -> Demand | None:
        lanes = self.consumer.concurrency - len(self.running)
        if self._streak >= _OUTAGE_STREAK:
            lanes = min(lanes, _PROBES) if time.monotonic() >= self._next_probe else 0
        if lanes <= 0 or self._bytes >= _MAX_BYTES_HELD or self.jammed or self.stopping:
            return None
        return Demand(self.consumer, lanes, _MAX_BYTES_HELD - self._bytes, BATCH if self.crowded else min(lanes, BATCH))

    def start(self, job: Job) -> None:
        self._bytes += job.size
        self.running[job] = asyncio.create_task(self._work(job))
        if self._streak >= _OUTAGE_STREAK and (now := time.monotonic()) >= self._next_probe:
            self._probings += 1
            self._next_probe = now + _POSTPONEMENT.backoff(self._probings, random.random())

    async def cut_short(self) -> None:
        """Cancel what still runs, and hand it back with no attempt used."""
        await asyncio.sleep(0)  # a task that has not begun would not run its `finally`
        if tasks := list(self.running.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2)
        self._resources.threads.close()

    async def _work(self, job: Job) -> None:
        ends = time.monotonic() + _RUN_SECONDS
        try:
            for row in job.rows:
                if job.done and (self.stopping or time.monotonic() > ends):
                    break
                try:
                    await self._attempt(job, row)
                except Exception as error:
                    job.failure = self._judge(error, row)
                    break
                job.done += 1
                self._streak = self._probings = 0
        except asyncio.CancelledError:
            job.failure = _HANDED_BACK
            raise
        finally:
            del self.running[job]
            self._bytes -= job.size
            self._on_finish(job)

    async def _attempt(self, job: Job, row: Row) -> None:
        consumer, message = self.consumer, message_of(row)
        if job.handled_before:
            events.emit(DuplicateDropped(consumer.name, message.topic, message.id))
        elif consumer.subscription.patterns and not consumer.subscription.takes(message.topic):
            # If the stored subscription does not take the topic either, it was removed with orders to discard.
            if job.stored.takes(message.topic):
                raise Postpone(
                    "the subscription is stored with this topic, but this worker's code does not take it. "
                    "If no newer worker will, run `seawall db unsubscribe`",
                    retry_after=2,
                )
        elif not (hooks.around_delivery or events.listeners):
            await consumer.deliver(message, row, job, self._resources)
        else:
            began = time.monotonic()
            with contextlib.ExitStack() as stack:
                for hook in hooks.around_delivery:
                    stack.enter_context(hook(consumer.name, message))
                await consumer.deliver(message, row, job, self._resources)
                events.emit(Delivered(consumer.name, message.topic, message.id, time.monotonic() - began))

    def _judge(self, error: Exception, row: Row) -> Failure:
        about = self.consumer.name, row.topic, row.id
        if isinstance(error, LostLease):
            events.emit(LeaseLost(*about))
            return _HANDED_BACK
        if isinstance(error, Postpone):
            self._streak += 1
            asked = error.retry_after if error.retry_after and math.isfinite(error.retry_after) else 0
            wait = _POSTPONEMENT.backoff(self._probings + 1, random.random(), min(asked, _LONGEST_POSTPONEMENT))
            events.emit(DeliveryPostponed(*about, str(error), wait))
            return Failure(str(error), None, wait, uses_attempt=False)
        attempt, summary = row.attempts + 1, failure_history.summarize(error)
        if isinstance(error, GiveUp) or attempt >= self.consumer.retry.attempts:
            return Failure(summary, failure_history.trace(error), retry_in=None)
        wait = self.consumer.retry.backoff(attempt, random.random())
        events.emit(DeliveryFailed(*about, attempt, summary, wait))
        return Failure(summary, failure_history.trace(error), wait)
