import asyncio
import logging
import os
import signal
import time
import traceback

import pytest
import redis

import seawall
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.rate_limit.rates import RateLimit
from seawall.redis import AsyncRedis, FleetOverrides, Redis, RedisLimits
from tests.calls.rate_limiter.conftest import cluster_node, patient_store, wait_for_cluster
from tests.support.docs import example
from tests.support.processes import wait_until
from tests.support.redis_server import redis_server

EXACT = [RateLimit("100/week", algorithm=name) for name in ("token_bucket", "sliding_window", "fixed_window")]


@pytest.fixture(params=["server", "cluster"])
def url(request):
    return request.getfixturevalue(request.param).url


@pytest.fixture(params=["sync", "async"])
def hit(request):
    with asyncio.Runner() as runner:
        nodes = set()

        def hit(limiter, key):
            nodes.update(limiter._storage._script.routes.nodes())
            return limiter.hit(key) if request.param == "sync" else runner.run(limiter.ahit(key))

        yield hit
        for node in nodes:
            runner.run(node.aclose())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_four_processes_admit_exactly_the_limit(url):
    store = patient_store(url)
    limiters, children = [RateLimiter(limit, name="test", store=store) for limit in EXACT], []
    limiters[0].hit("the children inherit this connection")
    reader, writer = os.pipe()
    for _ in range(4):
        if not (child := os.fork()):
            try:
                os.write(writer, bytes(n for _ in range(60) for n, each in enumerate(limiters) if each.hit("k")))
            finally:
                os._exit(0)
        children.append(child)
    os.close(writer)
    with open(reader, "rb") as pipe:
        admitted = pipe.read()
    for child in children:
        os.waitpid(child, 0)
    assert [admitted.count(n) for n in range(3)] == [100, 100, 100]
    assert not any(limiter.hit("k") for limiter in limiters)


def test_a_burst_of_tasks_on_one_loop_after_another_is_exact(url):
    store = patient_store(url)
    limiter = RateLimiter(EXACT, name="test", store=store)

    async def burst():
        decisions = await asyncio.gather(*(limiter.ahit("k") for _ in range(80)))
        await store.aclose()
        assert not any(decision.degraded for decision in decisions)
        return sum(map(bool, decisions))

    assert [asyncio.run(burst()), asyncio.run(burst())] == [80, 20]


async def test_waiters_of_two_machines_share_the_rate(server):
    store, began = patient_store(server.url), time.monotonic()
    machines = [
        RateLimiter(RateLimit("50/second", algorithm="leaky_bucket"), name="test", store=store) for _ in range(2)
    ]
    await asyncio.gather(*(machine.aacquire("k") for machine in machines for _ in range(8)))
    assert time.monotonic() - began > 0.29
    await store.aclose()


def test_a_decision_is_one_command_and_its_keys_expire_and_hold_no_secret(server, hit):
    limiter = RateLimiter(EXACT, name="test", store=patient_store(server.url, prefix="seen"))
    with redis.Redis.from_url(server.url) as admin:
        admin.flushall()
        admin.script_flush()
        assert not hit(limiter, "sk-secret").degraded
        with admin.monitor() as monitor:
            hit(limiter, "sk-secret")
            admin.echo("end")
            sent = []
            while (seen := monitor.next_command())["command"] != "ECHO end":
                sent += [seen["command"].split()[0]] * (seen["client_type"] != "lua")
        assert [name for name in sent if name not in ("HELLO", "CLIENT")] == ["EVALSHA"]
        keys = admin.keys()
        assert len(keys) == 3
        assert all(key.startswith(b"seen:") and b"secret" not in key for key in keys)
        assert all(0 < admin.ttl(key) <= 7 * 86400 + 1 for key in keys)


def test_a_socket_a_password_and_a_database_work_and_a_closed_connection_is_replaced(tmp_path_factory, hit):
    folder = tmp_path_factory.mktemp("u")
    with redis_server(folder, "--unixsocket", folder / "s", "--requirepass", "pw"):
        url = f"unix://:pw@{folder}/s?db=3"
        limiter = RateLimiter("5/day", name="test", store=patient_store(url, decode_responses=True))
        assert not hit(limiter, "k").degraded
        with redis.Redis.from_url(url) as admin:
            assert admin.dbsize() == admin.client_kill_filter(_type="normal", skipme=True) == 1
        time.sleep(0.15)
        hit(RateLimiter("1/s", name="test", store=patient_store(url)), "lets the event loop see the close")
        decision = hit(limiter, "k")
        assert (decision.degraded, decision.remaining) == (False, 3)


def test_names_keep_limiters_apart(server):
    store = patient_store(server.url)
    assert [bool(RateLimiter("1/day", store=store, name=name).hit("k")) for name in "aab"] == [True, False, True]


