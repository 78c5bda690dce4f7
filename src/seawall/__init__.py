"""Give one timeout, and your service survives faults and overload untuned."""

import importlib
from typing import TYPE_CHECKING

from seawall.calls.deadlines import deadline, detached, time_left
from seawall.calls.dependency import Dependency
from seawall.calls.errors import (
    AttemptTimeout,
    BulkheadFull,
    CircuitOpen,
    ConfigError,
    DeadlineExceeded,
    RateLimited,
    Rejected,
    SeawallError,
)
from seawall.calls.guard import Stats
from seawall.calls.marks import outcome_unknown
from seawall.calls.overrides import Override, override, overrides
from seawall.calls.trail import Trail, degraded
from seawall.calls.verdicts import Outcome
from seawall.policies.breaker import Breaker
from seawall.policies.bulkhead import Bulkhead
from seawall.policies.retry import Retry
from seawall.policies.trips import Consecutive, FailureCount, FailureRate

# Imported on first use, so that a program pays only for the parts that it has.
_LATE = {
    "Decision": "seawall.calls.limiter",
    "Fallback": "seawall.calls.fallback",
    "Health": "seawall.serving.health",
    "Pool": "seawall.http",
    "RateLimit": "seawall.policies.rates",
    "RateLimiter": "seawall.calls.limiter",
    "client_ip": "seawall.serving.clients",
    "rate_headers": "seawall.http.rate_headers",
}

if TYPE_CHECKING:
    from seawall.calls.fallback import Fallback
    from seawall.calls.limiter import Decision, RateLimiter
    from seawall.http import Pool
    from seawall.http.rate_headers import rate_headers
    from seawall.policies.rates import RateLimit
    from seawall.serving.clients import client_ip
    from seawall.serving.health import Health
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'seawall' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LATE[name]), name)
        return value


__all__ = [
    "AttemptTimeout",
    "Breaker",
    "Bulkhead",
    "BulkheadFull",
    "CircuitOpen",
    "ConfigError",
    "Consecutive",
    "DeadlineExceeded",
    "Decision",
    "Dependency",
    "FailureCount",
    "FailureRate",
    "Fallback",
    "Health",
    "Outcome",
    "Override",
    "Pool",
    "RateLimit",
    "RateLimited",
    "RateLimiter",
    "Rejected",
    "Retry",
    "SeawallError",
    "Stats",
    "Trail",
    "client_ip",
    "deadline",
    "degraded",
    "detached",
    "outcome_unknown",
    "override",
    "overrides",
    "rate_headers",
    "time_left",
]
