"""The calls that are left alone: those that have a dependency already, and those that carry telemetry.

A log record, an error report or a span is most needed when its request has failed or run out of time.
"""

import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from seawall._calls import deadlines
from seawall._calls.attempt import Attempt
from seawall._startup.import_hooks import when_imported
from seawall.auto import _patching, _private_names, _work
from seawall.auto._calls import call
from seawall.auto._patching import Function

# How the names of the exporters' threads begin, and those of Seawall's own.
_THREAD_NAMES = ("sentry", "raven-sentry", "Otel", "ddtrace", "NR-", "seawall-overrides", "seawall-metrics")
# The SDK's traces, metrics and logs all import this.
_OPENTELEMETRY_SDK = "opentelemetry.sdk.resources"

_is_exporting: ContextVar[bool] = ContextVar("seawall.auto.exporting", default=False)
_is_opentelemetry_exporting: Callable[[], object] = bool


def is_exempt() -> bool:
    # Inside an attempt, a call has a dependency already: the user's own, or that of a patch further out.
    scope = deadlines.current.get()
    while scope is not None:
        if isinstance(scope, Attempt) and scope.ends_at != deadlines.NEVER:
            return True
        scope = scope.outer
    if _is_exporting.get() or _is_opentelemetry_exporting():
        return True
    return _work.current.get() is None and threading.current_thread().name.startswith(_THREAD_NAMES)


def patch() -> None:
    _patching.wrap(logging.Handler, "handle", _exempted)
    # Many libraries load OpenTelemetry's API, but nothing is exported without its SDK.
    when_imported(_OPENTELEMETRY_SDK, lambda sdk: when_imported("opentelemetry.context", _follow_opentelemetry))


def _exempted(original: Function) -> Function:
    def handle(handler: logging.Handler, record: logging.LogRecord) -> Any:
        # A client can log in the middle of a call, and that call's limit is not for the handler's socket.
        exporting, latest = _is_exporting.set(True), call.latest.set(None)
        try:
            return original(handler, record)
        finally:
            call.latest.reset(latest)
            _is_exporting.reset(exporting)

    # Handlers such as loguru's find who logged by skipping the frames of `logging`, so this must count as one of them.
    handle.__code__ = handle.__code__.replace(co_filename=logging.__file__)
    return handle


def _follow_opentelemetry(context: ModuleType) -> None:
    global _is_opentelemetry_exporting
    _is_opentelemetry_exporting = _private_names.opentelemetry_export_test(context)
