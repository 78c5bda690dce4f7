"""All that Seawall asks of a broker. Retries, order, timeouts, encoding and deduplication are not an adapter's job.

An adapter's constructor only keeps its settings: it is called when the application is imported, perhaps before a
fork and with no event loop. It connects on first use. A worker then uses it from one event loop and closes it; after
`close()` it connects again on the next use, which may be from another loop. Its `repr` and its errors hold no password.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from seawall.durable import _cloudevents
from seawall.durable._message import Message


class BrokerUnavailable(ConnectionError):
    """The broker is at fault, not this message: it is down, unreachable, overloaded, or refuses our login.

    It uses no attempt, so an outage of any length makes no dead letter. `retry_after` is the wait in seconds that the
    broker asked for, if any.
    """

    def __init__(self, reason: str, *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class MessageRefused(Exception):
    """The broker works, and will not take this message: no queue or stream is bound to it, or it is too large.

    It uses an attempt. When the attempts run out, the message becomes a dead letter with this reason.
    """


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message to send. Put `body` on the wire unchanged, under `message.topic`, labelled with `content_type`.

    `body` is a structured CloudEvent, which already holds the event's id, key and headers. Give `message.key` to a
    broker that partitions by key.

    `transport_id` is what a broker deduplicates on (`Nats-Msg-Id`, `Idempotency-Key`). It is printable ASCII of at most
    64 characters. It stays the same through the attempts and crashes of one delivery and changes on a replay, which the
    broker would otherwise swallow as a copy. `message.id`, on which consumers deduplicate, never changes.
    """

    message: Message
    transport_id: str
    body: bytes
    content_type: str = _cloudevents.CONTENT_TYPE

    @classmethod
    def of(cls, message: Message, transport_id: str) -> "Outgoing":
        return cls(message, transport_id, _cloudevents.encode(message))


@dataclass(frozen=True, slots=True)
class Incoming:
    """A message as the broker delivered it. An adapter never parses the body, and never drops a message it finds odd.

    `topic` is the routing key, subject, stream or topic that it came on. `id` must be the same on each redelivery and
    differ between messages: the producer's message id, or else the position (`orders/3/1041`); None if there is
    neither. `headers` are the transport's own, as text. `receipt` is whatever the adapter needs in `acknowledge`.

    `position` is for a `ResumableSource`: the name of the log that holds the message, and its place in that log.
    """

    topic: str
    body: bytes
    id: str | None = None
    key: str | None = None
    content_type: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    receipt: Any = field(default=None, compare=False, repr=False)
    position: tuple[str, str] | None = field(default=None, compare=False, repr=False)

    def decode(self) -> Message:
        """Raises `InvalidMessage` if it cannot be read."""
        return _cloudevents.decode(
            self.body, topic=self.topic, id=self.id, key=self.key, content_type=self.content_type, headers=self.headers
        )


@runtime_checkable
class Sender(Protocol):
    """What `Store.route` takes. If it has a number `max_in_flight`, a route makes no more calls than that at once."""

    async def send(self, outgoing: Outgoing) -> None:
        """Return only once the broker has confirmed that it holds the message durably. The row is then deleted.

        Hundreds of calls run at once, the first ones too: share one connection, and let their confirms overlap. Two
        messages with one key are never in flight together, so there is no order to keep. Try once. The caller cancels a
        call that takes too long; that must not harm the other calls, and a broken connection is replaced on the next.

        Raise `BrokerUnavailable` or `MessageRefused`. An `OSError`, a `TimeoutError` and a `seawall.Rejected` count as
        the first, and any other exception as the second.
        """

    async def close(self) -> None:
        """Release the connections. It may be called twice, before any use, or while the broker is down."""


class Receiver(Protocol):
    """One consumer. The caller repeats: `receive`, commit the batch to the inbox, `acknowledge` that whole batch.

    After any error or cancellation here, the caller closes the receiver, waits, and subscribes again. While the
    database refuses a batch, the caller keeps the receiver open, so `acknowledge` may come much later.
    """

    async def receive(self, limit: int) -> Sequence[Incoming]:
        """Up to `limit` messages in the broker's order, as soon as there is one; none after about a second without.

        Raise when the connection is lost, in place of returning nothing for ever.
        """

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        """Tell the broker that the last batch is safe. Nothing else may acknowledge, and nothing earlier."""

    async def close(self) -> None:
        """Stop consuming, and leave what is unacknowledged with the broker. It must work while the broker is down."""


@runtime_checkable
class Source(Protocol):
    """What `Store.listen` takes."""

    async def subscribe(self, topics: Sequence[str], group: str) -> Receiver:
        """Join the durable queue or consumer group `group`, making it and its bindings if they are missing.

        The group keeps its messages while nobody is connected. In a topic, a last word `*` stands for one or more words
        (`order.*`, or `*` alone): translate that for the broker, or raise `ValueError` if it has no such thing.

        Workers take turns, so a group has one receiver at a time, though the last one may have been killed or frozen.
        What that one left unacknowledged must come again, in order, before anything newer: a key's order rests on it.
        """

    async def close(self) -> None:
        """As `Sender.close`. Receivers are closed first."""


@runtime_checkable
class ResumableSource(Protocol):
    """A `Source` that keeps old messages, and so would deliver its history again if it forgot the group."""

    async def resume(self, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> Receiver:
        """As `subscribe`. `positions` has, for each log, the place of the last message that our database took in.

        If the broker has forgotten the group, start after that place. First check that the log is still the same one:
        a log that was made again reuses its places, and must be read from its start.
        """


def broker_topics(topics: Sequence[str]) -> tuple[str, ...]:
    """The topics, if each is one that `Source.subscribe` takes."""
    for topic in topics:
        if topic != "*" and "*" in topic.removesuffix(".*"):
            raise ValueError(f"a broker takes * only as the last word of a topic, as in 'order.*', not {topic!r}")
    return tuple(topics)
