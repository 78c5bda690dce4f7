"""What happened to the calls of one request: which answers were stand-ins, and whether any wrote or was given up on.

Degraded data must never pass for fresh, and a failure that was retried here must not be retried by our caller too.
A request that has written must keep its idempotency key.
"""

from contextlib import suppress
from contextvars import ContextVar
from typing import Self


class Trail:
    """`with Trail() as trail:` collects from the block, and from the tasks and threads that inherit its context."""

    __slots__ = ("_outer", "_token", "degraded", "has_written", "retries_exhausted")

    def __init__(self) -> None:
        self.degraded: set[str] = set()
        self.retries_exhausted = False
        self.has_written = False

    def __enter__(self) -> Self:
        self._outer = current.get()
        self._token = current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer = None
        with suppress(ValueError):  # it was left in another context than it was entered in
            current.reset(self._token)
        del self._token


current: ContextVar[Trail | None] = ContextVar("seawall.trail", default=None)
_degraded_outside_any_trail: ContextVar[frozenset[str]] = ContextVar("seawall.degraded", default=frozenset())


def degraded() -> frozenset[str]:
    """The dependencies whose answers were stand-ins in this request, or else so far in this task or thread."""
    trail = current.get()
    return _degraded_outside_any_trail.get() if trail is None else frozenset(trail.degraded)


def mark_degraded(dependency: str) -> None:
    trail = current.get()
    if trail is None:
        _degraded_outside_any_trail.set(_degraded_outside_any_trail.get() | {dependency})
    while trail is not None:
        trail.degraded.add(dependency)
        trail = trail._outer


def forget_degraded() -> None:
    _degraded_outside_any_trail.set(frozenset())


def record_retries_exhausted() -> None:
    trail = current.get()
    while trail is not None:
        trail.retries_exhausted = True
        trail = trail._outer


def record_write() -> None:
    """A write has taken effect, or may have."""
    trail = current.get()
    while trail is not None:
        trail.has_written = True
        trail = trail._outer
