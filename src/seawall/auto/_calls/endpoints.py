"""Makes the call for a request. What all calls to an endpoint share is worked out once, and kept in a bounded table."""

from functools import lru_cache
from typing import TypeVar

from seawall._headers.names import SAFE_METHODS
from seawall._http_client.mixins import with_mixin
from seawall._util.paths import path_shape
from seawall.auto._calls import hosts, long_polls
from seawall.auto._calls.call import ClientError, Endpoint, HostCall, HttpCall
from seawall.auto._calls.observing import ObservedHostCall

C = TypeVar("C", bound=HostCall)
H = TypeVar("H", bound=HttpCall)

_MOST_ENDPOINTS = 1024
_LONGEST_CACHED_PATH = 200
# OpenAI's embeddings and Elasticsearch's searches. They change nothing, so they do not lift a request's deadline.
_POSTS_THAT_ONLY_READ = ("/v1/embeddings", "/_search", "/_msearch")


def new_call(kind: type[C], host: str, operation: str, client_error: ClientError, *, is_read: bool) -> C:
    endpoint = _endpoint(kind, host, operation, "", is_read)  # type: ignore[arg-type]
    call: C = endpoint.call_type(endpoint, client_error)
    return call


def new_http_call(kind: type[H], method: str, host: str, port: int | None, target: str, error: ClientError) -> H:
    """`target` is the path, with any query."""
    path = target.partition("?")[0]
    look_up = _cached_http_endpoint if len(path) <= _LONGEST_CACHED_PATH else _http_endpoint
    endpoint = look_up(kind, method, host, port, path)
    call: H = endpoint.call_type(endpoint, error)
    if call.idle_timeout is not None and long_polls.is_announced_by(target):
        call.leave_waiting_to_client()
    return call


def forget() -> None:
    _endpoint.cache_clear()
    _cached_http_endpoint.cache_clear()


@lru_cache(maxsize=_MOST_ENDPOINTS)
def _endpoint(kind: type, name: str, operation: str, shape: str, is_read: bool) -> Endpoint:
    host, target = hosts.host_named(name), f"{operation} {name}"
    call_type = with_mixin(ObservedHostCall, kind) if host.dependency.settings.observe_only else kind
    return Endpoint(call_type, host.dependency, name, target, target + shape, is_read, host.has_own_timeout)


def _http_endpoint(kind: type, method: str, host: str, port: int | None, path: str) -> Endpoint:
    method = method.upper()
    is_read = method in SAFE_METHODS or path.endswith(_POSTS_THAT_ONLY_READ)
    return _endpoint(kind, hosts.name_of(host, port), method, path_shape(path), is_read)


_cached_http_endpoint = lru_cache(maxsize=_MOST_ENDPOINTS)(_http_endpoint)
