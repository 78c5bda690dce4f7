"""The general way in for an attempt. Each function here yields the waits, which the executor carries out.

The order is: the deadline, the automatic breakers and limits, the rate limit, and then an explicit breaker or limit.
The rate limit comes late so that calls which have waited out an outage do not all leave at once. The decisions about
breakers and limits are those of `seawall._policies.admission`; this module locks, waits and words the refusals.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from seawall._calls import overrides, serving, trail
from seawall._calls.attempt import Attempt
from seawall._calls.call_events import Waited
from seawall._calls.errors import BulkheadFull, CircuitOpen, DeadlineExceeded, RateLimited, Rejected
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.admission.ticket import Ticket, TicketRefusal, TicketStatus
from seawall._util import clock, events
from seawall._util.pauses import Latch, Pause, Until
from seawall._util.text import duration

# Gives what the attempt takes from the rate limit. It is called only if there is one.
Cost = Callable[[], int]

# An override can be lifted early, so refused work must not sleep until it would expire.
_LOOK_AGAIN_SECONDS = 5.0
# An attempt that is never refused has this long, even when the deadline has passed.
LEAST_SECONDS_TO_FINISH = 0.5
# Timers round. A wait of less than this could end without the clock having moved.
_SHORTEST_WAIT = 1e-6


def admit(attempt: Attempt, cost: Cost, is_async: bool) -> Iterator[Pause]:
    """End by starting the attempt, or by raising our error."""
    state, call = attempt.state, attempt.call
    call.is_async = is_async
    if call.attempts:
        attempt.begin_at(attempt.started)
    if attempt.adapter.is_never_refused:
        attempt.allowed = max(attempt.allowed, min(state.settings.timeout, LEAST_SECONDS_TO_FINISH))
        if attempt.owner is None:
            force(attempt)
    elif attempt.allowed <= 0:
        raise DeadlineExceeded(f"{state.settings.name}: not called, the deadline has passed")
    elif attempt.owner is None:
        if call.attempts:
            attempt.tell_outer_attempts_of_retry()
        elif attempt.request is not None and attempt.request.refuses(state.settings.name, attempt.adapter.host):
            message = f"{state.settings.name}: not called, it keeps timing out and half the server's workers are stuck"
            raise BulkheadFull(message, dependency=state.settings.name, retry_after=1.0)
        with trail.pending_write(attempt.adapter.has_effect):
            yield from _take_slots_by_current_deadline(attempt, cost)
    elif state.limiter is not None and attempt.owner.calls_inside:
        # The enclosing attempt has paid for one request only.
        with trail.pending_write(attempt.adapter.has_effect):
            yield from _wait_for_rate_limit(attempt, state.limiter, cost)
    attempt.run(attempt.allowed)


def force(attempt: Attempt) -> str | None:
    """Take the attempt's slots whatever the state, and say what would have been in its way."""
    state = attempt.state
    ticket = _new_ticket(attempt)
    with state.lock:
        _find_route(attempt, ticket)
        obstacle = state.admission.force(attempt.route, ticket, attempt.started)
        ticket.counts &= attempt.allowed > 0
        _count(attempt)
    state.announce()
    return obstacle


def _take_slots_by_current_deadline(attempt: Attempt, cost: Cost) -> Iterator[Pause]:
    """If another call lifts the request's deadline during the wait, a refusal would split the write. So wait again."""
    was_lifted = serving.seconds_per_call() is not None
    try:
        yield from _take_slots(attempt, cost)
    except (BulkheadFull, CircuitOpen, RateLimited):
        if was_lifted or serving.seconds_per_call() is None or attempt.ticket is None:
            raise
        with attempt.state.lock:
            attempt.state.admission.release(attempt.route, attempt.ticket, clock.now())
            attempt.holds = 0
        attempt.begin_at(clock.now())
        if attempt.allowed <= 0:
            raise
        yield from _take_slots(attempt, cost)


def _take_slots(attempt: Attempt, cost: Cost) -> Iterator[Pause]:
    state, admission, limiter = attempt.state, attempt.state.admission, attempt.state.limiter
    while True:
        _refuse_if_forced_open(attempt)
        ticket = _new_ticket(attempt)
        with state.lock:
            _find_route(attempt, ticket)
            admission.refuse_if_open(ticket, attempt.started)
        yield from _pass(attempt, ticket, admission.automatic_part(attempt.route), is_automatic=True)
        if limiter is not None:
            yield from _wait_for_rate_limit(attempt, limiter, cost)
            limiter = None
        yield from _pass(attempt, ticket, len(attempt.route), is_automatic=False)
        _refuse_if_forced_open(attempt)
        with state.lock:
            if not admission.is_overtaken(attempt.route, ticket):
                _count(attempt)
                return
            admission.release(attempt.route, ticket, clock.now())


