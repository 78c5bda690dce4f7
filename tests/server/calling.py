"""Calls an ASGI application as a server would, without a socket, so that it can run in virtual time."""

import asyncio
import json
from dataclasses import dataclass, field

from seawall._util import clock


@dataclass
class Reply:
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    seconds: float = 0.0

    @property
    def json(self):
        return json.loads(self.body)


async def call(app, path="/", method="GET", headers=None, upload_takes=0.0, **scope):
    reply, began, unread = Reply(), clock.now(), True

    async def receive():
        nonlocal unread
        if not unread:
            await asyncio.Event().wait()
        unread = False
        await asyncio.sleep(upload_takes)
        return {"type": "http.request", "body": b"{}"}

    async def send(message):
        if message["type"] == "http.response.start":
            assert reply.status is None, "a second response"
            reply.status, reply.seconds = message["status"], clock.now() - began
            reply.headers = {name.decode(): value.decode() for name, value in message["headers"]}
            assert len(reply.headers) == len(message["headers"]), "a repeated header"
        else:
            reply.body += message.get("body", b"")

    pairs = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
    request = {"type": "http", "method": method, "path": path, "headers": pairs, "query_string": b""}
    await app({**request, "http_version": "1.1", "client": ("203.0.113.5", 1), **scope}, receive, send)
    return reply


def serving(work):
    """An application that awaits `work(scope)` and says 200."""

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            await receive()
        await work(scope)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    return app


async def offer(app, times, **request):
    """One call at each of the times, counted from now."""
    start, calls = clock.now(), []
    for at in times:
        await asyncio.sleep(start + at - clock.now())
        calls.append(asyncio.create_task(call(app, **request)))
    return await asyncio.gather(*calls)
