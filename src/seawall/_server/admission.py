"""Which requests a server takes on. It knows no framework, so that every adapter decides alike.

request context = admission.arrive(method, path, view, safe=..., asked=...)
if refusal := request_context.admit():          # or: await request_context.aadmit()
    return ...
with request_context:                           # the deadline and the trail
    try:
        response = handler()
    except Exception as error:
        if (failure := request context.failure(error)) is None:
            raise
        return ...
    request context.responding(response.status)
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Required, TypedDict

from seawall._calls.deadlines import NEVER
from seawall._policies.shedding.queue import PRIORITIES, Priority
from seawall._policies.shedding.shedder import Shed
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.context import Counts, RequestContext, RouteConfig
from seawall._server.observing import ObservedConcurrencyLimiter, ObservedRequestContext
from seawall._server.quotas import KeyFunction, Quota, as_limiter
from seawall._server.request import Request
from seawall._server.routes import Limits, Route, RouteTable
from seawall._util import events, validation
from seawall._util.forks import after_fork
from seawall._util.registry import Registry
from seawall._util.text import describe_error

PriorityFunction = Callable[[Request], Priority | None]

_ADAPTIVE = Shed()


class Options(TypedDict, total=False):
    """`Admission`'s arguments, for adapters that pass them on."""

    timeout: Required[validation.Duration]
    shed: Shed | None
    routes: Mapping[str, Route] | None
    priority: PriorityFunction | None
    rate_limit: Limits | None
    key: KeyFunction | None
    trust_deadline: bool
    observe_only: bool
    name: str


@dataclass(frozen=True)
class ServerStats:
    """A server at one moment, in this process. `limit` is the shared one, and None while there is none."""

    name: str
    in_flight: int
    queued: int
    limit: int | None
    admitted: int
    shed: int
    rate_limited: int
    failed: int
    would_have: Mapping[str, int]


