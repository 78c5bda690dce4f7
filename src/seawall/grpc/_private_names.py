"""The private names of grpcio that we rely on, and the checks that they still exist.

An interceptor is given no channel, but its continuation refers to one. A continuation that somebody has wrapped does
not, and the functions here then return None.
"""

import inspect
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import grpc.aio

from seawall._util.version_checks import require, unsupported

require("grpcio", grpc.aio, "_call")
_grpcs_calls = vars(grpc.aio)["_call"]

_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}


class RawChannel:
    """A channel without its interceptors. `owner` is the blocking channel or async call that holds gRPC's `core`."""

    def __init__(self, owner: Any, core: Any) -> None:
        self._owner, self._core = owner, core

    def state(self) -> grpc.ChannelConnectivity:
        """An idle channel also begins to connect."""
        try:
            return _STATES[self._core.check_connectivity_state(True)]
        except ValueError:  # a blocking channel that is closed
            return grpc.ChannelConnectivity.SHUTDOWN

    def call(self, method: str, seconds: float) -> Any:
        """Make a unary RPC with an empty request. On an async channel, await the result."""
        if isinstance(self._owner, grpc.Channel):
            stub: Any = self._owner.unary_unary(method)
            return stub(b"", timeout=seconds)
        options = time.time() + seconds, grpc.aio.Metadata(), None, None
        return _grpcs_calls.UnaryUnaryCall(b"", *options, self._core, method.encode(), None, None, self._owner._loop)


def channel_behind(continuation: Any) -> RawChannel | None:
    owner = _self_of(getattr(continuation, "func", continuation))
    # On a blocking channel, each interceptor adds a layer around the next channel.
    owner = _self_of(owner._thunk) if hasattr(owner, "_thunk") else owner
    while isinstance(inner := getattr(owner, "_channel", None), grpc.Channel):
        owner = inner
    return RawChannel(owner, inner) if hasattr(inner, "check_connectivity_state") else None


def returns_a_future(continuation: Any) -> bool:
    """An interceptor is not told whether the stub was called or asked for a future. Only this name gives it away."""
    return ".future." in getattr(continuation, "__qualname__", "")


def waiting_with(wait: Callable[[Any], Any], continuation: Any) -> Callable[[Any, Any], Any] | None:
    """For a continuation that blocks until the reply: one that blocks in `wait(future)`, which may cancel the RPC.

    The future is made beneath the other interceptors. They expect a call that has ended, and would misread a future.
    """
    if (stub_for := getattr(_self_of(continuation), "_thunk", None)) is None:
        return None

    def send(details: Any, request: Any) -> Any:
        options = details._asdict()
        _, call = _stub_that_waits(wait, stub_for, options.pop("method")).with_call(request, **options)
        return call

    return send


def _stub_that_waits(wait: Callable[[Any], Any], stub_for: Callable[[str], Any], method: str) -> Any:
    """Each interceptor's stub is made for this one call, so it can be changed."""
    stub = stub_for(method)
    if not hasattr(stub, "_thunk"):
        return _WaitingStub(stub, wait)
    stub._thunk = partial(_stub_that_waits, wait, stub._thunk)
    return stub


class _WaitingStub:
    def __init__(self, stub: Any, wait: Callable[[Any], Any]) -> None:
        self._stub, self._wait = stub, wait

    def with_call(self, request: Any, **options: Any) -> tuple[Any, Any]:
        future = self._stub.future(request, **options)
        return self._wait(future), future


def _self_of(function: Any) -> Any:
    """The object that one of gRPC's methods belongs to, or a function that was defined inside such a method."""
    if not str(getattr(function, "__module__", "")).startswith("grpc."):
        return None
    if hasattr(function, "__self__"):
        return function.__self__
    names = function.__code__.co_freevars
    return function.__closure__[names.index("self")].cell_contents if "self" in names else None


class WritingFlag:
    """A `grpc.aio` channel reads this flag from an interceptor's call before it passes on each write."""

    def current_call(self) -> Any:
        """gRPC's own call for the latest attempt, or None."""
        raise NotImplementedError

    @property
    def _done_writing_flag(self) -> bool:
        return bool(getattr(self.current_call(), "_done_writing_flag", False))


def _class_named(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        raise unsupported("grpcio", f"{module}.{name}") from None


def _require_fields(module: str, name: str, *fields: str) -> None:
    """An instance needs an open channel, so we look at the class's annotations."""
    if missing := set(fields) - inspect.get_annotations(_class_named(module, name)).keys():
        raise unsupported("grpcio", f"{name}.{min(missing)}")


def _check_continuations(name: str, intercept: str) -> None:
    """Call a stub that has no channel, through an interceptor that only hands back its continuation."""
    interceptor = SimpleNamespace(**{intercept: lambda continuation, details, request: continuation})
    stub = _class_named("grpc._interceptor", name)(None, "", interceptor)
    require("grpcio", stub, "_thunk")
    if not returns_a_future(continuation := stub.future(None)) or _self_of(continuation) is not stub:
        raise unsupported("grpcio", f"continuation in {name}.future")


def _check() -> None:
    _check_continuations("_UnaryUnaryMultiCallable", "intercept_unary_unary")
    _check_continuations("_StreamUnaryMultiCallable", "intercept_stream_unary")
    _require_fields("grpc._interceptor", "_Channel", "_channel")
    _require_fields("grpc._channel", "Channel", "_channel")
    _require_fields("grpc.aio._call", "_StreamRequestMixin", "_done_writing_flag")
    for shape in "UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream":
        _require_fields("grpc.aio._interceptor", f"Intercepted{shape}Call", "_channel", "_loop")
    for name in "Channel", "AioChannel":
        require("grpcio", _class_named("grpc._cython.cygrpc", name), "check_connectivity_state")
    order = (
        "request, deadline, metadata, credentials, wait_for_ready, channel, method, "
        "request_serializer, response_deserializer, loop"
    )
    if not ", ".join(inspect.signature(_class_named("grpc.aio._call", "UnaryUnaryCall")).parameters).startswith(order):
        raise unsupported("grpcio", f"UnaryUnaryCall({order})")


_check()
