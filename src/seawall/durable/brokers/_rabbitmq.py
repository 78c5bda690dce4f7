"""RabbitMQ: one durable topic exchange, and a durable queue for each service that listens."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from typing import Any

from seawall._util.extras import needs_extra
from seawall.durable._message import check_name
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, Incoming, MessageRefused, Outgoing, Receiver
from seawall.durable.brokers._receiving import WAIT_SECONDS, BaseReceiver, as_text
from seawall.durable.brokers._sending import Adapter, BaseProducer

with needs_extra("rabbitmq"):
    import aio_pika
    from aio_pika.abc import AbstractChannel, AbstractExchange, AbstractQueue
    from aio_pika.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed, PublishError
    from yarl import URL

    from seawall.durable.brokers._amqp_frames import RepairingTransport

# The broker drops a frozen listener, and hands its messages on, after two or three of these.
_HEARTBEAT_SECONDS = 10
_PREFETCH = 200
_MAX_ROUTING_KEY = 255
_SIZE_LIMIT = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class RabbitMQ(Adapter):
    """A message's topic is its routing key. An exchange or queue that exists is used as it is.

    `options` go to `aio_pika.Connection`, such as `ssl_context`.
    """

    def __init__(self, url: str, *, exchange: str = "seawall", **options: Any) -> None:
        super().__init__(Address.of([url], ["amqp", "amqps"]))
        self._exchange = check_name("exchange", exchange)
        self._url = URL(url).update_query({"heartbeat": _HEARTBEAT_SECONDS, **URL(url).query})
        self._options = options

    async def subscribe(self, topics: Sequence[str], group: str) -> Receiver:
        if unsafe := [topic for topic in topics if "#" in topic.split(".")]:
            raise ValueError(f"write * for the rest of a topic, as in 'order.*', not {unsafe[0]!r}")
        return await _Receiver(self, topics, group).started()

    def _producer(self) -> BaseProducer:
        return _Producer(self)

    def _connection(self) -> aio_pika.Connection:
        # Not the robust kind, which would hold sends back and consume again behind the worker's back.
        return aio_pika.Connection(self._url, **self._options)


async def _open_exchange(connection: aio_pika.Connection, name: str) -> AbstractExchange:
    # By default aio-pika reports success for a message that no queue took.
    try:
        return await (await connection.channel(on_return_raises=True)).get_exchange(name)
    except ChannelNotFoundEntity:
        channel = await connection.channel(on_return_raises=True)
        return await channel.declare_exchange(name, aio_pika.ExchangeType.TOPIC, durable=True)


class _Producer(BaseProducer):
    def __init__(self, broker: RabbitMQ) -> None:
        self._name, self._connection = broker._exchange, broker._connection()

    @property
    def usable(self) -> bool:
        return not self._exchange.channel.is_closed

    async def open(self) -> None:
        await self._connection.connect()
        self._exchange: Any = await _open_exchange(self._connection, self._name)

    async def send(self, outgoing: Outgoing) -> None:
        topic = outgoing.message.topic
        if len(topic.encode()) > _MAX_ROUTING_KEY:
            raise MessageRefused(f"the topic is longer than the {_MAX_ROUTING_KEY} bytes of a routing key")
        # The client matches a returned message to its send by `message_id`, so two in flight must not share one.
        message = aio_pika.Message(
            outgoing.body,
            content_type=outgoing.content_type,
            message_id=outgoing.transport_id,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
        )
        try:
            await self._exchange.publish(message, topic, mandatory=True)
        except PublishError:
            raise MessageRefused(f"no queue is bound to {topic!r} on the exchange {self._name!r}") from None
        except ChannelPreconditionFailed as error:
            # One message that is too large closes the channel on all those in flight. Only it is to blame.
            if (limit := _SIZE_LIMIT.search(str(error))) and len(outgoing.body) > int(limit[1]):
                raise MessageRefused(f"{len(outgoing.body)} bytes are over the broker's limit of {limit[1]}") from None
            raise

    async def close(self) -> None:
        await self._connection.close()


class _Receiver(BaseReceiver):
    def __init__(self, broker: RabbitMQ, topics: Sequence[str], group: str) -> None:
        super().__init__(broker._address, topics, group)
        self._broker = broker
        self._arrived: asyncio.Queue[Any] = asyncio.Queue()  # bounded by the prefetch count

    async def _open(self) -> None:
        self._connection = self._broker._connection()
        self._connection.kwargs["transport_factory"] = RepairingTransport()
        await self._connection.connect()
        exchange = await _open_exchange(self._connection, self._broker._exchange)
        queue = await self._open_queue()
        for topic in self.topics:
            await queue.bind(exchange, topic + ".#" if topic.endswith("*") else topic)
        # Until the last listener is gone it holds older messages, and newer ones must not overtake them.
        if queue.declaration_result.consumer_count:
            raise BrokerUnavailable(f"the queue {self.group!r} still has another consumer")
        await queue.channel.set_qos(prefetch_count=_PREFETCH)
        # One layer down: aio-pika would drop a message whose properties it cannot convert.
        self._channel: Any = await queue.channel.get_underlay_channel()
        await self._channel.basic_consume(self.group, self._arrived.put, exclusive=True)

    async def _open_queue(self) -> AbstractQueue:
        channel: AbstractChannel = await self._connection.channel(publisher_confirms=False)
        with contextlib.suppress(ChannelNotFoundEntity):
            return await channel.get_queue(self.group)
        # A classic queue puts what was unacknowledged back in its place, however often that happens.
        channel = await self._connection.channel(publisher_confirms=False)
        return await channel.declare_queue(self.group, durable=True, arguments={"x-queue-type": "classic"})

    async def _take(self, limit: int) -> Sequence[Incoming]:
        deliveries = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                deliveries.append(await self._arrived.get())
        # The client hands a burst over a few at a time, and each batch costs a commit.
        seen = -1
        while deliveries and seen < (seen := self._arrived.qsize()) < limit:
            await asyncio.sleep(0.001)
        if self._channel.is_closed or not self._channel.consumers:
            raise BrokerUnavailable("the connection was lost, or the queue was deleted")
        while len(deliveries) < limit and not self._arrived.empty():
            deliveries.append(self._arrived.get_nowait())
        return [_incoming(delivery) for delivery in deliveries]

    async def _settle(self, taken: Sequence[Incoming]) -> None:
        await self._channel.basic_ack(taken[-1].receipt, multiple=True)

    async def _close(self) -> None:
        await self._connection.close()

    def _wants(self, incoming: Incoming) -> bool:
        return True  # the queue's bindings have chosen


def _incoming(delivery: Any) -> Incoming:
    said = delivery.header.properties
    return Incoming(
        delivery.routing_key or delivery.exchange,
        delivery.body,
        id=said.message_id or None,
        content_type=said.content_type,
        headers={name: as_text(value) for name, value in (said.headers or {}).items()},
        receipt=delivery.delivery_tag,
    )
