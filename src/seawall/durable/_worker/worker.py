"""Runs a store's handlers, routes and listeners. Any number of workers may run at once, on any machines."""

import asyncio
import contextlib
import contextvars
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util import events, validation
from seawall.durable._db import migrations, own_source
from seawall.durable._db.database import Mode
from seawall.durable._queue import failure_history, poll_cycle, subscriptions
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import Job
from seawall.durable._worker.heartbeat import WorkerHeartbeat
from seawall.durable._worker.ingest import BrokerIngest
from seawall.durable._worker.maintenance import Maintenance
from seawall.durable._worker.runner import ConsumerRunner
from seawall.durable._worker.threads import Threads
from seawall.durable.events import WorkerFailed, WorkerTrouble

if TYPE_CHECKING:
    from seawall._server.health.probes import Health
    from seawall.durable._store import Store

T = TypeVar("T")

_FIRST_POLL = 0.004
_RECONNECT = Retry(base=0.05, cap=2.0)


class Worker:
    """`await worker.run()` works until `stop()`. `async with worker:` works in the background of its block.

    It looks for work every `poll` seconds, and at once after a commit in this process. On stopping, work in hand has
    `grace` seconds to end. The rest is rolled back and handed on, with no attempt used.
    """

    def __init__(
        self,
        store: "Store",
        *,
        health: "Health | None" = None,
        poll: validation.Duration = 0.1,
        grace: validation.Duration = 20,
    ) -> None:
        self._store, self._database, self._health = store, store._database, health
        self._poll = validation.seconds("poll", poll)
        self._grace = validation.seconds("grace", grace, allow_zero=True)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = False
        self._woken = asyncio.Event()
        self._started = asyncio.Event()
        self._urgent = True
        self._finished: list[Job] = []
        self._runners: list[ConsumerRunner] = []
        self._ingests: list[BrokerIngest] = []
        # A message that is suspected of killing workers waits to run alone.
        self._hushed = False
        self._renew_at = 0.0
        self._maintenance = Maintenance(store._database, store._maintenance_tasks)
        self._heartbeat: WorkerHeartbeat | None = None

    async def run(self, *, drain: bool = False) -> None:
        """With `drain`, return once no work is pending. Delayed messages and dead letters are not waited for."""
        await self._launch(drain)

    def stop(self) -> None:
        """Ask it to stop. Any thread or signal handler may call this."""
        self._stopping = True
        self._wake()

    async def __aenter__(self) -> Self:
        self._task = self._launch(drain=False)
        started = asyncio.create_task(self._started.wait())
        try:
            await asyncio.wait([self._task, started], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._task.cancel()
            raise
        finally:
            started.cancel()
        if self._task.done():
            self._task.result()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.stop()
        await self._task

    def _wake(self) -> None:
        """Have it look for work now. Any thread may call this."""
        self._urgent = True
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._woken.set)

    def _launch(self, drain: bool) -> asyncio.Task[None]:
        if self._loop is not None:
            raise RuntimeError("a worker runs once: get another from store.worker()")
        self._loop = asyncio.get_running_loop()
        # An empty context: it must inherit neither a deadline nor a trace from whoever starts it.
        return self._loop.create_task(self._run(drain), context=contextvars.Context())

    async def _run(self, drain: bool) -> None:
        if self._health is not None:
            self._heartbeat = WorkerHeartbeat(self._health, self._store, max_age=max(60, 2 * self._database.lease))
        failed = False
        try:
            await self._serve(drain)
        except Exception as error:
            failed = True
            events.emit(WorkerFailed(failure_history.summarize(error)))
            raise
        finally:
            if self._heartbeat is not None:
                self._heartbeat.end(failed=failed)

    async def _serve(self, drain: bool) -> None:
        self._id, self._threads = uuid.uuid4().hex, Threads("worker")
        self._runners = [ConsumerRunner(consumer, self._on_finish) for consumer in self._store._consumers.values()]
        background: list[asyncio.Task[None]] = []
        self._store._wakers.add(self._wake)
        try:
            await self._until_it_works(self._register)
            self._started.set()
            self._ingests = [BrokerIngest(listener, self._database, self._wake) for listener in self._store._listeners]
            runs = [self._maintenance.run(), *(ingest.run() for ingest in self._ingests)]
            background = [asyncio.create_task(run) for run in runs]
            for task in background:
                task.add_done_callback(lambda _: self.stop())
            await self._work(drain, lambda: self._stopping)
            self._wind_down(background)
            give_up = time.monotonic() + self._grace
            await self._work(False, lambda: not self._in_hand() or time.monotonic() >= give_up)
        finally:
            self._store._wakers.discard(self._wake)
            await self._close(background)

    async def _register(self) -> None:
        """Before anything is dispatched, so that no message passes by a subscription of this worker."""
        await self._call("read", migrations.check)
        await self._call("write", own_source.choose_once)
        wanted = [runner.consumer.subscription for runner in self._runners]
        await self._call("write", partial(subscriptions.save, wanted=wanted))

    async def _work(self, drain: bool, is_over: Callable[[], bool]) -> None:
        poll = _FIRST_POLL
        while not is_over():
            self._woken.clear()
            found = await self._until_it_works(self._look_for_work, is_over)
            if drain and not found and await self._until_it_works(self._is_drained, is_over):
                return
            # Work tends to follow work, and a `Connection` reports its commit just before it happens.
            poll = _FIRST_POLL if found else min(2 * poll, self._poll, self._database.lease / 4)
            if not (self._urgent or self._finished or is_over()):
                timer = asyncio.get_running_loop().call_later(poll, self._woken.set)
                await self._woken.wait()
                timer.cancel()

    async def _until_it_works(
        self, step: Callable[[], Awaitable[T]], is_over: Callable[[], bool] | None = None
    ) -> T | None:
        failures = 0
        while not (is_over() if is_over else self._stopping):
            began = time.monotonic()
            try:
                result = await step()
            except (sa.exc.SQLAlchemyError, OSError) as error:
                failures += 1
                # A restart may cure a worker whose calls hang. It cannot help while the database says at once that it
                # is down, and would take every replica out together.
                if time.monotonic() - began < self._database.timeout / 4:
                    self._beat()
                events.emit(WorkerTrouble("the database", failure_history.summarize(error)))
                self._started.set()  # an application should start while its database is down
                await asyncio.sleep(_RECONNECT.backoff(failures, random.random()))
            else:
                self._beat()
                return result
        return None

    def _beat(self) -> None:
        if self._heartbeat is not None and not any(runner.jammed for runner in self._runners):
            self._heartbeat.beat()

    async def _look_for_work(self) -> bool:
        """Whether there was a reason for a round."""
        urgent, self._urgent = self._urgent, False
        if not (urgent or self._finished or self._renewal_is_due() or self._wants_suspect()):
            seen = await self._call("read", poll_cycle.snapshot)
            if self._stopping or not seen.has_work_for(self._demands()):
                return False
        return await self._round() or urgent

    async def _round(self) -> bool:
        began, finished, suspect_only = time.monotonic(), list(self._finished), self._wants_suspect()
        held = {job.token for job in self._in_hand()}
        renew = held if self._renewal_is_due() else None
        demands = self._demands()
        request = poll_cycle.CycleRequest(
            self._id, self._database.lease, finished, renew, demands, not self._stopping, suspect_only
        )
        result = await self._call("claim", partial(poll_cycle.run, dialect=self._database.dialect, request=request))
        del self._finished[: len(finished)]
        self._maintenance.count_deleted(sum(job.done for job in finished))
        if renew is not None or not held:
            self._renew_at = began + self._database.lease / 3
        self._hushed = result.saw_suspect or (self._hushed and not suspect_only)
        self._urgent |= result.more or bool(result.crowded)
        runners = {runner.consumer: runner for runner in self._runners}
        for demand in demands:
            runners[demand.consumer].crowded = demand.consumer.name in result.crowded
        for job in result.jobs:
            runners[job.consumer].start(job)
        for event in result.events:
            events.emit(event)
        await asyncio.sleep(0)  # let the jobs begin, so that the next round finds those that end at once
        return bool(result.jobs or finished)

    def _demands(self) -> Sequence[Demand]:
        running = [job for job in self._in_hand() if job.consumer.handles]
        hold_back = bool(running) and (self._hushed or running[0].alone)
        runners = [runner for runner in self._runners if not (hold_back and runner.consumer.handles)]
        if self._wants_suspect():
            for runner in runners:
                runner.crowded = True
        return [demand for runner in runners if (demand := runner.demand())]

    def _wants_suspect(self) -> bool:
        return self._hushed and not any(runner.running for runner in self._runners if runner.consumer.handles)

    def _renewal_is_due(self) -> bool:
        return time.monotonic() >= self._renew_at and any(runner.running for runner in self._runners)

    def _in_hand(self) -> list[Job]:
        return [job for runner in self._runners for job in runner.running]

    def _on_finish(self, job: Job) -> None:
        self._finished.append(job)
        self._woken.set()

    async def _is_drained(self) -> bool:
        if self._in_hand() or self._finished or not all(ingest.idle for ingest in self._ingests):
            return False
        return not await self._call("read", partial(poll_cycle.is_pending, names=list(self._store._consumers)))

    def _wind_down(self, background: list[asyncio.Task[None]]) -> None:
        """Take on nothing new."""
        self._stopping = True
        for runner in self._runners:
            runner.stopping = True
        for ingest in self._ingests:
            ingest.stopping = True
        for task in background:
            if not task.cancelling():
                task.cancel()

    async def _close(self, background: list[asyncio.Task[None]]) -> None:
        self._wind_down(background)
        await asyncio.gather(*(runner.cut_short() for runner in self._runners))
        if self._finished:
            await self._last_step(self._round())  # failing that, the leases run out
        ends = await asyncio.gather(*background, return_exceptions=True)
        closers = [runner.consumer for runner in self._runners] + [each.broker for each in self._store._listeners]
        await asyncio.gather(*(self._last_step(each.close()) for each in closers))
        await self._last_step(self._database.close_async())
        self._threads.close()
        for end in ends:
            if isinstance(end, Exception):
                raise end

    async def _last_step(self, step: Coroutine[Any, Any, object]) -> None:
        try:
            await asyncio.wait_for(step, 4)
        except Exception as error:
            events.emit(WorkerTrouble("stopping", failure_history.summarize(error)))

    async def _call(self, mode: Mode, work: Callable[[sa.Connection], T]) -> T:
        return await self._database.call(self._threads, mode, work)
