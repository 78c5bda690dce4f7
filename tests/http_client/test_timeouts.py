"""`timeout` bounds a whole attempt by the wall clock, and the server is told of it."""

import asyncio
import logging
import pickle
import socket
import threading
import time

import pytest
import uvloop

import seawall
from tests.http_client.helpers import api, only, promptly
from tests.http_client.kinds import SYNC
from tests.support.http_server import chunks, drip, hang, reply

SLOW_REPLIES = {
    "silence": hang,
    "headers": drip(b"HTTP/1.1 200 OK\r\nX-Slow: "),
    "body": drip(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n"),
}


@pytest.mark.parametrize("slow", SLOW_REPLIES)
async def test_a_slow_reply_ends_at_the_timeout(connect, server, slow):
    server.script(SLOW_REPLIES[slow])
    dependency = api(0.12, attempts=1)
    client = connect(dependency)
    with promptly(), pytest.raises(seawall.AttemptTimeout) as caught:
        await client.send("GET", server.url)
    assert isinstance(caught.value, client.timeout_error)
    stats = dependency.stats()
    assert (stats.timeouts, stats.in_flight) == (1, 0)


@pytest.mark.parametrize("kind", SYNC)
async def test_a_last_byte_before_silence_does_not_start_the_timeout_afresh(connect, server):
    server.script(chunks(1.8, b"x", hang))
    client, began = connect(api(2, attempts=1)), time.monotonic()
    with pytest.raises(seawall.AttemptTimeout):
        await client.send("GET", server.url)
    assert time.monotonic() - began < 3.7


async def test_a_drip_over_tls_ends_at_the_timeout(connect, tls_server):
    tls_server.script(SLOW_REPLIES["body"])
    with promptly(), pytest.raises(seawall.AttemptTimeout):
        await connect(api(0.15, attempts=1), ca_file=tls_server.ca_file).send("GET", tls_server.url)


async def test_an_upload_that_is_read_slowly_ends_at_the_timeout(connect, server):
    def sip(request):
        while request.sock.recv(65536):
            request.pause(0.05)

    server.before_body = sip
    client = connect(api(0.2, attempts=1))
    with promptly(), pytest.raises(seawall.AttemptTimeout):
        await client.send("PUT", server.url, client.one_shot(bytes(32_000_000)))


@pytest.fixture
def resolver(monkeypatch):
    """Answers for names in .test alone: `hung.test` never, and `two.test` with a dead address and then a live one."""
    real, released, asked = socket.getaddrinfo, threading.Event(), []

    def getaddrinfo(host, port, *args, **options):
        name = host.decode() if isinstance(host, bytes) else host
        if not name.endswith(".test"):
            return real(host, port, *args, **options)
        asked.append(name)
        if name == "two.test":
            return real("127.0.0.2", port, *args, **options) + real("127.0.0.1", port, *args, **options)
        if name == "hung.test":
            released.wait(30)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    async def on_a_thread(loop, host, port, **options):
        return await asyncio.to_thread(getaddrinfo, host, port, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", on_a_thread)  # its own goes straight to libc
    yield asked
    released.set()


async def test_a_hung_name_lookup_ends_at_the_timeout_and_nothing_was_sent(connect, resolver, kind):
    dependency = api(0.08, attempts=2, total_timeout=20)
    with promptly(), pytest.raises(seawall.AttemptTimeout) as caught:
        await connect(dependency).send("POST", "http://hung.test/")
    assert not seawall.outcome_unknown(caught.value)
    assert dependency.stats().attempts == 2
    if kind in SYNC:
        assert len(resolver) <= 1


async def test_an_unknown_name_is_the_clients_connection_error(connect, resolver):
    client = connect(api())
    with pytest.raises(client.connection_error) as caught:
        await client.send("POST", "http://unknown.test/")
    assert not seawall.outcome_unknown(caught.value)


async def test_each_address_of_a_name_is_tried(connect, resolver, server):
    answer = await connect(api(attempts=1)).send("GET", f"http://two.test:{server.port}/")
    assert answer.status == 200
    assert server.header("Host") == [f"two.test:{server.port}"]


async def test_the_connect_timeout_is_separate_and_makes_a_post_safe_to_repeat(connect, mute_tls_url):
    dependency = api(25, attempts=2)
    client = connect(dependency, connect_timeout=0.05)
    with promptly(), pytest.raises(client.timeout_error) as caught:
        await client.send("POST", mute_tls_url)
    assert dependency.stats().attempts == 2
    assert not seawall.outcome_unknown(caught.value)


async def test_the_connect_timeout_does_not_bound_the_answer(connect, server):
    client = connect(api(), connect_timeout=0.15)
    server.script(reply(after=0.2))
    assert (await client.send("GET", server.url)).status == 200


async def test_a_requests_own_timeout_still_shortens(connect, server):
    server.script(hang)
    client = connect(api(25, attempts=1))
    with promptly(), pytest.raises((client.timeout_error, TimeoutError)):
        await client.send("GET", server.url, timeout=0.05)


async def test_a_deadline_shortens_the_attempt(connect, server):
    server.script(hang)
    client = connect(api(25))
    with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded) as caught:
        await client.send("GET", server.url)
    assert isinstance(caught.value, client.timeout_error)


async def test_nothing_is_sent_after_the_deadline(connect, server):
    with seawall.deadline(0), pytest.raises(seawall.DeadlineExceeded) as caught:
        await connect(api()).send("POST", server.url)
    assert not seawall.outcome_unknown(caught.value)
    assert server.connections == 0


async def test_the_server_is_told_the_time_left_less_a_margin(connect, server):
    client = connect(api(20))
    await client.send("GET", server.url, headers={"X-Request-Timeout-Ms": "99999"})
    with seawall.deadline(8):
        await client.send("GET", server.url)
    full, short = map(int, server.header("X-Request-Timeout-Ms"))
    assert 12_000 < full <= 19_950
    assert 1_000 < short <= 7_950


async def test_logs_and_notes_hold_no_path_query_or_credentials(connect, server, refusing_url, caplog):
    server.script(hang)
    for url in (server.url, refusing_url):
        client = connect(seawall.Dependency(f"logged-{id(caplog)}-{url[-5:]}", timeout=0.1, retry=None))
        with caplog.at_level(logging.INFO, "seawall"), pytest.raises(client.any_error) as caught:
            await client.send("GET", url.replace("//", "//user:secret1@") + "/secret2?token=secret3")
        assert "secret" not in " ".join(caught.value.__notes__)
    ours = " ".join(record.getMessage() for record in caplog.records if record.name.startswith("seawall"))
    assert f"GET {server.url}" in ours
    assert "secret" not in ours


async def test_our_errors_can_go_to_another_process(connect, server):
    with seawall.deadline(0), pytest.raises(seawall.DeadlineExceeded) as caught:
        await connect(api()).send("GET", server.url)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, seawall.DeadlineExceeded)
    assert (str(copy), copy.dependency) == (str(caught.value), "api")


@only(SYNC)
async def test_a_reused_connection_needs_no_thread(connect, server, monkeypatch):
    client, url = connect(api()), f"http://localhost:{server.port}"
    await client.send("GET", url)
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    assert client.raw.get(url).status_code == 200
    monkeypatch.undo()
    assert started == []


@only(["httpx2-async", "httpx-async", "aiohttp"])
async def test_the_callers_own_timeout_passes_through_uncounted(connect, server):
    server.script(hang)
    dependency = api()
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0.05):
            await connect(dependency).send("GET", server.url)
    assert not isinstance(caught.value, seawall.AttemptTimeout)
    stats = dependency.stats()
    assert (stats.attempts, stats.failures, stats.in_flight) == (1, 0, 0)
