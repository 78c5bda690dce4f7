"""Observe-only mode: a request is judged as any other, and then runs as if nothing stood in front of it.

These classes take the place of the ordinary ones, so adapters need not know. To an adapter, an observed request is
never refused, has no deadline, gets no extra headers, and has no failure to answer for.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from seawall._calls import deadlines, serving
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.trail import Trail
from seawall._policies.shedding.queue import Priority
from seawall._policies.shedding.shadow import ShadowRequest, ShadowShedder
from seawall._policies.shedding.shedder import RequestTicket
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.context import RequestContext
from seawall._server.entry import ADMITTED, RUNNING
from seawall._server.events import RequestObserved
from seawall._server.failures import failure_of
from seawall._server.quotas import client_in_logs
from seawall._server.request_calls import RequestCalls
from seawall._server.route_config import RouteConfig
from seawall._server.workers.claim import WorkerClaim
from seawall._util import clock, events
from seawall._util.pauses import Pause
from seawall._util.text import describe_error


class ObservedConcurrencyLimiter(ConcurrencyLimiter):
    """Its shedder is driven by shadow requests, which queue in the place of the real ones."""

    def reset(self) -> None:
        super().reset()
        self.pacer = None
        self._shadow_shedder = ShadowShedder(self.shedder)

    @contextmanager
    def shadow_shedder(self) -> Iterator[ShadowShedder]:
        """Lock it for the block, and afterwards report the decisions that it has made."""
        with self.lock:
            yield self._shadow_shedder
            decisions, self._shadow_shedder.decisions = self._shadow_shedder.decisions, []
            self._limiting = self.shedder.adaptive is not None and self.shedder.adaptive.is_on
        for shadow, decision in decisions:
            shadow.tell(decision)

    def catch_up(self) -> None:
        with self.shadow_shedder() as shedder:
            shedder.catch_up(clock.now())


class ObservedRequestCalls(RequestCalls):
    """It hears of effects and timeouts, and limits no call."""

    __slots__ = ()

    @property
    def has_had_effect(self) -> bool:
        """Only an enforcing middleware may change what becomes of an idempotency key."""
        return self._outer is not None and self._outer.has_had_effect

    def seconds_per_call(self) -> float | None:
        return None if self._outer is None else self._outer.seconds_per_call()

    def has_spare_workers(self) -> bool:
        return self._outer is None or self._outer.has_spare_workers()

    def is_short_of_workers(self) -> bool:
        return self._outer is not None and self._outer.is_short_of_workers()

    def refuses(self, dependency: str, host: str) -> bool:
        return self._outer is not None and self._outer.refuses(dependency, host)


class ObservedRequestContext(RequestContext):
    def __init__(self, route_config: RouteConfig, priority: Priority, method: str, path: str) -> None:
        super().__init__(route_config, priority, method, path)
        self._would_cancel = self._would_refuse = False
        self._shadow = ShadowRequest(self, partial(_would, route_config, reason="overloaded"))

    def __enter__(self) -> Self:
        # The deadline is kept to judge the request by, but is not made the current one.
        self._start_deadline()
        self._calls = ObservedRequestCalls(self._deadline, self._claim, has_trusted_deadline=True)
        self._tokens = deadlines.current.set(deadlines.current.get()), serving.current.set(self._calls)
        # `seawall.degraded()` still speaks of this request alone. `trail`, which adds response headers, stays empty.
        self._own_trail = Trail().__enter__()
        return self

    @property
    def is_writing(self) -> bool:
        return False

    def cancel_when_late(self, if_still_running: object = None) -> None:
        self._would_cancel = True

    def bound_stream(self, ends_at: float) -> None:
        pass

    def responding(self, status: int | None = None, *, measured: bool = True) -> None:
        if self.stage is RUNNING and not self._would_refuse and clock.now() > self._deadline.ends_at:
            _would(self.route_config, "cut_short", reason="timeout" if self._would_cancel else "deadline")
        super().responding(status, measured=measured)

    def failure(self, error: BaseException) -> None:
        is_error = isinstance(error, Exception)
        self.responding(self._status or (500 if is_error else None), measured=is_error)
        if not self._would_refuse and (failure := failure_of(error)) is not None:
            self._would_refuse = True  # a framework's hook and the middleware may both ask
            _would(self.route_config, "translate", reason=failure.reason)

    @property
    def _ticket(self) -> RequestTicket:
        return self._shadow

    def _leave_context(self) -> None:
        trail, self.trail = self.trail, self._own_trail
        super()._leave_context()
        self.trail = trail

    def _pauses(self, *, is_async: bool) -> Iterator[Pause]:
        yield from super()._pauses(is_async=is_async)
        self.stage, self.decision = ADMITTED, None
        self.route_config.counts.admitted += self._would_refuse

    def _pauses_for_worker(self, claim: WorkerClaim, now: float) -> Iterator[Pause]:
        return iter(())

    def _take_free_slot(self, limiter: ConcurrencyLimiter, now: float) -> bool:
        assert isinstance(limiter, ObservedConcurrencyLimiter)
        self._shadow.arrived, self._shadow.timeout, self._shadow.tenant = self.arrived, self.timeout, self.tenant
        self._shadow.tell = partial(_would, self.route_config, reason=limiter.refusal_reason)
        self.began = now
        with limiter.shadow_shedder() as shedder:
            shedder.arrive(self._shadow, now)
        return True

    def _free_slot(self, now: float, *, measured: bool) -> None:
        if isinstance(limiter := self._limiter, ObservedConcurrencyLimiter):
            self._limiter, shadow = None, self._shadow
            shadow.measured, shadow.upload_seconds = measured, self.upload_seconds
            with limiter.shadow_shedder() as shedder:
                shedder.finish(shadow, now - self.began, now)

    def _shed(self, reason: str) -> None:
        # A request that would have been refused holds nothing, so that later ones are judged as if it had been.
        self._withdraw()
        self._would_refuse = True
        _would(self.route_config, "shed", reason=reason)

    def _rate_limit(self, decision: Decision) -> None:
        self._would_refuse = True
        _would(self.route_config, "rate_limit", reason=str(decision.limit), client=client_in_logs(self.key))


def log_identify_error(error: Exception, server: str) -> None:
    """An error from `key=` or `priority=` would fail the request. An observed request goes on without them."""
    message = f"{server}: observing only; key= or priority= would fail a request: {describe_error(error)}"
    events.log(logging.ERROR, ("identify", server), message)


def _would(route_config: RouteConfig, action: str, *, reason: str, client: str | None = None) -> None:
    route_config.counts.would_have[action] += 1
    events.emit(RequestObserved(route_config.server, route_config.route, action, reason, client))
