"""One request, from its arrival to its end: admission, its deadline, and what the shedder learns from it."""

from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from seawall.calls import clock, deadlines, events
from seawall.calls.deadlines import NEVER
from seawall.calls.decision import Decision
from seawall.calls.limiter import Key
from seawall.calls.pauses import Until
from seawall.calls.trail import Trail
from seawall.policies.shed_queue import Priority
from seawall.policies.shedding import Ticket
from seawall.serving.events import RequestEnded, RequestFailed, RequestRateLimited, RequestShed
from seawall.serving.failures import Failure, failure_of
from seawall.serving.gate import Gate
from seawall.serving.lateness import HandlerAlarm
from seawall.serving.quotas import Quota, client_in_logs

# uvloop's timers count whole milliseconds, and so can go off this early.
_TIMER_SLACK = 0.002


class Refusal(NamedTuple):
    """The handler must not run. `reason` is "overloaded", "expired" or "client_rate_limited"; `status` is HTTP's."""

    status: int
    reason: str
    retry_after: float = 1.0


@dataclass(slots=True)
class Counts:
    admitted: int = 0
    shed: int = 0
    rate_limited: int = 0
    failed: int = 0
    would_have: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        self.admitted = self.shed = self.rate_limited = self.failed = 0
        self.would_have.clear()


@dataclass(frozen=True, slots=True)
class Lane:
    """A route's settings, with all that it inherits filled in. No timeout is `NEVER`."""

    server: str
    route: str
    timeout: float
    priority: Priority
    gate: Gate | None
    quota: Quota | None
    counts: Counts


