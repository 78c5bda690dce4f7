"""One consumer at work in one worker: it asks for jobs, runs their attempts, and hands the jobs back when they end."""

import asyncio
import contextlib
import contextvars
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from seawall._util import clock, events
from seawall.durable import hooks
from seawall.durable._db.sql import BATCH
from seawall.durable._message import Message
from seawall.durable._queue import retries
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import Consumer, Job, LeftToOthers, LostLease, Outage, RunnerResources
from seawall.durable._queue.rows import message_of
from seawall.durable._queue.subscriptions import matches
from seawall.durable._worker import verdicts
from seawall.durable._worker.capacity import PROBES, Capacity
from seawall.durable._worker.delivery import Delivery, DeliveryAttempt, deliveries_of
from seawall.durable._worker.threads import Threads
from seawall.durable.events import Delivered

_MAX_BYTES_HELD = 32 * 1024 * 1024
_MAX_STUCK = 32
_FOLLOWERS_PER_CLAIM = 1000
# A run of one key's messages is written down at least this often, so that a crash repeats little of it.
_RUN_SECONDS = 1.0
# The next cycle stores a receiver's Retry-After, where an operator can lift it. The runner only bridges that gap.
_LONGEST_OWN_HOLD = 1.0

_NOT_REPORTED = contextlib.nullcontext()


