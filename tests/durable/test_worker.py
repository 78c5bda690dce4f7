import asyncio
import contextlib
import signal
import threading

import httpx2
import pytest
import sqlalchemy as sa

from seawall._server.health.probes import Health
from seawall.durable import SchemaError, Store
from seawall.durable._db.schema import leases, queue
from seawall.durable.events import DeadLettered, DeliveryPostponed, LeaseLost, WorkerTrouble
from tests.durable.support import (
    Heart,
    effects_in,
    end_first_leases,
    eventually,
    of_type,
    on_postgresql,
    on_servers,
    on_sqlite,
    publish,
    record,
    tables,
    worker_process,
    write_app,
)
from tests.support.databases import PostgreSQL, shared_server
from tests.support.pgbouncer import PgBouncer
from tests.support.processes import free_port, wait_until


def heartbeats(health):
    return {name: beat["status"] for name, beat in health.probe("/health/live").data["heartbeats"].items()}


@on_sqlite
async def test_each_worker_has_its_own_heartbeat_which_stops_when_it_is_stopped_or_cancelled(store):
    health = Health()
    async with store.worker(health=health):
        second = asyncio.create_task(store.worker(health=health).run())
        await eventually(lambda: heartbeats(health) == {"worker": "ok", "worker-2": "ok"}, timeout=10)
        second.cancel()
        await asyncio.wait([second])
        assert heartbeats(health) == {"worker": "ok", "worker-2": "stopped"}
    await store.worker(health=health).run(drain=True)
    assert heartbeats(health) == {"worker": "stopped", "worker-2": "stopped"}


