"""Follows one request through httpcore's public `trace` extension.

A missing event proves nothing, since a mock or a later release may not send it. So only an event that reports a
failure to connect is taken to mean that nothing was sent.
"""

from typing import Any

from seawall._headers import names
from seawall._http_client.exchange import Exchange

_TIMEOUT = names.TIMEOUT.encode()
_CONNECTING_STEPS = frozenset({"connect_tcp", "connect_unix_socket", "start_tls", "setup_socks5_connection"})


class Trace:
    """Attaches itself to an httpx or httpcore `request`, in front of the caller's own trace."""

    def __init__(self, exchange: Exchange, request: Any, *, is_async: bool) -> None:
        self._exchange = exchange
        self._callers_trace = request.extensions.get("trace")
        self._is_opening_tunnel = False
        # The error or cancellation that ended a step of connecting, which comes before the request's first byte.
        self.connect_failure: BaseException | None = None
        # A socket that no connection owns yet. httpcore leaks it if the handshake is interrupted.
        self.half_open: Any = None
        request.extensions = {**request.extensions, "trace": self._on_async_event if is_async else self._on_event}

    def _on_event(self, event: str, info: dict[str, Any]) -> Any:
        layer, _, rest = event.partition(".")
        step, _, stage = rest.partition(".")
        if layer in ("http11", "http2"):
            self.half_open = None
        if rest == "connect_tcp.complete":
            self.half_open = info["return_value"]
        elif rest == "send_request_headers.started":
            self._is_opening_tunnel = info["request"].method == b"CONNECT"
            if not self._is_opening_tunnel:
                start_sending(self._exchange, info["request"])
        elif rest == "start_tls.complete":
            self._is_opening_tunnel = False
        elif rest == "retry.started" and self.connect_failure is not None:
            raise self.connect_failure  # This stops the transport's own `retries=`.
        elif stage == "failed" and (step in _CONNECTING_STEPS or self._is_opening_tunnel):
            self.connect_failure = info["exception"]
        return self._callers_trace(event, info) if self._callers_trace else None

    async def _on_async_event(self, event: str, info: dict[str, Any]) -> None:
        if (callers := self._on_event(event, info)) is not None:
            await callers


def start_sending(exchange: Exchange, request: Any) -> None:
    """Record that an httpcore request is going out, and tell the server the time that is left after connecting."""
    exchange.progress.presume_sent()
    for index, (name, _) in enumerate(request.headers):
        if name == _TIMEOUT:
            request.headers[index] = name, exchange.timeout_header().encode()
