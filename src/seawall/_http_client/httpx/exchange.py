"""One httpx request and its attempts: the copies that go on the wire, and where its body comes from."""

from collections.abc import Hashable
from contextlib import suppress
from types import ModuleType
from typing import Any

from seawall._calls.classify.service_errors import by_llm_rules
from seawall._calls.classify.verdicts import Outcome, Verdict
from seawall._headers import names
from seawall._http_client import keys, sdks
from seawall._http_client.bodies import Body
from seawall._http_client.exchange import Exchange, ObservedExchange
from seawall._http_client.httpx.private_names import allow_rereading, body_sources, form_fields
from seawall._http_client.httpx.trace import Trace
from seawall._http_client.options import ClientOptions, shortest


class HttpxExchange(Exchange):
    # The timeouts of the last hop. httpcore looks at them again when it starts on the body.
    timeouts: dict[str, float | None]

    def __init__(self, options: ClientOptions, request: Any, httpx: ModuleType) -> None:
        body = Body(body_sources(request.stream, httpx))
        origin, path = origin_of(request.url), request.url.path
        super().__init__(options, request.method, origin, path, request.headers, body, request=request)
        self.request = request
        self.for_sdk = sdks.RETRY_COUNT in request.headers
        self._httpx = httpx
        # Authentication and hooks change the request in place, so a retry starts from this copy.
        self._original = _copy(request)
        self._is_retry = False
        self.timeouts = {}

    def first_request(self) -> Any:
        """The request that starts an attempt, as the caller made it. It has its key, which authentication may sign."""
        # A generated key goes on a copy, so that sending the caller's request again is a new write.
        if self._is_retry or self.needs_key:
            self.request = self.error_attributes["request"] = self._fresh_request()
        self._is_retry = True
        if self.needs_key:
            self.request.headers[names.IDEMPOTENCY_KEY] = self.key(self._identify)
        # A mock can answer in place of our transport. So the request may be sent without the transport seeing it.
        self.progress.begin_hop()
        return self.request

    def _fresh_request(self) -> Any:
        original = self._original
        if self.body.is_in_memory:
            return _copy(original)
        # Authentication may have read a file or iterator into the last request, which then holds the only copy.
        fresh = _copy(self.request)
        fresh.method, fresh.url, fresh.headers = original.method, original.url, original.headers.copy()
        return fresh

    def wire_request(self, request: Any) -> Any:
        """A copy with this hop's time limits. Responses and errors carry the original, which may be sent again."""
        stream, origin = request.stream, self.origin if request is self.request else origin_of(request.url)
        if stream is self.request.stream:
            if not isinstance(stream, self._httpx.ByteStream) and not self.take_body():
                raise self._httpx.StreamConsumed
            allow_rereading(stream)
            self.note_destination(request.method, origin)
        wire = _copy(request)
        self._withhold_key(wire, origin)
        self._set_timeout_header(wire, origin)
        self.timeouts = timeouts = dict(request.extensions.get("timeout", ()))
        timeouts["connect"] = shortest(timeouts.get("connect"), self.options.connect_timeout)
        wire.extensions = {**request.extensions, "timeout": timeouts}
        self.progress.begin_hop()
        return wire

    def _set_timeout_header(self, wire: Any, origin: str) -> None:
        if self.tells_timeout_to(origin):
            wire.headers[names.TIMEOUT] = self.timeout_header()
        else:
            wire.headers.pop(names.TIMEOUT, None)

    def trace(self, wire: Any, *, is_async: bool) -> None:
        """Follow a hop through a transport that keeps its own connections, since it may wrap an `HTTPTransport`."""
        Trace(self, wire, is_async=is_async)

    def note_final_response(self, response: Any) -> None:
        super().note_final_response(response)
        if (redirect := response.next_request) is not None:
            self._withhold_key(redirect, origin_of(redirect.url))

    def _withhold_key(self, request: Any, origin: str) -> None:
        key = names.IDEMPOTENCY_KEY
        if not self.sends_key_to(origin) and request.headers.get(key) == self.request.headers.get(key):
            request.headers.pop(key, None)

    def built_in_verdict(self, response: Any) -> Verdict:
        """Seawall retries in the place of an LLM SDK, so for the SDK's requests it uses the SDK's rules."""
        verdict = super().built_in_verdict(response)
        if not self.for_sdk or verdict.outcome is Outcome.SUCCESS:
            return verdict
        body = None
        with suppress(ValueError, RecursionError, self._httpx.StreamError):  # it is not JSON, or is still unread
            body = response.json()
        return by_llm_rules(verdict, body)

    def is_read_whole(self, response: Any) -> bool:
        return self.for_sdk and sdks.is_read_whole(self.request.headers, response.headers)

    def bytes_within_attempt(self, response: Any) -> int:
        """How much of a stream must arrive within the attempt. An LLM has answered only once its first event comes."""
        return int(self.for_sdk and sdks.is_event_stream(response.headers))

    def _identify(self) -> Hashable:
        request, stream = self.request, self.request.stream
        content = [request.read()] if isinstance(stream, self._httpx.ByteStream) else body_sources(stream, self._httpx)
        for field in form_fields(stream, self._httpx):
            content.append((field.render_headers(), getattr(field, "value", None)))
            with suppress(AttributeError, OSError):
                field.file.seek(0)  # httpx sends the whole file, whatever its position.
        return keys.identity(request.method, request.url, content, request.headers.get("content-type"))


class ObservedHttpxExchange(HttpxExchange, ObservedExchange):
    """An SDK keeps its own retries, and so does a transport."""

    def __init__(self, options: ClientOptions, request: Any, httpx: ModuleType) -> None:
        super().__init__(options, request, httpx)
        self.for_sdk = False

    def _set_timeout_header(self, wire: Any, origin: str) -> None:
        pass

    def trace(self, wire: Any, *, is_async: bool) -> None:
        pass


def origin_of(url: Any) -> str:
    return f"{url.scheme}://{url.netloc.decode('ascii')}"


def _copy(request: Any) -> Any:
    copy = object.__new__(type(request))
    vars(copy).update(vars(request), headers=request.headers.copy())
    return copy
