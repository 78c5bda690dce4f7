"""A Redis transaction under WATCH ends with its request's time, also while the client cleans up after it."""

import gc
import signal
from threading import Timer

import pytest
import redis
import redis.asyncio

import seawall
from seawall._calls import serving
from tests.auto.support import SOON, TIMEOUT, serve, serve_async, stats_of, with_long_timeout
from tests.support.redis_server import redis_server

pytestmark = [pytest.mark.usefixtures("protected"), with_long_timeout]

# What the code does once the server has stopped, and the seconds that it has left for that.
each_step = pytest.mark.parametrize("step", ["read", "execute", "leave"])
each_time = pytest.mark.parametrize("seconds", [TIMEOUT, 0])


@pytest.fixture
def server(tmp_path):
    """A test stops it. It goes on after a while, so that a wait without a limit fails the test and does not hang it."""
    with redis_server(tmp_path) as server:
        timer = Timer(2 * SOON, server.signal, [signal.SIGCONT])
        timer.start()
        yield server
        timer.cancel()
        server.signal(signal.SIGCONT)


def take(step, pipeline):
    if step == "read":
        return pipeline.get("n")
    pipeline.multi()
    return pipeline.incr("n").execute()


def check(served, step):
    assert served.seconds < SOON
    assert served.error is None if step == "leave" else isinstance(served.error, redis.TimeoutError)


@each_step
@each_time
def test_a_transaction_ends_in_time_when_the_server_stops(server, step, seconds):
    def handler():
        pipeline = client.pipeline()
        pipeline.watch("n")
        server.signal(signal.SIGSTOP)
        with seawall.deadline(seconds), pipeline:
            if step != "leave":
                take(step, pipeline)

    with redis.Redis("127.0.0.1", server.port, socket_timeout=None, max_connections=1) as client:
        check(serve(handler), step)
        server.signal(signal.SIGCONT)
        # The pool has its one connection back, with no reply left to read.
        assert client.echo("next") == b"next"


@each_step
@each_time
async def test_an_async_transaction_ends_in_time_when_the_server_stops(server, step, seconds):
    async def handler():
        pipeline = client.pipeline()
        await pipeline.watch("n")
        server.signal(signal.SIGSTOP)
        with seawall.deadline(seconds):
            async with pipeline:
                if step != "leave":
                    await take(step, pipeline)

    async with redis.asyncio.Redis(
        host="127.0.0.1", port=server.port, socket_timeout=None, max_connections=1
    ) as client:
        check(await serve_async(handler), step)
        server.signal(signal.SIGCONT)
        assert await client.echo("next") == b"next"


def test_leaving_a_transaction_keeps_a_healthy_connection_and_is_no_write(server):
    def handler():
        with client.pipeline() as pipeline:
            pipeline.watch("n")
        is_lifted = serving.seconds_per_call() is not None
        return client.client_id(), is_lifted

    with redis.Redis("127.0.0.1", server.port) as client:
        before = client.client_id()
        assert serve(handler).result == (before, False)


def test_a_forgotten_pipeline_does_not_wait_for_a_stopped_server(server):
    def handler():
        pipeline = client.pipeline()
        pipeline.watch("n")
        server.signal(signal.SIGSTOP)
        del pipeline
        gc.collect()

    with redis.Redis("127.0.0.1", server.port, socket_timeout=None) as client:
        assert serve(handler).seconds < SOON
        assert stats_of(server).calls == 1
