"""What is sent again, what is not, and what the caller is told of it."""

import asyncio
import io
import os
import time
from email.utils import formatdate

import httpx2
import pytest

import seawall
import seawall.testing
from seawall._calls.trail import Trail
from seawall._util.pauses import Sleep
from tests.http_client.helpers import api, only, promptly, until
from tests.http_client.kinds import SYNC
from tests.support.http_server import abort, chunks, reply, reset, time_out


async def test_transient_statuses_are_retried(connect, server):
    server.script(*map(reply, (429, 502, 503, 504, 529)), reply(200, b"mended"))
    assert (await connect(api(attempts=6, breaker=None)).send("GET", server.url)).body == b"mended"
    assert (len(server.requests), server.connections) == (6, 1)


@pytest.mark.parametrize(("status", "failures"), [(404, 0), (500, 1)])
async def test_other_statuses_return_at_once(connect, server, status, failures):
    server.script(reply(status))
    dependency = api()
    assert (await connect(dependency).send("GET", server.url)).status == status
    assert (len(server.requests), dependency.stats().failures) == (1, failures)


async def test_the_last_response_is_returned_whole_and_no_outer_layer_retries_it(connect, server):
    server.script(reply(503, b"down"))
    client = connect(api(breaker=None))

    @api().protect(idempotent=True)
    async def outer(raising):
        answer = await client.send("GET", server.url)
        assert answer.body == b"down"
        return answer.raw.raise_for_status() if raising else answer.raw

    await outer(raising=False)
    assert len(server.requests) == 3
    with pytest.raises(client.any_error):
        await outer(raising=True)
    assert len(server.requests) == 6


async def test_transient_and_classify_apply(connect, server):
    def classify(end):
        return seawall.Outcome.TRANSIENT if "X-Stale" in getattr(end, "headers", ()) else None

    server.script(reply(500), reply(200, headers={"X-Stale": "1"}), reply(200, b"fresh"))
    assert (await connect(api(transient=[500], classify=classify)).send("GET", server.url)).body == b"fresh"


async def test_a_bare_post_is_not_retried_after_a_503(connect, server):
    server.script(reply(503))
    assert (await connect(api()).send("POST", server.url, b"pay")).status == 503
    assert len(server.requests) == 1


async def test_a_post_that_is_never_answered_is_not_retried_and_its_outcome_is_unknown(connect, server, time_travel):
    dependency = api(total_timeout=60)
    client = connect(dependency)
    await client.send("GET", server.url)
    server.script(time_out(time_travel, 10))
    with pytest.raises(client.timeout_error) as caught:
        await client.send("POST", server.url, b"pay")
    assert seawall.outcome_unknown(caught.value)
    assert dependency.stats().attempts == 2


async def test_a_refused_post_is_retried_and_certainly_did_not_happen(connect, refusing_url):
    dependency = api()
    client = connect(dependency)
    with pytest.raises(client.connection_error) as caught:
        await client.send("POST", refusing_url, client.one_shot(b"pay"))
    assert dependency.stats().attempts == 3
    assert not seawall.outcome_unknown(caught.value)


async def test_a_refusal_after_a_redirect_proves_nothing(connect, server, refusing_url):
    server.script(reply(303, headers={"Location": refusing_url}))
    client = connect(api())
    with pytest.raises(client.connection_error) as caught:
        await client.send("POST", server.url, b"pay")
    assert len(server.requests) == 1
    assert seawall.outcome_unknown(caught.value)


async def test_a_post_is_retried_with_a_key_or_on_an_idempotent_client(connect, server):
    server.script(reply(503), reply(200), reply(503), reply(200), reply(503))
    assert (await connect(api()).send("POST", server.url, b"a", headers={"idempotency-key": "k"})).status == 200
    assert (await connect(api(), idempotent=True).send("POST", server.url, b"b")).status == 200
    assert (await connect(api()).send("POST", server.url, b"c", headers={"Idempotency-Key": ""})).status == 503
    assert [request.body for request in server.requests] == [b"a", b"a", b"b", b"b", b"c"]


