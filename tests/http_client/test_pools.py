"""Connections, counted at the server."""

import asyncio
import os
import socket
import threading

import pytest

import seawall
from seawall._calls.pool_usage import pool_usages
from seawall._http_client.pool import Pool
from tests.http_client.helpers import api, only, promptly, until
from tests.http_client.kinds import ASYNC, HTTPX, SYNC
from tests.support.http_server import chunks, hang, reply


def together(count):
    """A step that answers once that many requests are waiting."""
    barrier = threading.Barrier(count)

    def step(request):
        barrier.wait(20)
        reply()(request)

    return step


async def send_many(client, url, count):
    return await asyncio.gather(*(client.send("GET", url) for _ in range(count)))


async def test_a_connection_is_reused_and_closed_with_its_client(connect, server, tls_server):
    client = connect(api(), ca_file=tls_server.ca_file, pool=Pool(idle_timeout=60))
    for _ in range(4):
        for target in (server, tls_server):
            assert (await client.send("GET", target.url)).body == b"ok"
    assert (server.connections, tls_server.connections) == (1, 1)
    await client.close()
    await until(lambda: not server.open and not tls_server.open)


async def test_certificates_are_still_checked(connect, tls_server):
    client = connect(api(attempts=1))
    with pytest.raises(client.connection_error, match="CERTIFICATE_VERIFY_FAILED"):
        await client.send("GET", tls_server.url)
    client = connect(api(attempts=1), ca_file=tls_server.ca_file)
    with pytest.raises(client.connection_error, match=r"mismatch|match"):
        await client.send("GET", f"https://127.0.0.1:{tls_server.port}")
    assert tls_server.requests == []


async def test_requests_wait_their_turn_for_a_connection(connect, server):
    server.script(reply(after=0.01))
    answers = await send_many(connect(api(), pool=Pool(max_connections=2)), server.url, 6)
    assert [answer.status for answer in answers] == [200] * 6
    assert server.connections <= 2


@only(ASYNC)
async def test_the_pool_is_as_large_as_the_bulkhead(connect, server):
    server.script(together(110))
    client = connect(api(25, bulkhead=seawall.Bulkhead(110)), pool=Pool(idle_timeout=60), connect_timeout=None)
    await send_many(client, server.url, 110)
    await send_many(client, server.url, 110)
    assert server.connections == 110


async def test_surplus_idle_connections_are_closed(connect, server):
    server.script(together(3))
    await send_many(connect(api(), pool=Pool(max_idle=1, idle_timeout=60)), server.url, 3)
    await until(lambda: len(server.open) == 1)


async def test_a_connection_is_not_used_after_its_idle_timeout(connect, server):
    client = connect(api(), pool=Pool(idle_timeout=0.02))
    await client.send("GET", server.url)
    await asyncio.sleep(0.04)
    await client.send("GET", server.url)
    assert server.connections == 2


async def test_a_busy_connection_retires_by_age(connect, server):
    server.script(reply(after=0.02))
    dependency = api()
    client = connect(dependency, pool=Pool(idle_timeout=None, max_age=0.05))
    for _ in range(6):
        await client.send("POST", server.url)
    assert server.connections >= 2
    assert dependency.stats().failures == 0


async def test_a_wait_for_the_pool_is_saturation_and_not_the_servers_fault(connect, server, brief_pool_wait):
    server.script(chunks(hang))
    dependency = api()
    client = connect(dependency, pool=Pool(max_connections=1))
    stream = await client.open(server.url)
    with promptly(), pytest.raises(seawall.BulkheadFull, match="connections") as caught:
        await client.send("POST", server.url)
    assert isinstance(caught.value, client.connection_error)
    assert not seawall.outcome_unknown(caught.value)
    assert (dependency.stats().failures, len(server.requests)) == (0, 1)
    await client.close_stream(stream)


@only(["httpx2-async", "requests", "aiohttp"])
async def test_a_timeout_after_a_long_wait_for_the_pool_is_not_blamed_on_the_server(connect, server, time_travel):
    server.script(chunks(hang), hang)
    dependency = seawall.Dependency("crowded", timeout=30)
    client = connect(dependency, pool=Pool(max_connections=1))
    stream = await client.open(server.url)
    failures = dependency.stats().failures
    waiting = asyncio.ensure_future(client.send("GET", server.url, timeout=client.read_timeout(0.1)))
    await until(lambda: any(pool.queued for pool in pool_usages() if pool.dependency == "crowded"))
    time_travel.skip(5)
    await client.close_stream(stream)
    with pytest.raises(client.timeout_error):
        await waiting
    assert dependency.stats().failures == failures
    await until(lambda: len(server.requests) == 2)
    assert int(server.header("X-Request-Timeout-Ms")[1]) < 25_000


