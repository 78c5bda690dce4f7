"""urllib3, and so requests, boto3, Stripe and Elasticsearch. One call covers `urlopen` with all its retries."""

from functools import partial
from types import ModuleType
from typing import Any

from urllib3 import exceptions
from urllib3.util import Timeout, parse_url, retry

from seawall._calls.classify.verdicts import BROKEN, Verdict
from seawall._calls.errors import SeawallError
from seawall.auto import _patching
from seawall.auto._calls import backoff
from seawall.auto._calls.call import HttpCall, latest
from seawall.auto._calls.endpoints import new_http_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

# Where `retries` stands among the arguments of `urlopen` that follow the URL.
_RETRIES_POSITION = 2
_CUT_WRITE = "Read timed out, and the request may have had its effect."


def patch(module: ModuleType) -> None:
    backoff.patch(retry, is_inside_call=True)
    _patching.wrap(module.HTTPConnectionPool, "urlopen", _protected)


class _Urllib3Call(HttpCall):
    retries_inside = True

    def verdict_on_error(self, error: Exception) -> Verdict:
        if isinstance(getattr(error, "reason", None), exceptions.ResponseError):
            return BROKEN  # every try was answered with a status that its `Retry` lists
        return super().verdict_on_error(error)


def _protected(original: Function) -> Function:
    def wait_for_pool_in_time(pool: Any, method: str, url: str, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        left = None if call is None else call.seconds_left()
        own = keywords.get("pool_timeout")
        if call is None or left is None or len(arguments) > _RETRIES_POSITION or (own is not None and own <= left):
            return original(pool, method, url, *arguments, **keywords)
        try:
            return original(pool, method, url, *arguments, **{**keywords, "pool_timeout": max(left, 0.0)})
        except exceptions.EmptyPoolError:
            raise _error(pool, url, arguments, keywords, call.ran_out_of_time()) from None

    def urlopen(pool: Any, method: str, url: str, *arguments: Any, **keywords: Any) -> Any:
        if is_exempt():
            _refuse_retry_of_cut_write(pool, url)
            return original(pool, method, url, *arguments, **keywords)
        host, port, path = pool.host, pool.port, url
        if not url.startswith("/"):
            # Behind a proxy, the pool is the proxy's.
            parts = parse_url(url)
            host, port, path = (parts.host, parts.port, parts.request_uri) if parts.host else (host, port, path)
        call = new_http_call(_Urllib3Call, method, host, port, path, partial(_error, pool, url, arguments, keywords))
        if call.idle_timeout is not None and _has_read_timeout(pool, keywords.get("timeout", pool.timeout)):
            call.leave_waiting_to_client()
        return call.run(wait_for_pool_in_time if pool.block else original, (pool, method, url, *arguments), keywords)

    return urlopen


def _refuse_retry_of_cut_write(pool: Any, url: str) -> None:
    """`urlopen` calls itself to retry. That would end as a failure to connect, as if nothing had been sent."""
    if (call := latest.get()) is not None and call.is_cut_write and call.attempt is not None:
        error = exceptions.ReadTimeoutError(pool, url, _CUT_WRITE)
        raise exceptions.MaxRetryError(pool, url, error) from error


def _has_read_timeout(pool: Any, timeout: Any) -> bool:
    """`timeout` is a number, None, a `Timeout`, or a marker that stands for the pool's own."""
    if not isinstance(timeout, Timeout | int | float | None):
        timeout = pool.timeout
    return isinstance((timeout.total or timeout.read_timeout) if isinstance(timeout, Timeout) else timeout, int | float)


def _error(pool: Any, url: str, arguments: Any, keywords: Any, ours: SeawallError) -> Exception:
    """What urllib3 raises when it cannot connect, which is what the libraries on top of it expect."""
    error: Exception
    if (call := latest.get()) is not None and call.is_cut_write:
        # This is an SDK's retry, whose error is the one that the service sees. It must not say that nothing was sent.
        error = exceptions.ReadTimeoutError(pool, url, _CUT_WRITE)
        error.__cause__ = ours
        return error
    if isinstance(ours, TimeoutError):
        error = exceptions.ConnectTimeoutError(pool, str(ours))
    else:
        error = exceptions.NewConnectionError(pool, str(ours))
    error.__cause__ = ours
    retries = arguments[_RETRIES_POSITION] if len(arguments) > _RETRIES_POSITION else keywords.get("retries")
    retries = pool.retries if retries is None else retries
    if getattr(retries, "total", retries) is False:
        return error
    wrapper = exceptions.MaxRetryError(pool, url, error)
    wrapper.__cause__ = error
    return wrapper
