"""The inbound side for ASGI: FastAPI, Starlette and the like. It only translates: `_server` decides."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from typing import Any, Unpack

from seawall._headers.names import SAFE_METHODS
from seawall._policies.shedding.shedder import Shed
from seawall._server import problems
from seawall._server.admission import Admission, AdmissionOptions, ServerStats
from seawall._server.context import RequestContext
from seawall._server.deadline_headers import DEADLINE_HEADERS, client_timeout
from seawall._server.failures import failure_of
from seawall._server.health.lifecycle import DrainFor, Lifecycle
from seawall._server.health.probes import Health
from seawall._server.request import Request, route_path
from seawall._server.routes import EXEMPT, Route
from seawall._server.workers.discovery import AnyioPools
from seawall._server.wrapped_app import free_streams_from_deadline, note_root_path, own_root_path
from seawall._util.pauses import running_loop

__all__ = ["EXEMPT", "Middleware", "Request", "Route", "Shed"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_DEADLINE_HEADERS = {name.encode(): name for name in DEADLINE_HEADERS}
_BODY_HEADERS = (b"content-length", b"transfer-encoding")
_WATCHED_HEADERS = frozenset((*_DEADLINE_HEADERS, *_BODY_HEADERS))


class Middleware:
    """Gives each request `timeout` seconds, sheds load, limits clients, answers probes, and turns a dependency's
    failure into 502, 503 or 504. Use it through `app.add_middleware(Middleware, ...)`, or as `Middleware(app, ...)`.
    """

    def __init__(
        self,
        app: App,
        *,
        health: Health | None = None,
        drain_for: DrainFor = "auto",
        mark_started: bool = True,
        **options: Unpack[AdmissionOptions],
    ) -> None:
        self.app = app
        # None until the first request, by when the application has all its middlewares.
        self._root_path: str | None = None
        self._admission = Admission(**options)
        self._pools = AnyioPools()
        self._lifecycle = None if health is None else Lifecycle(health, drain_for, mark_started)

    def stats(self) -> ServerStats:
        return self._admission.stats()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        loop, lifecycle = running_loop(), self._lifecycle
        if scope["type"] != "http":
            if scope["type"] == "lifespan" and lifecycle is not None:
                receive, send = _following_lifespan(lifecycle, receive, send)
            return await self.app(scope, receive, send)
        if self._root_path is None:
            self._root_path = own_root_path(self.app)
            free_streams_from_deadline(self.app)
        if self._root_path:
            note_root_path(scope, self._root_path)
        method, path = scope["method"], route_path(scope) if scope.get("root_path") else scope["path"]
        if lifecycle is not None:
            if lifecycle.is_probe(method, path):
                report = await lifecycle.health.aprobe(path)
                return await _answer(scope, send, problems.probe_answer(report, _view(scope)))
            if lifecycle.health.is_draining and scope.get("http_version") == "1.1":
                send = _closing_connection(send)
        safe, asked = method in SAFE_METHODS, None
        has_body = not safe
        for name, value in scope["headers"]:
            if name in _WATCHED_HEADERS:
                if name in _BODY_HEADERS:
                    has_body = value != b"0"
                else:
                    asked = client_timeout(_DEADLINE_HEADERS[name], value.decode("latin-1"), asked)
        request_context = self._admission.arrive(
            method, path, _view, scope, safe=safe, client_timeout=asked, pool=self._pools.of(loop)
        )
        if (refusal := await request_context.aadmit()) is not None:
            return await _answer(scope, send, problems.refusal_answer(refusal, request_context))
        cycle = _RequestCycle(request_context, scope, receive, send)
        with request_context:
            try:
                if safe:
                    request_context.cancel_when_late(cycle.answer_late)
                await self.app(scope, cycle.receive if has_body else receive, cycle.send)
            except BaseException as error:
                if cycle.late_answer is not None:
                    request_context.responding()
                    if request_context.was_cancelled(error) or failure_of(error) is not None:
                        return
                if cycle.started and not request_context.was_cancelled(error):
                    raise
                if (failure := request_context.failure(error)) is None:
                    if isinstance(error, Exception):
                        await cycle.flush()
                    raise
                if not cycle.started:
                    await _answer(scope, send, problems.failure_answer(failure))
            else:
                if cycle.held:
                    await cycle.flush()
            finally:
                if cycle.late_answer is not None:
                    await cycle.late_answer


class _RequestCycle:
    """Stands between the handler and the server for one request."""

    __slots__ = ("_receive", "_request_context", "_scope", "_send", "_uploading", "held", "late_answer", "started")

    def __init__(self, request_context: RequestContext, scope: Message, receive: Receive, send: Send) -> None:
        self._request_context, self._scope = request_context, scope
        self._receive, self._send = receive, send
        self.late_answer: asyncio.Task[None] | None = None
        self._uploading = True
        self.started = False
        self.held: Sequence[Message] = ()

    async def receive(self) -> Message:
        if not self._uploading:
            return await self._receive()
        began = self._request_context.suspend()
        try:
            message = await self._receive()
        finally:
            self._request_context.resume(began)
        self._uploading = message.get("more_body", False)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        """A plain function that hands back the server's own coroutine, which spares two more for every request."""
        if self.started:
            return self._send(message)
        if message["type"] != "http.response.start":
            return self._hold(message) if self.held else self._send(message)
        request_context, status = self._request_context, message["status"]
        request_context.responding(status)
        trail = request_context.trail
        if trail.retries_exhausted or trail.degraded or request_context.decision is not None:
            message = {
                **message,
                "headers": _with_call_headers(status, list(message.get("headers", ())), request_context),
            }
        # Starlette sends its own 500 while it handles an error, and raises that error only afterwards.
        if status == 500 and (error := sys.exception()) is not None and failure_of(error) is not None:
            return self._hold(message)
        self.started = True
        return self._send(message)

    def answer_late(self) -> None:
        """The handler runs on past its deadline, on a thread. Its caller hears so now, and nothing of it later."""
        # The server closes the connection if the handler then raises, so no other request may be on it.
        send = _closing_connection(self._send) if self._scope.get("http_version") == "1.1" else self._send
        answer = problems.failure_answer(self._request_context.late_failure())
        self.late_answer = asyncio.create_task(_answer(self._scope, send, answer))
        self._send, self.started = self._drop, True

    async def _drop(self, message: Message) -> None:
        self._request_context.cancel_now()
        await asyncio.sleep(0)

    async def _hold(self, message: Message) -> None:
        self.held = [*self.held, message]
        if message.get("more_body"):
            await self.flush()

    async def flush(self) -> None:
        held, self.held, self.started = self.held, (), self.started or bool(self.held)
        for message in held:
            await self._send(message)


