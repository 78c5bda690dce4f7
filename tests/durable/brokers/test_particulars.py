"""The traps that belong to one broker."""

import asyncio
import json
import resource
from datetime import UTC, datetime

import aio_pika
import confluent_kafka
import nats
import pamqp.commands
import pytest
import redis.asyncio

from seawall.durable import Store
from seawall.durable.brokers import NATS, BrokerUnavailable, Kafka, MessageRefused
from tests.durable.brokers.rigs import NATSRig, RedisRig, data_of, eventually, outgoing, peek, take
from tests.support.brokers import PASSWORD, nats_cluster
from tests.support.processes import wait_until
from tests.support.redis_server import redis_server
from tests.support.slow_disk import stalling_syncs


def on(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


@on("rabbitmq")
async def test_a_message_that_no_queue_took_is_a_failure_and_its_row_stays(rig, tmp_path):
    store = Store(f"sqlite:///{tmp_path}/shop.db")
    store.route("*", rig.broker, attempts=1)
    store.migrate()
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", 7)
    await store.worker().run(drain=True)
    [letter] = store.dead_letters.list()
    assert "no queue is bound to 'order.paid'" in letter.errors[0].error

    receiver = await rig.subscribe()
    store.dead_letters.replay()
    await store.worker().run(drain=True)
    assert data_of(await peek(receiver)) == [7]
    store.close()


@on("rabbitmq")
async def test_a_returned_message_is_not_mistaken_for_another_with_its_id(rig):
    await rig.subscribe("bound")
    sends = [rig.broker.send(outgoing(0, topic, id="same")) for topic in ["unbound", "bound"] * 20]
    results = await asyncio.gather(*sends, return_exceptions=True)
    assert [type(result) for result in results] == [MessageRefused, type(None)] * 20


@on("rabbitmq")
async def test_an_existing_queue_is_used_as_it_is_and_being_full_uses_no_attempt(rig):
    async with await aio_pika.connect(rig.server.url) as connection:
        channel = await connection.channel()
        arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
        queue = await channel.declare_queue(rig.group, durable=True, arguments=arguments)
        await (await rig.subscribe()).close()
        await rig.send([0])
        with pytest.raises(BrokerUnavailable):
            await rig.send([1])
        assert (await queue.get(no_ack=True)).delivery_mode == aio_pika.DeliveryMode.PERSISTENT

        receiver = await rig.subscribe()
        await queue.delete(if_unused=False, if_empty=False)
    with pytest.raises(BrokerUnavailable, match="deleted"):
        await peek(receiver)


@on("nats")
async def test_jetstream_drops_a_repeated_attempt_but_not_a_replay(rig):
    for number, transport_id in enumerate(["first", "first", "replay"]):
        await rig.broker.send(outgoing(number, id="event", transport_id=transport_id))
    assert data_of(await take(await rig.subscribe(), 2)) == [0, 2]


@on("nats")
@pytest.mark.parametrize("topic", ["two words", "order..paid", "order.*", "order.>", "order."])
async def test_a_topic_that_is_no_subject_is_refused(rig, topic):
    with pytest.raises(MessageRefused, match="no subject"):
        await rig.broker.send(outgoing(0, topic))


@on("nats")
async def test_an_existing_stream_is_used_as_it_is(rig):
    rig.broker, topic = rig.make(prefix="", keep=0), f"{rig.name}.paid"
    async with await nats.connect(rig.server.url) as client:
        await client.jetstream().add_stream(name=rig.name, subjects=[topic], max_msgs=3)
        await client.jetstream().add_consumer(rig.name, durable_name="theirs")
    await rig.send(range(5), topic)
    assert data_of(await take(await rig.subscribe(topic), 3)) == [2, 3, 4]
    with pytest.raises(MessageRefused, match="no stream takes"):
        await rig.send([0], "elsewhere")
    with pytest.raises(BrokerUnavailable, match="another use"):
        await rig.broker.subscribe(["*"], "theirs")


@on("nats")
async def test_a_deleted_stream_is_made_again_and_its_messages_get_new_ids(rig):
    ids = set()
    for _ in range(2):
        await eventually(lambda: rig.send([0]))
        await rig.publish_plain("legacy", b"1")
        ids.add((await take(await rig.subscribe("legacy"), 1))[0].id)
        async with await nats.connect(rig.server.url) as client:
            await client.jetstream().delete_stream(rig.name)
    assert len(ids) == 2


@on("nats")
async def test_a_message_that_the_client_takes_for_a_status_is_not_lost(rig):
    receiver = await rig.subscribe()
    await rig.send([0])
    await rig.publish_plain("legacy", b"1", Status="408")
    await rig.send([2])
    assert data_of(await take(receiver, 3)) == [0, 1, 2]


async def stream_length(rig):
    if rig.kind == "redis":
        async with redis.asyncio.from_url(rig.server.url) as client:
            return await client.xlen(rig.name)
    async with await nats.connect(rig.server.url) as client:
        return (await client.jetstream().stream_info(rig.name)).state.messages


async def length_after_trimming(rig, keep):
    """A new connection trims at once."""
    broker, trimmed = rig.make(keep=keep), asyncio.Event()
    producer = broker._producer()
    trim = producer._trim

    async def trim_and_tell(keep):
        await trim(keep)
        trimmed.set()

    broker._producer, producer._trim = lambda: producer, trim_and_tell
    await broker.send(outgoing("filler", "other"))
    await asyncio.wait_for(trimmed.wait(), 30)
    await broker.close()
    return await stream_length(rig)


@on("nats", "redis")
async def test_only_what_is_old_and_acknowledged_by_every_group_is_trimmed(rig):
    await rig.send(range(400))
    assert await length_after_trimming(rig, keep=0) == 401  # no group yet
    fast, slow = await rig.subscribe("order.*"), await rig.subscribe("order.*", group="slow")
    await take(fast, 400)
    await peek(slow)
    assert await length_after_trimming(rig, keep=0) == 402
    await slow.close()
    slow = await rig.subscribe("order.*", group="slow")
    await take(slow, 200)
    await peek(slow)
    assert await length_after_trimming(rig, keep=3600) == 403
    async with asyncio.timeout(30):
        while await length_after_trimming(rig, keep=0) > 400:
            await asyncio.sleep(0.2)
    assert data_of(await take(await rig.subscribe("order.*", group="slow"), 200)) == list(range(200, 400))


@on("redis")
async def test_an_entry_of_plain_fields_is_its_own_data_and_a_deleted_one_is_not_hidden(rig):
    async with redis.asyncio.from_url(rig.server.url) as client:
        id = await client.xadd(rig.name, {"sku": "a", "count": 2})
        [incoming] = await peek(await rig.subscribe(rig.name))
        assert (incoming.topic, incoming.decode().data) == (rig.name, {"sku": "a", "count": "2"})
        await client.xdel(rig.name, id)
    [hollow] = await peek(await rig.subscribe(rig.name))
    assert (hollow.id, hollow.body) == (incoming.id, b"")


@on("redis")
@pytest.mark.parametrize(("setting", "bad", "good"), [("maxmemory", 1, 0), ("min-replicas-to-write", 1, 0)])
async def test_a_redis_that_takes_no_writes_uses_no_attempt(rig, setting, bad, good):
    async with redis.asyncio.from_url(rig.server.url) as client:
        await client.config_set(setting, bad)
        try:
            with pytest.raises(BrokerUnavailable):
                await rig.send([0])
        finally:
            await client.config_set(setting, good)
    await rig.send([1])
    assert data_of(await peek(await rig.subscribe())) == [1]


@on("redis")
@pytest.mark.parametrize("query", ["protocol=2", "protocol=3", "decode_responses=true"])
async def test_the_url_may_change_how_the_client_shapes_its_replies(rig, query):
    rig.broker = rig.make(f"{rig.server.url}?{query}")
    await rig.send([0])
    assert data_of(await take(await rig.subscribe(), 1)) == [0]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--appendonly", "no"], "appendonly yes"),
        (["--appendonly", "yes", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"], "noeviction"),
        (["--appendonly", "yes", "--rename-command", "INFO", ""], "allow INFO"),
    ],
)
async def test_nothing_is_sent_to_a_redis_that_may_forget_it_unless_told_to(tmp_path, options, advice):
    with redis_server(tmp_path, *options) as server:
        rig = RedisRig(server)
        with pytest.raises(BrokerUnavailable, match=f"{advice}.*check_durability=False"):
            await rig.send([0])
        await rig.make(check_durability=False).send(outgoing(1))
        assert data_of(await peek(await rig.subscribe())) == [1]
        await rig.close()


@pytest.mark.parametrize("crash", ["after the send", "during the send", "after a rewrite"])
async def test_a_redis_with_a_slow_disk_keeps_each_confirmed_message_through_a_crash(tmp_path, crash):
    server, stall = redis_server(tmp_path, "--appendonly", "yes"), tmp_path / "stall"
    server.popen["env"] = stalling_syncs(stall)
    with server, redis.Redis.from_url(server.url) as client:
        rig = RedisRig(server)
        await rig.send([0])
        if crash == "after a rewrite":
            client.config_set("rdb-key-save-delay", 1_500_000)  # microseconds, so that it ends during the send
            client.bgrewriteaof()
        stall.touch()
        wait_until(lambda: client.incr("other work") and client.info()["aof_pending_bio_fsync"])
        sending = asyncio.create_task(rig.send([1]))
        if crash != "during the send":
            await sending
        await asyncio.to_thread(wait_until, lambda: client.xlen(rig.name) == 2)
        server.kill()
        stall.unlink()
        server.start()
        [error] = await asyncio.gather(sending, return_exceptions=True)
        await rig.close()
        wait_until(lambda: not client.info()["loading"])
        assert isinstance(error, BrokerUnavailable) or client.xlen(rig.name) == 2


async def test_a_login_that_may_only_send_waits_for_a_slow_disk_too(tmp_path):
    login = ["--user", "sender", "on", f">{PASSWORD}", "~*", "+@connection", "+info", "+xadd"]
    server, stall = redis_server(tmp_path, "--appendonly", "yes", *login), tmp_path / "stall"
    server.popen["env"] = stalling_syncs(stall)
    with server, redis.Redis.from_url(server.url) as client:
        rig = RedisRig(server)
        stall.touch()
        wait_until(lambda: client.incr("other work") and client.info()["aof_pending_bio_fsync"])
        await rig.make(username="sender", password=PASSWORD, keep=None).send(outgoing(0))
        await rig.close()
        assert client.xlen(rig.name) == 1


@pytest.mark.parametrize("is_syncing", [False, True])
async def test_a_redis_with_a_full_disk_confirms_nothing_until_it_has_room(tmp_path, is_syncing):
    server, stall = redis_server(tmp_path, "--appendonly", "yes"), tmp_path / "stall"
    # Python ignores SIGXFSZ. If Redis inherits that, a write past the size limit fails as it does on a full disk.
    server.popen.update(env=stalling_syncs(stall), restore_signals=False)
    with server, redis.Redis.from_url(server.url) as client:
        rig = RedisRig(server)
        await rig.send([0])
        if is_syncing:
            stall.touch()
            wait_until(lambda: client.incr("other work") and client.info()["aof_pending_bio_fsync"])
        _, most = limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, most))
        sending = asyncio.create_task(rig.send([1]))
        await asyncio.to_thread(wait_until, lambda: sending.done() or client.xlen(rig.name) == 2)
        stall.unlink(missing_ok=True)
        with pytest.raises(BrokerUnavailable):
            await sending
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: client.info()["aof_last_write_status"] == "ok")
        await rig.send([2])
        await rig.close()


