"""What `Dependency.stats()` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from seawall._policies.breaker import State


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A dependency at one moment, in this process. `successes` to `overruns` count attempts."""

    name: str
    # "open" or "half_open" while a breaker is, unless another endpoint or host has succeeded since its outage began.
    state: State
    short_deadline_state: State
    # The functions, commands, requests and hosts whose own breakers are not closed.
    open_endpoints: tuple[str, ...]
    # Whether the automatic limit has been lowered to what a weakened dependency, or its quota, can take.
    throttled: bool
    in_flight: int
    # All the calls that are waiting, and those of them that wait for a breaker to close.
    queued: int
    waiting_for_recovery: int
    limit: int | None
    budget: float | None
    calls: int
    attempts: int
    retries: int
    hedges: int
    successes: int
    failures: int
    timeouts: int
    overruns: int
    rejections: int
    fallbacks: int
    # In observe-only mode, how often it would have done each of "refuse", "delay", "retry", "cut_short", "fall_back".
    would_have: Mapping[str, int]
