"""`later`, a timer for threads that are blocked in a driver and so cannot watch the clock themselves.

One thread serves all the timers. It starts on first use and ends when idle. Nearly every timer is cancelled long before
it is due, and never wakes it.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress

from seawall._util.clock import real_now
from seawall._util.forks import after_fork

_IDLE_SECONDS = 5.0


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._timers: dict[object, tuple[float, Callable[[], None]]] = {}
        self._wakes_at = math.inf  # while there is no thread
        self._last_used = -math.inf

    def later(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        key, now = object(), real_now()
        due = now + seconds
        with self._lock:
            if self._wakes_at == math.inf:
                threading.Thread(target=self._watch, name="seawall-watchdog", daemon=True).start()
            self._timers[key], self._last_used = (due, action), now
            if due < self._wakes_at:
                self._wakes_at = due
                self._changed.notify()

        def cancel() -> None:
            with self._lock:
                self._timers.pop(key, None)

        return cancel

    def _watch(self) -> None:
        with self._lock:
            while self._timers or real_now() < self._last_used + _IDLE_SECONDS:
                for key, (due, action) in self._timers.copy().items():
                    if due <= real_now() and self._timers.pop(key, None) is not None:
                        with suppress(RuntimeError):  # no thread could be started: the cut that follows needs none
                            action()
                now = real_now()
                # Keeping the time of a timer that is gone spares the next one from waking this thread.
                latest = self._wakes_at if self._wakes_at > now else now + _IDLE_SECONDS
                self._wakes_at = min([latest, *(due for due, _ in self._timers.copy().values())])
                self._changed.wait(self._wakes_at - now)
            self._wakes_at = math.inf


# By the kind of lock in use. Once gevent or eventlet has replaced `threading.Lock`, greenlets need one of their own.
_watchdogs: dict[object, _Watchdog] = {}
after_fork(_watchdogs.clear)


def later(seconds: float, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action`, which must not block, after that long. Once the result has been called, it will not run."""
    watchdog = _watchdogs.get(threading.Lock) or _watchdogs.setdefault(threading.Lock, _Watchdog())
    return watchdog.later(seconds, action)
