"""Which requests a server takes on. It knows no framework, so that every adapter decides alike.

visit = admission.arrive(method, path, view, safe=..., asked=...)
if refusal := visit.admit():          # or: await visit.aadmit()
    return ...
with visit:                           # the deadline and the trail
    try:
        response = handler()
    except Exception as error:
        if (failure := visit.failure(error)) is None:
            raise
        return ...
    visit.responding(response.status)
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Required, TypedDict

from seawall.calls import events
from seawall.calls.deadlines import NEVER
from seawall.calls.forks import after_fork
from seawall.calls.registry import Registry
from seawall.calls.text import describe_error
from seawall.policies import checks
from seawall.policies.shed_queue import PRIORITIES, Priority
from seawall.policies.shedding import Shed
from seawall.serving.gate import Gate
from seawall.serving.observing import ObservedGate, ObservedVisit
from seawall.serving.quotas import KeyFunction, Quota, as_limiter
from seawall.serving.request import Request
from seawall.serving.routes import Limits, Route, RouteTable
from seawall.serving.visit import Counts, Lane, Visit

PriorityFunction = Callable[[Request], Priority | None]

_ADAPTIVE = Shed()


class Options(TypedDict, total=False):
    """`Admission`'s arguments, for adapters that pass them on."""

    timeout: Required[checks.Duration]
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
        timeout: checks.Duration,
        shed: Shed | None = _ADAPTIVE,
        routes: Mapping[str, Route] | None = None,
        priority: PriorityFunction | None = None,
        rate_limit: Limits | None = None,
        key: KeyFunction | None = None,
        trust_deadline: bool = False,
        observe_only: bool = False,
        name: str = "server",
    ) -> None:
        checks.label("a server's name", name)
        for setting, function in (("key", key), ("priority", priority)):
            if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
                raise TypeError(f"{setting} must be a plain function that takes the request, not {function!r}")
        if shed is not None and not isinstance(shed, Shed):
            raise TypeError(f"shed must be Shed(...) or None, not {shed!r}")
        if not isinstance(routes, Mapping | None) or not all(isinstance(r, Route) for r in (routes or {}).values()):
            raise TypeError(f'routes must be like {{"/reports/*": Route(timeout=30)}}, not {routes!r}')
        self.name = name
        self.timeout = checks.seconds("timeout", timeout)
        self._trust_deadline = checks.flag("trust_deadline", trust_deadline)
        self.observe_only = checks.flag("observe_only", observe_only)
        self._new_visit, self._new_gate = (ObservedVisit, ObservedGate) if observe_only else (Visit, Gate)
        self._key, self._priority = key, priority
        self._counts = Counts()
        self._gate = None if shed is None else self._new_gate(shed, name, "*", self.timeout)
        self._limiter = as_limiter(rate_limit, name)
        self._default = self._lane("*", Route())
        lanes = {pattern: self._lane(pattern, route) for pattern, route in (routes or {}).items()}
        self._table = RouteTable(lanes, self._default) if lanes else None
        self.lanes = (self._default, *lanes.values())
        self._gates = {lane.gate for lane in self.lanes if lane.gate is not None}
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
    ) -> Visit:
        """`view(raw)` makes the `Request`, and is called only if `key=` or `priority=` needs it.

        `asked` is the seconds that the caller says it will wait. `safe` means that stopping half-way does no harm.
        """
        lane = self._default if self._table is None else self._table.find(method, path)
        if lane.quota is None and self._priority is None:
            visit = self._new_visit(lane, lane.priority)
        else:
            visit = self._identify(lane, view(raw))
        if asked is not None:
            visit.hurry(asked, obeyed=safe or self._trust_deadline, trusted=self._trust_deadline)
        return visit

    def stats(self) -> ServerStats:
        for gate in self._gates:
            if isinstance(gate, ObservedGate):
                gate.catch_up()
        shedders, counts = [gate.shedder for gate in self._gates], self._counts
        return ServerStats(
            name=self.name,
            in_flight=sum(len(shedder.running) + len(shedder.stuck) + len(shedder.aside) for shedder in shedders),
            queued=sum(shedder.waiting.size for shedder in shedders),
            limit=self._gate.limit if self._gate else None,
            admitted=counts.admitted,
            shed=counts.shed,
            rate_limited=counts.rate_limited,
            failed=counts.failed,
            would_have=dict(counts.would_have),
        )

    def reset(self) -> None:
        """Forget all load and counts, as a forked child does."""
        for gate in self._gates:
            gate.reset()
        self._counts.reset()

    def _lane(self, pattern: str, route: Route) -> Lane:
        timeout = self.timeout if route.timeout == "inherit" else route.timeout or NEVER
        if timeout == NEVER or route.shed is None:
            gate = None
        elif route.shed != "inherit":
            gate = self._new_gate(route.shed, self.name, pattern, timeout)
        elif timeout != self.timeout and self._gate is not None and self._gate.settings.limit == "auto":
            # One limit cannot serve latencies of different scales: a few long reports would pass for a queue.
            gate = self._new_gate(self._gate.settings, self.name, pattern, timeout)
        else:
            gate = self._gate
        own_limit = route.rate_limit != "inherit"
        limiter = as_limiter(route.rate_limit, f"{self.name} {pattern}") if own_limit else self._limiter
        quota = None if limiter is None else Quota(limiter, self._key, route.cost)
        return Lane(self.name, pattern, timeout, route.priority, gate, quota, self._counts)

    def _identify(self, lane: Lane, request: Request) -> Visit:
        try:
            visit = self._new_visit(lane, self._priority_of(request) or lane.priority)
            if lane.quota is not None:
                visit.key = lane.quota.key(request)
        except Exception as error:
            if not self.observe_only:
                raise
            message = f"{self.name}: observing only; key= or priority= would fail a request: {describe_error(error)}"
            events.log(logging.ERROR, ("identify", self.name), message)
            return self._new_visit(replace(lane, quota=None), lane.priority)
        return visit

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
