"""A write is repeated only on proof that it never left, whichever of our hooks redis-py has stopped calling."""

import asyncio

import pytest
import redis
import redis.asyncio.client
import redis.client

import seawall
from seawall.redis import AsyncRedis
from seawall.redis._client import private_names
from seawall.redis._client.connections import AsyncBoundedConnection, BoundedConnection
from tests.redis.conftest import close, done, raises_soon
from tests.support.processes import free_port


def disable(hooks, client, monkeypatch):
    if "send" in hooks:
        monkeypatch.delattr(BoundedConnection, "send_packed_command")
        monkeypatch.delattr(AsyncBoundedConnection, "send_packed_command")
    if "socket" in hooks:
        monkeypatch.delattr(private_names.SocketHook, "_connect")
    if "pool" in hooks:
        del client.connection_pool.get_connection


@pytest.mark.parametrize("hooks", ["send", "socket", "pool", "send socket pool"])
@pytest.mark.parametrize("single", [False, True])
async def test_a_lost_reply_repeats_no_write_when_a_hook_is_dead(connect, wire, admin, monkeypatch, hooks, single):
    client = connect(single_connection_client=single)
    disable(hooks, client, monkeypatch)
    writes = [lambda: client.incr("n"), lambda: client.pipeline().incr("n").execute()]
    for count, write in enumerate(writes, 1):
        wire.spoil("INCR", "drop")
        with pytest.raises(redis.ConnectionError) as caught:
            await done(write())
        assert (int(admin.get("n")), seawall.outcome_unknown(caught.value)) == (count, True)


async def test_without_proof_even_a_refused_write_is_not_repeated(connect, monkeypatch):
    client = connect(f"redis://127.0.0.1:{free_port()}")
    disable("send pool", client, monkeypatch)
    with pytest.raises(redis.ConnectionError):
        await done(client.incr("n"))
    assert client.dependency.stats().attempts == 1


async def test_a_watch_error_in_new_words_does_not_run_the_transaction_again(connect, admin, monkeypatch):
    def reworded(message):
        return redis.WatchError("the connection broke")

    for module in (redis.client, redis.asyncio.client):
        monkeypatch.setattr(module, "WatchError", reworded)
    pipe = connect().pipeline()
    await done(pipe.watch("n"))
    admin.set("n", 1)
    pipe.multi()
    with pytest.raises(redis.ConnectionError):
        await done(pipe.incr("n").execute())


async def test_a_write_is_retried_when_a_kept_connection_cannot_reconnect(connect, wire):
    client = connect(single_connection_client=True, client_name="shop")
    await done(client.ping())
    await done(client.connection.disconnect())
    wire.spoil("SETNAME", "drop")
    assert await done(client.incr("n")) == 1
    assert client.dependency.stats().retries == 1


async def test_a_write_is_retried_when_the_health_check_before_it_fails(connect, wire):
    client = connect(health_check_interval=0.01)
    await done(client.echo("connected"))
    await asyncio.sleep(0.02)
    wire.spoil("PING", "drop")
    assert await done(client.incr("n")) == 1
    assert not wire.faults


@pytest.mark.parametrize("code", ["TRYAGAIN", "CLUSTERDOWN"])
async def test_a_clusters_refusal_is_transient_on_every_release(connect, code):
    client = connect()
    with pytest.raises(redis.ResponseError):
        await done(client.execute_command("EVAL_RO", f"return redis.error_reply('{code} not now')", 0))
    assert client.dependency.stats().attempts == 3


async def test_a_value_that_cannot_be_encoded_was_not_sent(connect):
    with pytest.raises(redis.DataError) as caught:
        await done(connect().rpush("jobs", None))
    assert not seawall.outcome_unknown(caught.value)


async def test_a_write_that_timed_out_waiting_for_the_single_async_connection_was_not_sent(server, admin):
    client = AsyncRedis.from_url(seawall.Dependency("cache", timeout=20), server.url, single_connection_client=True)
    popping = asyncio.create_task(client.blpop("jobs", 10))
    await asyncio.sleep(0)
    with seawall.deadline(0.05), raises_soon(seawall.DeadlineExceeded) as caught:
        await client.incr("n")
    admin.rpush("jobs", "one")
    await popping
    await close(client)
    assert (admin.get("n"), seawall.outcome_unknown(caught.value)) == (None, False)


async def test_a_pool_with_no_free_connection_says_nothing_about_the_server(connect):
    client = connect(max_connections=1)
    holder = client.pipeline()
    await done(holder.watch("n"))
    with pytest.raises(redis.ConnectionError) as caught:
        await done(client.incr("n"))
    await done(holder.reset())
    assert (client.dependency.stats().failures, seawall.outcome_unknown(caught.value)) == (0, False)
