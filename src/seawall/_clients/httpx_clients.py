"""The clients of httpx and of httpx2, which differ in little but their name. These go before theirs as bases."""

from types import ModuleType
from typing import Any, ClassVar

from seawall._clients.httpx_exchange import HttpxExchange, origin_of
from seawall._clients.httpx_pool import AsyncPool, SyncPool
from seawall._clients.httpx_streams import AsyncStream, SyncStream
from seawall.calls.client_errors import ClientErrors
from seawall.calls.dependency import Dependency
from seawall.calls.drivers import drive_async, drive_sync
from seawall.calls.errors import SeawallError
from seawall.http import names, sdks
from seawall.http.connections import Connections
from seawall.http.exchange import SWITCHING_PROTOCOLS, active
from seawall.http.options import ClientOptions, Limit, shortest
from seawall.http.pool import Pool

# The most connections, the most idle ones and their expiry, when the user has not chosen any.
_LIBRARY_LIMITS = 100, 20, 5.0


class Library:
    """httpx with httpcore, or httpx2 with httpcore2."""

    def __init__(self, httpx: ModuleType, core: ModuleType) -> None:
        self.httpx = httpx
        self.core = core
        self.errors = ClientErrors(
            timeout=httpx.ReadTimeout, connection=httpx.ConnectError, lost=httpx.ReadError, pool=httpx.PoolTimeout
        )
        self.sync_stream: type[SyncStream] = type("Stream", (SyncStream, httpx.SyncByteStream), {})
        self.async_stream: type[AsyncStream] = type("Stream", (AsyncStream, httpx.AsyncByteStream), {})


def _has_body_to_come(response: Any) -> bool:
    return not response.is_closed and response.status_code != SWITCHING_PROTOCOLS


class _Client:
    _library: ClassVar[Library]
    _pool_class: ClassVar[type[SyncPool] | type[AsyncPool]]

    def __init__(
        self,
        dependency: Dependency,
        *,
        idempotent: bool = False,
        idempotency_keys: bool = False,
        connect_timeout: Limit = "auto",
        idle_timeout: Limit = "auto",
        pool: Pool | None = None,
        **options: Any,
    ) -> None:
        if (limits := options.get("limits")) is not None:
            if pool is not None:
                raise TypeError("give pool= or limits=, not both")
            pool = _as_pool(limits.max_connections, limits.max_keepalive_connections, limits.keepalive_expiry)
        self.dependency = dependency
        self._options = ClientOptions(
            dependency, self._library.errors, idempotent, idempotency_keys, connect_timeout, idle_timeout, pool
        )
        if not self._options.enforcing:
            super().__init__(**options)
            return
        # The library's five seconds for each read would cut a longer timeout short.
        options.setdefault("timeout", None)
        super().__init__(**options)
        client: Any = self
        for transport in (client._transport, *client._mounts.values()):
            self._adopt(transport, pool)

    def _adopt(self, transport: Any, pool: Pool | None) -> None:
        core, theirs = self._library.core, getattr(transport, "_pool", None)
        if not isinstance(theirs, core.ConnectionPool | core.AsyncConnectionPool):
            return
        limits = theirs._max_connections, theirs._max_keepalive_connections, theirs._keepalive_expiry
        pool = pool or (Pool() if limits == _LIBRARY_LIMITS else _as_pool(*limits))
        theirs._keepalive_expiry = None
        transport._pool = self._pool_class(theirs, core, Connections(pool, self.dependency))

    def _redirect_headers(self, request: Any, url: Any, method: str) -> Any:
        headers = super()._redirect_headers(request, url, method)  # type: ignore[misc]
        if origin_of(url) != origin_of(request.url):
            headers.pop(names.IDEMPOTENCY_KEY, None)
        return headers


def _as_pool(most: int | None, most_idle: int | None, idle_timeout: float | None) -> Pool:
    return Pool(most, 0) if idle_timeout == 0 else Pool(most, most_idle, idle_timeout)