@on_sqlite
async def test_the_heartbeat_of_a_failed_worker_is_left_to_go_stale_until_its_store_has_another(store, tmp_path):
    health, unmigrated = Health(), Store(f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(SchemaError):
        await unmigrated.worker(health=health).run()
    await store.worker(health=health).run(drain=True)
    assert heartbeats(health) == {"worker": "ok", "worker-2": "stopped"}
    unmigrated.migrate()
    await unmigrated.worker(health=health).run(drain=True)
    assert heartbeats(health) == {"worker": "stopped", "worker-2": "stopped"}
    unmigrated.close()


async def test_a_handler_slower_than_the_lease_keeps_it(new_store):
    def renewed_until():
        with other.engine.connect() as connection:
            return connection.scalar(sa.select(leases.c.expires_at))

    store, other, heart = new_store(lease=0.3), new_store(), Heart()
    attempts, go_on = [], asyncio.Event()
    for each in (store, other):

        @each.handler("order.paid", name="books")
        async def books(tx, message):
            attempts.append(message.attempt)
            await go_on.wait()

    publish(store, 1)
    worker = store.worker()
    assert worker._between_renewals < 0.3 / 2
    store._database.lease = 300  # It renews at the pace of the short lease, and no stall can make it late.
    async with worker:
        first = await eventually(renewed_until)
        await eventually(lambda: renewed_until() > first)
        end_first_leases(other)
        async with other.worker(health=heart):
            await eventually(lambda: heart.beats > 3)
            go_on.set()
            await eventually(lambda: not other.status().backlog)
    assert attempts == [1]


async def test_a_commit_after_the_lease_has_passed_on_is_refused(new_store, emitted):
    """The second worker is still at work, so only the lease can refuse the first: there is no mark yet."""
    first, second = new_store(), new_store()
    began, taken_over = threading.Event(), threading.Event()

    @first.handler("order.paid", name="books")
    def slow(tx, message):
        began.set()
        taken_over.wait(60)
        tx.execute(sa.text("INSERT INTO effects (what) VALUES ('late')"))

    @second.handler("order.paid", name="books")
    def quick(tx, message):
        taken_over.set()
        wait_until(lambda: of_type(emitted, LeaseLost))
        record(tx, message)

    publish(first, "in time")
    frozen = first.worker()
    frozen._renewal_is_due = lambda: False
    async with frozen:
        await eventually(began.is_set)
        frozen.stop()
        end_first_leases(second)
        await second.worker().run(drain=True)
    assert effects_in(second) == ["in time"]


@on_servers
def test_a_worker_frozen_inside_its_transaction_is_replaced_unaided(store, url, tmp_path):
    handler = """
        @store.handler("order.paid", name="books", timeout=1, backoff=0.01, attempts=50)
        def books(tx, message):
            tx.execute(sa.text("UPDATE effects SET what = 'frozen worker'"))
            if not os.path.exists("frozen"):
                pathlib.Path("frozen").touch()
                signal.raise_signal(signal.SIGSTOP)
    """
    write_app(tmp_path, url, handler, lease=0.5)
    with store.engine.begin() as tx:
        tx.execute(sa.text("INSERT INTO effects (what) VALUES ('nobody')"))
    store.handler("order.paid", name="books", attempts=50)(
        lambda tx, message: tx.execute(sa.text("UPDATE effects SET what = 'second worker'"))
    )
    publish(store, 1)
    with worker_process(tmp_path, "--drain") as frozen:
        wait_until((tmp_path / "frozen").exists, timeout=60)
        store.drain()
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait(60) == 0
    assert effects_in(store) == ["second worker"]


@on_servers
def test_a_worker_frozen_with_the_queues_lock_loses_it(new_store):
    frozen, other = new_store(lease=1), new_store()
    other.handler("order.paid", name="books")(record)
    publish(other, 1)
    round = frozen._database.open("claim")
    round.__enter__()
    other.drain()
    assert effects_in(other) == ["1"]


@on_postgresql
def test_a_message_that_kills_its_worker_dies_alone(store, url, tmp_path):
    handler = """
        @store.handler("order.paid", name="books", attempts=1)
        def books(tx, message):
            time.sleep(0.05 if message.data == "poison" else 0.2)
            if message.data == "poison":
                os.kill(os.getpid(), signal.SIGKILL)
            record(tx, message.data)
    """
    write_app(tmp_path, url, handler, lease=1)
    publish(store, "a", "poison", "b")
    ends = []
    while 0 not in ends and len(ends) < 6:
        with worker_process(tmp_path, "--drain") as worker:
            ends.append(worker.wait(60))
    [letter] = store.dead_letters.list()
    assert ends == [-signal.SIGKILL, -signal.SIGKILL, 0] and sorted(effects_in(store)) == ["a", "b"]
    assert letter.message.data == "poison" and "worker died" in letter.errors[-1].error


@on_sqlite
async def test_nothing_starts_beside_a_message_that_is_suspected_of_killing_workers(new_store):
    store, steps = new_store(), []

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        steps.append(f"{message.data} begins")
        if message.data == "suspect":
            publish(store, "next")
            await eventually(lambda: not store.status().outbox)
            await asyncio.sleep(0.1)
        steps.append(f"{message.data} ends")

    store.migrate()
    publish(store, "suspect")
    await new_store().worker().run(drain=True)  # with no handler, it only dispatches
    with store.engine.begin() as tx:
        tx.execute(queue.update().values(losses=2))
    await store.worker().run(drain=True)
    assert steps == ["suspect begins", "suspect ends", "next begins", "next ends"]


@on_postgresql
def test_sigterm_lets_work_end_and_hands_back_the_rest(store, url, tmp_path):
    handler = """
        @store.handler("order.paid", name="books", timeout=100)
        def books(tx, message):
            record(tx, message.data)
            pathlib.Path(message.data).touch()
            while message.data == "endless" or not pathlib.Path("go on").exists():
                time.sleep(0.01)
    """
    write_app(tmp_path, url, handler)
    publish(store, "short", "endless")
    address = f"127.0.0.1:{free_port()}"
    with worker_process(tmp_path, "--grace", "60", "--health", address) as worker:
        wait_until(lambda: (tmp_path / "short").exists() and (tmp_path / "endless").exists(), timeout=60)
        probe = httpx2.get(f"http://{address}/health/live", trust_env=False, timeout=30)
        assert (probe.status_code, probe.json()["heartbeats"]["worker"]["status"]) == (200, "ok")
        worker.terminate()
        (tmp_path / "go on").touch()
        wait_until(lambda: store.status().backlog == 1)
        worker.terminate()
        assert worker.wait(30) == 0 and "Traceback" not in worker.log.read_text()
    assert effects_in(store) == ["short"] and store.status().subscriptions[0].in_flight == 0
    attempts = []
    store.handler("order.paid", name="books")(lambda tx, message: attempts.append(message.attempt))
    store.drain()
    assert attempts == [1]


@on_sqlite
@pytest.mark.parametrize("instrumented", ["", "import seawall.prometheus; seawall.prometheus.instrument(store)"])
def test_a_worker_process_serves_its_metrics(store, url, tmp_path, instrumented):
    def page():
        with contextlib.suppress(httpx2.ConnectError):
            return httpx2.get(f"http://{address}/metrics", trust_env=False, timeout=30).text
        return ""

    write_app(tmp_path, url, f'store.handler("order.paid", name="books")(lambda tx, message: None)\n{instrumented}')
    publish(store, 1)
    address = f"127.0.0.1:{free_port()}"
    with worker_process(tmp_path, "--metrics", address) as worker:
        wait_until(
            lambda: 'seawall_deliveries_total{outcome="delivered",subscription="books"} 1.0' in page(), timeout=60
        )
        wait_until(lambda: 'seawall_store_up{store="seawall"} 1.0' in page(), timeout=60)
        with worker_process(tmp_path, "--metrics", address) as second:
            assert second.wait(60) == 2 and f"cannot serve metrics at {address}" in second.log.read_text()
        worker.terminate()
        assert worker.wait(30) == 0


@on_servers
async def test_a_connection_that_goes_silent_is_noticed_and_replaced(new_store, url, emitted):
    direct, target, silent, links = new_store(), sa.make_url(url), set(), []

    async def pipe(reader, writer, link):
        while data := await reader.read(65536):
            if link not in silent:
                writer.write(data)

    async def forward(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target.port)
        links.extend([writer, server_writer])
        if "new ones too" in silent:
            silent.add(writer)
        await asyncio.gather(
            pipe(reader, server_writer, writer), pipe(server_reader, writer, writer), return_exceptions=True
        )

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0)
    store, heart = new_store(target.set(port=proxy.sockets[0].getsockname()[1])), Heart()
    store._database.timeout = 0.5
    store.handler("order.paid", name="books")(record)
    async with store.worker(health=heart):
        await eventually(lambda: heart.beats > 2)
        silent.update([*links, "new ones too"])
        emitted.clear()
        await eventually(lambda: of_type(emitted, WorkerTrouble))
        beats = heart.beats
        await eventually(lambda: len(of_type(emitted, WorkerTrouble)) > 1)
        assert heart.beats == beats
        silent.remove("new ones too")
        publish(direct, 1)
        await eventually(lambda: effects_in(direct) == ["1"] and heart.beats > beats)
    assert "no answer within 0.5 s" in of_type(emitted, WorkerTrouble)[0].error
    proxy.close()
    for link in links:
        link.close()


