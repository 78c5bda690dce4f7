import asyncio
import contextlib
import time

import pytest

from seawall._drill.service.proxy import FaultProxy

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


@pytest.fixture
async def link(tmp_path):
    """A proxy in front of a server that echoes, and a connection that has been through it once."""

    async def echo(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(2**16):
                writer.write(data)

    server = await asyncio.start_server(echo, "127.0.0.1", 0)
    proxy = FaultProxy("echo", ["127.0.0.1"], server.sockets[0].getsockname()[1])
    await proxy.listen(tmp_path)
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.listens_at)
    writer.write(REQUEST)
    assert await reader.readexactly(len(REQUEST)) == REQUEST
    yield proxy, reader, writer
    writer.close()
    await proxy.close()
    server.close()


async def test_a_hang_holds_bytes_back_until_the_mend(link):
    proxy, reader, writer = link
    proxy.begin("hang", 0)
    writer.write(b"held")
    writer.write_eof()
    reading = asyncio.create_task(reader.read())
    assert not (await asyncio.wait([reading], timeout=0.1))[0]
    proxy.mend()
    assert await reading == b"held"


async def test_an_outage_resets_connections_and_counts_those_that_it_refuses(link):
    proxy, reader, _ = link
    proxy.begin("outage", 0)
    with pytest.raises(ConnectionResetError):
        await reader.read()
    assert not proxy.admits_connection()
    proxy.mend()
    assert proxy.admits_connection()
    assert len(proxy.attempts) == 2


async def test_a_slow_reply_is_late(link):
    proxy, reader, writer = link
    proxy.begin("slow", 0.1)
    began = time.monotonic()
    writer.write(b"late")
    assert await reader.readexactly(4) == b"late"
    assert time.monotonic() - began >= 0.09


async def test_http_requests_are_counted_and_their_bodies_are_not(link):
    proxy, reader, writer = link
    for data in (b"a body", REQUEST):
        writer.write(data)
        await reader.readexactly(len(data))
    assert (proxy.protocol, len(proxy.attempts)) == ("HTTP", 2)
