"""Which requests run, which are refused, and what a repeat gets."""

import uuid

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

import seawall
from seawall import idempotency
from seawall.durable import Store
from seawall.durable._idempotency import identity, table
from seawall.durable._idempotency.events import KeyTrouble, ResponseNotKept
from tests.durable.support import of_type, on_sqlite
from tests.idempotency.sites import Gate, Site, by_user, is_replay, refusal
from tests.support.processes import free_port


def test_a_repeat_is_replayed_and_any_other_request_with_the_key_is_refused(new_site):
    body, headers = bytes(range(256)) * 400, [("Location", "/charges/1"), ("Link", "<a>"), ("Link", "<b>")]
    site = new_site(lambda *_: (body, 201, headers))
    first, again = site.post(), site.post('"k"')
    assert (again.status_code, again.content, is_replay(first), is_replay(again)) == (201, body, False, True)
    assert again.headers.multi_items()[:-1] == first.headers.multi_items()
    for other in [{"body": b"{ }"}, {"path": "/other"}, {"path": "/charges?x=1"}, {"method": "PATCH"}]:
        assert refusal(site.post(**other)) == (422, "key_reused")
    assert site.runs == [b"{}"]
    assert not any(map(is_replay, [site.post("K"), site.post(user="bob"), site.post(user="Ada")]))


@on_sqlite
def test_a_running_key_is_409_and_still_422_for_another_body(new_site):
    gate = Gate()
    site = new_site(lambda *_: gate.stop() or (b"ok", 200, []), docs_url="https://example.com/keys")
    first = site.start()
    gate.wait()
    busy = site.post()
    assert refusal(busy) == (409, "key_in_use")
    assert (busy.headers["retry-after"], busy.headers["x-should-retry"]) == ("1", "true")
    assert busy.links["describedby"]["url"] == busy.json()["type"] == "https://example.com/keys"
    assert refusal(site.post(body=b"other")) == (422, "key_reused")
    gate.open()
    assert first.result().content == site.post().content == b"ok"


@on_sqlite
def test_bad_requests_do_not_run(new_site):
    site = new_site(max_request_bytes=10)
    assert refusal(site.post(None)) == refusal(site.post(None, method="PATCH")) == (400, "key_missing")
    for key in ['""', '"open', "a,b", "k" * 256, "é".encode()]:
        assert refusal(site.post(key)) == (400, "key_invalid")
    assert refusal(site.post(user=None)) == (400, "caller_unknown")
    assert refusal(site.post(body=b"x" * 11)) == (413, "request_too_large")
    assert site.runs == []
    assert site.post("k" * 255, b"x" * 10).status_code == 201


@on_sqlite
def test_keys_are_required_only_where_asked_and_ignored_on_a_read(new_site):
    site = new_site(required=["POST /orders/{id}/pay"])
    assert refusal(site.post(None, path="/orders/7/pay")) == (400, "key_missing")
    assert site.post(None).status_code == 201
    assert [is_replay(site.post(method="GET")) for _ in range(2)] == [False, False]
    assert [is_replay(site.post(method="DELETE")) for _ in range(2)] == [False, True]


@on_sqlite
def test_an_upload_that_is_built_again_is_the_same_request(new_site):
    site, headers = new_site(), {"Idempotency-Key": "k", "Authorization": "ada"}
    sent = [site.client.post("/files", files={"f": content}, headers=headers) for content in (b"a", b"a", b"b")]
    assert [(each.status_code, is_replay(each)) for each in sent] == [(201, False), (201, True), (422, False)]


@on_sqlite
def test_no_secret_of_a_request_is_stored_and_cookies_are_replayed_unless_refused(new_site, store):
    def log_in(*_):
        return b"", 200, [("Set-Cookie", "session=secret")]

    site = new_site(log_in, replay_cookies=False)
    sent = [site.post("secret-key", b"secret", user="secret-token") for _ in range(2)]
    assert ["set-cookie" in each.headers for each in sent] == [True, False]
    with store.engine.connect() as connection:
        assert "secret" not in str(connection.execute(sa.select(table.keys)).one())
    site = new_site(log_in)
    assert [site.post().headers["set-cookie"] for _ in range(2)] == ["session=secret"] * 2


@on_sqlite
def test_only_a_response_that_says_try_again_frees_the_key(new_site):
    site = new_site(lambda path, body: (b"", int(path), []))
    statuses = [200, 204, 303, 307, 400, 401, 402, 409, 429, 500, 503, 504]
    repeats = {status: [site.post(str(status), path=f"/{status}") for _ in range(2)][1] for status in statuses}
    assert [status for status, repeat in repeats.items() if not is_replay(repeat)] == [307, 401, 429, 503]
    assert repeats[504].headers["x-should-retry"] == "false"


@on_sqlite
def test_a_handler_that_raises_does_not_run_again(new_site):
    site = new_site(lambda *_: 1 / 0)
    first, again = site.post(), site.post()
    assert (first.status_code, again.status_code, is_replay(again), len(site.runs)) == (500, 500, True, 1)


