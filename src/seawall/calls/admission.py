"""The way in when something may be in the way: deadline, breaker, rate limit, bulkhead, in that order."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from seawall.calls import clock, overrides
from seawall.calls.attempt import Attempt
from seawall.calls.call import Call
from seawall.calls.errors import BulkheadFull, CircuitOpen, DeadlineExceeded, RateLimited
from seawall.calls.guard import Guard
from seawall.calls.pauses import Latch, Pause, Until
from seawall.calls.text import duration
from seawall.policies.breaker_pair import NO_TICKETS

if TYPE_CHECKING:
    from seawall.calls.limiter import RateLimiter

# An observed attempt is never cut short, but adapters need some finite time to hand to their clients.
_OBSERVED_ATTEMPT_SECONDS = 86_400.0
# An override can be lifted early, so refused work must not sleep until it would expire.
_LOOK_AGAIN_SECONDS = 5.0


def admission(attempt: Attempt, call: Call) -> Iterator[Pause] | None:
    """The waits before the attempt, which end by starting it or by raising our error. None if it is refused outright.

    In an outage that is the hot path, so it makes no generator, and raises nothing yet.
    """
    guard, name = attempt.guard, attempt.guard.settings.name
    if call.attempts:
        attempt.begin_at(attempt.started)
    if guard.settings.observe_only:
        return _observe(attempt)
    if attempt.allowed <= 0:
        call.refused(DeadlineExceeded(f"{name}: not called, the deadline has passed"))
        return None
    if attempt.owner is not None:
        return _enter_nested(attempt, attempt.owner)
    forced = overrides.in_force(name, "breaker") if overrides.active else None
    with guard.lock:
        refusal = _breaker_refusal(attempt, forced)
    if refusal is None:
        return _enter(attempt)
    call.refused(refusal)
    return None


def _enter_nested(attempt: Attempt, owner: Attempt) -> Iterator[Pause]:
    # The enclosing attempt has paid for one request only.
    if attempt.guard.limiter is not None and owner.calls_inside:
        yield from _rate_limit(attempt, attempt.guard.limiter)
    attempt.run(attempt.allowed)


def _enter(attempt: Attempt) -> Iterator[Pause]:
    guard = attempt.guard
    if attempt.call.attempts:
        attempt.tell_outer_attempts_of_retry()
    if guard.limiter is not None:
        yield from _rate_limit(attempt, guard.limiter)
    yield from _slot(attempt)
    forced = overrides.in_force(guard.settings.name, "breaker")
    with guard.lock:
        # It may have opened during the waits, and a queue must not drain into a dependency that is down.
        if refusal := _breaker_refusal(attempt, forced):
            raise refusal
        _take_tickets(attempt)
    attempt.run(attempt.allowed)
    guard.announce()


def _breaker_refusal(attempt: Attempt, forced: overrides.Override | None) -> CircuitOpen | None:
    if forced is None:
        wait, how = attempt.guard.breakers.refusal(attempt.started, attempt.allowed), "open"
    else:
        wait, how = min(forced.seconds_left, _LOOK_AGAIN_SECONDS) if forced.action == "open" else None, "forced open"
    if wait is None:
        return None
    message = f"{attempt.guard.settings.name}: not called, the breaker is {how}; try again in {duration(wait)}"
    return CircuitOpen(message, retry_after=wait)


def _take_tickets(attempt: Attempt) -> None:
    """An attempt that goes ahead against the breakers' word tells them nothing, so they keep to their own course."""
    guard, breakers = attempt.guard, attempt.guard.breakers
    welcome = breakers.refusal(attempt.started, attempt.allowed) is None and attempt.allowed > 0
    attempt.tickets = breakers.start(attempt.started, attempt.allowed) if welcome else NO_TICKETS
    guard.other_attempts += 1
    guard.retries += attempt.call.attempts > 0


class _RateLimitTurn(NamedTuple):
    limiter: "RateLimiter"
    name: str
    seconds: float

    def block(self) -> None:
        self.limiter.acquire(self.name, max_wait=self.seconds)

    async def wait(self) -> None:
        await self.limiter.aacquire(self.name, max_wait=self.seconds)


def _rate_limit(attempt: Attempt, limiter: "RateLimiter") -> Iterator[Pause]:
    settings, left = attempt.guard.settings, attempt.call.seconds_left(attempt.started)
    # A turn is no use without the time to take it.
    yield _RateLimitTurn(limiter, settings.name, left - min(settings.timeout, left / 2))
    attempt.begin_at(clock.now())
    if attempt.allowed <= 0:
        raise RateLimited(f"{settings.name}: not called, the rate limit took all the time", dependency=settings.name)


def _slot(attempt: Attempt) -> Iterator[Pause]:
    guard, settings, slots = attempt.guard, attempt.guard.settings, attempt.guard.slots
    turn = Latch()
    with guard.lock:
        if slots.take():
            attempt.holds = 1
            return
        queued = slots.join(turn)
        if queued:
            attempt.call.turn = turn
    assert settings.bulkhead is not None
    longest, why = settings.bulkhead.longest_wait(settings.timeout), "the queue is full"
    if queued:
        seconds = min(longest, attempt.call.seconds_left(attempt.started))
        yield Until(turn, seconds)
        attempt.leave_queue(turn)
        attempt.begin_at(clock.now())
        if attempt.holds and attempt.allowed > 0:
            return
        why = f"none came free in {duration(seconds)}"
    message = f"{settings.name}: not called, all {slots.limit} slots are in use and {why}"
    raise BulkheadFull(message, dependency=settings.name, retry_after=longest or settings.timeout)


class _RateLimitLook(NamedTuple):
    guard: Guard
    limiter: "RateLimiter"

    def block(self) -> None:
        self._note(self.limiter.hit(self.guard.settings.name))

    async def wait(self) -> None:
        self._note(await self.limiter.ahit(self.guard.settings.name))

    def _note(self, allowed: object) -> None:
        if not allowed:
            self.guard.would("delay", RateLimited.reason)


def _observe(attempt: Attempt) -> Iterator[Pause]:
    """Start at once, and only count what would have been in the way."""
    guard = attempt.guard
    if attempt.owner is None:
        if guard.limiter is not None:
            yield _RateLimitLook(guard, guard.limiter)
        forced = overrides.in_force(guard.settings.name, "breaker")
        with guard.lock:
            _take_tickets(attempt)
            over, attempt.holds = guard.slots.take_regardless(), 1
        if attempt.allowed <= 0:
            guard.would("refuse", "deadline")
        elif forced.action == "open" if forced else attempt.tickets is NO_TICKETS:
            guard.would("refuse", CircuitOpen.reason)
        elif over and guard.settings.bulkhead is not None:
            guard.would("refuse" if over > guard.settings.bulkhead.queue else "delay", BulkheadFull.reason)
    attempt.run(_OBSERVED_ATTEMPT_SECONDS)
    guard.announce()