@only(ASYNC)
async def test_the_pool_survives_rounds_of_cancellation(connect, server):
    dependency = api()
    client = connect(dependency, pool=Pool(max_connections=5))
    for round_number in range(60):
        tasks = [asyncio.ensure_future(client.send("GET", server.url)) for _ in range(20)]
        for _ in range(1 + round_number % 20):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert dependency.stats().in_flight == 0
    await until(lambda: len(server.open) <= 5)

    def only_new(request, five=together(5)):  # noqa: B008
        (five if request.path == "/new" else reply())(request)

    server.script(only_new)
    with promptly():
        assert [answer.status for answer in await send_many(client, server.url + "/new", 5)] == [200] * 5


@only(SYNC + ASYNC[:2])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_leaves_its_parents_connections_alone(connect, tls_server):
    client = connect(api(), ca_file=tls_server.ca_file, pool=Pool(max_connections=1, idle_timeout=60))
    await client.send("GET", tls_server.url)
    if (child := os.fork()) == 0:
        statuses = []
        try:
            thread = threading.Thread(target=lambda: statuses.append(asyncio.run(client.send("GET", tls_server.url))))
            thread.start()
            thread.join(20)
        finally:
            os._exit(0 if statuses and statuses[0].status == 200 else 1)
    assert (await asyncio.to_thread(os.waitpid, child, 0))[1] == 0
    assert (await client.send("POST", tls_server.url)).status == 200
    assert tls_server.connections == 2


async def test_a_proxy_is_used_and_bounded(connect, server):
    server.script(reply(503), reply(), hang)
    client = connect(api(), proxy=server.url)
    assert (await client.send("GET", "http://behind.test/path")).status == 200
    assert [request.path for request in server.requests] == ["http://behind.test/path"] * 2
    assert server.connections == 1
    with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded):
        await client.send("GET", "http://behind.test/path")


def tunnel_to(port):
    def pipe(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
        except OSError:
            pass

    def step(request):
        with socket.create_connection(("127.0.0.1", port)) as far:
            request.send_head(200, {})
            threading.Thread(target=pipe, args=(far, request.sock), daemon=True).start()
            pipe(request.sock, far)

    return step


async def test_tls_goes_through_a_proxys_tunnel_which_is_reused(connect, server, tls_server):
    server.script(tunnel_to(tls_server.port))
    client = connect(api(), proxy=server.url, ca_file=tls_server.ca_file, pool=Pool(idle_timeout=60))
    for _ in range(2):
        assert (await client.send("POST", tls_server.url, b"pay")).status == 200
    assert [request.method for request in server.requests] == ["CONNECT"]
    assert server.header("X-Request-Timeout-Ms") == [None]
    assert all(tls_server.header("X-Request-Timeout-Ms"))


@only([*HTTPX, "requests"])
async def test_an_idle_connection_to_one_host_makes_room_for_another(connect, server, elsewhere):
    client = connect(api(), pool=Pool(max_connections=1))
    await client.send("GET", server.url)
    await client.send("GET", elsewhere.url)
    await until(lambda: not server.open)


@pytest.mark.parametrize(
    "setting",
    [{"max_connections": 0}, {"max_connections": 2.5}, {"max_idle": -1}, {"idle_timeout": 0}, {"max_age": "long"}],
)
def test_a_bad_pool_setting_is_refused_by_name(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Pool(**setting)


@pytest.mark.parametrize(
    "setting", [{"connect_timeout": 0}, {"idle_timeout": float("nan")}, {"idempotent": "yes"}, {"pool": 5}]
)
async def test_a_bad_client_setting_is_refused_by_name(connect, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        connect(api(), **setting)


@pytest.mark.parametrize(("status", "attempts"), [(407, 1), (403, 1), (503, 3)])
async def test_a_proxy_that_refuses_the_tunnel_is_asked_again_only_if_it_is_unavailable(
    connect, server, refusing_url, status, attempts
):
    server.script(reply(status))
    dependency = api()
    client = connect(dependency, proxy=server.url)
    with pytest.raises(client.any_error):
        await client.send("GET", refusing_url.replace("http:", "https:"))
    assert len(server.requests) == attempts
    assert dependency.stats().failures == (attempts if status == 503 else 0)