async def test_the_wait_for_a_slow_disk_is_bounded(tmp_path, monkeypatch):
    server, stall = redis_server(tmp_path, "--appendonly", "yes"), tmp_path / "stall"
    server.popen["env"] = stalling_syncs(stall)
    with server:
        rig = RedisRig(server)
        await rig.send([0])
        stall.touch()
        with monkeypatch.context() as patch, pytest.raises(BrokerUnavailable, match="in time"):
            patch.setattr("seawall.durable.brokers._redis_durability._LONGEST_WAIT", 0.02)
            # Sends are confirmed until the next sync begins, and stalls.
            for _ in range(300):
                await rig.send([1])
                await asyncio.sleep(0.05)
        stall.unlink()
        await rig.send([2])
        await rig.close()


async def test_no_send_is_confirmed_between_the_end_of_the_file_and_the_next_check(tmp_path, monkeypatch):
    monkeypatch.setattr("seawall.durable.brokers._redis._CHECK_SECONDS", 600)
    with redis_server(tmp_path, "--appendonly", "yes") as server, redis.Redis.from_url(server.url) as client:
        rig = RedisRig(server)
        await rig.send([0])
        client.config_set("appendonly", "no")
        with pytest.raises(BrokerUnavailable, match="appendonly yes"):
            await rig.send([1])
        await rig.close()


