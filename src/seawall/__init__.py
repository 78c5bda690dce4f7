"""Give one timeout, and your service survives faults and overload untuned.

A `Dependency` stands for one thing that a service calls, and gives each call a timeout, retries, a circuit breaker and
a bulkhead. This module exports it and the rest of the core, which needs only the standard library.

Each integration is a module that you import by name. `seawall.httpx`, `seawall.redis` and their like protect a client.
`seawall.asgi`, `seawall.wsgi` and `seawall.django` protect a server. `seawall.durable` holds the outbox, inbox and
sagas.
"""

from seawall._calls.classify.retry_info import outcome_unknown
from seawall._calls.classify.verdicts import Outcome
from seawall._calls.deadlines import deadline, detached, time_left
from seawall._calls.dependency import Dependency
from seawall._calls.errors import (
    AttemptTimeout,
    BulkheadFull,
    CircuitOpen,
    ConfigError,
    DeadlineExceeded,
    RateLimited,
    Rejected,
    SeawallError,
)
from seawall._calls.fallback import Fallback
from seawall._calls.overrides import Override, override, overrides
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._calls.stats import Stats
from seawall._calls.trail import Trail, degraded
from seawall._http_client.pool import Pool
from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.rate_limit.rates import RateLimit
from seawall._policies.retry import Retry
from seawall._policies.trips import Consecutive, FailureCount, FailureRate
from seawall._server.clients import client_ip
from seawall._server.health.probes import Health
from seawall._server.rate_headers import rate_headers
from seawall._util.exports import export_errors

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

export_errors(__name__, SeawallError, Rejected, CircuitOpen, BulkheadFull, RateLimited)
export_errors(__name__, AttemptTimeout, DeadlineExceeded, ConfigError)
