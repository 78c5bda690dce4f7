import asyncio
import base64
import contextlib
import time

import pytest
import sqlalchemy as sa

from seawall.durable import Message, _cloudevents
from seawall.durable._db.schema import leases, queue
from seawall.durable._worker import ingest
from seawall.durable.brokers._contract import Incoming
from seawall.durable.events import WorkerTrouble
from tests.durable.support import (
    MemoryBroker,
    effects_in,
    eventually,
    of_type,
    on_postgresql,
    on_sqlite,
    publish,
    record,
)


def event(id, data, source="shop", key="k"):
    return _cloudevents.encode(Message(id, "order.paid", data, key, source=source))


@pytest.fixture
def broker(store):
    store.listen(broker := MemoryBroker(), "order.*", group="books")
    store.handler("order.paid", name="books")(record)
    return broker


def test_events_and_plain_messages_are_handled_once_and_in_order(store, broker):
    for body in (event("1", "a"), event("2", "b"), event("1", "a"), event("1", "c", source="another shop")):
        broker.put(body)
    broker.put(b'"d"', id="7", key="k")
    broker.put(b'"d"', id="7", key="k")
    broker.put(b'"e"', key="k")
    broker.put(b'"e"', key="k")
    store.drain()
    assert effects_in(store) == list("abcdee") and not broker.waiting and not broker.receivers


def test_a_message_is_stored_before_it_is_acknowledged(store, broker, emitted):
    acknowledge, stored = broker.acknowledge, []

    async def fail_once(batch):
        stored.append(await asyncio.to_thread(lambda: store.status().backlog + len(effects_in(store))))
        if len(stored) == 1:
            raise ConnectionResetError
        await acknowledge(batch)

    broker.acknowledge = fail_once
    broker.put(event("1", "once"))
    store.drain()
    assert stored[0] >= 1 and len(stored) == 2 and effects_in(store) == ["once"] and of_type(emitted, WorkerTrouble)


def test_what_cannot_be_read_becomes_a_dead_letter_with_its_bytes(store, broker):
    bodies = [b"\xff\xfe\x00", b"", b"NaN", b'"\\ud800"', b"[" * 100_000, b'"' + b"x" * 5_000_000 + b'"']
    for body in bodies:
        broker.put(body, topic="order.\x00", id="\x00", headers={"a": "\ud800"})
        broker.put(body[:1000])
    broker.put(event("1", "fine"))
    store.drain()
    letters = store.dead_letters.list(subscription="(unreadable)")
    assert [base64.b64decode(each.message.data["body_base64"]) for each in letters[::2]] == bodies
    assert len(letters) == 12 and effects_in(store) == ["fine"] and store.dead_letters.replay() == 0


@on_sqlite
def test_what_comes_in_is_never_routed_out_again(store, broker):
    store.route("*", producer := MemoryBroker())
    broker.put(b'"refund"', topic="order.refunded")
    broker.put(event("1", "payment"))
    store.drain()
    assert store.dead_letters.replay() == 0
    store.handler("order.refunded", name="refunds")(record)
    store.migrate()
    assert store.dead_letters.replay() == 1
    store.drain()
    assert effects_in(store) == ["payment", "refund"] and not producer.sent


@on_sqlite
def test_a_service_that_hears_its_own_message_handles_it_once(store, broker):
    async def echo(outgoing):
        broker.put(outgoing.body)

    store.route("*", MemoryBroker(echo))
    publish(store, "once")
    store.drain()
    store.drain()
    assert effects_in(store) == ["once"] and not broker.waiting and not store.status().backlog
    publish(store, "nothing is queued for the listener's stored topics")
    store.drain()
    store.drain()  # the echo may come in just as the first ends
    assert not store.status().backlog


async def test_workers_take_turns_to_listen(new_store):
    stores, broker = [new_store(), new_store()], MemoryBroker()
    for store in stores:
        store.listen(broker, "order.*", group="books")
        store.handler("order.paid", name="books")(record)
    async with stores[0].worker() as first:
        await eventually(lambda: broker.receivers)
        async with stores[1].worker():
            broker.put(event("1", "a"))
            await eventually(lambda: effects_in(store) == ["a"])
            assert broker.receivers == 1
            first.stop()
            await eventually(lambda: broker.closed)
            broker.put(event("2", "b"))
            await eventually(lambda: effects_in(store) == ["a", "b"])


async def test_a_listener_that_has_lost_its_turn_neither_writes_nor_acknowledges(store, broker):
    async with store.worker():
        await eventually(lambda: broker.receivers)
        with store.engine.begin() as tx:
            tx.execute(leases.update().values(holder="another"))
        broker.put(event("1", "a"))
        await eventually(lambda: not broker.receivers)
    assert len(broker.waiting) == 1 and not store.status().backlog and not effects_in(store)


@on_sqlite
def test_a_topic_that_the_broker_cannot_follow_stops_the_worker(store, broker):
    async def subscribe(topics, group):
        raise ValueError("streams have no wildcards")

    broker.subscribe = subscribe
    with pytest.raises(ValueError, match="cannot listen as 'books': streams have no wildcards"):
        store.drain()
    assert [each.name for each in store.status().subscriptions] == ["books"]


