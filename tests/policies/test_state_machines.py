from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from seawall import Breaker, Bulkhead, Consecutive, FailureCount, FailureRate
from seawall._policies.breaker import Circuit
from seawall._policies.bulkhead import Slots

MOVES = {("closed", "open"), ("open", "half_open"), ("half_open", "open"), ("half_open", "closed")}


class CircuitMachine(RuleBasedStateMachine):
    @initialize(
        trip=st.sampled_from([Consecutive(1), FailureCount(2, 5), FailureRate(0.5, 2, 5)]), probes=st.integers(1, 2)
    )
    def begin(self, trip, probes):
        self.now, self.probes, self.moves, self.running = 0.0, probes, [], []
        self.circuit = Circuit(Breaker(trip, probes=probes), lambda *move: self.moves.append(move))

    @rule(seconds=st.sampled_from([0.1, 0.5, 2]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def start(self):
        if (wait := self.circuit.refusal(self.now)) is None:
            ticket = self.circuit.start(self.now, self.now + 1)
            self.running.append((ticket, len(self.moves), self.now + 1))
        else:
            assert self.circuit.state != "closed" and 0 < wait <= 30

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 9), how=st.sampled_from(["succeeded", "failed", "undecided"]))
    def end(self, which, how):
        ticket, moves_at_start, _ = self.running.pop(which % len(self.running))
        moves = len(self.moves)
        getattr(self.circuit, how)(ticket, *{"succeeded": [self.now], "failed": [self.now, 0.5], "undecided": []}[how])
        if how == "undecided" or moves_at_start != moves:
            assert len(self.moves) == moves

    @invariant()
    def moves_are_lawful_and_probes_few(self):
        assert set(self.moves) <= MOVES
        live = [1 for _, moves, ends_at in self.running if moves == len(self.moves) and ends_at > self.now]
        assert self.circuit.state == "closed" or len(live) <= self.probes


class SlotsMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.slots, self.holders, self.queue = Slots(Bulkhead(limit=2, queue=3)), 0, []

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
    @rule(succeeded=st.booleans())
    def leave(self, succeeded):
        served = self.slots.free(succeeded) or []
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


TestCircuit = CircuitMachine.TestCase
TestSlots = SlotsMachine.TestCase
