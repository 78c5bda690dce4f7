"""A primary that is demoted, full or hidden behind a frozen Sentinel."""

import logging
import socket

import pytest
import redis
import redis.asyncio.sentinel
import redis.sentinel

import seawall
from seawall.redis import AsyncRedis
from seawall.redis._client.private_names import get_connection
from tests.redis.conftest import close, done, raises_soon
from tests.support.processes import Server, free_port, program
from tests.support.redis_server import redis_server


@pytest.fixture(scope="module")
def old_server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("old")) as server:
        yield server


@pytest.fixture
def old(old_server):
    with redis.Redis.from_url(old_server.url) as old:
        old.replicaof("NO", "ONE")
        yield old


@pytest.mark.parametrize("how", ["command", "pipeline", "script", "single connection"])
async def test_writes_reach_the_new_primary_after_a_failover(connect, old, old_server, wire, admin, how):
    new_port, wire.target = wire.target, old_server.port
    client = connect(single_connection_client=how == "single connection")
    pool = client.connection_pool
    held = [await done(get_connection(pool)) for _ in range(5)]
    for connection in held:
        await done(pool.release(connection))
    await done(client.set("k", 0))
    old.replicaof("127.0.0.1", free_port())
    wire.target = new_port

    if how == "pipeline":
        await done(client.pipeline().set("n", 1).execute())
    elif how == "script":  # a script may have half run, so it is not retried
        with pytest.raises(redis.ResponseError):
            await done(client.eval("return redis.call('incr', 'n')", 0))
        await done(client.eval("return redis.call('incr', 'n')", 0))
    else:
        await done(client.incr("n"))
    assert admin.get("n") == b"1"
    for connection in [await done(get_connection(pool)) for _ in range(5)]:
        await done(connection.send_command("INCR", "n"))
        await done(connection.read_response())
        await done(pool.release(connection))
    assert admin.get("n") == b"6"


async def test_a_full_server_is_a_failure_and_no_key_or_value_is_logged(connect, old, old_server, caplog):
    client = connect(old_server.url)
    old.config_set("maxmemory", 1)
    try:
        with caplog.at_level(logging.INFO, "seawall"):
            with pytest.raises(redis.ResponseError) as alone:
                await done(client.set("session:ada", "SECRET"))
            with pytest.raises(redis.ResponseError):
                await done(client.pipeline().set("session:ada", "SECRET").execute())
    finally:
        old.config_set("maxmemory", 0)
    assert (client.dependency.stats().failures, client.dependency.stats().retries) == (2, 0)
    assert not seawall.outcome_unknown(alone.value)
    assert "memory" in caplog.text.lower()
    assert "SECRET" not in caplog.text
    assert "session:ada" not in caplog.text


@pytest.fixture(scope="module")
def sentinel(server, tmp_path_factory):
    port, config = free_port(), tmp_path_factory.mktemp("sentinel") / "sentinel.conf"
    config.write_text(
        f"bind 127.0.0.1\nport {port}\ndir {config.parent}\nsentinel monitor m 127.0.0.1 {server.port} 1\n"
    )
    with Server([program("redis-server", package="redis-server"), config, "--sentinel"], port) as sentinel:
        yield sentinel


async def test_a_frozen_sentinel_leaves_time_for_the_next_and_never_outlasts_the_timeout(kind, sentinel, admin):
    library = redis.asyncio.sentinel if kind is AsyncRedis else redis.sentinel

    def client_of(timeout, *addresses):
        pool = library.SentinelConnectionPool("m", library.Sentinel(addresses))
        return kind.from_pool(seawall.Dependency(f"cache-{len(addresses)}", timeout=timeout, retry=None), pool)

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        alone = client_of(0.1, frozen.getsockname())
        with raises_soon(redis.RedisError) as caught:
            await done(alone.incr("n"))
        assert not seawall.outcome_unknown(caught.value)
        # The frozen one takes a third of the timeout, and the next then has over a second.
        beside_another = client_of(6, frozen.getsockname(), ("127.0.0.1", sentinel.port))
        assert await done(beside_another.incr("n")) == 1
    await close(alone)
    await close(beside_another)
