"""Every private name of httpx and httpcore (or httpx2 and httpcore2) that Seawall uses. `check` runs at import.

No public hook reaches the transports that a client builds for itself, a transport's pool, or the file behind a body.
A transport of our own would need none of the first two, but it would bypass vcrpy and pytest-httpx, which patch
`HTTPTransport`, and so send real requests from users' tests.
"""

import copy
import io
import ssl
from collections.abc import Callable
from types import ModuleType
from typing import Any

from seawall._util.version_checks import require

_LIMITS = "_max_connections", "_max_keepalive_connections", "_keepalive_expiry"


def check(httpx: ModuleType, core: ModuleType) -> None:
    """Raise `UnsupportedVersion` if a name that this file uses is missing. It opens no connection."""
    name = httpx.__name__
    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the system's take long to load
    for make_client, make_transport in (
        (httpx.Client, httpx.HTTPTransport),
        (httpx.AsyncClient, httpx.AsyncHTTPTransport),
    ):
        transport = make_transport(verify=no_certificates, trust_env=False)
        require(name, make_client(transport=transport, trust_env=False), "_transport", "_mounts")
        require(name, transport, "_pool")
        require(core.__name__, transport._pool, *_LIMITS, "_http2", "_retries", "_network_backend")
    require(name, httpx, "_content", "_multipart")
    require(name, httpx._content, "IteratorByteStream")
    require(name, httpx._multipart, "MultipartStream")
    require(name, httpx._content.IteratorByteStream(io.BytesIO()), "_stream", "_is_stream_consumed")


def wrap_transports(client: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace each of a client's transports, including those for the environment's proxies, with `wrap(transport)`."""
    client._transport = wrap(client._transport)
    client._mounts = {
        pattern: None if mounted is None else wrap(mounted) for pattern, mounted in client._mounts.items()
    }


def pool_of(transport: Any) -> Any:
    """The httpcore pool of an `HTTPTransport`. Other transports give None, or an attribute of their own."""
    return getattr(transport, "_pool", None)


def set_pool(transport: Any, pool: object) -> None:
    transport._pool = pool


def limits_of(pool: Any) -> tuple[Any, ...]:
    """The most connections, the most idle connections, and the seconds that one may be idle."""
    return tuple(getattr(pool, name) for name in _LIMITS)


def allows_http2(pool: Any) -> bool:
    return bool(pool._http2)


def connection_factory(pool: Any, wrap_backend: Callable[[Any], Any]) -> Any:
    """A copy of `pool` with its TLS and proxy settings, whose connections neither retry nor expire by themselves."""
    factory = copy.copy(pool)
    factory._retries, factory._keepalive_expiry = 0, None
    factory._network_backend = wrap_backend(pool._network_backend)
    return factory


def form_fields(stream: Any, httpx: ModuleType) -> list[Any]:
    """The fields of a multipart body. Any other body has none."""
    return stream.fields if isinstance(stream, httpx._multipart.MultipartStream) else []


def body_sources(stream: Any, httpx: ModuleType) -> list[object]:
    """The files and iterators from which a request's body is read."""
    if isinstance(stream, httpx.ByteStream):
        return []
    if isinstance(stream, httpx._multipart.MultipartStream):
        return [getattr(field, "file", None) for field in stream.fields]
    return [stream._stream if isinstance(stream, httpx._content.IteratorByteStream) else stream]


def allow_rereading(stream: Any) -> None:
    """Let httpx read a body again, once its file has been rewound."""
    if getattr(stream, "_is_stream_consumed", False) and hasattr(stream._stream, "seek"):
        stream._is_stream_consumed = False
