"""An HTTP endpoint as a broker: each message is one POST, and a 2xx answer is its confirmation."""

import asyncio
import base64
import contextlib
import hmac
import time
from collections.abc import Mapping
from typing import Any

from seawall._calls.classify.responses import retry_after
from seawall._util.extras import needs_extra
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, MessageRefused, Outgoing
from seawall.durable.brokers._sending import Adapter, BaseProducer

with needs_extra("webhooks"):
    import httpx2

# The endpoint is down or busy, or refuses our login. A 500 is not among them: it may be this one message's doing.
_UNAVAILABLE = {401, 403, 407, 408, 425, 429, 502, 503, 504, *range(520, 531)}
_CONNECTIONS = 100
_ANSWER_BYTES = 64 * 1024
_ANSWER_SECONDS = 1


class Webhook(Adapter):
    """Out only. With `secret`, requests are signed as Standard Webhooks are. `options` go to `httpx2.AsyncClient`."""

    def __init__(
        self, url: str, *, secret: str | None = None, headers: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        super().__init__(Address.of([url], ["http", "https"]))
        self._url, self._headers = url, dict(headers or {})
        # The route's `timeout` is the limit. A redirect would turn the POST into an empty GET.
        defaults = {"timeout": None, "limits": httpx2.Limits(max_connections=_CONNECTIONS)}
        self._options: dict[str, Any] = {**defaults, **options, "follow_redirects": False}
        self.max_in_flight: int | None = self._options["limits"].max_connections
        for name, value in self._headers.items():
            if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
                raise ValueError(f"the header {name!r} must be printable ASCII, with no space or newline at its ends")
        self._key = None if secret is None else _signing_key(secret)

    def _producer(self) -> BaseProducer:
        return _Producer(self)


def _signing_key(secret: str) -> bytes:
    with contextlib.suppress(ValueError):
        if key := base64.b64decode(secret.strip().removeprefix("whsec_"), validate=True):
            return key
    raise ValueError("secret must be base64, with or without whsec_ before it: make one with `openssl rand -base64 32`")


class _DiscreetURL(httpx2.URL):
    """The client logs each request's URL, and a webhook's path or query is often its password."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"


class _Producer(BaseProducer):
    def __init__(self, webhook: Webhook) -> None:
        self._webhook = webhook
        self._client = httpx2.AsyncClient(headers=webhook._headers, **webhook._options)

    async def open(self) -> None:
        """The client connects by itself."""

    async def send(self, outgoing: Outgoing) -> None:
        headers = {"Content-Type": outgoing.content_type, "Idempotency-Key": outgoing.transport_id}
        if key := self._webhook._key:
            id, now = outgoing.transport_id, str(int(time.time()))
            signature = base64.b64encode(hmac.digest(key, f"{id}.{now}.".encode() + outgoing.body, "sha256")).decode()
            headers |= {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        request = self._client.build_request("POST", self._webhook._url, content=outgoing.body, headers=headers)
        request.url = _DiscreetURL(request.url)
        response = await self._client.send(request, stream=True)
        try:
            await _skip_body(response)
        finally:
            await response.aclose()
        if not response.is_success:
            reason = f"the answer was {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}"
            if response.status_code in _UNAVAILABLE:
                raise BrokerUnavailable(reason, retry_after=retry_after(response.headers))
            raise MessageRefused(reason)

    async def close(self) -> None:
        await self._client.aclose()


async def _skip_body(response: httpx2.Response) -> None:
    """The status has said all. Reading a short body only lets the connection be used again."""
    with contextlib.suppress(httpx2.HTTPError, httpx2.StreamError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            async for _ in response.aiter_raw():
                if response.num_bytes_downloaded > _ANSWER_BYTES:
                    break
