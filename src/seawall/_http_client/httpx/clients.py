"""The base classes of the httpx and httpx2 clients, which differ only in the library that they are mixed with.

`send` is the retry loop. Each attempt runs the library's own `send`, whose hops pass through `transports.py`.
"""

from types import ModuleType
from typing import Any, ClassVar

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_async, execute_sync
from seawall._http_client import sdks
from seawall._http_client.exchange import SWITCHING_PROTOCOLS
from seawall._http_client.httpx import private_names
from seawall._http_client.httpx.client_setup import as_pool, setup_for
from seawall._http_client.httpx.exchange import HttpxExchange
from seawall._http_client.httpx.pool import AsyncPool, SyncPool
from seawall._http_client.httpx.streams import AsyncStream, SyncStream
from seawall._http_client.httpx.transports import AsyncTransport, SyncTransport
from seawall._http_client.options import ClientOptions, TimeoutSetting, shortest
from seawall._http_client.pool import Pool


class HttpxLibrary:
    """httpx with httpcore, or httpx2 with httpcore2."""

    def __init__(self, httpx: ModuleType, core: ModuleType) -> None:
        private_names.check(httpx, core)
        self.httpx = httpx
        self.core = core
        self.errors = ClientErrors(
            timeout=httpx.ReadTimeout, connection=httpx.ConnectError, lost=httpx.ReadError, pool=httpx.PoolTimeout
        )
        self.sync_stream: type[SyncStream] = type("Stream", (SyncStream, httpx.SyncByteStream), {})
        self.async_stream: type[AsyncStream] = type("Stream", (AsyncStream, httpx.AsyncByteStream), {})
        self.transports = {
            SyncPool: type("Transport", (SyncTransport, httpx.BaseTransport), {}),
            AsyncPool: type("Transport", (AsyncTransport, httpx.AsyncBaseTransport), {}),
        }


def _has_body_to_come(response: Any) -> bool:
    return not response.is_closed and response.status_code != SWITCHING_PROTOCOLS


class _Client:
    _library: ClassVar[HttpxLibrary]
    _pool_class: ClassVar[type[SyncPool] | type[AsyncPool]]

    def __init__(
        self,
        dependency: Dependency,
        *,
        idempotent: bool = False,
        idempotency_keys: bool = False,
        connect_timeout: TimeoutSetting = "auto",
        idle_timeout: TimeoutSetting = "auto",
        pool: Pool | None = None,
        **options: Any,
    ) -> None:
        if (limits := options.get("limits")) is not None:
            if pool is not None:
                raise TypeError("give pool= or limits=, not both")
            pool = as_pool(limits.max_connections, limits.max_keepalive_connections, limits.keepalive_expiry)
        self.dependency = dependency
        errors, core = self._library.errors, self._library.core
        self._setup = setup = setup_for(
            ClientOptions(dependency, errors, idempotent, idempotency_keys, connect_timeout, idle_timeout, pool)
        )
        super().__init__(**setup.client_arguments(options))
        wrapper = self._library.transports[self._pool_class]
        private_names.wrap_transports(
            self, lambda transport: wrapper(transport, setup.pool_for(transport, self._pool_class, core, pool))
        )


class SyncClient(_Client):
    _pool_class = SyncPool

    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = self._setup.exchange_type(self._setup.options, request, self._library.httpx)
        attempts = execute_sync(exchange, self._attempt)
        if exchange.for_sdk:
            with sdks.SdkCall(exchange, request, self._library.httpx.TimeoutException) as call:
                response = attempts(exchange, stream, options)
                call.forbid_retry(response)
        else:
            response = attempts(exchange, stream, options)
        exchange.note_final_response(response)
        return response

    def _attempt(self, exchange: HttpxExchange, stream: bool, options: dict[str, Any]) -> Any:
        with exchange:
            try:
                response = super().send(exchange.first_request(), stream=stream, **options)  # type: ignore[misc]
                if stream and _has_body_to_come(response):
                    self._prepare_stream(exchange, response)
                return exchange.end_with(response)
            except self._library.httpx.TimeoutException as error:
                if exchange.progress.is_late and not isinstance(error, SeawallError):
                    raise exchange.attempt.timeout_error() from error
                raise

    def _prepare_stream(self, exchange: HttpxExchange, response: Any) -> None:
        try:
            if exchange.is_read_whole(response):
                response.read()
                return
            response.stream = body = self._library.sync_stream(response.stream, exchange, self._library.httpx)
            if exchange.may_be_retried(response):
                body.drain()
                return
            least = exchange.bytes_within_attempt(response)
            idle = max(exchange.options.idle_timeout, exchange.progress.seconds_left() if least else 0)
            exchange.timeouts["read"] = shortest(exchange.request.extensions.get("timeout", {}).get("read"), idle)
            body.read_ahead(least)
            body.keep_slot()
        except BaseException:
            response.close()
            raise


class AsyncClient(_Client):
    _pool_class = AsyncPool

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = self._setup.exchange_type(self._setup.options, request, self._library.httpx)
        exchange.allow_hedging(is_streamed=stream)
        attempts = execute_async(exchange, self._attempt)
        if exchange.for_sdk:
            with sdks.SdkCall(exchange, request, self._library.httpx.TimeoutException) as call:
                response = await attempts(exchange, stream, options)
                call.forbid_retry(response)
        else:
            response = await attempts(exchange, stream, options)
        exchange.note_final_response(response)
        return response

    async def _attempt(self, exchange: HttpxExchange, stream: bool, options: dict[str, Any]) -> Any:
        with exchange:
            response = await super().send(exchange.first_request(), stream=stream, **options)  # type: ignore[misc]
            if stream and _has_body_to_come(response):
                await self._prepare_stream(exchange, response)
            return exchange.end_with(response)

    async def _prepare_stream(self, exchange: HttpxExchange, response: Any) -> None:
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