@on_sqlite
@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_is_kept_up_to_the_limit_and_never_made_twice(new_site, emitted, streamed):
    def respond(path, body):
        return iter([b"x"] * int(path)) if streamed else b"x" * int(path), 201, [("Location", "/made")]

    site = new_site(respond, max_response_bytes=10)
    assert [site.post("a", path="/10").content for _ in range(2)] == [b"x" * 10] * 2
    first, again = (site.post("b", path="/11") for _ in range(2))
    assert (first.content, refusal(again)) == (b"x" * 11, (500, "response_not_kept"))
    assert (again.json()["original_status"], again.headers["location"]) == (201, "/made")
    assert (len(site.runs), len(of_type(emitted, ResponseNotKept))) == (2, 1)


@on_sqlite
@pytest.mark.parametrize("side", ["inside", "outside"])
class TestBesideSeawallsMiddleware:
    def test_a_rate_limited_request_keeps_its_key(self, new_site, side):
        limits = {"timeout": 30, "rate_limit": "1/hour", "key": lambda request: request.headers["x-plan"]}
        site = new_site(**{side: limits})
        sent = [site.post(key, headers=[("X-Plan", plan)]) for key, plan in ["a1", "b1", "b2", "b3"]]
        assert [each.status_code for each in sent] == [201, 429, 201, 201]
        assert [is_replay(each) for each in sent] == [False, False, False, True]

    def test_a_503_from_a_handler_that_had_begun_is_kept(self, new_site, side):
        def fail(*_):
            raise seawall.CircuitOpen("billing is down", retry_after=5)

        site = new_site(fail, **{side: {"timeout": 30}})
        first, again = site.post(), site.post()
        assert refusal(first) == refusal(again) == (503, "circuit_open")
        assert (len(site.runs), "retry-after" in again.headers) == (1, False)

    def test_a_replay_carries_the_marks_of_the_handlers_calls(self, new_site, side):
        @seawall.Dependency("recs", timeout=5, retry=None).protect(
            idempotent=True, thread=False, fallback=seawall.Fallback(default=b"stand-in")
        )
        def suggest():
            raise ConnectionError

        site = new_site(lambda path, body: (suggest(), int(path), []), **{side: {"timeout": 30}})
        for status in ("200", "503"):
            first, again = (site.post(status, path=f"/{status}") for _ in range(2))
            assert is_replay(again)
            assert first.headers["x-degraded"] == again.headers["x-degraded"] == "recs"


def test_without_its_database_nothing_runs(protocol, emitted):
    site = Site(protocol, Store(f"postgresql://nobody@127.0.0.1:{free_port()}/none"))
    assert (refusal(site.post()), site.runs) == ((503, "keys_unavailable"), [])
    assert of_type(emitted, KeyTrouble)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=255))
def test_any_string_of_the_draft_is_a_key_but_two_are_not(key):
    header = '"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"'
    assert identity.parse_key(header) == identity.parse_key(f" {header};v=1") == key
    assert identity.parse_key(f"{header}, {header}") is None


def test_callers_cannot_be_confused():
    pairs = [("ab", "c"), ("a", "bc"), (("a", "b"), "c"), (7, "c"), (uuid.UUID(int=7), "c")]
    assert len({identity.key_digest(identity.caller_parts(caller), key) for caller, key in pairs}) == len(pairs)
    assert [identity.caller_parts(each) for each in (None, "", (), ("billing", None))] == [None] * 4
    with pytest.raises(TypeError, match="scope must give"):
        identity.caller_parts(object())


def test_every_part_of_a_caller_counts():
    assert identity.key_digest(("billing", "ada"), "k") != identity.key_digest(("billing", "bob"), "k")
    with pytest.raises(TypeError, match="not a bool"):
        identity.caller_parts(True)


def test_every_part_of_an_upload_counts():
    first = {"method": "POST", "path": "/a", "query": "", "content_type": "multipart/mixed; boundary=x", "body": b"1"}
    changes = [{}, {"method": "PUT"}, {"path": "/b"}, {"query": "c"}, {"body": b"2"}]
    assert len({identity.fingerprint(**first | change) for change in changes}) == len(changes)


def test_the_stored_digests_never_change():
    assert identity.key_digest(("ada",), "k") == "9219561e503f930247380c52fe052b69750b8c8bc70bcf23c7b9eb651e810062"
    assert (
        identity.fingerprint("POST", "/charges", "a=1", "application/json", b"{}")
        == "b4db5881f68d7f94caf5ee2f1cd2453fe31ff13001b5615081597ab973967a7d"
    )


@pytest.mark.parametrize(
    "bad", [{"scope": "all"}, {"keep": 0}, {"required": 1}, {"max_response_bytes": -1}, {"docs_url": "a\r\nb"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        idempotency.WSGIMiddleware(print, store=Store(), **{"scope": by_user, **bad})
