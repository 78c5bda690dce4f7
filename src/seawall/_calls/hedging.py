"""Hedging: when an async attempt is slower than nearly all recent ones, a second run races it.

Both runs belong to one `Attempt`, and share its timeout. The second still counts against the call's `attempts`, takes
a slot and a permit from the rate limit, and is paid for from the retry budget. The first good answer wins, and the
other run is cancelled and awaited before the attempt ends.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from typing import Any, Generic, TypeVar

from seawall._calls import overrides, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import Attempt, current_attempt
from seawall._calls.call_events import Hedged
from seawall._calls.classify.verdicts import UNAVAILABLE
from seawall._policies.admission.controller import MOST_ENDPOINTS
from seawall._policies.admission.ticket import Ticket
from seawall._policies.hedging import HedgeDelay
from seawall._util import clock, events

R = TypeVar("R")

# The runs that the current task is, or was started by. Hedged calls can be nested.
_runs_around: ContextVar[tuple["_HedgedRun[Any]", ...]] = ContextVar("seawall.hedged_runs", default=())


def hedged(function: Callable[..., Awaitable[R]]) -> Callable[..., Coroutine[Any, Any, R]]:
    """Wrap the function that makes one attempt."""

    async def attempt_with_hedge(*args: Any, **kwargs: Any) -> R:
        attempt = current_attempt()
        if attempt.owner is not None:
            return await function(*args, **kwargs)
        delay = _delay_for(attempt)
        if delay.seconds is None:
            result = await function(*args, **kwargs)
        else:
            result = await _Race(attempt, function, args, kwargs).run(delay.seconds)
        with attempt.state.lock:
            delay.record(clock.now() - attempt.started)
        return result

    return attempt_with_hedge


def _delay_for(attempt: Attempt) -> HedgeDelay:
    delays, endpoint = attempt.state.hedge_delays, attempt.adapter.endpoint
    with attempt.state.lock:
        # Moved to the end, so that the endpoint that is forgotten is the one that was used longest ago.
        delay = delays[endpoint] = delays.pop(endpoint) if endpoint in delays else HedgeDelay()
        if len(delays) > MOST_ENDPOINTS:
            del delays[next(iter(delays))]
    return delay


class _HedgedRun(Generic[R]):
    """One of the two runs of the function, as a task."""

    def __init__(self, adapter: CallAdapter, start: Callable[[], Awaitable[R]]) -> None:
        self._adapter = adapter
        self._context: Context = copy_context()
        self._context.run(_runs_around.set, (*_runs_around.get(), self))
        self.task = asyncio.get_running_loop().create_task(self._run(start), context=self._context)

    async def _run(self, start: Callable[[], Awaitable[R]]) -> R:
        return await start()

    @property
    def has_answered(self) -> bool:
        """Whether it has ended in a way that the other run could not improve on."""
        if not self.task.done() or self.task.cancelled():
            return False
        if (error := self.task.exception()) is None:
            return self._adapter.judge_result(self.task.result()).outcome not in UNAVAILABLE
        return self._adapter.dependency._classifier.judge_error(error).outcome not in UNAVAILABLE

    def discard(self) -> None:
        if not self.task.cancelled() and self.task.exception() is None:
            self._adapter.discard(self.task.result())

    def result(self) -> R:
        for name in self._context.run(trail.degraded):
            trail.mark_degraded(name)
        return self.task.result()


class _Race(Generic[R]):
    def __init__(
        self, attempt: Attempt, function: Callable[..., Awaitable[R]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._attempt, self._function, self._args, self._kwargs = attempt, function, args, kwargs
        self._runs: list[_HedgedRun[R]] = []
        # The second run's place under the limits.
        self._ticket = Ticket(attempt.allowed)
        # The run that has made a call which must not happen twice.
        self._writer: _HedgedRun[R] | None = None

    async def run(self, delay: float) -> R:
        attempt, call = self._attempt, self._attempt.call
        call.before_write = self._leave_only_the_writer
        self._start(attempt.adapter)
        try:
            await asyncio.wait([self._runs[0].task], timeout=delay)
            if await self._may_hedge():
                events.emit(Hedged(attempt.state.settings.name, attempt.adapter.target, delay))
                self._start(attempt.adapter.for_hedge())
            winner = await self._winner()
            inner_verdict = call.inner_verdict
        finally:
            await self._stop()
        # The loser's requests were cancelled, and that says nothing about this attempt.
        call.inner_verdict = inner_verdict
        for run in self._runs:
            if run is not winner:
                run.discard()
        return winner.result()

    def _start(self, adapter: CallAdapter) -> None:
        # A client passes its adapter to its own function, and the second run must get the second adapter.
        args = [adapter if each is self._attempt.adapter else each for each in self._args]
        self._runs.append(_HedgedRun(adapter, lambda: self._function(*args, **self._kwargs)))

    async def _winner(self) -> _HedgedRun[R]:
        """The first run to answer. If neither does, the first that was not cancelled."""
        while True:
            if (winner := next((run for run in self._runs if run.has_answered), None)) is not None:
                return winner
            if not (running := [run.task for run in self._runs if not run.task.done()]):
                return next((run for run in self._runs if not run.task.cancelled()), self._runs[0])
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def _stop(self) -> None:
        state = self._attempt.state
        try:
            running = [run.task for run in self._runs if run.task.cancel()]
            for run in self._runs:
                # Or asyncio would log the loser's error as never retrieved.
                run.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            if running:
                await asyncio.wait(running)
        finally:
            self._attempt.call.before_write = None
            with state.lock:
                state.admission.release(self._attempt.route, self._ticket, clock.now())
            state.announce()

    async def _may_hedge(self) -> bool:
        """Take all that a second run needs, without waiting for any of it."""
        attempt, state, settings = self._attempt, self._attempt.state, self._attempt.state.settings
        has_attempts_left = settings.retry is not None and attempt.call.attempts + 2 <= settings.retry.attempts
        if not has_attempts_left or not self._is_needed() or overrides.in_force(settings.name, "retries"):
            return False
        with state.lock:
            if not state.admission.take_spare_slots(attempt.route, self._ticket, now := clock.now()):
                return False
            if state.budget is not None and not state.budget.spend(now, state.calls):
                return False
        if state.limiter is not None:
            cost = attempt.adapter.cost(self._args, self._kwargs)
            if not await state.limiter.ahit(settings.name, cost=cost) or not self._is_needed():
                return False
        with state.lock:
            state.attempts += 1
            state.hedges += 1
        attempt.call.attempts += 1
        # The first run's failure to connect can no longer prove that nothing was sent.
        attempt.calls_inside += 1
        return True

    def _is_needed(self) -> bool:
        return not self._runs[0].task.done() and self._writer is None

    def _leave_only_the_writer(self) -> None:
        """A run is about to make a call that must not happen twice. So it goes on alone."""
        caller = next((run for run in self._runs if run in _runs_around.get()), None)
        with self._attempt.state.lock:
            self._writer = writer = self._writer or caller
        if caller is not writer:
            raise asyncio.CancelledError
        for run in self._runs:
            if run is not writer:
                # The call may be made from a thread.
                run.task.get_loop().call_soon_threadsafe(run.task.cancel)
