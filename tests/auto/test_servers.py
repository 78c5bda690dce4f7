"""The frameworks in one process: the middleware is added once, and the event loop is kept alive."""

import asyncio
import inspect

import aiohttp
import celery
import fastapi
import flask
import httpx
import pytest
import requests

import seawall
import seawall.asgi
import seawall.wsgi
from seawall._policies.event_loop_breaker import EventLoopBreaker
from seawall.auto._calls import long_polls
from tests.auto.support import (
    CLIENTS,
    LONG,
    TIMEOUT,
    ask,
    fetch,
    in_a_task,
    name_of,
    serve,
    serve_async,
    stats_of,
    with_async_httpx,
    with_long_timeout,
    with_requests,
)
from tests.support.http_server import chunks, hang, reply, time_out


async def test_an_uncaught_failure_gives_504_and_still_reaches_the_error_handler(protected, server):
    server.script(hang)
    app, seen = fastapi.FastAPI(), []
    app.post("/")(lambda: with_requests("GET", server.url))
    app.add_exception_handler(Exception, lambda request, error: seen.append(error) or fastapi.Response("sorry", 500))
    response = await ask(app, "POST")
    assert (response.status_code, response.text, isinstance(seen[0], requests.Timeout)) == (504, "sorry", True)


async def test_an_application_with_its_own_middleware_keeps_its_timeout(protected):
    added, wrapped, mounted, outer = (fastapi.FastAPI() for _ in range(4))
    for app in (added, wrapped, mounted):
        app.get("/")(lambda: seawall.time_left() > 10)
    added.add_middleware(seawall.asgi.Middleware, timeout=30)
    outer.mount("/", mounted)
    outer.add_middleware(seawall.asgi.Middleware, timeout=30)
    for app in (added, seawall.asgi.Middleware(wrapped, timeout=30), outer):
        assert (await ask(app)).json() is True

    site = flask.Flask("site")
    site.get("/")(lambda: [seawall.time_left() > 10])
    site.wsgi_app = seawall.wsgi.Middleware(site.wsgi_app, timeout=30)
    assert site.test_client().get("/").json == [True]


def test_a_route_can_have_no_deadline(protect):
    protect(routes={"/events": seawall.wsgi.EXEMPT})
    assert serve(seawall.time_left, path="/events").result is None
    assert serve(seawall.time_left).result <= TIMEOUT


@with_long_timeout
async def test_a_blocking_call_on_the_loop_is_reported_once_and_blocks_it_once(protected, server, capsys, time_travel):
    server.script(time_out(time_travel, LONG))

    async def handler():
        with_requests("POST", server.url)

    statuses = [(await serve_async(handler, "POST")).status for _ in range(3)]
    assert (statuses, len(server.requests)) == ([504, 503, 503], 1)
    line = inspect.getsourcelines(with_requests)[1] + 1
    assert capsys.readouterr().err.count(f"support.py:{line}: a blocking call to {name_of(server)}") == 1

    server.script(reply())
    time_travel.skip(LONG)
    assert (await serve_async(handler, "POST")).status == 200


def test_the_event_loops_breaker_probes_briefly_and_now_and_then_for_longer():
    breaker, now, limits = EventLoopBreaker(10), 0.0, []
    breaker.record(now, 1.0, timed_out=True)
    assert breaker.open_for(now) == 0
    for _ in range(17):
        limits.append(seconds := min(10, breaker.call_limit))
        breaker.record(now := now + seconds, seconds, timed_out=True)
        assert breaker.open_for(now) == 10
        now += 10
    assert limits == [10, 1, 2, 1, 4, 1, 2, 1, 8, 1, 2, 1, 4, 1, 2, 1, 10]
    breaker.record(now, 0.1, timed_out=False)
    assert (breaker.open_for(now), breaker.call_limit) == (0, float("inf"))


@with_long_timeout
def test_a_celery_task_has_no_deadline(protected, server, time_travel):
    def long_job():
        time_travel.skip(2 * LONG)
        response = requests.get(server.url, stream=True)
        return b"".join(time_travel.skip(LONG / 2) or chunk for chunk in response.iter_content(None))

    server.script(chunks(*[b"a", 0.02] * 6))
    assert in_a_task(long_job) == b"a" * 6


def test_no_call_of_a_celery_task_hangs(protected, server):
    def job():
        with pytest.raises(requests.Timeout):
            with_requests("GET", server.url)
        with pytest.raises(TimeoutError):
            asyncio.run(with_async_httpx("GET", server.url))

    server.script(hang)
    in_a_task(job)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_celery_task_may_make_a_long_poll(protected, server, client):
    server.script(reply(after=1.2 * TIMEOUT))
    assert in_a_task(lambda: fetch(client, "GET", server.url + "/updates?offset=7&timeout=30")) == b"ok"


@pytest.mark.parametrize(
    ("target", "is_long_poll"),
    [
        *((target, True) for target in ("/v1/kv/a?index=3&wait=5m", "/pods?watch=1", "/db/_changes?feed=longpoll")),
        *((target, True) for target in ("/containers/7/wait", "/long-poll", "/poll/7", "/jobs?WaitTimeSeconds=20")),
        *((target, False) for target in ("/polls/7", "/waiters", "/search?q=wait", "/changes?feed=normal", "/")),
    ],
)
def test_a_long_poll_is_told_by_its_url(target, is_long_poll):
    assert long_polls.is_announced_by(target) is is_long_poll


def test_in_a_celery_task_a_clients_own_longer_timeout_holds(protected, server):
    async def with_async_clients():
        async with httpx.AsyncClient(timeout=30, verify=False) as client, aiohttp.ClientSession() as session:
            await asyncio.gather(client.get(server.url), session.get(server.url, timeout=aiohttp.ClientTimeout(30)))

    server.script(reply(after=1.5 * TIMEOUT))
    in_a_task(lambda: (requests.post(server.url, timeout=30), asyncio.run(with_async_clients())))
    assert stats_of(server).successes == 3


def test_a_poll_that_ends_with_its_own_timeout_is_not_its_hosts_failure(protected, server):
    server.script(hang)
    with pytest.raises(requests.ReadTimeout):
        in_a_task(lambda: requests.get(server.url, timeout=1.5 * TIMEOUT))
    assert stats_of(server).failures == 0


def test_a_hosts_own_timeout_lets_a_celery_task_wait_longer(protected, server, monkeypatch):
    monkeypatch.setenv(f"SEAWALL_127_0_0_1_{server.port}__TIMEOUT", "20")
    server.script(reply(after=1.5 * TIMEOUT))
    app = celery.Celery(set_as_current=False)

    @app.task
    def long_poll():
        return asyncio.run(with_async_httpx("GET", server.url))

    assert long_poll.apply(throw=True).get() == b"ok"
