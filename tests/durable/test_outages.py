"""A transient failure is retried by age, and one party's trouble holds up only its own work."""

import asyncio
import itertools
import threading
import time

import pytest
import sqlalchemy as sa

from seawall import CircuitOpen, Dependency
from seawall.durable import Saga, Store
from seawall.durable._db.schema import queue, subscription_states, workers
from seawall.durable._queue import poll_cycle, retries
from seawall.durable._worker import capacity
from seawall.durable._worker.capacity import Capacity
from seawall.durable.brokers import BrokerUnavailable
from seawall.durable.events import DeliveryPostponed, WorkerTrouble
from tests.durable.support import (
    Heart,
    MemoryBroker,
    effect,
    effects_in,
    eventually,
    of_type,
    on_postgresql,
    on_sqlite,
    publish,
    publish_many,
    record,
    tables,
)
from tests.support.databases import shared_server


def raising(error):
    def handle(tx, message):
        raise error

    return handle


def rows_of(store, *columns):
    with store.engine.connect() as connection:
        return connection.execute(sa.select(*columns)).all()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(poll_cycle, "DRAIN_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(capacity, "DRAIN_WAIT_SECONDS", 0.2)


def test_transient_failures_use_no_attempt_however_many_they_are(store, monkeypatch):
    monkeypatch.setattr(retries.RetryRule, "wait", lambda *_: 0)

    @store.handler("order.paid", name="books")
    def books(tx, message):
        tx.execute(effect(message.attempt))
        if message.attempt <= 12:
            raise ValueError("wrapped") from ConnectionRefusedError()
        assert message.attempt > 21

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["22"]


@on_sqlite
def test_a_message_dies_of_age_or_of_the_attempts_that_were_asked_for(store):
    store.handler("order.paid", name="aged", retry_for=0.1, backoff=0.02)(raising(TimeoutError()))
    store.handler("order.paid", name="refused", retry_for=0.1)(raising(CircuitOpen("billing", retry_after=0)))
    store.handler("order.paid", name="counted", attempts=2, backoff=0.01)(raising(TimeoutError()))
    publish(store, 1)
    store.drain()
    letters = {each.subscription: each for each in store.dead_letters.list()}
    assert letters["counted"].attempts == 2 and "CircuitOpen" in letters["refused"].errors[-1].error
    first, *_, last = letters["aged"].errors
    assert (last.time - first.time).total_seconds() >= 0.1 and first.traceback and last.traceback


@on_sqlite
def test_drain_leaves_a_long_outage_for_later_and_the_row_says_why(store, impatient):
    # All are claimed at once, so each has failed by the time that `drain` gives up.
    store.handler("order.paid", name="books", backoff=0.02, concurrency=20)(
        raising(ConnectionRefusedError("port 2525"))
    )

    async def down(outgoing):
        raise BrokerUnavailable("down")

    store.route("order.*", MemoryBroker(down), concurrency=2)
    publish(store, *range(20))
    store.drain()
    assert (store.status().backlog, store.status().dead_letters) == (40, 0)
    failing = rows_of(store, queue.c.subscription, queue.c.cause, queue.c.failing_since.is_not(None))
    assert failing.count(("books", "ConnectionRefusedError: port #", True)) == 20


def test_what_a_dependency_was_told_is_transient_is_so_for_the_worker():
    @Dependency("vendor", timeout=1, transient=LookupError, retry=None).protect(idempotent=False, thread=False)
    def call():
        raise LookupError

    with pytest.raises(LookupError) as raised:
        call()
    assert retries.is_transient(raised.value) and not retries.is_transient(LookupError())


def test_a_retry_waits_as_long_as_the_service_asked():
    class Busy(Exception):
        response = type("Response", (), {"status_code": 503, "headers": {"retry-after": "90"}})()

    rule = retries.RetryRule.of(None, retry_for=3600, backoff=1)
    assert not rule.uses_attempt(Busy()) and rule.wait(1, 0.5, retries.retry_after_of(Busy())) >= 90


@on_sqlite
async def test_the_open_circuit_of_one_tenant_holds_up_no_other(store):
    def call(message):
        if message.data == "down":
            raise CircuitOpen("the tenant is failing", retry_after=60)

    async def send(outgoing):
        call(outgoing.message)

    store.handler("order.paid", name="books")(lambda tx, message: call(message) or record(tx, message))
    store.route("order.*", broker := MemoryBroker(send), concurrency=5)
    publish_many(store, [*[("down", None)] * 300, ("up", None)])
    async with store.worker():
        await eventually(lambda: effects_in(store) == broker.data == ["up"], timeout=20)


@on_sqlite
async def test_a_receivers_retry_after_holds_its_route_in_every_worker(new_store, emitted):
    stores, tries = [new_store(), new_store()], []

    async def busy(outgoing):
        tries.append(outgoing)
        raise BrokerUnavailable("429", retry_after=60)

    for store in stores:
        store.route("order.*", MemoryBroker(busy), concurrency=5)
        store.handler("order.paid", name="books")(record)
    publish(store, *range(20))
    for store in stores:
        await store.worker().run(drain=True)
    assert len(tries) == 1 and len(effects_in(store)) == 20 and of_type(emitted, DeliveryPostponed)[0].retry_in >= 60


@on_sqlite
async def test_retry_now_lifts_a_retry_after_in_the_worker_that_met_it(store):
    answers = [BrokerUnavailable("429", retry_after=3600)]

    async def busy_once(outgoing):
        if answers:
            raise answers.pop()

    store.route("order.*", broker := MemoryBroker(busy_once))
    publish(store, 1)
    async with store.worker():
        await eventually(store.messages.retry_now)
        await eventually(lambda: broker.data == [1], timeout=10)


def test_a_paused_subscription_keeps_its_messages(store):
    store.handler("order.paid", name="books")(record)
    store.migrate()
    with store.engine.begin() as tx:
        tx.execute(subscription_states.insert().values(name="books", paused_at=1))
    publish(store, 1)
    store.drain()
    assert (effects_in(store), store.status().backlog) == ([], 1)
    with store.engine.begin() as tx:
        tx.execute(subscription_states.update().values(paused_at=None))
    store.drain()
    assert effects_in(store) == ["1"]


async def test_a_worker_is_listed_while_it_runs(new_store):
    store = new_store(lease=0.3)
    store.handler("order.paid", name="books")(record)
    async with store.worker():
        await eventually(lambda: rows_of(store, workers.c.heartbeat_at > workers.c.started_at) == [(True,)])
        assert rows_of(store, workers.c.subscriptions) == [('{"books":{"kind":"handler","concurrency":10}}',)]
    assert rows_of(store, workers.c.id) == []


@on_postgresql
@pytest.mark.parametrize("is_async", [False, True])
async def test_slow_handlers_leave_a_quarter_of_the_pool_to_the_application(new_store, url, is_async):
    pool = {"pool_size": 2, "max_overflow": 2, "pool_timeout": 2}
    engine, async_engine = sa.create_engine(url, **pool), sa.ext.asyncio.create_async_engine(url, **pool)
    store, release, began, inside = new_store(engine, async_engine=async_engine), threading.Event(), [], []

    def slow(tx, message):
        began.append(message)
        inside.append(tx.execute(effect(1)))
        release.wait(30)

    async def slow_async(tx, message):
        began.append(message)
        inside.append(await tx.execute(effect(1)))
        await eventually(release.is_set)

    for name in ("one", "two"):
        store.handler("order.paid", name=name, attempts=1)(slow_async if is_async else slow)
    publish(store, *range(4))
    async with store.worker():
        await eventually(lambda: (len(began), len(inside)) == (8, 3))
        assert (async_engine if is_async else engine).pool.checkedout() == 3
        release.set()
        await eventually(lambda: len(effects_in(store)) == 8)
    engine.dispose()
    await async_engine.dispose()


async def test_threads_that_outlive_their_timeout_do_not_keep_the_applications_connections(new_store, url, overrun):
    engine = sa.create_engine(url, pool_size=2, max_overflow=0, pool_timeout=5)
    store, release, inside, threads = new_store(engine), threading.Event(), [], []

    @store.handler("order.paid", name="books", attempts=1, timeout=1, concurrency=1)
    def books(tx, message):
        tx.execute(effect(message.data))
        threads.append(threading.current_thread())
        inside.append(tx.connection().connection.dbapi_connection)
        release.wait(60)

    publish(store, *range(3))
    try:
        async with store.worker():
            for count in (1, 2, 3):
                await eventually(lambda count=count: len(inside) == count, timeout=10)
                overrun()
            await eventually(lambda: store.status().dead_letters == 3 and engine.pool.checkedout() == 0, timeout=10)
    finally:
        release.set()
    await eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert effects_in(store) == [] and engine.pool.checkedout() == 0
    for connection in inside:
        with pytest.raises(engine.dialect.loaded_dbapi.Error):
            connection.cursor().execute("SELECT 1")
    engine.dispose()


@on_sqlite
@pytest.mark.parametrize("is_saga", [False, True])
async def test_a_timeout_after_a_long_wait_for_a_connection_uses_no_attempt(store, is_saga):
    limit, calls = store._database.connection_limit(store.async_engine.sync_engine), itertools.count()

    async def write(tx):
        if is_first := next(calls) == 0:
            limit.request("another handler")
            asyncio.get_running_loop().call_later(0.6, limit.release, "another handler")
        await tx.execute(effect("done"))
        await asyncio.sleep(0.5 if is_first else 0)

    async def books(tx, message):
        await write(tx)

    async def book(step):
        await write(step.tx)

    if is_saga:
        saga = store.register(Saga("order").step("book", book, undo=None, local=True, attempts=1, timeout=1))
        with store.engine.begin() as tx:
            store.start(tx, saga)
    else:
        store.handler("order.paid", name="books", attempts=1, timeout=1)(books)
        publish(store, 1)
    await store.worker().run(drain=True)
    assert effects_in(store) == ["done"] and next(calls) == 2


@on_sqlite
async def test_work_that_waits_behind_a_handler_that_has_slowed_down_is_given_back(store, monkeypatch):
    monkeypatch.setattr(capacity, "_CYCLES_UNTIL_STALE", 1)
    release, calls = asyncio.Event(), []

    @store.handler("order.paid", name="books", concurrency=2)
    async def books(tx, message):
        calls.append(message.data)
        if message.data == "slow":
            await release.wait()

    publish(store, "quick", "quick", *["slow"] * 30)
    async with store.worker():
        await eventually(lambda: calls.count("slow") == 2 == store.status().subscriptions[0].in_flight)
        release.set()
        await eventually(lambda: not store.status().backlog)
    assert len(calls) == 32


def test_drain_gives_up_on_a_consumer_only_while_it_keeps_failing():
    each, stalled = Capacity(concurrency=10, batch=1), []
    for second in (0, 60, 64, 68, 71):
        each.postponed(second, second)
        stalled.append(each.has_stalled)
    each.progressed(72)
    assert stalled == [False, False, False, False, True] and not each.has_stalled


def test_slow_failures_are_no_stall_while_other_messages_get_through():
    each = Capacity(concurrency=10, batch=1)
    each.progressed(29)
    for _ in range(9):
        each.postponed(since=0, now=30)
    assert not each.has_stalled


@on_sqlite
def test_drain_goes_on_past_one_message_that_is_slow_to_fail(store, impatient):
    @store.handler("order.paid", name="books", concurrency=1, backoff=3600)
    def books(tx, message):
        if message.data == 0:
            time.sleep(0.3)
            raise TimeoutError
        record(tx, message)

    publish(store, *range(4))
    store.drain()
    assert effects_in(store) == ["1", "2", "3"]


@on_sqlite
def test_drain_does_not_split_a_batch_to_the_end_in_an_outage(store, impatient, emitted):
    calls = []

    @store.handler("order.paid", name="books", batch=100)
    def books(tx, messages):
        calls.append(len(messages))
        time.sleep(0.05)
        raise TimeoutError

    publish(store, *range(100))
    store.drain()
    assert calls[0] == 100 and len(calls) < 30 and store.status().backlog == 100
    assert [event.part for event in of_type(emitted, WorkerTrouble)] == ["draining books"]


@on_sqlite
@pytest.mark.parametrize("pivot", [True, False])
async def test_drain_ends_though_some_saga_is_always_being_retried(store, impatient, pivot):
    calls = itertools.count()

    async def mail(step):
        await asyncio.sleep(0.05)
        # The probes of an open circuit use attempts, between the calls that it refuses.
        raise TimeoutError if pivot or next(calls) % 3 == 0 else CircuitOpen("mail", retry_after=0)

    limits = {} if pivot else {"attempts": 1000}
    saga = Saga("order").step("mail", mail, undo=None, pivot=pivot, backoff=0.01, **limits)
    store.register(saga, concurrency=1)
    with store.engine.begin() as tx:
        for _ in range(1000):
            store.start(tx, saga)
    await asyncio.wait_for(store.worker().run(drain=True), 20)
    assert store.sagas.count(state="running") == 1000


def test_only_a_quick_consumer_holds_a_reserve():
    rooms = []
    for seconds in (None, 0.5, 0.05, 0.00001):
        each = Capacity(concurrency=10, batch=1)
        if seconds:
            each.delivery_took(seconds)
        rooms.append(each.room(held=0, now=0))
    assert rooms == [10, 10, 60, 1010]


@pytest.mark.parametrize(("cycle", "room"), [(0.005, 10), (0.05, 60)])
def test_a_consumer_that_would_hardly_wait_for_its_claims_leaves_the_other_keys_to_other_workers(cycle, room):
    each = Capacity(concurrency=10, batch=1)
    each.delivery_took(0.05)
    for _ in range(20):
        each.cycle_took(cycle)
    assert each.room(held=0, now=0) == room


async def test_after_a_failover_the_worker_leaves_the_demoted_server(emitted):
    """One server plays both: the old database becomes read-only, and new connections go to the other."""

    def refusals():
        return sum("read-only" in event.error for event in of_type(emitted, WorkerTrouble))

    server, heart = shared_server("postgresql"), Heart()
    old, new = stores = [Store(server.create_database()) for _ in range(2)]
    for each in stores:
        each.migrate()
        tables.create_all(each.engine)
    for name in (new.engine.url.database, "postgres"):
        server.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = off")
    new.close()
    store, address = Store(old.engine.url, lease=0.6), {}
    sa.event.listen(store.engine, "do_connect", lambda dialect, record, _, named: named.update(address))
    store.handler("order.paid", name="books", attempts=1)(record)
    new.handler("order.paid", name="books")(record)
    new.migrate()
    try:
        async with store.worker(health=heart):
            publish(old, "before")
            await eventually(lambda: effects_in(old) and not old.status().backlog)
            server.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            server.execute("SELECT pg_reload_conf()")
            await eventually(refusals)
            beats = heart.beats
            await eventually(lambda: refusals() > 2)
            assert heart.beats == beats
            address["dbname"] = new.engine.url.database
            publish(new, "after")
            await eventually(lambda: effects_in(new) == ["after"] and heart.beats > beats)
    finally:
        server.execute("ALTER SYSTEM RESET default_transaction_read_only")
        server.execute("SELECT pg_reload_conf()")
        for each in (store, *stores):
            each.close()


@on_postgresql
def test_a_connection_that_is_lost_just_before_the_commit_uses_no_attempt(store, emitted):
    @store.handler("order.paid", name="books", backoff=0.01)
    def books(tx, message):
        tx.execute(effect(message.attempt))
        if message.attempt == 1:
            pid = tx.scalar(sa.text("SELECT pg_backend_pid()"))
            shared_server("postgresql").execute(f"SELECT pg_terminate_backend({pid}, 30000)")

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["2"] and len(of_type(emitted, DeliveryPostponed)) == 1
