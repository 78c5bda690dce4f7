import asyncio
import contextlib
import signal
import socket
import threading
import time

import pytest
import redis
import redis.asyncio
import trustme

import seawall
from seawall.redis import AsyncRedis, Redis
from seawall.redis._client.commands import is_repeatable
from tests.redis.conftest import close, done, raises_soon
from tests.support.docs import example
from tests.support.processes import free_port, wait_until
from tests.support.redis_server import redis_server


async def test_it_is_a_redis_py_client(connect):
    client = connect(decode_responses=True)
    assert isinstance(client, redis.Redis | redis.asyncio.Redis)
    assert await done(client.hset("h", mapping={"a": "é" * 100_000})) == 1
    assert await done(client.hgetall("h")) == {"a": "é" * 100_000}
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        await done(client.get("h"))
    stats = client.dependency.stats()
    assert (stats.attempts, stats.successes, stats.failures, stats.in_flight) == (3, 2, 0, 0)


@pytest.mark.parametrize("fault", ["hang", "drip"])
async def test_a_slow_reply_ends_at_the_timeout(connect, wire, admin, fault):
    admin.set("k", "x" * 1000)
    wire.spoil("GET", fault)
    with raises_soon(seawall.AttemptTimeout) as caught:
        await done(connect(timeout=0.2, attempts=1).get("k"))
    assert isinstance(caught.value, redis.TimeoutError)
    assert "Timeout" in repr(caught.value)


async def test_a_late_reply_never_reaches_another_command(connect, wire, admin):
    admin.mset({"mine": "mine", "yours": "yours"})
    client = connect()
    await done(client.ping())
    wire.spoil("mine", "hang")
    with seawall.deadline(0.15), raises_soon(seawall.DeadlineExceeded) as caught:
        await done(client.get("mine"))
    assert isinstance(caught.value, redis.TimeoutError)
    wire.closed.set()
    assert [await done(client.get("yours")) for _ in range(3)] == [b"yours"] * 3


async def test_replies_stay_with_their_commands_under_cancellation(server, admin):
    cache = seawall.Dependency("cache", timeout=20)
    async with AsyncRedis.from_url(cache, server.url) as client:
        for round_ in range(30):
            tasks = [asyncio.create_task(client.echo(f"{round_}:{n}")) for n in range(10)]
            for _ in range(round_ % 10):
                await asyncio.sleep(0)
            for task in tasks[::2]:
                task.cancel()
            for n, reply in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
                assert reply == f"{round_}:{n}".encode() or (n % 2 == 0 and isinstance(reply, asyncio.CancelledError))
        assert cache.stats().in_flight == len(client.connection_pool._in_use_connections) == 0


# uvloop looks the name up inside `create_connection`, where no patch reaches, and would ask the real resolver.
@pytest.mark.asyncio_loop
async def test_a_hung_name_look_up_ends_at_the_timeout(connect, monkeypatch):
    release = threading.Event()

    def hang(*args, **kwargs):
        release.wait(30)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    with raises_soon(redis.TimeoutError) as caught:
        await done(connect("redis://cache.invalid", timeout=0.1, attempts=1).incr("n"))
    release.set()
    assert not seawall.outcome_unknown(caught.value)


