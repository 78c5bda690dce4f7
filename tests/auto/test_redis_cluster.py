"""A real Redis Cluster of two primaries, one of which has a replica. A node hangs by being stopped."""

import asyncio
import inspect
import signal
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count

import pytest
import redis
import redis.asyncio
from redis.crc import key_slot

import seawall
from seawall.auto._calls import hosts
from tests.auto.support import serve, serve_async
from tests.support.processes import free_port, wait_until
from tests.support.redis_server import redis_server

LONG = 60
HALF = 8192
ON_FIRST = next(key for n in count() if key_slot((key := f"k{n}").encode()) < HALF)
ON_SECOND = next(key for n in count() if key_slot((key := f"k{n}").encode()) >= HALF)


@pytest.fixture(scope="module")
def shared_nodes(tmp_path_factory):
    yield from cluster(tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def nodes(request, tmp_path):
    """The first primary, the second, and the first's replica. A test that leaves them changed asks for its own."""
    if getattr(request, "param", None) == "own":
        yield from cluster(tmp_path)
    else:
        yield request.getfixturevalue("shared_nodes")


def cluster(folder):
    with ExitStack() as stack:
        servers = [start_node(stack, folder / str(number)) for number in range(3)]
        first, second, replica = servers
        first.ask("CLUSTER ADDSLOTSRANGE", 0, HALF - 1)
        second.ask("CLUSTER ADDSLOTSRANGE", HALF, 2 * HALF - 1)
        # Nodes with equal epochs raise them at their own pace, and a takeover during that can lose.
        for epoch, server in enumerate(servers, 1):
            server.ask("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for one, other in ((first, second), (first, replica), (second, replica)):
            one.ask("CLUSTER MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: all(each.ask("CLUSTER", "INFO").count(b"cluster_state:ok") for each in servers))
        replica.ask("CLUSTER REPLICATE", first.ask("CLUSTER", "MYID"))
        yield servers


def start_node(stack, folder):
    folder.mkdir()
    bus_port = free_port()
    # No node is ever taken for failed, so a failover happens only when a test asks for it.
    options = "--cluster-enabled", "yes", "--cluster-port", bus_port, "--cluster-node-timeout", 600_000
    server = stack.enter_context(redis_server(folder, *options, "--cluster-announce-ip", "127.0.0.1"))
    server.bus_port, server.ask = bus_port, stack.enter_context(redis.Redis.from_url(server.url)).execute_command
    return server


class Service:
    """Makes requests whose handlers use one client, blocking or async."""

    def __init__(self, client):
        self.client, self.is_async = client, isinstance(client, redis.asyncio.RedisCluster)

    async def ask(self, step, within=None):
        def handler():
            with nullcontext() if within is None else seawall.deadline(within):
                return step(self.client)

        async def async_handler():
            with nullcontext() if within is None else seawall.deadline(within):
                return await step(self.client)

        return await (serve_async(async_handler) if self.is_async else asyncio.to_thread(serve, handler))


@pytest.fixture(params=[redis.RedisCluster, redis.asyncio.RedisCluster], ids=["blocking", "async"])
async def service(request, protect, nodes):
    protect(timeout=LONG)
    client = request.param("127.0.0.1", nodes[0].port, socket_timeout=30)
    service = Service(client)
    for key in (ON_FIRST, ON_SECOND):
        assert (await service.ask(lambda client, key=key: client.set(key, key))).status == 200
    yield service
    if inspect.isawaitable(closing := getattr(client, "aclose", client.close)()):
        await closing


@contextmanager
def hung(node):
    node.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.signal(signal.SIGCONT)


def fail_over(second, replica):
    replica.ask("CLUSTER FAILOVER", "TAKEOVER")
    wait_until(lambda: [0, HALF - 1, replica.port] in ([*e[:2], e[2][1]] for e in second.ask("CLUSTER", "SLOTS")))


def get_first(client):
    return client.get(ON_FIRST)


def get_both(client):
    pipeline = client.pipeline()
    for key in (ON_FIRST, ON_SECOND):
        pipeline.execute_command("GET", key)
    return pipeline.execute()


@pytest.mark.parametrize("step", [get_first, get_both])
async def test_a_hung_node_costs_only_its_own_calls(service, nodes, step):
    known = set(service.client.nodes_manager.startup_nodes)
    with hung(nodes[0]):
        served = await service.ask(step, within=0.3)
        assert (served.status, served.seconds < 10, isinstance(served.error, redis.TimeoutError)) == (504, True, True)
        assert set(service.client.nodes_manager.startup_nodes) == known
        assert (await service.ask(lambda client: client.get(ON_SECOND))).result == ON_SECOND.encode()
    # No later command is given a reply that was left unread.
    assert (await service.ask(lambda client: client.strlen(ON_FIRST))).result == len(ON_FIRST)
    assert (await service.ask(get_both)).result == [ON_FIRST.encode(), ON_SECOND.encode()]


@pytest.mark.parametrize("nodes", ["own"], indirect=True)
async def test_each_primary_is_a_dependency(service, nodes):
    await service.ask(get_first)
    seawall.override(f"127.0.0.1:{nodes[0].port}", "open", lasting=LONG, reason="a test")
    assert (await service.ask(get_first)).status == 503
    assert (await service.ask(lambda client: client.get(ON_SECOND))).status == 200
    assert hosts._hosts[f"127.0.0.1:{nodes[1].port}"].dependency.stats().successes >= 2


@pytest.mark.parametrize("nodes", ["own"], indirect=True)
async def test_the_client_finds_a_failover_though_it_is_told_of_no_timeout(service, nodes):
    with hung(nodes[0]):
        fail_over(*nodes[1:])
        assert [(await service.ask(get_first, within=0.3)).status for _ in range(2)] == [504, 504]
        assert (await service.ask(get_first, within=20)).status == 200


@pytest.mark.parametrize("nodes", ["own"], indirect=True)
async def test_pipelines_across_shards_find_a_failover_too(service, nodes):
    seawall.override("redis-cluster", "closed", lasting=LONG, reason="a test")
    with hung(nodes[0]):
        fail_over(*nodes[1:])
        # Which node has failed is not known, so it may be asked for the layout itself.
        for _ in range(30):
            if (served := await service.ask(get_both, within=0.3)).status == 200:
                break
        assert served.status == 200


@pytest.mark.parametrize("nodes", ["own"], indirect=True)
@pytest.mark.parametrize("service", [redis.asyncio.RedisCluster], indirect=True)
async def test_looking_for_a_failover_does_not_make_the_client_repeat_a_command_to_another_node(service, nodes):
    first, second, _ = nodes
    await service.client.delete(ON_SECOND)
    waiting = asyncio.create_task(service.client.blpop(ON_SECOND))
    await asyncio.to_thread(wait_until, lambda: second.ask("INFO")["blocked_clients"])
    with hung(first):
        for _ in range(3):
            await service.ask(get_first, within=0.3)
    second.ask("RPUSH", ON_SECOND, "job")
    assert (await waiting)[1] == b"job"
    assert second.ask("INFO", "commandstats")["cmdstat_blpop"]["calls"] == 1


async def test_a_write_lifts_the_deadline_and_a_read_does_not(service):
    async def lifts(command):
        def step(client):
            result = client.execute_command(command, "n")
            return finish(result) if service.is_async else seawall.time_left() == LONG

        return (await service.ask(step)).result

    async def finish(result):
        await result
        return seawall.time_left() == LONG

    assert [await lifts(command) for command in ("GET", "INCR")] == [False, True]


async def test_the_commands_of_a_refused_pipeline_are_not_sent_with_the_next(service):
    pipeline = service.client.pipeline()
    pipeline.execute_command("INCR", "n")
    assert (await service.ask(lambda client: pipeline.execute(), within=0)).status == 504
    assert len(pipeline) == 0


@pytest.mark.skipif(redis.VERSION < (6, 2), reason="A cluster has no transactions in this redis-py.")
def test_a_watch_is_bounded(protect, nodes):
    protect(timeout=LONG)
    with redis.RedisCluster("127.0.0.1", nodes[0].port, socket_timeout=30) as client:
        pipeline = client.pipeline(transaction=True)
        with hung(nodes[0]):
            served = serve(lambda: watch_briefly(pipeline))
        assert (served.status, served.seconds < 10) == (504, True)
        with suppress(redis.RedisError):
            pipeline.reset()


@pytest.mark.skipif(redis.VERSION < (6, 2), reason="A cluster has no transactions in this redis-py.")
@pytest.mark.parametrize("seconds", [0.3, 0])
@pytest.mark.parametrize("reads", [True, False])
def test_the_end_of_a_watch_is_bounded(protect, nodes, reads, seconds):
    def handler():
        pipeline = client.pipeline(transaction=True)
        pipeline.watch(ON_FIRST)
        with hung(nodes[0]), seawall.deadline(seconds), pipeline:
            if reads:
                pipeline.get(ON_FIRST)

    protect(timeout=LONG)
    with redis.RedisCluster("127.0.0.1", nodes[0].port, socket_timeout=15) as client:
        served = serve(handler)
        assert (served.status, served.seconds < 10) == (504 if reads else 200, True)
        assert client.echo("next", target_nodes=client.get_node_from_key(ON_FIRST)) == b"next"


def watch_briefly(pipeline):
    with seawall.deadline(0.3):
        pipeline.watch(ON_FIRST)
