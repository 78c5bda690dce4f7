"""A rate limit for each client of a server: whose request this is, and what it costs."""

import logging
from collections.abc import Callable

from seawall._calls.rate_limiter.limiter import Key, RateLimiter, key_text
from seawall._server.clients import ClientAddress, is_untrusted_proxy, log_identifier, peer_address
from seawall._server.request import Request
from seawall._server.routes import Limits
from seawall._util import events

KeyFunction = Callable[[Request], Key | None]

_SHARED_LIMIT = (
    "all the clients behind the proxy at {proxy} share one rate limit, since its forwarded addresses are not believed. "
    "If the proxy is yours, name it: key=seawall.client_ip(trusted_proxies=[...])"
)


def as_limiter(limits: Limits | None, name: str) -> RateLimiter | None:
    return limits if limits is None or isinstance(limits, RateLimiter) else RateLimiter(limits, name=name)


class Quota:
    def __init__(self, limiter: RateLimiter, key: KeyFunction | None, cost: int) -> None:
        if key is None:
            raise TypeError(
                "a rate limit needs key=, which says whose request it is: seawall.client_ip(trusted_proxies=...), "
                'or a function such as lambda request: request.headers.get("x-api-key")'
            )
        for limit in limiter.limits:
            if cost > limit.largest_cost:
                raise ValueError(f"a Route cost of {cost} can never pass {limit}: the most is {limit.largest_cost}")
        self.limiter = limiter
        self.cost = cost
        self._key = key

    def key(self, request: Request) -> str:
        key = client_key(self._key, request)
        if key.startswith("\n") and is_untrusted_proxy(request, key[1:]):
            events.log(logging.WARNING, "untrusted proxy", _SHARED_LIMIT.format(proxy=client_in_logs(key)))
        return key


def client_key(key_function: KeyFunction, request: Request) -> str:
    """Whose request this is. Without a usable key it counts against its socket's address."""
    request.headers.misled = False
    key = key_function(request)
    # Leaving the key out must not lift the limit, nor sending a second one that the application will ignore.
    if key is None or not (text := key_text(key)) or request.headers.misled:
        key = text = peer_address(request)
    # No header can hold a line break, so nobody can use up an address's limit by giving it as their key.
    return f"\n{text}" if isinstance(key, ClientAddress) else text


def client_in_logs(key: Key) -> str:
    return log_identifier(key_text(key).removeprefix("\n"))
