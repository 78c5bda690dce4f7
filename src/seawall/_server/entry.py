"""A request's way in: the checks and waits between its arrival and its handler, and the slot and worker that it holds.

The order is the rate limit, the time spent in the server's backlog, the caller's deadline, a slot from the load
shedder, and a worker. `_pauses` makes these decisions once, and `admit` and `aadmit` only carry out its waits.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from seawall._calls.deadlines import NEVER
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.rate_limiter.limiter import Key
from seawall._policies.isolation.history import route_of
from seawall._policies.isolation.workers import WorkerDecision
from seawall._policies.shedding.queue import Priority
from seawall._policies.shedding.shedder import RequestTicket
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.events import RequestRateLimited, RequestShed
from seawall._server.quotas import client_in_logs
from seawall._server.request_calls import enclosing_request
from seawall._server.route_config import RouteConfig
from seawall._server.workers.claim import WorkerClaim
from seawall._server.workers.pools import WorkerPool
from seawall._util import clock, events
from seawall._util.pauses import Pause, Until

# uvloop's timers count whole milliseconds, and so can go off this early.
TIMER_SLACK = 0.002
# The share of its timeout that a request may spend in a backlog which another route's hang has caused.
_BYSTANDERS_BACKLOG = 0.8


class RequestStage(Enum):
    """`RequestContext` has the diagram."""

    ARRIVED = auto()
    QUEUED = auto()
    REFUSED = auto()
    ADMITTED = auto()
    RUNNING = auto()
    RESPONDING = auto()
    ENDED = auto()


ARRIVED, QUEUED, REFUSED, ADMITTED, RUNNING, RESPONDING, ENDED = RequestStage


class RequestRefusal(NamedTuple):
    """The handler must not run. `reason` is "overloaded", "isolated", "expired" or "client_rate_limited"."""

    status: int
    reason: str
    retry_after: float = 1.0


class Entry(RequestTicket):
    """The first half of `RequestContext`. It is also the request's ticket in the load shedder."""

    # Set if the route has a rate limit.
    key: Key

    def __init__(self, route_config: RouteConfig, priority: Priority, method: str, path: str) -> None:
        super().__init__(clock.now(), route_config.timeout, priority)
        self.route_config, self._method, self._path = route_config, method, path
        self.stage = ARRIVED
        # The rate limiter's answer, if it was asked.
        self.decision: Decision | None = None
        self._refusal: RequestRefusal | None = None
        # How long the caller says that it will wait, if that is less than the timeout, and whether the handler obeys.
        self._client_timeout: float | None = None
        self._obeys_client = False
        self._backlog: tuple[float, float | None] | None = None
        # The limiter whose slot it holds or waits for, and its hold on a worker.
        self._limiter: ConcurrencyLimiter | None = None
        self._claim: WorkerClaim | None = None

    def apply_client_deadline(self, seconds: float, *, obeyed: bool, trusted: bool) -> None:
        """The caller will wait only so long. That bounds the wait for a slot, and if `obeyed` the handler too."""
        if seconds < self.route_config.timeout:
            self._client_timeout, self._obeys_client = seconds, obeyed
            if trusted and seconds > 0:
                self.timeout = seconds

    def waited_before(self, seconds: float, *, by_proxy: float | None = None) -> None:
        """The request spent so long in a queue in front of this code. `by_proxy` is that by another machine's clock."""
        if seconds or by_proxy is not None:
            self._backlog = seconds, by_proxy

    def runs_in(self, pool: WorkerPool) -> None:
        """The handler will hold one of this pool's workers. A route that is never shed is not isolated either."""
        if self.route_config.limiter is not None and ((outer := enclosing_request()) is None or outer.claim is None):
            self._claim = WorkerClaim(pool, self._method, self._path, self.route_config.timeout)

    def admit(self) -> RequestRefusal | None:
        """Blocks this thread while the request waits."""
        if (quota := self.route_config.quota) is not None:
            self.decision = quota.limiter.hit(self.key, cost=quota.cost)
        try:
            for pause in self._pauses(is_async=False):
                pause.block()
        except BaseException:
            self._withdraw()
            raise
        return self._refusal

    async def aadmit(self) -> RequestRefusal | None:
        if (quota := self.route_config.quota) is not None:
            self.decision = await quota.limiter.ahit(self.key, cost=quota.cost)
        try:
            for pause in self._pauses(is_async=True):
                await pause.wait()
        except BaseException:
            self._withdraw()
            raise
        return self._refusal

    @property
    def holds_slot(self) -> bool:
        return self._limiter is not None

    @property
    def _ticket(self) -> RequestTicket:
        """What stands for the request in the shedder."""
        return self

    def _pauses(self, *, is_async: bool) -> Iterator[Pause]:
        """Yield the waits, and end with the request admitted or refused."""
        limiter, now = self.route_config.limiter, clock.now()
        if self.decision is not None and not self.decision:
            return self._rate_limit(self.decision)
        if limiter is not None and self._backlog and self._waited_too_long(limiter, *self._backlog, now):
            return self._shed("overloaded")
        if self._client_timeout is not None and self.arrived + self._client_timeout <= now:
            return self._shed("expired")
        if limiter is not None:
            limiter = self._limiter = limiter.for_route(self._ticket, self._method, self._path, now)
            if limiter is None:
                return self._shed("isolated")
            wait = None if self._take_free_slot(limiter, now) else self._join_queue(limiter, now)
            if is_async and limiter.pacer is not None and self.arrived >= limiter.pacer.due:
                limiter.pacer.arrived()
            if wait is not None:
                yield wait
                if reason := self._leave_queue(limiter):
                    return self._shed(reason)
        if (claim := self._claim) is not None:
            if claim.take(now := clock.now()) is WorkerDecision.PAUSE:
                yield from self._pauses_for_worker(claim, now)
                self.paused_for = claim.paused_for
            if claim.is_refused:
                return self._shed("isolated")
        self.stage = ADMITTED
        self.route_config.counts.admitted += 1
        return None

    def _waited_too_long(self, limiter: ConcurrencyLimiter, measured: float, claimed: float | None, now: float) -> bool:
        waited = limiter.backlog_wait(self, measured, claimed, now)
        self.arrived -= waited
        if not self.had_long_backlog:
            return False
        if limiter.admits_after_long_backlog(self, route_of(self._method, self._path), self._client_timeout, now):
            return False
        return self._claim is None or waited > _BYSTANDERS_BACKLOG * self.timeout or not self._claim.is_bystander(now)

    def _take_free_slot(self, limiter: ConcurrencyLimiter, now: float) -> bool:
        with limiter.lock:
            return limiter.shedder.start(self, now)

    def _join_queue(self, limiter: ConcurrencyLimiter, now: float) -> Until:
        self.stage = QUEUED
        latch, longest = limiter.join(self)
        return Until(latch, max(0.0, self.arrived + min(longest, self._client_timeout or NEVER) - now))

    def _leave_queue(self, limiter: ConcurrencyLimiter) -> str | None:
        """Why the request is refused, or None if it has a slot."""
        client_timeout, waited = self._client_timeout, clock.now() - self.arrived
        # A caller who would not wait for long says nothing about the load.
        caller_left = client_timeout is not None and waited >= client_timeout - TIMER_SLACK
        self.stage = ARRIVED
        if not limiter.stop_waiting(self, overdue=not caller_left):
            self._limiter = None
            return "expired" if caller_left else limiter.refusal_reason
        # A blocked event loop can wake a waiter long after it was given its slot.
        return "expired" if waited >= (client_timeout or self.route_config.timeout) else None

    def _pauses_for_worker(self, claim: WorkerClaim, now: float) -> Iterator[Pause]:
        return claim.pauses(queued_for=now - self.arrived)

    def _withdraw(self) -> None:
        """Give back whatever the request holds or waits for."""
        if self.stage is QUEUED and self._limiter is not None and not self._limiter.stop_waiting(self, overdue=False):
            self._limiter = None
        self._free_slot(clock.now(), measured=False)
        if self._claim is not None:
            self._claim.release()
        self.stage = REFUSED

    def _free_slot(self, now: float, *, measured: bool) -> None:
        if (limiter := self._limiter) is not None:
            self._limiter = None
            limiter.finish(self, now, measured)

    def _shed(self, reason: str) -> None:
        self._withdraw()
        config, self._refusal = self.route_config, RequestRefusal(503, reason)
        config.counts.shed += 1
        config.counts.isolated += reason == "isolated"
        events.emit(RequestShed(config.server, config.route, self.priority, reason, clock.now() - self.arrived))

    def _rate_limit(self, decision: Decision) -> None:
        config, client = self.route_config, client_in_logs(self.key)
        self.stage, self._refusal = REFUSED, RequestRefusal(429, "client_rate_limited", decision.retry_after)
        config.counts.rate_limited += 1
        events.emit(RequestRateLimited(config.server, config.route, client, str(decision.limit), decision.retry_after))
