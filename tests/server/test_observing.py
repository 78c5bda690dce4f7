"""Observe-only mode on the inbound side: the counts are those of an enforcing twin, and nothing else changes."""

import asyncio
import logging
import time

import grpc
import pytest
from flask import Flask

import seawall
import seawall.flask
import seawall.grpc
import seawall.testing
import seawall.wsgi
from seawall._server.events import RequestEnded, RequestObserved
from seawall.asgi import Middleware, Shed
from seawall.testing import in_virtual_time
from tests.grpc.servers import DIRECT, aio_server, blocking_server, path
from tests.server.calling import call, offer, serving
from tests.server.test_asgi import each_way, failing, shop, time_left
from tests.server.test_shedding import arrivals, pool_of_five, sleeping, statuses


def observed(heard):
    return [(event.action, event.reason) for event in heard if isinstance(event, RequestObserved)]


@in_virtual_time
async def test_a_late_request_has_no_deadline_and_is_not_cancelled(heard):
    async def slow():
        await asyncio.sleep(3)
        return seawall.time_left()

    app = shop(slow, observe_only=True)
    replies = [await call(app), await call(app, "/", "POST"), await call(app, headers={"X-Request-Timeout-Ms": "0"})]
    assert [(reply.status, reply.json, reply.seconds) for reply in replies] == [(200, None, 3)] * 3
    assert observed(heard) == [("cut_short", "timeout"), ("cut_short", "deadline"), ("shed", "expired")]
    stats = app.stats()
    assert (stats.would_have, stats.admitted, stats.shed, stats.in_flight) == ({"cut_short": 2, "shed": 1}, 3, 0, 0)


@in_virtual_time
async def test_a_rate_limit_refuses_nobody_and_adds_no_header(caplog):
    caplog.set_level(logging.INFO, "seawall")
    app = shop(time_left, observe_only=True, rate_limit="2/hour", key=lambda request: request.headers["X-Key"])
    replies = [await call(app, headers={"X-Key": "secret"}) for _ in range(5)] + [await call(app)]
    assert {(reply.status, *reply.headers) for reply in replies} == {(200, "content-length", "content-type")}
    assert (app.stats().would_have, app.stats().rate_limited) == ({"rate_limit": 3}, 0)
    assert "would have been rate-limited (2/hour)" in caplog.text and "secret" not in caplog.text
    assert "would fail a request: KeyError" in caplog.text


@pytest.mark.parametrize("shed", [Shed(limit=2), Shed(limit=2, queue=1), Shed(limit=5, queue=0)], ids=repr)
@in_virtual_time
async def test_a_fixed_limit_counts_what_it_refuses_when_enforced(shed):
    enforcing, observing = sleeping(0.13, shed=shed), sleeping(0.13, shed=shed, observe_only=True)
    _, replies = await asyncio.gather(*(offer(app, arrivals((5, 60))) for app in (enforcing, observing)))
    assert {(reply.status, round(reply.seconds, 6)) for reply in replies} == {(200, 0.13)}
    await asyncio.sleep(1)
    stats = observing.stats()
    assert stats.would_have["shed"] == enforcing.stats().shed > 50
    assert (stats.in_flight, stats.queued, stats.admitted) == (0, 0, len(replies))


@pytest.mark.parametrize(("rate", "overloaded"), [(80, False), (200, True)])
@in_virtual_time
async def test_overload_is_counted_and_healthy_traffic_is_not(rate, overloaded, heard):
    app = pool_of_five(observe_only=True, health=seawall.Health())
    replies = await offer(app, arrivals((8, rate)))
    assert set(statuses([*replies, await call(app, "/health/ready")])) == {200}
    would_have = app.stats().would_have
    assert would_have["shed"] > len(replies) / 4 if overloaded else would_have == {}
    assert {type(event) for event in heard} <= {RequestObserved, RequestEnded}


@each_way
@in_virtual_time
async def test_errors_and_fallbacks_pass_unmarked(wrap, heard):
    async def page(rest: str):
        await failing(ConnectionRefusedError(), fallback=seawall.Fallback(default=[]) if rest else None)()
        return sorted(seawall.degraded())

    app = shop(page, wrap, observe_only=True)
    with pytest.raises(ConnectionRefusedError):
        await call(app)
    assert observed(heard) == [("translate", "dependency_unavailable")]
    reply = await call(app, "/a")
    assert (reply.json, set(reply.headers)) == (["stock"], {"content-length", "content-type"})


def test_flask_reports_the_error_as_it_would_have(caplog):
    app = Flask(__name__)
    site = app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, timeout=30, observe_only=True)
    seawall.flask.handle_errors(app)
    app.register_error_handler(500, lambda error: ("sorry", 500))

    @app.get("/")
    def circuit_open():
        assert seawall.time_left() is None
        raise seawall.CircuitOpen(retry_after=4)

    reply = app.test_client().get("/")
    assert (reply.status_code, reply.text, reply.headers.get("Retry-After")) == (500, "sorry", None)
    assert site.stats().would_have == {"translate": 1} and "CircuitOpen" in caplog.text


def test_a_wsgi_backlog_is_counted():
    app = Flask(__name__)
    app.get("/")(lambda: "done")
    app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, timeout=30, trusted_proxies="127.0.0.1", observe_only=True)
    assert app.test_client().get("/", headers={"X-Request-Start": f"{time.time() - 60:.3f}"}).text == "done"
    assert app.wsgi_app.stats().would_have == {"shed": 1}


async def test_grpc_servers_refuse_nothing_and_set_no_deadline():
    def left(request, context):
        return repr(seawall.time_left()).encode()

    async def aleft(request, context):
        return left(request, context)

    options = {"timeout": 20, "rate_limit": "1/hour", "key": seawall.client_ip(), "observe_only": True}
    blocking, aio = seawall.grpc.ServerInterceptor(**options), seawall.grpc.AioServerInterceptor(safe=True, **options)
    with blocking_server({"Get": left}, blocking) as first:
        async with aio_server({"Get": aleft}, aio) as second:
            for address in (first, second):
                async with grpc.aio.insecure_channel(address, DIRECT) as channel:
                    assert [await channel.unary_unary(path("Get"))(b"", timeout=15) for _ in "ab"] == [b"None"] * 2
    assert blocking.stats().would_have == aio.stats().would_have == {"rate_limit": 1}


@pytest.mark.parametrize("observe_only", [False, True])
@in_virtual_time
async def test_the_test_kit_resets_a_middleware(observe_only):
    app = Middleware(serving(lambda scope: asyncio.sleep(9)), timeout=1, observe_only=observe_only)
    new = app.stats()
    await offer(app, arrivals((3, 100)), method="POST")
    assert app.stats().admitted and (app.stats().limit or app.stats().would_have)
    seawall.testing.reset()
    assert app.stats() == new
