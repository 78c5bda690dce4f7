"""A requests session, with every request under a `Dependency`."""

import functools
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_sync
from seawall._headers import names
from seawall._headers.names import SAFE_METHODS
from seawall._http_client.connections import Connections
from seawall._http_client.exchange import active
from seawall._http_client.options import ClientOptions, TimeoutSetting
from seawall._http_client.pool import Pool
from seawall._util.extras import needs_extra

with needs_extra("requests"):
    import requests
    from urllib3.exceptions import EmptyPoolError

    from seawall._http_client.requests import pool, signing, streams
    from seawall._http_client.requests.client_setup import setup_for
    from seawall._http_client.requests.exchange import RequestsExchange, origin_of

__all__ = ["Session"]

_ERRORS = ClientErrors(timeout=requests.ReadTimeout, connection=requests.ConnectionError)

# The session whose `request` is preparing a request, which it will send at once.
_about_to_send: ContextVar["Session | None"] = ContextVar("seawall.requests.about_to_send", default=None)


class Session(requests.Session):
    """`Session(dependency)`. Adapters that are mounted on it keep their settings, but not their own retries."""

    # What a copy or a pickle of a session holds.
    __attrs__ = [*requests.Session.__attrs__, "dependency", "_settings"]  # noqa: RUF012

    def __init__(
        self,
        dependency: Dependency,
        *,
        idempotent: bool = False,
        idempotency_keys: bool = False,
        connect_timeout: TimeoutSetting = "auto",
        idle_timeout: TimeoutSetting = "auto",
        pool: Pool | None = None,
    ) -> None:
        self.dependency = dependency
        self._settings = idempotent, idempotency_keys, connect_timeout, idle_timeout, pool
        self._apply_settings()
        super().__init__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy starts with an empty pool of its own."""
        super().__setstate__(state)  # type: ignore[misc]
        self._apply_settings()

    def _apply_settings(self) -> None:
        self._setup = setup_for(ClientOptions(self.dependency, _ERRORS, *self._settings))
        self._connections = Connections(self._setup.options.pool, self.dependency)

    def mount(self, prefix: str | bytes, adapter: requests.adapters.BaseAdapter) -> None:
        super().mount(prefix, self._setup.prepared(adapter))

    def get_adapter(self, url: str) -> requests.adapters.BaseAdapter:
        # An adapter that was unpickled, or put straight into `adapters`, has not been through `mount`.
        return self._setup.prepared(super().get_adapter(url))

    if not TYPE_CHECKING:  # Type checkers keep the signature of requests.

        @functools.wraps(requests.Session.request, assigned=["__doc__"])
        def request(self, *args, **options):
            token = _about_to_send.set(self)
            try:
                return super().request(*args, **options)
            finally:
                _about_to_send.reset(token)

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        auth = self.auth if request.auth is None else request.auth
        if not callable(auth):  # Basic auth gives the same header for each attempt.
            return super().prepare_request(request)
        return signing.prepare(super().prepare_request, request, auth, self._auth_waits_for_key)

    def _auth_waits_for_key(self, request: requests.PreparedRequest) -> bool:
        """Whether to put off signing until `send` has made the idempotency key, which the auth may need to sign."""
        lacks_key = request.method not in SAFE_METHODS and not request.headers.get(names.IDEMPOTENCY_KEY)
        return self._setup.options.idempotency_keys and lacks_key and _about_to_send.get() is self

    def close(self) -> None:
        super().close()
        self._connections.retire_all(busy_too=False)
        pool.close_retired(self._connections)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        exchange = active.get()
        if isinstance(exchange, RequestsExchange) and exchange.redirect is request:
            return self._hop(exchange, request, options)
        if not isinstance(request, requests.PreparedRequest):
            raise ValueError("You can only send PreparedRequests.")
        _about_to_send.set(None)  # What a hook prepares from here on is signed at once.
        exchange = self._setup.exchange_type(self._setup.options, request, self._connections, options.get("timeout"))
        response = execute_sync(exchange, self._attempt)(exchange, options)
        exchange.note_final_response(response)
        return response

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        prepared_request.headers.pop(names.TIMEOUT, None)
        if isinstance(exchange := active.get(), RequestsExchange):
            if not exchange.sends_key_to(origin_of(prepared_request.url)):
                prepared_request.headers.pop(names.IDEMPOTENCY_KEY, None)
            exchange.progress.confirm_sent()
            exchange.redirect = prepared_request

    def _attempt(self, exchange: RequestsExchange, options: dict[str, Any]) -> requests.Response:
        with exchange:
            try:
                response = self._hop(exchange, exchange.first_request(), options)
                if options.get("stream", self.stream):
                    _prepare_stream(exchange, response)
                return exchange.end_with(response)
            except requests.HTTPError as error:
                if error.response is not None:  # raised by a hook, before the body was read
                    with suppress(requests.ConnectionError):
                        streams.drain(error.response, exchange)
                raise
            except EmptyPoolError as error:  # from an adapter's own pool
                if isinstance(error.__cause__, SeawallError):
                    raise error.__cause__ from None
                raise
            except (requests.Timeout, requests.ConnectionError) as error:
                if error.args and isinstance(error.args[0], SeawallError):
                    raise error.args[0] from None
                if exchange.progress.is_late and not isinstance(error, SeawallError):
                    raise exchange.attempt.timeout_error() from error
                raise

    def _hop(
        self, exchange: RequestsExchange, request: requests.PreparedRequest, options: dict[str, Any]
    ) -> requests.Response:
        if request.body is exchange.request.body and not exchange.take_body():
            raise requests.exceptions.UnrewindableBodyError(exchange.consumed_body_message(), request=request)
        exchange.note_destination(str(request.method).upper(), origin := origin_of(request.url))
        if exchange.tells_timeout_to(origin):
            request.headers[names.TIMEOUT] = exchange.timeout_header()
        exchange.progress.begin_hop()
        try:
            return super().send(request, **{**options, "timeout": exchange.hop_timeout()})
        finally:
            request.headers.pop(names.TIMEOUT, None)


def _prepare_stream(exchange: RequestsExchange, response: requests.Response) -> None:
    exchange.progress.confirm_sent()
    if exchange.may_be_retried(response):
        streams.drain(response, exchange)
    else:
        streams.keep_open(response, exchange)
