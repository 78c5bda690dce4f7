"""What the senders share: one connection for all concurrent sends.

It is opened once, survives a cancelled send, and is replaced when it breaks.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, Outgoing

logger = logging.getLogger("seawall.brokers")

CONNECT_SECONDS = 8
_CLOSE_SECONDS = 2
_TRIM_EVERY = 60


class BaseProducer(ABC):
    """One connection for sending."""

    @property
    def usable(self) -> bool:
        return True

    @abstractmethod
    async def open(self) -> None:
        """Connect, and make what is missing at the broker. `close` follows even if this fails."""

    @abstractmethod
    async def send(self, outgoing: Outgoing) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class Adapter(ABC):
    """The sending half of a broker."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._opening: asyncio.Task[BaseProducer] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self._address}>"

    async def send(self, outgoing: Outgoing) -> None:
        with self._address.translating_errors():
            await (await self._connected()).send(outgoing)

    async def close(self) -> None:
        opening, self._opening = self._opening, None
        if opening is not None and opening.get_loop() is asyncio.get_running_loop():
            opening.cancel()
            await asyncio.wait([opening])
            if producer := _opened(opening):
                await close_quietly(producer.close())

    @abstractmethod
    def _producer(self) -> BaseProducer: ...

    async def _connected(self) -> BaseProducer:
        # After a fork or in a new event loop, the old connection is not ours to use or to close.
        if self._opening is None or self._opening.get_loop() is not asyncio.get_running_loop():
            self._replace(None)
        elif self._opening.done():
            if (producer := _opened(self._opening)) and producer.usable:
                return producer
            self._replace(producer)
        assert self._opening is not None
        return await asyncio.shield(self._opening)

    def _replace(self, broken: BaseProducer | None) -> None:
        self._opening = asyncio.create_task(self._open(broken))
        self._opening.add_done_callback(_opened)  # its error counts as seen, even if every waiter has left

    async def _open(self, broken: BaseProducer | None) -> BaseProducer:
        if broken is not None:
            await close_quietly(broken.close())
        producer = self._producer()
        await open_or_close(producer.open(), producer.close)
        return producer


def _opened(opening: asyncio.Task[BaseProducer]) -> BaseProducer | None:
    return None if opening.cancelled() or opening.exception() else opening.result()


async def open_or_close(opening: Awaitable[None], close: Callable[[], Awaitable[None]]) -> None:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await opening
    except BaseException as error:
        await close_quietly(close())
        if isinstance(error, TimeoutError):
            raise BrokerUnavailable("no answer in time while connecting") from error
        raise


async def close_quietly(closing: Awaitable[object]) -> None:
    """A polite goodbye to a broker that is down fails, and to one that hangs never ends."""
    task = asyncio.ensure_future(closing)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task], timeout=_CLOSE_SECONDS)
    finally:
        task.cancel()


async def trim_regularly(trim: Callable[[float], Awaitable[None]], keep: float | None, address: Address) -> None:
    """Have `trim` delete what every group has read and is older than `keep` seconds, until cancelled."""
    while keep is not None:
        try:
            await trim(keep)
        except Exception as error:
            logger.warning("old messages were not trimmed from the stream at %s", address.explain(error))
        await asyncio.sleep(min(max(keep, 1), _TRIM_EVERY))
