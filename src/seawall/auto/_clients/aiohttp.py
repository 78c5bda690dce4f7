"""aiohttp's client. Each request gets one more middleware, innermost, and each wait for its body is bounded."""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

from seawall._calls.classify.client_errors import ClientErrors
from seawall.auto import _patching, _private_names
from seawall.auto._calls.async_bodies import wait_in_time
from seawall.auto._calls.call import HostCall, HttpCall
from seawall.auto._calls.endpoints import new_http_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

# By the id of a response's stream, which takes neither attributes nor weak references. An entry ends with its response.
_calls: dict[int, HostCall] = {}


def patch(aiohttp: ModuleType) -> None:
    request_method = _private_names.aiohttp_request_method(aiohttp)
    wait_method = _private_names.aiohttp_wait_method(aiohttp)
    errors = ClientErrors(timeout=aiohttp.ServerTimeoutError, connection=aiohttp.ClientConnectionError)

    async def middleware(session: Any, timeout: Any, request: Any, send: Function) -> Any:
        if is_exempt():
            return await send(request)
        url = request.url
        call = new_http_call(
            HttpCall, request.method, url.raw_host or "", url.explicit_port, url.raw_path_qs, errors.blend
        )
        if call.idle_timeout is not None:
            call.leave_upload_to_client(request.headers)
            if _has_own_timeout(aiohttp, session, timeout):
                call.leave_waiting_to_client()
        response = await call.arun(send, (request,), {})
        if not call.is_never_refused and not response.content.is_eof():
            _calls[id(response.content)] = call
            weakref.finalize(response, _calls.pop, id(response.content), None)
        return response

    _patching.wrap(aiohttp.ClientSession, request_method, partial(_with_middleware, middleware))
    _patching.wrap(aiohttp.StreamReader, wait_method, _bounded_wait)


def _with_middleware(middleware: Function, original: Function) -> Function:
    def request(session: Any, *arguments: Any, middlewares: Any = None, **keywords: Any) -> Any:
        # A request's own middlewares replace the session's.
        theirs = _private_names.aiohttp_middlewares(session) if middlewares is None else middlewares
        ours = partial(middleware, session, keywords.get("timeout"))
        return original(session, *arguments, middlewares=(*(theirs or ()), ours), **keywords)

    return request


def _has_own_timeout(aiohttp: ModuleType, session: Any, timeout: Any) -> bool:
    """`timeout` is the request's, and may be a number. A session that was given none still has aiohttp's default."""
    if isinstance(timeout, int | float):
        return timeout > 0
    limits = timeout if isinstance(timeout, aiohttp.ClientTimeout) else session.timeout
    return bool(limits.total or limits.sock_read)


def _bounded_wait(original: Function) -> Function:
    def wait(stream: Any, *arguments: Any) -> Any:
        call = _calls.get(id(stream))
        return original(stream, *arguments) if call is None else wait_in_time(call, original(stream, *arguments))

    return wait
