"""`Route`, the settings for some paths, and `RouteTable`, which matches a request to them.

A middleware runs before the framework's router, so it must match the paths itself.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.rate_limit.rates import RateLimit
from seawall._policies.shedding.queue import PRIORITIES, Priority
from seawall._policies.shedding.shedder import Shed
from seawall._util import validation

Limits = RateLimit | str | Sequence[RateLimit | str] | RateLimiter
T = TypeVar("T")

_PATTERN = re.compile(r"(?:(?P<method>[A-Za-z]+)\s+)?(?P<path>/[^*?]*)(?P<rest>\*)?")
_PARAMETER = re.compile(r"\{\w+\}|<\w+>")


@dataclass(frozen=True, init=False)
class Route:
    """What differs for one pattern of `routes=`. None switches a part off; a `shed` or `rate_limit` is the route's own.

    A route with no timeout is never shed, since nothing says when it is late.
    """

    timeout: float | Literal["inherit"] | None
    priority: Priority
    shed: Shed | Literal["inherit"] | None
    rate_limit: Limits | None
    cost: int

    def __init__(
        self,
        *,
        timeout: validation.Duration | Literal["inherit"] | None = "inherit",
        priority: Priority = "normal",
        shed: Shed | Literal["inherit"] | None = "inherit",
        rate_limit: Limits | None = "inherit",
        cost: int = 1,
    ) -> None:
        validation.one_of("Route priority", priority, PRIORITIES)
        if shed not in ("inherit", None) and not isinstance(shed, Shed):
            raise TypeError(f"shed must be Shed(...) or None, not {shed!r}")
        if timeout is None and isinstance(shed, Shed):
            raise ValueError("a Route with its own shed= needs a timeout, which bounds the wait for a slot")
        seconds = timeout if timeout in ("inherit", None) else validation.seconds("timeout", timeout)
        validation.set_fields(
            self,
            timeout=seconds,
            priority=priority,
            shed=shed,
            rate_limit=rate_limit,
            cost=validation.count("Route cost", cost),
        )


EXEMPT = Route(timeout=None, shed=None, rate_limit=None)


class RouteTable(Generic[T]):
    """The first pattern that matches wins."""

    def __init__(self, routes: Mapping[str, T], default: T) -> None:
        self._values = [default, *routes.values()]
        self._any = re.compile("|".join(f"({_regex(pattern)})" for pattern in routes), re.DOTALL)

    def find(self, method: str, path: str) -> T:
        match = self._any.fullmatch(f"{method} {path}")
        return self._values[(match.lastindex or 0) if match else 0]


def _regex(pattern: str) -> str:
    match = _PATTERN.fullmatch(pattern.strip()) if isinstance(pattern, str) else None
    segments = match["path"].split("/") if match else []
    if match is None or any(set(segment) & set("{}<>") and not _PARAMETER.fullmatch(segment) for segment in segments):
        raise ValueError(f'a route is like "/search", "POST /orders/{{id}}/pay" or "/reports/*", not {pattern!r}')
    method = (match["method"] or "").upper()
    # Frameworks answer HEAD with the handler for GET.
    methods = {"": "[^ ]*", "GET": "(?:GET|HEAD)"}.get(method, method)
    path = "/".join("[^/]++" if _PARAMETER.fullmatch(segment) else re.escape(segment) for segment in segments)
    if not match["rest"]:
        # A router whose pattern ends in `$` takes "/login%0A" for "/login".
        return f"{methods} {path.rstrip('/')}/?\n?"
    return f"{methods} {path[:-1]}(?:/.*)?" if path.endswith("/") else f"{methods} {path}.*"
