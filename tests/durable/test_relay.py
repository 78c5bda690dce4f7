import asyncio
import json
import time

import pytest
import sqlalchemy as sa

from seawall.durable.brokers._contract import BrokerUnavailable, MessageRefused
from seawall.durable.events import DeliveryPostponed
from tests.durable.support import (
    MemoryBroker,
    eventually,
    of_type,
    on_postgresql,
    on_sqlite,
    publish,
    publish_many,
)


async def test_confirms_overlap_across_keys_and_never_within_one(store):
    in_flight, all_there = set(), asyncio.Event()

    async def confirm(outgoing):
        assert outgoing.message.key not in in_flight
        in_flight.add(outgoing.message.key)
        if len(in_flight) == 100:
            all_there.set()
        await all_there.wait()
        await asyncio.sleep(0)
        in_flight.remove(outgoing.message.key)

    store.route("order.*", broker := MemoryBroker(confirm), attempts=1, timeout=60)
    publish_many(store, [(number, str(number // 7)) for number in range(700)])
    await store.worker().run(drain=True)
    assert sorted(broker.data, key=lambda number: number // 7) == list(range(700)) and broker.closed


@on_postgresql
async def test_a_row_stays_until_it_is_confirmed_and_no_transaction_waits_with_it(store):
    def open_transactions():
        with store.engine.connect() as connection:
            others = "datname = current_database() AND pid <> pg_backend_pid() AND state = 'idle in transaction'"
            return connection.scalar(sa.text(f"SELECT count(*) FROM pg_stat_activity WHERE {others}"))

    store._database._idle_limit = 600  # or the server would end one that waits
    confirmed = asyncio.Event()
    store.route("order.*", MemoryBroker(lambda outgoing: confirmed.wait()), timeout=60)
    publish(store, 1)
    async with store.worker():
        await eventually(lambda: any(each.in_flight for each in store.status().subscriptions))
        await eventually(lambda: open_transactions() == 0, timeout=10)  # a cycle may be under way
        confirmed.set()
        await eventually(lambda: store.status().backlog == 0)


async def test_a_send_that_hangs_times_out_and_other_keys_move(store, emitted):
    hangs = {"a0"}

    async def hang(outgoing):
        await asyncio.sleep(60 * (outgoing.message.data in hangs))

    store.route("order.*", broker := MemoryBroker(hang), timeout=0.1, attempts=1)
    publish_many(store, [(data, data[0]) for data in ("a0", "a1", "b0", "b1")])
    async with store.worker():
        await eventually(lambda: of_type(emitted, DeliveryPostponed) and broker.data == ["b0", "b1"])
        hangs.clear()
        await eventually(lambda: broker.data[2:] == ["a0", "a1"])
    assert "no confirmation within 0.1 s" in of_type(emitted, DeliveryPostponed)[0].error


@on_sqlite
async def test_each_send_of_a_key_has_the_whole_timeout(store):
    cut_after = []

    async def slow(outgoing):
        began = time.monotonic()
        try:
            await asyncio.sleep(0.1)
        except asyncio.CancelledError:  # rightly so, if the machine has stalled
            cut_after.append(time.monotonic() - began)
            raise

    store.route("order.*", broker := MemoryBroker(slow), timeout=0.5)
    publish_many(store, [(number, "k") for number in range(10)])
    await store.worker().run(drain=True)
    assert broker.data == list(range(10)) and all(seconds > 0.45 for seconds in cut_after)


@on_sqlite
async def test_a_send_cut_short_by_a_stop_is_not_blamed_on_the_broker(store, emitted):
    sending = asyncio.Event()

    async def hang(outgoing):
        sending.set()
        await asyncio.sleep(60)

    store.route("order.*", MemoryBroker(hang), timeout=60)
    publish(store, 1)
    async with store.worker(grace=0):
        await sending.wait()
    [route] = store.status().subscriptions
    assert (store.status().backlog, route.in_flight) == (1, 0) and not of_type(emitted, DeliveryPostponed)


@on_sqlite
@pytest.mark.parametrize("outage", [BrokerUnavailable("down"), asyncio.CancelledError()])
async def test_an_outage_uses_no_attempt_and_is_only_probed(store, outage):
    tries, down = [], True

    async def fail(outgoing):
        if down:
            tries.append(outgoing)
            raise outage

    store.route("order.*", broker := MemoryBroker(fail), attempts=1, concurrency=50)
    publish_many(store, [(number, None) for number in range(1000)])
    async with store.worker():
        await eventually(lambda: len(tries) >= 30)
        down = False
        await eventually(lambda: len(broker.sent) == 1000)
    assert len(tries) < 200 and store.status().dead_letters == 0


@on_sqlite
async def test_as_many_sends_are_under_way_at_once_as_the_route_allows(store):
    under_way, go_on = [], asyncio.Event()

    async def wait(outgoing):
        under_way.append(outgoing)
        await go_on.wait()

    store.route("order.*", broker := MemoryBroker(wait), concurrency=150, timeout=600)
    publish_many(store, [(number, None) for number in range(200)])
    async with store.worker():
        await eventually(lambda: len(under_way) == 150)
        go_on.set()
        await eventually(lambda: len(broker.sent) == 200)


def test_a_refused_message_stays_and_a_replay_changes_only_its_transport_id(store):
    refused = []

    async def refuse(outgoing):
        if outgoing.message.data == 2 and len(refused) < 2:
            refused.append(outgoing)
            raise MessageRefused("no queue is bound to order.paid")

    store.route("order.*", broker := MemoryBroker(refuse), attempts=2, backoff=0.005)
    ids = publish(store, *range(5), key="k")
    store.drain()
    [letter] = store.dead_letters.list()
    assert broker.data == [0, 1] and letter.message.data == 2 and "no queue" in letter.errors[1].error
    store.dead_letters.replay()
    store.drain()
    assert [json.loads(outgoing.body)["id"] for outgoing in broker.sent] == ids
    assert refused[0].transport_id == refused[1].transport_id != broker.sent[2].transport_id


async def test_thousands_on_one_key_stay_in_order_with_two_workers(new_store, kind):
    count = 20_000 if kind == "postgresql" else 3000
    stores, broker, statements = [new_store(), new_store()], MemoryBroker(), []
    publish_many(stores[0], [("x" * 20_000 if number == 77 else number, "hot") for number in range(count)])
    for store in stores:
        store.route("order.*", broker)
        sa.event.listen(store._database.bookkeeping, "before_cursor_execute", lambda *call: statements.append(call[2]))
    await asyncio.gather(*(store.worker().run(drain=True) for store in stores))
    assert broker.data == [*range(77), "x" * 20_000, *range(78, count)]
    assert sum(statement.startswith(("UPDATE", "DELETE")) for statement in statements) < count / 20


@on_sqlite
async def test_large_messages_are_held_in_memory_only_a_few_at_a_time(store):
    held = []

    async def hold(outgoing):
        held.append(outgoing.message.id)
        await asyncio.sleep(60)

    store.route("order.*", MemoryBroker(hold), timeout=60)
    publish_many(store, [("x" * 850_000, None)] * 60)
    async with store.worker(grace=0):
        await eventually(lambda: len(held) >= 40 and not store.status().outbox)
        await asyncio.sleep(0.1)
    assert len(held) == 40
