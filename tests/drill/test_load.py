import asyncio
import contextlib
import socket
import time

import pytest

from seawall._drill.load import LoadTarget, evenly, send, send_to

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextlib.asynccontextmanager
async def serving(reply):
    """A server that awaits `reply(request)` for the bytes of each answer. Yields its port and its connections."""
    connections = []

    async def converse(reader, writer):
        connections.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                writer.write(await reply(await reader.readuntil(b"\r\n\r\n")))

    async with await asyncio.start_server(converse, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], connections
        for writer in connections:
            writer.close()


def always(answer):
    async def reply(request):
        return answer

    return reply


def test_phases_follow_one_another():
    assert list(evenly((1, 2), (0.5, 4), start=-1)) == [-1, -0.5, 0, 0.25]


async def test_requests_leave_while_earlier_ones_are_unanswered():
    everyone = asyncio.Barrier(20)

    async def reply(request):
        await everyone.wait()
        return OK

    async with serving(reply) as (port, _):
        samples = await send([port], evenly((0.1, 200)), timeout=30)
    assert [sample.status for sample in samples] == [200] * 20
    assert samples[0].latency >= 0.09


async def test_a_late_sender_counts_its_own_delay():
    async with serving(always(OK)) as (port, _):
        [sample] = await send([port], [0], timeout=30, origin=time.monotonic() - 2)
    assert sample.ok
    assert 2 <= sample.lag <= sample.latency


async def test_ports_take_turns():
    busy = b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    async with serving(always(OK)) as (first, _), serving(always(busy)) as (second, _):
        samples = await send([first, second], evenly((0.1, 40)), timeout=30)
    assert [sample.status for sample in samples] == [200, 503, 200, 503]


async def test_an_idle_connection_is_used_again():
    answered = []

    def schedule():
        while len(answered) < 20:
            yield time.monotonic() - origin + 0.01

    async with serving(always(OK)) as (port, connections):
        origin = time.monotonic()
        samples = await send([port], schedule(), timeout=30, origin=origin, on_sample=answered.append)
    assert len(connections) < len(samples)


@pytest.mark.parametrize("answer", [b"", b"not HTTP at all\r\n\r\n"])
async def test_silence_and_nonsense_are_no_answer(answer):
    async with serving(always(answer)) as (port, _):
        [sample] = await send([port], [0], timeout=0.2)
    assert sample.status is None
    assert sample.latency < 10


async def test_a_refused_connection_is_no_answer():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        [sample] = await send([unheard.getsockname()[1]], [0], timeout=1)
    assert not sample.ok


@pytest.mark.parametrize(
    ("answer", "is_whole"),
    [
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, True),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", True),
        (b"HTTP/1.0 200 OK\r\n\r\nok", True),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok", False),
    ],
)
async def test_a_target_judges_the_whole_body_however_it_is_framed(answer, is_whole):
    async def answer_and_close(reader, writer):
        await reader.readline()
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(answer_and_close, "127.0.0.1", 0) as server:
        target = LoadTarget(*server.sockets[0].getsockname(), lambda: b"\n", lambda status, body: body == b"ok")
        [sample] = await send_to([target], [0], timeout=30)
    assert sample.ok is is_whole
