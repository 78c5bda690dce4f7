"""NATS JetStream: one stream for all the topics, and a durable consumer for each service that listens."""

import asyncio
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from seawall._util import validation
from seawall._util.extras import needs_extra
from seawall._util.version_checks import require
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, Incoming, MessageRefused, Outgoing, Receiver
from seawall.durable.brokers._receiving import WAIT_SECONDS, BaseReceiver, as_text
from seawall.durable.brokers._sending import CONNECT_SECONDS, Adapter, BaseProducer, logger, trim_regularly

with needs_extra("nats"):
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.errors import NoServersError
    from nats.js import api
    from nats.js.errors import APIError, BadRequestError, NoStreamResponseError, NotFoundError

# The one private name of nats-py that we rely on. `_TolerantClient` overrides it.
require("nats-py", Client, "_build_message")

_OURS = "Made by Seawall, which deletes the old messages that every consumer has acknowledged."
_WORD = r"[^\s.*>]+"
_SUBJECT = re.compile(rf"(?!\$){_WORD}(\.{_WORD})*")
_HEADER_BYTES = 512
_CONFIRM_SECONDS = 60
_ACK_WAIT_SECONDS = 5
_REPLICAS_IN_A_CLUSTER = 3
_NOT_A_CLUSTER = 10074  # JetStream's code for more than one replica on a single server
# The worker does the reconnecting. With no buffer limit the client never blocks in a call that ignores cancellation.
_CLIENT = {"allow_reconnect": False, "pending_size": 0, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}


class NATS(Adapter):
    """A message's subject is `prefix` and its topic; the prefix defaults to the stream's name and a dot.

    A stream that exists is used as it is. From one made here, a message is deleted once every consumer has
    acknowledged it and it is older than `keep`; never, with None. It has three `replicas` in a cluster, unless told
    otherwise. `options` go to `nats.connect`.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        stream: str = "seawall",
        prefix: str | None = None,
        replicas: int | None = None,
        keep: validation.Duration | None = timedelta(days=1),
        **options: Any,
    ) -> None:
        super().__init__(Address.of(url, ["nats", "tls", "ws", "wss"]))
        self._stream, self._prefix = stream, f"{stream}." if prefix is None else prefix
        if not re.fullmatch(r"[^\s.*>/\\]+", stream):
            raise ValueError(f"stream must be a name without spaces or any of . * > / \\, not {stream!r}")
        if not re.fullmatch(rf"({_WORD}\.)*", self._prefix):
            raise ValueError(f"prefix must be empty, or words that each end with a dot, not {prefix!r}")
        self._replicas = None if replicas is None else validation.count("replicas", replicas)
        self._keep = None if keep is None else validation.seconds("keep", keep, allow_zero=True)
        self._servers, self._options = [url] if isinstance(url, str) else list(url), options

    async def subscribe(self, topics: Sequence[str], group: str) -> Receiver:
        return await self.resume(topics, group, {})

    async def resume(self, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> Receiver:
        return await _Receiver(self, topics, group, positions).started()

    def _producer(self) -> BaseProducer:
        return _Producer(self)

    async def _connect(self, client: Client, **callbacks: Any) -> Any:
        """Returns the stream's info."""
        causes: list[Exception] = []

        async def remember(error: Exception) -> None:
            causes[:] = [error]
            if client.is_connected:  # such as a missing permission, which the sender sees only as silence
                logger.warning("%s", self._address.explain(error))

        try:
            options = {"ping_interval": 5, "error_cb": remember, **self._options, **_CLIENT, **callbacks}
            await client.connect(self._servers, **options)
        except NoServersError as error:
            raise causes[0] if causes else error from None
        with contextlib.suppress(NotFoundError):
            return await client.jetstream().stream_info(self._stream)
        if not self._prefix:
            raise BrokerUnavailable(f"there is no stream {self._stream!r}, and one is made only for a prefix")
        try:
            return await self._make_stream(client, self._replicas or _REPLICAS_IN_A_CLUSTER)
        except APIError as error:
            if self._replicas or error.err_code != _NOT_A_CLUSTER:
                raise
        return await self._make_stream(client, 1)

    async def _make_stream(self, client: Client, replicas: int) -> Any:
        # No limits: each would drop messages that are yet to be read. So would interest retention, with no consumer.
        return await client.jetstream().add_stream(
            name=self._stream,
            description=_OURS,
            subjects=[self._prefix + ">"],
            storage=api.StorageType.FILE,
            discard=api.DiscardPolicy.NEW,
            num_replicas=replicas,
        )


