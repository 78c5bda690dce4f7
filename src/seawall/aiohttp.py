"""An aiohttp session, with every request under a `Dependency`."""

import math
import sys
import weakref
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any

from seawall._clients.mixins import with_mixin
from seawall.calls.client_errors import ClientErrors
from seawall.calls.dependency import Dependency
from seawall.calls.drivers import drive_async
from seawall.calls.pool_usage import PoolUsage, measure_pool
from seawall.calls.verdicts import Verdict
from seawall.extras import needs_extra
from seawall.http import keys, names, sdks
from seawall.http.bodies import Body
from seawall.http.exchange import MOST_FAILED_BODY, SWITCHING_PROTOCOLS, Exchange
from seawall.http.options import ClientOptions, Limit, shortest
from seawall.http.pool import Pool, most_connections

with needs_extra("aiohttp"):
    import aiohttp
    import attr
    from aiohttp.typedefs import StrOrURL

    from seawall._clients import aiohttp_hops, aiohttp_streams
    from seawall._clients.aiohttp_bodies import KeptPayload

__all__ = ["ClientSession"]

_ERRORS = ClientErrors(timeout=aiohttp.SocketTimeoutError, connection=aiohttp.ClientConnectionError)
# aiohttp's timer needs a number.
_A_YEAR = 365 * 24 * 3600.0


class _Exchange(Exchange):
    tracks_upload = False

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        return "its upload_tracker serves one attempt" if self.tracks_upload else super().why_unsafe(end, verdict)


class _Gauge:
    """How full a session's connector is, for metrics. It is read for as long as the session holds it."""

    def __init__(self, dependency: str, session: aiohttp.ClientSession) -> None:
        self._dependency, self._session = dependency, weakref.ref(session)
        measure_pool(self)

    def pool_usage(self) -> PoolUsage | None:
        session = self._session()
        if session is None or (connector := session.connector) is None or connector.closed:
            return None
        queued = sum(map(len, connector._waiters.copy().values()))
        return PoolUsage(self._dependency, len(connector._acquired), queued, connector.limit or None)


class _Subclassable:
    """aiohttp warns of subclasses. Ours keeps `isinstance` true, for the libraries that are handed a session."""

    def __init_subclass__(cls) -> None:
        pass