async def test_tls_works_and_a_write_that_nobody_reads_ends_on_time(connect, tmp_path):
    authority, port, pem = trustme.CA(), free_port(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"
    with redis_server(tmp_path, *tls) as server:
        client = connect(f"rediss://127.0.0.1:{port}", ssl_ca_data=authority.cert_pem.bytes().decode())
        assert await done(client.echo("x" * 100_000)) == b"x" * 100_000
        server.signal(signal.SIGSTOP)
        with seawall.deadline(0.2), raises_soon(seawall.DeadlineExceeded):
            await done(client.append("k", bytes(20_000_000)))


async def test_a_read_is_retried_by_one_layer_only(connect, wire, admin):
    admin.set("k", "v")
    client = connect()
    wire.spoil("GET", "drop", times=5)
    with pytest.raises(redis.ConnectionError):
        await done(client.get("k"))
    assert admin.info("commandstats")["cmdstat_get"]["calls"] == 3
    assert await done(client.get("k")) == b"v"


async def test_a_write_that_may_have_run_is_not_repeated(kind, wire, admin):
    # Built without a URL, which is where redis-py has its ten retries.
    client = kind(seawall.Dependency("cache", timeout=10), host="127.0.0.1", port=wire.listener.getsockname()[1])
    wire.spoil("INCR", "drop")
    with pytest.raises(redis.ConnectionError) as caught:
        await done(client.incr("n"))
    assert admin.get("n") == b"1"
    assert seawall.outcome_unknown(caught.value)
    assert "INCRBY may have run" in caught.value.__notes__[0]
    await close(client)


async def test_a_write_that_never_left_is_retried(connect, wire, admin):
    wire.spoil("HELLO", "drop", times=2)
    assert await done(connect(protocol=3).incr("n")) == 1
    refused = connect(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(redis.ConnectionError) as caught:
        await done(refused.incr("n"))
    assert (refused.dependency.stats().attempts, seawall.outcome_unknown(caught.value)) == (3, False)


async def test_a_connection_that_the_server_closed_costs_a_write_nothing(connect, server, admin):
    client = connect(server.url)
    await done(client.incr("n"))
    admin.client_kill_filter(_type="normal", skipme=True)
    await asyncio.sleep(0.05)
    assert await done(client.incr("n")) == 2


async def test_scripts_are_repeated_only_when_declared_idempotent(connect, wire, admin):
    source = "return redis.call('INCR', KEYS[1])"
    script = connect().register_script(source)
    admin.script_flush()
    assert await done(script(["n"])) == 1
    wire.spoil("EVALSHA", "drop", times=2)
    with pytest.raises(redis.ConnectionError):
        await done(script(["n"]))
    assert await done(connect(idempotent=True).register_script(source)(["n"])) == 4


@pytest.mark.parametrize(
    ("command", "repeatable"),
    [
        (("get", "k"), True),
        ((b"MGET", "k"), True),
        (("SET", "nx", "get", "EX", 5), True),
        (("SET", "k", "v", "NX"), False),
        (("SET", "k", "v", b"get"), False),
        (("SET", "k", "v", "IFEQ", "1"), False),
        (("EXPIRE", "k", 5), True),
        (("EXPIRE", "k", 0), False),
        (("EXPIRE", "k", 5, "NX"), False),
        (("SADD", "k", "v"), False),
        (("SCRIPT FLUSH",), False),
        (("NEW.COMMAND",), False),
    ],
)
def test_which_commands_may_be_repeated(command, repeatable):
    assert is_repeatable(command) is repeatable


async def test_an_open_breaker_is_a_redis_error_too(connect):
    client = connect(
        f"redis://127.0.0.1:{free_port()}", attempts=1, breaker=seawall.Breaker(seawall.Consecutive(1), 60)
    )
    with pytest.raises(redis.ConnectionError):
        await done(client.get("k"))
    pipe = client.pipeline().incr("n")
    with pytest.raises(seawall.CircuitOpen) as caught:
        await done(pipe.execute())
    assert isinstance(caught.value, redis.ConnectionError)
    assert (caught.value.dependency, caught.value.retry_after > 1, len(pipe)) == ("cache", True, 0)


async def test_logs_hold_no_key_value_or_password(connect, caplog):
    with pytest.raises(redis.ConnectionError):
        await done(connect(f"redis://:hunter2@127.0.0.1:{free_port()}").set("hunter2", "hunter2"))
    assert "SET" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("transaction", [True, False])
async def test_a_pipeline_is_repeated_only_if_all_of_it_may_be(connect, wire, admin, transaction):
    client = connect(decode_responses=True)
    wire.spoil("SET", "drop")
    replies = await done(client.pipeline(transaction).set("k", "v").get("k").execute())
    assert replies == [True, "v"]
    wire.spoil("INCR", "drop")
    with pytest.raises(redis.ConnectionError):
        await done(client.pipeline(transaction).get("k").incr("n").execute())
    assert admin.get("n") == b"1"
    wire.spoil("SADD", "drop")
    await done(client.pipeline(transaction, idempotent=True).sadd("s", 1).execute())
    assert client.dependency.stats().attempts == 5


async def test_a_pipeline_that_reads_before_it_writes_is_not_repeated(connect, wire, admin):
    admin.set("k", "old")
    wire.spoil("EXEC", "drop")
    with pytest.raises(redis.ConnectionError) as caught:
        await done(connect().pipeline().get("k").set("k", "new").execute())
    assert "its own writes" in caught.value.__notes__[0]


async def test_a_blocking_command_that_was_never_sent_popped_nothing(connect):
    with seawall.deadline(0), pytest.raises(seawall.DeadlineExceeded) as caught:
        await done(connect().blpop("jobs"))
    assert isinstance(caught.value, redis.TimeoutError) and not seawall.outcome_unknown(caught.value)


async def test_a_pipeline_with_a_script_is_one_bounded_call(connect, wire, admin):
    client = connect()
    admin.script_flush()
    script, pipe = client.register_script("return 7"), client.pipeline()
    await done(script(client=pipe))
    assert await done(pipe.execute()) == [7]
    assert client.dependency.stats().calls == 1
    wire.spoil("ECHO", "hang")
    with seawall.deadline(0.15), raises_soon(seawall.DeadlineExceeded):
        await done(pipe.echo("late").execute())
    wire.faults.clear()  # in case the deadline passed while the script was looked for
    assert await done(pipe.echo("mine").execute()) == [b"mine"]


async def test_a_transaction_is_redone_on_a_conflict_and_never_on_a_lost_reply(connect, wire, admin):
    client, conflicts = connect(), [1]

    def add_one(pipe):
        if conflicts:
            admin.set("n", conflicts.pop())
        pipe.multi()
        pipe.incr("n")

    assert await done(client.transaction(add_one, "n")) == [2]
    wire.spoil("EXEC", "drop")
    with pytest.raises(redis.ConnectionError) as caught:
        await done(client.transaction(add_one, "n"))
    assert (admin.get("n"), seawall.outcome_unknown(caught.value)) == (b"3", True)


async def test_a_watch_is_not_carried_over_to_a_new_connection(connect, wire):
    client = connect()
    pipe = client.pipeline()
    await done(pipe.watch("n"))
    wire.spoil("GET", "drop")
    with pytest.raises(redis.ConnectionError):
        await done(pipe.get("n"))
    assert client.dependency.stats().retries == 0


async def test_a_transaction_cannot_go_on_unwatched_after_a_timeout(connect, wire, admin):
    pipe = connect().pipeline()
    await done(pipe.watch("n"))
    wire.spoil("GET", "hang")
    with seawall.deadline(0.1), raises_soon(seawall.DeadlineExceeded):
        await done(pipe.get("n"))
    pipe.multi()
    with pytest.raises(redis.WatchError):
        await done(pipe.incr("n").execute())
    assert admin.get("n") is None
    assert await done(pipe.incr("n").execute()) == [1]


async def test_a_loop_that_watches_again_after_a_timeout_gets_through(connect, wire):
    pipe = connect().pipeline()
    await done(pipe.watch("n"))
    wire.spoil("GET", "hang")
    with seawall.deadline(0.1), raises_soon(seawall.DeadlineExceeded):
        await done(pipe.get("n"))
    with pytest.raises(redis.WatchError):
        await done(pipe.watch("n"))
    await done(pipe.watch("n"))
    pipe.multi()
    assert await done(pipe.incr("n").execute()) == [1]


async def test_leaving_a_watch_is_bounded_too(connect, wire):
    client = connect()
    pipe, began = client.pipeline(), time.monotonic()
    await done(pipe.watch("n"))
    wire.spoil("UNWATCH", "hang")
    with seawall.deadline(0.1):
        await done(pipe.reset())
    assert time.monotonic() - began < 5
    assert not client.connection_pool._in_use_connections


async def test_a_blocking_command_may_outlast_the_timeout(connect, admin):
    client = connect(timeout=0.3)
    (later := threading.Timer(0.45, admin.rpush, ["jobs", "one"])).start()
    assert list(await done(client.blpop("jobs", timeout=0))) == [b"jobs", b"one"]
    later.join()
    assert client.dependency.stats().failures == 0


@pytest.mark.parametrize("command", ["BLPOP jobs 0", "BLMPOP 30 1 jobs LEFT", "XREAD BLOCK 0 STREAMS BLOCK $"])
async def test_the_server_ends_a_blocking_command_before_the_deadline(connect, admin, command):
    client = connect()
    await done(client.ping())
    with admin.monitor() as monitor:
        with seawall.deadline(0.2), raises_soon(seawall.DeadlineExceeded):
            await done(client.execute_command(*command.split()))
        while not (seen := monitor.next_command()["command"].split())[0].startswith(command[:5]):
            pass
    [wait] = [float(word) for word, given in zip(seen, command.split(), strict=True) if word != given]
    assert 0 < wait <= (100 if seen[0] == "XREAD" else 0.1)


async def test_a_blocking_command_notices_a_hung_server(connect, wire):
    assert await done(connect().blpop("jobs", timeout=0.01)) is None
    wire.spoil("BLPOP", "hang")
    with raises_soon(seawall.AttemptTimeout):
        await done(connect(timeout=0.1).blpop("jobs", timeout=0.01))


async def test_a_subscription_may_be_quiet_for_longer_than_the_timeout(connect, admin):
    client = connect(timeout=0.3)
    subscription = client.pubsub()
    for _ in range(50):  # Connecting has that short timeout too, which a busy machine may miss.
        with contextlib.suppress(redis.TimeoutError, redis.ConnectionError):
            await done(subscription.subscribe("news"))
            break
    assert (await done(subscription.get_message(timeout=10)))["type"] == "subscribe"
    (later := threading.Timer(0.45, admin.publish, ["news", "hello"])).start()
    assert (await done(subscription.get_message(timeout=None)))["data"] == b"hello"
    later.join()
    assert client.dependency.stats().calls == 0


async def test_a_single_connection_client_keeps_its_connection(connect):
    client = connect().client()
    assert await done(client.client_id()) == await done(client.client_id())
    assert client.connection is not None
    assert client.dependency.stats().calls == 2
    await close(client)


def test_the_wait_for_a_single_connection_ends_with_the_deadline(server, admin):
    with Redis.from_url(seawall.Dependency("cache", timeout=20), server.url, single_connection_client=True) as client:
        (popping := threading.Thread(target=client.blpop, args=["jobs", 10])).start()
        wait_until(lambda: admin.info("clients")["blocked_clients"])
        with seawall.deadline(0.05), raises_soon(seawall.DeadlineExceeded) as caught:
            client.incr("n")
        admin.rpush("jobs", "one")
        popping.join()
    assert not seawall.outcome_unknown(caught.value)


def test_settings_that_would_undo_the_protection_are_refused(admin, server):
    cache = seawall.Dependency("cache", timeout=1)
    for misuse, cause in [
        (lambda: Redis("localhost"), "seawall.Dependency"),
        (lambda: AsyncRedis(cache, retry_on_timeout=True), "multiply"),
        (lambda: Redis(cache, connection_pool=redis.BlockingConnectionPool()), "Bulkhead"),
        (lambda: Redis.from_pool(cache, admin.connection_pool), "new pool"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            misuse()


@pytest.mark.parametrize("title", ["cache.py", "async_cache.py"])
def test_the_examples_in_the_docs_run(server, admin, monkeypatch, title):
    monkeypatch.setenv("REDIS_URL", server.url)
    exec(example("redis.md", title), {})
    assert admin.get("visits") == b"1"
