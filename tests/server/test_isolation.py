"""A hung route or a noisy tenant does not get the others refused. In virtual time.

`BlockingServer` stands for gunicorn: a few workers behind a backlog that is first in, first out.
"""

import asyncio
import random
from collections import Counter, defaultdict

import pytest

import seawall
from seawall._calls import waiting
from seawall._calls.call import Call
from seawall._calls.serving import has_spare_workers
from seawall._policies.isolation.history import IsolationHistory
from seawall._server.admission import Admission
from seawall._server.request import Request
from seawall._server.workers.pools import WorkerPool
from seawall._util import clock
from seawall.asgi import Middleware, Shed
from seawall.testing import virtual_time
from tests.server.calling import call, serving

pytestmark = pytest.mark.waits

FAULT_FROM, FAULT_UNTIL = 2, 14


@pytest.fixture(autouse=True)
def fixed_salt(monkeypatch):
    """The salt decides which paths push each other out of the history."""
    monkeypatch.setattr("seawall._server.workers.pools.IsolationHistory", lambda salt: IsolationHistory(bytes(8)))


class BlockingServer:
    def __init__(self, handler, workers=4, timeout=5, **options):
        self.admission, self._handler = Admission(timeout=timeout, **options), handler
        self._pool, self._free = WorkerPool(workers), asyncio.Semaphore(workers)

    async def __call__(self, path, user="", client_timeout=None):
        queued_at = clock.now()
        async with self._free:
            request = Request("GET", path, {"user": user})
            context = self.admission.arrive(
                "GET", path, lambda _: request, safe=True, client_timeout=client_timeout, pool=self._pool
            )
            context.waited_before(clock.now() - queued_at)
            if refusal := await context.aadmit():
                return refusal.status
            with context:
                try:
                    await self._handler(path)
                except Exception as error:
                    return context.failure(error).status
                context.responding(200)
                return 200


def async_server(handler, **options):
    app = Middleware(serving(lambda scope: handler(scope["path"])), **options)

    async def ask(path, user=""):
        return (await call(app, path, headers={"user": user})).status

    ask.stats = app.stats
    return ask


class Scene:
    """Sends streams of requests, and gives for each the share of those during the fault that were served in time."""

    def __init__(self, seed=1):
        self.chance, self._began = random.Random(seed), 0.0
        self.after = defaultdict(list)

    @property
    def is_faulty(self):
        return FAULT_FROM <= clock.now() - self._began < FAULT_UNTIL

    def play(self, streams, patience=5, until=FAULT_UNTIL):
        """`streams` maps a name to a rate and a function that makes one request."""
        sent, served = Counter(), Counter()

        async def user(name, ask):
            began, is_faulty = clock.now(), self.is_faulty
            is_served = await ask() == 200 and clock.now() - began <= patience
            sent[name] += is_faulty
            served[name] += is_faulty and is_served
            if began - self._began > FAULT_UNTIL + 4:
                self.after[name].append(is_served)

        async def stream(users, name, rate, ask):
            while await asyncio.sleep(self.chance.expovariate(rate), True) and clock.now() - self._began < until:
                users.create_task(user(name, ask))

        async def everyone():
            self._began = clock.now()
            async with asyncio.TaskGroup() as users:
                for name, (rate, ask) in streams.items():
                    users.create_task(stream(users, name, rate, ask))

        with virtual_time() as time:
            time.run(everyone())
        return {name: served[name] / sent[name] for name in sent}


def shop(scene, hanging=1.0, call_timeout=2, **protect):
    """Paths under /stock call a dependency that hangs during the fault."""

    @seawall.Dependency("stock", timeout=call_timeout).protect(idempotent=True, **protect)
    async def stock():
        await asyncio.sleep(1000 if scene.is_faulty and scene.chance.random() < hanging else 0.05)

    return lambda path: stock() if path.startswith("/stock") else asyncio.sleep(0.01)


# Blocking servers


