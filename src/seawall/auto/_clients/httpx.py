"""httpx and httpx2, and so OpenAI, Anthropic and LangChain. The patch is on their network transports."""

from asyncio import _get_running_loop
from collections.abc import AsyncIterator
from functools import partial
from types import ModuleType
from typing import Any

from seawall._calls.classify.client_errors import ClientErrors
from seawall.auto import _patching
from seawall.auto._calls.async_bodies import read_in_time
from seawall.auto._calls.call import HostCall, HttpCall
from seawall.auto._calls.endpoints import new_http_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function


def patch(httpx: ModuleType) -> None:
    errors = ClientErrors(timeout=httpx.ReadTimeout, connection=httpx.ConnectError)
    body_class = type("BoundedBody", (_BoundedBody, httpx.AsyncByteStream), {})
    _patching.wrap(httpx.HTTPTransport, "handle_request", partial(_protected, errors))
    _patching.wrap(httpx.AsyncHTTPTransport, "handle_async_request", partial(_protected_async, errors, body_class))


def _call_for(request: Any, errors: ClientErrors) -> HttpCall:
    url = request.url
    # The client adds the request to each error that leaves a transport.
    call = new_http_call(HttpCall, request.method, url.host, url.port, url.raw_path.decode("ascii"), errors.blend)
    if call.idle_timeout is not None and request.extensions.get("timeout", {}).get("read") is not None:
        call.leave_waiting_to_client()
    return call


def _protected(errors: ClientErrors, original: Function) -> Function:
    def send(call: HostCall, transport: Any, request: Any) -> Any:
        # The wait for a free connection is on no socket.
        extensions, left = request.extensions, call.seconds_left()
        timeouts = extensions.get("timeout", {})
        if left is None or (timeouts.get("pool") is not None and timeouts["pool"] <= left):
            return original(transport, request)
        request.extensions = {**extensions, "timeout": {**timeouts, "pool": max(left, 0.0)}}
        try:
            return original(transport, request)
        finally:
            request.extensions = extensions

    def handle_request(transport: Any, request: Any) -> Any:
        if is_exempt():
            return original(transport, request)
        call = _call_for(request, errors)
        return call.run(send, (call, transport, request), {})

    return handle_request


def _protected_async(errors: ClientErrors, body_class: type, original: Function) -> Function:
    async def handle_async_request(transport: Any, request: Any) -> Any:
        # Under trio there is no asyncio loop.
        if is_exempt() or _get_running_loop() is None:
            return await original(transport, request)
        call = _call_for(request, errors)
        if call.idle_timeout is not None:
            call.leave_upload_to_client(request.headers)
        response = await call.arun(original, (transport, request), {})
        if not call.is_never_refused:
            response.stream = body_class(call, response.stream)
        return response

    return handle_async_request


class _BoundedBody:
    def __init__(self, call: HostCall, stream: Any) -> None:
        self._call, self._stream = call, stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            while (chunk := await read_in_time(self._call, anext(chunks, None))) is not None:
                yield chunk
        finally:
            if hasattr(chunks, "aclose"):
                await chunks.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()
