"""Finds the settings that are each valid but contradict one another, for `seawall explain`."""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seawall._calls import config
from seawall._calls.deadline_only import has_own_timeout
from seawall._calls.dependency import Dependency, outside_settings
from seawall._cli._explain_settings import exactly, most_attempts
from seawall._policies.trips import FailureCount, FailureRate


class RequestTimeouts(NamedTuple):
    """How long one server gives its requests, and those of its routes that differ. Without a limit that is infinite."""

    server: str
    timeout: float
    routes: dict[str, float]


class Finding(NamedTuple):
    text: str
    contradiction: bool = True


def findings(dependency: Dependency, others: Sequence[Dependency], servers: Sequence[RequestTimeouts]) -> list[Finding]:
    found = [*_against_requests(dependency, servers), *_within(dependency), *_switched_off(dependency)]
    if any(other.name == dependency.name and other.settings != dependency.settings for other in others):
        found.append(Finding("another dependency has this name and other settings, and their metrics are mixed"))
    return sorted(found, key=lambda finding: not finding.contradiction)


def unmatched_settings(dependencies: Sequence[Dependency]) -> list[dict[str, str | None]]:
    """The tables and variables that change nothing here."""
    names = {config.comparable(dependency.name): dependency.name for dependency in dependencies}
    unmatched: list[dict[str, str | None]] = []
    for name, source in dict.fromkeys((each.dependency, each.source) for each in config.entries(*outside_settings())):
        if config.comparable(name) not in names:
            near = difflib.get_close_matches(config.comparable(name), names, n=1)
            unmatched.append({"name": name, "source": source, "nearest": names[near[0]] if near else None})
    return unmatched


def _against_requests(dependency: Dependency, servers: Sequence[RequestTimeouts]) -> Iterator[Finding]:
    if not has_own_timeout(dependency):
        return
    attempt = min(dependency.timeout, dependency.total_timeout)
    for server, timeout, routes in servers:
        subject = f"timeout is {exactly(attempt)}, but a request to {server!r} has {exactly(timeout)}"
        if attempt >= timeout:
            # A route with no timeout, such as the metrics page, was not sized for this dependency.
            roomy = [route for route, seconds in routes.items() if attempt < seconds < float("inf")]
            cure = f"only {', '.join(roomy)} has room" if roomy else "shorten it, unless only workers call it"
            yield Finding(f"{subject}, so a hang uses up the request with no retry or fallback; {cure}", not roomy)
        elif tight := [route for route, seconds in routes.items() if seconds <= attempt]:
            yield Finding(
                f"timeout is {exactly(attempt)}, which does not fit in a request for {', '.join(tight)}", False
            )


def _within(dependency: Dependency) -> Iterator[Finding]:
    settings = dependency.settings
    retry, breaker, bulkhead = settings.retry, settings.breaker, settings.bulkhead
    total = f"total_timeout ({exactly(settings.total_timeout)})"
    if settings.total_timeout < settings.timeout:
        yield Finding(f"{total} is shorter than timeout ({exactly(settings.timeout)}), so no attempt gets its time")
    elif retry and retry.attempts > 1 and settings.total_timeout <= 1.1 * settings.timeout:
        yield Finding(f"{total} leaves no time to retry an attempt that timed out", False)
    if retry and (most := most_attempts(settings)) < retry.attempts:
        yield Finding(f"retry.attempts is {retry.attempts}, but the backoffs let only {most} start within {total}")
    if settings.hedge and (retry is None or retry.attempts < 2):
        yield Finding("hedge is on, but a hedge is a second attempt, and a call gets only one")
    if retry and retry.base > retry.cap:
        yield Finding(f"retry.base ({exactly(retry.base)}) is above retry.cap ({exactly(retry.cap)}), which wins")
    if bulkhead and bulkhead.max_wait != "auto" and bulkhead._longest_wait(settings.timeout) >= settings.total_timeout:
        yield Finding(f"bulkhead.max_wait is no shorter than {total}, so a call may spend all its time in the queue")
    if breaker and bulkhead and breaker.probes > bulkhead._ceiling:
        yield Finding(f"breaker.probes is {breaker.probes}, but bulkhead.limit lets only {bulkhead._ceiling} run")
    if breaker and isinstance(trip := breaker.trip, FailureCount | FailureRate) and dependency._limiter:
        needed = trip.failures if isinstance(trip, FailureCount) else trip.min_calls
        for limit in dependency._limiter.limits:
            # No algorithm lets more through than a full burst on top of its steady rate, in whole periods.
            if max(limit.burst, limit.count) + limit.count * -(-trip.window // limit.period) < needed:
                within = f"{needed} attempts within {exactly(trip.window)}"
                yield Finding(f"the breaker can never open: it needs {within}, and rate_limit is {limit}")


def _switched_off(dependency: Dependency) -> Iterator[Finding]:
    settings = dependency.settings
    if settings.observe_only:
        yield Finding("it only observes: none of these settings, nor the worst case, is enforced", False)
    if settings.retry and settings.retry.attempts > 1 and settings.retry.budget is None:
        yield Finding(f"with no retry budget, errors can multiply its load by {settings.retry.attempts}", False)
