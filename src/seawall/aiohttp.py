"""An aiohttp session, with every request under a `Dependency`."""

import math
import weakref
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.dependency import Dependency
from seawall._calls.executor import execute_async
from seawall._calls.pool_usage import PoolUsage, measure_pool
from seawall._headers import names
from seawall._http_client import keys
from seawall._http_client.bodies import Body
from seawall._http_client.exchange import MOST_FAILED_BODY, SWITCHING_PROTOCOLS
from seawall._http_client.mixins import with_mixin
from seawall._http_client.options import ClientOptions, TimeoutSetting, shortest
from seawall._http_client.pool import Pool
from seawall._util.extras import needs_extra

with needs_extra("aiohttp"):
    import aiohttp
    import attr
    from aiohttp.typedefs import StrOrURL
    from yarl import URL

    from seawall._http_client.aiohttp import hops, private_names, streams
    from seawall._http_client.aiohttp.bodies import KeptPayload
    from seawall._http_client.aiohttp.client_setup import setup_for

__all__ = ["ClientSession"]

_ERRORS = ClientErrors(timeout=aiohttp.SocketTimeoutError, connection=aiohttp.ClientConnectionError)


class _Gauge:
    """How full a session's connector is, for metrics. It is read for as long as the session holds it."""

    def __init__(self, dependency: str, session: aiohttp.ClientSession) -> None:
        self._dependency, self._session = dependency, weakref.ref(session)
        measure_pool(self)

    def pool_usage(self) -> PoolUsage | None:
        session = self._session()
        if session is None or (connector := session.connector) is None or connector.closed:
            return None
        in_use, queued = private_names.connections_in_use(connector), private_names.waiting_requests(connector)
        return PoolUsage(self._dependency, in_use, queued, connector.limit or None)


class ClientSession(private_names.HookedSession):
    """`ClientSession(dependency, base_url=...)`. It takes all the arguments of `aiohttp.ClientSession` too.

    A response's body arrives within the attempt, unless it is an event stream or was asked for with `stream`.
    """

    ATTRS = aiohttp.ClientSession.ATTRS | {"dependency", "_setup", "_gauge"}

    def __init__(
        self,
        dependency: Dependency,
        base_url: StrOrURL | None = None,
        *,
        idempotent: bool = False,
        idempotency_keys: bool = False,
        connect_timeout: TimeoutSetting = "auto",
        idle_timeout: TimeoutSetting = "auto",
        pool: Pool | None = None,
        **options: Any,
    ) -> None:
        self._setup = setup_for(
            ClientOptions(dependency, _ERRORS, idempotent, idempotency_keys, connect_timeout, idle_timeout, pool)
        )
        self.dependency = dependency
        options = self._setup.client_arguments(options, pool)
        for option, mixin, usual in (
            ("request_class", hops.WatchedRequest, aiohttp.ClientRequest),
            ("response_class", hops.ResponseWithRetryInfo, aiohttp.ClientResponse),
        ):
            options[option] = with_mixin(mixin, options.get(option, usual))
        super().__init__(base_url, **options)
        self._setup.prepare(self)
        self._gauge = _Gauge(dependency.name, self)

    def stream(self, method: str, url: StrOrURL, **options: Any) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Like `request`, but `timeout` ends at the headers and `idle_timeout` holds for the body."""
        options["stream"] = True
        return self.request(method, url, **options)

    async def _protect(self, method: str, url: URL, options: dict[str, Any]) -> aiohttp.ClientResponse:
        stream, data = options.pop("stream", False), options.get("data")
        kept = None if data is None or isinstance(data, bytes | str) else KeptPayload(data)
        body = Body(kept.sources() if kept else ())
        setup = self._setup
        exchange = setup.exchange_type(setup.options, method, hops.origin(url), url.raw_path, options["headers"], body)
        exchange.kept, exchange.tracks_upload = kept, options.get("upload_tracker") is not None
        exchange.allow_hedging(is_streamed=stream or kept is not None or exchange.tracks_upload)
        outermost = [hops.before_their_middlewares] if options["middlewares"] else []
        options["middlewares"] = *outermost, *options["middlewares"], hops.send_hop
        options["timeout"] = self._with_connect_timeout(options.get("timeout", aiohttp.helpers.sentinel))
        try:
            response = await execute_async(exchange, self._attempt)(exchange, method, url, stream, options)
        finally:
            if kept is not None:
                await kept.close_files()
        exchange.note_final_response(response)
        return response

    async def _attempt(
        self, exchange: hops.AiohttpExchange, method: str, url: URL, stream: bool, options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        with exchange:
            if exchange.needs_key:
                key = exchange.key(lambda: self._identify(method, url, options, exchange.kept))
                options["headers"][names.IDEMPOTENCY_KEY] = key
            exchange.progress.begin_hop()
            response = await self._send_unprotected(method, url, options)
            if response.status == SWITCHING_PROTOCOLS:
                return response
            try:
                if not stream and exchange.is_read_whole(response):
                    await streams.read_ahead(response, exchange, math.inf)
                elif exchange.may_be_retried(response):
                    await streams.read_ahead(response, exchange, MOST_FAILED_BODY)
                else:
                    streams.keep_open(response, exchange)
            except BaseException:
                response.close()
                raise
            return exchange.end_with(response)

    def _with_connect_timeout(self, asked: Any) -> aiohttp.ClientTimeout:
        if asked is aiohttp.helpers.sentinel:
            asked = self.timeout
        timeout = asked if isinstance(asked, aiohttp.ClientTimeout) else aiohttp.ClientTimeout(total=asked)
        if self._setup.options.connect_timeout >= self.dependency.timeout:
            return timeout
        return attr.evolve(timeout, connect=shortest(timeout.connect, self._setup.options.connect_timeout))

    def _identify(self, method: str, url: URL, options: dict[str, Any], kept: KeptPayload | None) -> Hashable:
        content = options.get("data") if kept is None else kept.sources()
        if options.get("json") is not None:
            content = self._json_body(options["json"])
        return keys.identity(method, url.extend_query(options.get("params") or {}), [content], None)
