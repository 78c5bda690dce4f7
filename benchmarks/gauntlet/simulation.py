"""Runs one scenario against one way of calling, and scores it."""

import asyncio
import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import seawall
import seawall.asgi
from benchmarks.gauntlet.faults import Backend, StatusError, now
from seawall.testing import virtual_time

BAD_USER = "bad"
# The mean wait is taken over requests that arrive when the fault is at least this old.
SETTLED_SECONDS = 5


class Score(NamedTuple):
    """The requests of the bad user are left out of all but `load`."""

    served: float  # the % of requests arriving during the fault that succeeded in time
    served_after: float  # the same for those arriving just after it
    load: float  # attempts that reached the dependency during the fault, for each request
    wait: float  # the mean seconds for which a user waited


class Target(NamedTuple):
    served: float = 0
    served_after: float = 0
    load: float = math.inf
    wait: float = math.inf

    def missed_by(self, score):
        too_low = [name for name in ("served", "served_after") if getattr(score, name) < getattr(self, name)]
        return too_low + [name for name in ("load", "wait") if getattr(score, name) > getattr(self, name)]


@dataclass(frozen=True)
class Scenario:
    name: str
    fault: Callable
    target: Target
    # The most that could be served, in %: 100, or capacity over demand.
    ceiling: float = 100

    # Requests a second from ordinary users, and from the bad user while the fault lasts.
    rate: float = 80
    bad_rate: float = 0
    # Requests that all arrive as the fault begins, and how many workers take them in turn, if not all at once.
    batch: int = 0
    workers: int = 0
    processes: int = 1
    endpoints: int = 1
    bad_user_has_own_endpoint: bool = False
    timeout: float = 1
    deadline: float | None = 3

    # The dependency when it is healthy.
    latency: float = 0.05
    capacity: float = math.inf

    # Seconds before, during and after the fault. The three repeat for each round.
    before: float = 2
    during: float = 20
    after: float = 2
    rounds: int = 1

    # With a pool, Seawall is the middleware, and the backend is the service's own handler with that many workers.
    pool: int = 0
    knows_tenants: bool = False
    bad_route_calls_dependency: bool = False

    @property
    def period(self):
        return self.before + self.during + self.after

    def fault_age(self, time):
        return time % self.period - self.before

    def is_faulty(self, time):
        return 0 <= self.fault_age(time) < self.during


@dataclass
class Request:
    at: float
    user: str
    endpoint: int
    succeeded: bool = False
    waited: float = 0.0


def arrivals(scenario, chance):
    def times(rate):
        """Each arrival is at a random moment, but each phase gets its due number, so that the ceiling is exact."""
        start = 0.0
        for seconds in (scenario.before, scenario.during, scenario.after) * scenario.rounds:
            yield from (start + seconds * chance.random() for _ in range(int(rate * seconds + chance.random())))
            start += seconds

    def endpoint(user):
        is_apart = user == BAD_USER and scenario.bad_user_has_own_endpoint
        return scenario.endpoints if is_apart else chance.randrange(scenario.endpoints)

    users = [(scenario.before, "batch")] * scenario.batch
    users += [(time, f"user{chance.randrange(9)}") for time in times(scenario.rate)]
    users += [(time, BAD_USER) for time in times(scenario.bad_rate) if scenario.is_faulty(time)]
    return [Request(time, user, endpoint(user)) for time, user in sorted(users)]


def with_seawall(scenario, backend):
    """Each way of calling gives the async function with which one process makes a request."""
    return _behind_middleware(scenario, backend) if scenario.pool else _through_dependency(scenario, backend)


def _through_dependency(scenario, backend):
    dependency = seawall.Dependency("backend", timeout=scenario.timeout)

    def endpoint(number):
        async def send(request):
            await backend.handle(request.user == BAD_USER)

        send.__qualname__ = f"endpoint{number}"
        return dependency.protect(idempotent=True)(send)

    endpoints = [endpoint(number) for number in range(scenario.endpoints + 1)]

    async def call(request):
        with seawall.deadline(scenario.deadline) if scenario.deadline else nullcontext():
            await endpoints[request.endpoint](request)

    return call


def _behind_middleware(scenario, backend):
    through_dependency = _through_dependency(scenario, backend)

    async def app(scope, receive, send):
        request = scope["request"]
        if request.user == BAD_USER and scenario.bad_route_calls_dependency:
            await through_dependency(request)
        else:
            await backend.handle(request.user == BAD_USER)
        await send({"type": "http.response.start", "status": 200, "headers": []})

    async def raise_for_status(message):
        if (status := message.get("status", 200)) != 200:
            raise StatusError(status)

    options = {"key": lambda request: request.headers.get("x-tenant")} if scenario.knows_tenants else {}
    site = seawall.asgi.Middleware(app, timeout=scenario.deadline, **options)

    def call(request):
        scope = {"type": "http", "method": "GET", "path": "/reports" if request.endpoint else "/orders"}
        return site(
            scope | {"headers": [(b"x-tenant", request.user.encode())], "request": request}, None, raise_for_status
        )

    return call


def with_three_attempts(scenario, backend):
    """Retries any error, with full jitter, and obeys Retry-After."""
    jitter = random.Random(backend.chance.random())

    async def call(request):
        for longest_backoff in (0.1, 0.2, None):
            try:
                async with asyncio.timeout(scenario.timeout):
                    return await backend.handle(request.user == BAD_USER)
            except (OSError, StatusError) as error:
                if longest_backoff is None:
                    raise
                await asyncio.sleep(getattr(error, "retry_after", 0) + jitter.uniform(0, longest_backoff))
        return None

    return call


async def play(scenario, way, seed):
    chance = random.Random(seed)
    requests, backend = arrivals(scenario, chance), Backend(scenario, random.Random(f"backend {seed}"))
    processes = [way(scenario, backend) for _ in range(scenario.processes)]
    workers = asyncio.Semaphore(scenario.workers) if scenario.workers else nullcontext()
    # A moment longer than the deadline, so that Seawall's own error comes first.
    patience = scenario.deadline + 1e-6 if scenario.deadline else scenario.period

    async def make(request, call):
        async with workers:
            began = now()
            try:
                async with asyncio.timeout(patience):
                    await call(request)
                request.succeeded = True
            except (OSError, StatusError, seawall.SeawallError):
                pass
            request.waited = now() - began

    async with asyncio.TaskGroup() as tasks:
        for request in requests:
            if request.at > now():
                await asyncio.sleep(request.at - now())
            tasks.create_task(make(request, chance.choice(processes)))
    return _score(scenario, requests, backend)


def _score(scenario, requests, backend):
    def mean(values):
        return fmean(values) if values else math.nan

    ordinary = [(scenario.fault_age(each.at), each) for each in requests if each.user != BAD_USER]
    return Score(
        served=100 * mean([each.succeeded for age, each in ordinary if 0 <= age < scenario.during]),
        served_after=100 * mean([each.succeeded for age, each in ordinary if age >= scenario.during]),
        load=backend.attempts_during_fault / sum(scenario.is_faulty(each.at) for each in requests),
        wait=mean([each.waited for age, each in ordinary if SETTLED_SECONDS < age < scenario.during]),
    )


def run(scenario, way, seeds):
    """The mean score over these seeds."""
    scores = []
    for seed in seeds:
        with virtual_time(seed) as clock:
            scores.append(clock.run(play(scenario, way, seed)))
    return Score(*(fmean(column) for column in zip(*scores, strict=True)))
