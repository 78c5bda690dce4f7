"""Kafka: one topic for all the messages, partitioned by key, and committed offsets for each service that listens."""

import asyncio
import contextlib
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from seawall._util import clock, validation
from seawall._util.extras import needs_extra
from seawall.durable._message import MAX_NAME_LENGTH, check_name
from seawall.durable._worker.threads import Threads
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, Incoming, MessageRefused, Outgoing, Receiver
from seawall.durable.brokers._receiving import WAIT_SECONDS, BaseReceiver, as_text
from seawall.durable.brokers._sending import Adapter, BaseProducer, logger

with needs_extra("kafka"):
    from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicCollection, TopicPartition
    from confluent_kafka.admin import AdminClient
    from confluent_kafka.cimpl import NewTopic

T = TypeVar("T")

_TOPIC_HEADER = "seawall-topic"
_REQUEST_SECONDS = 5
# Kafka forgets a partition's offset a week after its last commit, by default. So we commit it again this often.
_RECOMMIT_SECONDS = 3600

_PRODUCER = {"delivery.timeout.ms": 15_000, "linger.ms": 1, "partitioner": "murmur2_random"}  # Java's partitioner
_PRODUCER_FIXED = {"acks": "all", "enable.idempotence": True, "delivery.report.only.error": False}
_CONSUMER = {
    "auto.offset.reset": "earliest",
    "queued.max.messages.kbytes": 16_384,
    "fetch.queue.backoff.ms": 50,
    "fetch.wait.max.ms": 100,
}
_CONSUMER_FIXED = {"enable.auto.commit": False, "enable.partition.eof": True}
_FIXED = {*_PRODUCER_FIXED, *_CONSUMER_FIXED, "request.required.acks", "group.id", "transactional.id"}

_MAY_NOT_CREATE = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError._UNSUPPORTED_FEATURE,
}
_FAULTS_OF_THE_MESSAGE = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
}


