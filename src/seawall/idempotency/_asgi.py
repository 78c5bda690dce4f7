"""Idempotency keys for ASGI. It only translates; `durable/_idempotency` decides."""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from typing import Any, Unpack

from seawall._server.failures import failure_of
from seawall._server.problems import Answer, Header
from seawall._server.request import Request, route_path
from seawall._server.wrapped_app import note_root_path, own_root_path
from seawall.durable._idempotency.keys import KeyOptions, Keys
from seawall.durable._idempotency.lease import STORE_WAIT, Lease, Recorder, Storing, current_lease

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# With these, a part of the response would not pass through here.
_BYPASSES = frozenset({"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"})


class ASGIMiddleware:
    """`app.add_middleware(ASGIMiddleware, store=store, scope=...)`. The options are those of `Keys`."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]], **options: Unpack[KeyOptions]) -> None:
        self.app = app
        self._keys = Keys(**options)
        self._root_path = own_root_path(app)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (request := self._request_to_guard(scope)) is None:
            return await self.app(scope, receive, send)
        keys = self._keys
        caller = keys.scope(request)
        lease = keys.screen(request, await caller if inspect.isawaitable(caller) else caller)
        if isinstance(lease, Answer):
            return await _send_whole(send, lease)
        if isinstance(body := await self._read(receive), Answer):
            return await _send_whole(send, body)
        query, mount = scope.get("query_string", b"").decode("latin-1"), scope.get("root_path", "").rstrip("/")
        if answer := await keys.abegin(lease, request, query, body, mount):
            return await _send_whole(send, answer)
        if _BYPASSES.intersection(extensions := scope.get("extensions") or {}):
            scope = {**scope, "extensions": {name: extensions[name] for name in extensions.keys() - _BYPASSES}}
        run = _HandlerRun(lease, Recorder(lease), body, receive, send)
        lease.watch_tasks(asyncio.get_running_loop(), asyncio.current_task())
        try:
            with lease:
                await self.app(scope, run.receive, run.send)
        except BaseException as error:
            storing = run.recorder.end(error)
            if isinstance(error, Exception):
                await run.finish(storing)
            else:
                run.abandon()
            if not lease.is_refusal(error):
                raise
        await run.finish(run.recorder.end())
        await run.refuse()

    def _request_to_guard(self, scope: Message) -> Request | None:
        if self._root_path:
            note_root_path(scope, self._root_path)
        path = route_path(scope)
        has_key = any(name.lower() == b"idempotency-key" for name, _ in scope["headers"])
        if not self._keys.applies_to(scope["method"], path, has_key=has_key):
            return None
        return Request(scope["method"], path, _as_text(scope["headers"]), (scope.get("client") or [None])[0], scope)

    async def _read(self, receive: Receive) -> bytes | Answer:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._keys.max_request_bytes:
                return self._keys.refuse("request_too_large")
            if not message.get("more_body"):
                return bytes(body)
        return self._keys.refuse("request_incomplete")


class _HandlerRun:
    """One run of the handler. It is told late that its client has left, so that a retry can get its response."""

    def __init__(self, lease: Lease, recorder: Recorder, body: bytes, receive: Receive, send: Send) -> None:
        self._lease, self.recorder, self._receive, self._send = lease, recorder, receive, send
        self._unread: bytes | None = body
        self._held: list[Message] = []
        self._started = self._left = False
        self._unwanted = asyncio.Event()
        self._late_sender: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body, "more_body": False}
        if not self._left and (message := await self._receive())["type"] != "http.disconnect":
            return message
        self._left = True
        if seconds := self.recorder.client_left():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._unwanted.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._lease.refusal is not None and not self._started:
            return
        recorder = self.recorder
        self._held.append(message)
        if message["type"] == "http.response.start":
            # Starlette sends a 500 while it handles an error, which Seawall's middleware further out will replace.
            if message["status"] == 500 and (error := sys.exception()) is not None and failure_of(error) is not None:
                await _stored(recorder.end(error))
            headers = recorder.start(message["status"], _as_text(message.get("headers", ())))
            self._held[-1] = {**message, "headers": _as_bytes(headers)}
            if recorder.length == 0:  # there is no body, so hold the headers back until the response is stored
                return
        elif message["type"] == "http.response.body":
            storing = recorder.add(message.get("body", b""), last=not message.get("more_body"))
            if storing is not None and self._lease.awaits_tasks:
                self._send_later(storing)
            else:
                await _stored(storing)
        if self._late_sender is None or self._late_sender.done():
            await self._flush()

    async def finish(self, storing: Storing | None) -> None:
        if self._late_sender is not None:
            await self._late_sender
        await _stored(storing)

    def abandon(self) -> None:
        if self._late_sender is not None:
            self._late_sender.cancel()

    async def refuse(self) -> None:
        if self._lease.refusal is not None and not self._started:
            await _send_whole(self._send, self._lease.refusal)

    def _send_later(self, storing: Storing) -> None:
        """The lease waits for the handler's tasks. Those that carry the response cannot end until `send` returns."""

        async def send_once_stored() -> None:
            await _stored(storing)
            while self._held:
                await self._flush()

        context = contextvars.copy_context()
        context.run(current_lease.set, None)
        self._late_sender = asyncio.create_task(send_once_stored(), context=context)

    async def _flush(self) -> None:
        held, self._held = self._held, []
        try:
            for message in held:
                self._started |= message["type"] == "http.response.start"
                await self._send(message)
        except OSError:
            self._left = True
            if not (self.recorder.ended or self.recorder.client_left()):
                raise
        if self._left and not self.recorder.client_left():
            self._unwanted.set()


async def _stored(storing: Storing | None) -> None:
    if storing is not None:
        await storing.wait(STORE_WAIT)


def _as_text(headers: Iterable[tuple[bytes, bytes]]) -> list[Header]:
    return [(str(name, "latin-1"), str(value, "latin-1")) for name, value in headers]


def _as_bytes(headers: Iterable[Header]) -> list[tuple[bytes, bytes]]:
    return [(bytes(name, "latin-1"), bytes(value, "latin-1")) for name, value in headers]


async def _send_whole(send: Send, answer: Answer) -> None:
    with suppress(OSError):  # the client has left
        await send({"type": "http.response.start", "status": answer.status, "headers": _as_bytes(answer.headers)})
        await send({"type": "http.response.body", "body": answer.body})