async def test_an_outage_of_the_database_uses_no_attempt_and_fails_no_liveness(emitted):
    began, killed, heart = threading.Event(), threading.Event(), Heart()
    with PostgreSQL() as server:
        store = Store(server.create_database())

        @store.handler("order.paid", name="books", attempts=1)
        def books(tx, message):
            record(tx, message)
            began.set()
            killed.wait(60)

        store.migrate()
        tables.create_all(store.engine)
        publish(store, 1)
        async with store.worker(health=heart):
            await eventually(began.is_set)
            server.kill()
            killed.set()
            await eventually(lambda: of_type(emitted, WorkerTrouble) and of_type(emitted, DeliveryPostponed))
            beats = heart.beats
            await eventually(lambda: heart.beats > beats)
            await asyncio.to_thread(server.start)
            await eventually(lambda: effects_in(store) == ["1"])
        store.close()


@on_sqlite
async def test_handlers_that_never_end_are_bounded_and_stop_the_heartbeat(store):
    release, started, heart = threading.Event(), [], Heart()

    @store.handler("order.paid", name="books", timeout=0.02, attempts=1)
    def books(tx, message):
        started.append(message.id)
        release.wait(60)

    publish(store, *range(60))
    async with store.worker(health=heart, poll=0.01):
        await eventually(lambda: store.status().dead_letters >= 32 and not store.status().subscriptions[0].in_flight)
        beats = heart.beats
        await asyncio.sleep(0.2)
        assert len(started) <= 42 and heart.beats == beats
        release.set()
        await eventually(lambda: len(started) == 60 and heart.beats > beats)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_store_made_from_a_url_runs_through_pgbouncer(driver, emitted):
    server = shared_server("postgresql")
    with PgBouncer(server, pool_size=2) as bouncer:
        store = Store(bouncer.url(server.create_database()).set(drivername=f"postgresql+{driver}"))
        store.handler("order.paid", name="books", attempts=1)(record)

        @store.handler("order.paid", name="async", attempts=1)
        async def books(tx, message):
            await tx.execute(sa.select(message.data))

        store.migrate()
        tables.create_all(store.engine)
        publish(store, *range(20), key="k")
        publish(store, *range(20, 40))
        store.drain()
        assert sorted(map(int, effects_in(store))) == list(range(40))
        assert not of_type(emitted, WorkerTrouble | DeadLettered | DeliveryPostponed)
        store.close()


@pytest.mark.parametrize(("data", "status"), [("down", 1), ("bad", 0)])
def test_a_drain_exits_with_1_only_if_an_outage_leaves_a_message_waiting(store, url, tmp_path, data, status):
    handlers = """
        from seawall import CircuitOpen
        from seawall.durable import GiveUp

        @store.handler("order.paid", name="books")
        def books(tx, message):
            if message.data != "good":
                raise CircuitOpen("mail", retry_after=3600) if message.data == "down" else GiveUp("bad")
            record(tx, message.data)
    """
    write_app(tmp_path, url, handlers)
    publish(store, data, "good")
    publish(store, "later", delay=3600)
    with worker_process(tmp_path, "--drain") as worker:
        assert worker.wait(60) == status, worker.log.read_text()
    assert ("left messages waiting for books" in worker.log.read_text()) == bool(status)
    assert effects_in(store) == ["good"]
