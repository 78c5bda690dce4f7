"""The private names of other libraries that the patches rely on. Each function checks its own before it is used."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from seawall._util.version_checks import require, unsupported


def sleepers_of(module: ModuleType) -> dict[str, Any]:
    """The names through which an SDK's retry module sleeps: the modules `time` and `anyio`, or `sleep` itself."""
    found: dict[str, Any] = {name: vars(module)[name] for name in ("time", "anyio", "sleep") if name in vars(module)}
    sleepers = {name: value for name, value in found.items() if name == "sleep" or hasattr(value, "sleep")}
    if not sleepers:
        raise unsupported(module.__name__.partition(".")[0], f"sleep in {module.__name__}")
    return sleepers


def aiohttp_request_method(aiohttp: ModuleType) -> str:
    """The name of the session's method through which every request goes."""
    require("aiohttp", aiohttp, "ClientMiddlewareType")
    require("aiohttp", aiohttp.ClientSession, "_request")
    if "_middlewares" not in getattr(aiohttp.ClientSession, "ATTRS", getattr(aiohttp.ClientSession, "__slots__", ())):
        raise unsupported("aiohttp", "ClientSession._middlewares")
    return "_request"


def aiohttp_middlewares(session: Any) -> Any:
    return session._middlewares


def aiohttp_wait_method(aiohttp: ModuleType) -> str:
    """The name of the method in which every way to read a body waits for more of it."""
    require("aiohttp", aiohttp.StreamReader, "_wait")
    return "_wait"


def opentelemetry_export_test(context: ModuleType) -> Callable[[], object]:
    """A function that says whether OpenTelemetry is exporting here. Its SDK sets this key around every export."""
    key = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
    return partial(context.get_value, key)
