"""httpx2's clients, with every request under a `Dependency`."""

from typing import TYPE_CHECKING

from seawall._http_client.httpx import clients
from seawall._util.extras import needs_extra

with needs_extra("httpx2"):
    import httpx2
    import httpcore2  # isort: skip

__all__ = ["AsyncClient", "Client"]

_LIBRARY = clients.HttpxLibrary(httpx2, httpcore2)


class Client(clients.SyncClient, httpx2.Client):
    """`Client(dependency, base_url=...)`. It takes all the arguments of `httpx2.Client` too."""

    _library = _LIBRARY
    if TYPE_CHECKING:
        send = httpx2.Client.send  # type: ignore[assignment]


class AsyncClient(clients.AsyncClient, httpx2.AsyncClient):
    """`AsyncClient(dependency, base_url=...)`. It takes all the arguments of `httpx2.AsyncClient` too."""

    _library = _LIBRARY
    if TYPE_CHECKING:
        send = httpx2.AsyncClient.send  # type: ignore[assignment]
