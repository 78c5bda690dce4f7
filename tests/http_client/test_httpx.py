"""What only httpx and httpx2 have: transports, auth flows, hooks and HTTP/2."""

import asyncio
import contextlib
import io
import socket
import threading

import h2.config
import h2.connection
import h2.events
import httpx
import httpx2
import pytest

import seawall
import seawall.httpx
import seawall.httpx2
from seawall._http_client.pool import Pool
from tests.http_client.helpers import api, promptly
from tests.http_client.kinds import HTTPX
from tests.support.http_server import drip, hang, reply


@pytest.fixture(params=HTTPX)
def kind(request):
    return request.param


@pytest.fixture
def library(kind):
    return httpx2 if kind.startswith("httpx2") else httpx


async def test_the_librarys_five_seconds_do_not_cut_a_longer_timeout_short(connect, library):
    seen = []
    transport = library.MockTransport(
        lambda request: seen.append(request.extensions["timeout"]) or library.Response(200)
    )
    await connect(api(60), transport=transport).send("GET", "http://api.test/")
    assert seen[0]["read"] is None or seen[0]["read"] > 30
    assert seen[0]["connect"] == 5


async def test_under_a_foreign_transport_only_a_first_connect_error_proves_that_nothing_was_sent(connect, library):
    ends = [library.ConnectError("refused"), library.ReadError("reset"), library.ConnectError("refused")]

    def handle(request):
        raise ends.pop(0)

    with pytest.raises(library.ReadError) as caught:
        await connect(api(), transport=library.MockTransport(handle)).send("POST", "http://api.test/")
    assert seawall.outcome_unknown(caught.value)
    assert len(ends) == 1


async def test_the_librarys_own_transport_is_bounded_and_keeps_its_limits(connect, library, kind, server):
    make = library.AsyncHTTPTransport if kind.endswith("async") else library.HTTPTransport
    transport = make(verify=False, retries=5, limits=library.Limits(max_keepalive_connections=0))
    client = connect(api(), mounts={"http://": transport})
    for _ in range(2):
        await client.send("GET", server.url)
    assert server.connections == 2
    server.script(drip(b"HTTP/1.1 200 OK\r\nX: "))
    with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded):
        await client.send("GET", server.url)


async def test_limits_stand_in_for_a_pool(connect, library, server):
    client = connect(api(), limits=library.Limits(max_connections=1))
    await asyncio.gather(*(client.send("GET", server.url) for _ in range(3)))
    assert server.connections == 1
    with pytest.raises(TypeError, match="not both"):
        connect(api(), limits=library.Limits(), pool=Pool())


async def test_a_refusal_after_an_auth_round_trip_proves_nothing(connect, library, server, refusing_url):
    class Token(library.Auth):
        def auth_flow(self, request):
            yield library.Request("POST", server.url)
            yield request

    with pytest.raises(library.ConnectError) as caught:
        await connect(api(), auth=Token()).send("POST", refusing_url)
    assert seawall.outcome_unknown(caught.value)
    assert server.header("X-Request-Timeout-Ms") == [None]


async def test_auth_sees_the_key_and_its_own_request_does_not_carry_it(connect, library, server):
    class Signing(library.Auth):
        def auth_flow(self, request):
            yield library.Request("POST", server.url + "/token")
            request.headers["Signed"] = request.headers["Idempotency-Key"]
            yield request

    await connect(api(), auth=Signing(), idempotency_keys=True).send("POST", server.url, b"pay")
    assert server.header("Idempotency-Key") == server.header("Signed")
    assert server.header("Signed")[0] is None


async def test_a_request_can_be_sent_twice_and_is_left_as_it_was(connect, server):
    client = connect(api(), idempotency_keys=True)
    request = client.raw.build_request("POST", server.url, content=b"pay")
    before = request.headers.raw, dict(request.extensions["timeout"])
    responses = [await client._do("send", "send", client.raw, request) for _ in range(2)]
    assert (request.headers.raw, request.extensions["timeout"]) == before
    assert [response.request.headers["Idempotency-Key"] for response in responses] == server.header("Idempotency-Key")
    assert len(set(server.header("Idempotency-Key"))) == 2
    assert "X-Request-Timeout-Ms" not in responses[0].request.headers