def _new_ticket(attempt: Attempt) -> Ticket:
    call, settings, now = attempt.call, attempt.state.settings, attempt.started
    forced = overrides.in_force(settings.name, "breaker")
    attempts = settings.retry.attempts if settings.retry else 1
    return Ticket(
        attempt.allowed,
        seconds_left=call.seconds_left(now),
        call_began=call.began,
        deadline=call.deadline,
        may_wait=call.may_wait,
        skips_waits=call.skips_waits,
        can_retry=attempt.adapter.idempotent and call.attempts + 1 < attempts,
        ignores_breakers=forced is not None and forced.action == "closed",
        brief_wait=call.brief_wait,
    )


def _find_route(attempt: Attempt, ticket: Ticket) -> None:
    """From here on, the attempt gives back whatever the ticket holds, however it ends."""
    adapter = attempt.adapter
    attempt.route = attempt.state.admission.route(adapter.endpoint, adapter.host, adapter.endpoint_name)
    attempt.ticket, attempt.holds = ticket, 1


def _count(attempt: Attempt) -> None:
    state = attempt.state
    attempt.number = state.attempts = state.attempts + 1
    state.retries += attempt.call.attempts > 0


def _pass(attempt: Attempt, ticket: Ticket, domains: int, *, is_automatic: bool) -> Iterator[Pause]:
    """Take the ticket through the first `domains` of its route, waiting in their queues as needed."""
    state, began, has_waited = attempt.state, attempt.started, False
    now = began
    while ticket.held < domains or ticket.status is TicketStatus.REFUSED:
        with state.lock:
            state.admission.proceed(attempt.route, ticket, now := clock.now(), domains)
            latch = ticket.waker = Latch() if ticket.status is TicketStatus.QUEUED else None
        state.announce()
        if latch is None:
            break
        has_waited = True
        yield Until(latch, max(_SHORTEST_WAIT, ticket.wakes_at - now))
    if has_waited:
        now = clock.now()
        if is_automatic:
            attempt.call.extend_automatic_timeout(now - began)
        attempt.begin_at(now)
        reason = "recovery" if ticket.waited_for_recovery else "slot"
        events.emit(Waited(state.settings.name, attempt.adapter.target, reason, now - began))
    if ticket.refusal is not None:
        raise _error_for(attempt, ticket.refusal)
    if attempt.allowed <= 0:
        raise _error_for(attempt, TicketRefusal("waited", now - began, attempt.route[domains - 1].in_flight))


def _error_for(attempt: Attempt, refusal: TicketRefusal) -> Rejected:
    settings = attempt.state.settings
    if refusal.cause == "breaker":
        return _circuit_open(settings.name, "open", refusal.seconds)
    why = "the queue is full" if refusal.cause == "queue_full" else f"none came free in {duration(refusal.seconds)}"
    message = f"{settings.name}: not called, all {refusal.limit} slots are in use and {why}"
    wait = settings.bulkhead and settings.bulkhead._longest_wait(settings.timeout)
    return BulkheadFull(message, dependency=settings.name, retry_after=wait or settings.timeout)


def _refuse_if_forced_open(attempt: Attempt) -> None:
    name = attempt.state.settings.name
    if (forced := overrides.in_force(name, "breaker")) is not None and forced.action == "open":
        raise _circuit_open(name, "forced open", min(forced.seconds_left, _LOOK_AGAIN_SECONDS))


def _circuit_open(name: str, how: str, wait: float) -> CircuitOpen:
    return CircuitOpen(f"{name}: not called, the breaker is {how}; try again in {duration(wait)}", retry_after=wait)


class _RateLimitWait(NamedTuple):
    limiter: RateLimiter
    name: str
    cost: int
    seconds: float

    def block(self) -> None:
        self.limiter.acquire(self.name, cost=self.cost, max_wait=self.seconds)

    async def wait(self) -> None:
        await self.limiter.aacquire(self.name, cost=self.cost, max_wait=self.seconds)


def _wait_for_rate_limit(attempt: Attempt, limiter: RateLimiter, cost: Cost) -> Iterator[Pause]:
    settings, left = attempt.state.settings, attempt.call.seconds_left(attempt.started)
    # Limit the wait for a permit, so that time is left for the attempt.
    yield _RateLimitWait(limiter, settings.name, cost(), left - min(settings.timeout, left / 2))
    attempt.begin_at(clock.now())
    if attempt.allowed <= 0:
        raise RateLimited(f"{settings.name}: not called, the rate limit took all the time", dependency=settings.name)
