"""One request of a session and its attempts: the copy that each attempt sends, and the timeouts of each hop."""

from collections.abc import Hashable
from typing import Any
from urllib.parse import urlsplit

import requests

from seawall._http_client import keys
from seawall._http_client.bodies import Body
from seawall._http_client.connections import Connections
from seawall._http_client.exchange import ObservedExchange
from seawall._http_client.options import ClientOptions, shortest
from seawall._http_client.requests import pool, signing

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class RequestsExchange(pool.Urllib3Exchange):
    # requests follows a redirect by calling `send` again with this.
    redirect: requests.PreparedRequest | None = None

    def __init__(
        self, options: ClientOptions, request: requests.PreparedRequest, connections: Connections, timeout: Any
    ) -> None:
        method, origin, body = str(request.method).upper(), origin_of(request.url), Body([request.body])
        path = urlsplit(request.url or "").path
        super().__init__(options, method, origin, path, request.headers, body, request=request, response=None)
        self.request = request
        self.connections = connections
        self._timeout = timeout
        self._requests = signing.AttemptRequests(request)

    def first_request(self) -> requests.PreparedRequest:
        """The request for an attempt's first hop."""
        request = self._requests.next(self.key(self._identify) if self.needs_key else None)
        self.error_attributes["request"] = request
        return request

    def hop_timeout(self) -> Any:
        """The `timeout=` for a hop. It is the only bound on an adapter whose sockets we cannot wrap."""
        timeout = self._timeout
        limits = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        if len(limits) != 2 or not all(limit is None or isinstance(limit, int | float) for limit in limits):
            return timeout
        connect, self.read_timeout = limits
        left = self.longest_wait()
        return shortest(connect, self.options.connect_timeout, left), shortest(self.read_timeout, left)

    def _identify(self) -> Hashable:
        request = self._requests.unsigned
        return keys.identity(str(request.method), request.url, [request.body], str(request.headers.get("content-type")))


class ObservedRequestsExchange(RequestsExchange, ObservedExchange):
    pass


def origin_of(url: str | None) -> str:
    parts = urlsplit(url or "")
    host = parts.netloc.rpartition("@")[2].lower()
    return f"{parts.scheme}://{host.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ''))}"