async def test_a_redis_that_turns_forgetful_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("seawall.durable.brokers._redis._CHECK_SECONDS", 0)
    with redis_server(tmp_path, "--appendonly", "yes") as server:
        rig = RedisRig(server)
        await rig.send([0])
        async with redis.asyncio.from_url(server.url) as client:
            await client.config_set("appendonly", "no")
        with pytest.raises(BrokerUnavailable, match="appendonly yes"):
            await rig.send([1])
        await rig.close()


@on("kafka")
async def test_foreign_records_keep_their_keys_and_binary_mode_is_read(rig):
    await rig.publish_plain(None, b"0", key=b"order-7")
    await rig.publish_plain(None, b"1", key=b"\0\0\0\7")
    await rig.publish_plain(None, b"2", key=json.dumps({"schema": "x" * 300}))
    event = {"ce_specversion": "1.0", "ce_id": "e1", "ce_source": "/crm", "ce_type": "lead.won"}
    await rig.publish_plain(None, b"3", headers=event.items())
    messages = sorted((each.decode() for each in await take(await rig.subscribe("lead.*"), 4)), key=lambda m: m.data)
    assert [message.topic for message in messages] == [rig.name, rig.name, rig.name, "lead.won"]
    assert messages[0].key == "order-7"
    assert len({message.key for message in messages} - {None}) == 4
    assert (messages[3].source, messages[3].id) == ("/crm", "e1")