class SyncClient(_Client):
    _pool_class = SyncPool

    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = HttpxExchange(self._options, request, self._library.httpx)
        attempts = drive_sync(exchange, self._attempt)
        if exchange.for_sdk:
            with sdks.SdkCall(exchange, request, self._library.httpx.TimeoutException) as call:
                response = attempts(exchange, stream, options)
                call.forbid_retry(response)
        else:
            response = attempts(exchange, stream, options)
        exchange.deliver(response)
        return response

    def _attempt(self, exchange: HttpxExchange, stream: bool, options: dict[str, Any]) -> Any:
        with exchange:
            try:
                response = super().send(exchange.first_request(), stream=stream, **options)  # type: ignore[misc]
                if stream and _has_body_to_come(response):
                    self._hand_over(exchange, response)
                return exchange.end_with(response)
            except self._library.httpx.TimeoutException as error:
                if exchange.is_late and not isinstance(error, SeawallError):
                    raise exchange.attempt.timeout_error() from error
                raise

    def _hand_over(self, exchange: HttpxExchange, response: Any) -> None:
        try:
            if exchange.is_read_whole(response):
                response.read()
                return
            response.stream = body = self._library.sync_stream(response.stream, exchange, self._library.httpx)
            if exchange.may_be_retried(response):
                body.drain()
                return
            least = exchange.bytes_within_attempt(response)
            idle = max(exchange.options.idle_timeout, exchange.seconds_left() if least else 0)
            exchange.timeouts["read"] = shortest(exchange.request.extensions["timeout"].get("read"), idle)
            body.read_ahead(least)
            body.keep_slot()
        except BaseException:
            response.close()
            raise

    def _send_single_request(self, request: Any) -> Any:
        exchange = active.get()
        assert isinstance(exchange, HttpxExchange)
        wire = exchange.wire_request(request)
        # For a transport whose sockets are out of our reach, this is the only bound.
        left = exchange.longest_wait()
        for phase in ("connect", "read", "write", "pool"):
            exchange.timeouts[phase] = shortest(exchange.timeouts.get(phase), left)
        try:
            return exchange.answered(request, super()._send_single_request(wire))  # type: ignore[misc]
        except self._library.httpx.RequestError as error:
            error.request = request
            raise


class AsyncClient(_Client):
    _pool_class = AsyncPool

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = HttpxExchange(self._options, request, self._library.httpx)
        attempts = drive_async(exchange, self._attempt)
        if exchange.for_sdk:
            with sdks.SdkCall(exchange, request, self._library.httpx.TimeoutException) as call:
                response = await attempts(exchange, stream, options)
                call.forbid_retry(response)
        else:
            response = await attempts(exchange, stream, options)
        exchange.deliver(response)
        return response

    async def _attempt(self, exchange: HttpxExchange, stream: bool, options: dict[str, Any]) -> Any:
        with exchange:
            response = await super().send(exchange.first_request(), stream=stream, **options)  # type: ignore[misc]
            if stream and _has_body_to_come(response):
                await self._hand_over(exchange, response)
            return exchange.end_with(response)

    async def _hand_over(self, exchange: HttpxExchange, response: Any) -> None:
        try:
            if exchange.is_read_whole(response):
                await response.aread()
                return
            response.stream = body = self._library.async_stream(response.stream, exchange, self._library.httpx)
            if exchange.may_be_retried(response):
                await body.drain()
                return
            await body.read_ahead(exchange.bytes_within_attempt(response))
            body.keep_slot()
        except BaseException:
            await response.aclose()
            raise

    async def _send_single_request(self, request: Any) -> Any:
        exchange = active.get()
        assert isinstance(exchange, HttpxExchange)
        wire = exchange.wire_request(request)
        try:
            return exchange.answered(request, await super()._send_single_request(wire))  # type: ignore[misc]
        except self._library.httpx.RequestError as error:
            error.request = request
            raise
