"""What happens around each request that aiohttp sends: the wait for a connection, our headers, the connection's age.

The session puts `before_their_middlewares` and `send_hop` around the caller's middlewares. A hop counts as sent once
aiohttp has it, and only an error that came out of the connector takes that back. So if a hook here is never called, a
write may lose a retry, and is never repeated.
"""

import asyncio
import functools
import traceback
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
    ConnectionTimeoutError,
)
from aiohttp.connector import Connection
from yarl import URL

from seawall._calls.classify.retry_info import attach_retry_info, retry_info_of
from seawall._calls.classify.verdicts import Verdict
from seawall._headers import names
from seawall._http_client import sdks
from seawall._http_client.aiohttp import private_names
from seawall._http_client.aiohttp.bodies import KeptPayload
from seawall._http_client.connections import longest_pool_wait, pool_full
from seawall._http_client.exchange import Exchange, ObservedExchange, active
from seawall._http_client.pool import Pool, retirement
from seawall._util import clock

_retirements: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()


def origin(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}"


class AiohttpExchange(Exchange):
    kept: KeptPayload | None = None
    tracks_upload = False

    def discard(self, result: ClientResponse) -> None:
        result.close()

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        return "its upload_tracker serves one attempt" if self.tracks_upload else super().why_unsafe(end, verdict)

    def is_read_whole(self, response: ClientResponse) -> bool:
        """Whether the body must arrive within the attempt, if the caller has not asked for a stream."""
        return not sdks.is_event_stream(response.headers)

    def must_wait_for_pool(self, connector: BaseConnector, request: ClientRequest) -> bool:
        return private_names.is_full(connector, request)

    def start_sending(self, request: Any, conn: Connection) -> None:
        """Tell the server the time that is left after connecting, and apply the pool's limits to the connection."""
        if self.tells_timeout_to(origin(request.url)):
            request.headers[names.TIMEOUT] = self.timeout_header()
        _limit_reuse(conn, request.session.connector, self.options.pool)


class ObservedAiohttpExchange(AiohttpExchange, ObservedExchange):
    """aiohttp reads the body and manages its connections as it does without Seawall."""

    def is_read_whole(self, response: ClientResponse) -> bool:
        return False

    def must_wait_for_pool(self, connector: BaseConnector, request: ClientRequest) -> bool:
        return False

    def start_sending(self, request: Any, conn: Connection) -> None:
        pass


async def before_their_middlewares(request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
    """The outermost middleware. If it runs, our middlewares are in use, so nothing is sent before `send_hop` runs."""
    if (exchange := active.get()) is not None:
        exchange.progress.watch_hop()
    return await send(request)


async def send_hop(request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
    """The innermost middleware. What follows it is the connect, and then the request's bytes."""
    exchange, connector = active.get(), request.session.connector
    if not isinstance(exchange, AiohttpExchange) or connector is None:
        return await send(request)
    exchange.progress.watch_hop()
    _prepare(request, exchange)
    if exchange.must_wait_for_pool(connector, request):
        await _wait_for_the_pool(connector, request, exchange)
    exchange.progress.presume_sent()
    try:
        return await send(request)
    except BaseException as error:
        if _ended_a_connect(error):
            exchange.progress.take_back()
            if exchange.progress.is_proved_unsent:  # A middleware of the caller's may try again within this attempt.
                exchange.body.used = False
        raise


def _ended_a_connect(error: BaseException) -> bool:
    """Whether the error came while connecting. Our timeout is a cancellation, so only its traceback can tell."""
    frames = traceback.walk_tb(error.__traceback__)
    in_connector = any(frame.f_code.co_qualname == "BaseConnector.connect" for frame, _ in frames)
    return in_connector or isinstance(error, ConnectionTimeoutError)


async def _wait_for_the_pool(connector: BaseConnector, request: ClientRequest, exchange: Exchange) -> None:
    """Wait for a free connection here. Inside the connector, the wait would be mistaken for a slow server."""
    began = clock.now()
    try:
        async with asyncio.timeout(longest_pool_wait(exchange)):
            await private_names.wait_for_room(connector, request)
    except TimeoutError:
        raise exchange.own_error(pool_full(exchange.dependency, clock.now() - began)) from None
    finally:
        exchange.progress.waited_for_pool(clock.now() - began)


class ResponseWithRetryInfo:
    def raise_for_status(self) -> None:
        """aiohttp's error does not hold its response, so an outer layer could not see that this one gave up."""
        try:
            super().raise_for_status()  # type: ignore[misc]
        except ClientResponseError as error:
            if (info := retry_info_of(self)) is not None:
                attach_retry_info(error, info)
            raise


class WatchedRequest:
    """A mixin for the session's `request_class`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # The kept payload goes in only here, so that vcrpy and other mocks of a session see the caller's own data.
        kept = getattr(active.get(), "kept", None)
        if kept is not None and options.get("data") is kept.data:
            options["data"] = kept
        super().__init__(*args, **options)

    async def send(self: Any, conn: Connection) -> Any:
        if isinstance(exchange := active.get(), AiohttpExchange):
            exchange.start_sending(self, conn)
        return await super().send(conn)  # type: ignore[misc]


def _prepare(request: ClientRequest, exchange: Exchange) -> None:
    carries_body = not exchange.progress.is_sent or isinstance(request.body, KeptPayload)
    if carries_body and not exchange.take_body():
        raise ClientPayloadError(exchange.consumed_body_message())
    exchange.note_destination(request.method, destination := origin(request.url))
    if destination != exchange.origin:
        request.headers.popall(names.TIMEOUT, None)
        if not exchange.sends_key_to(destination):
            request.headers.popall(names.IDEMPOTENCY_KEY, None)


def _limit_reuse(conn: Connection, connector: BaseConnector, pool: Pool) -> None:
    protocol = conn.protocol
    assert protocol is not None
    retires_at = _retirements.get(protocol) or _retirements.setdefault(protocol, retirement(pool))
    conn.add_callback(functools.partial(_close_if_unwanted, connector, protocol.force_close, pool, retires_at))


def _close_if_unwanted(connector: BaseConnector, close: Callable[[], None], pool: Pool, retires_at: float) -> None:
    surplus = isinstance(pool.max_idle, int) and private_names.idle_connections(connector) >= pool.max_idle
    if surplus or clock.now() >= retires_at:
        close()
