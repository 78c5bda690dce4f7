"""One incoming RPC: its deadline, its request context, and the status and trailers that it ends with.

Sync and async.
"""

import math
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc
from grpc import StatusCode

from seawall._headers.margin import less_margin
from seawall._server.admission import Admission
from seawall._server.deadline_headers import client_timeout
from seawall._server.entry import RequestRefusal
from seawall._server.problems import LONGEST_RETRY_AFTER, degraded_names
from seawall._server.request import Request
from seawall._server.workers.discovery import grpc_pool
from seawall._util import clock
from seawall.grpc._wire import DEGRADED, NOT_PROCESSED, PUSHBACK, TIMEOUT, trailer

# A deadline travels rounded up, by up to this much.
_ROUNDING_SHARE = 0.01
# A blocking server reports "no deadline" as one that is ages away.
_NO_DEADLINE_SECONDS = 1e9

_REFUSAL_CODES = {"expired": StatusCode.DEADLINE_EXCEEDED, "client_rate_limited": StatusCode.RESOURCE_EXHAUSTED}
# Events and metrics speak of HTTP statuses. Codes that are not listed are the caller's fault.
_HTTP_STATUSES = {
    StatusCode.OK: 200,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
    **dict.fromkeys((StatusCode.UNKNOWN, StatusCode.INTERNAL, StatusCode.DATA_LOSS), 500),
}


class RpcStatus(NamedTuple):
    """`details` names a reason, and never an exception's text, which may hold hosts, queries or secrets."""

    code: StatusCode
    details: str


class Arrival(NamedTuple):
    """What is known when gRPC asks for the handler, before any wait for a thread."""

    admission: Admission
    method: str
    at: float
    handler: Any
    is_safe: bool
    is_trusted: bool


class _ThreadState(threading.local):
    """When this thread finished its last RPC. An RPC that arrived before then has waited in gRPC's queue until then.

    gRPC does not report that wait, and the time since the arrival also includes the upload of the message.
    """

    free_since = -math.inf


_worker = _ThreadState()