@on("kafka")
@pytest.mark.parametrize("later", [[], [2]])
async def test_kafka_resumes_after_a_record_that_compaction_has_removed(rig, later):
    """The mock cluster cannot compact. A transaction's marker leaves the same gap in the offsets, here at 2."""
    await rig.send([0])

    def commit_one():
        settings = {"bootstrap.servers": f"127.0.0.1:{rig.server.port}", "partitioner": "murmur2_random"}
        producer = confluent_kafka.Producer({**settings, "transactional.id": rig.name})
        producer.init_transactions(30)
        producer.begin_transaction()
        producer.produce(rig.name, b"1", b"order-7")
        producer.commit_transaction(30)

    await asyncio.to_thread(commit_one)
    await rig.send(later)
    log, place = (await take(await rig.subscribe(group="other"), 2))[1].position
    same_topic = await rig.broker.resume(["*"], rig.name + "a", {log: f"2/12345/{place.split('/', 2)[2]}"})
    made_again = await rig.broker.resume(["*"], rig.name + "b", {log: "2/12345/earlier"})
    rig.opened += [same_topic, made_again]
    await rig.send([3])
    assert data_of(await take(same_topic, len(later) + 1)) == [*later, 3]
    assert data_of(await take(made_again, len(later) + 3)) == [0, 1, *later, 3]


async def test_kafka_is_read_while_the_cluster_has_no_controller():
    """A producer's built-in mock cluster names none."""
    mock = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [node] = mock.list_topics(timeout=30).brokers.values()
    mock.produce("seawall", b"7", partition=0, headers={"seawall-topic": "order.paid"})
    assert mock.flush(30) == 0
    broker = Kafka(f"kafka://127.0.0.1:{node.port}")
    receiver = await broker.subscribe(["*"], "billing")
    try:
        assert [each.body for each in await take(receiver, 1)] == [b"7"]
    finally:
        await receiver.close()
        await broker.close()


