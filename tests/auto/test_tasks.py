"""In a Celery task, a call is cut only for silence, and a cut never makes a client repeat a write."""

import asyncio
import signal
import socket
import time
from threading import Timer
from unittest import mock

import aiohttp
import botocore.config
import botocore.exceptions
import botocore.session
import celery
import httpx
import openai
import pytest
import redis
import requests
import urllib3
from redis.backoff import ConstantBackoff, NoBackoff
from redis.retry import Retry

import seawall
from seawall.auto import _work
from seawall.auto._calls import backoff
from tests.auto.support import (
    CLIENTS,
    LONG,
    TIMEOUT,
    fetch,
    in_a_task,
    name_of,
    with_async_httpx,
    with_pycurl,
    with_requests,
)
from tests.support.http_server import hang, reply, time_out
from tests.support.processes import wait_until
from tests.support.redis_server import redis_server

STALL = 1.0


def on_asyncios_own_loop(coroutine):
    """Time travel does not reach uvloop's timers."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(coroutine)


def retrying_session():
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(3, allowed_methods=None)))
    return session


def post_with_urllib3_retry(url):
    with retrying_session() as session:
        session.post(url)


def post_with_openai(url):
    with openai.OpenAI(base_url=url, api_key="dummy", timeout=None) as client:
        client.responses.create(model="m", input="text")


def post_with_async_openai(url):
    async def post():
        async with openai.AsyncOpenAI(base_url=url, api_key="dummy", timeout=None) as client:
            await client.responses.create(model="m", input="text")

    asyncio.run(post())


@pytest.mark.parametrize("post", [post_with_urllib3_retry, post_with_openai, post_with_async_openai])
def test_a_client_does_not_repeat_a_write_that_was_cut(protected, server, post):
    server.script(hang)
    with pytest.raises((requests.RequestException, openai.APIConnectionError)):
        in_a_task(lambda: post(server.url))
    assert server.connections <= 1


def test_a_cut_write_is_not_reported_as_a_failure_to_connect(protected, server):
    # Services take that error for proof that nothing was sent.
    server.script(hang)
    with pytest.raises(requests.RequestException, match="ReadTimeoutError") as raised:
        in_a_task(lambda: post_with_urllib3_retry(server.url))
    assert not isinstance(raised.value, requests.ConnectTimeout)


def test_an_sdks_refused_retry_of_a_cut_write_is_not_a_failure_to_connect(protected, server):
    server.script(hang)
    session = botocore.session.Session()
    session.set_credentials("dummy", "dummy")
    config = botocore.config.Config(read_timeout=None)
    queues = session.create_client("sqs", "us-east-1", endpoint_url=server.url, config=config)
    with pytest.raises(botocore.exceptions.ReadTimeoutError):
        in_a_task(lambda: queues.send_message(QueueUrl=f"{server.url}/jobs", MessageBody="pay"))
    assert server.connections <= 1


def test_redis_does_not_repeat_a_write_that_was_cut(protected):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = redis.Redis(*silent.getsockname(), socket_timeout=None, retry=Retry(ConstantBackoff(1), 3))
        with client, pytest.raises(redis.TimeoutError):
            in_a_task(lambda: client.incr("n"))
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_redis_command_is_cut_on_a_connection_that_is_already_open(protected, tmp_path):
    with redis_server(tmp_path) as server, redis.Redis("127.0.0.1", server.port, socket_timeout=None) as client:
        client.client_pause(20_000, all=False)
        with pytest.raises(redis.TimeoutError):
            in_a_task(lambda: client.incr("n"))


def test_redis_does_not_spin_on_a_cut_write_when_it_retries_for_ever_with_no_backoff(protected):
    class Counted(NoBackoff):
        def compute(self, failures):
            assert failures < 1000
            return 0

    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = redis.Redis(*silent.getsockname(), socket_timeout=None, retry=Retry(Counted(), -1))
        with client, pytest.raises(redis.TimeoutError):
            in_a_task(lambda: client.incr("n"))


def test_a_cut_transaction_is_not_taken_for_a_conflict_and_run_again(protect, tmp_path):
    protect(timeout=LONG)
    runs = []

    def add_one(pipeline):
        runs.append(pipeline.get("n"))
        pipeline.multi()
        pipeline.incr("n")
        if len(runs) == 1:
            client.client_pause(20_000, all=False)
            _work.under_way().idle_timeout = TIMEOUT
        else:
            client.client_unpause()

    with redis_server(tmp_path) as server, redis.Redis("127.0.0.1", server.port, socket_timeout=None) as client:
        with pytest.raises(redis.TimeoutError):
            in_a_task(lambda: client.transaction(add_one, "n"))
        assert len(runs) == 1


def test_a_task_that_sends_a_task_waits_for_a_stalled_broker_and_sends_it_once(protect, tmp_path):
    protect(timeout=0.7 * STALL)
    with redis_server(tmp_path) as server, celery.Celery(broker=server.url, set_as_current=False) as app:
        app.send_task("first")
        server.signal(signal.SIGSTOP)
        in_a_task(lambda: (Timer(STALL, server.signal, [signal.SIGCONT]).start(), app.send_task("second")))
        with redis.Redis.from_url(server.url) as client:
            assert client.llen("celery") == 2


def test_a_client_may_repeat_a_read_that_was_cut(protected, server):
    server.script(hang)
    with retrying_session() as session, pytest.raises(requests.RequestException):
        in_a_task(lambda: session.get(server.url))
    wait_until(lambda: len(server.requests) == 4)


@pytest.mark.parametrize("host_has_timeout", [False, True])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_one_cut_does_not_refuse_the_rest_of_a_batch(
    protect, server, time_travel, monkeypatch, method, host_has_timeout
):
    if host_has_timeout:
        monkeypatch.setenv(f"SEAWALL_127_0_0_1_{server.port}__TIMEOUT", str(LONG))
    protect(timeout=LONG)
    server.script(time_out(time_travel, LONG), reply())

    def batch():
        with pytest.raises(httpx.TimeoutException):
            on_asyncios_own_loop(with_async_httpx(method, server.url))
        return on_asyncios_own_loop(with_async_httpx(method, server.url))

    assert in_a_task(batch) == b"ok"


def wait_for_a_redis_that_is_down(server):
    with socket.socket() as refusing, pytest.raises(redis.ConnectionError):
        refusing.bind(("127.0.0.1", 0))
        redis.Redis(*refusing.getsockname(), retry=Retry(ConstantBackoff(20), 1)).blpop("jobs", 1)


def call_openai_in_a_protected_function(server):
    server.script(reply(503, b"{}", {"Retry-After": 20}))
    with openai.OpenAI(base_url=server.url, api_key="dummy") as client, pytest.raises(openai.InternalServerError):
        seawall.Dependency("models", timeout=LONG, retry=None).call(client.models.list, idempotent=True, thread=False)


@pytest.mark.parametrize("other_call", [wait_for_a_redis_that_is_down, call_openai_in_a_protected_function])
def test_a_cut_write_does_not_skip_the_backoff_of_a_call_that_is_left_alone(
    protected, server, other_server, other_call
):
    server.script(hang)

    def job():
        with pytest.raises(requests.Timeout):
            requests.post(server.url)
        with mock.patch.object(backoff, "time") as sleeper:
            other_call(other_server)
        return {call.args for call in sleeper.sleep.call_args_list}

    assert in_a_task(job) == {(20,)}


@pytest.mark.parametrize("client", [with_requests, with_async_httpx, with_pycurl])
def test_the_operator_is_told_of_a_cut_and_how_to_avoid_it(protected, server, capsys, client):
    server.script(hang)
    with pytest.raises(CLIENTS[client]):
        in_a_task(lambda: fetch(client, "GET", server.url))
    assert f"{name_of(server)}: a task's call was cut after 200 ms of silence." in capsys.readouterr().err


def test_a_blocking_upload_that_keeps_moving_is_not_cut(protect, server):
    def read_slowly(request):
        unread, slow_until = int(request.headers["Content-Length"]), time.monotonic() + 3
        while time.monotonic() < slow_until:
            unread -= len(request.sock.recv(2**17))
            request.pause(0.02)
        request.headers.replace_header("Content-Length", unread)

    protect(timeout=2.5)
    server.before_body = read_slowly
    assert in_a_task(lambda: requests.post(server.url, data=bytes(40_000_000)).content) == b"ok"


async def upload_with_httpx(url, body):
    async with httpx.AsyncClient(timeout=None, verify=False) as client:
        return (await client.post(url, content=body)).content


async def upload_with_aiohttp(url, body):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        return await (await session.post(url, data=body)).read()


async def stream():
    yield b"part"


@pytest.mark.parametrize("body", [lambda: bytes(2**20), stream], ids=["large", "streamed"])
@pytest.mark.parametrize("upload", [upload_with_httpx, upload_with_aiohttp])
def test_an_async_upload_is_not_cut(protect, server, time_travel, upload, body):
    protect(timeout=LONG)
    server.before_body = lambda request: time_travel.skip(2 * LONG) or request.pause(0.1)
    assert in_a_task(lambda: on_asyncios_own_loop(upload(server.url, body()))) == b"ok"