@pytest.mark.parametrize("workers, rate, hanging", [(4, 2, 1), (4, 20, 1), (4, 20, 0.5), (2, 5, 1), (16, 60, 0.5)])
def test_a_hung_dependency_leaves_workers_for_the_other_routes_and_its_own_route_recovers(workers, rate, hanging):
    scene = Scene()
    server = BlockingServer(shop(scene, hanging), workers)
    streams = {"about": (rate, lambda: server("/about")), "stock": (rate, lambda: server("/stock"))}
    assert scene.play(streams, until=FAULT_UNTIL + 6)["about"] >= 0.97
    assert all(scene.after["stock"])


def locked_row(scene):
    async def update(path):
        while path == "/rows/1" and scene.is_faulty:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.005)

    return update


def test_a_locked_row_stops_neither_other_routes_nor_other_rows(heard):
    scene = Scene()
    server = BlockingServer(locked_row(scene), timeout=10)
    served = scene.play(
        {
            "locked": (20, lambda: server("/rows/1")),
            "other rows": (20, lambda: server(f"/rows/{scene.chance.randint(2, 99)}")),
            "about": (20, lambda: server("/about")),
        }
    )
    assert served["other rows"] == served["about"] == 1
    stats = server.admission.stats()
    assert stats.workers == 4 and stats.isolated == stats.shed > 100
    assert {event.reason for event in heard if isinstance(event, seawall.events.RequestShed)} == {"isolated"}
    assert any("its route hangs" in str(event) for event in heard)


def test_requests_that_time_out_together_on_one_row_do_not_open_the_databases_breaker(heard):
    query = seawall.Dependency("database", timeout=60).protect(idempotent=False)(asyncio.sleep)

    async def four_wait_for_a_lock():
        server = BlockingServer(lambda path: query(1000 if path == "/rows/1" else 0.01), workers=8)
        locked = asyncio.gather(*(server("/rows/1") for _ in range(4)))
        await asyncio.sleep(4)
        assert await server("/rows/2") == 200
        assert await locked == [504] * 4
        return await asyncio.gather(*(server(f"/rows/{row}") for row in range(2, 8)))

    with virtual_time() as time:
        assert time.run(four_wait_for_a_lock()) == [200] * 6
    assert not [event for event in heard if isinstance(event, seawall.events.BreakerChanged)]


def test_a_route_with_a_fallback_is_answered_and_only_its_call_is_refused():
    scene = Scene()
    server = BlockingServer(shop(scene, 0.5, fallback=seawall.Fallback(default=None)))
    served = scene.play({"about": (20, lambda: server("/about")), "stock": (20, lambda: server("/stock"))})
    assert served["about"] >= 0.97 and served["stock"] >= 0.75


@pytest.mark.parametrize("takes", [0.05, 1, 2])
def test_healthy_traffic_may_use_every_worker(takes):
    scene = Scene()
    server = BlockingServer(lambda path: asyncio.sleep(takes), workers=8)
    assert scene.play({"work": (0.6 * 8 / takes, lambda: server("/work"))})["work"] >= 0.99


def test_a_strangers_short_deadline_gets_nobody_else_refused():
    scene = Scene()

    @seawall.Dependency("search", timeout=2, breaker=None).protect(idempotent=True)
    async def search(path):
        await asyncio.sleep(0.4)

    server = BlockingServer(search, workers=8)
    streams = {"honest": (5, lambda: server("/s")), "stranger": (7, lambda: server("/s", client_timeout=0.3))}
    assert scene.play(streams)["honest"] == 1 and server.admission.stats().isolated == 0


def test_a_call_waits_for_recovery_only_while_half_the_workers_are_free():
    spare = []

    async def handler(path):
        spare.append(has_spare_workers())
        await asyncio.sleep(1)

    async def four_at_once():
        server = BlockingServer(handler)
        await asyncio.gather(*(server(f"/{name}") for name in "abcd"))

    with virtual_time() as time:
        time.run(four_at_once())
    assert spare == [True, True, False, False]


def restarting_shop(seconds):
    """Paths under /stock call a dependency that refuses connections for that long, once the fault has begun."""

    @seawall.Dependency("stock", timeout=2).protect(idempotent=True)
    async def stock():
        await asyncio.sleep(0.01)
        if 0 <= clock.now() - FAULT_FROM < seconds:
            raise ConnectionRefusedError

    return lambda path: stock() if path.startswith("/stock") else asyncio.sleep(0.01)