class ConsumerRunner:
    """Its public methods belong to the event loop. A subclass may run attempts in threads, which then use the rest."""

    def __init__(self, consumer: Consumer, wake: Callable[[], None], *, draining: bool = False) -> None:
        self.consumer, self._draining = consumer, draining
        self.in_hand: set[Job] = set()  # until `collect` has returned them
        self.crowded = False
        self.stopping = False
        self.capacity = Capacity(consumer.concurrency, consumer.batch)
        self._wake = wake
        self._resources = RunnerResources(Threads(consumer.name))
        self._waiting: deque[tuple[Delivery, float]] = deque()  # each with the time of its claim
        self._finished: deque[Delivery] = deque()
        self._tasks: dict[Delivery, asyncio.Task[None]] = {}
        self._deliveries = self._bytes = self._low_water = 0
        self._has_woken = False
        self._own_fault: Exception | None = None

    @property
    def jammed(self) -> bool:
        """So many attempts have outlived their timeout that it takes no more. Only a restart may help."""
        return len(self._resources.stuck) >= _MAX_STUCK

    @property
    def has_given_up(self) -> bool:
        """`drain()` leaves the rest of this consumer's work for later, since nothing gets through."""
        return self._draining and self.capacity.has_stalled

    @property
    def in_reserve(self) -> int:
        """How many deliveries wait for a free slot."""
        return max(0, self._deliveries - len(self._finished) - self.consumer.concurrency)

    @property
    def wants_cycle(self) -> bool:
        """While much waits in the reserve, finished jobs are left to gather, so that one cycle settles many.

        That includes the time in which it is too well stocked for a cycle to claim anything.
        """
        return bool(self._finished) and self.in_reserve <= min(self._low_water, self.capacity.reserve // 2)

    def demand(self) -> Demand | None:
        consumer, capacity = self.consumer, self.capacity
        keys = capacity.room(self._deliveries, clock.real_now()) * consumer.batch
        well_stocked = self.in_reserve > capacity.reserve // 2
        if keys <= 0 or well_stocked or self._bytes >= _MAX_BYTES_HELD or self.jammed or self.stopping:
            return None
        # A batch has no use for more rows than fill it.
        followers = _FOLLOWERS_PER_CLAIM if consumer.batch == 1 else keys
        room, unwanted = _MAX_BYTES_HELD - self._bytes, capacity.leaves_to_others(clock.real_now())
        return Demand(consumer, keys, room, self.crowded, followers, self._keys_to_follow(), unwanted)

    def start(self, jobs: Sequence[Job]) -> None:
        now = clock.real_now()
        self.in_hand.update(jobs)
        self._bytes += sum(job.size for job in jobs)
        deliveries = [(each, now) for each in deliveries_of(jobs, self.consumer.batch)]
        self._deliveries += len(deliveries)
        self._low_water = self.in_reserve // 2
        self.capacity.claimed(now, random.random())
        self._waiting += deliveries
        self._fill_slots()

    def collect(self) -> list[Job]:
        """The jobs that have ended since the last call."""
        self._has_woken = False
        if self._own_fault and not self.stopping:
            raise RuntimeError(f"the runner of {self.consumer.name!r} has failed") from self._own_fault
        with contextlib.suppress(IndexError):  # nothing waits
            if clock.real_now() - self._waiting[0][1] > self.capacity.reserve_lasts:
                self.capacity.slowed_down()
                self.give_back_reserve()
        jobs: list[Job] = []
        while self._finished:
            jobs += self._finished.popleft().jobs
            self._deliveries -= 1
        self.in_hand.difference_update(jobs)
        self._bytes -= sum(job.size for job in jobs)
        return jobs

    def give_back_reserve(self) -> None:
        while delivery := self._take():
            self._finish(delivery)

    async def cut_short(self) -> None:
        """Cancel what still runs, and give it back with no attempt used."""
        self.give_back_reserve()
        await asyncio.sleep(0)  # a task that has not begun would not run its `finally`
        if tasks := list(self._tasks.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2)
        self._resources.threads.close()

    def _fill_slots(self) -> None:
        """A task takes one delivery after another, so more are added only for as long as they leave some waiting."""
        most = min(self.consumer.concurrency, 2 * len(self._tasks) + PROBES)  # all of an outage's probes are sent
        while len(self._tasks) < most and (delivery := self._take()):
            # An empty context, since the caller may be the task of the message before.
            self._tasks[delivery] = asyncio.create_task(self._work(delivery), context=contextvars.Context())
        if self._waiting and len(self._tasks) < self.consumer.concurrency:
            asyncio.get_running_loop().call_soon(self._fill_slots)

    async def _work(self, delivery: Delivery) -> None:
        try:
            await self._deliver(delivery)
            while following := self._take():
                self._tasks[following] = self._tasks.pop(delivery)
                self._finish(delivery)
                await self._deliver(delivery := following)
        except Exception as error:
            self._break_down(error)
        finally:
            del self._tasks[delivery]
            self._finish(delivery)
            self._fill_slots()

    async def _deliver(self, delivery: Delivery) -> None:
        while not delivery.is_over and (attempt := self._next_attempt(delivery)):
            [(job, index)] = attempt.items
            try:
                if self._takes(job, message := message_of(job.rows[index])):
                    with self._reported([message]):
                        await self.consumer.deliver(message, job.rows[index], job, self._resources)
            except Exception as error:
                self._end(attempt, error)
            else:
                self._end(attempt, None)

    def _break_down(self, error: Exception) -> None:
        """For an error that is no attempt's. It ends the worker, which would otherwise hold the job for ever."""
        self._own_fault = error
        self._wake()

    def _keys_to_follow(self) -> int:
        return BATCH

    def _take(self) -> Delivery | None:
        try:
            return self._waiting.popleft()[0]
        except IndexError:
            return None

    def _next_attempt(self, delivery: Delivery) -> DeliveryAttempt | None:
        if delivery.is_over or self.jammed or self.has_given_up:
            return None
        now = clock.real_now()
        if delivery.began is None:
            delivery.began = now
        elif self.stopping or (self.consumer.batch == 1 and now - delivery.began > _RUN_SECONDS):
            return None
        return delivery.next_attempt()

    def _takes(self, job: Job, message: Message) -> bool:
        """False for a topic that was removed from the subscription with orders to discard its messages."""
        ours = self.consumer.subscription
        if not ours.patterns or ours.takes(message.topic):
            return True
        if job.stored.takes(message.topic):
            pattern = next(each for each in job.stored.patterns if matches(each, message.topic))
            raise LeftToOthers(
                f"the subscription is stored with the topic {pattern!r}, but this worker's code does not take it. "
                "If no newer worker will, run `seawall db unsubscribe`"
            )
        return False

    def _reported(self, messages: Sequence[Message]) -> contextlib.AbstractContextManager[None]:
        return self._with_hooks_and_events(messages) if hooks.around_delivery or events.listeners else _NOT_REPORTED

    @contextlib.contextmanager
    def _with_hooks_and_events(self, messages: Sequence[Message]) -> Iterator[None]:
        name, began = self.consumer.name, clock.real_now()
        with contextlib.ExitStack() as stack:
            for message in messages:
                for hook in hooks.around_delivery:
                    stack.enter_context(hook(name, message))
            yield
            for message in messages:
                events.emit(Delivered(name, message.topic, message.id, clock.real_now() - began))

    def _end(self, attempt: DeliveryAttempt, error: Exception | None) -> None:
        delivery = attempt.delivery
        if error is None:
            delivery.succeeded(attempt)
            self._note_return(delivery)
        elif isinstance(error, LostLease):
            for job, _ in attempt.items:
                job.lost_lease = True
            delivery.is_over = True
        elif len(attempt.items) > 1 and not isinstance(error, Outage):
            delivery.failed(attempt)
        else:
            self._fail(attempt, error)

    def _note_return(self, delivery: Delivery) -> None:
        setback, now = delivery.jobs[0].setback, clock.real_now()
        if setback is None:
            return self.capacity.progressed(now)
        self.capacity.outage_ended()
        if setback == "postponed":
            self.capacity.postponed(delivery.began or now, now)

    def _fail(self, attempt: DeliveryAttempt, error: Exception) -> None:
        now, wait = clock.real_now(), 0.0
        if isinstance(error, Outage):
            hold = min(retries.bounded(error.retry_after), _LONGEST_OWN_HOLD)
            wait = self.capacity.met_outage(now, hold, random.random())
            for delivery in [attempt.delivery, *(self._tasks if hold else ())]:
                delivery.is_over = True
            if not self.capacity.may_go_on(now):
                self.give_back_reserve()
        elif isinstance(error, LeftToOthers):
            self.capacity.left_to_others(str(error), now)
        for job, index in attempt.items:
            if job.failure is None:
                job.failure = verdicts.judge(error, job, job.rows[index], wait)
                if job.failure.counts_in == "attempts" or job.failure.retry_in is None:
                    self.capacity.progressed(now)
                else:
                    self.capacity.postponed(attempt.delivery.began or now, now)
        attempt.delivery.failed(attempt)

    def _finish(self, delivery: Delivery) -> None:
        if delivery.began is not None:
            self.capacity.delivery_took(clock.real_now() - delivery.began)
        self._finished.append(delivery)
        if not self._has_woken and self.wants_cycle:
            self._has_woken = True
            self._wake()
