"""Every HTTP client, unmodified: bounded inside a request, refused when its host is down, and left alone outside."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pycurl
import pytest
import requests
import trustme
import urllib3

import seawall
from seawall._http_client import connecting
from seawall.auto._calls import hosts
from tests.auto.support import (
    CLIENTS,
    LONG,
    SOON,
    TIMEOUT,
    fetch,
    name_of,
    serve,
    serve_async,
    stats_of,
    with_httpx,
    with_long_timeout,
    with_requests,
    with_urllib,
    with_urllib3,
)
from tests.support.http_server import HttpServer, abort, chunks, drip, hang, reply
from tests.support.processes import free_port

pytestmark = pytest.mark.usefixtures("protected")
each_client = pytest.mark.parametrize("client", CLIENTS)
DRIPPING_BODY = drip(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")


def at_once(function):
    """The function's result for each client. The clients wait side by side, which keeps these tests short."""
    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        return dict(zip(CLIENTS, pool.map(function, CLIENTS), strict=True))


@each_client
def test_a_healthy_request_is_counted_under_its_host(client, server):
    assert fetch(client, "GET", server.url + "/warm") == b"ok"
    assert (stats_of(server).calls, stats_of(server).successes, len(server.requests)) == (1, 1, 1)


@pytest.mark.parametrize("fault", [hang, DRIPPING_BODY], ids=["hang", "drip"])
def test_a_late_host_gives_504_and_the_clients_own_error(fault):
    def run(client):
        with HttpServer() as server:
            server.script(fault)
            return serve(lambda: fetch(client, "GET", server.url)), len(server.requests)

    for client, (served, sent) in at_once(run).items():
        assert (served.status, served.seconds < SOON, sent <= 1) == (504, True, True), client
        assert isinstance(served.error, CLIENTS[client]), client


@each_client
def test_a_refusal_sends_nothing_and_is_the_clients_own_error(client, server):
    forced = seawall.override(name_of(server), "open", lasting=60, reason="test")
    served = serve(lambda: fetch(client, "GET", server.url))
    forced.lift()
    assert (served.status, server.connections) in ((503, 0), (504, 0))
    assert isinstance(served.error, CLIENTS[client])


@each_client
def test_a_lost_write_is_not_sent_again(client, server):
    server.script(abort)
    with seawall.deadline(SOON), pytest.raises(CLIENTS[client]):
        fetch(client, "POST", server.url)
    assert len(server.requests) == 1


def test_a_long_poll_and_a_slow_download_outside_a_request_are_left_alone(server):
    def slow(request):
        request.pause(1.5 * TIMEOUT)
        chunks(b"a", 1.5 * TIMEOUT, b"b")(request)

    server.script(slow)
    assert set(at_once(lambda client: fetch(client, "GET", server.url)).values()) == {b"ab"}


def test_background_work_is_never_refused(server):
    server.script(*[reply(503)] * 10, reply(200))
    assert [requests.get(server.url).status_code for _ in range(11)][-2:] == [503, 200]


@pytest.mark.waits
def test_a_host_that_keeps_failing_is_left_alone_and_others_are_not(server, other_server):
    server.script(reply(503))
    statuses = [serve(lambda: requests.get(server.url).raise_for_status()).status for _ in range(10)]
    assert (set(statuses) <= {503, 504}, len(server.requests) < 10) == (True, True)
    with seawall.deadline(20):
        assert with_requests("GET", other_server.url) == b"ok"


@with_long_timeout
def test_a_closed_port_gives_503():
    assert serve(lambda: with_requests("GET", f"http://127.0.0.1:{free_port()}")).status == 503


@with_long_timeout
def test_a_bug_stays_500_after_a_failure_that_was_overcome(server):
    server.script(reply(503), reply(200))
    assert serve(lambda: [with_requests("GET", server.url) for _ in range(2)] + 1).status == 500


def test_a_shorter_timeout_of_the_clients_own_holds(server):
    server.script(hang)
    with seawall.deadline(20), pytest.raises(requests.ReadTimeout, match=r"read timeout=0\.01"):
        requests.get(server.url, timeout=0.01)


def test_tls_is_bounded_too():
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    with HttpServer(context) as server, authority.cert_pem.tempfile() as bundle:
        server.script(reply(), DRIPPING_BODY)
        assert requests.get(server.url, verify=bundle).content == b"ok"
        served = serve(lambda: requests.get(server.url, verify=bundle))
    assert (served.status, served.seconds < SOON) == (504, True)


