"""For each broker: its adapter on a fresh stream, and a producer that knows nothing of Seawall."""

import asyncio
import uuid

import aio_pika
import confluent_kafka
import nats
import redis.asyncio

from seawall.durable import Message
from seawall.durable.brokers import NATS, BrokerUnavailable, Kafka, Outgoing, RabbitMQ, RedisStreams


class Rig:
    def __init__(self, server):
        self.server, self.name, self.opened = server, f"n{uuid.uuid4().hex[:12]}", []
        self.group = f"billing.eu/{self.name}"
        self.broker = self.make()

    def make(self, url=None, **settings):
        self.opened.append(self.adapter(url or self.server.url, **{self.place: self.name, **settings}))
        return self.opened[-1]

    async def subscribe(self, *topics, group=None):
        """As a worker does, it tries again while the last listener is on its way out."""
        self.opened.append(await eventually(lambda: self.broker.subscribe(topics or ["*"], group or self.group)))
        return self.opened[-1]

    async def send(self, numbers, topic="order.paid"):
        """One key, so one at a time."""
        for number in numbers:
            await self.broker.send(outgoing(number, topic))

    async def close(self):
        await asyncio.gather(*(each.close() for each in self.opened))


class RabbitMQRig(Rig):
    adapter, place = RabbitMQ, "exchange"

    async def publish_plain(self, topic, body, **properties):
        async with await aio_pika.connect(self.server.url) as connection:
            exchange = await (await connection.channel()).get_exchange(self.name)
            await exchange.publish(aio_pika.Message(body, **properties), topic)


class NATSRig(Rig):
    adapter, place = NATS, "stream"

    async def forget_group(self):
        async with await nats.connect(self.server.url) as client:
            for consumer in await client.jetstream().consumers_info(self.name):
                await client.jetstream().delete_consumer(self.name, consumer.name)

    async def publish_plain(self, topic, body, **headers):
        async with await nats.connect(self.server.url) as client:
            await client.jetstream().publish(f"{self.name}.{topic}", body, headers=headers or None)


class RedisRig(Rig):
    adapter, place = RedisStreams, "stream"

    async def forget_group(self):
        async with redis.asyncio.from_url(self.server.url) as client:
            assert await client.xgroup_destroy(self.name, self.group)

    async def publish_plain(self, topic, body):
        async with redis.asyncio.from_url(self.server.url) as client:
            await client.xadd(self.name, {"topic": topic, "body": body})


class KafkaRig(Rig):
    adapter, place = Kafka, "topic"

    async def forget_group(self):
        """The mock cluster never expires an offset, so this sets each back to the start."""
        consumer = confluent_kafka.Consumer(
            {"bootstrap.servers": f"127.0.0.1:{self.server.port}", "group.id": self.group}
        )
        partitions = consumer.list_topics(self.name, timeout=30).topics[self.name].partitions
        consumer.commit(
            offsets=[confluent_kafka.TopicPartition(self.name, each, 0) for each in partitions], asynchronous=False
        )
        consumer.close()

    async def publish_plain(self, topic, body, key=b"k", headers=()):
        producer = confluent_kafka.Producer({"bootstrap.servers": f"127.0.0.1:{self.server.port}"})
        producer.produce(self.name, body, key, headers=[*headers, *([("seawall-topic", topic)] if topic else [])])
        assert await asyncio.to_thread(producer.flush, 30) == 0


def outgoing(data, topic="order.paid", *, key="order-7", id=None, transport_id=None):
    return Outgoing.of(Message(id or str(uuid.uuid4()), topic, data, key), transport_id or uuid.uuid4().hex)


async def eventually(attempt):
    async with asyncio.timeout(60):
        while True:
            try:
                return await attempt()
            except BrokerUnavailable:
                await asyncio.sleep(0.05)


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


async def take(receiver, count):
    """The next `count` messages, acknowledged."""
    taken = []
    async with asyncio.timeout(60):
        while len(taken) < count:
            batch = await receiver.receive(min(100, count - len(taken)))
            await receiver.acknowledge(batch)
            taken += batch
    return taken


async def peek(receiver, limit=100):
    """The next batch, not acknowledged."""
    async with asyncio.timeout(60):
        while not (batch := await receiver.receive(limit)):
            pass
    return batch


def data_of(batch):
    return [incoming.decode().data for incoming in batch]
