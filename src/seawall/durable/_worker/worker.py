"""Runs a store's handlers, routes and listeners. Any number of workers may run at once, on any machines."""

import asyncio
import contextlib
import contextvars
import os
import random
import socket
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from seawall._calls.classify.known_errors import judge_if_known
from seawall._calls.classify.verdicts import Outcome
from seawall._policies.retry import Retry
from seawall._server.health.probes import Health
from seawall._util import clock, events, validation
from seawall.durable._db import migrations, own_source
from seawall.durable._db.database import Mode
from seawall.durable._db.engines import is_read_only
from seawall.durable._message import MAX_NAME_LENGTH, to_json
from seawall.durable._queue import failure_history, poll_cycle
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import Consumer, Job
from seawall.durable._queue.dispatch import TopicRotation
from seawall.durable._queue.leases import Renewal
from seawall.durable._queue.poison import Admit, Quarantine
from seawall.durable._worker.handler_runner import HandlerRunner
from seawall.durable._worker.handlers import Handler
from seawall.durable._worker.heartbeat import WorkerHeartbeat
from seawall.durable._worker.ingest import BrokerIngest
from seawall.durable._worker.maintenance import Maintenance
from seawall.durable._worker.registry import HasRegistry, save_subscriptions
from seawall.durable._worker.runner import ConsumerRunner
from seawall.durable._worker.threads import Threads
from seawall.durable.events import WorkerFailed, WorkerTrouble

T = TypeVar("T")

_FIRST_POLL = 0.004
# While quick handlers work through their reserve, what they finish is settled this often.
_BUSY_POLL = 0.1
# An idle worker's only write is its renewal, so this is also how soon it notices that its server was demoted.
_LONGEST_BETWEEN_RENEWALS = 3.0
_RECONNECT = Retry(base=0.05, cap=2.0)
_QUIET_CONFLICTS = 3


