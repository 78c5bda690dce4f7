"""Observe-only mode: a request is judged as any other, and then runs as if nothing stood in front of it.

Adapters need not know. To them an observed visit is never refused, has no deadline, no marks and no failure.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from seawall.calls import clock, deadlines, events
from seawall.calls.decision import Decision
from seawall.calls.trail import Trail
from seawall.policies.shed_queue import Priority
from seawall.policies.shed_rehearsal import Double, Rehearsal
from seawall.policies.shedding import Ticket
from seawall.serving.events import RequestObserved
from seawall.serving.failures import failure_of
from seawall.serving.gate import Gate
from seawall.serving.lateness import HandlerAlarm
from seawall.serving.quotas import client_in_logs
from seawall.serving.visit import Lane, Refusal, Visit


class ObservedGate(Gate):
    def reset(self) -> None:
        super().reset()
        self.pacer = None
        self._rehearsal = Rehearsal(self.shedder)

    @contextmanager
    def rehearsing(self) -> Iterator[Rehearsal]:
        with self.lock:
            yield self._rehearsal
            fates, self._rehearsal.fates = self._rehearsal.fates, []
            self._limiting = self.shedder.adaptive is not None and self.shedder.adaptive.is_on
        for double, fate in fates:
            double.tell(fate)

    def catch_up(self) -> None:
        with self.rehearsing() as rehearsal:
            rehearsal.catch_up(clock.now())


class ObservedVisit(Visit):
    __slots__ = ("_cancellable", "_double", "_outer_scope", "_own_trail", "_refused", "_started_at")

    def __init__(self, lane: Lane, priority: Priority) -> None:
        super().__init__(lane, priority)
        # Taken now, so that a deadline which an adapter sets round the handler does not reach it either.
        self._outer_scope = deadlines.current.get()
        self._cancellable = self._refused = False
        self._started_at = self.arrived

    def start_at_once(self) -> bool:
        return False

    def admit(self) -> None:
        self._overrule(super().admit())

    async def aadmit(self) -> None:
        self._overrule(await super().aadmit())

    def __enter__(self) -> Visit:
        self._scope = HandlerAlarm(self.arrived + self._seconds)
        self._token = deadlines.current.set(self._outer_scope)
        # `seawall.degraded()` still speaks of this request alone, while `trail`, which marks the response, stays empty.
        self._own_trail = Trail().__enter__()
        return self

    def cancel_when_late(self, if_still_running: object = None) -> None:
        self._cancellable = True

    def responding(self, status: int | None = None, *, measured: bool = True) -> None:
        if self._responded_at is None and not self._refused and clock.now() > self._scope.ends_at:
            _would(self.lane, "cut_short", reason="timeout" if self._cancellable else "deadline")
        super().responding(status, measured=measured)

    def failure(self, error: BaseException) -> None:
        is_error = isinstance(error, Exception)
        self.responding(self._status or (500 if is_error else None), measured=is_error)
        if not self._refused and (failure := failure_of(error)) is not None:
            self._refused = True  # a framework's hook and the middleware may both ask
            _would(self.lane, "translate", reason=failure.reason)

    def detach(self) -> None:
        self._own_trail.__exit__()
        with suppress(ValueError):  # left in another context than it was entered in
            deadlines.current.reset(self._token)

    @property
    def _ticket(self) -> Ticket:
        return self._double

    def _overrule(self, refusal: Refusal | None) -> None:
        self._refused, self.decision = refusal is not None, None
        self.lane.counts.admitted += self._refused

    def _take_slot(self, gate: Gate, now: float) -> None:
        assert isinstance(gate, ObservedGate)
        self._gate, self._started_at = gate, now
        self._double = Double(self, partial(_would, self.lane, reason="overloaded"))
        with gate.rehearsing() as rehearsal:
            rehearsal.arrive(self._double, now)
            self.lane.counts.admitted += 1

    def _free_slot(self, gate: Gate, now: float, measured: bool) -> None:
        assert isinstance(gate, ObservedGate)
        self._gate, double = None, self._double
        double.measured, double.excused = measured, self.excused
        with gate.rehearsing() as rehearsal:
            rehearsal.finish(double, now - self._started_at, now)

    def _shed(self, reason: str) -> Refusal:
        _would(self.lane, "shed", reason=reason)
        return Refusal(503, reason)

    def _rate_limited(self, decision: Decision) -> Refusal:
        _would(self.lane, "rate_limit", reason=str(decision.limit), client=client_in_logs(self.key))
        return Refusal(429, "client_rate_limited")


def _would(lane: Lane, action: str, *, reason: str, client: str | None = None) -> None:
    lane.counts.would_have[action] += 1
    events.emit(RequestObserved(lane.server, lane.route, action, reason, client))
