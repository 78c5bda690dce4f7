"""The transports that wrap each of a client's own. Every hop passes here: the first, redirects and authentication."""

from typing import Any, Self

from seawall._http_client.exchange import active
from seawall._http_client.httpx.exchange import HttpxExchange
from seawall._http_client.httpx.pool import chosen_pool
from seawall._http_client.options import shortest


class _Transport:
    """`pool` is this client's pool for `transport`, or None if the transport keeps its own connections."""

    def __init__(self, transport: Any, pool: Any) -> None:
        self._wrapped = transport
        self._own_pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def _wire_request(self, exchange: HttpxExchange, request: Any, *, is_async: bool) -> Any:
        wire = exchange.wire_request(request)
        if self._own_pool is None:
            exchange.trace(wire, is_async=is_async)
        return wire


class SyncTransport(_Transport):
    def handle_request(self, request: Any) -> Any:
        exchange = active.get()
        if not isinstance(exchange, HttpxExchange):
            return self._wrapped.handle_request(request)
        wire = self._wire_request(exchange, request, is_async=False)
        # These timeouts are the only bound on a transport whose sockets we cannot wrap.
        left = exchange.longest_wait()
        for phase in ("connect", "read", "write", "pool"):
            exchange.timeouts[phase] = shortest(exchange.timeouts.get(phase), left)
        with chosen_pool(self._own_pool):
            response = self._wrapped.handle_request(wire)
        exchange.progress.confirm_sent()
        return response

    def close(self) -> None:
        self._close_pool()
        self._wrapped.close()

    def __enter__(self) -> Self:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_pool()
        self._wrapped.__exit__(*exception)

    def _close_pool(self) -> None:
        if self._own_pool is not None:
            self._own_pool.close()


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        exchange = active.get()
        if not isinstance(exchange, HttpxExchange):
            return await self._wrapped.handle_async_request(request)
        wire = self._wire_request(exchange, request, is_async=True)
        with chosen_pool(self._own_pool):
            response = await self._wrapped.handle_async_request(wire)
        exchange.progress.confirm_sent()
        return response

    async def aclose(self) -> None:
        await self._close_pool()
        await self._wrapped.aclose()

    async def __aenter__(self) -> Self:
        await self._wrapped.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._close_pool()
        await self._wrapped.__aexit__(*exception)

    async def _close_pool(self) -> None:
        if self._own_pool is not None:
            await self._own_pool.aclose()
