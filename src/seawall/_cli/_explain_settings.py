"""A dependency's settings in force, where each came from, and the worst that they allow."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from seawall._calls.deadline_only import DeadlineOnlyDependency, has_own_timeout
from seawall._calls.dependency import Dependency
from seawall._calls.settings import Settings
from seawall._policies.admission.queue import LONGEST_WAIT
from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.rate_limit.rates import RateLimit, own_burst
from seawall._policies.retry import Retry

_PARTS = ("retry", "breaker", "bulkhead")
_DURATIONS = {
    "timeout",
    "total_timeout",
    "retry.base",
    "retry.cap",
    "breaker.open_for",
    "breaker.wait",
    "bulkhead.max_wait",
}


class Setting(NamedTuple):
    """`source` is "default", "code", a file's path or a variable's name. `in_code` is what one of those replaced."""

    name: str
    value: str
    source: str
    in_code: str | None


class WorstCase(NamedTuple):
    """`seconds` bounds a call, apart from the last two, which an automatic total timeout leaves out.

    "If hung" is a call whose every attempt hangs, with the longest backoffs.
    """

    attempts: int
    seconds: float
    attempts_if_hung: int
    seconds_if_hung: float
    wait_for_recovery: float
    wait_for_a_slot: float


def exactly(seconds: float) -> str:
    return f"{seconds * 1000:.6g} ms" if seconds < 1 else f"{seconds:.6g} s"


def settings_of(dependency: Dependency) -> Iterator[Setting]:
    now, in_code, sources = _values(dependency.settings), _values(dependency._settings_in_code), dependency._sources
    defaults = _values(Settings(dependency.name, 1, "auto", Retry(), Breaker(), Bulkhead(), False))
    del defaults["timeout"]
    defaults["total_timeout"] = _automatic_total(dependency._settings_in_code)
    if isinstance(dependency, DeadlineOnlyDependency):
        defaults |= {name: in_code[name] for name in ("timeout", "bulkhead")}
    for name, value in now.items():
        shown = _shown(name, value)
        if name in sources:
            was = _shown(name, in_code[name]) if name in in_code else "off" if "." in name else "on"
            yield Setting(name, shown, sources[name], was)
        elif name in ("timeout", "total_timeout") and not has_own_timeout(dependency):
            yield Setting(name, "until the deadline", "default", None)
        elif (
            name == "total_timeout"
            and in_code[name] == defaults[name]
            and value == _automatic_total(dependency.settings)
        ):
            yield Setting(name, f"{shown} (auto)", "default", None)
        else:
            is_default = name != "total_timeout" and name in defaults and value == defaults[name]
            # The fields of a part that the code has off are there because something else switched it on.
            source = ("default" if is_default else "code") if name in in_code else sources.get(name.partition(".")[0])
            yield Setting(name, shown, source or "default", None)
    limits = dependency._limiter.limits if dependency._limiter else ()
    transient = [item.__name__ if isinstance(item, type) else str(item) for item in dependency._classifier.transient]
    for name, items in (("rate_limit", list(map(_shown_limit, limits))), ("transient", transient)):
        yield Setting(name, ", ".join(items) or "none", sources.get(name, "code" if items else "default"), None)


def worst_case(settings: Settings) -> WorstCase:
    retry, total = settings.retry, settings.total_timeout
    made, seconds = 1, min(settings.timeout, total)
    while retry and made < retry.attempts:
        wait = retry.backoff(made, 1.0)
        # As in a real call, a retry after a timeout needs a tenth of the timeout.
        if total - seconds - wait <= 0.1 * settings.timeout:
            break
        made, seconds = made + 1, min(total, seconds + wait + settings.timeout)
    return WorstCase(most_attempts(settings), total, made, seconds, *_waits_beyond_the_total(settings))


def _waits_beyond_the_total(settings: Settings) -> tuple[float, float]:
    breaker, bulkhead = settings.breaker, settings.bulkhead
    if not settings.total_is_automatic:
        return 0.0, 0.0
    for_recovery = breaker._longest_wait if breaker else 0.0
    if bulkhead is None or bulkhead.limit != "auto" or bulkhead.queue == 0:
        return for_recovery, 0.0
    return for_recovery, LONGEST_WAIT if bulkhead.max_wait == "auto" else bulkhead.max_wait


def most_attempts(settings: Settings) -> int:
    """If each fails at once, and the backoffs are as short as they can be."""
    retry, made, seconds = settings.retry, 1, 0.0
    if retry and retry.jitter == "full":
        return retry.attempts
    while retry and made < retry.attempts and (seconds := seconds + retry.backoff(made, 0.0)) < settings.total_timeout:
        made += 1
    return made


def _automatic_total(settings: Settings) -> float:
    parts = settings.retry, settings.breaker, settings.bulkhead
    return Settings(settings.name, settings.timeout, "auto", *parts, settings.observe_only).total_timeout


def _values(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {"timeout": settings.timeout, "total_timeout": settings.total_timeout}
    for name in _PARTS:
        if (part := getattr(settings, name)) is None:
            values[name] = None
        else:
            values |= {f"{name}.{field.name}": getattr(part, field.name) for field in dataclasses.fields(part)}
    return values | {"hedge": settings.hedge, "observe_only": settings.observe_only}


def _shown(name: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    return exactly(value) if name in _DURATIONS and isinstance(value, int | float) else str(value)


def _shown_limit(limit: RateLimit) -> str:
    return f"{limit} {limit.algorithm}" + (f" (burst {limit.burst})" if own_burst(limit) else "")
