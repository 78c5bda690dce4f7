"""Stops the retry loop of the OpenAI and Anthropic SDKs, which on top of ours would multiply the attempts.

Their requests are known by a header that counts their retries. Other SDKs from the same generator send it too.
"""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from seawall._calls.classify.responses import SERVERS_HEADERS
from seawall._calls.classify.verdicts import UNAVAILABLE
from seawall._calls.errors import Rejected
from seawall._headers import names
from seawall._http_client.exchange import Exchange
from seawall._util.text import describe_error

RETRY_COUNT = "x-stainless-retry-count"
_RAW_RESPONSE = "x-stainless-raw-response"
_ALSO_RETRIED_BY_SDKS = (408, 409, 429)
_PACKAGES = ("openai", "anthropic")

# The request that we last gave up on, and its error. An SDK's retry runs in the same thread or task, and finds it here.
_given_up: ContextVar[tuple[str, Exception] | None] = ContextVar("seawall.sdk_error", default=None)


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("text/event-stream")


def is_read_whole(request_headers: Mapping[str, str], response_headers: Mapping[str, str]) -> bool:
    """Anthropic's SDK asks for every response as a stream, even one that it reads at once."""
    is_json = response_headers.get("content-type", "").lower().startswith("application/json")
    return is_json and request_headers.get(_RAW_RESPONSE) != "stream"


class SdkCall:
    """`with SdkCall(...) as call:` goes around all our attempts at one of an SDK's requests."""

    def __init__(self, exchange: Exchange, request: Any, timeouts: type[Exception]) -> None:
        self._exchange = exchange
        self._request = request
        self._timeouts = timeouts
        self._address = f"{request.method} {request.url}"

    def __enter__(self) -> "SdkCall":
        given_up = _given_up.get()
        if given_up is not None:
            if given_up[0] == self._address and self._request.headers[RETRY_COUNT] not in ("0", ""):
                raise given_up[1]
            _given_up.set(None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        # Older releases of the SDKs retry even their own errors, so the repeat must be refused in every case.
        _given_up.set((self._address, error))
        if (final := self._final_error(error)) is not None:
            raise final from error

    def forbid_retry(self, response: Any) -> None:
        status, said = response.status_code, response.headers.get(names.SHOULD_RETRY)
        would_retry = status >= 500 or status in _ALSO_RETRIED_BY_SDKS or (status >= 400 and said == "true")
        if not would_retry or said == "false":
            return
        if self._exchange.is_nested:
            # The enclosing `protect` does the retrying, and must see the server's header, not the one that we add.
            setattr(response, SERVERS_HEADERS, response.headers.copy())
        response.headers[names.SHOULD_RETRY] = "false"

    def _final_error(self, error: Exception) -> Exception | None:
        """The SDK's own error, in a form that leaves its loop at once, and not after its backoff."""
        agent = self._request.headers.get("user-agent", "").partition("/")[0].lower()
        name = next((name for name in _PACKAGES if name in agent and name in sys.modules), None)
        if name is None or self._exchange.dependency._classifier.judge_error(error).outcome not in UNAVAILABLE:
            return None
        sdk = sys.modules[name]
        final: Exception = (
            sdk.APITimeoutError(request=self._request)
            if isinstance(error, self._timeouts) and not isinstance(error, Rejected)
            else sdk.APIConnectionError(message=describe_error(error), request=self._request)
        )
        if name == "anthropic":
            # This private name only saves the SDK's backoff. Without it, the repeats are still refused.
            not_to_retry = getattr(getattr(sdk, "_base_client", None), "errors_not_to_retry", None)
            if not_to_retry is None:
                return None
            not_to_retry[id(final)] = final
        return final
