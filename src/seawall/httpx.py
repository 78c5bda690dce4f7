"""httpx's clients, with every request under a `Dependency`."""

from typing import TYPE_CHECKING

from seawall._http_client.httpx import clients
from seawall._util.extras import needs_extra

with needs_extra("httpx"):
    import httpx
    import httpcore  # isort: skip

__all__ = ["AsyncClient", "Client"]

_LIBRARY = clients.HttpxLibrary(httpx, httpcore)


class Client(clients.SyncClient, httpx.Client):
    """`Client(dependency, base_url=...)`. It takes all the arguments of `httpx.Client` too."""

    _library = _LIBRARY
    if TYPE_CHECKING:
        send = httpx.Client.send  # type: ignore[assignment]


class AsyncClient(clients.AsyncClient, httpx.AsyncClient):
    """`AsyncClient(dependency, base_url=...)`. It takes all the arguments of `httpx.AsyncClient` too."""

    _library = _LIBRARY
    if TYPE_CHECKING:
        send = httpx.AsyncClient.send  # type: ignore[assignment]
