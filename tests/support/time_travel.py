"""Moves Seawall's clock in a test that has real sockets or threads, and so cannot run in virtual time.

A test can then give a step that has to succeed a long timeout, and skip past that timeout once the step is done.
"""

import asyncio
import contextlib
import itertools
import time

from seawall._util import clock


class TimeTravel:
    """The timeouts of sockets, locks, gRPC and uvloop stay in real time."""

    def __init__(self, monkeypatch):
        self._skipped, self._frozen, self._loops = 0.0, None, set()
        monkeypatch.setattr(clock, "now", self._now)
        monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda loop: self._time_of(loop))

    def skip(self, seconds):
        """From any thread. The timers of asyncio's loops that are then due go off."""
        self._skipped += seconds
        for loop in self._loops.copy():
            with contextlib.suppress(RuntimeError):  # it is closed
                loop.call_soon_threadsafe(int)

    def freeze(self):
        """Seawall's clock stops, but for a microsecond at each reading to keep events in order. Event loops run on."""
        self._frozen = itertools.count(clock.real_now(), 1e-6)

    def _now(self):
        return (next(self._frozen) if self._frozen else clock.real_now()) + self._skipped

    def _time_of(self, loop):
        self._loops.add(loop)
        return time.monotonic() + self._skipped