async def test_the_callers_trace_still_fires_and_elapsed_is_known(connect, kind, server):
    events = []

    async def atrace(event, info):
        events.append(event)

    trace = atrace if kind.endswith("async") else lambda event, info: events.append(event)
    client = connect(api())
    await client.send("GET", server.url, extensions={"trace": trace})
    assert "connection.connect_tcp.complete" in events
    stream = await client.open(server.url)
    await client.read_rest(stream)
    assert stream.raw.elapsed.total_seconds() > 0


async def test_a_url_without_a_scheme_is_the_callers_mistake(connect, library):
    dependency = api()
    with pytest.raises(library.UnsupportedProtocol):
        await connect(dependency).send("GET", "/path")
    assert (dependency.stats().attempts, dependency.stats().failures) == (1, 0)


@pytest.mark.parametrize("ours", [seawall.httpx, seawall.httpx2])
def test_an_async_client_works_in_one_event_loop_after_another(ours, server):
    client = ours.AsyncClient(api(attempts=1), verify=False)
    assert [asyncio.run(client.get(server.url)).status_code for _ in range(2)] == [200, 200]
    asyncio.run(client.aclose())


class Http2Server:
    """Speaks HTTP/2 without TLS. It answers `batch` requests at a time, or turns the second request away."""

    def __init__(self, listener, batch=1, turn_away=False):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.connections, self.bodies = 0, []
        self._batch, self._turn_away = batch, turn_away
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while sock := listener.accept()[0]:
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        peer, waiting = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False)), []
        peer.initiate_connection()
        with sock, contextlib.suppress(OSError, h2.exceptions.ProtocolError):
            while data := sock.recv(65536):
                events = peer.receive_data(data)
                self.bodies += [event.data for event in events if isinstance(event, h2.events.DataReceived)]
                waiting += [event.stream_id for event in events if isinstance(event, h2.events.StreamEnded)]
                if self._turn_away and self.connections == 1 and waiting and waiting[-1] > 1:
                    peer.close_connection(last_stream_id=1)
                elif len(waiting) >= self._batch:
                    while waiting:
                        peer.send_headers(waiting.pop(), [(":status", "200")], end_stream=True)
                sock.sendall(peer.data_to_send())


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("kind", ["httpx2-async", "httpx-async"])
async def test_http2_requests_share_one_connection(connect, listener):
    server = Http2Server(listener, batch=4)
    client = connect(api(), http1=False, http2=True, pool=Pool(max_connections=1, idle_timeout=60))
    for _ in range(2):
        answers = await asyncio.gather(*(client.send("GET", server.url) for _ in range(4)))
        assert [answer.raw.http_version for answer in answers] == ["HTTP/2"] * 4
    assert server.connections == 1


@pytest.mark.parametrize("kind", ["httpx2-sync", "httpx-sync"])
async def test_an_upload_that_an_http2_server_turns_away_is_sent_again_whole(connect, listener):
    server = Http2Server(listener, turn_away=True)
    client = connect(api(), http1=False, http2=True, pool=Pool(idle_timeout=60))
    await client.send("GET", server.url)
    assert (await client.send("PUT", server.url, io.BytesIO(b"whole"))).status == 200
    assert [body for body in server.bodies if body] == [b"whole", b"whole"]


async def test_a_hook_that_raises_for_status_is_retried_on_the_same_terms(connect, kind, server):
    async def acheck(response):
        response.raise_for_status()

    server.script(reply(503), reply(200), hang)
    check = acheck if kind.endswith("async") else lambda response: response.raise_for_status()
    client = connect(api(), event_hooks={"response": [check]}, pool=Pool(max_connections=1))
    assert (await client.send("GET", server.url)).status == 200
