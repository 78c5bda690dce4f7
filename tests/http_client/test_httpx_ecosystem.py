"""The httpx clients beside users' mocks, shared transports and signers, and on a release that drops a hook."""

import copy
import itertools
import pickle
import ssl

import httpcore
import httpcore2
import httpx
import httpx2
import pytest
import respx
import vcr

import seawall
import seawall.httpx
from seawall._http_client.httpx import private_names
from seawall._http_client.httpx.trace import Trace
from seawall._util.version_checks import UnsupportedVersion
from tests.http_client.helpers import api, only
from tests.http_client.kinds import HTTPX
from tests.support.http_server import abort, hang, reply

KEY = "Idempotency-Key"
# respx and pytest-httpx do not mock httpx2.
only_httpx = only(["httpx-sync", "httpx-async"])


@pytest.fixture(params=HTTPX)
def kind(request):
    return request.param


@pytest.fixture
def library(kind):
    return httpx2 if kind.startswith("httpx2") else httpx


@pytest.fixture
def real_transport(kind, library):
    make = library.AsyncHTTPTransport if kind.endswith("async") else library.HTTPTransport
    return lambda **options: make(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), **options)


@pytest.fixture
def wrap(library):
    class Wrapper(library.BaseTransport, library.AsyncBaseTransport):
        """Hides a transport, as caches and tracers do."""

        def __init__(self, inner):
            self.inner = inner

        def handle_request(self, request):
            return self.inner.handle_request(request)

        async def handle_async_request(self, request):
            return await self.inner.handle_async_request(request)

    return Wrapper


@only_httpx
@pytest.mark.parametrize("using", ["httpcore", "httpx"])
async def test_respx_answers_and_its_timeout_does_not_repeat_a_write(connect, server, using):
    client = connect(api())
    with respx.mock(using=using) as mock:
        mock.get(server.url).side_effect = [httpx.Response(503), httpx.Response(200, text="mock")]
        charge = mock.post(server.url).mock(side_effect=httpx.ReadTimeout)
        assert (await client.send("GET", server.url)).body == b"mock"
        with pytest.raises(httpx.ReadTimeout):
            await client.send("POST", server.url, b"pay")
        assert charge.call_count == 1
    assert server.connections == 0


@only_httpx
async def test_respx_answers_for_a_client_with_a_proxy(connect, server):
    with respx.mock() as mock:
        mock.get("https://api.test/").respond(text="mock")
        assert (await connect(api(), proxy=server.url).send("GET", "https://api.test/")).body == b"mock"
    assert server.connections == 0


@only_httpx
async def test_pytest_httpx_answers_each_attempt(connect, server, httpx_mock):
    httpx_mock.add_exception(httpx.ConnectError("refused"))
    httpx_mock.add_response(match_content=b"pay", text="mock")
    assert (await connect(api()).send("POST", server.url, b"pay")).body == b"mock"
    assert server.connections == 0


async def test_a_client_made_before_a_cassette_records_and_replays(connect, server, tmp_path):
    client, path = connect(api()), str(tmp_path / "cassette.yaml")
    with vcr.use_cassette(path):
        recorded = await client.send("POST", server.url, b"pay")
    with vcr.use_cassette(path, record_mode="none"):
        assert (await client.send("POST", server.url, b"pay")).body == recorded.body
        with pytest.raises(vcr.errors.CannotOverwriteExistingCassetteException):
            await client.send("POST", server.url + "/other", b"pay")
    assert len(server.requests) == 1


async def test_an_app_in_the_same_process_is_retried(connect, kind, library):
    statuses = iter([503, 200])

    def wsgi(environ, start_response):
        start_response(f"{next(statuses)} Status", [])
        return [environ["wsgi.input"].read()]

    async def asgi(scope, receive, send):
        await send({"type": "http.response.start", "status": next(statuses)})
        await send({"type": "http.response.body", "body": (await receive())["body"]})

    transport = library.ASGITransport(asgi) if kind.endswith("async") else library.WSGITransport(wsgi)
    answer = await connect(api(), transport=transport).send("PUT", "http://app.test/", b"echo")
    assert (answer.status, answer.body) == (200, b"echo")


async def test_clients_that_share_a_transport_keep_their_own_pools(connect, real_transport, server):
    transport, one = real_transport(), seawall.Pool(max_connections=1)
    first, second = (connect(api(), transport=transport, pool=one) for _ in range(2))
    stream = await first.open(server.url)
    assert (await second.send("GET", server.url)).status == 200
    await first.close_stream(stream)