class Worker:
    """`await worker.run()` works until `stop()`. `async with worker:` works in the background of its block.

    It looks for work every `poll` seconds, and at once after a commit in this process. On stopping, work in hand has
    `grace` seconds to end. The rest is rolled back and handed on, with no attempt used.
    """

    def __init__(
        self,
        store: HasRegistry,
        *,
        health: Health | None = None,
        poll: validation.Duration = 0.1,
        grace: validation.Duration = 20,
    ) -> None:
        self._registry, self._database, self._health = store._registry, store._registry.database, health
        self._poll = validation.seconds("poll", poll)
        self._grace = validation.seconds("grace", grace, allow_zero=True)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = self._draining = False
        self._left_behind: list[str] = []  # the consumers and listeners whose work a drain has given up on
        self._woken = asyncio.Event()
        self._started = asyncio.Event()
        self._urgent = True
        self._finished: list[Job] = []
        self._runners: dict[Consumer, ConsumerRunner] = {}
        self._ingests: list[BrokerIngest] = []
        self._quarantine, self._rotation = Quarantine(), TopicRotation()
        self._renew_at, self._between_renewals = 0.0, self._database.lease / 3
        if self._database.dialect != "sqlite":
            self._between_renewals = min(self._between_renewals, _LONGEST_BETWEEN_RENEWALS)
        self._renewed: set[str] | None = None  # the tokens that may be in the table of leases. None before any renewal
        self._maintenance = Maintenance(self._database, self._registry.maintenance_tasks)
        self._heartbeat: WorkerHeartbeat | None = None

    async def run(self, *, drain: bool = False) -> None:
        """With `drain`, return once no work is pending. It does not wait for delays, dead letters or a long outage."""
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
        if not self._urgent:  # it does not wait while this is set
            self._urgent = True
            self._nudge()

    def _nudge(self) -> None:
        """End its wait, so that it sees what has changed. Any thread may call this."""
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._woken.set)

    def _launch(self, drain: bool) -> asyncio.Task[None]:
        if self._loop is not None:
            raise RuntimeError("a worker runs once: get another from store.worker()")
        self._loop, self._draining = asyncio.get_running_loop(), drain
        # An empty context: it must inherit neither a deadline nor a trace from whoever starts it.
        return self._loop.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        if self._health is not None:
            self._heartbeat = WorkerHeartbeat(self._health, self._registry, max_age=max(60, 2 * self._database.lease))
        failed = False
        try:
            await self._serve()
        except Exception as error:
            failed = True
            events.emit(WorkerFailed(failure_history.summarize(error)))
            raise
        finally:
            if self._heartbeat is not None:
                self._heartbeat.end(failed=failed)

    async def _serve(self) -> None:
        registry, self._id, self._threads = self._registry, uuid.uuid4().hex, Threads("worker")
        self._runners = {each: self._runner_for(each) for each in registry.consumers.values()}
        background: list[asyncio.Task[None]] = []
        registry.wakers.add(self._wake)
        try:
            await self._until_it_works(self._register)
            self._started.set()
            self._ingests = [BrokerIngest(listener, self._database, self._wake) for listener in registry.listeners]
            runs = [self._maintenance.run(), *(ingest.run() for ingest in self._ingests)]
            background = [asyncio.create_task(run) for run in runs]
            for task in background:
                task.add_done_callback(lambda _: self.stop())
            await self._work(lambda: self._stopping)
            self._wind_down(background)
            give_up = clock.real_now() + self._grace
            await self._work(lambda: not self._has_jobs() or clock.real_now() >= give_up)
        finally:
            registry.wakers.discard(self._wake)
            await self._close(background)

    def _runner_for(self, consumer: Consumer) -> ConsumerRunner:
        if isinstance(consumer, Handler):
            return HandlerRunner(consumer, self._nudge, draining=self._draining)
        return ConsumerRunner(consumer, self._nudge, draining=self._draining)

    async def _register(self) -> None:
        """Before anything is dispatched, so that no message passes by a subscription of this worker."""
        await self._call("read", migrations.check)
        if await self._call("read", own_source.read) is None:
            await self._call("write", own_source.choose_once)
        await save_subscriptions(self._database, self._threads, [each.subscription for each in self._runners])

    async def _work(self, is_over: Callable[[], bool]) -> None:
        poll, runners = _FIRST_POLL, self._runners.values()
        while not is_over():
            self._woken.clear()
            found = await self._until_it_works(self._look_for_work, is_over)
            may_be_drained = self._draining and not (found or self._stopping)
            if may_be_drained and await self._until_it_works(self._is_drained, is_over):
                return await self._until_it_works(self._report_what_is_left, is_over)
            # Work tends to follow work, and a `Connection` reports its commit just before it happens.
            poll = _FIRST_POLL if found else min(2 * poll, self._poll, self._database.lease / 4)
            if not (self._urgent or any(runner.wants_cycle for runner in runners) or is_over()):
                wait = _BUSY_POLL if any(runner.in_reserve for runner in runners) else poll
                timer = asyncio.get_running_loop().call_later(wait, self._woken.set)
                await self._woken.wait()
                timer.cancel()

    async def _until_it_works(
        self, step: Callable[[], Awaitable[T]], is_over: Callable[[], bool] | None = None
    ) -> T | None:
        failures = 0
        while not (is_over() if is_over else self._stopping):
            began = clock.real_now()
            try:
                result = await step()
            except (sa.exc.SQLAlchemyError, OSError) as error:
                failures += 1
                if _is_conflict(error) and failures <= _QUIET_CONFLICTS:
                    continue
                # A restart may cure a worker whose calls hang, or that reaches only a demoted server. It cannot help
                # while the database says at once that it is down, and would take every replica out together.
                if clock.real_now() - began < self._database.timeout / 4 and not is_read_only(error):
                    self._beat()
                events.emit(WorkerTrouble("the database", failure_history.summarize(error)))
                self._started.set()  # an application should start while its database is down
                await asyncio.sleep(_RECONNECT.backoff(failures, random.random()))
            else:
                self._beat()
                return result
        return None

    def _beat(self) -> None:
        if self._heartbeat is not None and not any(runner.jammed for runner in self._runners.values()):
            self._heartbeat.beat()

    async def _look_for_work(self) -> bool:
        """Whether there was a reason for a cycle."""
        urgent, self._urgent = self._urgent, False
        self._collect()
        admit = self._admit()
        if not (urgent or self._finished or self._renewal_is_due() or admit is Admit.ONE_SUSPECT):
            seen = await self._call("read", poll_cycle.snapshot)
            if self._stopping or not seen.has_work_for(self._demands(admit)):
                return False
        return await self._cycle() or urgent

    async def _cycle(self, *, leaving: bool = False) -> bool:
        """Whether it settled or claimed anything."""
        self._collect()
        began, finished, admit = clock.real_now(), self._finished, self._admit()
        renewal = self._renewal(leaving) if leaving or self._renewal_is_due() else None
        rotation, demands = None if self._stopping else self._rotation, self._demands(admit)
        request = poll_cycle.CycleRequest(self._database.lease, finished, renewal, rotation, demands, admit)
        mode: Mode = "settle" if any(job.unrecorded for job in finished) else "claim"
        result = await self._call(mode, partial(poll_cycle.run, dialect=self._database.dialect, request=request))
        self._finished = []
        self._maintenance.count_deleted(sum(job.done for job in finished))
        if renewal:
            self._renewed = set(renewal.tokens)
            self._renew_at = began + self._between_renewals
        self._quarantine.after_cycle(admit, saw_suspect=result.saw_suspect)
        self._urgent |= result.more
        for demand in demands:
            runner = self._runners[demand.consumer]
            runner.crowded = demand.consumer in result.crowded
            runner.capacity.cycle_took(clock.real_now() - began)
            if jobs := [job for job in result.jobs if job.consumer is demand.consumer]:
                runner.start(jobs)
        for consumer, runner in self._runners.items():
            if result.snapshot.open_to(consumer) is None:
                runner.give_back_reserve()
        for event in result.events:
            events.emit(event)
        await asyncio.sleep(0)  # let the jobs begin, so that the next cycle finds those that end at once
        return bool(result.jobs or finished)

    def _collect(self) -> None:
        self._finished = [*self._finished, *(job for runner in self._runners.values() for job in runner.collect())]

    def _admit(self) -> Admit:
        runners = (runner for runner in self._runners.values() if runner.consumer.handles)
        return self._quarantine.admits(next((runner.in_hand for runner in runners if runner.in_hand), ()))

    def _demands(self, admit: Admit) -> list[Demand]:
        demands = []
        for runner in self._active_runners():
            if not (runner.consumer.handles and admit is Admit.NONE) and (demand := runner.demand()):
                demands.append(demand)
        return demands

    def _active_runners(self) -> list[ConsumerRunner]:
        return [each for each in self._runners.values() if not each.has_given_up]

    def _renewal_is_due(self) -> bool:
        return clock.real_now() >= self._renew_at

    def _renewal(self, leaving: bool) -> Renewal:
        in_hand = [job for runner in self._runners.values() for job in runner.in_hand]
        tokens = {job.token for job in in_hand}
        self._renewed = (self._renewed or set()) | tokens
        about = {
            "host": socket.gethostname()[:MAX_NAME_LENGTH],
            "pid": os.getpid(),
            "subscriptions": to_json({consumer.name: consumer.describe() for consumer in self._runners}),
            "in_flight": len(in_hand),
        }
        return Renewal(self._id, tokens, self._renewed, None if leaving else about)

    def _has_jobs(self) -> bool:
        return any(runner.in_hand for runner in self._runners.values())

    async def _is_drained(self) -> bool:
        if self._has_jobs() or self._finished or not all(each.idle or each.has_stalled for each in self._ingests):
            return False
        consumers = [runner.consumer for runner in self._active_runners()]
        return not await self._call("read", partial(poll_cycle.is_pending, consumers=consumers))

    async def _report_what_is_left(self) -> None:
        postponed = await self._call("read", partial(poll_cycle.left_postponed, consumers=list(self._runners)))
        names = [each.name for each, runner in self._runners.items() if runner.has_given_up or each in postponed]
        self._left_behind = names + [each.name for each in self._ingests if each.has_stalled]
        for name in self._left_behind:
            events.emit(WorkerTrouble(f"draining {name}", "messages that did not get through are left for later"))

    def _wind_down(self, background: list[asyncio.Task[None]]) -> None:
        """Take on nothing new."""
        self._stopping = True
        for runner in self._runners.values():
            runner.stopping = True
            runner.give_back_reserve()
        for ingest in self._ingests:
            ingest.stopping = True
        for task in background:
            if not task.cancelling():
                task.cancel()

    async def _close(self, background: list[asyncio.Task[None]]) -> None:
        self._wind_down(background)
        await asyncio.gather(*(runner.cut_short() for runner in self._runners.values()))
        if self._renewed is not None:
            await self._last_step(self._cycle(leaving=True))  # failing that, the leases run out
        ends = await asyncio.gather(*background, return_exceptions=True)
        closers = [each.close for each in self._runners] + [each.broker.close for each in self._registry.listeners]
        await asyncio.gather(*(self._last_step(close()) for close in closers))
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


def _is_conflict(error: Exception) -> bool:
    """Two workers each gave one key a head, or deadlocked. The database undid this one's cycle, as is intended."""
    verdict = judge_if_known(getattr(error, "orig", None) or error)
    return isinstance(error, sa.exc.IntegrityError) or (verdict is not None and verdict.outcome is Outcome.BUSY)
