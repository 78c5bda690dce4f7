"""What happened to the calls of one request: which answers were stand-ins, and whether any wrote or was given up on.

Degraded data must never pass for fresh, and a failure that was retried here must not be retried by our caller too.
A request that has written must keep its idempotency key.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Self


class Trail:
    """`with Trail() as trail:` collects from the block, and from the tasks and threads that inherit its context."""

    __slots__ = ("_outer", "_token", "_writes", "degraded", "retries_exhausted")

    def __init__(self) -> None:
        self.degraded: set[str] = set()
        self.retries_exhausted = False
        self._writes = 0

    @property
    def has_written(self) -> bool:
        """A pending write counts, since `asyncio.gather` raises the first error and lets its other tasks run on."""
        return self._writes > 0

    def __enter__(self) -> Self:
        self._outer = current.get()
        self._token = current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer = self._outer and self._outer._lasting()
        with suppress(ValueError):  # it was left in another context than it was entered in
            current.reset(self._token)
        del self._token

    def _lasting(self) -> "Trail | None":
        return self._outer and self._outer._lasting()


class LastingTrail(Trail):
    """It goes on hearing from a task that was started under a trail inside it, after that trail's block has ended."""

    __slots__ = ()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self._outer = None  # Otherwise requests that inherit each other's context would form an endless chain.

    def _lasting(self) -> Trail:
        return self


current: ContextVar[Trail | None] = ContextVar("seawall.trail", default=None)
_degraded_outside_any_trail: ContextVar[frozenset[str]] = ContextVar("seawall.degraded", default=frozenset())


@contextmanager
def hidden() -> Iterator[None]:
    """No enclosing trail hears of what happens in the block."""
    with Trail() as own:
        own._outer = None
        yield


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


def record_write() -> Trail | None:
    """A write has taken effect, or may yet. The result is for `retract_write`."""
    trail = innermost = current.get()
    while trail is not None:
        trail._writes += 1
        trail = trail._outer
    return innermost


def retract_write(trail: Trail | None) -> None:
    """A write that was recorded as it began has had no effect."""
    while trail is not None:
        trail._writes -= 1
        trail = trail._outer


@contextmanager
def pending_write(is_write: bool) -> Iterator[None]:
    """Count a write during the block, which waits to send it or commits it. Its effect is recorded separately."""
    recorded_in = record_write() if is_write else None
    try:
        yield
    finally:
        retract_write(recorded_in)
