"""What must go on working: writes, background work, telemetry and Seawall's own clients."""

import asyncio
import concurrent.futures
import logging
import logging.handlers
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import flask
import httpx
import pycurl
import pytest
import requests
import sentry_sdk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

import seawall
import seawall.aiohttp
import seawall.httpx
import seawall.requests
from seawall.auto._calls import hosts
from tests.auto.support import (
    LONG,
    SOON,
    TIMEOUT,
    serve,
    serve_async,
    stats_of,
    with_async_httpx,
    with_long_timeout,
    with_requests,
)
from tests.support.http_server import chunks, hang, reply, time_out
from tests.support.processes import wait_until

LATE = 1.5 * TIMEOUT


@with_long_timeout
def test_the_deadline_does_not_split_a_write(protected, server, time_travel):
    def transfer():
        with_requests("POST", server.url + "/debit")
        time_travel.skip(LONG)
        with_requests("POST", server.url + "/credit")

    assert serve(transfer, "POST").status == 200
    assert [request.path for request in server.requests] == ["/debit", "/credit"]


@with_long_timeout
def test_a_search_is_not_a_write(protected, server, time_travel):
    def search():
        with_requests("POST", server.url + "/orders/_search?q=late")
        time_travel.skip(LONG)
        return seawall.time_left()

    assert serve(search, "POST").result == 0


@with_long_timeout
def test_a_write_that_begins_late_is_not_cut_and_so_is_not_sent_again(protected, server, time_travel):
    server.script(lambda request: time_travel.skip(1) or reply(after=0.3)(request))

    def charge():
        time_travel.freeze()
        time_travel.skip(seawall.time_left() - 0.1)
        try:
            return with_requests("POST", server.url)
        except requests.Timeout:
            return with_requests("POST", server.url)

    assert (serve(charge, "POST").status, len(server.requests)) == (200, 1)


def test_a_first_write_is_not_begun_after_the_deadline(protected, server):
    served = serve(lambda: (time.sleep(LATE), with_requests("POST", server.url)), "POST")
    assert (served.status, server.requests) == (504, [])


def test_a_flask_websocket_has_no_deadline_and_its_headers_open_no_other_route(protected):
    app, upgrade = flask.Flask("chat"), {"Connection": "keep-alive, Upgrade", "Upgrade": "WebSocket"}
    app.add_url_rule("/chat", "chat", lambda: [seawall.time_left()], websocket=True)
    app.add_url_rule("/page", "page", lambda: [seawall.time_left()])
    ask = app.test_client().get
    assert (ask("/chat", headers=upgrade).json, ask("/page", headers=upgrade).status_code) == ([None], 400)
    assert ask("/page", headers={"Upgrade": "websocket"}).json != [None]


@with_long_timeout
def test_a_curl_post_stays_a_write_whatever_options_follow(protected, server):
    def post():
        handle = pycurl.Curl()
        for option, value in ((handle.URL, server.url), (handle.POSTFIELDS, "a=1"), (handle.NOBODY, 0)):
            handle.setopt(option, value)
        handle.perform_rb()
        return seawall.time_left()

    assert serve(post).result == LONG


@with_long_timeout
def test_after_a_write_times_out_its_repeats_are_refused_and_its_clean_up_is_sent(protected, server, time_travel):
    server.script(time_out(time_travel, LONG), reply())

    def charge():
        for _ in range(3):
            try:
                return with_requests("POST", server.url + "/charge")
            except requests.RequestException:
                pass
        return with_requests("DELETE", server.url + "/reservation")

    assert serve(charge, "POST").result == b"ok"
    assert [request.path for request in server.requests] == ["/charge", "/reservation"]


@with_long_timeout
def test_a_download_survives_in_a_write_and_after_the_response(protected, server, time_travel):
    def slowly(response):
        return b"".join(time_travel.skip(LONG / 2) or chunk for chunk in response.iter_content(None))

    server.script(chunks(b"a", *[0.02, b"a"] * 6))
    assert serve(lambda: slowly(requests.post(server.url, stream=True)), "POST").result == b"a" * 7
    assert slowly(serve(lambda: requests.get(server.url, stream=True)).result) == b"a" * 7


def test_a_job_that_a_blocking_handler_leaves_behind_is_not_cut(protected, server):
    server.script(reply(after=LATE))
    with ThreadPoolExecutor() as pool:
        assert serve(lambda: pool.submit(with_requests, "POST", server.url)).result.result() == b"ok"


@with_long_timeout
@pytest.mark.parametrize("left_behind", ["thread", "task", "download"])
async def test_what_an_async_handler_leaves_behind_is_not_cut(protected, server, time_travel, left_behind):
    is_late = threading.Event()
    if left_behind == "download":
        server.script(chunks(b"o", is_late, b"k"))
    else:
        server.script(lambda request: is_late.wait(30) and reply()(request))

    async def handler():
        if left_behind == "thread":
            # Its socket waits in real time, so the call begins just before the deadline.
            time_travel.freeze()
            time_travel.skip(seawall.time_left() - 0.1)
            call = asyncio.get_running_loop().run_in_executor(None, with_requests, "GET", server.url)
        else:
            call = asyncio.create_task(with_async_httpx("GET", server.url))
        await asyncio.to_thread(wait_until, lambda: server.requests)
        await asyncio.sleep(0.05)
        return call

    call = (await serve_async(handler, "POST")).result
    time_travel.skip(LONG)
    await asyncio.wait([call], timeout=0.15)
    is_late.set()
    assert await call == b"ok"