def test_a_spent_deadline_does_not_dodge_the_shared_limit(server):
    store = patient_store(server.url)
    assert RateLimiter("1/day", name="test", store=store).hit("k")
    with seawall.deadline(0):
        assert not RateLimiter("1/day", name="test", store=store).hit("k")


@pytest.mark.parametrize("fault", ["down", "hung", "full"])
def test_local_limits_take_over_visibly_and_hand_back(tmp_path, caplog, hit, fault):
    caplog.set_level(logging.INFO, "seawall")
    with redis_server(tmp_path) as server, redis.Redis.from_url(server.url) as admin:
        limiter = RateLimiter("5/day", name="test", store=RedisLimits(server.url, timeout=0.1))
        wait_until(lambda: not hit(limiter, str(time.time())).degraded)
        assert hit(limiter, "k")
        begin, end = {
            "down": (server.kill, server.start),
            "hung": (lambda: server.signal(signal.SIGSTOP), lambda: server.signal(signal.SIGCONT)),
            "full": (lambda: admin.config_set("maxmemory", 1), lambda: admin.config_set("maxmemory", 0)),
        }[fault]
        begin()
        began = time.monotonic()
        with seawall.Trail() as trail:
            decisions = [limiter.hit("k"), *(hit(limiter, "k") for _ in range(100))]
        assert time.monotonic() - began < 5  # a timeout for each would make 10 s
        assert sum(map(bool, decisions)) == 4
        assert all(decision.degraded for decision in decisions)
        assert not trail.retries_exhausted
        assert "this process limits alone" in caplog.text
        end()
        wait_until(lambda: not hit(limiter, "other").degraded)
        assert "the limit is shared" in caplog.text


def test_keys_are_followed_to_their_node_and_through_a_migration(tmp_path_factory):
    with (
        cluster_node(tmp_path_factory.mktemp("a")) as a,
        cluster_node(tmp_path_factory.mktemp("b")) as b,
        redis.Redis.from_url(a.url) as on_a,
        redis.Redis.from_url(b.url) as on_b,
    ):
        on_b.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        on_a.execute_command("CLUSTER MEET", "127.0.0.1", b.port, b.bus)
        wait_for_cluster(a)
        wait_for_cluster(b)
        store = patient_store(a.url)
        limiter = RateLimiter("2/day", name="test", store=store)
        assert not limiter.hit("k").degraded
        [key] = on_b.keys()
        slot, id_a, id_b = redis.crc.key_slot(key), *(on.execute_command("CLUSTER MYID") for on in (on_a, on_b))
        wait_until(lambda: len(on_b.execute_command("CLUSTER NODES")) == 2)
        on_a.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", id_b)
        wait_until(lambda: id_a.decode() in str(on_b.execute_command("CLUSTER NODES")))
        on_b.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", id_a)
        on_b.migrate("127.0.0.1", a.port, [key], 0, 5000)
        with asyncio.Runner() as runner:
            decisions = [limiter.hit("k"), runner.run(limiter.ahit("k"))]
            runner.run(store.aclose())
        assert [(each.allowed, each.degraded) for each in decisions] == [(True, False), (False, False)]
        assert on_a.info("errorstats")["errorstat_MOVED"] in ({"count": 1}, "count=1")  # redis-py 5.0 gives the text


@pytest.mark.parametrize(("url", "settings"), [("host:6379", {}), (None, {}), ("redis://h", {"prefix": "{a}"})])
def test_bad_settings_are_refused_when_made(url, settings):
    with pytest.raises((TypeError, ValueError), match=r"URL|prefix"):
        RedisLimits(url, **settings)


@pytest.mark.parametrize("url", ["redis://ops:SECRET/x@127.0.0.1", "redis://:SECRET#x@127.0.0.1", b"redis://:SECRET@h"])
@pytest.mark.parametrize("make", [RedisLimits, FleetOverrides, Redis.from_url, AsyncRedis.from_url])
def test_a_bad_url_is_refused_without_its_password(make, url):
    first = [] if isinstance(make, type) else [seawall.Dependency("cache", timeout=1)]
    with pytest.raises((TypeError, ValueError), match="URL") as caught:
        make(*first, url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_the_example_in_the_docs_runs(server, monkeypatch):
    monkeypatch.setenv("REDIS_URL", server.url)
    names = {}
    exec(example("rate-limits.md", "shared.py"), names)
    assert names["decision"].remaining == 99


def test_a_limiter_with_a_store_needs_a_name():
    with pytest.raises(ValueError, match="needs a name"):
        RateLimiter("5/minute", store=RedisLimits("redis://127.0.0.1:1"))