def test_a_plain_client_can_share_a_transport(server):
    transport = httpx.HTTPTransport(verify=False)
    ours = seawall.httpx.Client(api(), transport=transport, pool=seawall.Pool(max_connections=1))
    with ours, ours.stream("GET", server.url):
        assert httpx.Client(transport=transport).get(server.url).status_code == 200


async def test_a_wrapped_transport_does_not_keep_its_retries(
    connect, kind, library, real_transport, wrap, refusing_url
):
    events = []

    async def atrace(event, info):
        events.append(event)

    trace = atrace if kind.endswith("async") else lambda event, info: events.append(event)
    client = connect(api(attempts=2), transport=wrap(real_transport(retries=3)))
    with pytest.raises(library.ConnectError) as caught:
        await client.send("POST", refusing_url, extensions={"trace": trace})
    assert events.count("connection.connect_tcp.started") == 2
    assert not seawall.outcome_unknown(caught.value)


@pytest.mark.parametrize("hook", ["trace", "pool", "transport"])
@pytest.mark.parametrize("ending", [abort, hang])
async def test_a_hook_that_stops_firing_never_repeats_a_write(connect, server, monkeypatch, hook, ending):
    owner, name = {
        "trace": (Trace, "_on_event"),
        "pool": (private_names, "set_pool"),
        "transport": (private_names, "wrap_transports"),
    }[hook]
    monkeypatch.setattr(owner, name, lambda *arguments: None)
    server.script(ending)
    client = connect(api(), timeout=(10, 0.05, 10, 10))
    with pytest.raises(client.connection_error) as caught:
        await client.send("POST", server.url, b"pay")
    assert seawall.outcome_unknown(caught.value)
    assert client.raw.dependency.stats().attempts == 1


@pytest.mark.parametrize(("library", "core"), [(httpx, httpcore), (httpx2, httpcore2)])
def test_a_release_without_a_private_name_is_refused_by_name(monkeypatch, library, core):
    monkeypatch.delattr(library._multipart, "MultipartStream")
    with pytest.raises(UnsupportedVersion, match=f"{library.__name__} {library.__version__}.*MultipartStream"):
        private_names.check(library, core)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_auth_signs_each_attempt_from_the_callers_request(connect, library, server, is_streamed):
    nonces = itertools.count()

    class Signing(library.Auth):
        requires_request_body = True

        def auth_flow(self, request):
            assert "Signature" not in request.headers
            request.headers["Signature"] = f"{request.headers[KEY]} {request.content.decode()}"
            request.url = request.url.copy_add_param("nonce", next(nonces))
            yield request

    sent = []

    def handle(request):
        sent.append((request.url.query, request.headers["Signature"], request.content))
        if len(sent) == 1:
            raise library.ConnectError("refused")
        return library.Response(200)

    client = connect(api(), auth=Signing(), transport=library.MockTransport(handle))
    body = client.one_shot(b"pay") if is_streamed else b"pay"
    await client.send("POST", "http://api.test/", body, headers={KEY: "k"})
    assert sent == [(b"nonce=0", "k pay", b"pay"), (b"nonce=1", "k pay", b"pay")]


@pytest.mark.parametrize("headers", [{}, {KEY: "mine"}])
async def test_a_key_follows_an_upgrade_to_https_and_the_write_is_retried(connect, library, headers):
    keys = []

    def handle(request):
        keys.append(request.headers.get(KEY))
        if request.url.scheme == "http":
            return library.Response(308, headers={"Location": "https://api.test/"})
        return library.Response(503 if len(keys) == 2 else 201)

    client = connect(api(), transport=library.MockTransport(handle), idempotency_keys=True)
    assert (await client.send("POST", "http://api.test/", b"pay", headers=headers)).status == 201
    assert keys[0]
    assert keys == [headers.get(KEY, keys[0])] * 4


async def test_a_redirect_that_the_caller_follows_has_no_generated_key(connect, server, elsewhere):
    server.script(reply(307, headers={"Location": elsewhere.url}))
    answer = await connect(api(), idempotency_keys=True).send("POST", server.url, follow_redirects=False)
    assert KEY not in answer.raw.next_request.headers


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
async def test_errors_keep_their_types_when_duplicated(connect, library, server, refusing_url, duplicate):
    server.script(hang)
    client = connect(api(attempts=1))
    with pytest.raises(library.ConnectError) as refused:
        await client.send("POST", refusing_url)
    with seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded) as late:
        await client.send("POST", server.url)
    for error in (refused.value, late.value):
        twin = duplicate(error)
        assert (type(twin), str(twin), twin.request.url) == (type(error), str(error), error.request.url)
        assert seawall.outcome_unknown(twin) == seawall.outcome_unknown(error)
