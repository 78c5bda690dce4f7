"""The way in when something may be in the way: deadline, breaker, rate limit, bulkhead, in that order."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from seawall._calls import overrides
from seawall._calls.attempt import Attempt
from seawall._calls.call import Call
from seawall._calls.errors import BulkheadFull, CircuitOpen, DeadlineExceeded, RateLimited
from seawall._calls.state import DependencyState
from seawall._policies.breaker_pair import NO_TICKETS
from seawall._util import clock
from seawall._util.pauses import Latch, Pause, Until
from seawall._util.text import duration

if TYPE_CHECKING:
    from seawall._calls.rate_limiter.limiter import RateLimiter

# An observed attempt is never cut short, but adapters need some finite time to hand to their clients.
_OBSERVED_ATTEMPT_SECONDS = 86_400.0
# An override can be lifted early, so refused work must not sleep until it would expire.
_LOOK_AGAIN_SECONDS = 5.0


def admission(attempt: Attempt, call: Call) -> Iterator[Pause] | None:
    """The waits before the attempt, which end by starting it or by raising our error. None if it is refused outright.

    In an outage that is the hot path, so it makes no generator, and raises nothing yet.
    """
    state, name = attempt.state, attempt.state.settings.name
    if call.attempts:
        attempt.begin_at(attempt.started)
    if state.settings.observe_only:
        return _observe(attempt)
    if attempt.allowed <= 0:
        call.refused(DeadlineExceeded(f"{name}: not called, the deadline has passed"))
        return None
    if attempt.owner is not None:
        return _enter_nested(attempt, attempt.owner)
    forced = overrides.in_force(name, "breaker") if overrides.active else None
    with state.lock:
        refusal = _breaker_refusal(attempt, forced)
    if refusal is None:
        return _enter(attempt)
    call.refused(refusal)
    return None


def _enter_nested(attempt: Attempt, owner: Attempt) -> Iterator[Pause]:
    # The enclosing attempt has paid for one request only.
    if attempt.state.limiter is not None and owner.calls_inside:
        yield from _rate_limit(attempt, attempt.state.limiter)
    attempt.run(attempt.allowed)


def _enter(attempt: Attempt) -> Iterator[Pause]:
    state = attempt.state
    if attempt.call.attempts:
        attempt.tell_outer_attempts_of_retry()
    if state.limiter is not None:
        yield from _rate_limit(attempt, state.limiter)
    yield from _slot(attempt)
    forced = overrides.in_force(state.settings.name, "breaker")
    with state.lock:
        # It may have opened during the waits, and a queue must not drain into a dependency that is down.
        if refusal := _breaker_refusal(attempt, forced):
            raise refusal
        _take_tickets(attempt)
    attempt.run(attempt.allowed)
    state.announce()


def _breaker_refusal(attempt: Attempt, forced: overrides.Override | None) -> CircuitOpen | None:
    if forced is None:
        wait, how = attempt.state.breakers.refusal(attempt.started, attempt.allowed), "open"
    else:
        wait, how = min(forced.seconds_left, _LOOK_AGAIN_SECONDS) if forced.action == "open" else None, "forced open"
    if wait is None:
        return None
    message = f"{attempt.state.settings.name}: not called, the breaker is {how}; try again in {duration(wait)}"
    return CircuitOpen(message, retry_after=wait)


def _take_tickets(attempt: Attempt) -> None:
    """An attempt that goes ahead against the breakers' word tells them nothing, so they keep to their own course."""
    state, breakers = attempt.state, attempt.state.breakers
    welcome = breakers.refusal(attempt.started, attempt.allowed) is None and attempt.allowed > 0
    attempt.tickets = breakers.start(attempt.started, attempt.allowed) if welcome else NO_TICKETS
    state.other_attempts += 1
    state.retries += attempt.call.attempts > 0


class _RateLimitWait(NamedTuple):
    limiter: "RateLimiter"
    name: str
    seconds: float

    def block(self) -> None:
        self.limiter.acquire(self.name, max_wait=self.seconds)

    async def wait(self) -> None:
        await self.limiter.aacquire(self.name, max_wait=self.seconds)


def _rate_limit(attempt: Attempt, limiter: "RateLimiter") -> Iterator[Pause]:
    settings, left = attempt.state.settings, attempt.call.seconds_left(attempt.started)
    # A turn is no use without the time to take it.
    yield _RateLimitWait(limiter, settings.name, left - min(settings.timeout, left / 2))
    attempt.begin_at(clock.now())
    if attempt.allowed <= 0:
        raise RateLimited(f"{settings.name}: not called, the rate limit took all the time", dependency=settings.name)


def _slot(attempt: Attempt) -> Iterator[Pause]:
    state, settings, slots = attempt.state, attempt.state.settings, attempt.state.slots
    waiter = Latch()
    with state.lock:
        if slots.take():
            attempt.holds = 1
            return
        queued = slots.join(waiter)
        if queued:
            attempt.call.waiter = waiter
    assert settings.bulkhead is not None
    longest, why = settings.bulkhead.longest_wait(settings.timeout), "the queue is full"
    if queued:
        seconds = min(longest, attempt.call.seconds_left(attempt.started))
        yield Until(waiter, seconds)
        attempt.leave_queue(waiter)
        attempt.begin_at(clock.now())
        if attempt.holds and attempt.allowed > 0:
            return
        why = f"none came free in {duration(seconds)}"
    message = f"{settings.name}: not called, all {slots.limit} slots are in use and {why}"
    raise BulkheadFull(message, dependency=settings.name, retry_after=longest or settings.timeout)


class _RateLimitCheck(NamedTuple):
    state: DependencyState
    limiter: "RateLimiter"

    def block(self) -> None:
        self._note(self.limiter.hit(self.state.settings.name))

    async def wait(self) -> None:
        self._note(await self.limiter.ahit(self.state.settings.name))

    def _note(self, allowed: object) -> None:
        if not allowed:
            self.state.would("delay", RateLimited.reason)


def _observe(attempt: Attempt) -> Iterator[Pause]:
    """Start at once, and only count what would have been in the way."""
    state = attempt.state
    if attempt.owner is None:
        if state.limiter is not None:
            yield _RateLimitCheck(state, state.limiter)
        forced = overrides.in_force(state.settings.name, "breaker")
        with state.lock:
            _take_tickets(attempt)
            over, attempt.holds = state.slots.take_regardless(), 1
        if attempt.allowed <= 0:
            state.would("refuse", "deadline")
        elif forced.action == "open" if forced else attempt.tickets is NO_TICKETS:
            state.would("refuse", CircuitOpen.reason)
        elif over and state.settings.bulkhead is not None:
            state.would("refuse" if over > state.settings.bulkhead.queue else "delay", BulkheadFull.reason)
    attempt.run(_OBSERVED_ATTEMPT_SECONDS)
    state.announce()
