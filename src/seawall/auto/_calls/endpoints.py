"""Makes the call for a request. What all calls to an endpoint share is worked out once, and kept in a bounded table."""

from functools import lru_cache
from typing import TypeVar, cast

from seawall._headers.names import SAFE_METHODS
from seawall._http_client.mixins import with_mixin
from seawall._util.paths import path_shape
from seawall.auto._calls import hosts, long_polls
from seawall.auto._calls.call import ClientError, Endpoint, HostCall, HttpCall
from seawall.auto._calls.observing import ObservedHostCall

C = TypeVar("C", bound=HostCall)
H = TypeVar("H", bound=HttpCall)

_MOST_ENDPOINTS = 1024
# OpenAI's embeddings and Elasticsearch's searches. They change nothing, so they do not lift a request's deadline.
_POSTS_THAT_ONLY_READ = ("/v1/embeddings", "/_search", "/_msearch")


def new_call(kind: type[C], host: str, operation: str, client_error: ClientError, *, is_read: bool) -> C:
    call_type, endpoint = _endpoint(kind, host, operation, "", is_read)  # type: ignore[arg-type]
    return cast(C, call_type(endpoint, client_error))


def new_http_call(kind: type[H], method: str, host: str, port: int | None, target: str, error: ClientError) -> H:
    """`target` is the path, with any query."""
    path = target.partition("?")[0]
    shape, only_reads = path_shape(path), path.endswith(_POSTS_THAT_ONLY_READ)
    call_type, endpoint = _http_endpoint(kind, method, host, port, shape, only_reads)  # type: ignore[arg-type]
    call = call_type(endpoint, error)
    if call.idle_timeout is not None and long_polls.is_announced_by(target):
        call.leave_waiting_to_client()
    return cast(H, call)


def forget() -> None:
    _endpoint.cache_clear()
    _http_endpoint.cache_clear()


@lru_cache(maxsize=_MOST_ENDPOINTS)
def _endpoint(kind: type, name: str, operation: str, shape: str, is_read: bool) -> tuple[type[HostCall], Endpoint]:
    host, target = hosts.host_named(name), f"{operation} {name}"
    call_type = with_mixin(ObservedHostCall, kind) if host.dependency.settings.observe_only else kind
    return call_type, Endpoint(host.dependency, name, target, target + shape, is_read, host.has_own_timeout)


@lru_cache(maxsize=_MOST_ENDPOINTS)
def _http_endpoint(
    kind: type, method: str, host: str, port: int | None, shape: str, only_reads: bool
) -> tuple[type[HostCall], Endpoint]:
    method = method.upper()
    return _endpoint(kind, hosts.name_of(host, port), method, shape, only_reads or method in SAFE_METHODS)