async def test_a_one_shot_body_is_not_sent_again(connect, server):
    server.script(reply(503), reply(200))
    client = connect(api())
    assert (await client.send("PUT", server.url, client.one_shot(b"one", b"two"))).status == 503
    assert [request.body for request in server.requests] == [b"onetwo"]


async def test_a_one_shot_body_does_not_follow_a_redirect_empty(connect, server):
    server.script(reply(307, headers={"Location": "/next"}), reply(200))
    client = connect(api())
    with pytest.raises(client.any_error):
        await client.send("PUT", server.url, client.one_shot(b"one"))
    assert len(server.requests) == 1


@only([*SYNC, "aiohttp"])
@pytest.mark.parametrize("first", [reply(503), reply(307, headers={"Location": "/next"})], ids=["retry", "redirect"])
async def test_a_file_is_sent_again_whole(connect, server, tmp_path, first):
    content = os.urandom(200_000)
    (tmp_path / "upload").write_bytes(content)
    server.script(first, reply(200))
    with open(tmp_path / "upload", "rb") as file:
        assert (await connect(api()).send("PUT", server.url, file)).status == 200
    assert [request.body for request in server.requests] == [content, content]


@only(["httpx2-sync", "requests", "aiohttp"])
async def test_a_file_is_sent_again_from_where_it_stood(connect, kind, server):
    file = io.BytesIO(b"skip-rest")
    file.seek(5)
    if kind == "httpx2-sync" and httpx2.Request("PUT", server.url, content=file).headers["Content-Length"] != "4":
        pytest.skip("this release of httpx2 declares the whole file's length, so it cannot send a part of one")
    server.script(reply(503), reply(200))
    await connect(api()).send("PUT", server.url, file)
    assert [request.body for request in server.requests] == [b"rest", b"rest"]


@only(["httpx2-sync", "httpx-sync", "aiohttp"])
async def test_a_pipe_is_not_sent_again(connect, server):
    class Pipe(io.RawIOBase):
        rest = io.BytesIO(b"piped")

        def readinto(self, buffer):
            return self.rest.readinto(buffer)

    server.script(reply(503), reply(200))
    assert (await connect(api()).send("PUT", server.url, Pipe())).status == 503
    assert [request.body for request in server.requests] == [b"piped"]


async def test_a_multipart_upload_is_sent_again_whole(connect, server, tmp_path):
    (tmp_path / "upload").write_bytes(b"the-content")
    server.script(reply(503), reply(200))
    with open(tmp_path / "upload", "rb") as file:
        assert (await connect(api()).send("PUT", server.url, file=file)).status == 200
    first, second = server.requests
    assert first.body == second.body
    assert b"the-content" in second.body


@pytest.mark.parametrize("death", [abort, reset])
async def test_a_connection_that_dies_in_the_body_of_a_get_is_retried(connect, server, death):
    server.script(chunks(b"half", 0.02, death), reply(200, b"whole"))
    assert (await connect(api()).send("GET", server.url)).body == b"whole"


async def test_on_a_kept_connection_that_the_server_drops_only_a_safe_request_is_repeated(connect, server):
    server.script(reply(), abort, reply(), abort, reply())
    dependency = api()
    client = connect(dependency)
    await client.send("GET", server.url)
    assert (await client.send("GET", server.url)).status == 200
    assert (dependency.stats().attempts, dependency.stats().retries, len(server.requests)) == (3, 1, 3)
    with pytest.raises(client.connection_error) as caught:
        await client.send("POST", server.url, b"pay")
    assert len(server.requests) == 4
    assert seawall.outcome_unknown(caught.value)


async def test_a_connection_that_was_closed_while_idle_is_not_used(connect, server):
    dependency = api()
    client = connect(dependency)
    await client.send("GET", server.url)
    server.close_connections()
    await until(lambda: not server.open)
    await asyncio.sleep(0.01)  # an event loop needs a turn to notice
    assert (await client.send("POST", server.url, client.one_shot(b"pay"))).status == 200
    assert (server.requests[-1].body, dependency.stats().attempts) == (b"pay", 2)


