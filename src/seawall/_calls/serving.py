"""What a call and the request that it is made for tell each other.

The call engine must not import the server's side, so the server puts a `ServedRequest` in `current`, and the engine
speaks to that. Two rules need it:

- A request's deadline never splits a write. Calls report their effects, and the first one lifts the deadline.
- A blocking server keeps workers for its healthy routes. The request says whether a call may wait, retry or start.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from seawall._util.forks import after_fork


class RunningCall(Protocol):
    def extend(self) -> None:
        """The request's deadline has been lifted. Take the time that the call's own timeout allows."""


class ServedRequest:
    """The server's side overrides what it needs. As it stands, this is a request that limits nothing.

    `dependency` is a dependency's name. `host` is empty unless its client talks to many.
    """

    __slots__ = ()

    def seconds_per_call(self) -> float | None:
        """After an effect: the limit for each call that has no timeout of its own. None until then."""
        return None

    def has_spare_workers(self) -> bool:
        """Whether a blocking call may hold its thread while it waits for a dependency to recover."""
        return True

    def brief_wait(self) -> float:
        """For how many seconds of a restart a blocking call may hold its thread, even with no workers to spare."""
        return 0.0

    def is_short_of_workers(self) -> bool:
        """If so, an attempt that timed out is not retried."""
        return False

    def refuses(self, dependency: str, host: str) -> bool:
        """Whether a call must not start, because its dependency keeps timing out and half the workers are stuck."""
        return False

    def timed_out(self, dependency: str, host: str, *, cut_short: bool) -> None:
        """An attempt has timed out. It was `cut_short` if a deadline left it less than its own timeout."""

    def call_began(self, call: RunningCall | None, *, is_write: bool) -> None:
        """`call_ended` must follow, with the same arguments."""

    def call_ended(self, call: RunningCall | None, *, is_write: bool, had_effect: bool) -> None:
        """`had_effect` is true for a write that has, or may have, reached its dependency."""


current: ContextVar[ServedRequest | None] = ContextVar("seawall.served_request", default=None)
# If set, this is called before a request's attempt reads its deadline. It may report an effect that no call did.
before_attempt: Callable[[], None] | None = None


def has_spare_workers() -> bool:
    """Whether a blocking call may wait. Outside any request, it holds no server's worker."""
    request = current.get()
    return request is None or request.has_spare_workers()


def brief_wait() -> float:
    request = current.get()
    return 0.0 if request is None else request.brief_wait()


def is_short_of_workers() -> bool:
    request = current.get()
    return request is not None and request.is_short_of_workers()


def note_effect() -> None:
    """Report a write that has just happened, or may have."""
    if (request := current.get()) is not None:
        request.call_ended(None, is_write=False, had_effect=True)


def seconds_per_call() -> float | None:
    """The limit for a call that has no timeout of its own, once the request's deadline has been lifted."""
    request = current.get()
    return None if request is None else request.seconds_per_call()


@contextmanager
def writing() -> Iterator[None]:
    """Put this around a write that the call engine cannot recognise as one, such as a commit.

    It counts as an effect however the block ends, since a write that fails may still have happened.
    """
    if (request := current.get()) is None:
        yield
        return
    request.call_began(None, is_write=True)
    try:
        yield
    finally:
        request.call_ended(None, is_write=True, had_effect=True)


# A pool's worker that is forked inside a request never leaves that request.
after_fork(lambda: current.set(None))
