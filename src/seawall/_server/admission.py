"""Which requests a server takes on. It knows no framework, so that every adapter decides alike.

An adapter uses it like this:

    request_context = admission.arrive(method, path, view, safe=..., client_timeout=...)
    if refusal := request_context.admit():          # or: await request_context.aadmit()
        return ...
    with request_context:                           # the deadline and the trail
        try:
            response = handler()
        except Exception as error:
            if (failure := request_context.failure(error)) is None:
                raise
            return ...
        request_context.responding(response.status)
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
from seawall._server.context import RequestContext
from seawall._server.observing import ObservedConcurrencyLimiter, ObservedRequestContext, log_identify_error
from seawall._server.quotas import KeyFunction, Quota, as_limiter, client_key
from seawall._server.request import Request
from seawall._server.route_config import RequestCounts, RouteConfig
from seawall._server.routes import Limits, Route, RouteTable
from seawall._server.workers.pools import WorkerPool
from seawall._util import clock, events, validation
from seawall._util.forks import after_fork
from seawall._util.registry import Registry
from seawall._util.text import describe_error

PriorityFunction = Callable[[Request], Priority | None]

_ADAPTIVE = Shed()


class AdmissionOptions(TypedDict, total=False):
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
    """A server at one moment, in this process. `limit` is the shared one, and None while there is none.

    `isolated` counts those of the `shed` requests whose route was hung. `workers` is the size of the pool that this
    process serves in, if one was found, and `stuck_workers` is how many of those are held by stuck requests.
    """

    name: str
    in_flight: int
    queued: int
    limit: int | None
    admitted: int
    shed: int
    rate_limited: int
    failed: int
    would_have: Mapping[str, int]
    isolated: int = 0
    hung_routes: int = 0
    workers: int | None = None
    stuck_workers: int = 0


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
        self._context_type, self._limiter_type, self._on_identify_error = (
            (ObservedRequestContext, ObservedConcurrencyLimiter, log_identify_error)
            if observe_only
            else (RequestContext, ConcurrencyLimiter, _fail_request)
        )
        self._key, self._priority = key, priority
        self._counts = RequestCounts()
        # The pool of the latest request, for `stats`.
        self._pool: WorkerPool | None = None
        self._shared_limiter = None if shed is None else self._limiter_type(shed, name, "*", self.timeout)
        self._rate_limiter = as_limiter(rate_limit, name)
        self._default = self._route_config("*", Route())
        configs = {pattern: self._route_config(pattern, route) for pattern, route in (routes or {}).items()}
        self._table = RouteTable(configs, self._default) if configs else None
        self.route_configs = (self._default, *configs.values())
        self._limiters = {config.limiter for config in self.route_configs if config.limiter is not None}
        self._limiters |= {each.for_hung_routes for each in self._limiters if each.for_hung_routes is not None}
        _all.add(self)

    def arrive(
        self,
        method: str,
        path: str,
        view: Callable[[Any], Request],
        raw: object = None,
        *,
        safe: bool = False,
        client_timeout: float | None = None,
        pool: WorkerPool | None = None,
    ) -> RequestContext:
        """`view(raw)` makes the `Request`, and is called only if `key=` or `priority=` needs it.

        `client_timeout` is the seconds that the caller says it will wait. `safe` means that the method promises no
        effect. `pool` is the workers of which the handler will hold one.
        """
        config = self._default if self._table is None else self._table.find(method, path)
        if self._key is None and self._priority is None:
            request_context = self._context_type(config, config.priority, method, path)
        else:
            request_context = self._identify(config, method, path, view(raw))
        if client_timeout is not None:
            trusted = self._trust_deadline
            request_context.apply_client_deadline(client_timeout, obeyed=safe or trusted, trusted=trusted)
        if pool is not None:
            self._pool = pool
            request_context.runs_in(pool)
        return request_context

    def stats(self) -> ServerStats:
        now, counts, hung_routes = clock.now(), self._counts, 0
        for limiter in self._limiters:
            limiter.catch_up()
            with limiter.lock:
                hung_routes += limiter.hung_routes.count(now)
        shedders = [limiter.shedder for limiter in self._limiters]
        load = None if self._pool is None else self._pool.total_load(now)
        return ServerStats(
            name=self.name,
            in_flight=sum(len(shedder.running) + len(shedder.stuck) + len(shedder.uploading) for shedder in shedders),
            queued=sum(shedder.waiting.size for shedder in shedders),
            limit=self._shared_limiter.limit if self._shared_limiter else None,
            admitted=counts.admitted,
            shed=counts.shed,
            rate_limited=counts.rate_limited,
            failed=counts.failed,
            would_have=dict(counts.would_have),
            isolated=counts.isolated,
            hung_routes=hung_routes,
            workers=None if load is None else load.size,
            stuck_workers=0 if load is None else load.stuck(now),
        )

    def reset(self) -> None:
        """Forget all load and counts, as a forked child does."""
        for limiter in self._limiters:
            limiter.reset()
        self._counts.reset()
        self._pool = None

    def _route_config(self, pattern: str, route: Route) -> RouteConfig:
        timeout = self.timeout if route.timeout == "inherit" else route.timeout or NEVER
        has_own_rate_limit = route.rate_limit != "inherit"
        rate_limiter = (
            as_limiter(route.rate_limit, f"{self.name} {pattern}") if has_own_rate_limit else self._rate_limiter
        )
        quota = None if rate_limiter is None else Quota(rate_limiter, self._key, route.cost)
        limiter = self._limiter_for(pattern, route, timeout)
        return RouteConfig(self.name, pattern, timeout, route.priority, limiter, quota, self._counts)

    def _limiter_for(self, pattern: str, route: Route, timeout: float) -> ConcurrencyLimiter | None:
        shared = self._shared_limiter
        if timeout == NEVER or route.shed is None:
            return None
        if route.shed != "inherit":
            return self._limiter_type(route.shed, self.name, pattern, timeout)
        if timeout != self.timeout and shared is not None and shared.settings.limit == "auto":
            # One adaptive limit cannot serve latencies of different scales: a few long reports would look like a queue.
            return self._limiter_type(shared.settings, self.name, pattern, timeout)
        return shared

    def _identify(self, config: RouteConfig, method: str, path: str, request: Request) -> RequestContext:
        try:
            request_context = self._context_type(config, self._priority_of(request) or config.priority, method, path)
            key = None if config.quota is None else config.quota.key(request)
        except Exception as error:
            self._on_identify_error(error, self.name)
            return self._context_type(replace(config, quota=None), config.priority, method, path)
        if key is not None:
            request_context.key = key
        if self._key is not None and config.limiter is not None:
            request_context.tenant = config.limiter.tenant(key or self._key_for_shedding(self._key, request))
        return request_context

    def _key_for_shedding(self, key: KeyFunction, request: Request) -> str:
        """With no rate limit to enforce, a key that cannot be found is no reason to fail the request."""
        try:
            return client_key(key, request)
        except Exception as error:
            message = f"{self.name}: key= failed, so the request is shed as one without a key: {describe_error(error)}"
            events.log(logging.WARNING, ("key", self.name), message)
            return client_key(lambda _: None, request)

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


def _fail_request(error: Exception, server: str) -> None:
    raise error
