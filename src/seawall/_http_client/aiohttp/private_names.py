"""All the private names of aiohttp that Seawall uses, checked when this module is imported.

Each is here because no public hook does the job:

- Every verb calls `_request`, and a middleware cannot retry around redirects or the body.
- `TraceConfig` reports the wait for a connection, but aiohttp counts that wait against the connect timeout.
- `sock_read` cannot tell a stream's idle timeout from the wait for its headers.
"""

import inspect
import weakref
from collections.abc import Awaitable
from typing import Any

import aiohttp
from aiohttp import BaseConnector, ClientRequest, ClientResponse, StreamReader, payload
from aiohttp.typedefs import StrOrURL
from yarl import URL

from seawall._util.version_checks import require, unsupported


def _require_attributes(owner: type, *names: str) -> None:
    """These objects cannot be made without an event loop, so look for the names that the constructor sets."""
    known = inspect.unwrap(vars(owner)["__init__"]).__code__.co_names
    if missing := [name for name in names if name not in known]:
        raise unsupported("aiohttp", ", ".join(f"{owner.__name__}.{name}" for name in missing))


require("aiohttp", aiohttp.ClientSession, "_request", "_build_url", "_prepare_headers")
require("aiohttp", BaseConnector, "_available_connections", "_wait_for_available_connection")
require("aiohttp", ClientResponse, "_response_eof")
require("aiohttp", StreamReader, "_wait", "_eof_callbacks")
require("aiohttp", payload.BytesPayload(b""), "_value")
_require_attributes(BaseConnector, "_acquired", "_waiters", "_conns")
_require_attributes(ClientRequest, "_traces")
if missing := sorted({"_connector", "_middlewares", "_retry_connection"} - aiohttp.ClientSession.ATTRS):
    raise unsupported("aiohttp", ", ".join(f"ClientSession.{name}" for name in missing))


class _Subclassable:
    """aiohttp warns of subclasses. Ours keeps `isinstance` true, for the libraries that are handed a session."""

    def __init_subclass__(cls) -> None:
        pass


class HookedSession(_Subclassable, aiohttp.ClientSession):
    """Hands every request to `_protect`, which sends it with `_send_unprotected`."""

    _connector = None  # `__del__` looks at it, even if the constructor refused a setting.

    async def _request(self, method: str, str_or_url: StrOrURL, **options: Any) -> ClientResponse:
        try:
            url = self._build_url(str_or_url)
        except ValueError as error:
            raise aiohttp.InvalidUrlClientError(str_or_url) from error
        options["headers"] = self._prepare_headers(options.get("headers"))
        if options.get("middlewares") is None:
            options["middlewares"] = self._middlewares or ()
        return await self._protect(method.upper(), url, options)

    async def _protect(self, method: str, url: URL, options: dict[str, Any]) -> ClientResponse:
        """`url` is absolute, and `options` holds the headers and middlewares that apply, the session's included."""
        raise NotImplementedError

    def _send_unprotected(self, method: str, url: URL, options: dict[str, Any]) -> Awaitable[ClientResponse]:
        return super()._request(method, url, **options)

    def _json_body(self, value: object) -> str | bytes:
        serialize = getattr(self, "_json_serialize_bytes", None) or self.json_serialize  # The first is new in 3.14.
        return serialize(value)


def stop_own_retries(session: aiohttp.ClientSession) -> None:
    """aiohttp repeats a dropped request by itself, out of sight of the budget and the breaker."""
    session._retry_connection = False


def connections_in_use(connector: BaseConnector) -> int:
    return len(connector._acquired)


def idle_connections(connector: BaseConnector) -> int:
    return sum(map(len, connector._conns.values()))


def waiting_requests(connector: BaseConnector) -> int:
    return sum(map(len, connector._waiters.copy().values()))


def is_full(connector: BaseConnector, request: ClientRequest) -> bool:
    return connector._available_connections(request.connection_key) <= 0


async def wait_for_room(connector: BaseConnector, request: ClientRequest) -> None:
    await connector._wait_for_available_connection(request.connection_key, request._traces)


def source_of(part: payload.Payload) -> Any:
    """The bytes or the file that a payload sends."""
    return part._value


def replace_source(part: payload.Payload, source: object) -> None:
    part._value = source


class SelfClosingPayload(payload.Payload):
    """A payload for which aiohttp expects no call of `close`."""

    _autoclose = True


def let_be_collected(response: ClientResponse) -> None:
    """The socket refers to a response through its callback for the body's end. Make that reference weak."""
    reader, at_eof = response.content, weakref.WeakMethod(response._response_eof)
    reader._eof_callbacks[:] = [call for call in reader._eof_callbacks if call != at_eof()]
    reader.on_eof(lambda: call() if (call := at_eof()) else None)


class HookedReader(StreamReader):
    """Passes each wait for more of a body through `_bounded_wait`."""

    async def _wait(self, func_name: str) -> None:
        await self._bounded_wait(super()._wait(func_name))

    async def _bounded_wait(self, wait: Awaitable[None]) -> None:
        raise NotImplementedError
