"""Cancels a task when its scope ends, without the cost of a timer for each call.

Nearly every call ends long before its limit. So an event loop has one shared timer, set for the earliest limit, and
only calls that are still running when it goes off get a timer of their own.
"""

import asyncio
import threading
from asyncio import current_task, get_running_loop
from contextvars import Context
from typing import Any

from seawall._calls.deadlines import NEVER, Scope
from seawall._util import clock
from seawall._util.pauses import NEEDS_ASYNCIO, running_loop

# Calls inside a scope share its limit. They get this long to report their own timeout, or to fall back, first.
_GRACE_FOR_INNER_CALLS = 0.005
# An event loop whose clock is further than this from ours is in a test's frozen time.
_MOST_CLOCK_SKEW = 3600.0


class CancelScope(Scope):
    """A scope that can also cancel a task at its end."""

    __slots__ = ("_cancellations_before", "_due", "_handle", "_task", "_unwatched", "expired")

    def arm(self) -> None:
        """Cancel the current task at `ends_at`, unless `disarm` is called first."""
        try:
            loop = get_running_loop()
        except RuntimeError:
            raise RuntimeError(NEEDS_ASYNCIO) from None
        task = current_task(loop)
        if task is None:
            raise RuntimeError("Seawall needs an asyncio task to bound an async call")
        self._task: asyncio.Task[Any] = task
        self._cancellations_before = task.cancelling()
        self._handle: asyncio.TimerHandle | None = None
        self.expired = False
        shared = _latest_timer
        if shared is None or shared.loop is not loop:
            shared = _timer_of(loop)
        self._unwatched = shared.unwatched
        shared.unwatched.add(self)
        if self.ends_at < shared.due:
            shared.set(self.ends_at)

    def disarm(self) -> None:
        """Call exactly once. Afterwards `expired` says whether the task was cancelled from here."""
        if self._handle is None:
            self._unwatched.discard(self)
        else:
            self._handle.cancel()
            if self.expired:
                self._task.uncancel()
        # Tasks started inside keep the scope. Through it, a task that starts its successor would never be freed.
        del self._task

    @property
    def cancelled_by_others(self) -> bool:
        """In the task, after `disarm`: whether somebody else has cancelled it too. That must pass through."""
        return cancellations() > self._cancellations_before

    def is_cancellation_in_disguise(self, error: Exception) -> bool:
        return is_cancellation_in_disguise(error, self._cancellations_before)

    def watch(self, now: float) -> None:
        self._due = self.ends_at
        self._handle = self._task.get_loop().call_later(max(0.0, self.ends_at - now), self._time_is_up)

    def _time_is_up(self) -> None:
        if self.calls_inside:
            self._handle = self._task.get_loop().call_later(_GRACE_FOR_INNER_CALLS, self._expire)
        else:
            self._expire()

    def _expire(self) -> None:
        if self._due < self.ends_at < NEVER:  # it has been extended since the timer was set
            self.watch(clock.now())
        else:
            self._cancel_task()

    def _cancel_task(self) -> None:
        self.expired = True
        self._task.cancel()


def cancellations() -> int:
    """How many requests to cancel the current task stand."""
    task = current_task(running_loop())
    return 0 if task is None else task.cancelling()


def is_cancellation_in_disguise(error: Exception, cancellations_before: int) -> bool:
    """Whether a function turned somebody's cancellation into this error. It gets no retry and no fallback."""
    return cancellations() > cancellations_before and isinstance(error.__context__, asyncio.CancelledError)


class _SharedTimer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.unwatched: set[CancelScope] = set()
        self.due = NEVER
        self._handle: asyncio.TimerHandle | None = None

    def set(self, due: float) -> None:
        if self._handle is not None:
            self._handle.cancel()
        now = clock.now()
        if abs(self.loop.time() - now) > _MOST_CLOCK_SKEW:
            # A timer set now would not go off once real time is back, and later calls would rely on it in vain.
            self._go_off()
            return
        self.due = due
        # An empty context, so that the timer does not keep one request's variables alive.
        self._handle = self.loop.call_later(max(0.0, due - now), self._go_off, context=Context())

    def _go_off(self) -> None:
        self.due, self._handle = NEVER, None
        now = clock.now()
        while self.unwatched:
            self.unwatched.pop().watch(now)


class _ThisThread(threading.local):
    timer: _SharedTimer | None = None


_this_thread = _ThisThread()
# Most processes have one event loop, and a global is quicker to read than a thread's own.
_latest_timer: _SharedTimer | None = None


def _timer_of(loop: asyncio.AbstractEventLoop) -> _SharedTimer:
    global _latest_timer
    timer = _this_thread.timer
    if timer is None or timer.loop is not loop:
        timer = _this_thread.timer = _SharedTimer(loop)
    _latest_timer = timer
    return timer