def test_a_resolver_that_hangs_is_bounded(server, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(connecting, "_addresses", lambda host, port: answered.wait(20) and ["127.0.0.1"])
    url = f"http://billing.invalid:{server.port}"
    served = serve(lambda: with_urllib3("GET", url))
    answered.set()
    assert (served.status, served.seconds < SOON) == (504, True)
    with seawall.deadline(20):
        assert with_urllib3("GET", url) == b"ok"


def test_behind_a_proxy_the_host_is_that_of_the_url(server, monkeypatch):
    monkeypatch.setattr("urllib.request._opener", None)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    for client in (with_requests, with_urllib, with_httpx):
        assert client("GET", "http://billing.invalid/") == b"ok"
    assert [(name, host.dependency.stats().calls) for name, host in hosts._hosts.items()] == [("billing.invalid", 3)]


def test_the_wait_for_a_full_pool_is_bounded(server, time_travel):
    time_travel.freeze()  # or the deadline could pass before the wait begins
    server.script(chunks(b"a", 30))
    with (
        urllib3.PoolManager(maxsize=1, block=True) as pool,
        httpx.Client(limits=httpx.Limits(max_connections=1), timeout=None) as client,
    ):
        held = pool.request("GET", server.url, preload_content=False)
        assert serve(lambda: pool.request("GET", server.url)).status == 504
        held.close()
        with client.stream("GET", server.url):
            assert serve(lambda: client.get(server.url)).status == 503


def test_a_curl_handle_keeps_its_own_options(server):
    handle = pycurl.Curl()
    handle.setopt(handle.URL, server.url.encode())
    with seawall.deadline(20):
        assert handle.perform_rb() == b"ok"
    server.script(hang)
    assert serve(handle.perform_rb).status == 504
    server.script(reply(after=1.5 * TIMEOUT))
    assert handle.duphandle().perform_rs() == "ok"
    assert stats_of(server).successes == 2


def test_a_transfer_in_a_curl_multi_is_bounded_and_its_handle_keeps_its_own_options(server, time_travel):
    def transfer():
        multi = pycurl.CurlMulti()
        multi.add_handle(handle)
        while multi.perform()[1]:
            multi.select(0.01)
        failures = multi.info_read()[2]
        multi.remove_handle(handle)
        return [code for _, code, _ in failures]

    handle = pycurl.Curl()
    handle.setopt(handle.URL, server.url)
    server.script(hang)
    time_travel.freeze()  # or the deadline could pass before the transfer begins
    served = serve(transfer)
    assert (served.result, served.seconds < SOON) == ([pycurl.E_OPERATION_TIMEDOUT], True)
    server.script(reply(after=1.5 * TIMEOUT))
    assert transfer() == []


async def test_an_aiohttp_sessions_middlewares_still_run(server):
    async def sign(request, send):
        request.headers["X-Signed"] = "yes"
        return await send(request)

    async with aiohttp.ClientSession(middlewares=[sign]) as session:
        await session.get(server.url)
        await session.get(server.url, middlewares=())
    assert (server.header("X-Signed"), stats_of(server).calls) == (["yes", None], 2)


@with_long_timeout
@pytest.mark.asyncio_loop
async def test_an_async_body_that_stalls_in_a_post_handler_is_bounded(server, time_travel):
    server.script(chunks(b"a", 30))

    async def use_up_the_time(response):
        time_travel.skip(LONG)

    async def handler():
        async with httpx.AsyncClient(timeout=None, verify=False, event_hooks={"response": [use_up_the_time]}) as client:
            await client.get(server.url)

    served = await serve_async(handler, "POST")
    assert (served.status, type(served.error).__mro__.count(httpx.ReadTimeout)) == (504, 1)
    assert served.seconds < SOON


@with_long_timeout
@pytest.mark.asyncio_loop
async def test_an_aiohttp_stream_that_stalls_is_bounded_until_the_response(server, time_travel):
    server.script(chunks(b"a", 0.1, b"b"), chunks(b"a", 2 * SOON))
    async with aiohttp.ClientSession() as session:

        async def read(response):
            time_travel.skip(LONG)
            return b"".join([chunk async for chunk in response.content.iter_any()])

        async def handler():
            return await read(await session.get(server.url))

        assert await read((await serve_async(lambda: session.get(server.url), "POST")).result) == b"ab"
        served = await serve_async(handler, "POST")
    assert (served.status, served.seconds < SOON, isinstance(served.error, aiohttp.ClientError)) == (504, True, True)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("HTTPS://user:p@ss@API.Example.com.:443/a@b?c", "api.example.com"),
        ("http://[::1]:8080", "[::1]:8080"),
        ("http://example.com?next=http://other", "example.com"),
        ("http://example.com:port/", None),
        ("ftp://example.com/", None),
    ],
)
def test_a_host_is_named_without_its_credentials(url, name):
    parts = hosts.split_url(url)
    assert (parts and hosts.name_of(*parts[:2])) == name


def test_the_table_of_hosts_is_bounded_but_has_room_for_a_configured_host(monkeypatch):
    monkeypatch.setenv("SEAWALL_API_STRIPE_COM__TIMEOUT", "7")
    names = {hosts.host_named(f"hook{number}.example").dependency.name for number in range(2 * hosts.MOST_HOSTS)}
    assert len(names) == hosts.MOST_HOSTS + 1
    assert hosts.OTHER_HOSTS in names
    assert hosts.host_named("api.stripe.com").dependency.timeout == 7


def test_a_timeout_from_the_settings_holds_outside_requests_too(server, monkeypatch):
    monkeypatch.setenv(f"SEAWALL_127_0_0_1_{server.port}__TIMEOUT", "50ms")
    server.script(hang)
    with pytest.raises(requests.Timeout):
        requests.get(server.url)
