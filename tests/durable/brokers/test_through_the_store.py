"""From one service's outbox, through the broker, to another's handler."""

import asyncio
import base64
import contextlib
import os
import subprocess
import sys

import pytest
import redis
import sqlalchemy as sa

from seawall.durable import Store
from tests.durable.brokers.rigs import data_of, peek, take, until
from tests.support.brokers import PASSWORD, frozen
from tests.support.docs import ROOT, example


class Services:
    """A shop that publishes, with one attempt to a message, and a billing service that listens."""

    def __init__(self, rig, folder, send_timeout):
        self.rig, self.folder, self.count = rig, folder, 0
        self.shop = Store(f"sqlite:///{folder}/shop.db")
        self.shop.route("order.*", rig.make(), attempts=1, timeout=send_timeout)
        self.shop.migrate()
        self.billing = self.billing_replica()
        with self.billing.engine.begin() as tx:
            tx.exec_driver_sql("CREATE TABLE effects (key TEXT, number INTEGER)")

    def billing_replica(self):
        store = Store(f"sqlite:///{self.folder}/billing.db", lease=6)
        store.listen(self.rig.make(), "order.*", group=self.rig.group)

        @store.handler("order.*", name="billing")
        def record(tx, message):
            tx.execute(sa.text("INSERT INTO effects VALUES (:key, :n)"), {"key": message.key, "n": message.data})

        store.migrate()
        return store

    def publish(self, count):
        with self.shop.engine.begin() as tx:
            for number in range(self.count, self.count + count):
                self.shop.publish(tx, f"order.step{number % 3}", number, key=f"order-{number % 5}")
        self.count += count

    def effects(self):
        with self.billing.engine.connect() as connection:
            return connection.exec_driver_sql("SELECT key, number FROM effects ORDER BY rowid").all()

    async def check_all_arrive_once_and_in_order(self):
        await until(lambda: len(self.effects()) >= self.count)
        by_key = sorted(self.effects(), key=lambda effect: effect[0])
        assert [number for _, number in by_key] == sorted(range(self.count), key=lambda number: number % 5)
        assert not list(self.shop.dead_letters.list()) and not list(self.billing.dead_letters.list())


@pytest.fixture
def send_timeout():
    return 30


@pytest.fixture
async def services(rig, tmp_path, send_timeout):
    await (await rig.subscribe("order.*")).close()
    services = Services(rig, tmp_path, send_timeout)
    yield services
    services.shop.close()
    services.billing.close()


@pytest.mark.long
@pytest.mark.parametrize("send_timeout", [1])
async def test_a_hang_and_a_crash_of_the_broker_lose_nothing_and_use_no_attempt(rig, services, caplog):
    async with services.shop.worker(), services.billing.worker():
        services.publish(20)
        await services.check_all_arrive_once_and_in_order()
        with frozen(rig.server):
            services.publish(20)
            await asyncio.sleep(1.3)
            assert len(services.effects()) == 20
        await services.check_all_arrive_once_and_in_order()

        services.publish(50)
        await until(lambda: len(services.effects()) > 40)
        await asyncio.to_thread(rig.server.kill)
        services.publish(20)
        await asyncio.sleep(0.6)
        await asyncio.to_thread(rig.server.start)
        await services.check_all_arrive_once_and_in_order()
    stored = b"".join(path.read_bytes() for path in services.folder.glob("*.db*"))
    assert PASSWORD.encode() not in stored + caplog.text.encode()


async def test_keys_keep_their_order_while_listeners_come_and_go(services):
    other = services.billing_replica()
    async with services.shop.worker(), contextlib.AsyncExitStack() as second:
        async with services.billing.worker():
            services.publish(50)
            await until(services.effects)
            await second.enter_async_context(other.worker())
            services.publish(100)
            await until(lambda: len(services.effects()) > 50)
        services.publish(50)
        await services.check_all_arrive_once_and_in_order()
    other.close()