class _Producer(BaseProducer):
    def __init__(self, broker: NATS) -> None:
        self._broker, self._stream, self._client = broker, broker._stream, Client()
        self._jetstream: Any = self._client.jetstream()
        self._waits: set[asyncio.Timeout] = set()
        self._trimming: asyncio.Task[None] | None = None
        self._stream_is_gone = False

    @property
    def usable(self) -> bool:
        return self._client.is_connected and not self._stream_is_gone

    async def open(self) -> None:
        stream = await self._broker._connect(self._client, closed_cb=self._end_waits)
        if stream.config.description == _OURS:
            self._trimming = asyncio.create_task(trim_regularly(self._trim, self._broker._keep, self._broker._address))

    async def send(self, outgoing: Outgoing) -> None:
        subject = self._broker._prefix + outgoing.message.topic
        if not _SUBJECT.fullmatch(subject):
            raise MessageRefused(f"{subject!r} is no subject: it has a space, a wildcard, an empty word or a leading $")
        # The client leaves the headers out of its own check, and the server hangs up on everyone over the limit.
        if len(outgoing.body) + _HEADER_BYTES > self._client.max_payload:
            raise MessageRefused(
                f"{len(outgoing.body)} bytes and headers are over {self._client.max_payload}, the limit"
            )
        headers = {"Nats-Msg-Id": outgoing.transport_id, "Content-Type": outgoing.content_type}
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    await self._jetstream.publish(subject, outgoing.body, _CONFIRM_SECONDS, self._stream, headers)
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise BrokerUnavailable("the connection was lost, or no confirmation came") from None
        except BadRequestError as error:
            raise MessageRefused(error.description) from None
        except NoStreamResponseError:
            await self._refuse_if_unbound(subject)
            raise

    async def close(self) -> None:
        if self._trimming is not None:
            self._trimming.cancel()
        await self._end_waits()
        await self._client.close()

    async def _end_waits(self) -> None:
        """The client would leave them waiting for a confirmation that cannot come."""
        while self._waits:
            self._waits.pop().reschedule(0)

    async def _refuse_if_unbound(self, subject: str) -> None:
        """Silence may also mean that the stream is electing a leader, or was deleted."""
        try:
            await self._jetstream.stream_info(self._stream)
        except NotFoundError:
            self._stream_is_gone = True
            return
        try:
            await self._jetstream.find_stream_name_by_subject(subject)
        except NotFoundError:
            raise MessageRefused(f"no stream takes the subject {subject!r}") from None

    async def _trim(self, keep: float) -> None:
        if not self.usable:
            return
        consumers = await self._jetstream.consumers_info(self._stream)
        state = (await self._jetstream.stream_info(self._stream)).state
        read_by_all = min((consumer.ack_floor.stream_seq for consumer in consumers), default=0)
        if read_by_all < max(state.first_seq, 1) or len(consumers) < state.consumer_count:
            return
        # Only a consumer can turn a time into a sequence number.
        probe = await self._jetstream.add_consumer(
            self._stream,
            deliver_policy=api.DeliverPolicy.BY_START_TIME,
            opt_start_time=(datetime.now(UTC) - timedelta(seconds=keep)).isoformat(),  # Older releases need text.
            inactive_threshold=_ACK_WAIT_SECONDS,
        )
        await self._jetstream.delete_consumer(self._stream, probe.name)
        # Never 1, which some servers take to mean everything.
        if (first_kept := min(read_by_all, probe.delivered.stream_seq) + 1) > max(state.first_seq, 1):
            await self._jetstream.purge_stream(self._stream, seq=first_kept)


class _TolerantClient(Client):
    """The client stops reading at a subject that is not UTF-8, and again at each redelivery of that message."""

    def _build_message(self, sid: int, subject: bytes, *rest: Any, **named: Any) -> Any:
        return super()._build_message(sid, subject.decode(errors="replace").encode(), *rest, **named)


