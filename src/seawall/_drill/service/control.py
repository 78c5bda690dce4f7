"""The drill's end of the hooks: answers each "where do I connect?", and keeps a fault proxy for each dependency.

A question and its answer are one line of JSON each, on a connection of their own. `hooks` is the other end.
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any

from seawall._drill.load import LOOPBACK
from seawall._drill.service.addresses import address_name, is_loopback, may_reach, plain_host, read_permission
from seawall._drill.service.proxy import FaultProxy
from seawall._drill.service.settings import DrillSettings

MOST_DEPENDENCIES = 100


class Control:
    """`blocked` names the remote addresses that were refused. `must_stop` says why the drill cannot go on."""

    def __init__(self, settings: DrillSettings, own_ports: Collection[int]) -> None:
        self.proxies: list[FaultProxy] = []
        self.blocked: list[str] = []
        self.unhooked_libraries: list[str] = []
        self.must_stop: str | None = None
        self.on_process_group: Callable[[int], object] = lambda group: None
        self._permissions = [read_permission(text) for text in settings.allow]
        self._allowed_libraries = settings.allow_libraries
        self._direct_ports = set(own_ports)
        self._known: dict[tuple[str, int | None], asyncio.Task[FaultProxy | None]] = {}
        self._token = secrets.token_hex(16)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Yield what the hooks need to find this server."""
        with socket.socket() as closed, tempfile.TemporaryDirectory(prefix="drill") as self._folder:
            # A port that is bound and not listening refuses connections, and no other program can take it.
            closed.bind((LOOPBACK, 0))
            self._closed_port: int = closed.getsockname()[1]
            self._direct_ports.add(self._closed_port)
            server = await asyncio.start_server(self._converse, LOOPBACK, 0, backlog=1024)
            try:
                yield f"{server.sockets[0].getsockname()[1]} {self._token}"
            finally:
                server.close()
                for proxy in self.proxies:
                    await proxy.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio logs an error for a connection's task that ends cancelled, as it does after Ctrl-C.
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            token, _, question = (await reader.readline()).partition(b" ")
            if secrets.compare_digest(token, self._token.encode()):
                writer.write(json.dumps(await self._answer(json.loads(question))).encode() + b"\n")

    async def _answer(self, question: dict[str, Any]) -> object:
        self.on_process_group(question["group"])
        if "library" in question:
            return self._allows_library(question["library"])
        if "host" in question:
            return await self.redirect(question["host"], question["port"])
        allowed_hosts = [host for host, port in self._permissions if port is None]
        return {"allowed_hosts": allowed_hosts, "closed_port": self._closed_port}

    def _allows_library(self, library: str) -> bool:
        if library not in self._allowed_libraries:
            self.must_stop = (
                f"the service uses {library}, whose connections the drill can neither break nor keep on this machine. "
                f"If all that it connects to may take this load, add --allow-library {library}"
            )
        elif library not in self.unhooked_libraries:
            self.unhooked_libraries.append(library)
        return library in self._allowed_libraries

    async def redirect(self, host: str, port: int | None) -> int | str | None:
        """The loopback port or the Unix socket to connect to instead, or None to connect as asked."""
        if port is None:
            if host.startswith(self._folder):
                return None
        elif is_loopback(host) and port in self._direct_ports:
            return None
        key = (host if port is None else plain_host(host)), port
        if key not in self._known:
            if len(self._known) < MOST_DEPENDENCIES:
                self._known[key] = asyncio.create_task(self._proxy_for(*key))
            else:
                self.must_stop = f"the service connects to more than {MOST_DEPENDENCIES} addresses"
        proxy = await self._known[key] if key in self._known else None
        if proxy is not None and proxy.admits_connection():
            return proxy.listens_at
        return self._closed_port if port is not None else os.path.join(self._folder, "closed", os.path.basename(host))

    async def _proxy_for(self, host: str, port: int | None) -> FaultProxy | None:
        name, hosts = address_name(host, port), [host] if port is None else await resolve(host, port)
        if port is not None and not may_reach(host, port, hosts, self._permissions):
            self.blocked.append(name)
            return None
        for proxy in self.proxies:
            # `localhost` and 127.0.0.1 are one server. Two remote names on one address may well be two.
            if proxy.port == port and any(is_loopback(each) and each in proxy.hosts for each in hosts):
                return proxy
        self.proxies.append(proxy := FaultProxy(name, hosts, port))
        await proxy.listen(tempfile.mkdtemp(dir=self._folder))
        if isinstance(proxy.listens_at, int):
            self._direct_ports.add(proxy.listens_at)
        return proxy


async def resolve(host: str, port: int) -> list[str]:
    """The proxy connects to these very addresses, so a name cannot lead elsewhere after it has been judged."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(address[0]) for *_, address in found))
