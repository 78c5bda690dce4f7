"""How many connections a client keeps, and for how long."""

import sys
from dataclasses import dataclass
from typing import Literal

from seawall._calls.deadlines import NEVER
from seawall._policies.bulkhead import Bulkhead
from seawall._util import clock, validation

# Ages vary by this share, so that connections which were opened together are not all replaced together.
_AGE_SPREAD = 0.2


@dataclass(frozen=True, init=False)
class Pool:
    """A client's connections. `"auto"` is as many as the dependency's bulkhead can admit, and `None` lifts a limit.

    `idle_timeout` should be shorter than the server's, which is 5 s in uvicorn and Node. `max_age` retires even a busy
    connection, between requests, so that the client follows a change in DNS.
    """

    max_connections: int | Literal["auto"] | None
    max_idle: int | Literal["auto"] | None
    idle_timeout: float | None
    max_age: float | None

    def __init__(
        self,
        max_connections: int | Literal["auto"] | None = "auto",
        max_idle: int | Literal["auto"] | None = "auto",
        idle_timeout: validation.Duration | None = 4.0,
        max_age: validation.Duration | None = 60.0,
    ) -> None:
        if max_connections not in ("auto", None):
            validation.count("Pool max_connections", max_connections)
        if max_idle not in ("auto", None):
            validation.count("Pool max_idle", max_idle, least=0)
        validation.set_fields(
            self,
            max_connections=max_connections,
            max_idle=max_idle,
            idle_timeout=None if idle_timeout is None else validation.seconds("Pool idle_timeout", idle_timeout),
            max_age=None if max_age is None else validation.seconds("Pool max_age", max_age),
        )


def most_connections(pool: Pool, bulkhead: Bulkhead | None) -> int:
    if pool.max_connections == "auto":
        return bulkhead._ceiling if bulkhead else sys.maxsize
    return pool.max_connections or sys.maxsize


def most_idle(pool: Pool) -> int:
    return pool.max_idle if isinstance(pool.max_idle, int) else sys.maxsize


def retirement(pool: Pool) -> float:
    """When a connection that is opened now must take no more requests."""
    return NEVER if pool.max_age is None else clock.now() + pool.max_age * (1 - _AGE_SPREAD * clock.draw())