@pytest.mark.parametrize("name", ["acks", "request.required.acks", "enable.idempotence", "enable.auto.commit"])
def test_kafka_refuses_settings_that_would_lose_messages(name):
    with pytest.raises(ValueError, match=name):
        Kafka("kafka://127.0.0.1:1", config={name: "0"})


@pytest.mark.parametrize("setting", [{"stream": "a.b"}, {"prefix": "a"}, {"replicas": 0}, {"keep": -1}])
def test_nats_refuses_bad_settings_when_made(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        NATS("nats://127.0.0.1:1", **setting)


@on("nats")
async def test_a_nats_consumer_that_would_drop_messages_is_refused(rig):
    await rig.broker.send(outgoing(0))
    async with await nats.connect(rig.server.url) as client:
        await client.jetstream().add_consumer(rig.name, durable_name="capped", ack_policy="all", max_deliver=3)
    with pytest.raises(BrokerUnavailable, match="max_deliver"):
        await rig.broker.subscribe(["*"], "capped")


async def test_in_a_nats_cluster_a_confirmed_message_outlives_the_server_that_led_its_stream(tmp_path):
    async def read():
        """While the cluster elects its leaders, either step may find it unavailable."""
        return await peek(await rig.subscribe())

    with nats_cluster(tmp_path) as servers:
        rig = NATSRig(servers["a"])
        rig.broker, message = rig.make([server.url for server in servers.values()]), outgoing(0)
        await eventually(lambda: rig.broker.send(message))
        async with await nats.connect(rig.server.url) as client:
            stream = await client.jetstream().stream_info(rig.name)
        assert stream.config.num_replicas == 3
        servers[stream.cluster.leader].kill()
        assert data_of(await eventually(read)) == [0]
        await rig.close()


class NotText(str):
    """Gets bytes that are not UTF-8 past the Python clients, as clients in other languages allow."""

    def encode(self, *_, **__):
        return str(self).encode() + b"\xff"


@on("rabbitmq")
async def test_properties_that_the_client_cannot_parse_do_not_block_the_queue(rig):
    receiver = await rig.subscribe()
    async with await aio_pika.connect(rig.server.url) as connection:
        channel = await (await connection.channel()).get_underlay_channel()
        for number, (topic, properties) in enumerate(
            [
                ("legacy", {"correlation_id": NotText("c"), "message_id": "m0", "headers": {"kept": "yes"}}),
                ("legacy", {"message_id": NotText("m1"), "priority": 3, "timestamp": datetime.now(UTC)}),
                ("legacy", {"headers": {NotText("name"): 1}, "message_id": "m2"}),
                (NotText("légacy"), {}),
            ]
        ):
            properties = pamqp.commands.Basic.Properties(**properties)
            await channel.basic_publish(b"%d" % number, exchange=rig.name, routing_key=topic, properties=properties)
    taken = await take(receiver, 4)
    assert data_of(taken) == [0, 1, 2, 3]
    assert (taken[0].id, taken[0].headers) == ("m0", {"kept": "yes"})
    assert (len(taken[1].id), taken[2].id, taken[3].topic) == (64, "m2", "légacy?")


@on("kafka")
async def test_a_header_name_that_is_not_text_does_not_block_the_partition(rig):
    await rig.publish_plain(None, b"0", headers=[(b"\xff", b"1")])
    assert data_of(await take(await rig.subscribe(), 1)) == [0]


@on("nats")
async def test_a_subject_that_is_not_text_does_not_block_the_stream(rig):
    receiver = await rig.subscribe()
    _, writer = await asyncio.open_connection("127.0.0.1", rig.server.port)
    login = json.dumps({"user": "seawall", "pass": PASSWORD})
    writer.write(f"CONNECT {login}\r\nPUB {rig.name}.caf\xe9 1\r\n0\r\n".encode("latin-1"))
    [incoming] = await take(receiver, 1)
    writer.close()
    assert (incoming.topic, incoming.body) == ("caf\ufffd", b"0")