class IncomingRpc:
    # Set when the handler must not run, or its error is ours to answer for.
    status: RpcStatus

    def __init__(self, arrival: Arrival, context: Any, *, on_thread: bool) -> None:
        self._arrival, self._on_thread = arrival, on_thread
        self.context = context
        self.code = StatusCode.OK
        self.trailers: tuple[tuple[str, Any], ...] = tuple(getattr(context, "trailing_metadata", tuple)() or ())
        pool = grpc_pool() if on_thread else None
        request_context = arrival.admission.arrive("POST", arrival.method, self._view, context, pool=pool)
        self.request_context = request_context
        now = clock.now()
        is_shed = request_context.route_config.limiter is not None
        waited = max(0.0, _worker.free_since - arrival.at) if on_thread and is_shed else 0.0
        request_context.waited_before(waited)
        self._ends_at: float | None = None
        if (left := self._callers_time_left(now)) is not None:
            self._ends_at = now + left
            request_context.apply_client_deadline(
                left + waited if left > 0 else 0.0, obeyed=True, trusted=arrival.is_trusted
            )

    def admits(self, refusal: RequestRefusal | None) -> bool:
        if refusal is None:
            return True
        code = _REFUSAL_CODES.get(refusal.reason, StatusCode.UNAVAILABLE)
        self.status = RpcStatus(code, f"not processed: {refusal.reason}")
        milliseconds = math.ceil(1000 * min(refusal.retry_after, LONGEST_RETRY_AFTER))
        self.add_trailers((PUSHBACK, str(milliseconds)), (NOT_PROCESSED, self._arrival.method))
        _worker.free_since = clock.now()
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the handler. Swallows an error that `status` then answers for."""
        request_context, handler = self.request_context, self._arrival.handler
        with request_context:
            if self._ends_at is not None:
                # The caller's deadline covers a whole stream, while the route's timeout ends with the first message.
                request_context.bound_stream(self._ends_at)
            if handler.request_streaming and handler.response_streaming:
                # A two-way stream goes at the client's pace from the start.
                request_context.responding(200, measured=False)
            elif self._arrival.is_safe and not self._on_thread:
                request_context.cancel_when_late()
            try:
                yield
            except GeneratorExit:
                raise
            except BaseException as error:
                if not self._answers_for(error):
                    raise
            else:
                request_context.responding(_HTTP_STATUSES.get(self.code, 400))
                self.add_trailers()
            finally:
                _worker.free_since = clock.now()

    def arguments(self, request: Any) -> tuple[Any, "HandlerContext"]:
        """What the handler is called with."""
        if self._arrival.handler.request_streaming:
            request = self._messages(request) if self._on_thread else self._async_messages(request)
        return request, HandlerContext(self)

    @contextmanager
    def waiting_for_the_client(self) -> Iterator[None]:
        """Such time says nothing about the load."""
        began = self.request_context.suspend()
        try:
            yield
        finally:
            self.request_context.resume(began)

    def add_trailers(self, *own: tuple[str, str]) -> None:
        """Add to the handler's trailers what the calls that it made have to tell its caller."""
        trail, ours = self.request_context.trail, dict(own)
        if trail.retries_exhausted:
            ours[PUSHBACK] = "-1"
        if trail.degraded:
            ours[DEGRADED] = degraded_names(trail)
        if ours:
            self._set_trailers([*((name, value) for name, value in self.trailers if name not in ours), *ours.items()])

    def set_handlers_trailers(self, trailers: Any) -> None:
        """A handler that passes on another server's "not processed" has itself run, and may have had its effect."""
        self._set_trailers((name, value) for name, value in trailers or () if name != NOT_PROCESSED)

    def _set_trailers(self, trailers: Iterable[tuple[str, Any]]) -> None:
        self.trailers = tuple(trailers)
        self.context.set_trailing_metadata(self.trailers)

    def _callers_time_left(self, now: float) -> float | None:
        """A deadline in the metadata may yet be lifted. As over HTTP, it bounds a write only if callers are trusted."""
        own = self.context.time_remaining()
        limits = [less_margin(own, rounding=_ROUNDING_SHARE)] if own is not None and own < _NO_DEADLINE_SECONDS else []
        text = trailer(self.context.invocation_metadata(), TIMEOUT) if self._arrival.is_trusted else None
        if text is not None and (seconds := client_timeout(TIMEOUT, text)) is not None:
            limits.append(self._arrival.at + seconds - now)
        return min(limits, default=None)

    def _view(self, context: Any) -> Request:
        metadata = [(name, value) for name, value in context.invocation_metadata() or () if isinstance(value, str)]
        kind, _, address = unquote(context.peer()).partition(":")
        peer = address.rpartition(":")[0].strip("[]") if kind in ("ipv4", "ipv6") else None
        return Request("POST", self._arrival.method, metadata, peer, context)

    def _messages(self, messages: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.waiting_for_the_client():
                message = next(messages, grpc.aio.EOF)
            if message is grpc.aio.EOF:
                return
            yield message

    async def _async_messages(self, messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
        while True:
            with self.waiting_for_the_client():
                message = await anext(messages, grpc.aio.EOF)
            if message is grpc.aio.EOF:
                return
            yield message

    def _answers_for(self, error: BaseException) -> bool:
        if self.code is not StatusCode.OK:
            self.request_context.responding(_HTTP_STATUSES.get(self.code, 400))  # `abort` raises, and its status stands
        elif self._ends_at is not None and clock.now() >= self._ends_at:
            # gRPC cancels a late handler, and the shedder must learn that it was late.
            self.request_context.responding(504)
        failure = self.request_context.failure(error)
        if failure is None:
            self.add_trailers()
            return False
        code = StatusCode.DEADLINE_EXCEEDED if failure.status == 504 else StatusCode.UNAVAILABLE
        self.status = RpcStatus(code, failure.reason)
        self.add_trailers(*([(PUSHBACK, "-1")] if failure.retries_exhausted else []))
        return True


class HandlerContext:
    """The handler's context. All that is not about the RPC's progress goes straight to gRPC's own."""

    def __init__(self, rpc: IncomingRpc) -> None:
        self._rpc = rpc

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rpc.context, name)

    def set_code(self, code: StatusCode) -> None:
        self._rpc.code = code
        self._rpc.context.set_code(code)

    def set_trailing_metadata(self, trailing_metadata: Any) -> None:
        self._rpc.set_handlers_trailers(trailing_metadata)

    def abort(self, code: StatusCode, details: str = "", trailing_metadata: Any = ()) -> Any:
        self._rpc.code = code
        if trailing_metadata:
            self._rpc.set_handlers_trailers(trailing_metadata)
        # An async server sends the status from inside this call, so our trailers cannot wait for the handler's end.
        self._rpc.add_trailers()
        return self._rpc.context.abort(code, details)

    def abort_with_status(self, status: Any) -> Any:
        return self.abort(status.code, status.details, status.trailing_metadata)

    async def read(self) -> Any:
        with self._rpc.waiting_for_the_client():
            return await self._rpc.context.read()

    async def write(self, message: Any) -> None:
        self._rpc.request_context.sending_message()
        await self._rpc.context.write(message)
