"""The private names of grpcio that we rely on, and the checks that they still exist.

An interceptor is given no channel, but its continuation refers to one. A continuation that somebody has wrapped does
not, and the functions here then return None.
"""

import time
from collections.abc import Callable
from typing import Any

import grpc.aio

from seawall._util.version_checks import require, unsupported

require("grpcio", grpc.aio, "_call")
_grpcs_calls = vars(grpc.aio)["_call"]
require("grpcio", _grpcs_calls, "_StreamRequestMixin")
# An instance needs an open channel, so we look at the class's annotations.
if "_done_writing_flag" not in _grpcs_calls._StreamRequestMixin.__annotations__:
    raise unsupported("grpcio", "_StreamRequestMixin._done_writing_flag")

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


def future_in_place_of(continuation: Any) -> Callable[[Any, Any], Any] | None:
    """For a continuation that blocks until the reply: one that returns a future, which can be cancelled."""
    if (stub_for := getattr(_self_of(continuation), "_thunk", None)) is None:
        return None

    def start(details: Any, request: Any) -> Any:
        options = details._asdict()
        return stub_for(options.pop("method")).future(request, **options)

    return start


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
