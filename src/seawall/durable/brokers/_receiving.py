"""What the receivers share. Each has a connection of its own, so closing it hands back all that it holds.

Redis, NATS and Kafka keep order only within one log. So that a key's order holds across its topics, all the topics
share a log, and a receiver passes over those that its group did not ask for.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from seawall._util import clock
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import Incoming, broker_topics
from seawall.durable.brokers._sending import close_quietly, open_or_close

WAIT_SECONDS = 1
_SIFT_SECONDS = 3


class BaseReceiver(ABC):
    """One group's connection for receiving."""

    def __init__(self, address: Address, topics: Sequence[str], group: str) -> None:
        self.address, self.topics, self.group = address, broker_topics(topics), group
        self._prefixes = tuple(topic[:-1] for topic in topics if topic.endswith("*"))
        self._taken: Sequence[Incoming] = ()

    async def started(self) -> Self:
        with self.address.translating_errors():
            await open_or_close(self._open(), self._close)
        return self

    async def receive(self, limit: int) -> Sequence[Incoming]:
        give_up = clock.real_now() + _SIFT_SECONDS
        with self.address.translating_errors():
            while taken := await self._take(limit):
                self._taken = taken
                if wanted := [incoming for incoming in taken if self._wants(incoming)]:
                    return wanted
                await self._settle(taken)
                if clock.real_now() > give_up:
                    break
        return ()

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        taken, self._taken = self._taken, ()
        if batch and taken:
            with self.address.translating_errors():
                await self._settle(taken)

    async def close(self) -> None:
        await close_quietly(self._close())

    def listens_to(self, topic: str) -> bool:
        return topic in self.topics or topic.startswith(self._prefixes)

    def _wants(self, incoming: Incoming) -> bool:
        return self.listens_to(incoming.topic)

    @abstractmethod
    async def _open(self) -> None:
        """Connect, and make what is missing at the broker. `_close` follows even if this fails."""

    @abstractmethod
    async def _take(self, limit: int) -> Sequence[Incoming]:
        """The group's next messages, wanted or not; none after about `WAIT_SECONDS` without."""

    @abstractmethod
    async def _settle(self, taken: Sequence[Incoming]) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...


def as_text(value: object) -> str:
    """A name or header as another producer wrote it. Bytes that are not UTF-8 stay distinct, as escapes."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
