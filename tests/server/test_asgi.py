"""Deadlines, marks and answers, through FastAPI, in virtual time."""

import asyncio
import gc

import httpx2
import pytest
from fastapi import BackgroundTasks, FastAPI, Response
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.middleware.base import BaseHTTPMiddleware

import seawall
from seawall._server.context import RequestContext
from seawall._server.events import RequestEnded, RequestFailed, RequestRateLimited
from seawall.asgi import EXEMPT, Middleware, Route, Shed
from seawall.testing import in_virtual_time
from tests.server.calling import call, serving


def added(app, **options):
    app.add_middleware(Middleware, **options)
    return app


def round_other_middleware(app, **options):
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    return Middleware(app, **options)


each_way = pytest.mark.parametrize("wrap", [added, Middleware, round_other_middleware])


def shop(handler, wrap=Middleware, **options):
    app = FastAPI()
    app.api_route("/{rest:path}", methods=["GET", "POST"])(handler)
    return wrap(app, **{"timeout": 2, **options})


def failing(error, **protection):
    @seawall.Dependency("stock", timeout=0.1).protect(idempotent=True, **protection)
    async def ask():
        if error is None:
            await asyncio.sleep(60)
        raise error

    return ask


async def time_left():
    return seawall.time_left()


@pytest.mark.parametrize(
    ("method", "headers", "trust", "left"),
    [
        ("GET", {}, False, 2),
        ("GET", {"X-Request-Timeout-Ms": "500"}, False, 0.5),
        ("GET", {"X-Request-Timeout-Ms": "9000"}, True, 2),
        ("GET", {"X-Request-Timeout-Ms": "soon"}, False, 2),
        ("GET", {"grpc-timeout": "1S", "x-envoy-expected-rq-timeout-ms": "250"}, False, 0.25),
        ("POST", {"X-Request-Timeout-Ms": "500"}, False, 2),
        ("POST", {"X-Request-Timeout-Ms": "500"}, True, 0.5),
    ],
)
@in_virtual_time
async def test_the_deadline(method, headers, trust, left):
    assert (await call(shop(time_left, trust_deadline=trust), "/", method, headers)).json == left
    assert seawall.time_left() is None


@in_virtual_time
async def test_an_expired_write_never_starts_and_may_be_sent_elsewhere():
    app = shop(time_left)
    await call(app)
    reply = await call(app, "/", "POST", {"X-Request-Timeout-Ms": "0"})
    assert (reply.status, reply.json["reason"], reply.headers["retry-after"]) == (503, "expired", "1")
    assert "x-should-retry" not in reply.headers


@each_way
@in_virtual_time
async def test_a_late_read_is_cancelled_and_a_late_write_is_not(wrap):
    async def slow():
        await asyncio.sleep(5)

    app = shop(slow, wrap)
    read, write = await call(app), await call(app, "/", "POST")
    assert (read.status, read.seconds, read.json["reason"]) == (504, 2, "timeout")
    assert (write.status, write.seconds) == (200, 5)
    assert asyncio.current_task().cancelling() == 0


@in_virtual_time
async def test_the_servers_own_cancellation_passes_through():
    async def slow():
        await asyncio.sleep(5)

    app = shop(slow)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await call(app)
    assert app.stats().in_flight == 0


@each_way
@in_virtual_time
async def test_streams_and_background_tasks_outlive_the_deadline(wrap):
    seen = []

    async def chunks():
        for _ in range(3):
            await asyncio.sleep(1.5)
            yield b"x"

    async def afterwards():
        await asyncio.sleep(3)
        seen.append(seawall.time_left())

    async def stream(tasks: BackgroundTasks):
        tasks.add_task(afterwards)
        return StreamingResponse(chunks())

    assert (await call(shop(stream, wrap))).body == b"xxx"
    assert seen == [None]


@each_way
@pytest.mark.parametrize(
    ("error", "status", "reason"),
    [
        (lambda: None, 504, "dependency_timeout"),
        (lambda: httpx2.ConnectError("secret"), 503, "dependency_unavailable"),
        (lambda: httpx2.ReadTimeout("secret"), 504, "dependency_timeout"),
        (lambda: httpx2.RemoteProtocolError("secret"), 502, "dependency_failed"),
        (lambda: seawall.CircuitOpen("secret", retry_after=2.2), 503, "circuit_open"),
    ],
)
@in_virtual_time
async def test_a_dependencys_failure_is_answered_and_marked(wrap, error, status, reason, heard):
    reply = await call(shop(failing(error()), wrap))
    assert (reply.status, reply.json["status"], reply.json["reason"]) == (status, status, reason)
    assert (reply.headers["content-type"], reply.headers["x-should-retry"]) == ("application/problem+json", "false")
    assert reply.headers.get("retry-after") == ("3" if reason == "circuit_open" else None)
    assert b"secret" not in reply.body
    assert [event.status for event in heard if isinstance(event, RequestFailed | RequestEnded)] == [status, status]


@each_way
@pytest.mark.parametrize(
    "bug", [KeyError(), ConnectionError(), ExceptionGroup("", [seawall.CircuitOpen(), KeyError()])], ids=repr
)
def test_a_bug_is_left_to_the_framework(wrap, bug):
    async def broken():
        raise bug

    app = shop(broken, wrap)
    assert TestClient(app, raise_server_exceptions=False).get("/").text == "Internal Server Error"
    with pytest.raises(type(bug)):
        TestClient(app).get("/")


@in_virtual_time
async def test_a_task_group_of_failures_is_answered():
    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(failing(ConnectionRefusedError())())

    assert (await call(shop(fan_out))).status == 503


