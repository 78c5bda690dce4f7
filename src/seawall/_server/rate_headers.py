"""Tells a client its quota, in the fields of draft-ietf-httpapi-ratelimit-headers-11, so that it can slow down."""

import math
from functools import lru_cache

from seawall._calls.rate_limiter.decision import Decision
from seawall._policies.rate_limit.rates import SECOND, RateLimit


def rate_headers(decision: Decision) -> list[tuple[str, str]]:
    """`RateLimit-Policy` for every limit and `RateLimit` for the tightest; for a refusal, `Retry-After` too."""
    names, policy = _policies(decision.limits)
    name = names[decision.limits.index(decision.limit)]
    # The fields count whole seconds, and a client that comes back early is refused again.
    seconds = math.ceil(decision.reset_after if decision else decision.retry_after)
    headers = [("RateLimit-Policy", policy), ("RateLimit", f'"{name}";r={decision.remaining};t={seconds}')]
    return headers if decision else [("Retry-After", str(seconds)), *headers]


@lru_cache(maxsize=256)
def _policies(limits: tuple[RateLimit, ...]) -> tuple[list[str], str]:
    rates = [str(limit) for limit in limits]
    names = [rate if rates.count(rate) == 1 else f"{rate} #{place}" for place, rate in enumerate(rates, 1)]
    return names, ", ".join(_policy(name, limit) for name, limit in zip(names, limits, strict=True))


def _policy(name: str, limit: RateLimit) -> str:
    # A window must be whole seconds, so 5 in 100 ms is told as 50 in 1 s.
    multiple = SECOND // math.gcd(limit.microseconds, SECOND)
    return f'"{name}";q={limit.count * multiple};w={limit.microseconds * multiple // SECOND}'