DIES_BEFORE_ACKNOWLEDGING = """
import asyncio, os, sys
from seawall.durable import brokers

async def main(adapter, url, place, name, group):
    receiver = await getattr(brokers, adapter)(url, **{place: name}).subscribe(["order.*"], group)
    while not await receiver.receive(10):
        pass
    os.kill(os.getpid(), 9)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_messages_come_again_when_a_listener_is_killed_holding_them(rig, services):
    services.publish(30)
    await services.shop.worker().run(drain=True)
    arguments = rig.adapter.__name__, rig.server.url, rig.place, rig.name, rig.group
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", DIES_BEFORE_ACKNOWLEDGING, *arguments, cwd=ROOT)
    assert await child.wait() == -9
    async with services.billing.worker():
        await services.check_all_arrive_once_and_in_order()


async def test_an_unreadable_message_is_a_dead_letter_and_a_plain_one_is_handled(rig, services):
    for body in (b"\xff\xfe not json", b"", b"7"):
        await rig.publish_plain("order.imported", body)
    async with services.billing.worker():
        assert [number for _, number in await until(services.effects)] == [7]
    kept = [base64.b64decode(letter.message.data["body_base64"]) for letter in services.billing.dead_letters.list()]
    assert sorted(kept) == [b"", b"\xff\xfe not json"]


async def test_a_replay_is_not_swallowed_as_a_copy(rig, tmp_path):
    class ConfirmationGetsLost:
        close = rig.broker.close

        async def send(self, outgoing):
            await rig.broker.send(outgoing)
            raise RuntimeError("the message arrived, and the sender never learnt of it")

    receiver, store = await rig.subscribe(), Store(f"sqlite:///{tmp_path}/shop.db")
    store.route("*", ConfirmationGetsLost(), attempts=1)
    store.migrate()
    with store.engine.begin() as tx:
        id = store.publish(tx, "order.paid", 7)
    await store.worker().run(drain=True)
    assert data_of(await take(receiver, 1)) == [7]
    store.dead_letters.replay()
    await store.worker().run(drain=True)
    assert [incoming.decode().id for incoming in await peek(receiver)] == [id]
    store.close()


@pytest.mark.parametrize("rig", ["rabbitmq"], indirect=True)
def test_the_example_in_the_docs_works_on_an_empty_broker(rig, tmp_path):
    script, environment = example("brokers.md", "services.py"), {**os.environ, "BROKER_URL": rig.server.url}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("invoice for order 7\n", "")


@pytest.mark.parametrize("rig", ["redis"], indirect=True)
async def test_an_older_worker_takes_in_a_topic_that_a_newer_one_added_until_it_is_unsubscribed(rig, tmp_path):
    old, new, got = Store(f"sqlite:///{tmp_path}/billing.db"), Store(f"sqlite:///{tmp_path}/billing.db"), []
    old.listen(rig.make(), "order.*", group=rig.group)
    new.listen(rig.make(), ["order.*", "refund"], group=rig.group)
    new.handler(["order.*", "refund"], name="billing")(lambda tx, message: got.append(message.data))
    new.migrate()

    async def pass_through_old(number):
        await rig.send([number], "refund")
        await rig.send([-number])
        async with old.worker():
            await until(lambda: old.status().backlog and not client.xpending(rig.name, rig.group)["pending"])

    with redis.Redis.from_url(rig.server.url) as client:
        async with new.worker():
            await until(lambda: len(new.status().subscriptions) == 2)
        await pass_through_old(1)
        assert {each.kind: each.backlog for each in old.status().subscriptions} == {"handler": 2, "listener": 0}
        async with new.worker():
            await until(lambda: not new.status().backlog)
        [name] = [each.name for each in old.status().subscriptions if each.kind == "listener"]
        old.unsubscribe(name, "refund")
        await pass_through_old(2)
    assert sorted(got) == [-1, 1] and old.status().backlog == 1
    old.close()
    new.close()


@pytest.mark.parametrize("rig", ["kafka", "nats", "redis"], indirect=True)
async def test_history_is_not_handled_again_when_the_broker_forgets_the_group(rig, services):
    services.publish(7)
    await asyncio.to_thread(services.shop.drain)
    await asyncio.to_thread(services.billing.drain)
    with services.billing.engine.begin() as tx:
        tx.exec_driver_sql("DELETE FROM seawall_inbox")  # the deduplication records have expired
    await rig.forget_group()
    services.publish(3)
    await asyncio.to_thread(services.shop.drain)
    await asyncio.to_thread(services.billing.drain)
    await services.check_all_arrive_once_and_in_order()


@pytest.mark.parametrize("rig", ["kafka", "nats", "redis"], indirect=True)
async def test_a_position_in_an_earlier_log_of_the_same_name_skips_nothing(rig):
    await rig.send(range(3))
    log, place = (await take(await rig.subscribe(group="other"), 3))[1].position
    earlier = {"kafka": "1/12345/earlier", "nats": f"{rig.name}/20200101T000000.000000/2", "redis": "99999999999999-0"}
    for group, position, expected in [("a", place, [2]), ("b", earlier[rig.kind], [0, 1, 2])]:
        rig.opened.append(receiver := await rig.broker.resume(["*"], rig.name + group, {log: position}))
        assert data_of(await take(receiver, len(expected))) == expected
