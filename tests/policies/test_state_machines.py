"""Random sequences of arrivals, results and waits, held against what admission must never get wrong."""

import math

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from seawall import Breaker, Bulkhead, Consecutive, FailureCount, FailureRate
from seawall._policies.admission.controller import AdmissionController
from seawall._policies.admission.domain import BreakerChange
from seawall._policies.admission.ticket import AttemptResult, Signal, Ticket, TicketStatus
from seawall._policies.slots import Slots

BREAKERS = [None, Breaker(), Breaker(wait=0), Breaker(Consecutive(1), probes=2)]
BREAKERS += [Breaker(FailureCount(2, 5)), Breaker(FailureRate(0.5, 2, 5))]
BULKHEADS = [None, Bulkhead(), Bulkhead(queue=2), Bulkhead(limit=2, queue=3)]


class AdmissionMachine(RuleBasedStateMachine):
    """Plays the engine's part: a ticket is looked at again only when it is woken, or at the time that it was given."""

    @initialize(breaker=st.sampled_from(BREAKERS), bulkhead=st.sampled_from(BULKHEADS))
    def begin(self, breaker, bulkhead):
        self.admission, self.bulkhead = AdmissionController(1, breaker, bulkhead), bulkhead
        self.now, self.started, self.routes, self.waiting, self.running = 0.0, 0, {}, [], {}

    def look_at(self, ticket):
        route = self.routes[ticket]
        self.admission.proceed(route, ticket, self.now, len(route))
        if ticket.status is TicketStatus.QUEUED:
            assert self.now < ticket.wakes_at <= ticket.waits_until <= min(ticket.deadline, self.now + 300)
            ticket.waker = ticket
            return
        self.waiting.remove(ticket)
        if ticket.status is TicketStatus.REFUSED:
            self.admission.release(route, ticket, self.now)
        else:
            self.started += 1
            self.running[ticket] = self.now, self.started

    def wake(self):
        while self.admission.shared.wakers:
            self.look_at(self.admission.shared.wakers.pop(0))

    @rule(
        endpoint=st.sampled_from(["a1", "a2", "b1"]),
        seconds=st.sampled_from([0.2, 3, math.inf]),
        may_wait=st.booleans(),
        can_retry=st.booleans(),
        calls=st.sampled_from([1, 4]),
    )
    def arrive(self, endpoint, seconds, may_wait, can_retry, calls):
        for _ in range(calls):
            ticket = Ticket(min(1, seconds), min(6, seconds), self.now, self.now + seconds, may_wait, False, can_retry)
            self.routes[ticket] = self.admission.route(endpoint, endpoint[0], endpoint)
            self.waiting.append(ticket)
            self.look_at(ticket)
            self.wake()

    @rule(seconds=st.sampled_from([0.1, 0.6, 5]))
    def wait(self, seconds):
        until = self.now + seconds
        while self.waiting and (due := min(self.waiting, key=lambda ticket: ticket.wakes_at)).wakes_at <= until:
            self.now = due.wakes_at
            self.look_at(due)
            self.wake()
        self.now = until

    @precondition(lambda self: self.running)
    @rule(signal=st.sampled_from(Signal), retry_after=st.sampled_from([0, 1]), calls=st.sampled_from([1, 3]))
    def end(self, signal, retry_after, calls):
        for ticket in list(self.running)[:calls]:
            (started, number), route = self.running.pop(ticket), self.routes[ticket]
            cut_short = signal is Signal.TIMEOUT and ticket.allowed < 1
            result = AttemptResult(signal, started, self.now, ticket.allowed, number, cut_short, retry_after, 0.5)
            self.admission.record(route, ticket, result)
            self.admission.release(route, ticket, self.now)
            self.wake()

    @precondition(lambda self: self.waiting)
    @rule(which=st.integers(0, 3))
    def cancel(self, which):
        ticket = self.waiting.pop(which % len(self.waiting))
        ticket.waker = None
        self.admission.release(self.routes[ticket], ticket, self.now)
        self.wake()

    @invariant()
    def slots_and_queues_are_whole(self):
        domains = {domain for route in self.routes.values() for domain in route}
        for domain in domains:
            holders = [each for each in (*self.running, *self.waiting) if domain in self.routes[each][: each.held]]
            assert domain.in_flight == len(holders)
            assert domain.limit.value >= 1
        assert self.admission.shared.queued == len(self.waiting) == sum(len(each.queue.tickets) for each in domains)
        assert self.bulkhead is None or len(self.running) <= self.bulkhead._ceiling

    @invariant()
    def nobody_sleeps_through_a_turn(self):
        for domain in {domain for route in self.routes.values() for domain in route}:
            domain.advance(self.now)
        assert not [ticket for ticket in self.waiting if ticket.status is TicketStatus.MOVING]
        self.wake()

    @invariant()
    def breakers_only_close_after_being_open(self):
        for change in self.admission.shared.changes:
            assert not isinstance(change, BreakerChange) or (change.before, change.after) != ("closed", "half_open")


class SlotsMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.slots, self.holders, self.queue = Slots(2, 3), 0, []

    @rule()
    def arrive(self):
        if self.slots.take():
            assert not self.queue
            self.holders += 1
        elif self.slots.join(waiter := object()):
            self.queue.append(waiter)
        else:
            assert len(self.queue) == 3

    @precondition(lambda self: self.holders)
    @rule()
    def leave(self):
        served = self.slots.free() or []
        assert served == self.queue[:1]
        assert not any(self.slots.withdraw(waiter) for waiter in served)
        self.holders += len(served) - 1
        del self.queue[:1]

    @precondition(lambda self: self.queue)
    @rule(which=st.integers(0, 2))
    def give_up(self, which):
        assert self.slots.withdraw(self.queue.pop(which % len(self.queue)))

    @invariant()
    def slots_are_whole(self):
        assert self.slots.in_flight == self.holders <= 2
        assert list(self.slots.waiting) == self.queue


TestAdmission = AdmissionMachine.TestCase
TestSlots = SlotsMachine.TestCase
