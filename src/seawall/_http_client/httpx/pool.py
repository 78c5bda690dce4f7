"""A client's own connection pool, which takes the place of httpcore's inside an `HTTPTransport`.

Several clients can share a transport. So the transport gets a `PoolSwitch`, which sends each request to the pool of the
client that made it. httpcore still makes the connections, with the transport's TLS and proxy settings.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ClassVar

from seawall._http_client.connections import Connections, Pooled
from seawall._http_client.exchange import Exchange, active
from seawall._http_client.httpx import private_names
from seawall._http_client.httpx.network import BoundedBackend
from seawall._http_client.httpx.trace import Trace, start_sending

_chosen: ContextVar["_BasePool | None"] = ContextVar("seawall.httpx_pool", default=None)


@contextmanager
def chosen_pool(pool: "_BasePool | None") -> Iterator[None]:
    """Within the block, the transport that `pool` was made for sends through `pool`."""
    token = _chosen.set(pool)
    try:
        yield
    finally:
        with suppress(ValueError):  # the garbage collector closed an abandoned coroutine in another context
            _chosen.reset(token)


class PoolSwitch:
    """Stands in for a transport's httpcore pool. A plain client that shares the transport still gets that pool."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @classmethod
    def install(cls, transport: Any, core: ModuleType) -> "PoolSwitch | None":
        """The transport's switch, or None if it has no httpcore pool."""
        pool = private_names.pool_of(transport)
        if isinstance(pool, core.ConnectionPool | core.AsyncConnectionPool):
            private_names.set_pool(transport, pool := cls(pool))
        return pool if isinstance(pool, cls) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def handle_request(self, request: Any) -> Any:
        return self._pool().handle_request(request)

    def handle_async_request(self, request: Any) -> Any:
        return self._pool().handle_async_request(request)

    def _pool(self) -> Any:
        pool = _chosen.get()
        return pool if pool is not None and pool.switch is self and active.get() else self.original


class _Hop:
    """One request's way through the pool. It counts as sent from the moment that a connection has it."""

    def __init__(self, exchange: Exchange, request: Any, core: ModuleType) -> None:
        if request.url.scheme not in (b"http", b"https", b"ws", b"wss"):
            raise core.UnsupportedProtocol("The request's URL must begin with 'http://' or 'https://'.")
        self.request = request
        self.key: Hashable = request.url.scheme, request.url.host, request.url.port
        self.pool_timeout = request.extensions.get("timeout", {}).get("pool")
        self._core = core
        self._exchange = exchange
        self._trace: Trace | None = None
        exchange.progress.watch_hop()

    @property
    def half_open(self) -> Any:
        return self._trace and self._trace.half_open

    def begin(self, connection: Any, *, is_async: bool) -> None:
        self._exchange.progress.presume_sent()
        # Tracing costs time, so only a connection that has yet to connect is traced.
        if connection.is_idle():
            start_sending(self._exchange, self.request)
        elif self._trace is None:
            self._trace = Trace(self._exchange, self.request, is_async=is_async)

    def failed(self, error: BaseException) -> None:
        """Count the request as unsent, if there is proof that it failed while connecting."""
        core = self._core
        was_connecting = self._trace is not None and self._trace.connect_failure is not None
        if was_connecting or isinstance(error, core.ConnectError | core.ConnectTimeout | core.ProxyError):
            self._exchange.progress.take_back()

    def not_taken(self, connection: Any) -> None:
        """Call when the connection refused the request without processing it, before another connection is tried."""
        exchange = self._exchange
        # An HTTP/2 server can do so after some of the body was read. Only a new attempt rewinds that.
        if exchange.progress.is_sent and not exchange.body.is_in_memory and "HTTP/2" in connection.info():
            raise self._core.RemoteProtocolError("The server closed the connection during the upload.")
        exchange.progress.take_back()


class _BasePool:
    _send_method: ClassVar[str]

    def __init__(self, switch: PoolSwitch, core: ModuleType, connections: Connections) -> None:
        self.switch = switch
        self._core = core
        self._connections = connections
        self._factory = private_names.connection_factory(switch.original, self._wrap_backend)
        self._allows_http2 = private_names.allows_http2(switch.original)

    def _wrap_backend(self, backend: Any) -> Any:
        return backend

    def _is_intercepted(self) -> bool:
        """Whether a mock such as respx, or a subclass, has replaced the httpcore pool's method for sending.

        The request must then go through that method, or a test would send it to the real server.
        """
        send = getattr(self._factory, self._send_method)
        defined_in: str = getattr(send, "__globals__", {}).get("__name__", "")
        return not defined_in.startswith(f"{self._core.__name__}.")

    def _shared(self, hop: _Hop) -> Pooled | None:
        if not self._allows_http2:
            return None
        return self._connections.share(hop.key, lambda connection: connection.is_available())

    def _take(self, hop: _Hop) -> Pooled:
        return self._connections.take(hop.key, lambda: self._factory.create_connection(hop.request.url.origin))

    def _check(self, connection: Any) -> None:
        # httpcore 1 finds out here that the server has hung up.
        if connection.has_expired():
            raise self._core.ConnectionNotAvailable

    def _give_back(self, pooled: Pooled, *, intact: bool) -> None:
        connection = pooled.connection
        self._connections.give_back(pooled, reusable=intact and connection.is_idle() and not connection.is_closed())


