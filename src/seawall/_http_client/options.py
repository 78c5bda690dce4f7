"""The settings that every client adapter adds to its client's own."""

import copy
from typing import Literal, Self

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.deadlines import NEVER
from seawall._calls.dependency import Dependency
from seawall._http_client.pool import Pool
from seawall._util import validation

TimeoutSetting = validation.Duration | Literal["auto"] | None

# Time for two lost SYNs. A dependency that may take minutes to answer should still fail fast when it is unreachable.
_AUTOMATIC_CONNECT_SECONDS = 5.0


class ClientOptions:
    """A client's settings, validated and with "auto" resolved. A timeout that was switched off is NEVER."""

    def __init__(
        self,
        dependency: Dependency,
        errors: ClientErrors,
        idempotent: bool,
        idempotency_keys: bool,
        connect_timeout: TimeoutSetting,
        idle_timeout: TimeoutSetting,
        pool: Pool | None,
    ) -> None:
        self.dependency = checked_dependency(dependency)
        if pool is not None and not isinstance(pool, Pool):
            raise TypeError(f"pool must be seawall.Pool(...), not {pool!r}")
        self.errors = errors
        self.idempotent = validation.flag("idempotent", idempotent)
        self.idempotency_keys = validation.flag("idempotency_keys", idempotency_keys)
        self.connect_timeout = limit_seconds("connect_timeout", connect_timeout, _AUTOMATIC_CONNECT_SECONDS)
        self.idle_timeout = limit_seconds("idle_timeout", idle_timeout, dependency.timeout)
        self.pool = pool or Pool()

    def without_timeouts(self) -> Self:
        options = copy.copy(self)
        options.connect_timeout = options.idle_timeout = NEVER
        return options


def checked_dependency(dependency: object) -> Dependency:
    if not isinstance(dependency, Dependency):
        raise TypeError(f"the first argument must be a seawall.Dependency, not a {type(dependency).__name__}")
    return dependency


def limit_seconds(name: str, limit: TimeoutSetting, automatic: float) -> float:
    if limit is None:
        return NEVER
    return automatic if limit == "auto" else validation.seconds(name, limit)


def shortest(*limits: float | None) -> float | None:
    """The tightest of some timeouts, in the form that clients take: None for no limit."""
    seconds = NEVER
    for limit in limits:
        if limit is not None and limit < seconds:
            seconds = limit
    return None if seconds == NEVER else seconds