@on_postgresql
async def test_messages_that_are_slow_to_parse_do_not_hold_the_queues_lock(new_store):
    """With this lease, the server ends a transaction that is idle for a second, and would do so at every try."""

    class Slow(Incoming):
        def decode(self):
            time.sleep(1.2)
            return super().decode()

    store, broker = new_store(lease=6), MemoryBroker()
    store.listen(broker, "order.*", group="books")
    store.handler("order.paid", name="books")(record)
    broker.waiting.append(Slow("order.paid", b'"slow"'))
    async with store.worker():
        await eventually(lambda: effects_in(store))
    assert effects_in(store) == ["slow"]


@on_sqlite
def test_a_large_batch_is_written_in_parts_and_acknowledged_after_the_last(store, broker, monkeypatch):
    monkeypatch.setattr(ingest, "BATCH_BYTES", 6)
    steps, acknowledge = [], broker.acknowledge

    @sa.event.listens_for(store._database.bookkeeping, "before_cursor_execute")
    def note(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO seawall_queue"):
            steps.append("write")

    broker.acknowledge = lambda batch: steps.append("acknowledge") or acknowledge(batch)
    for letter in "abcde":
        broker.put(f'"{letter}"'.encode(), key="k")
    store.drain()
    assert steps == ["write"] * 3 + ["acknowledge"] and effects_in(store) == list("abcde")


@on_sqlite
def test_a_key_that_is_refused_is_not_logged(store, broker, emitted):
    broker.put(event("1", "a", key="ann@example.test\n"))
    store.drain()
    assert "control character" in repr(emitted) and "ann@" not in repr(emitted)


@on_sqlite
async def test_a_listener_with_nothing_to_do_renews_its_turn(new_store):
    def turn_ends():
        with store.engine.connect() as connection:
            return connection.scalar(sa.select(leases.c.expires_at))

    store = new_store(lease=0.6)
    store.listen(MemoryBroker(), "order.*", group="books")
    async with store.worker():
        first = await eventually(turn_ends)
        await eventually(lambda: (turn_ends() or 0) > first, timeout=15)


@on_sqlite
async def test_a_worker_stops_though_the_brokers_client_swallows_the_cancellation(store, broker):
    receiving, subscribe = asyncio.Event(), broker.subscribe

    async def receive(limit):
        with contextlib.suppress(*[] if receiving.is_set() else [asyncio.CancelledError]):
            receiving.set()
            await asyncio.sleep(60)
        return []

    async def subscribe_deaf(topics, group):
        receiver = await subscribe(topics, group)
        receiver.receive = receive
        return receiver

    broker.subscribe = subscribe_deaf
    async with asyncio.timeout(30), store.worker():
        await receiving.wait()
    assert not broker.receivers


@on_sqlite
@pytest.mark.parametrize("settings", [{}, {"source": "shop"}])
async def test_a_message_that_comes_back_from_the_broker_waits_for_its_first_copy(new_store, settings):
    store, broker, runs = new_store(**settings), MemoryBroker(), []

    async def echo(outgoing):
        broker.put(outgoing.body)

    def lanes_of_both():
        with store.engine.connect() as tx:
            ordering_keys = tx.scalars(sa.select(queue.c.ordering_key).where(queue.c.subscription == "books")).all()
        return len(ordering_keys) == 2 and set(ordering_keys)

    @store.handler("order.paid", name="books", attempts=1)
    async def books(tx, message):
        runs.append(message.id)
        assert len(await eventually(lanes_of_both)) == 1

    broker.before_send = echo
    store.route("order.paid", broker)
    store.listen(broker, "order.paid", group="shop")
    ids = publish(store, 1)
    await store.worker().run(drain=True)
    assert (runs, store.status().dead_letters) == (ids, 0)


@on_sqlite
@pytest.mark.parametrize("since", ["before it subscribed", "after it subscribed"])
async def test_a_full_database_does_not_use_up_a_messages_deliveries(store, broker, emitted, since):
    full, subscriptions, subscribe = [since == "before it subscribed"], [], broker.subscribe

    async def counted(*arguments):
        subscriptions.append(full[0])
        return await subscribe(*arguments)

    @sa.event.listens_for(store._database.bookkeeping, "before_cursor_execute")
    def limit_size(connection, cursor, *_):
        cursor.execute(f"PRAGMA max_page_count = {1 if full[0] else 2**30}")

    broker.subscribe = counted
    async with store.worker():
        await eventually(lambda: full[0] or broker.receivers)
        full[0] = True
        broker.put(event("1", large := "x" * 200_000))
        await eventually(lambda: len(of_type(emitted, WorkerTrouble)) >= 3)
        full[0] = False
        await eventually(lambda: effects_in(store) == [large])
    assert subscriptions == [False] and not broker.waiting


@on_sqlite
async def test_drain_gives_up_on_a_broker_that_stays_down(store, emitted, monkeypatch):
    class DownBroker(MemoryBroker):
        async def subscribe(self, topics, group):
            raise ConnectionRefusedError

    monkeypatch.setattr(ingest, "DRAIN_WAIT_SECONDS", 0.2)
    store.listen(DownBroker(), "order.*", group="billing")
    store.handler("order.paid", name="books")(record)
    publish(store, "local")
    await asyncio.wait_for(store.worker().run(drain=True), 60)
    assert effects_in(store) == ["local"]
    assert "draining billing" in [event.part for event in of_type(emitted, WorkerTrouble)]