class SyncPool(_BasePool):
    _send_method = "handle_request"

    def _wrap_backend(self, backend: Any) -> Any:
        return BoundedBackend(backend, self._core)

    def handle_request(self, request: Any) -> Any:
        exchange = active.get()
        assert exchange is not None
        if self._is_intercepted():
            Trace(exchange, request, is_async=False)
            return self._factory.handle_request(request)
        hop = _Hop(exchange, request, self._core)
        while True:
            pooled = self._shared(hop)
            if pooled is None:
                if not self._connections.reserve():
                    with self._connections.queue(hop.pool_timeout) as pause:
                        pause.block()
                pooled = self._take(hop)
            try:
                self._close_retired()
                self._check(pooled.connection)
                hop.begin(pooled.connection, is_async=False)
                response = pooled.connection.handle_request(request)
            except BaseException as error:
                hop.failed(error)
                self.release(pooled, intact=False)
                if not isinstance(error, self._core.ConnectionNotAvailable):
                    if hop.half_open is not None:
                        hop.half_open.close()
                    raise
                hop.not_taken(pooled.connection)
            else:
                response.stream = _SyncBody(response.stream, self, pooled)
                return response

    def release(self, pooled: Pooled, *, intact: bool) -> None:
        self._give_back(pooled, intact=intact)
        self._close_retired()

    def close(self) -> None:
        self._connections.retire_all(busy_too=True)
        self._close_retired()
        self._factory.close()

    def _close_retired(self) -> None:
        for connection in self._connections.to_close():
            connection.close()


class AsyncPool(_BasePool):
    _send_method = "handle_async_request"

    async def handle_async_request(self, request: Any) -> Any:
        exchange = active.get()
        assert exchange is not None
        if self._is_intercepted():
            Trace(exchange, request, is_async=True)
            return await self._factory.handle_async_request(request)
        hop = _Hop(exchange, request, self._core)
        hop.key = hop.key, asyncio.get_running_loop()
        while True:
            pooled = self._shared(hop)
            if pooled is None:
                if not self._connections.reserve():
                    with self._connections.queue(hop.pool_timeout) as pause:
                        await pause.wait()
                pooled = self._take(hop)
            try:
                if self._connections.retired:
                    await self._close_retired()
                self._check(pooled.connection)
                hop.begin(pooled.connection, is_async=True)
                response = await pooled.connection.handle_async_request(request)
            except BaseException as error:
                hop.failed(error)
                await self.release(pooled, intact=False)
                if not isinstance(error, self._core.ConnectionNotAvailable):
                    if hop.half_open is not None:
                        await hop.half_open.aclose()
                    raise
                hop.not_taken(pooled.connection)
            else:
                response.stream = _AsyncBody(response.stream, self, pooled)
                return response

    async def release(self, pooled: Pooled, *, intact: bool) -> None:
        self._give_back(pooled, intact=intact)
        if self._connections.retired:
            await self._close_retired()

    async def aclose(self) -> None:
        self._connections.retire_all(busy_too=True)
        await self._close_retired()
        await self._factory.aclose()

    async def _close_retired(self) -> None:
        for connection in self._connections.to_close():
            with suppress(RuntimeError):  # its event loop has been closed
                await connection.aclose()


class _PooledBody:
    """Holds a connection until the response is closed, or dropped."""

    def __init__(self, stream: Any, pool: Any, pooled: Pooled) -> None:
        self._stream = stream
        self._pool = pool
        self._held = [pooled]

    def __del__(self) -> None:
        if self._held:
            self._pool._give_back(self._held.pop(), intact=False)


class _SyncBody(_PooledBody):
    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = iter(self._stream)
        return chunks

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            if self._held:
                self._pool.release(self._held.pop(), intact=True)


class _AsyncBody(_PooledBody):
    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._stream)
        return chunks

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            if self._held:
                await self._pool.release(self._held.pop(), intact=True)