class Admission:
    """It may be used at once from threads and event loops, and after a fork. Its limits are per process.

    With `observe_only`, it changes nothing and counts what it would have done.
    """

    def __init__(
        self,
        *,
        timeout: validation.Duration,
        shed: Shed | None = _ADAPTIVE,
        routes: Mapping[str, Route] | None = None,
        priority: PriorityFunction | None = None,
        rate_limit: Limits | None = None,
        key: KeyFunction | None = None,
        trust_deadline: bool = False,
        observe_only: bool = False,
        name: str = "server",
    ) -> None:
        validation.label("a server's name", name)
        for setting, function in (("key", key), ("priority", priority)):
            if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
                raise TypeError(f"{setting} must be a plain function that takes the request, not {function!r}")
        if shed is not None and not isinstance(shed, Shed):
            raise TypeError(f"shed must be Shed(...) or None, not {shed!r}")
        if not isinstance(routes, Mapping | None) or not all(isinstance(r, Route) for r in (routes or {}).values()):
            raise TypeError(f'routes must be like {{"/reports/*": Route(timeout=30)}}, not {routes!r}')
        self.name = name
        self.timeout = validation.seconds("timeout", timeout)
        self._trust_deadline = validation.flag("trust_deadline", trust_deadline)
        self.observe_only = validation.flag("observe_only", observe_only)
        self._new_request_context, self._new_concurrency_limiter = (
            (ObservedRequestContext, ObservedConcurrencyLimiter)
            if observe_only
            else (RequestContext, ConcurrencyLimiter)
        )
        self._key, self._priority = key, priority
        self._counts = Counts()
        self._concurrency_limiter = (
            None if shed is None else self._new_concurrency_limiter(shed, name, "*", self.timeout)
        )
        self._limiter = as_limiter(rate_limit, name)
        self._default = self._route_config("*", Route())
        route_configs = {pattern: self._route_config(pattern, route) for pattern, route in (routes or {}).items()}
        self._table = RouteTable(route_configs, self._default) if route_configs else None
        self.route_configs = (self._default, *route_configs.values())
        self._concurrency_limiters = {
            route_config.concurrency_limiter
            for route_config in self.route_configs
            if route_config.concurrency_limiter is not None
        }
        _all.add(self)

    def arrive(
        self,
        method: str,
        path: str,
        view: Callable[[Any], Request],
        raw: object = None,
        *,
        safe: bool = False,
        asked: float | None = None,
    ) -> RequestContext:
        """`view(raw)` makes the `Request`, and is called only if `key=` or `priority=` needs it.

        `asked` is the seconds that the caller says it will wait. `safe` means that stopping half-way does no harm.
        """
        route_config = self._default if self._table is None else self._table.find(method, path)
        if route_config.quota is None and self._priority is None:
            request_context = self._new_request_context(route_config, route_config.priority)
        else:
            request_context = self._identify(route_config, view(raw))
        if asked is not None:
            request_context.apply_client_deadline(
                asked, obeyed=safe or self._trust_deadline, trusted=self._trust_deadline
            )
        return request_context

    def stats(self) -> ServerStats:
        for concurrency_limiter in self._concurrency_limiters:
            if isinstance(concurrency_limiter, ObservedConcurrencyLimiter):
                concurrency_limiter.catch_up()
        shedders, counts = (
            [concurrency_limiter.shedder for concurrency_limiter in self._concurrency_limiters],
            self._counts,
        )
        return ServerStats(
            name=self.name,
            in_flight=sum(len(shedder.running) + len(shedder.stuck) + len(shedder.aside) for shedder in shedders),
            queued=sum(shedder.waiting.size for shedder in shedders),
            limit=self._concurrency_limiter.limit if self._concurrency_limiter else None,
            admitted=counts.admitted,
            shed=counts.shed,
            rate_limited=counts.rate_limited,
            failed=counts.failed,
            would_have=dict(counts.would_have),
        )

    def reset(self) -> None:
        """Forget all load and counts, as a forked child does."""
        for concurrency_limiter in self._concurrency_limiters:
            concurrency_limiter.reset()
        self._counts.reset()

    def _route_config(self, pattern: str, route: Route) -> RouteConfig:
        timeout = self.timeout if route.timeout == "inherit" else route.timeout or NEVER
        if timeout == NEVER or route.shed is None:
            concurrency_limiter = None
        elif route.shed != "inherit":
            concurrency_limiter = self._new_concurrency_limiter(route.shed, self.name, pattern, timeout)
        elif (
            timeout != self.timeout
            and self._concurrency_limiter is not None
            and self._concurrency_limiter.settings.limit == "auto"
        ):
            # One limit cannot serve latencies of different scales: a few long reports would pass for a queue.
            concurrency_limiter = self._new_concurrency_limiter(
                self._concurrency_limiter.settings, self.name, pattern, timeout
            )
        else:
            concurrency_limiter = self._concurrency_limiter
        own_limit = route.rate_limit != "inherit"
        limiter = as_limiter(route.rate_limit, f"{self.name} {pattern}") if own_limit else self._limiter
        quota = None if limiter is None else Quota(limiter, self._key, route.cost)
        return RouteConfig(self.name, pattern, timeout, route.priority, concurrency_limiter, quota, self._counts)

    def _identify(self, route_config: RouteConfig, request: Request) -> RequestContext:
        try:
            request_context = self._new_request_context(
                route_config, self._priority_of(request) or route_config.priority
            )
            if route_config.quota is not None:
                request_context.key = route_config.quota.key(request)
        except Exception as error:
            if not self.observe_only:
                raise
            message = f"{self.name}: observing only; key= or priority= would fail a request: {describe_error(error)}"
            events.log(logging.ERROR, ("identify", self.name), message)
            return self._new_request_context(replace(route_config, quota=None), route_config.priority)
        return request_context

    def _priority_of(self, request: Request) -> Priority | None:
        priority = None if self._priority is None else self._priority(request)
        if priority is None or priority in PRIORITIES:
            return priority
        # It may come straight from a header, so it must neither fail the request nor reach the log.
        message = f"{self.name}: priority= returned none of {', '.join(PRIORITIES)}, so the route's priority applies"
        events.log(logging.WARNING, ("priority", self.name), message)
        return None


_all: Registry[Admission] = Registry()


def admissions() -> list[Admission]:
    """Every live `Admission` in this process, for metrics."""
    return _all.living()


def reset_all() -> None:
    for admission in admissions():
        admission.reset()


# A child has none of its parent's threads, so their locks and slots would never be given back.
after_fork(reset_all)
