"""How granian and hypercorn learn that they must stop, so that `lifecycle` can delay it.

Neither server has a public hook for this, so all their private names are kept here. If a release lacks one, the
server still runs, and `warn_if_unsupported` says that it will stop without draining.
"""

import asyncio
import inspect
import logging
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from seawall._util import clock, events, native_threads
from seawall._util.version_checks import unsupported

# Where these servers give SIGTERM and SIGINT one and the same handler on the event loop.
_MODULES_WITH_LOOP_HANDLERS = ("granian._signals", "hypercorn.asyncio.run")
_REPEAT_SECONDS = 0.1


def warn_if_unsupported() -> None:
    """Log it if this thread is run by a release of granian or hypercorn that lacks what the hooks below rely on."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    if "granian" in packages and not hasattr(sys.modules.get("granian._signals"), "set_sync_signals"):
        _warn("granian", "granian._signals.set_sync_signals")
    elif "granian" in packages and "granian.server.mp" not in sys.modules:
        _warn("granian", "granian.server.mp")
    elif "hypercorn" in packages and not _hypercorns_worker_takes_an_event():
        _warn("hypercorn", "hypercorn.asyncio.run.asyncio_worker(shutdown_event=...)")


def _hypercorns_worker_takes_an_event() -> bool:
    worker = getattr(sys.modules.get("hypercorn.asyncio.run"), "asyncio_worker", None)
    return callable(worker) and "shutdown_event" in inspect.signature(worker).parameters


def _warn(server: str, missing: str) -> None:
    message = f"SIGTERM may stop this server at once, without draining. {unsupported(server, missing)}"
    events.log(logging.WARNING, ("stop signals", server), message)


def loop_with_stop_handlers() -> asyncio.AbstractEventLoop | None:
    """The running loop, if SIGTERM goes to the server through it, and SIGINT would have just the same effect."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    if threading.current_thread() is not threading.main_thread():
        return None
    handler = signal.getsignal(signal.SIGTERM)
    # asyncio's loop installs a function of its own, and uvloop's one of its methods.
    is_loops = getattr(handler, "__module__", "") == "asyncio.unix_events" or getattr(handler, "__self__", 0) is loop
    is_known_server = any(name in sys.modules for name in _MODULES_WITH_LOOP_HANDLERS)
    return loop if is_loops and is_known_server and handler == signal.getsignal(signal.SIGINT) else None


def is_granian_worker() -> bool:
    """Whether granian is loading the application on this thread."""
    return any(frame.f_globals.get("__name__") == "granian.server.mp" for frame, _ in traceback.walk_stack(None))


def after_granian_sets_wsgi_handlers(action: Callable[[], object]) -> None:
    """Granian sets them after it has loaded the application, and then runs none of our code on the main thread."""
    module: Any = sys.modules.get("granian._signals")
    if (set_handlers := getattr(module, "set_sync_signals", None)) is None:
        return

    def set_handlers_and_act(*arguments: object, **keywords: object) -> object:
        module.set_sync_signals = set_handlers
        result = set_handlers(*arguments, **keywords)
        action()
        if hasattr(signal, "pthread_kill"):
            _wake_main_thread_on_signals()
        return result

    module.set_sync_signals = set_handlers_and_act


def _wake_main_thread_on_signals() -> None:
    """Python runs handlers only on the main thread, which sleeps on if another thread takes the signal.

    So a helper thread hears of every signal, and interrupts the main thread with a harmless one that nobody handles.
    """
    harmless = next((each for each in (signal.SIGWINCH, signal.SIGURG) if not callable(signal.getsignal(each))), None)
    if harmless is None:
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        # Somebody hears of signals already: an event loop, or this function for another middleware.
        signal.set_wakeup_fd(earlier)
        os.close(reading)
        os.close(writing)
        return
    main_thread, is_awake = native_threads.get_ident(), False

    def note_awake(*signal_arguments: object) -> None:
        nonlocal is_awake
        is_awake = True

    def relay() -> None:
        nonlocal is_awake
        with open(reading, "rb", buffering=0) as pipe:
            while numbers := pipe.read(64):
                is_awake = set(numbers) == {harmless}
                # A signal that comes just before the main thread goes to sleep does not wake it, so it is repeated.
                while not is_awake:
                    signal.pthread_kill(main_thread, harmless)
                    native_threads.Event().wait(_REPEAT_SECONDS)

    signal.signal(harmless, note_awake)
    native_threads.start(relay)


def delay_hypercorn_worker(begin_drain: Callable[[], float]) -> bool:
    """In a worker of hypercorn, put off its stop by the seconds that `begin_drain` returns. False elsewhere.

    Only hypercorn's main process gets the signal. It sets an event, which each worker polls.
    """
    if (event := _hypercorns_shutdown_event()) is None:
        return False
    is_set, stop_at = event.is_set, math.inf

    def stop_soon(*signal_arguments: object) -> None:
        nonlocal stop_at
        if stop_at == math.inf:
            stop_at = clock.real_now() + begin_drain()
        if callable(earlier_handler):
            earlier_handler(signal.SIGTERM, None)

    def is_time_to_stop() -> bool:
        if stop_at == math.inf and is_set():
            stop_soon()
        return clock.real_now() >= stop_at

    # Once one worker has ended, the main process sends the others SIGTERM, which would kill them in mid-request.
    earlier_handler = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, stop_soon)
    event.is_set = is_time_to_stop
    return True


def _hypercorns_shutdown_event() -> Any:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "hypercorn.asyncio.run" and frame.f_code.co_name.endswith("_worker"):
            return frame.f_locals.get("shutdown_event")
    return None