@pytest.mark.parametrize(
    ("headers", "least"),
    [
        ({"Retry-After": "1"}, 1),
        ({"Retry-After": formatdate(1002, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 2),
        ({"Retry-After-Ms": "300"}, 0.3),
    ],
)
async def test_retry_after_is_obeyed(connect, server, monkeypatch, headers, least):
    waits = []
    monkeypatch.setattr("seawall._calls.call.Sleep", lambda seconds: waits.append(seconds) or Sleep(0))
    server.script(reply(503, headers=headers), reply(200))
    assert (await connect(api()).send("GET", server.url)).status == 200
    assert least <= waits[0] < least + 1


async def test_the_wait_that_was_asked_for_really_passes(connect, server):
    server.script(reply(429, headers={"Retry-After-Ms": "80"}), reply(200))
    began = time.monotonic()
    assert (await connect(api()).send("GET", server.url)).status == 200
    assert time.monotonic() - began >= 0.08


@pytest.mark.parametrize("headers", [{"Retry-After": "3600"}, {"X-Should-Retry": "false"}])
async def test_a_long_wait_or_a_refusal_returns_the_response_at_once(connect, server, headers):
    server.script(reply(503, headers=headers))
    with promptly():
        assert (await connect(api()).send("GET", server.url)).status == 503
    assert len(server.requests) == 1


async def test_an_open_breaker_is_the_clients_connection_error(connect, server):
    server.script(reply(503))
    client = connect(api(attempts=1, breaker=seawall.Breaker(seawall.Consecutive(1), open_for=60)))
    await client.send("GET", server.url)
    with pytest.raises(seawall.CircuitOpen) as caught:
        await client.send("POST", server.url)
    assert isinstance(caught.value, client.connection_error)
    assert caught.value.retry_after > 1
    assert not seawall.outcome_unknown(caught.value)
    assert len(server.requests) == 1


async def test_protect_around_the_client_is_one_slot_and_one_retry_loop(connect, server):
    server.script(reply(503))
    dependency = api(bulkhead=seawall.Bulkhead(1))
    client = connect(dependency)

    @dependency.protect(idempotent=True)
    async def fetch():
        (await client.send("GET", server.url)).raw.raise_for_status()

    with pytest.raises(client.any_error):
        await fetch()
    assert (len(server.requests), dependency.stats().attempts) == (3, 3)


async def test_a_degraded_answer_degrades_ours(connect, server):
    server.script(reply(), reply(headers={"X-Degraded": "their-cache"}))
    client = connect(api())
    with Trail():
        await client.send("GET", server.url)
        assert not seawall.degraded()
        await client.send("GET", server.url)
        assert seawall.degraded() == {"api"}


async def test_scripted_faults_are_the_clients_own_errors_and_are_judged_alike(connect, server):
    dependency = api()
    client = connect(dependency)
    with (
        seawall.testing.faults(dependency, "refuse", "fail") as script,
        pytest.raises(client.connection_error) as caught,
    ):
        await client.send("POST", server.url, b"pay")
    assert (len(script.attempts), server.requests) == (2, [])
    assert seawall.outcome_unknown(caught.value)


async def test_observing_changes_nothing_and_counts_what_it_would_have(connect, server):
    server.script(reply(503, headers={"X-Degraded": "prices"}, after=0.05))
    dependency = api(0.01, observe_only=True, bulkhead=seawall.Bulkhead(1, queue=0))
    client = connect(dependency)
    with seawall.Trail() as trail:
        answers = await asyncio.gather(client.send("GET", server.url), client.open(server.url))
    assert (trail.retries_exhausted, trail.degraded) == (False, set())
    assert [answer.status for answer in answers] == [503, 503]
    assert await client.read_rest(answers[1]) == b"ok"
    assert server.header("X-Request-Timeout-Ms") == [None, None]
    assert (dependency.stats().failures, dependency.stats().in_flight) == (2, 0)