class Kafka(Adapter):
    """`url` lists bootstrap servers: `kafka://one:9092,two:9092`. `config` adds librdkafka settings, such as a login.

    A missing `topic` is made with `partitions` partitions, up to three replicas, and no limit on its age or size.
    """

    def __init__(
        self, url: str, *, topic: str = "seawall", partitions: int = 12, config: Mapping[str, Any] | None = None
    ) -> None:
        config = dict(config or {})
        if not isinstance(url, str) or "@" in url:
            raise ValueError("the URL must be like kafka://host:9092, with no login: give that in config=")
        servers = [server.strip().removeprefix("kafka://").rstrip("/") for server in url.split(",")]
        if any("/" in server for server in servers):
            raise ValueError("the URL must be like kafka://host:9092, with no path: give the topic in topic=")
        if fixed := sorted(_FIXED & config.keys()):
            raise ValueError(f"config cannot set {', '.join(fixed)}: safe delivery rests on Seawall's values")
        secrets = [str(value) for name, value in config.items() if name.endswith(("password", "secret", "pem"))]
        super().__init__(Address(str(Address.of([f"kafka://{each}" for each in servers], ["kafka"])), secrets))
        self._topic, self._partitions = check_name("topic", topic), validation.count("partitions", partitions)
        self._servers, self._config = ",".join(servers), config

    async def subscribe(self, topics: Sequence[str], group: str) -> Receiver:
        return await self.resume(topics, group, {})

    async def resume(self, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> Receiver:
        return await _Receiver(self, topics, group, positions).started()

    def _producer(self) -> BaseProducer:
        return _Producer(self)

    def _settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        shared = {"logger": logger.getChild("kafka"), "log_level": 4, "socket.timeout.ms": 10_000}
        return {
            "bootstrap.servers": self._servers,
            "reconnect.backoff.max.ms": 2000,
            **shared,
            **defaults,
            **self._config,
        }

    def _admin(self, *, may_create_topics: bool) -> contextlib.AbstractContextManager[Any]:
        admin: Any = AdminClient(self._settings({"allow.auto.create.topics": may_create_topics}))
        # In older releases it is no context manager, and closes when it is dropped.
        return admin if hasattr(admin, "__exit__") else contextlib.nullcontext(admin)

    def _make_topic(self) -> None:
        """Left to itself, Kafka would make a topic with one replica, which deletes unread messages after a week."""
        with self._admin(may_create_topics=False) as admin:
            cluster = admin.list_topics(timeout=_REQUEST_SECONDS)
            if self._topic in cluster.topics:
                return
            replicas = min(3, len(cluster.brokers))
            config = {"retention.ms": "-1", "retention.bytes": "-1", "min.insync.replicas": str(max(1, replicas - 1))}
            wanted = NewTopic(self._topic, self._partitions, replicas, config=config)
            try:
                admin.create_topics([wanted], request_timeout=_REQUEST_SECONDS)[self._topic].result()
            except KafkaException as error:
                if (code := error.args[0].code()) in _MAY_NOT_CREATE:
                    self._leave_topic_to_cluster(error.args[0].str())
                elif code != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise

    def _topic_id(self) -> str:
        """A topic that is made again gets another. It is empty before Kafka 2.8, or with no controller."""
        with self._admin(may_create_topics=False) as admin:
            cluster = admin.list_topics(self._topic, timeout=_REQUEST_SECONDS)
            # The client asks only the controller for the id. Records can be read without one, so do not wait for it.
            if cluster.controller_id not in cluster.brokers:
                return ""
            asked = admin.describe_topics(TopicCollection([self._topic]), request_timeout=_REQUEST_SECONDS)
            id = asked[self._topic].result().topic_id
        return str(id) if id is not None and (id.get_most_significant_bits() or id.get_least_significant_bits()) else ""

    def _leave_topic_to_cluster(self, why: str) -> None:
        with self._admin(may_create_topics=True) as admin:
            error = admin.list_topics(self._topic, timeout=_REQUEST_SECONDS).topics[self._topic].error
        if error is not None:
            raise BrokerUnavailable(f"the topic {self._topic!r} is missing ({error.str()}) and cannot be made: {why}")
        logger.warning("%s made the topic %r with its own defaults: check retention.ms", self._address, self._topic)


class _Producer(BaseProducer):
    """A thread collects the delivery reports, and owns the producer's end."""

    def __init__(self, broker: Kafka) -> None:
        self._broker, self._loop, self._threads = broker, asyncio.get_running_loop(), Threads("kafka")
        self._closing = False
        self._reporting: asyncio.Future[None] | None = None

    @property
    def usable(self) -> bool:
        return not self._closing

    async def open(self) -> None:
        await self._threads.run(self._broker._make_topic)
        self._producer = Producer({**self._broker._settings(_PRODUCER), **_PRODUCER_FIXED})
        self._reporting = self._threads.run(self._report)

    async def send(self, outgoing: Outgoing) -> None:
        if self._closing:
            raise BrokerUnavailable("the connection was closed")
        message, report = outgoing.message, self._loop.create_future()
        headers: Any = {"content-type": outgoing.content_type, _TOPIC_HEADER: message.topic}
        try:
            on_delivery = partial(self._on_delivery, report)
            self._producer.produce(
                self._broker._topic, outgoing.body, message.key, headers=headers, on_delivery=on_delivery
            )
            error = await report
        except KafkaException as refusal:
            error = refusal.args[0]
        if error is not None:
            self._closing |= error.fatal() or error.code() == KafkaError._FATAL
            raise (MessageRefused if error.code() in _FAULTS_OF_THE_MESSAGE else BrokerUnavailable)(error.str())

    async def close(self) -> None:
        self._closing = True
        self._threads.close()
        if self._reporting is not None:
            await self._reporting

    def _report(self) -> None:
        try:
            while not self._closing and not self._loop.is_closed():
                self._producer.poll(0.1)
        finally:
            self._closing = True
            self._producer.purge()
            self._producer.flush(0.5)

    def _on_delivery(self, report: asyncio.Future[KafkaError | None], error: KafkaError | None, _: object) -> None:
        def tell() -> None:
            if not report.done():
                report.set_result(error)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(tell)


class _RecordPosition(NamedTuple):
    """Where a record is. The offset alone is not enough, since a topic that is made again counts from 0."""

    offset: int
    time: int
    topic_id: str

    def __str__(self) -> str:
        return f"{self.offset}/{self.time}/{self.topic_id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        offset, time, topic_id = text.split("/", 2)
        return cls(int(offset), int(time), topic_id)


class _Receiver(BaseReceiver):
    """It assigns itself every partition. Workers take turns already, and a rebalance would wait out a dead member."""

    def __init__(self, broker: Kafka, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> None:
        super().__init__(broker._address, topics, group)
        self._positions = positions
        self._broker, self._topic, self._threads = broker, broker._topic, Threads("kafka")
        self._lock = threading.Lock()
        self._consumer: Any = None
        self._topic_id = ""
        self._closed = False
        self._assigned: set[int] = set()
        self._behind: set[int] = set()
        self._checked_at = self._recommit_at = 0.0

    async def _open(self) -> None:
        await self._call(self._connect)

    async def _take(self, limit: int) -> Sequence[Incoming]:
        return await self._call(partial(self._poll, limit))

    async def _settle(self, taken: Sequence[Incoming]) -> None:
        await self._call(partial(self._commit, dict(incoming.receipt for incoming in taken)))

    async def _close(self) -> None:
        self._closed = True
        closing = self._call(lambda: self._consumer is None or self._consumer.close())
        self._threads.close()
        await closing

    def _wants(self, incoming: Incoming) -> bool:
        return incoming.topic == self._topic or self.listens_to(incoming.topic)

    def _call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """A cancelled call runs on in its thread, and the consumer must not be closed under it."""

        def alone() -> T:
            with self._lock:
                return function()

        return self._threads.run(alone)

    def _connect(self) -> None:
        self._broker._make_topic()
        self._topic_id = self._broker._topic_id()
        if not self._closed:
            self._consumer = self._new_consumer()
            self._check_partitions()

    def _new_consumer(self) -> Any:
        return Consumer({**self._broker._settings(_CONSUMER), **_CONSUMER_FIXED, "group.id": self.group})

    def _check_partitions(self) -> None:
        """Finds new partitions. It also fails if the cluster has gone or hangs, which polling would never show."""
        topic = self._consumer.list_topics(self._topic, timeout=_REQUEST_SECONDS).topics[self._topic]
        if topic.error is not None:
            raise KafkaException(topic.error)
        new = topic.partitions.keys() - self._assigned
        if new or clock.real_now() > self._recommit_at:
            self._restore_offsets(self._assigned | new)
        if new:
            self._consumer.incremental_assign([TopicPartition(self._topic, number) for number in new])
            self._assigned |= new
            self._behind |= new
        self._checked_at = clock.real_now()

    def _restore_offsets(self, partitions: set[int]) -> None:
        """Commit each offset again so that it does not expire. If one has expired, take it from our database."""
        asked = [TopicPartition(self._topic, number) for number in partitions]
        last_offsets, behind = {}, {}
        for each in self._consumer.committed(asked, timeout=_REQUEST_SECONDS):
            if each.error is not None:
                raise KafkaException(each.error)
            if each.offset > 0:
                last_offsets[each.partition] = each.offset - 1
            stored = self._positions.get(f"{self._topic}/{each.partition}")
            if stored and (place := _RecordPosition.parse(stored)).offset >= each.offset:
                behind[each.partition] = place
        if last_offsets := last_offsets | self._still_in_topic(behind):
            self._commit(last_offsets)
        self._recommit_at = clock.real_now() + _RECOMMIT_SECONDS

    def _still_in_topic(self, places: Mapping[int, _RecordPosition]) -> dict[int, int]:
        """The offset of each place that is in this topic, and not in an earlier one of the same name."""
        found: dict[int, int] = {}
        if not places:
            return found
        unchecked, give_up = set(places), clock.real_now() + _REQUEST_SECONDS
        with contextlib.closing(self._new_consumer()) as reader:
            asked = {number: TopicPartition(self._topic, number, place.offset) for number, place in places.items()}
            reader.assign(list(asked.values()))
            while unchecked:
                if (record := reader.poll(max(0.0, give_up - clock.real_now()))) is None:
                    raise BrokerUnavailable("the last record that was taken in could not be checked in time")
                if (error := record.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if (number := record.partition()) in unchecked:
                    unchecked.remove(number)
                    reader.pause([asked[number]])
                    if self._confirms(record, places[number]):
                        found[number] = places[number].offset
        return found

    def _confirms(self, record: Any, place: _RecordPosition) -> bool:
        """`record` is the first that a read from the place gives, or the mark of the partition's end."""
        if record.offset() > place.offset:  # compaction or retention has removed ours
            return place.topic_id == self._topic_id != ""
        return record.error() is None and (record.offset(), record.timestamp()[1]) == (place.offset, place.time)

    def _poll(self, limit: int) -> list[Incoming]:
        if clock.real_now() - self._checked_at > _REQUEST_SECONDS:
            self._check_partitions()
        began = clock.real_now()
        batch: list[Incoming] = []
        while len(batch) < limit and not self._closed:
            record = self._consumer.poll(0 if batch else 0.1)
            if record is None:
                # An empty batch must mean that all is read, so wait longer for a partition that is still fetching.
                if batch or clock.real_now() - began > (_REQUEST_SECONDS if self._behind else WAIT_SECONDS):
                    break
            elif (error := record.error()) is None:
                batch.append(self._incoming(record))
                self._behind.add(record.partition())
            elif error.code() == KafkaError._PARTITION_EOF:
                self._behind.discard(record.partition())
            else:
                raise KafkaException(error)
        return batch

    def _commit(self, last_offsets: Mapping[int, int]) -> None:
        offsets = [TopicPartition(self._topic, number, last + 1) for number, last in last_offsets.items()]
        for result in self._consumer.commit(offsets=offsets, asynchronous=False):
            if result.error is not None:
                raise KafkaException(result.error)

    def _incoming(self, record: Any) -> Incoming:
        try:
            headers = {name: as_text(value) for name, value in record.headers() or ()}
        except (UnicodeDecodeError, SystemError):  # the client cannot show a header whose name is not UTF-8
            headers = {}
        receipt = record.partition(), record.offset()
        log = f"{self._topic}/{record.partition()}"
        place = _RecordPosition(record.offset(), record.timestamp()[1], self._topic_id)
        key = as_text(record.key())
        if len(key) > MAX_NAME_LENGTH or not key.isprintable():  # unfit to store, but it still orders messages
            key = hashlib.sha256(record.key()).hexdigest()
        topic = headers.pop(_TOPIC_HEADER, None) or self._topic
        body, id, position = record.value() or b"", f"{log}/{place.offset}/{place.time}", (log, str(place))
        return Incoming(topic, body, id, key or None, headers.get("content-type"), headers, receipt, position)
