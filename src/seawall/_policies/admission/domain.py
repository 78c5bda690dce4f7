"""One fault domain: its breakers, its limit and its queue, and how they decide about a ticket together."""

import math
import sys
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from seawall._policies.admission.breaker_pair import BreakerPair
from seawall._policies.admission.circuit import Circuit
from seawall._policies.admission.history import History
from seawall._policies.admission.limits import AdaptiveBulkheadLimit, BulkheadLimit
from seawall._policies.admission.queue import WaitQueue
from seawall._policies.admission.ticket import AttemptResult, Signal, Ticket, TicketRefusal, TicketStatus
from seawall._policies.breaker import Breaker, State
from seawall._policies.bulkhead import AUTOMATIC_QUEUE, Bulkhead

# What can be in a ticket's way. For the first two it would be refused, and for the others it would wait.
Obstacle = Literal["outage", "queue_full", "recovery", "limit"]

# How far down the queue to look for a probe that can afford to fail.
_PROBE_CANDIDATES = 100


class BreakerChange(NamedTuple):
    domain: "FaultDomain"
    before: State
    after: State
    short_deadlines: bool


class LimitChange(NamedTuple):
    domain: "FaultDomain"
    is_throttled: bool
    limit: int


@dataclass(slots=True)
class Shared:
    """What all the domains of a dependency write to. Its owner empties the two lists once it has left its lock."""

    queued: int = 0
    wakers: list[object] = field(default_factory=list)
    changes: list[BreakerChange | LimitChange] = field(default_factory=list)


