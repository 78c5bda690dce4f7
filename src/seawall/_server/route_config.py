"""What the requests of one route share: their settings, and the server's counts."""

from collections import Counter
from dataclasses import dataclass, field

from seawall._policies.shedding.queue import Priority
from seawall._server.concurrency import ConcurrencyLimiter
from seawall._server.quotas import Quota


@dataclass(slots=True)
class RequestCounts:
    admitted: int = 0
    shed: int = 0
    # Those of the shed requests whose route was hung or failing.
    isolated: int = 0
    rate_limited: int = 0
    failed: int = 0
    would_have: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        self.admitted = self.shed = self.isolated = self.rate_limited = self.failed = 0
        self.would_have.clear()


@dataclass(frozen=True, slots=True)
class RouteConfig:
    """A route's settings, with all that it inherits filled in. No timeout is `NEVER`."""

    server: str
    route: str
    timeout: float
    priority: Priority
    limiter: ConcurrencyLimiter | None
    quota: Quota | None
    counts: RequestCounts
