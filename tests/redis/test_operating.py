"""Observe-only mode and scripted faults, through both clients."""

import threading

import pytest
import redis
import redis.asyncio

import seawall
from seawall.redis import AsyncRedis
from seawall.testing import faults
from tests.redis.conftest import close, done
from tests.support.processes import wait_until


async def test_observing_cuts_and_refuses_nothing(connect, wire, admin):
    client = connect(timeout=0.01, observe_only=True)
    admin.set("k", "v")
    wire.spoil("GET", "drip")
    assert await done(client.get("k")) == b"v"
    with seawall.deadline(0):
        assert await done(client.pipeline().incr("n").execute()) == [1]
        (later := threading.Timer(0.05, admin.rpush, ["jobs", "one"])).start()
        assert list(await done(client.blpop("jobs"))) == [b"jobs", b"one"]
        later.join()
    assert client.dependency.stats().would_have == {"cut_short": 1, "refuse": 1}


async def test_observing_leaves_errors_and_watches_as_redis_py_has_them(connect, wire):
    client = connect(observe_only=True)
    wire.spoil("GET", "drop")
    with pytest.raises(redis.ConnectionError) as caught:
        await done(client.get("k"))
    assert not hasattr(caught.value, "__notes__")
    pipe = client.pipeline()
    await done(pipe.watch("n"))
    pipe.multi()
    wire.spoil("EXEC", "drop")
    with pytest.raises(redis.WatchError):
        await done(pipe.incr("n").execute())
    assert client.dependency.stats().would_have["retry"] == 1


async def test_observing_keeps_the_settings_and_pools_of_redis_py(kind, server):
    cache, library = (
        seawall.Dependency("cache", timeout=0.5, observe_only=True),
        redis.asyncio if kind is AsyncRedis else redis,
    )
    ours, theirs = (
        client.connection_pool for client in (kind(cache, port=server.port), library.Redis(port=server.port))
    )
    assert (ours.connection_class, ours.max_connections) == (theirs.connection_class, theirs.max_connections)
    for setting in "socket_timeout", "socket_connect_timeout", "retry":
        assert ours.connection_kwargs[setting] == theirs.connection_kwargs[setting]
    client = kind.from_pool(cache, library.BlockingConnectionPool.from_url(server.url, retry_on_timeout=True))
    assert await done(client.ping()) and cache.stats().attempts == 1
    await close(client)


async def test_scripted_faults_are_redis_errors_and_follow_the_same_rules(connect, admin):
    client = connect()
    with faults(client.dependency, "refuse", "ok", "commit_then_time_out"):
        assert await done(client.incr("n")) == 1
        with pytest.raises(redis.TimeoutError), seawall.deadline(0.2):
            await done(client.incr("n"))
    wait_until(lambda: admin.get("n") == b"2")


async def test_scripted_faults_reach_pipelines(connect, admin):
    client = connect()
    with faults(client.dependency, "fail", "ok", "fail"):
        assert await done(client.pipeline().set("k", "v").get("k").execute()) == [True, b"v"]
        with pytest.raises(redis.ConnectionError) as caught:
            await done(client.pipeline().incr("n").execute())
    assert (admin.get("n"), seawall.outcome_unknown(caught.value)) == (None, True)
