"""Observe-only mode: a request is judged as any other, and then runs as if nothing stood in front of it.

Adapters need not know. To them an observed request context is never refused, has no deadline, no marks and no failure.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from seawall._calls import deadlines
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.trail import Trail
from seawall._policies.shedding.queue import Priority
from seawall._policies.shedding.shadow import ShadowRequest, ShadowShedder
from seawall._policies.shedding.shedder import Ticket
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.context import Refusal, RequestContext, RouteConfig
from seawall._server.events import RequestObserved
from seawall._server.failures import failure_of
from seawall._server.handler_scope import HandlerCancelScope
from seawall._server.quotas import client_in_logs
from seawall._util import clock, events


class ObservedConcurrencyLimiter(ConcurrencyLimiter):
    def reset(self) -> None:
        super().reset()
        self.pacer = None
        self._shadow_shedder = ShadowShedder(self.shedder)

    @contextmanager
    def rehearsing(self) -> Iterator[ShadowShedder]:
        with self.lock:
            yield self._shadow_shedder
            decisions, self._shadow_shedder.decisions = self._shadow_shedder.decisions, []
            self._limiting = self.shedder.adaptive is not None and self.shedder.adaptive.is_on
        for shadow, shadow_decision in decisions:
            shadow.tell(shadow_decision)

    def catch_up(self) -> None:
        with self.rehearsing() as shadow_shedder:
            shadow_shedder.catch_up(clock.now())


class ObservedRequestContext(RequestContext):
    __slots__ = ("_cancellable", "_outer_scope", "_own_trail", "_refused", "_shadow", "_started_at")

    def __init__(self, route_config: RouteConfig, priority: Priority) -> None:
        super().__init__(route_config, priority)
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

    def __enter__(self) -> RequestContext:
        self._scope = HandlerCancelScope(self.arrived + self._seconds)
        self._token = deadlines.current.set(self._outer_scope)
        # `seawall.degraded()` still speaks of this request alone, while `trail`, which marks the response, stays empty.
        self._own_trail = Trail().__enter__()
        return self

    def cancel_when_late(self, if_still_running: object = None) -> None:
        self._cancellable = True

    def responding(self, status: int | None = None, *, measured: bool = True) -> None:
        if self._responded_at is None and not self._refused and clock.now() > self._scope.ends_at:
            _would(self.route_config, "cut_short", reason="timeout" if self._cancellable else "deadline")
        super().responding(status, measured=measured)

    def failure(self, error: BaseException) -> None:
        is_error = isinstance(error, Exception)
        self.responding(self._status or (500 if is_error else None), measured=is_error)
        if not self._refused and (failure := failure_of(error)) is not None:
            self._refused = True  # a framework's hook and the middleware may both ask
            _would(self.route_config, "translate", reason=failure.reason)

    def detach(self) -> None:
        self._own_trail.__exit__()
        with suppress(ValueError):  # left in another context than it was entered in
            deadlines.current.reset(self._token)

    @property
    def _ticket(self) -> Ticket:
        return self._shadow

    def _overrule(self, refusal: Refusal | None) -> None:
        self._refused, self.decision = refusal is not None, None
        self.route_config.counts.admitted += self._refused

    def _take_slot(self, concurrency_limiter: ConcurrencyLimiter, now: float) -> None:
        assert isinstance(concurrency_limiter, ObservedConcurrencyLimiter)
        self._concurrency_limiter, self._started_at = concurrency_limiter, now
        self._shadow = ShadowRequest(self, partial(_would, self.route_config, reason="overloaded"))
        with concurrency_limiter.rehearsing() as shadow_shedder:
            shadow_shedder.arrive(self._shadow, now)
            self.route_config.counts.admitted += 1

    def _free_slot(self, concurrency_limiter: ConcurrencyLimiter, now: float, measured: bool) -> None:
        assert isinstance(concurrency_limiter, ObservedConcurrencyLimiter)
        self._concurrency_limiter, shadow = None, self._shadow
        shadow.measured, shadow.upload_seconds = measured, self.upload_seconds
        with concurrency_limiter.rehearsing() as shadow_shedder:
            shadow_shedder.finish(shadow, now - self._started_at, now)

    def _shed(self, reason: str) -> Refusal:
        _would(self.route_config, "shed", reason=reason)
        return Refusal(503, reason)

    def _rate_limited(self, decision: Decision) -> Refusal:
        _would(self.route_config, "rate_limit", reason=str(decision.limit), client=client_in_logs(self.key))
        return Refusal(429, "client_rate_limited")


def _would(route_config: RouteConfig, action: str, *, reason: str, client: str | None = None) -> None:
    route_config.counts.would_have[action] += 1
    events.emit(RequestObserved(route_config.server, route_config.route, action, reason, client))