class Visit(Ticket):
    """Made by `Admission.arrive`. If `admit` or `aadmit` returns no refusal, run the handler inside `with visit:`.

    Every request passes through here, so the common path makes as few calls and objects as it can.
    """

    __slots__ = (
        *("_alarm", "_asked", "_backlog", "_gate", "_impatient", "_obeyed", "_responded_at", "_scope", "_seconds"),
        *("_status", "_token", "decision", "key", "lane", "trail"),
    )
    key: Key

    def __init__(self, lane: Lane, priority: Priority) -> None:
        self.arrived, self.began = clock.now(), NEVER
        self.budget = self._seconds = lane.timeout
        self.priority = priority
        self.lane = lane
        self.trail = Trail()
        # The rate limiter's answer, if it was asked.
        self.decision: Decision | None = None
        self._gate: Gate | None = None  # while a slot is held
        self._alarm: HandlerAlarm | None = None
        self._asked: float | None = None
        self._responded_at: float | None = None
        self._status: int | None = None
        self._obeyed = False
        self._backlog: tuple[float, float | None] | None = None
        self.excused = 0.0

    def hurry(self, asked: float, *, obeyed: bool, trusted: bool) -> None:
        """The caller will wait only `asked` seconds. That bounds the wait for a slot, and if `obeyed` the handler."""
        if asked < self.lane.timeout:
            self._asked, self._obeyed = asked, obeyed
            if obeyed:
                self._seconds = asked
            if trusted and asked > 0:
                self.budget = asked

    def waited_before(self, seconds: float, *, by_proxy: float | None = None) -> None:
        """The request spent so long in a queue in front of this code. `by_proxy` is that by another machine's clock."""
        if seconds or by_proxy is not None:
            self._backlog = seconds, by_proxy

    def admit(self) -> Refusal | None:
        """Blocks this thread while the request waits for a slot."""
        if (quota := self.lane.quota) is not None:
            self.decision = quota.limiter.hit(self.key, cost=quota.cost)
        step = self._try_to_start()
        if not isinstance(step, Until):
            return step
        try:
            step.block()
        except BaseException:
            self._abandon_wait()
            raise
        return self._end_wait()

    async def aadmit(self) -> Refusal | None:
        if (quota := self.lane.quota) is not None:
            self.decision = await quota.limiter.ahit(self.key, cost=quota.cost)
        step = self._try_to_start()
        if (gate := self.lane.gate) is not None and (pacer := gate.pacer) is not None and self.arrived >= pacer.due:
            pacer.arrived()
        if step is None or not isinstance(step, Until):
            return step
        try:
            await step.wait()
        except BaseException:
            self._abandon_wait()
            raise
        return self._end_wait()

    def start_at_once(self) -> bool:
        """A short cut for tasks: true if the request is admitted with nothing to decide. Else call `aadmit`."""
        lane, now = self.lane, self.arrived
        if lane.quota is not None or self._asked == 0 or self._backlog:
            return False
        if (gate := lane.gate) is None:
            lane.counts.admitted += 1
            return True
        if gate.pacer is not None and now >= gate.pacer.due:
            return False
        with gate.lock:
            if not gate.shedder.start(self, now):
                return False
            lane.counts.admitted += 1
        self._gate = gate
        return True

    def __enter__(self) -> "Visit":
        scope = self._scope = HandlerAlarm(self.arrived + self._seconds)
        self._token = deadlines.current.set(scope)
        self.trail.__enter__()
        return self

    def cancel_when_late(self, if_still_running: Callable[[], None] | None = None) -> None:
        """Cancel the current task at the deadline, unless the response has started. For safe work only.

        `if_still_running` is called if that does not end it, as on a thread. It may answer with `late_failure`.
        """
        if self._scope.ends_at != NEVER:
            alarm = self._alarm = self._scope
            alarm.arm()
            alarm.if_still_running = if_still_running

    def late_failure(self) -> Failure:
        """What to answer for a handler that runs on. It keeps its slot and its spent deadline until it ends."""
        return self._report(self._timeout(), None)

    def cancel_now(self) -> None:
        """After `late_failure`: the handler has come back from its thread, and has nobody to answer."""
        if self._alarm is not None and self._responded_at is None:
            self._alarm.ring_now()

    def step_aside(self) -> float:
        """The handler begins to wait for its client. Give the result to `step_back` when the wait is over."""
        if (gate := self._gate) is not None:
            with gate.lock:
                gate.shedder.step_aside(self._ticket)
        return clock.now()

    def step_back(self, began: float) -> None:
        """The wait for the client, as in an upload, is over. Its length says nothing about the load."""
        if (gate := self._gate) is not None:
            with gate.lock:
                gate.shedder.step_back(self._ticket)
        if self._responded_at is None:
            seconds = clock.now() - began
            self.excused += seconds
            # Or a slow network would fail a write, and a stranger could choose where it stops by holding a byte back.
            if self._alarm is None and not self._obeyed:
                self._scope.ends_at += seconds

    def responding(self, status: int | None = None, *, measured: bool = True) -> None:
        """The response starts. The deadline ends here, so a stream or a background task is not bound by it.

        An adaptive slot is freed here too, since the rest goes at the client's pace. A fixed one is held to the end.
        """
        self._status = status or self._status
        if self._responded_at is not None:
            return
        now = self._responded_at = clock.now()
        # A stranger's deadline may have cut this request short, and must not decide who else is refused.
        if self._obeyed and self._asked != self.budget and now >= self._scope.ends_at - _TIMER_SLACK:
            measured = False
        self._scope.ends_at = NEVER
        if (alarm := self._alarm) is not None:
            alarm.disarm()
            alarm.if_still_running = None  # it leads back here, and would leave every request to the garbage collector
        if (gate := self._gate) is not None and gate.shedder.adaptive is not None:
            self._free_slot(gate, now, measured)

    def failure(self, error: BaseException) -> Failure | None:
        """What to answer for an error that left the handler, or None if the error must pass. Call it inside `with`."""
        failure, cancelled = failure_of(error), isinstance(error, CancelledError)
        self.responding(measured=isinstance(error, Exception) or (self._alarm is not None and self._alarm.rang))
        if self.was_cancelled(error):
            failure = self._timeout()
        if failure is not None:
            return self._report(failure, None if cancelled else error)
        self._status = self._status or (None if cancelled else 500)
        return None

    def was_cancelled(self, error: BaseException) -> bool:
        """After `responding`: whether this error is the cancellation from `cancel_when_late`, and nobody else's."""
        alarm = self._alarm
        return isinstance(error, CancelledError) and alarm is not None and alarm.rang and not alarm.cancelled_by_others

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.detach()
        if self._responded_at is None or self._gate is not None or events.listeners:
            self.leave(measured=error is None or isinstance(error, Exception))

    def detach(self) -> None:
        """The first half of leaving `with`, for a response that outlives the call that made it. `leave` is the rest."""
        self.trail.__exit__()
        try:  # noqa: SIM105 - `suppress` would add three calls to every request
            deadlines.current.reset(self._token)
        except ValueError:  # left in another context than it was entered in
            pass

    def leave(self, *, measured: bool = True) -> None:
        if self._responded_at is None:
            self.responding(measured=measured)
        if self._gate is not None:
            self._free_slot(self._gate, clock.now(), False)
        if events.listeners:
            lane, arrived = self.lane, self.arrived
            waited = 0.0 if self.began == NEVER else self.began - arrived
            seconds, degraded = (self._responded_at or arrived) - arrived, bool(self.trail.degraded)
            events.emit(RequestEnded(lane.server, lane.route, self.priority, self._status, waited, seconds, degraded))

    @property
    def holds_slot(self) -> bool:
        return self._gate is not None

    @property
    def _ticket(self) -> Ticket:
        return self

    def _timeout(self) -> Failure:
        return Failure(504, "timeout", spent=self.trail.spent or self._scope.calls_inside > 0)

    def _report(self, failure: Failure, error: BaseException | None) -> Failure:
        lane, seconds, self._status = self.lane, clock.now() - self.arrived, failure.status
        lane.counts.failed += 1
        events.emit(RequestFailed(lane.server, lane.route, failure.status, failure.reason, seconds, error))
        return failure

    def _try_to_start(self) -> Refusal | Until | None:
        lane, gate, now = self.lane, self.lane.gate, clock.now()
        if self.decision is not None and not self.decision:
            return self._rate_limited(self.decision)
        if self._backlog and gate is not None:
            waited, worth_doing = gate.after_backlog(self, *self._backlog, now)
            self.arrived -= waited
            if not worth_doing:
                return self._shed("overloaded")
        if self._asked is not None and self.arrived + self._asked <= now:
            return self._shed("expired")
        if gate is None:
            lane.counts.admitted += 1
            return None
        return self._take_slot(gate, now)

    def _take_slot(self, gate: Gate, now: float) -> Until | None:
        with gate.lock:
            if gate.shedder.start(self, now):
                self._gate = gate
                self.lane.counts.admitted += 1
                return None
        latch, seconds = gate.join(self)
        seconds -= now - self.arrived
        left = NEVER if self._asked is None else self.arrived + self._asked - now
        self._impatient = left < seconds
        return Until(latch, max(0.0, min(seconds, left)))

    def _end_wait(self) -> Refusal | None:
        gate = self.lane.gate
        assert gate is not None
        if not gate.stop_waiting(self, overdue=not self._impatient):
            return self._shed("expired" if self._impatient else "overloaded")
        self._gate = gate
        # A blocked event loop can wake a waiter long after it was given its slot.
        if clock.now() - self.arrived >= (self.lane.timeout if self._asked is None else self._asked):
            self._free_slot(gate, clock.now(), False)
            return self._shed("expired")
        self.lane.counts.admitted += 1
        return None

    def _abandon_wait(self) -> None:
        if (gate := self.lane.gate) is not None and gate.stop_waiting(self, overdue=False):
            self._free_slot(gate, clock.now(), False)

    def _free_slot(self, gate: Gate, now: float, measured: bool) -> None:
        self._gate, shedder = None, gate.shedder
        with gate.lock:
            limit = shedder.limit
            served = shedder.finish(self, now, measured)
        if served or shedder.limit != limit:
            gate.announce(served)

    def _shed(self, reason: str) -> Refusal:
        lane = self.lane
        lane.counts.shed += 1
        events.emit(RequestShed(lane.server, lane.route, self.priority, reason, clock.now() - self.arrived))
        return Refusal(503, reason)

    def _rate_limited(self, decision: Decision) -> Refusal:
        lane, client = self.lane, client_in_logs(self.key)
        lane.counts.rate_limited += 1
        events.emit(RequestRateLimited(lane.server, lane.route, client, str(decision.limit), decision.retry_after))
        return Refusal(429, "client_rate_limited", decision.retry_after)
