"""What only aiohttp has: connectors, middlewares, WebSockets, and a body that comes after the response."""

import asyncio
import gc
import io
import subprocess
import sys
import threading

import aiohttp
import pytest
import vcr
from aiohttp import web
from aiohttp.test_utils import TestServer

import seawall
from seawall._http_client.aiohttp import hops
from seawall._http_client.pool import Pool
from seawall.aiohttp import ClientSession
from tests.http_client.helpers import api, until
from tests.support.http_server import chunks, hang, reply


async def test_a_body_that_came_within_the_attempt_can_still_be_iterated(server):
    parts = [bytes([number]) * 300_000 for number in range(3)]
    server.script(chunks(parts[0], 0.01, parts[1], 0.01, parts[2]))
    async with ClientSession(api(), server.url) as session, session.get("/") as response:
        assert session.dependency.stats().in_flight == 0
        assert b"".join([chunk async for chunk in response.content.iter_chunked(4096)]) == b"".join(parts)


async def test_an_event_stream_is_a_stream_unasked_and_its_content_alone_keeps_it_open(server):
    go_on = threading.Event()
    server.script(chunks(b"data: 1\n", go_on, b"data: 2\n", headers={"Content-Type": "text/event-stream"}))
    async with ClientSession(api()) as session:
        content = (await session.get(server.url)).content
        gc.collect(1)
        assert await content.readline() == b"data: 1\n"
        assert session.dependency.stats().in_flight == 1
        go_on.set()
        assert [line async for line in content] == [b"data: 2\n"]
        assert session.dependency.stats().in_flight == 0


async def test_the_callers_connector_is_used_and_its_limits_are_saturation(server, time_travel):
    server.script(chunks(hang))
    connector = aiohttp.TCPConnector(limit_per_host=1)
    with pytest.raises(TypeError, match="connector="):
        ClientSession(api(), connector=connector, pool=Pool(max_connections=3))
    async with ClientSession(api(), connector=connector) as session, session.stream("GET", server.url):
        waiting = asyncio.ensure_future(session.get(server.url))
        await until(lambda: connector._waiters)
        time_travel.skip(session.dependency.timeout / 2)
        with pytest.raises(seawall.BulkheadFull):
            await waiting


async def test_middlewares_and_raise_for_status_run_in_each_attempt(server):
    async def sign(request, send):
        request.headers["Signed"] = request.headers["Idempotency-Key"]
        return await send(request)

    server.script(reply(503))
    async with ClientSession(api(), idempotency_keys=True, middlewares=[sign], raise_for_status=True) as session:
        with pytest.raises(aiohttp.ClientResponseError):
            await session.post(server.url, data={"amount": "5"})
    assert [request.body for request in server.requests] == [b"amount=5"] * 3
    assert server.header("Content-Type") == ["application/x-www-form-urlencoded"] * 3
    assert server.header("Signed") == server.header("Idempotency-Key")


async def test_a_file_is_closed_after_the_last_attempt_as_aiohttp_would(server, tmp_path):
    (tmp_path / "upload").write_bytes(b"content")
    with open(tmp_path / "upload", "rb") as file:
        async with ClientSession(api()) as session, asyncio.timeout(10):
            await session.put(server.url, data=file)
            while not file.closed:
                await asyncio.sleep(0.005)
    assert server.header("Content-Length") == ["7"]


@pytest.mark.skipif(not hasattr(aiohttp, "UploadTracker"), reason="this aiohttp has no UploadTracker")
async def test_a_tracked_upload_is_not_repeated(server):
    server.script(reply(503), reply())
    async with ClientSession(api()) as session:
        assert (await session.put(server.url, data=b"x", upload_tracker=aiohttp.UploadTracker())).status == 503


async def test_a_websocket_passes_through_and_holds_no_slot():
    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        return socket

    app = web.Application()
    app.router.add_get("/", echo)
    async with TestServer(app) as server, ClientSession(api()) as session:  # noqa: SIM117
        async with session.ws_connect(server.make_url("/")) as socket:
            assert session.dependency.stats().in_flight == 0
            await socket.send_str("hello")
            assert await socket.receive_str() == "hello"


def test_nothing_warns_in_development_mode():
    script = """
import asyncio, seawall, seawall.aiohttp
async def main():
    await seawall.aiohttp.ClientSession(seawall.Dependency("api", timeout=1)).close()
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-X", "dev", "-W", "error", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


async def test_read_bufsize_still_sets_the_longest_line(server):
    server.script(chunks(bytes(300_000), 0.02, b"\nend"))
    async with seawall.aiohttp.ClientSession(api(), read_bufsize=2**20) as session, session.get(server.url) as response:
        assert [len(line) async for line in response.content] == [300_001, 3]


async def test_digest_auth_answers_its_challenge_in_each_attempt(server):
    challenge = reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'})
    server.script(challenge, reply(503), challenge, reply())
    async with ClientSession(api(), middlewares=[aiohttp.DigestAuthMiddleware("u", "p")]) as session:
        assert (await session.put(server.url, data=io.BytesIO(b"pay"))).status == 200
    assert [request.body for request in server.requests] == [b"pay"] * 4


async def test_a_middleware_that_fails_before_the_request_leaves_has_sent_nothing(server):
    async def fetch_token(request, send):
        raise aiohttp.ServerDisconnectedError

    async with ClientSession(api(), middlewares=[fetch_token]) as session:
        with pytest.raises(aiohttp.ServerDisconnectedError) as caught:
            await session.post(server.url)
    assert not seawall.outcome_unknown(caught.value)


@pytest.mark.parametrize("hook", ["send", "send_hop"])
async def test_a_hook_that_is_never_called_cannot_repeat_a_write(server, monkeypatch, hook):
    def lose_the_reply(request):
        raise ConnectionAbortedError

    if hook == "send":
        monkeypatch.delattr(hops.WatchedRequest, "send")
    else:
        monkeypatch.setattr(hops, "send_hop", lambda request, send: send(request))
    server.script(lose_the_reply)
    async with ClientSession(api()) as session:
        with pytest.raises(aiohttp.ClientConnectionError) as caught:
            await session.post(server.url, data=b"pay")
    assert len(server.requests) == 1
    assert seawall.outcome_unknown(caught.value)


@pytest.mark.parametrize("body", [{"json": {"cents": 5}}, {"data": {"cents": "5"}}, {"data": b"pay"}], ids=str)
async def test_a_session_that_is_in_use_records_and_replays_a_cassette(server, tmp_path, body):
    cassette = str(tmp_path / "cassette.yaml")
    server.script(reply(200, b"real"))
    async with ClientSession(api(), server.url, idempotency_keys=True) as session:
        await session.get("/")
        for mode in "once", "none":
            with vcr.use_cassette(cassette, record_mode=mode, match_on=["method", "uri", "body"]):
                assert await (await session.post("/", **body)).read() == b"real"
        with (
            vcr.use_cassette(cassette, record_mode="none"),
            pytest.raises(vcr.errors.CannotOverwriteExistingCassetteException),
        ):
            await session.post("/other")
    assert len(server.requests) == 2