class ClientSession(_Subclassable, aiohttp.ClientSession):
    """`ClientSession(dependency, base_url=...)`. It takes all the arguments of `aiohttp.ClientSession` too.

    A response's body arrives within the attempt, unless it is an event stream or was asked for with `stream`.
    """

    ATTRS = aiohttp.ClientSession.ATTRS | {"dependency", "_options", "_gauge"}

    def __init__(
        self,
        dependency: Dependency,
        base_url: StrOrURL | None = None,
        *,
        idempotent: bool = False,
        idempotency_keys: bool = False,
        connect_timeout: Limit = "auto",
        idle_timeout: Limit = "auto",
        pool: Pool | None = None,
        **options: Any,
    ) -> None:
        self._connector = None  # `__del__` looks at it, even if a setting is refused
        self._options = ClientOptions(
            dependency, _ERRORS, idempotent, idempotency_keys, connect_timeout, idle_timeout, pool
        )
        self.dependency = dependency
        enforcing = self._options.enforcing
        if enforcing and options.get("connector") is None:
            options["connector"] = _connector(self._options, options.get("loop"))
        elif enforcing and pool is not None and pool != Pool(max_idle=pool.max_idle, max_age=pool.max_age):
            raise TypeError("with connector=, give max_connections and idle_timeout as its limit and keepalive_timeout")
        for option, mixin, usual in (
            ("request_class", aiohttp_hops.WatchedRequest, aiohttp.ClientRequest),
            ("response_class", aiohttp_hops.MarkedResponse, aiohttp.ClientResponse),
        ):
            options[option] = with_mixin(mixin, options.get(option, usual))
        if enforcing and not options.keys() & {"timeout", "read_timeout", "conn_timeout"}:
            options["timeout"] = aiohttp.ClientTimeout()  # aiohttp's five minutes in all would end a long stream
        super().__init__(base_url, **options)
        # aiohttp repeats a dropped request by itself, out of sight of the budget and the breaker.
        self._retry_connection = not enforcing
        self._gauge = _Gauge(dependency.name, self)

    def stream(self, method: str, url: StrOrURL, **options: Any) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Like `request`, but `timeout` ends at the headers and `idle_timeout` holds for the body."""
        options["stream"] = True
        return self.request(method, url, **options)

    async def _request(
        self, method: str, str_or_url: StrOrURL, *, stream: bool = False, **options: Any
    ) -> aiohttp.ClientResponse:
        try:
            url = self._build_url(str_or_url)
        except ValueError as error:
            raise aiohttp.InvalidUrlClientError(str_or_url) from error
        method, data, kept = method.upper(), options.get("data"), None
        if data is not None and not isinstance(data, bytes | str):
            kept = options["data"] = KeptPayload(data)
        headers = options["headers"] = self._prepare_headers(options.get("headers"))
        exchange = _Exchange(
            self._options, method, aiohttp_hops.origin(url), headers, Body(kept.sources() if kept else ())
        )
        exchange.tracks_upload = options.get("upload_tracker") is not None
        theirs = self._middlewares if options.get("middlewares") is None else options["middlewares"]
        if self._options.enforcing:
            options["middlewares"] = *(theirs or ()), aiohttp_hops.wait_for_the_pool
        options["timeout"] = self._with_connect_timeout(options.get("timeout", aiohttp.helpers.sentinel))
        try:
            response = await drive_async(exchange, self._attempt)(exchange, method, url, stream, options)
        finally:
            if kept is not None:
                await kept.inner.close()
        exchange.deliver(response)
        return response

    async def _attempt(
        self, exchange: Exchange, method: str, url: StrOrURL, stream: bool, options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        with exchange:
            if exchange.needs_key:
                options["headers"][names.IDEMPOTENCY_KEY] = exchange.key(lambda: self._identify(method, url, options))
            response = await super()._request(method, url, **options)
            if response.status == SWITCHING_PROTOCOLS:
                return response
            try:
                if self._options.enforcing and not (stream or sdks.is_event_stream(response.headers)):
                    await aiohttp_streams.read_ahead(response, exchange, math.inf)
                elif exchange.may_be_retried(response):
                    await aiohttp_streams.read_ahead(response, exchange, MOST_FAILED_BODY)
                else:
                    aiohttp_streams.keep_open(response, exchange)
            except BaseException:
                response.close()
                raise
            return exchange.end_with(response)

    def _with_connect_timeout(self, asked: Any) -> aiohttp.ClientTimeout:
        if asked is aiohttp.helpers.sentinel:
            asked = self._timeout
        timeout = asked if isinstance(asked, aiohttp.ClientTimeout) else aiohttp.ClientTimeout(total=asked)
        if self._options.connect_timeout >= self.dependency.timeout:
            return timeout
        return attr.evolve(timeout, connect=shortest(timeout.connect, self._options.connect_timeout))

    def _identify(self, method: str, url: StrOrURL, options: dict[str, Any]) -> Hashable:
        content = options.get("data")
        if isinstance(content, KeptPayload):
            content = content.sources()
        elif options.get("json") is not None:
            content = (self._json_serialize_bytes or self._json_serialize)(options["json"])
        return keys.identity(method, self._build_url(url).extend_query(options.get("params") or {}), [content], None)


def _connector(options: ClientOptions, loop: Any) -> aiohttp.TCPConnector:
    most = most_connections(options.pool, options.dependency.settings.bulkhead)
    return aiohttp.TCPConnector(
        limit=0 if most == sys.maxsize else most, keepalive_timeout=options.pool.idle_timeout or _A_YEAR, loop=loop
    )
