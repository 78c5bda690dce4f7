"""What happens around each request that aiohttp sends: the wait for a connection, our headers, the connection's age."""

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

from aiohttp import (
    BaseConnector,
    ClientHandlerType,
    ClientPayloadError,
    ClientRequest,
    ClientResponse,
    ClientResponseError,
)
from aiohttp.connector import Connection
from yarl import URL

from seawall._clients.aiohttp_bodies import KeptPayload
from seawall.calls import clock
from seawall.calls.marks import leave_mark, mark_on
from seawall.http import names
from seawall.http.connections import longest_pool_wait, pool_full
from seawall.http.exchange import Exchange, active
from seawall.http.pool import Pool, retirement

_retirements: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()


def origin(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}"


async def wait_for_the_pool(request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
    """A middleware. Left to the connector, a wait for the pool would look like a server that does not answer."""
    exchange, connector, key = active.get(), request.session.connector, request.connection_key
    if exchange is not None and connector is not None and connector._available_connections(key) <= 0:
        began = clock.now()
        try:
            async with asyncio.timeout(longest_pool_wait(exchange)):
                await connector._wait_for_available_connection(key, request._traces)
        except TimeoutError:
            raise exchange.own_error(pool_full(exchange.dependency, clock.now() - began)) from None
        finally:
            exchange.pool_wait += clock.now() - began
    return await send(request)


class MarkedResponse:
    def raise_for_status(self) -> None:
        """aiohttp's error does not hold its response, so an outer layer could not see that this one gave up."""
        try:
            super().raise_for_status()  # type: ignore[misc]
        except ClientResponseError as error:
            if (mark := mark_on(self)) is not None:
                leave_mark(error, mark)
            raise


class WatchedRequest:
    async def send(self: Any, conn: Connection) -> Any:
        if (exchange := active.get()) is not None:
            _prepare(self, exchange)
            if exchange.options.enforcing:
                _limit_reuse(conn, exchange.options.pool)
            exchange.sent = True
        return await super().send(conn)  # type: ignore[misc]


def _prepare(request: ClientRequest, exchange: Exchange) -> None:
    if isinstance(request.body, KeptPayload) and not exchange.take_body():
        raise ClientPayloadError(exchange.spent_body_message())
    exchange.note_destination(request.method, destination := origin(request.url))
    if exchange.tells_timeout_to(destination):
        request.headers[names.TIMEOUT] = exchange.timeout_header()
    elif destination != exchange.origin:
        request.headers.popall(names.TIMEOUT, None)
        request.headers.popall(names.IDEMPOTENCY_KEY, None)


def _limit_reuse(conn: Connection, pool: Pool) -> None:
    protocol = conn.protocol
    assert protocol is not None
    retires_at = _retirements.get(protocol) or _retirements.setdefault(protocol, retirement(pool))
    conn.add_callback(functools.partial(_close_if_unwanted, conn._connector, protocol.force_close, pool, retires_at))


def _close_if_unwanted(connector: BaseConnector, close: Callable[[], None], pool: Pool, retires_at: float) -> None:
    surplus = isinstance(pool.max_idle, int) and sum(map(len, connector._conns.values())) >= pool.max_idle
    if surplus or clock.now() >= retires_at:
        close()
