"""All the fault domains of one dependency: which of them an attempt passes, and what they say together.

An attempt's route is its endpoint, then its host, then the dependency as a whole. The first two hold the automatic
breaker and limit. The last holds whatever was set explicitly, and the ceiling on all hosts together.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, get_args
from weakref import WeakValueDictionary

from seawall._policies.admission.circuit import Circuit
from seawall._policies.admission.domain import FaultDomain, Obstacle, Shared
from seawall._policies.admission.ticket import AttemptResult, Signal, Ticket, TicketStatus
from seawall._policies.breaker import Breaker, State
from seawall._policies.bulkhead import AUTOMATIC_FLOOR, Bulkhead

Route = tuple[FaultDomain, FaultDomain, FaultDomain]

MOST_ENDPOINTS = 1000
# Where the automatic limit of a host starts: with room to spare beside two endpoints that hang.
_HOST_LIMIT = 3 * AUTOMATIC_FLOOR
# Each new endpoint pays for a look at a few old ones, so there is never a sweep.
_LOOKS_FOR_AN_EVICTION = 8
# Beyond the budget, retries go only while more than this share of attempts succeed.
_HEALTH_FOR_FREE_RETRIES = 0.5
# When users' requests exceed a quota, a retry only takes the place of another request, so it takes more than that.
_HEALTH_FOR_FREE_429_RETRIES = 0.8
# Under the automatic budget, none go while fewer than this share succeed.
_HEALTH_FOR_ANY_RETRY = 0.35
# A Retry-After of a second is what any busy server says. One this long names the time at which a quota is renewed.
_LONG_RETRY_AFTER = 2.0


class AdmissionSummary(NamedTuple):
    state: State
    short_deadline_state: State
    open_endpoints: tuple[str, ...]
    in_flight: int
    waiting_for_recovery: int
    throttled: bool
    limit: int


class AdmissionController:
    def __init__(self, timeout: float, breaker: Breaker | None, bulkhead: Bulkhead | None) -> None:
        self.shared = Shared()
        self.routes: OrderedDict[str, Route] = OrderedDict()
        # A host lasts as long as any route leads to it.
        self._hosts: WeakValueDictionary[str, FaultDomain] = WeakValueDictionary()
        self._timeout, self._bulkhead = timeout, bulkhead or Bulkhead()
        self._automatic_breaker = breaker if breaker is not None and breaker._is_automatic else None
        self._is_adaptive = bulkhead is not None and bulkhead.limit == "auto"
        explicit_breaker = None if self._automatic_breaker else breaker
        self._has_explicit_settings = explicit_breaker is not None or (bulkhead is not None and not self._is_adaptive)
        self.whole = FaultDomain(
            "",
            self.shared,
            timeout=timeout,
            breaker=explicit_breaker,
            bulkhead=self._bulkhead,
            limit=math.inf if bulkhead is None else bulkhead._ceiling,
            adaptive=False,
        )

    def route(self, endpoint: str, host: str, name: str) -> Route:
        """`endpoint` must differ between hosts. `host` is empty for a client that has only one."""
        if (route := self.routes.get(endpoint)) is not None:
            return route
        if (host_domain := self._hosts.get(host)) is None:
            host_domain = self._hosts[host] = self._domain(host, _HOST_LIMIT)
        endpoint_domain = self._domain(name, AUTOMATIC_FLOOR)
        endpoint_domain.history.inherit(host_domain.history)
        endpoint_domain.advance(-math.inf)
        self._make_room()
        route = self.routes[endpoint] = endpoint_domain, host_domain, self.whole
        return route

    def start_quickly(self, key: str) -> Route | None:
        """The fast path: take the slots of this endpoint's route without a ticket, if nothing on it needs attention."""
        route = self.routes.get(key)
        if route is not None:
            endpoint, host, whole = route
            if (
                endpoint.in_flight < endpoint.quick_below
                and host.in_flight < host.quick_below
                and whole.in_flight < whole.quick_below
            ):
                endpoint.in_flight += 1
                host.in_flight += 1
                whole.in_flight += 1
                return route
        return None

    def succeed_quickly(self, route: Route, now: float, seconds: float) -> bool:
        """The fast path: record a success and give the slots back, if nothing on the route needs attention."""
        endpoint, host, whole = route
        if (
            endpoint.in_flight <= endpoint.quick_below
            and host.in_flight <= host.quick_below
            and whole.in_flight <= whole.quick_below
        ):
            endpoint.in_flight -= 1
            host.in_flight -= 1
            whole.in_flight -= 1
            # The history of the whole is read only when its queue is in use, and the general path has then filled it.
            endpoint.history.succeeded_at = host.history.succeeded_at = now
            endpoint.history.latency = host.history.latency = seconds
            return True
        return False

    def automatic_part(self, route: Route) -> int:
        """How many domains of the route come before the one that holds explicit settings."""
        return len(route) - self._has_explicit_settings

    def refuse_if_open(self, ticket: Ticket, now: float) -> None:
        """Refuse now what an explicit breaker would refuse later, so that it first waits for nothing else."""
        circuit = self.whole.holding(ticket)
        if circuit is not None and now < circuit.next_probe(now):
            self.whole.refuse_for(circuit, ticket, now)

    def proceed(self, route: Route, ticket: Ticket, now: float, domains: int) -> None:
        """Take the ticket through the first `domains` of its route, or until it must wait or is refused."""
        while ticket.held < domains and ticket.status is not TicketStatus.REFUSED:
            domain = route[ticket.held]
            if ticket.status is TicketStatus.MOVING:
                domain.enter(ticket, now)
            if ticket.status is TicketStatus.QUEUED:
                domain.poll(ticket, now)
            if ticket.status is TicketStatus.QUEUED:
                return

    def take_spare_slots(self, route: Route, ticket: Ticket, now: float) -> bool:
        """For a hedge: take the slots only if they are free and the dependency is not in trouble."""
        if self.is_open(route) or any(domain.limit.throttle for domain in route):
            return False
        self.proceed(route, ticket, now, len(route))
        return ticket.held == len(route)

    def is_overtaken(self, route: Route, ticket: Ticket) -> bool:
        """Whether a breaker that the ticket passed has opened since. A queue must not drain into an outage."""
        return any((circuit := domain.holding(ticket)) and not circuit.is_probe(ticket) for domain in route)

    def force(self, route: Route, ticket: Ticket, now: float) -> Obstacle | None:
        """Admit the ticket whatever the state, and say what would have stopped it or else delayed it."""
        obstacles = [domain.force(ticket, now) for domain in route]
        return next((obstacle for obstacle in get_args(Obstacle) if obstacle in obstacles), None)

    def record(self, route: Route, ticket: Ticket, result: AttemptResult) -> None:
        endpoint, host, _ = route
        # An endpoint counts once in its host's streak. So one or two broken endpoints cannot open the host's breaker,
        # while three different ones reveal an outage even if each is rarely called.
        is_failure = not result.is_answer and result.signal is not Signal.NONE
        is_repeat = is_failure and endpoint.failed_at > host.history.succeeded_at and host.holding(ticket) is None
        if is_failure and not result.cut_short:
            endpoint.failed_at = result.ended
        for domain in route:
            domain.record(ticket, result, counts=ticket.counts and not (domain is host and is_repeat))
        ticket.has_ended = True
        # A stream or a thread may hold the slots for long, so the queues must not wait for their release.
        for domain in reversed(route):
            if domain.queue.tickets:
                domain.advance(result.ended)

    def release(self, route: Route, ticket: Ticket, now: float) -> None:
        """Give back whatever the ticket holds: its slots, its place in a queue, its part as a probe."""
        if ticket.status is TicketStatus.QUEUED:
            route[ticket.held].leave_queue(ticket, now)
            route[ticket.held].advance(now)
        held, ticket.held = ticket.held, 0
        for domain in reversed(route[:held]):
            domain.release(ticket, now)

    def stops_retries(self, route: Route, now: float, backoff: float) -> bool:
        return any(domain.breakers and domain.breakers.main.stops_retries(now, backoff) for domain in route)

    def is_open(self, route: Route) -> bool:
        return any(domain.breakers and domain.breakers.main.state != "closed" for domain in route)

    def restart_began(self, route: Route) -> float:
        """When the endpoint went away, if its failures look like a restart."""
        breakers = route[0].breakers
        return -math.inf if breakers is None else breakers.main.restart_began

    def allows_free_retry(self, route: Route, retry_after: float, *, competes_for_quota: bool) -> bool:
        """Whether a retry may go without a token from the budget.

        Retries that overload a dependency lower its health, and so stop themselves. Under a quota they only queue. And
        after a long Retry-After they come when they were asked to, while a caller that gave up would come back sooner.
        """
        throttles = [domain.limit.throttle for domain in route if domain.limit.throttle]
        is_under_quota = retry_after >= _LONG_RETRY_AFTER or any(each.is_under_quota for each in throttles)
        needed = _HEALTH_FOR_FREE_429_RETRIES if competes_for_quota else _HEALTH_FOR_FREE_RETRIES
        return is_under_quota or route[0].history.health > needed

    def mostly_fails(self, route: Route) -> bool:
        """A retry would then probably be refused too, and refusing costs an overloaded dependency work."""
        return route[0].history.health < _HEALTH_FOR_ANY_RETRY

    def summary(self, now: float) -> AdmissionSummary:
        domains = list(self._domains())
        for domain in domains:
            domain.advance(now)
        pairs = [(domain, domain.breakers) for domain in domains if domain.breakers is not None]
        succeeded_at = max(domain.history.succeeded_at for domain in domains)
        names = {domain.name for domain, pair in pairs if pair.main.state != "closed" and domain.name}
        return AdmissionSummary(
            state=_overall([(pair.main, domain is self.whole) for domain, pair in pairs], succeeded_at),
            short_deadline_state=_overall([(pair.short, domain is self.whole) for domain, pair in pairs], succeeded_at),
            open_endpoints=tuple(sorted(names)),
            in_flight=self.whole.in_flight,
            waiting_for_recovery=sum(len(domain.queue.tickets) for domain, pair in pairs if not pair.are_closed),
            throttled=any(domain.limit.throttle and pair.are_closed for domain, pair in pairs),
            limit=self._limit(),
        )

    def _limit(self) -> int:
        """How many attempts could run now: the sum of the limits of the endpoints in use, within those above them."""
        in_use: dict[FaultDomain, float] = {}
        idle: float = 0
        for endpoint, host, _ in self.routes.values():
            if endpoint.in_flight or endpoint.queue.tickets:
                in_use[host] = in_use.get(host, 0) + endpoint.limit.value
            idle = max(idle, min(endpoint.limit.value, host.limit.value))
        total = sum(min(host.limit.value, value) for host, value in in_use.items()) or idle
        total = total or (AUTOMATIC_FLOOR if self._is_adaptive else math.inf)
        return int(min(total, self.whole.limit.value, 2**31))

    def _domains(self) -> Iterator[FaultDomain]:
        yield from (route[0] for route in self.routes.values())
        yield from self._hosts.values()
        yield self.whole

    def _domain(self, name: str, limit: int) -> FaultDomain:
        return FaultDomain(
            name,
            self.shared,
            timeout=self._timeout,
            breaker=self._automatic_breaker,
            bulkhead=self._bulkhead,
            limit=limit if self._is_adaptive else math.inf,
            adaptive=self._is_adaptive,
        )

    def _make_room(self) -> None:
        """Forget old endpoints that are idle, and healthy ones first: a flood of paths must not wash out an outage."""
        routes = self.routes
        for look in range(_LOOKS_FOR_AN_EVICTION):
            if len(routes) < MOST_ENDPOINTS:
                return
            key, (endpoint, *_) = next(iter(routes.items()))
            is_open = endpoint.breakers is not None and not endpoint.breakers.are_closed
            if endpoint.in_flight or endpoint.queue.tickets or (is_open and look < _LOOKS_FOR_AN_EVICTION // 2):
                routes.move_to_end(key)
            else:
                del routes[key]


def _overall(circuits: list[tuple[Circuit, bool]], succeeded_at: float) -> State:
    """The dependency's state: that of a breaker which covers all of it, or which nothing has succeeded since."""
    states = {each.state for each, covers_all in circuits if covers_all or each.outage_began >= succeeded_at}
    return "half_open" if "half_open" in states else "open" if "open" in states else "closed"