def _following_lifespan(lifecycle: Lifecycle, receive: Receive, send: Send) -> tuple[Receive, Send]:
    async def receive_event() -> Message:
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            lifecycle.health.drain()
        return message

    async def send_event(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            lifecycle.started()
        await send(message)

    lifecycle.watch_for_sigterm()
    return receive_event, send_event


def _closing_connection(send: Send) -> Send:
    """A client that keeps its connection would keep coming to an instance that is about to stop."""

    async def send_last(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
        await send(message)

    return send_last


def _view(scope: Message) -> Request:
    peer = client[0] if (client := scope.get("client")) else None
    return Request(scope["method"], route_path(scope), _decoded(scope["headers"]), peer, scope)


def _with_call_headers(
    status: int, headers: list[tuple[bytes, bytes]], request_context: RequestContext
) -> list[tuple[bytes, bytes]]:
    if (
        request_context.trail.retries_exhausted
        or request_context.trail.degraded
        or b"ratelimit" in [name.lower() for name, _ in headers]
    ):
        return _encoded(
            problems.with_call_headers(status, _decoded(headers), request_context.trail, request_context.decision)
        )
    # Only the quota is added, as to every response under a rate limit, so the rest need not be decoded.
    return headers + _encoded(problems.quota_headers(request_context.decision))


def _decoded(headers: Iterable[tuple[bytes, bytes]]) -> list[problems.Header]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _encoded(headers: Iterable[problems.Header]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


async def _answer(scope: Message, send: Send, answer: problems.Answer) -> None:
    await send({"type": "http.response.start", "status": answer.status, "headers": _encoded(answer.headers)})
    await send({"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else answer.body})