class _Receiver(BaseReceiver):
    """JetStream redelivers only after a wait, and sends newer messages meanwhile. So this goes by sequence number:
    what the consumer has handed to somebody else is read from the stream itself, and what comes twice is passed over.
    """

    def __init__(self, broker: NATS, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> None:
        super().__init__(broker._address, topics, group)
        self._positions = positions
        self._broker, self._stream, self._client = broker, broker._stream, _TolerantClient()
        self._jetstream: Any = self._client.jetstream()
        self._name = group.replace(".", "~").replace("/", "+")
        self._pulled: dict[int, Msg] = {}
        self._next = 1
        self._handed_out = 0

    async def _open(self) -> None:
        stream = await self._broker._connect(self._client)
        # A stream that is made again counts from 1 again, and its messages must not pass for copies.
        self._origin = f"{self._stream}/{await self._created():%Y%m%dT%H%M%S.%f}"
        try:
            consumer = await self._jetstream.consumer_info(self._stream, self._name)
        except NotFoundError:
            settings = {"ack_policy": api.AckPolicy.ALL, "ack_wait": _ACK_WAIT_SECONDS, "max_ack_pending": -1}
            origin, _, last = self._positions.get(self._stream, "").rpartition("/")
            if origin == self._origin and int(last) <= stream.state.last_seq:
                settings |= {"deliver_policy": api.DeliverPolicy.BY_START_SEQUENCE, "opt_start_seq": int(last) + 1}
            consumer = await self._jetstream.add_consumer(self._stream, durable_name=self._name, **settings)
        config = consumer.config
        if config.ack_policy != api.AckPolicy.ALL or config.filter_subject or config.filter_subjects:
            raise BrokerUnavailable(f"the consumer {self._name!r} was made for another use: choose another group")
        if (config.max_deliver or 0) > 0:
            raise BrokerUnavailable(f"the consumer {self._name!r} would drop messages: set its max_deliver to -1")
        self._next = max(consumer.ack_floor.stream_seq + 1, stream.state.first_seq, config.opt_start_seq or 1)
        self._handed_out = consumer.delivered.stream_seq
        self._subscription = await self._jetstream.pull_subscribe_bind(self._name, self._stream)

    async def _created(self) -> datetime:
        """When the stream was made. Older releases of nats-py leave that out of its info."""
        reply = await self._client.request(f"{api.DEFAULT_PREFIX}.STREAM.INFO.{self._stream}", timeout=CONNECT_SECONDS)
        return datetime.fromisoformat(json.loads(reply.data)["created"]).astimezone(UTC)

    async def _take(self, limit: int) -> Sequence[Incoming]:
        batch: list[Incoming] = []
        while not batch:
            if self._next > self._handed_out and not await self._pull(limit):
                break
            while self._next <= self._handed_out and len(batch) < limit:
                batch += await self._take_next()
            if not batch:
                await self._settle(())
        return batch

    async def _pull(self, limit: int) -> bool:
        """Whether there is anything to look at."""
        messages: list[Msg] = []
        with contextlib.suppress(TimeoutError):
            # A larger fetch would wait until it is full.
            messages += await self._subscription.fetch(1, WAIT_SECONDS)
            if more := min(limit - 1, messages[0].metadata.num_pending):
                messages += await self._subscription.fetch(more, WAIT_SECONDS)
        self._pulled.update({message.metadata.sequence.stream: message for message in messages})
        if messages:
            self._handed_out = max(self._handed_out, *self._pulled)
            return True
        # This also fails if the server has gone or hangs.
        consumer = await self._jetstream.consumer_info(self._stream, self._name)
        self._handed_out = int(consumer.delivered.stream_seq)
        return self._next <= self._handed_out

    async def _take_next(self) -> list[Incoming]:
        message: Any = self._pulled.get(number := self._next)
        if message is None:
            try:
                message = await self._jetstream.get_msg(self._stream, number, subject=">", next=True)
            except NotFoundError:  # the rest has been deleted
                self._next = self._handed_out + 1
                return []
            number = message.seq
        self._next = number + 1
        headers = {name: as_text(value) for name, value in (message.headers or {}).items()}
        said = {name.lower(): value for name, value in headers.items()}
        topic, id = message.subject.removeprefix(self._broker._prefix), said.get("nats-msg-id")
        place, body = f"{self._origin}/{number}", message.data or b""
        content_type = said.get("content-type")
        return [Incoming(topic, body, id or place, None, content_type, headers, position=(self._stream, place))]

    async def _settle(self, taken: Sequence[Incoming]) -> None:
        # One acknowledgement covers all before it. What was read from the stream has no receipt of its own: a later
        # message's covers it, or else that of its own redelivery.
        if done := [self._pulled.pop(number) for number in sorted(self._pulled) if number < self._next]:
            await done[-1].ack_sync(_ACK_WAIT_SECONDS)

    async def _close(self) -> None:
        await self._client.close()