async def test_the_deadline_follows_a_job_into_an_executor(protected, server):
    server.script(hang)
    loop = asyncio.get_running_loop()
    served = await serve_async(lambda: loop.run_in_executor(None, with_requests, "GET", server.url), "POST")
    assert (served.status, served.seconds < SOON) == (504, True)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="pools of interpreters came with Python 3.14")
async def test_a_job_for_another_interpreter_can_still_be_pickled(protect):
    protect(timeout=30)
    with concurrent.futures.InterpreterPoolExecutor(1) as pool:
        served = await serve_async(lambda: asyncio.get_running_loop().run_in_executor(pool, abs, -7))
    assert (served.error, served.result) == (None, 7)


@with_long_timeout
@pytest.mark.asyncio_loop
async def test_a_job_keeps_the_deadline_after_its_request_has_timed_out(protected, time_travel):
    def job():
        time_travel.skip(LONG)
        is_answered.wait(30)
        seen.append(seawall.time_left())

    seen, is_answered = [], threading.Event()
    with ThreadPoolExecutor() as pool:
        served = await serve_async(lambda: asyncio.get_running_loop().run_in_executor(pool, job))
        is_answered.set()
    assert (served.status, seen) == (504, [0])


async def test_seawalls_own_clients_keep_their_retries_and_get_no_second_dependency(protected, server):
    server.script(*[reply(503), reply(200)] * 4)
    billing = seawall.Dependency("billing", timeout=5, retry=seawall.Retry(base=0.001))
    with seawall.requests.Session(billing) as session, seawall.httpx.Client(billing) as client:
        assert (session.get(server.url).status_code, client.get(server.url).status_code) == (200, 200)
    async with seawall.aiohttp.ClientSession(billing) as session, seawall.httpx.AsyncClient(billing) as client:
        assert ((await session.get(server.url)).status, (await client.get(server.url)).status_code) == (200, 200)
    assert (billing.stats().attempts, hosts._hosts) == (8, {})


def test_telemetry_goes_out_after_the_deadline(protected, server):
    class Exporter(SpanExporter):
        def export(self, spans):
            requests.post(server.url + "/spans")

    tracing = TracerProvider(shutdown_on_exit=False)
    tracing.add_span_processor(SimpleSpanProcessor(Exporter()))
    dsn = f"http://dummy@127.0.0.1:{server.port}/1"
    sentry = sentry_sdk.Client(dsn, default_integrations=False, auto_session_tracking=False, send_client_reports=False)
    with seawall.deadline(0):
        tracing.get_tracer("test").start_span("late").end()
        sentry.capture_event({"message": "late"})
        sentry.close(timeout=20)
    assert [request.path for request in server.requests] == ["/spans", "/api/1/envelope/"]
    assert hosts._hosts == {}


def test_a_log_handler_may_send_after_the_deadline(protected, server):
    class Handler(logging.Handler):
        def emit(self, record):
            requests.post(server.url, data=record.getMessage())

    with seawall.deadline(0):
        Handler().handle(logging.makeLogRecord({"msg": "it failed"}))
    assert [request.body for request in server.requests] == [b"it failed"]


def test_a_log_handler_that_walks_the_stack_still_finds_who_logged(protected):
    class Intercept(logging.Handler):
        """As loguru's manual has it."""

        def emit(self, record):
            frame = sys._getframe(1)
            while frame.f_code.co_filename == logging.__file__:
                frame = frame.f_back
            callers.append(frame.f_code.co_filename)

    callers, logger = [], logging.Logger("app")
    logger.addHandler(Intercept())
    logger.warning("hello")
    assert callers == [__file__]


def test_observing_changes_nothing_and_says_what_it_would_have_done(protect, server, capsys, time_travel):
    protect(timeout=LONG, observe_only=True)
    server.script(lambda request: time_travel.skip(LONG) or reply()(request), reply(503))
    served = serve(lambda: (with_requests("GET", server.url), requests.get(server.url).raise_for_status()))
    assert (served.status, type(served.error), len(server.requests)) == (500, requests.HTTPError, 2)
    assert stats_of(server).would_have == {"cut_short": 1, "refuse": 1}
    assert "would have" in capsys.readouterr().err


def test_observing_gives_a_socket_no_timeout(protect, server):
    protect(observe_only=True)
    server.script(reply(after=LATE))
    assert serve(lambda: with_requests("GET", server.url)).result == b"ok"


async def test_observing_leaves_async_calls_alone(protect, server):
    protect(observe_only=True)
    server.script(reply(after=LATE))

    async def handler():
        async with httpx.AsyncClient(verify=False) as client, aiohttp.ClientSession() as session:
            await asyncio.gather(client.get(server.url), session.get(server.url))

    assert (await serve_async(handler)).status == 200
    assert stats_of(server).would_have.keys() <= {"cut_short", "refuse"}


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "10"}, {"metrics": "nine"}, {"routes": {"/": 3}}])
def test_a_wrong_option_is_raised_before_anything_is_patched(protect, options):
    with pytest.raises((TypeError, ValueError)):
        protect(**options)
    assert not seawall.auto._hook.is_watching()
