"""The fault proxy: one listener for each dependency, which relays bytes and can hang, drop or delay them.

It never reads a protocol, beyond a glance at what the client sends, so TLS and every database pass through unchanged.
"""

import asyncio
import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Sequence

from seawall._drill.load import LOOPBACK

_CHUNK = 2**16
_REQUEST_LINE = re.compile(rb"[A-Z]{3,9} \S+ HTTP/1\.[01]\r\n")
_PROTOCOLS = {
    "HTTP": _REQUEST_LINE,
    "HTTP/2": re.compile(rb"PRI \* HTTP/2"),
    "TLS": re.compile(rb"\x16\x03"),
    # A length, and then a protocol version or the code that asks for encryption.
    "PostgreSQL": re.compile(rb"\x00\x00..(\x00\x03\x00|\x04\xd2\x16)", re.DOTALL),
    "Redis": re.compile(rb"\*\d+\r\n\$"),
}


class FaultProxy:
    """Stands in front of one dependency: `hosts` on `port`, or with no port the Unix socket at `hosts[0]`.

    `activity` counts connections and turns. A turn is whatever the client sends between two replies. `attempts` has the
    time of each HTTP request, or of each turn in other protocols, and of each connection that an outage refused.
    """

    def __init__(self, name: str, hosts: Sequence[str], port: int | None) -> None:
        self.name, self.hosts, self.port = name, hosts, port
        self.protocol = "TCP" if port is not None else "Unix socket"
        self.listens_at: int | str = 0
        self.activity = 0
        self.attempts: list[float] = []
        self.was_reached = False
        self._is_down = False
        self._delay = 0.0
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._relays: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    async def listen(self, folder: str) -> None:
        if self.port is None:
            # PostgreSQL's clients take only a folder, and add the file's usual name themselves.
            self.listens_at = os.path.join(folder, os.path.basename(self.hosts[0]))
            self._server = await asyncio.start_unix_server(self._accept, self.listens_at)
        else:
            self._server = await asyncio.start_server(self._accept, LOOPBACK, 0, backlog=1024)
            self.listens_at = self._server.sockets[0].getsockname()[1]

    def admits_connection(self) -> bool:
        """Count a connection that is about to be made, and say whether it would get through."""
        self.activity += 1
        if self._is_down:
            self.attempts.append(time.monotonic())
        return not self._is_down

    def begin(self, fault: str, slow_by: float) -> None:
        if fault == "hang":
            self._flowing.clear()
        elif fault == "slow":
            self._delay = slow_by
        else:
            self._is_down = True
            self._reset_connections()

    def mend(self) -> None:
        """What a hang held back is delivered now, as it would be by a server that had been paused."""
        self._is_down, self._delay = False, 0.0
        self._flowing.set()

    async def close(self) -> None:
        self._server.close()
        self._reset_connections()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _reset_connections(self) -> None:
        for relay, client in self._relays.items():
            _reset(client)
            relay.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._is_down:
            self.attempts.append(time.monotonic())
            _reset(writer)
            return
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays[relay] = writer
        relay.add_done_callback(self._relays.pop)

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        has_reply = True

        async def requests(to_server: asyncio.StreamWriter) -> None:
            nonlocal has_reply
            is_first = True
            while data := await from_client.read(_CHUNK):
                if is_first:
                    self._recognise(data)
                self._count(data, is_new_turn=has_reply)
                is_first = has_reply = False
                await self._forward(data, to_server)
            await self._forward_end(to_server)

        async def replies(from_server: asyncio.StreamReader) -> None:
            nonlocal has_reply
            while data := await from_server.read(_CHUNK):
                # Only the start of a reply is delayed, or the delay would grow with the reply's size.
                if self._delay and not has_reply:
                    await asyncio.sleep(self._delay)
                has_reply = True
                await self._forward(data, to_client)
            await self._forward_end(to_client)

        try:
            from_server, to_server = await self._connect()
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as directions:
                    directions.create_task(requests(to_server))
                    directions.create_task(replies(from_server))
        except* OSError:
            await self._flowing.wait()
            _reset(to_client)
        finally:
            to_client.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        for host in self.hosts:
            with contextlib.suppress(OSError):
                opening = asyncio.open_connection(host, self.port) if self.port else asyncio.open_unix_connection(host)
                streams = await opening
                self.was_reached = True
                return streams
        raise ConnectionRefusedError(self.name)

    async def _forward(self, data: bytes, writer: asyncio.StreamWriter) -> None:
        await self._flowing.wait()
        writer.write(data)
        await writer.drain()

    async def _forward_end(self, writer: asyncio.StreamWriter) -> None:
        await self._flowing.wait()
        writer.write_eof()

    def _recognise(self, data: bytes) -> None:
        self.protocol = next((name for name, start in _PROTOCOLS.items() if start.match(data)), self.protocol)

    def _count(self, data: bytes, *, is_new_turn: bool) -> None:
        self.activity += is_new_turn
        if _REQUEST_LINE.match(data) if self.protocol == "HTTP" else is_new_turn:
            self.attempts.append(time.monotonic())


def _reset(writer: asyncio.StreamWriter) -> None:
    """Close with a TCP reset, which is what a client gets from a server that has died."""
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()
