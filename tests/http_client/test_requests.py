"""What only requests has: adapters, hooks and prepared requests."""

import copy
import io
import pickle
import uuid

import pytest
import requests
import responses
import urllib3
import vcr

import seawall
import seawall.requests
from seawall._http_client.pool import Pool
from seawall._http_client.requests import pool
from tests.http_client.helpers import api, promptly
from tests.support.http_server import chunks, drip, hang, reply


@pytest.fixture
def session():
    with seawall.requests.Session(api(), idempotency_keys=True, pool=Pool(max_connections=1)) as session:
        session.trust_env = False
        yield session


def test_a_mounted_adapter_is_bounded_and_its_retries_do_not_multiply(session, server):
    adapter = requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(2, status_forcelist=[503]))
    session.mount("http://", adapter)
    server.script(reply(503))
    assert session.get(server.url).status_code == 503
    assert len(server.requests) == 3
    with requests.Session() as plain, pytest.raises(requests.exceptions.RetryError):
        plain.mount("http://", adapter)
        plain.get(server.url)
    server.script(drip(b"HTTP/1.1 200 OK\r\nX: "))
    with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded):
        session.get(server.url)


def test_an_observed_session_keeps_its_adapters_retries(server):
    server.script(reply(503), reply(200))
    with seawall.requests.Session(api(observe_only=True)) as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(1, status_forcelist=[503])))
        assert session.get(server.url).status_code == 200
    assert (len(server.requests), session.dependency.stats().attempts) == (2, 1)


def test_a_foreign_adapter_is_given_the_time_left(session):
    class Canned(requests.adapters.BaseAdapter):
        def send(self, request, timeout=None, **options):
            response = requests.Response()
            response.status_code, response.request, response.raw = 200, request, io.BytesIO(b"canned")
            response.timeout = timeout
            return response

        def close(self):
            pass

    session.mount("canned://", Canned())
    response = session.get("canned://api", stream=True)
    assert response.content == b"canned"
    assert all(0 < limit <= 10 for limit in response.timeout)


def test_a_prepared_request_can_be_sent_twice_and_is_left_as_it_was(session, server):
    request = session.prepare_request(requests.Request("POST", server.url, data=b"pay"))
    before = dict(request.headers)
    responses = [session.send(request) for _ in range(2)]
    assert dict(request.headers) == before
    assert len(set(server.header("Idempotency-Key"))) == 2
    assert "X-Request-Timeout-Ms" not in responses[0].request.headers


def test_redirects_are_one_attempt(session, server):
    server.script(reply(302, headers={"Location": "/a"}), reply(302, headers={"Location": "/b"}), reply())
    assert len(session.get(server.url).history) == 2
    assert session.dependency.stats().attempts == 1


def test_a_hook_that_raises_for_status_frees_the_connection(session, server):
    session.hooks["response"].append(lambda response, **_: response.raise_for_status())
    server.script(reply(503, b"down"))
    with pytest.raises(requests.HTTPError) as caught:
        session.get(server.url)
    assert (caught.value.response.content, len(server.requests), server.connections) == (b"down", 3, 1)


def test_digest_auth_makes_its_round_trip(session, server):
    server.script(reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'}), reply())
    assert session.post(server.url, data=b"pay", auth=requests.auth.HTTPDigestAuth("u", "p")).status_code == 200
    assert [request.body for request in server.requests] == [b"pay", b"pay"]


def test_a_failed_stream_whose_body_breaks_off_does_not_pass_for_whole(session, server):
    def short(request):
        request.send_head(503, {"Content-Length": 100})
        request.sock.sendall(b"half")
        raise ConnectionAbortedError

    server.script(short)
    with pytest.raises(requests.ConnectionError):
        session.get(server.url, stream=True)


def test_the_raw_stream_has_the_idle_timeout_too(server):
    server.script(chunks(hang))
    with seawall.requests.Session(api(25), idle_timeout=0.05) as session:
        response = session.get(server.url, stream=True)
        with promptly(), pytest.raises(urllib3.exceptions.ReadTimeoutError):
            response.raw.read()
        assert session.dependency.stats().in_flight == 0


def test_a_copy_of_a_session_is_protected_too(server):
    server.script(reply(503), reply())
    with seawall.requests.Session(api()) as session:
        assert copy.copy(session).get(server.url).status_code == 200


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda session: pickle.loads(pickle.dumps(session))])
def test_a_duplicate_of_a_used_session_keeps_its_settings_and_its_bounds(session, server, duplicate):
    session.headers["Team"] = "billing"
    session.get(server.url)
    with duplicate(session) as twin:
        server.script(reply(503), reply())
        assert twin.post(server.url).status_code == 200
        assert server.header("Team")[-1] == "billing"
        server.script(drip(b"HTTP/1.1 200 OK\r\nX: "))
        with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded):
            twin.get(server.url)


class Signature:
    """Adds a nonce to the URL, and signs the idempotency key."""

    calls = 0

    def __call__(self, request):
        self.calls += 1
        request.url += f"?nonce={self.calls}"
        request.headers["Signed"] = request.headers.get("Idempotency-Key", "no key")
        return request


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_auth_runs_once_for_each_attempt_on_the_callers_own_request(session, server, method):
    session.auth = Signature()
    server.script(reply(503), reply(503), reply())
    assert session.request(method, server.url).url == f"{server.url}/?nonce=3"
    assert server.header("Signed") == [key or "no key" for key in server.header("Idempotency-Key")]
    assert len(set(server.header("Signed"))) == 1


