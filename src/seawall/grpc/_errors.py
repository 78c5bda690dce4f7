"""Our errors as gRPC's too, with a status code, so that the `except` clauses of an application keep working."""

from collections.abc import Callable
from typing import Any

import grpc

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.classify.retry_info import attributes_to_pickle


class LocalError(grpc.aio.AioRpcError):
    """An RPC that ended on this side. Like gRPC's own errors it is also a finished call, which interceptors rely on."""

    _code = grpc.StatusCode.UNAVAILABLE

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), str(self)), attributes_to_pickle(self)

    def details(self) -> str:
        return str(self)

    def debug_error_string(self) -> str:
        return str(self)

    def initial_metadata(self) -> grpc.aio.Metadata:
        return grpc.aio.Metadata()

    def trailing_metadata(self) -> Any:
        return grpc.aio.Metadata()

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Any:
        raise self

    def exception(self, timeout: float | None = None) -> Exception:
        return self

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        callback(self)


grpc.Call.register(LocalError)


def _unpickle(kind: type[LocalError], message: str) -> LocalError:
    return kind.__new__(kind, message)


class Cancelled(LocalError):
    _code = grpc.StatusCode.CANCELLED

    def __init__(self) -> None:
        super().__init__("the call was cancelled")


class _TimedOut(LocalError):
    _code = grpc.StatusCode.DEADLINE_EXCEEDED


_ERRORS = ClientErrors(timeout=_TimedOut, connection=LocalError)
own_error, connection_error = _ERRORS.blend, _ERRORS.wrap


def as_status(error: BaseException) -> Any:
    """What answers `code()` and `details()` for a call that ended with this error."""
    if isinstance(error, grpc.RpcError) and hasattr(error, "code"):
        return error
    status = LocalError(f"the call raised {type(error).__name__}")
    status._code = grpc.StatusCode.INTERNAL
    return status
