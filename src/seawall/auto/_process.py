"""What each process does once, when it begins to work: print its report, serve metrics and follow overrides."""

import errno
import functools
import os
import threading
import time
from typing import Any

from seawall._util.text import describe_error
from seawall.auto import _hook, _settings
from seawall.auto._hook.report import say

_SECONDS_BETWEEN_BINDS = 1.0

_working_in: int | None = None


def leave_work_to_children() -> None:
    """This process only starts others, whose metrics it could not serve."""
    global _working_in
    _working_in = os.getpid()
    _hook.print_report()


def begin_work(*, is_child: bool = False) -> None:
    """This process has loaded the application, or has its first request, task or call. Later calls do nothing."""
    global _working_in
    if _working_in == os.getpid():
        return
    _working_in, settings = os.getpid(), _settings.current
    _hook.print_report()
    try:
        if settings.metrics is not None:
            _start_metrics(*settings.metrics, is_child=is_child)
        if settings.redis is not None:
            _follow_overrides(settings.redis)
    except (ImportError, OSError) as error:
        # This can be in the middle of a request, or in a tool that the service runs from another environment.
        say(f"metrics or overrides are off in this process: {error}")


def _start_metrics(host: str, port: int, *, is_child: bool) -> None:
    from seawall._metrics import background
    from seawall.prometheus import instrument

    background.is_declared_worker = is_child
    arguments = instrument(), host, port
    threading.Thread(target=_serve_metrics, args=arguments, name="seawall-metrics-port", daemon=True).start()


@functools.cache
def _follow_overrides(url: str) -> None:
    """Once is enough, since forked children go on following by themselves."""
    from seawall.redis import FleetOverrides

    FleetOverrides(url).follow()


def _serve_metrics(metrics: Any, host: str, port: int) -> None:
    """Any one worker can answer for them all. The others keep trying for the port, in case that worker ends."""
    while True:
        try:
            metrics.serve(port, host)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return say(f"cannot serve metrics at {host}:{port}: {describe_error(error)}")
            time.sleep(_SECONDS_BETWEEN_BINDS)
        else:
            return say(f"metrics are at http://{f'[{host}]' if ':' in host else host}:{port}/metrics")
