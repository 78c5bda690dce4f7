"""One request, from its arrival to its end: admission, its deadline, and what the shedder learns from it."""

from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from seawall._calls import deadlines
from seawall._calls.deadlines import NEVER
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.rate_limiter.limiter import Key
from seawall._calls.trail import Trail
from seawall._policies.shedding.queue import Priority
from seawall._policies.shedding.shedder import Ticket
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.events import RequestEnded, RequestFailed, RequestRateLimited, RequestShed
from seawall._server.failures import Failure, failure_of
from seawall._server.handler_scope import HandlerCancelScope
from seawall._server.quotas import Quota, client_in_logs
from seawall._util import clock, events
from seawall._util.pauses import Until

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
class RouteConfig:
    """A route's settings, with all that it inherits filled in. No timeout is `NEVER`."""

    server: str
    route: str
    timeout: float
    priority: Priority
    concurrency_limiter: ConcurrencyLimiter | None
    quota: Quota | None
    counts: Counts


class RequestContext(Ticket):
    """Made by `Admission.arrive`.

    If `admit` or `aadmit` returns no refusal, run the handler inside `with request_context:`.

    Every request passes through here, so the common path makes as few calls and objects as it can.
    """

    __slots__ = (
        *(
            "_cancel_scope",
            "_asked",
            "_backlog",
            "_concurrency_limiter",
            "_impatient",
            "_obeyed",
            "_responded_at",
            "_scope",
            "_seconds",
        ),
        *("_status", "_token", "decision", "key", "route_config", "trail"),
    )
    key: Key

    def __init__(self, route_config: RouteConfig, priority: Priority) -> None:
        self.arrived, self.began = clock.now(), NEVER
        self.timeout = self._seconds = route_config.timeout
        self.priority = priority
        self.route_config = route_config
        self.trail = Trail()
        # The rate limiter's answer, if it was asked.
        self.decision: Decision | None = None
        self._concurrency_limiter: ConcurrencyLimiter | None = None  # while a slot is held
        self._cancel_scope: HandlerCancelScope | None = None
        self._asked: float | None = None
        self._responded_at: float | None = None
        self._status: int | None = None
        self._obeyed = False
        self._backlog: tuple[float, float | None] | None = None
        self.upload_seconds = 0.0

    def apply_client_deadline(self, asked: float, *, obeyed: bool, trusted: bool) -> None:
        """The caller will wait only `asked` seconds. That bounds the wait for a slot, and if `obeyed` the handler."""
        if asked < self.route_config.timeout:
            self._asked, self._obeyed = asked, obeyed
            if obeyed:
                self._seconds = asked
            if trusted and asked > 0:
                self.timeout = asked

    def waited_before(self, seconds: float, *, by_proxy: float | None = None) -> None:
        """The request spent so long in a queue in front of this code. `by_proxy` is that by another machine's clock."""
        if seconds or by_proxy is not None:
            self._backlog = seconds, by_proxy

    def admit(self) -> Refusal | None:
        """Blocks this thread while the request waits for a slot."""
        if (quota := self.route_config.quota) is not None:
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
        if (quota := self.route_config.quota) is not None:
            self.decision = await quota.limiter.ahit(self.key, cost=quota.cost)
        step = self._try_to_start()
        if (
            (concurrency_limiter := self.route_config.concurrency_limiter) is not None
            and (pacer := concurrency_limiter.pacer) is not None
            and self.arrived >= pacer.due
        ):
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
        route_config, now = self.route_config, self.arrived
        if route_config.quota is not None or self._asked == 0 or self._backlog:
            return False
        if (concurrency_limiter := route_config.concurrency_limiter) is None:
            route_config.counts.admitted += 1
            return True
        if concurrency_limiter.pacer is not None and now >= concurrency_limiter.pacer.due:
            return False
        with concurrency_limiter.lock:
            if not concurrency_limiter.shedder.start(self, now):
                return False
            route_config.counts.admitted += 1
        self._concurrency_limiter = concurrency_limiter
        return True

    def __enter__(self) -> "RequestContext":
        scope = self._scope = HandlerCancelScope(self.arrived + self._seconds)
        self._token = deadlines.current.set(scope)
        self.trail.__enter__()
        return self

    def cancel_when_late(self, if_still_running: Callable[[], None] | None = None) -> None:
        """Cancel the current task at the deadline, unless the response has started. For safe work only.

        `if_still_running` is called if that does not end it, as on a thread. It may answer with `late_failure`.
        """
        if self._scope.ends_at != NEVER:
            cancel_scope = self._cancel_scope = self._scope
            cancel_scope.arm()
            cancel_scope.if_still_running = if_still_running

    def late_failure(self) -> Failure:
        """What to answer for a handler that runs on. It keeps its slot and its spent deadline until it ends."""
        return self._report(self._timeout(), None)

    def cancel_now(self) -> None:
        """After `late_failure`: the handler has come back from its thread, and has nobody to answer."""
        if self._cancel_scope is not None and self._responded_at is None:
            self._cancel_scope.expire_now()

    def suspend(self) -> float:
        """The handler begins to wait for its client. Give the result to `resume` when the wait is over."""
        if (concurrency_limiter := self._concurrency_limiter) is not None:
            with concurrency_limiter.lock:
                concurrency_limiter.shedder.suspend(self._ticket)
        return clock.now()

    def resume(self, began: float) -> None:
        """The wait for the client, as in an upload, is over. Its length says nothing about the load."""
        if (concurrency_limiter := self._concurrency_limiter) is not None:
            with concurrency_limiter.lock:
                concurrency_limiter.shedder.resume(self._ticket)
        if self._responded_at is None:
            seconds = clock.now() - began
            self.upload_seconds += seconds
            # Or a slow network would fail a write, and a stranger could choose where it stops by holding a byte back.
            if self._cancel_scope is None and not self._obeyed:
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
        if self._obeyed and self._asked != self.timeout and now >= self._scope.ends_at - _TIMER_SLACK:
            measured = False
        self._scope.ends_at = NEVER
        if (cancel_scope := self._cancel_scope) is not None:
            cancel_scope.disarm()
            cancel_scope.if_still_running = (
                None  # it leads back here, and would leave every request to the garbage collector
            )
        if (
            concurrency_limiter := self._concurrency_limiter
        ) is not None and concurrency_limiter.shedder.adaptive is not None:
            self._free_slot(concurrency_limiter, now, measured)

    def failure(self, error: BaseException) -> Failure | None:
        """What to answer for an error that left the handler, or None if the error must pass. Call it inside `with`."""
        failure, cancelled = failure_of(error), isinstance(error, CancelledError)
        self.responding(
            measured=isinstance(error, Exception) or (self._cancel_scope is not None and self._cancel_scope.expired)
        )
        if self.was_cancelled(error):
            failure = self._timeout()
        if failure is not None:
            return self._report(failure, None if cancelled else error)
        self._status = self._status or (None if cancelled else 500)
        return None

    def was_cancelled(self, error: BaseException) -> bool:
        """After `responding`: whether this error is the cancellation from `cancel_when_late`, and nobody else's."""
        cancel_scope = self._cancel_scope
        return (
            isinstance(error, CancelledError)
            and cancel_scope is not None
            and cancel_scope.expired
            and not cancel_scope.cancelled_by_others
        )

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.detach()
        if self._responded_at is None or self._concurrency_limiter is not None or events.listeners:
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
        if self._concurrency_limiter is not None:
            self._free_slot(self._concurrency_limiter, clock.now(), False)
        if events.listeners:
            route_config, arrived = self.route_config, self.arrived
            waited = 0.0 if self.began == NEVER else self.began - arrived
            seconds, degraded = (self._responded_at or arrived) - arrived, bool(self.trail.degraded)
            events.emit(
                RequestEnded(
                    route_config.server, route_config.route, self.priority, self._status, waited, seconds, degraded
                )
            )

    @property
    def holds_slot(self) -> bool:
        return self._concurrency_limiter is not None

    @property
    def _ticket(self) -> Ticket:
        return self

    def _timeout(self) -> Failure:
        return Failure(504, "timeout", retries_exhausted=self.trail.retries_exhausted or self._scope.calls_inside > 0)

    def _report(self, failure: Failure, error: BaseException | None) -> Failure:
        route_config, seconds, self._status = self.route_config, clock.now() - self.arrived, failure.status
        route_config.counts.failed += 1
        events.emit(
            RequestFailed(route_config.server, route_config.route, failure.status, failure.reason, seconds, error)
        )
        return failure

    def _try_to_start(self) -> Refusal | Until | None:
        route_config, concurrency_limiter, now = self.route_config, self.route_config.concurrency_limiter, clock.now()
        if self.decision is not None and not self.decision:
            return self._rate_limited(self.decision)
        if self._backlog and concurrency_limiter is not None:
            waited, worth_doing = concurrency_limiter.after_backlog(self, *self._backlog, now)
            self.arrived -= waited
            if not worth_doing:
                return self._shed("overloaded")
        if self._asked is not None and self.arrived + self._asked <= now:
            return self._shed("expired")
        if concurrency_limiter is None:
            route_config.counts.admitted += 1
            return None
        return self._take_slot(concurrency_limiter, now)

    def _take_slot(self, concurrency_limiter: ConcurrencyLimiter, now: float) -> Until | None:
        with concurrency_limiter.lock:
            if concurrency_limiter.shedder.start(self, now):
                self._concurrency_limiter = concurrency_limiter
                self.route_config.counts.admitted += 1
                return None
        latch, seconds = concurrency_limiter.join(self)
        seconds -= now - self.arrived
        left = NEVER if self._asked is None else self.arrived + self._asked - now
        self._impatient = left < seconds
        return Until(latch, max(0.0, min(seconds, left)))

    def _end_wait(self) -> Refusal | None:
        concurrency_limiter = self.route_config.concurrency_limiter
        assert concurrency_limiter is not None
        if not concurrency_limiter.stop_waiting(self, overdue=not self._impatient):
            return self._shed("expired" if self._impatient else "overloaded")
        self._concurrency_limiter = concurrency_limiter
        # A blocked event loop can wake a waiter long after it was given its slot.
        if clock.now() - self.arrived >= (self.route_config.timeout if self._asked is None else self._asked):
            self._free_slot(concurrency_limiter, clock.now(), False)
            return self._shed("expired")
        self.route_config.counts.admitted += 1
        return None

    def _abandon_wait(self) -> None:
        if (
            concurrency_limiter := self.route_config.concurrency_limiter
        ) is not None and concurrency_limiter.stop_waiting(self, overdue=False):
            self._free_slot(concurrency_limiter, clock.now(), False)

    def _free_slot(self, concurrency_limiter: ConcurrencyLimiter, now: float, measured: bool) -> None:
        self._concurrency_limiter, shedder = None, concurrency_limiter.shedder
        with concurrency_limiter.lock:
            limit = shedder.limit
            served = shedder.finish(self, now, measured)
        if served or shedder.limit != limit:
            concurrency_limiter.announce(served)

    def _shed(self, reason: str) -> Refusal:
        route_config = self.route_config
        route_config.counts.shed += 1
        events.emit(
            RequestShed(route_config.server, route_config.route, self.priority, reason, clock.now() - self.arrived)
        )
        return Refusal(503, reason)

    def _rate_limited(self, decision: Decision) -> Refusal:
        route_config, client = self.route_config, client_in_logs(self.key)
        route_config.counts.rate_limited += 1
        events.emit(
            RequestRateLimited(
                route_config.server, route_config.route, client, str(decision.limit), decision.retry_after
            )
        )
        return Refusal(429, "client_rate_limited", decision.retry_after)
