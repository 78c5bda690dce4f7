"""Ties a `Health` to its server's life: ready once started, and not ready from SIGTERM on.

A load balancer goes on sending for a few seconds after an instance is told to stop. So the signal first fails
readiness, and reaches the server only after that time. The server then finishes the requests in flight, as it would.
"""

import _thread
import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Literal

from seawall._server.health import stop_signals
from seawall._server.health.probes import Health
from seawall._util import validation
from seawall._util.registry import Registry

_Handler = Callable[[int, FrameType | None], object]
DrainFor = validation.Duration | Literal["auto"] | None

_AUTOMATIC_DRAIN = 5.0


class Lifecycle:
    def __init__(self, health: Health, drain_for: DrainFor, mark_started: bool) -> None:
        if not isinstance(health, Health):
            raise TypeError(f"health must be seawall.Health() or None, not {health!r}")
        self.health = health
        self._drain_for: float | Literal["auto"] | None = None
        if drain_for == "auto":
            self._drain_for = "auto"
        elif drain_for is not None:
            self._drain_for = validation.seconds("drain_for", drain_for, allow_zero=True)
        self._mark_started = validation.flag("mark_started", mark_started)
        self._probed = self._signalled = False
        self._own_handler: _Handler | None = None
        # The id of the process in which our handler has been put in front of the server's.
        self._watching_in: int | None = None
        self._watched_loop: asyncio.AbstractEventLoop | None = None
        self._delays_hypercorn = False
        _all.add(self)

    def started(self) -> None:
        if self._mark_started:
            self.health.started()

    def is_probe(self, method: str, path: str) -> bool:
        if not self.health.handles(path) or method not in ("GET", "HEAD", "OPTIONS"):
            return False
        if not self._probed:
            self._probed = True
            # A server that has no lifespan events must have finished starting, since it is serving.
            if not self.health.is_draining:
                self.started()
            self.watch_unless_watching()
        return True

    def watch_unless_watching(self) -> None:
        if self._watching_in != os.getpid() or stop_signals.loop_with_stop_handlers() is not None:
            self.watch_for_sigterm()

    def watch_for_sigterm(self) -> None:
        """Step in front of the server's own handler. Only the main thread can, and only once the server has one."""
        if self._drain_for is None:
            return
        stop_signals.warn_if_unsupported()
        # `signal` raises ValueError on any thread but the main one. Asking `threading` first would fail under eventlet.
        with suppress(ValueError):
            self._delays_hypercorn = self._delays_hypercorn or stop_signals.delay_hypercorn_worker(self._begin_drain)
            if self._delays_hypercorn:
                return
            if (loop := stop_signals.loop_with_stop_handlers()) is not None:
                self._watch_on_loop(loop)
            elif stop_signals.is_granian_worker():
                # Its main thread only waits, and the signal must interrupt that wait for any handler to run.
                stop_signals.after_granian_sets_wsgi_handlers(self._wrap_handler)
            elif self._wrap_handler() and hasattr(signal, "siginterrupt"):
                signal.siginterrupt(signal.SIGTERM, False)  # or it could break a request's system call

    def _wrap_handler(self) -> bool:
        """False if there is no handler to step in front of."""
        handler = signal.getsignal(signal.SIGTERM)
        if not callable(handler) or handler is self._own_handler:
            return False
        # Make a new handler each time. The server's may call an earlier one of ours, and reusing that would loop.
        own_handler = partial(self._on_sigterm, handler)
        signal.signal(signal.SIGTERM, own_handler)
        self._own_handler, self._watching_in = own_handler, os.getpid()
        self._signalled = self.health.is_terminating = False
        return True

    def _watch_on_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """A loop has one handler for a signal, and does not give it out. So the server is stopped with SIGINT."""
        if loop is not self._watched_loop:
            self._watched_loop = loop
            self._signalled = self.health.is_terminating = False
            handler = _loop_handlers[loop] = partial(self._on_sigterm, _loop_handlers.get(loop, _interrupt))
            loop.add_signal_handler(signal.SIGTERM, handler, signal.SIGTERM, None)

    def _begin_drain(self) -> float:
        """Fail readiness. Returns for how many seconds the server should go on accepting requests."""
        self.health.is_terminating = True
        self.health.drain()
        # On a developer's machine nothing probes, so nothing would notice a drain.
        automatic = _AUTOMATIC_DRAIN if self._probed or _is_deployed() else 0.0
        return automatic if self._drain_for == "auto" else self._drain_for or 0.0

    def _on_sigterm(self, servers_handler: _Handler, number: int, frame: FrameType | None) -> None:
        first, self._signalled = not self._signalled, True
        delay = self._begin_drain()
        if first and delay:
            # `threading` takes locks, which the code that this signal interrupted may hold.
            _thread.start_new_thread(_signal_again, (delay,))
        else:
            servers_handler(number, frame)


def _is_deployed() -> bool:
    """Of several workers, one may have missed every probe so far."""
    return "KUBERNETES_SERVICE_HOST" in os.environ or os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/")


def _interrupt(number: int, frame: FrameType | None) -> None:
    signal.raise_signal(signal.SIGINT)


def _signal_again(delay: float) -> None:
    time.sleep(delay)
    os.kill(os.getpid(), signal.SIGTERM)


_all: Registry[Lifecycle] = Registry()
# Our latest handler on each loop, for the next middleware in the process to call.
_loop_handlers: dict[asyncio.AbstractEventLoop, _Handler] = {}


def watch_all_for_sigterm() -> None:
    """For a server that sets its handlers only after it has loaded the application."""
    for lifecycle in _all.living():
        lifecycle.watch_unless_watching()
