"""`deadline`, `detached` and `time_left`: the time limit that all the calls in a block share.

Limits nest as a chain of `Scope` objects in a context variable. A deadline cancels nothing by itself, since cancelling
arbitrary code could split a write. Protected calls read it and enforce it.
"""

import math
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta

from seawall._calls import serving
from seawall._util import clock, validation
from seawall._util.forks import after_fork

NEVER = math.inf


class Scope:
    """A time limit, linked to those around it.

    Tasks started inside keep a reference, so a scope ends by setting `ends_at` to NEVER and not by being dropped.
    """

    __slots__ = ("calls_inside", "ends_at", "outer")

    def __init__(self, ends_at: float) -> None:
        self.ends_at = ends_at
        self.outer = innermost()
        # Attempts made inside this scope that may have reached their dependency.
        self.calls_inside = 0

    @property
    def latest_end(self) -> float:
        """What `ends_at` would become if the request's deadline were lifted."""
        return self.ends_at


class ExtensibleScope(Scope):
    """A limit that comes from a request's deadline, and so must move when that is lifted."""

    __slots__ = ("_latest_end",)

    def __init__(self, ends_at: float, latest_end: float) -> None:
        super().__init__(ends_at)
        self._latest_end = latest_end

    @property
    def latest_end(self) -> float:
        return max(self.ends_at, self._latest_end)

    def extend(self) -> None:
        self.ends_at = self.latest_end


current: ContextVar[Scope | None] = ContextVar("seawall.scope", default=None)


def innermost() -> Scope | None:
    """The nearest open scope. Ended ones are unlinked, or a task that starts its successor would chain them forever."""
    first = current.get()
    while first is not None and first.ends_at == NEVER:
        first = first.outer
    scope = first
    while scope is not None and (outer := scope.outer) is not None:
        if outer.ends_at == NEVER:
            scope.outer = outer.outer
        else:
            scope = outer
    return first


def time_left() -> float | None:
    """Seconds until the nearest deadline, never below 0, or None outside any. An attempt's timeout is a deadline.

    Once a request has had an effect its deadline is lifted, and this gives the request's whole timeout for each call.
    """
    left = time_left_in(scope := current.get())
    return serving.seconds_per_call() if left is None and scope is not None else left


def has_time_limit() -> bool:
    """Whether `time_left` would give a number. Most often the nearest scope tells, without a look at the clock."""
    scope = current.get()
    return scope is not None and (scope.ends_at != NEVER or time_left() is not None)


def time_to_deadline() -> float | None:
    """`time_left`, for code that has a limit of its own to fall back on. It is None once a deadline is lifted."""
    return time_left_in(current.get())


def time_left_in(scope: Scope | None) -> float | None:
    """`time_to_deadline` for code that runs outside the scope, such as a timer."""
    ends_at = NEVER
    while scope is not None:
        if scope.ends_at < ends_at:
            ends_at = scope.ends_at
        scope = scope.outer
    return None if ends_at == NEVER else max(0.0, ends_at - clock.now())


def most_time_left() -> float | None:
    """What `time_to_deadline` would give if the request's deadline were lifted now."""
    ends_at, scope = NEVER, current.get()
    while scope is not None:
        ends_at, scope = min(ends_at, scope.latest_end), scope.outer
    return None if ends_at == NEVER else max(0.0, ends_at - clock.now())


class within:
    """Makes a scope the current one for a block. A class, as `contextmanager` fails on exceptions that are frozen."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = current.set(self._scope)

    def __exit__(self, *exception: object) -> None:
        self._scope.ends_at = NEVER
        # Frameworks enter and leave a generator's block in different contexts. The scope has ended either way.
        with suppress(ValueError):
            current.reset(self._token)


class deadline:
    """`with deadline(2.0):` gives the protected calls in the block two seconds between them. It only ever shortens."""

    def __init__(self, seconds: validation.Duration) -> None:
        # What is left of another deadline can be negative, and then means "no time".
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        has_passed = isinstance(number, int | float) and number < 0
        self._seconds = 0.0 if has_passed else validation.seconds("deadline", seconds, allow_zero=True)
        self._block: within | None = None

    def __enter__(self) -> None:
        if self._block is not None:
            raise RuntimeError("this deadline is in use: write `with seawall.deadline(...)` afresh for each block")
        self._block = within(Scope(clock.now() + self._seconds))
        self._block.__enter__()

    def __exit__(self, *exception: object) -> None:
        block, self._block = self._block, None
        assert block is not None
        block.__exit__()


class detached:
    """`with detached():` leaves every deadline for the block, as background work and clean-up need to."""

    def __enter__(self) -> None:
        # The outer scopes cannot see the calls in the block, so they must assume that one reached its dependency.
        scope = current.get()
        while scope is not None:
            scope.calls_inside, scope = scope.calls_inside + 1, scope.outer
        self._token = current.set(None)

    def __exit__(self, *exception: object) -> None:
        current.reset(self._token)


# A pool's worker that is forked inside a request never leaves that request's block.
after_fork(lambda: current.set(None))
