"""Reads the gauges from the process's live dependencies, pools and middleware.

They are read on demand, because a gauge that only events set would go stale in an idle process.
"""

from collections.abc import Iterator

from seawall._calls import overrides
from seawall._calls.dependency import Dependency, dependencies
from seawall._calls.pool_usage import pool_usages
from seawall._metrics import catalogue as m
from seawall._metrics.catalogue import Labels, Metric
from seawall._server.admission import admissions

Reading = tuple[Metric, Labels, float]


def read_process() -> Iterator[Reading]:
    for dependency in dependencies():
        yield from _of_dependency(dependency)
    for pool in pool_usages():
        yield m.POOL_IN_USE, (pool.dependency,), pool.in_use
        yield m.POOL_QUEUED, (pool.dependency,), pool.queued
        yield m.POOL_SATURATION, (pool.dependency,), pool.in_use / pool.limit if pool.limit else 0
    for server in admissions():
        stats = server.stats()
        yield m.SERVER_IN_FLIGHT, (stats.name,), stats.in_flight
        yield m.SERVER_QUEUED, (stats.name,), stats.queued
        yield m.SERVER_HUNG_ROUTES, (stats.name,), stats.hung_routes
        if stats.workers:
            yield m.SERVER_STUCK_WORKERS, (stats.name,), stats.stuck_workers / stats.workers
        if stats.limit is not None:
            yield m.SERVER_LIMIT, (stats.name,), stats.limit


def _of_dependency(dependency: Dependency) -> Iterator[Reading]:
    stats, own = dependency.stats(), (dependency.name,)
    for breaker, now in zip(m.BREAKERS, (stats.state, stats.short_deadline_state), strict=True):
        for state in m.STATES:
            yield m.BREAKER_STATE, (*own, breaker, state), int(state == now)
    yield m.OPEN_ENDPOINTS, own, len(stats.open_endpoints)
    yield m.WAITING_FOR_RECOVERY, own, stats.waiting_for_recovery
    yield m.THROTTLED, own, int(stats.throttled)
    yield m.IN_FLIGHT, own, stats.in_flight
    yield m.QUEUED, own, stats.queued
    yield m.TIMEOUT, own, dependency.timeout
    yield m.OBSERVE_ONLY, own, int(dependency.settings.observe_only)
    if stats.budget is not None:
        yield m.BUDGET, own, stats.budget
    if stats.limit is not None:
        yield m.LIMIT, own, stats.limit
        yield m.SATURATION, own, stats.in_flight / stats.limit
    forced = (overrides.in_force(stats.name, "breaker"), overrides.in_force(stats.name, "retries"))
    left: dict[str, float] = {each.action: each.seconds_left for each in forced if each}
    for action in m.ACTIONS:
        yield m.OVERRIDE_LEFT, (*own, action), left.get(action, 0)