class FaultDomain:
    """`limit` is where the limit starts. It adapts if `adaptive`. `name` is for logs, and holds no secret."""

    def __init__(
        self,
        name: str,
        shared: Shared,
        *,
        timeout: float,
        breaker: Breaker | None,
        bulkhead: Bulkhead,
        limit: float,
        adaptive: bool,
    ) -> None:
        self.name = name
        self._shared, self._timeout, self._bulkhead = shared, timeout, bulkhead
        self.history = History()
        self.breakers = None if breaker is None else BreakerPair(breaker, timeout, self.history)
        self.limit = AdaptiveBulkheadLimit(int(limit), timeout, self.history) if adaptive else BulkheadLimit(limit)
        self.queue = WaitQueue(timeout)
        # The slots in use, and how many of them are held by the streams and threads of attempts that have ended.
        self.in_flight = self._lingering = 0
        self.failed_at = -math.inf
        # The wakers of calls that are holding a retry back until something succeeds here.
        self.watchers: dict[object, None] = {}
        # With fewer attempts than this in flight, one may start and succeed with no more than counting. Zero whenever
        # anything here needs attention.
        self.quick_below = self.limit.steady_below
        self._reported: tuple[State, State, bool] = "closed", "closed", False

    def holding(self, ticket: Ticket) -> Circuit | None:
        """The breaker that stands in this ticket's way, if any."""
        if self.breakers is None or ticket.ignores_breakers:
            return None
        return self.breakers.holding(ticket.allowed)

    def enter(self, ticket: Ticket, now: float) -> None:
        """Give the ticket a slot, put it in the queue, or refuse it."""
        self.advance(now)
        circuit, first = self.holding(ticket), self.queue.first
        ticket.waits_until = now + self._longest_wait(ticket, now, circuit)
        # Tickets that are held back only for their short deadlines do not hold back the patient ones behind them.
        is_next = first is None or (self._is_held_back(first) and not self._is_held_back(ticket))
        if circuit is not None and circuit.takes_extra_probe(ticket, now) and self._has_room(ticket, now, circuit):
            self._admit(ticket, now, circuit)
        elif not self._decide(ticket, now, is_next=is_next):
            self._join(ticket, now, for_recovery=circuit is not None)
        self.advance(now)

    def force(self, ticket: Ticket, now: float) -> Obstacle | None:
        """Give the ticket a slot whatever the state, and say what was in its way. It is a probe if one is due."""
        self.advance(now)
        circuit = self.holding(ticket)
        obstacle: Obstacle | None = None
        if circuit is not None and now < circuit.next_probe(now):
            obstacle = "recovery" if circuit.is_worth_waiting_for(ticket, now) else "outage"
            circuit, ticket.counts = None, False
        elif not self._has_room(ticket, now, circuit):
            self._review_throttle(now, is_holding_back=True)
            obstacle = "queue_full" if self.in_flight - self.limit.value >= self._bulkhead._longest_queue else "limit"
        self._admit(ticket, now, circuit)
        self.advance(now)
        return obstacle

    def poll(self, ticket: Ticket, now: float) -> None:
        """For a ticket in the queue: refuse it if its time is up, and otherwise set when it should look again."""
        ticket.waker = None
        self.advance(now)
        if ticket.status is not TicketStatus.QUEUED:
            return
        if now < ticket.waits_until:
            is_first = ticket is self.queue.first
            ticket.wakes_at = min(ticket.waits_until, self._next_change(ticket, now) if is_first else math.inf)
            return
        self.leave_queue(ticket, now)
        if (circuit := self.holding(ticket)) is not None:
            self.refuse_for(circuit, ticket, now)
        else:
            # One that has spent its time on a restart does not show that too many calls are coming.
            if not self._has_met_outage(ticket) or (self.limit.throttle and self.limit.throttle.was_overloaded):
                self.queue.note_wait_in_vain(now)
            self._refuse_as_full(ticket, now, "waited")
        self.advance(now)

    def leave_queue(self, ticket: Ticket, now: float) -> None:
        if ticket.status is TicketStatus.QUEUED:
            ticket.status = TicketStatus.MOVING
            self.queue.remove(ticket, now)
            self._shared.queued -= 1

    def record(self, ticket: Ticket, result: AttemptResult, *, counts: bool) -> None:
        """Take an attempt's result. It keeps its slot until `release`. The breakers hear of it only if it `counts`."""
        history, limit, running = self.history, self.limit, self.in_flight - self._lingering
        was_healthy, main_was_closed, were_closed = history.health == 1, self._main_is_closed, self._are_closed
        if self.breakers is not None and counts:
            self.breakers.record(ticket, result)
        if main_was_closed and counts and result.signal is not Signal.NONE and not result.cut_short:
            history.count(result.is_answer, result.ended)
        if result.is_answer and self._main_is_closed:
            history.succeeded_at, history.latency = result.ended, result.seconds
            self._shared.wakers += self.watchers
            self.watchers.clear()
        if self.breakers is not None and main_was_closed and not self._main_is_closed:
            self.breakers.main.interrupted_a_queue = self._shared.queued > 0
            limit.breaker_opened(running, result, self._timeout)
        elif self.breakers is not None and were_closed and not self._are_closed:
            limit.breaker_opened(running, result, self.breakers.longest_cut_short)
        elif self._are_closed and not were_closed and not self.queue.tickets:
            # The dependency was only away, and there is no queue to let out gradually.
            limit.throttle = limit.throttle if limit.throttle and limit.throttle.was_overloaded else None
        limit.record(result, self.in_flight, running, is_open=not self._are_closed, was_healthy=was_healthy)
        self._lingering += 1
        self._summarise()

    def release(self, ticket: Ticket, now: float) -> None:
        self.in_flight -= 1
        self._lingering -= ticket.has_ended
        if self.breakers is not None:
            self.breakers.forget(ticket, now)
        self.advance(now)

    def watch_for_success(self, waker: object, *, since: float) -> bool:
        """Hand `waker` back at the next success. False if there has been one since that time."""
        if self.history.succeeded_at > since:
            return False
        self.watchers[waker] = None
        self._summarise()
        return True

    def stop_watching(self, waker: object) -> None:
        self.watchers.pop(waker, None)

    def advance(self, now: float) -> None:
        """Let tickets out of the queue for as long as the first one can be admitted or must be refused."""
        self._review_throttle(now, is_holding_back=not self._are_closed or bool(self.queue.tickets))
        while (ticket := self._next_in_line(now)) is not None and self._decide(ticket, now, is_next=True):
            self._wake(ticket)
        # Nothing here has a timer. The first ticket's own wait serves as one, so it must not sleep past a change.
        if (first := self.queue.first) is not None and self._next_change(first, now) < first.wakes_at:
            self._wake(first)
        self._summarise()

    def refuse_for(self, circuit: Circuit, ticket: Ticket, now: float) -> None:
        self.leave_queue(ticket, now)
        ticket.status, ticket.refusal = (
            TicketStatus.REFUSED,
            TicketRefusal("breaker", max(0.0, circuit.next_probe(now) - now)),
        )

    @property
    def _main_is_closed(self) -> bool:
        return self.breakers is None or self.breakers.main.state == "closed"

    @property
    def _are_closed(self) -> bool:
        return self.breakers is None or self.breakers.are_closed

    def _review_throttle(self, now: float, *, is_holding_back: bool) -> None:
        if (throttle := self.limit.throttle) is None:
            return
        if is_holding_back:
            throttle.note_holding_back(now)
        elif not throttle.is_needed(now):
            self.limit.throttle = None

    def _next_in_line(self, now: float) -> Ticket | None:
        """The first ticket. When a probe is due, rather one that will be retried if the probe fails."""
        first = self.queue.first
        circuit = None if first is None or first.can_retry else self.holding(first)
        if circuit is None or now < circuit.next_probe(now):
            return first
        return next((each for each in islice(self.queue.tickets, _PROBE_CANDIDATES) if each.can_retry), first)

    def _decide(self, ticket: Ticket, now: float, *, is_next: bool) -> bool:
        """Admit or refuse the ticket. False if it must wait."""
        circuit = self.holding(ticket)
        is_probe_due = circuit is not None and now >= circuit.next_probe(now)
        if (circuit is None or is_probe_due) and is_next and self._has_room(ticket, now, circuit):
            self._admit(ticket, now, circuit)
            return True
        # Under a fixed limit, a probe waits for its slot like any other attempt.
        if circuit is None or (is_probe_due and self._bulkhead.limit != "auto"):
            return False
        if circuit.is_worth_waiting_for(ticket, now):
            ticket.waited_for_recovery = True
            return False
        self.refuse_for(circuit, ticket, now)
        return True

    def _has_met_outage(self, ticket: Ticket) -> bool:
        """Whether its call has waited for a breaker to close, in this queue or between its attempts."""
        began_before_closing = self.breakers is not None and ticket.call_began < self.breakers.main.closed_at
        return ticket.waited_for_recovery or began_before_closing

    def _is_held_back(self, ticket: Ticket) -> bool:
        return self.holding(ticket) is not None or self._is_throttled(ticket)

    def _is_throttled(self, ticket: Ticket) -> bool:
        throttle, is_exempt = self.limit.throttle, ticket.ignores_breakers or ticket.skips_waits
        return throttle is not None and throttle.applies_to(ticket.allowed) and not is_exempt

    def _has_room(self, ticket: Ticket, now: float, probing: Circuit | None) -> bool:
        if self.in_flight + 1 > self.limit.slots:
            return False
        throttle = self.limit.throttle if probing is None and self._is_throttled(ticket) else None
        return throttle is None or throttle.has_room(self.in_flight - self._lingering, now)

    def _admit(self, ticket: Ticket, now: float, probing: Circuit | None) -> None:
        self.leave_queue(ticket, now)
        self.in_flight += 1
        ticket.held += 1
        if self.limit.throttle is not None:
            self.limit.throttle.note_start(now)
        if probing is not None:
            probing.start_probe(ticket, now)
        elif ticket.ignores_breakers and self.breakers is not None and self.breakers.holding(ticket.allowed):
            ticket.counts = False

    def _longest_wait(self, ticket: Ticket, now: float, circuit: Circuit | None) -> float:
        bulkhead, throttle, for_recovery = self._bulkhead, self.limit.throttle, circuit is not None
        if not ticket.may_wait and circuit is not None and (brief := circuit.gives_up_on(ticket) - now) > 0:
            return min(brief, self.queue.longest_wait(ticket, now, self.history.latency, for_recovery=True))
        if not ticket.may_wait and throttle is not None and self._is_throttled(ticket):
            # After a mere restart, throttling only lets the queue out, which is soon done.
            brief = 0.0 if for_recovery or throttle.was_overloaded else ticket.brief_wait
            return min(brief, bulkhead._longest_wait(self._timeout), ticket.seconds_left / 2)
        is_explicit = bulkhead.limit != "auto" or bulkhead.max_wait != "auto"
        # A queue behind slots that only streams and stuck threads hold may never move.
        is_stalled = self._lingering >= self.limit.slots
        if not ticket.may_wait or is_stalled or (is_explicit and not for_recovery):
            return min(bulkhead._longest_wait(self._timeout), ticket.seconds_left, ticket.deadline - now)
        return self.queue.longest_wait(ticket, now, self.history.latency, for_recovery=for_recovery)

    def _join(self, ticket: Ticket, now: float, *, for_recovery: bool) -> None:
        self._review_throttle(now, is_holding_back=True)
        is_full = not for_recovery and len(self.queue.tickets) >= self._bulkhead._longest_queue
        if is_full or self._shared.queued >= max(AUTOMATIC_QUEUE, self._bulkhead._longest_queue):
            self._refuse_as_full(ticket, now, "queue_full")
        elif ticket.waits_until <= now:
            self._refuse_as_full(ticket, now, "waited")
        else:
            ticket.status, ticket.wakes_at = TicketStatus.QUEUED, math.inf
            if ticket.queued_at is None:
                ticket.queued_at = now
            self.queue.add(ticket, now)
            self._shared.queued += 1

    def _refuse_as_full(self, ticket: Ticket, now: float, cause: Literal["queue_full", "waited"]) -> None:
        waited = 0.0 if ticket.queued_at is None else now - ticket.queued_at
        limit = int(min(self.limit.value, sys.maxsize))
        ticket.status, ticket.refusal = TicketStatus.REFUSED, TicketRefusal(cause, waited, limit)

    def _next_change(self, first: Ticket, now: float) -> float:
        """When the first ticket's lot may change although no attempt has ended."""
        if (circuit := self.holding(first)) is not None:
            times = [circuit.next_probe(now), circuit.gives_up_on(first)]
        else:
            times = [self.limit.throttle.next_room()] if self.limit.throttle else []
        return min((time for time in times if time > now), default=math.inf)

    def _wake(self, ticket: Ticket) -> None:
        if ticket.waker is not None:
            self._shared.wakers.append(ticket.waker)
            ticket.waker = None

    def _summarise(self) -> None:
        """Work out `quick_below`, and report what has changed."""
        breakers, limit = self.breakers, self.limit
        is_steady = self.history.health == 1 and not self.queue.tickets and not self.watchers
        self.quick_below = limit.steady_below if is_steady and (breakers is None or breakers.ignores_success) else 0
        main: State = "closed" if breakers is None else breakers.main.state
        short: State = "closed" if breakers is None else breakers.short.state
        is_throttled = limit.throttle is not None
        before, self._reported = self._reported, (main, short, is_throttled)
        if before == self._reported:
            return
        for was, state, short_deadlines in (before[0], main, False), (before[1], short, True):
            if was != state:
                self._shared.changes.append(BreakerChange(self, was, state, short_deadlines))
        if before[2] != is_throttled:
            self._shared.changes.append(LimitChange(self, is_throttled, int(limit.value)))