def test_a_prepared_request_is_signed_again_and_keeps_the_callers_edits(session, server):
    request = session.prepare_request(requests.Request("GET", server.url, auth=Signature()))
    assert pickle.loads(pickle.dumps(request)).url.endswith("?nonce=1")
    request.headers["Signed"] = "by the caller"
    server.script(reply(503), reply())
    assert session.send(request.copy()).url.endswith("/?nonce=2")
    assert server.header("Signed") == ["by the caller"] * 2


def test_digest_auth_answers_its_challenge_in_each_attempt(session, server):
    challenge = reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'})
    server.script(challenge, reply(503), challenge, reply())
    assert session.get(server.url, auth=requests.auth.HTTPDigestAuth("u", "p")).status_code == 200


@pytest.mark.parametrize("keys", [False, True])
def test_an_auth_that_makes_up_keys_and_reads_the_body_still_sends_one_write(server, keys):
    def auth(request):
        request.headers["Idempotency-Key"] = request.headers["Signed"] = str(uuid.uuid4())
        if isinstance(request.body, io.BytesIO):
            request.body = request.body.read()
        return request

    for body in b"pay", io.BytesIO(b"pay"):
        server.script(reply(503), reply())
        with seawall.requests.Session(api(), idempotency_keys=keys) as session:
            assert session.post(server.url, data=body, auth=auth).status_code == 200
        assert len(set(server.header("Idempotency-Key")[-2:])) == 1
        assert server.header("Signed") == server.header("Idempotency-Key")
        assert [request.body for request in server.requests[-2:]] == [b"pay"] * 2


class OwnPool(requests.adapters.HTTPAdapter):
    def __init__(self, url):
        super().__init__(max_retries=urllib3.Retry(3, status_forcelist=[503], allowed_methods=None))
        self.pool = urllib3.connection_from_url(url, maxsize=1, block=True)

    def get_connection(self, *args, **options):
        return self.pool

    get_connection_with_tls_context = get_connection


def test_an_adapter_with_its_own_pool_is_bounded_and_makes_no_retries(server, brief_pool_wait):
    with seawall.requests.Session(api()) as session:
        session.adapters["http://"] = OwnPool(server.url)
        server.script(reply(503))
        assert session.post(server.url).status_code == 503
        assert len(server.requests) == 1
        server.script(drip(b"HTTP/1.1 200 OK\r\nX: "))
        with promptly(), seawall.deadline(0.1), pytest.raises(seawall.DeadlineExceeded):
            session.get(server.url)
        server.script(chunks(hang))
        with session.get(server.url, stream=True), promptly(), pytest.raises(seawall.BulkheadFull) as caught:
            session.post(server.url)
        assert not seawall.outcome_unknown(caught.value)


class OwnSend(requests.adapters.HTTPAdapter):
    """It shows its pool to none of the methods of `HTTPAdapter`."""

    def __init__(self, url, keeps_pool):
        super().__init__(max_retries=urllib3.Retry(2, status_forcelist=[503], allowed_methods=None))
        self.pool = urllib3.connection_from_url(url, retries=self.max_retries) if keeps_pool else None

    def send(self, request, **options):
        own = self.pool or urllib3.connection_from_url(request.url)
        retries = {} if self.pool else {"retries": self.max_retries}
        return self.build_response(request, own.urlopen(request.method, "/", preload_content=False, **retries))


@pytest.mark.parametrize("keeps_pool", [True, False])
def test_an_adapter_that_sends_by_itself_makes_no_retries(server, keeps_pool):
    adapter = OwnSend(server.url, keeps_pool)
    server.script(reply(503))
    with seawall.requests.Session(api()) as session:
        session.mount("http://", adapter)
        assert (session.post(server.url).status_code, len(server.requests)) == (503, 1)
        assert pickle.loads(pickle.dumps(adapter)).max_retries.total == 2
    with pytest.raises(urllib3.exceptions.MaxRetryError):
        adapter.send(requests.Request("POST", server.url).prepare())
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    "hook",
    [
        "_BoundedConnection.request",
        "_BoundedConnection.connect",
        "_SharedPool._get_conn",
        "_SharedPool.urlopen",
        "adopt",
    ],
)
def test_a_hook_that_is_never_called_cannot_repeat_a_write(server, monkeypatch, hook):
    def lose_the_reply(request):
        raise ConnectionAbortedError

    if hook == "adopt":
        monkeypatch.setattr(pool, "adopt", lambda adapter: None)
    else:
        monkeypatch.delattr(f"{pool.__name__}.{hook}")
    server.script(lose_the_reply)
    with seawall.requests.Session(api()) as session, pytest.raises(requests.ConnectionError) as caught:
        session.post(server.url, data=b"pay")
    assert len(server.requests) == 1
    assert seawall.outcome_unknown(caught.value)


def test_a_session_that_is_in_use_records_and_replays_a_cassette(session, server, tmp_path):
    cassette = str(tmp_path / "cassette.yaml")
    server.script(reply(200, b"real"))
    session.get(server.url)
    for mode in "once", "none":
        with vcr.use_cassette(cassette, record_mode=mode):
            assert session.post(server.url, data=b"pay").content == b"real"
    with (
        vcr.use_cassette(cassette, record_mode="none"),
        pytest.raises(vcr.errors.CannotOverwriteExistingCassetteException),
    ):
        session.post(f"{server.url}/other")
    assert len(server.requests) == 2
    session.get(server.url)
    assert len(server.requests) == 3


def test_responses_stands_in_for_the_server(session, server):
    with responses.RequestsMock() as mock:
        mock.post(server.url, status=503)
        mock.post(server.url, body=b"mocked")
        assert session.post(server.url, stream=True).content == b"mocked"
    assert server.requests == []
