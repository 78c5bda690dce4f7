"""Real threads, also in a process where gevent or eventlet has turned threads into greenlets.

A driver that is written in C keeps every greenlet from running while it waits, the watchdog's too. So only a real
thread can stop its statement, or wait in a system call without stopping the process.
"""

import _thread
import contextvars
import sys
from collections.abc import Callable
from typing import Any


def are_replaced() -> bool:
    return _patcher() is not None


def get_ident() -> int:
    """The system's id of this thread, and never a greenlet's."""
    return int(_original("get_ident")())


class Event:
    """What `threading.Event` was before the patch. Its wait blocks the whole thread."""

    def __init__(self) -> None:
        self._is_set, self._lock = False, _original("allocate_lock")()
        self._lock.acquire()

    def set(self) -> None:
        self._is_set = True
        self._lock.release()

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        if self._lock.acquire(timeout=-1 if timeout is None else max(0.0, timeout)):
            self._lock.release()
        return self._is_set


def start(work: Callable[[], None]) -> Event:
    """The result is set when the work has ended."""
    ended = Event()

    def run() -> None:
        try:
            work()
        finally:
            ended.set()

    _original("start_new_thread")(contextvars.copy_context().run, (run,))
    return ended


def _patcher() -> Any:
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return gevent
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return eventlet
    return None


def _original(name: str) -> Any:
    if (patcher := _patcher()) is None:
        return getattr(_thread, name)
    if patcher.__name__ == "gevent.monkey":
        return patcher.get_original("_thread", name)
    return getattr(patcher.original("_thread"), name)
