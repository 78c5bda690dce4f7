"""What servers, proxies and TLS say about trying again, as every client reads it."""

import pytest

import seawall
from seawall._util.pauses import Sleep
from tests.http_client.helpers import api
from tests.support.http_server import abort, reply


async def test_request_timeouts_and_cloudflares_gateway_errors_are_retried(connect, server):
    server.script(*map(reply, (408, 521, 522, 523, 524)), reply(200))
    assert (await connect(api(attempts=6, breaker=None)).send("GET", server.url)).status == 200


@pytest.mark.parametrize("header", ["X-Should-Retry", "Stripe-Should-Retry"])
async def test_a_servers_advice_is_obeyed_but_never_repeats_a_bare_post(connect, server, header):
    client = connect(api(breaker=None))
    for method, status, advice, sent in [("GET", 500, "true", 3), ("GET", 503, "false", 1), ("POST", 500, "true", 1)]:
        server.requests.clear()
        server.script(reply(status, headers={header: advice}))
        await client.send(method, server.url)
        assert len(server.requests) == sent


async def test_a_409_after_our_own_lost_attempt_is_waited_out(connect, server, monkeypatch):
    waits = []
    monkeypatch.setattr("seawall._calls.call.Sleep", lambda seconds: waits.append(seconds) or Sleep(0))
    server.script(abort, reply(409), reply(201))
    client = connect(api(total_timeout=20), idempotency_keys=True)
    with seawall.deadline(8):
        assert (await client.send("POST", server.url, b"pay")).status == 201
    assert 1 < waits[1] < 4.5  # about half of the time that is left
    assert len(set(server.header("Idempotency-Key"))) == 1


@pytest.mark.parametrize("steps", [[reply(409)], [abort, reply(409, headers={"Idempotent-Replayed": "true"})]])
async def test_any_other_409_is_the_answer(connect, server, steps):
    server.script(*steps)
    assert (await connect(api(), idempotency_keys=True).send("POST", server.url, b"pay")).status == 409
    assert len(server.requests) == len(steps)


async def test_an_untrusted_certificate_fails_once_and_nothing_was_sent(connect, tls_server):
    client = connect(dependency := api())
    with pytest.raises(client.any_error) as caught:
        await client.send("POST", tls_server.url, b"pay")
    assert (dependency.stats().attempts, dependency.stats().failures) == (1, 1)
    assert not seawall.outcome_unknown(caught.value)


async def test_oversized_headers_are_not_asked_for_again(connect, server):
    server.script(reply(200, headers={"X-Big": "x" * 300_000}))
    client = connect(dependency := api())
    with pytest.raises(client.any_error):
        await client.send("GET", server.url)
    assert (dependency.stats().attempts, dependency.stats().failures) == (1, 0)


async def test_a_keyed_charge_that_was_sent_is_not_made_again_at_a_second_provider(connect, server, refusing_url):
    billing = api(breaker=None)
    client = connect(billing, idempotency_keys=True)

    @billing.protect(idempotent=True, fallback=seawall.Fallback(call=lambda url: "second provider"))
    async def charge(url):
        await client.send("POST", url, b"pay")

    assert await charge(refusing_url) == "second provider"
    server.script(abort)
    with pytest.raises(client.any_error) as caught:
        await charge(server.url)
    assert "no fallback" in caught.value.__notes__[-1]