@in_virtual_time
async def test_the_applications_own_error_handler_wins():
    async def ours(request, error):
        return Response("ours", 500)

    app = shop(failing(ConnectionRefusedError()))
    app.app.add_exception_handler(ConnectionError, ours)
    reply = await call(app)
    assert (reply.status, reply.body, reply.headers["x-should-retry"]) == (500, b"ours", "false")


@each_way
@pytest.mark.parametrize(("status", "mark"), [(503, "false"), (429, "false"), (404, None), (200, None)])
@in_virtual_time
async def test_a_handlers_own_answer_is_marked_spent(wrap, status, mark):
    async def careful():
        with pytest.raises(ConnectionError):
            await failing(ConnectionError())()
        return Response(status_code=status)

    assert (await call(shop(careful, wrap))).headers.get("x-should-retry") == mark


@each_way
@in_virtual_time
async def test_a_degraded_answer_is_marked_and_never_cached(wrap):
    async def page(rest: str):
        if rest:
            await failing(ConnectionError(), fallback=seawall.Fallback(default=[]))()
        return Response(headers={"Cache-Control": "max-age=600", "ETag": '"1"'})

    app = shop(page, wrap)
    degraded, fresh = (await call(app, "/a")).headers, (await call(app)).headers
    assert (degraded["x-degraded"], degraded["cache-control"], degraded.get("etag")) == ("stock", "no-store", None)
    assert (fresh.get("x-degraded"), fresh["cache-control"]) == (None, "max-age=600")


@in_virtual_time
async def test_routes_have_their_own_timeouts_under_any_root_path():
    app = shop(time_left, routes={"/reports/*": Route(timeout=30), "/feed": EXEMPT})
    assert [(await call(app, path)).json for path in ("/reports/7", "/feed", "/other")] == [30, None, 2]
    assert (await call(app, "/api/reports/7", root_path="/api")).json == 30


@in_virtual_time
async def test_each_client_has_its_own_rate_limit(heard, caplog):
    routes = {"/free": EXEMPT, "/login": Route(rate_limit="1/hour")}
    app = shop(time_left, rate_limit="2/minute", key=lambda request: request.headers.get("X-Key"), routes=routes)
    first, _, third = [await call(app, headers={"X-Key": "secret"}) for _ in range(3)]
    assert "r=1" in first.headers["ratelimit"]
    assert (third.status, third.headers["retry-after"], third.json["reason"]) == (429, "30", "client_rate_limited")
    assert "ratelimit-policy" in third.headers
    assert (await call(app, headers={"X-Key": "other"})).status == 200
    paths = "/free", "/login", "/login"
    assert [(await call(app, path, headers={"X-Key": "secret"})).status for path in paths] == [200, 200, 429]
    assert [(await call(app)).status for _ in range(3)] == [200, 200, 429]
    clients = [event.client for event in heard if isinstance(event, RequestRateLimited)]
    assert clients[0] in caplog.text and "secret" not in caplog.text and clients[2] == "203.0.113.5"
    assert app.stats().rate_limited == 3


@in_virtual_time
async def test_a_handlers_own_quota_headers_stand():
    async def quota():
        return Response(headers={"RateLimit": "mine"})

    reply = await call(shop(quota, rate_limit="2/minute", key=seawall.client_ip()))
    assert (reply.headers["ratelimit"], reply.headers.get("ratelimit-policy")) == ("mine", None)


def test_probes_follow_the_lifespan_and_meet_no_limit():
    health = seawall.Health()
    app = shop(time_left, health=health, rate_limit="1/hour", key=seawall.client_ip())
    with TestClient(app) as client:
        assert health.is_started
        assert [client.get("/health/ready").status_code for _ in range(3)] == [200] * 3
        assert client.head("/health/live").content == b""
    assert health.is_draining


def test_start_up_can_be_left_to_the_application():
    health = seawall.Health()
    with TestClient(shop(time_left, health=health, mark_started=False)) as client:
        assert client.get("/health/ready").status_code == 503
        health.started()
        assert client.get("/health/ready").status_code == 200


async def test_a_request_leaves_nothing_for_the_garbage_collector():
    app = Middleware(serving(lambda scope: asyncio.sleep(0)), timeout=600)
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            await call(app)
        assert not [
            each
            for each in gc.get_objects()
            if type(each) is RequestContext and each.route_config is app._admission._default
        ]
    finally:
        gc.enable()


def test_a_new_event_loop_for_each_request():
    client = TestClient(shop(time_left, timeout=30))
    assert all(client.get("/").json() > 20 for _ in range(20))


async def test_websockets_pass_through():
    seen = []

    async def app(*arguments):
        seen.append((*arguments, seawall.time_left()))

    await Middleware(app, timeout=1)({"type": "websocket"}, "receive", "send")
    assert seen == [({"type": "websocket"}, "receive", "send", None)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"timeout": 0}, "timeout must be"),
        (lambda: {"timeout": float("nan")}, "timeout must be"),
        (lambda: {"rate_limit": "5/second"}, "needs key="),
        (lambda: {"key": time_left}, "key must be a plain function"),
        (lambda: {"shed": 5}, "shed must be"),
        (lambda: {"shed": Shed(limit=0)}, "Shed limit"),
        (lambda: {"routes": {"/a": 30}}, "routes must be like"),
        (lambda: {"routes": {"/a": Route(priority="top")}}, "Route priority"),
        (lambda: {"routes": {"/a": Route(rate_limit="5/second", cost=6)}, "key": str}, "can never pass"),
        (lambda: {"health": True}, "health must be"),
        (lambda: {"health": seawall.Health(), "drain_for": -1}, "drain_for"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Middleware(None, **{"timeout": 1, **options()})
