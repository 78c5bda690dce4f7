"""The events of being called. `server`, `route`, `priority` and `reason` have few values, and so make good labels.

`route` is the pattern from `routes=` that matched, or "*": never the path, which the client chooses.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from seawall._util.events import Event
from seawall._util.text import describe_error, duration

_WHY_SHED = {
    "overloaded": "the service is overloaded",
    "isolated": "its route hangs, and is isolated so that the others keep working",
    "expired": "its caller's deadline had expired",
}
_OBSERVED = {
    "shed": "been shed",
    "delay": "waited for a slot",
    "rate_limit": "been rate-limited",
    "cut_short": "been cut short",
    "translate": "had its error answered with 502, 503 or 504",
}


@dataclass(frozen=True)
class _RequestEvent(Event):
    server: str
    route: str

    @property
    def _log_group(self) -> Hashable:
        return self.server, self.route

    @property
    def _subject(self) -> str:
        return f"{self.server}: a request" + ("" if self.route == "*" else f" for {self.route}")


@dataclass(frozen=True)
class RequestShed(_RequestEvent):
    """`reason` is "overloaded", "isolated" if its route hangs, or "expired" if the caller's deadline ran out."""

    priority: str
    reason: str
    waited: float

    def __str__(self) -> str:
        why = _WHY_SHED.get(self.reason, self.reason)
        return f"{self._subject} was shed after {duration(self.waited)}: {why} (priority {self.priority})"


@dataclass(frozen=True)
class RequestRateLimited(_RequestEvent):
    """`client` is an address or a hash. It has any number of values: never use it as a label."""

    client: str
    limit: str
    retry_after: float

    def __str__(self) -> str:
        wait = duration(self.retry_after)
        return f"{self._subject} from {self.client} is over its limit of {self.limit}; it may retry in {wait}"


@dataclass(frozen=True)
class RequestFailed(_RequestEvent):
    """Seawall answered in the handler's place. `error` is None if the handler was cancelled at its deadline."""

    status: int
    reason: str
    seconds: float
    error: BaseException | None

    def __str__(self) -> str:
        cause = "its handler was cancelled" if self.error is None else describe_error(self.error)
        return f"{self._subject} was answered with {self.status} after {duration(self.seconds)}: {cause}"


@dataclass(frozen=True)
class RequestEnded(_RequestEvent):
    """An admitted request is over. `seconds` runs from its arrival to the start of its response, `waited` included."""

    priority: str
    status: int | None
    waited: float
    seconds: float
    degraded: bool

    level = logging.NOTSET


@dataclass(frozen=True)
class RequestObserved(_RequestEvent):
    """In observe-only mode: `action` is "shed", "delay", "rate_limit", "cut_short" or "translate".

    For "rate_limit", `reason` is the limit, and `client` an address or a hash: never use that as a label.
    """

    action: str
    reason: str
    client: str | None = None

    level = logging.INFO

    @property
    def _log_group(self) -> Hashable:
        return self.server, self.route, self.action

    def __str__(self) -> str:
        sender = "" if self.client is None else f" from {self.client}"
        return f"{self._subject}{sender} would have {_OBSERVED[self.action]} ({self.reason}); observing only"


@dataclass(frozen=True)
class SheddingChanged(_RequestEvent):
    """The adaptive limit has come on, or has gone off (None). Its steps in between show in `stats()`.

    With `hung_routes`, the limit is the separate one for routes that hang, and binds no other route.
    """

    limit: int | None
    hung_routes: bool = False

    @property
    def level(self) -> int:
        return logging.INFO if self.limit is None else logging.WARNING

    def __str__(self) -> str:
        name = self.server + ("" if self.route == "*" else f" {self.route}")
        name += " (hung routes only)" if self.hung_routes else ""
        if self.limit is None:
            return f"{name}: the load has passed, and the limit on requests is lifted"
        return f"{name}: requests are queueing or late, so at most {self.limit} may run at once for now"