@pytest.fixture
def calls_block(monkeypatch):
    """The simulated workers are tasks, whose calls must decide as those of threads do."""
    monkeypatch.setattr(Call, "may_wait", property(lambda call: has_spare_workers()))
    monkeypatch.setattr(waiting, "_is_on_event_loop", lambda: False)


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_every_worker_waits_out_a_restart(calls_block, workers):
    server = BlockingServer(restarting_shop(1), workers=workers, timeout=10)
    assert Scene().play({"stock": (20, lambda: server("/stock"))}, until=FAULT_FROM + 3)["stock"] == 1


def test_an_outage_delays_healthy_routes_once_and_briefly(calls_block):
    server = BlockingServer(restarting_shop(999), timeout=5)
    streams = {"stock": (20, lambda: server("/stock")), "home": (20, lambda: server("/"))}
    assert Scene().play(streams, patience=1.8)["home"] == 1


def test_observing_a_locked_row_refuses_nothing_and_counts_what_it_would_have():
    scene = Scene()
    server = BlockingServer(locked_row(scene), timeout=10, observe_only=True)
    assert scene.play({"locked": (0.7, lambda: server("/rows/1"))}, patience=100)["locked"] == 1
    stats = server.admission.stats()
    assert stats.shed == 0 and stats.would_have["shed"] > 0


def test_in_a_backlog_the_heaviest_tenant_is_refused_first():
    scene = Scene()
    server = BlockingServer(lambda path: asyncio.sleep(0.05), timeout=2, key=lambda request: request.headers["user"])
    streams = {
        "quiet": (50, lambda: server("/", str(scene.chance.randrange(9)))),
        "noisy": (80, lambda: server("/", "x")),
    }
    assert scene.play(streams, patience=2)["quiet"] >= 0.97


# Async servers


@pytest.mark.parametrize("shed", [Shed(), Shed(limit=20)], ids=["adaptive", "fixed"])
def test_a_route_that_hangs_is_not_taken_for_overload_and_recovers(shed):
    scene = Scene()

    async def handler(path):
        await asyncio.sleep(1000 if path.startswith("/reports") and scene.is_faulty else 0.05)

    server = async_server(handler, timeout=1, shed=shed)
    streams = {
        "orders": (20, lambda: server("/orders")),
        "reports": (60, lambda: server(f"/reports/{scene.chance.randrange(10**6)}")),
    }
    assert scene.play(streams, patience=1, until=FAULT_UNTIL + 6)["orders"] >= (0.99 if shed == Shed() else 0.9)
    assert server.stats().isolated > 0 and all(scene.after["reports"])


def with_capacity(at_once):
    connections = asyncio.Semaphore(at_once)

    async def query(path):
        async with connections:
            await asyncio.sleep(0.05)

    return query


def tenants(scene, others, **options):
    server = async_server(with_capacity(6), timeout=1, key=lambda request: request.headers["user"], **options)
    quiet = 70, lambda: server("/", f"quiet {scene.chance.randrange(7)}")
    return scene.play({"quiet": quiet, "others": (150, lambda: server("/", others()))}, patience=1)


@pytest.mark.parametrize("shed", [Shed(), Shed(limit=6, queue=10)], ids=["adaptive", "short queue"])
def test_a_noisy_tenant_is_refused_first(shed):
    served = tenants(Scene(), lambda: "noisy", shed=shed)
    assert served["quiet"] >= 0.95 and served["others"] > 0.25


def test_a_client_cannot_pose_as_many_light_tenants():
    scene = Scene()
    assert tenants(scene, lambda: str(scene.chance.random()))["quiet"] >= 0.95


async def test_without_a_rate_limit_a_key_function_that_fails_does_not_fail_the_request(caplog):
    server = async_server(lambda path: asyncio.sleep(0), timeout=20, key=lambda request: request.headers["absent"])
    assert await server("/") == 200 and "key= failed" in caplog.text
