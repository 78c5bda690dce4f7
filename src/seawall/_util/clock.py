"""The one source of time and chance, so that `seawall.testing` can stand in for both.

Use it as `clock.now()`: a name imported from here would keep the real clock.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType
from typing import Protocol


class TimeSource(Protocol):
    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def _draw(self) -> float: ...

    def _acquire(self, lock: threading.Lock, seconds: float) -> bool: ...

    def _work_began(self) -> Callable[[], None]: ...


def _draw() -> float:
    """From the system: replicas that all call `random.seed(1)`, or were forked, must not share their jitter."""
    return int.from_bytes(os.urandom(4)) / 2**32


def _sleep(seconds: float) -> None:
    time.sleep(seconds)  # looked up each time, since gevent and eventlet may replace it after this import


def _acquire(lock: threading.Lock, seconds: float) -> bool:
    return lock.acquire(timeout=min(max(0.0, seconds), threading.TIMEOUT_MAX))


def _work_began() -> Callable[[], None]:
    return lambda: None


# `time.monotonic`, in a form that freezegun and time-machine do not replace. Their clock is decades ahead of the real
# one, so a limit or a breaker that had read it would stay shut after the test.
real_now: Callable[[], float] = partial(time.monotonic)
if sys.platform == "linux":
    # Both read the monotonic clock here. The first is quicker, but freezegun may have replaced it before this import.
    if isinstance(time.perf_counter, BuiltinFunctionType):
        real_now = partial(time.perf_counter)
    else:
        real_now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)

now: Callable[[], float] = real_now
sleep: Callable[[float], None] = _sleep
draw: Callable[[], float] = _draw
acquire: Callable[[threading.Lock, float], bool] = _acquire
# Called on handing work to another thread, which calls the result when done. Virtual time stands still in between.
work_began: Callable[[], Callable[[], None]] = _work_began


def is_virtual() -> bool:
    return draw is not _draw


@contextmanager
def replaced_by(source: TimeSource) -> Iterator[None]:
    global now, sleep, draw, acquire, work_began
    before = now, sleep, draw, acquire, work_began
    now, sleep, draw, acquire, work_began = source.now, source.sleep, source._draw, source._acquire, source._work_began
    try:
        yield
    finally:
        now, sleep, draw, acquire, work_began = before
