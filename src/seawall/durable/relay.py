"""Sends a subscription's messages to a broker: many keys at once, one key in order, and no transaction held."""

import asyncio
from collections.abc import Sequence
from typing import Any

from seawall.calls import clock
from seawall.calls.errors import Rejected
from seawall.calls.timer import Alarm
from seawall.durable import errors
from seawall.durable.brokers.contract import Outgoing, Sender
from seawall.durable.consumer import Consumer, Job, Postpone, Workplace
from seawall.durable.message import Message
from seawall.durable.rows import digest
from seawall.durable.schema import ROUTE
from seawall.durable.sql import BATCH, Row


class Route(Consumer):
    kind = ROUTE
    handles = False
    run_length = BATCH

    def __init__(self, broker: Sender, name: str, topics: Sequence[str], **settings: Any) -> None:
        super().__init__(name, topics, **settings)
        self.broker = broker
        # A send that waits for a connection spends its timeout there, and is then cut off halfway and repeated.
        self.concurrency = min(self.concurrency, getattr(broker, "max_in_flight", None) or self.concurrency)

    async def deliver(self, message: Message, row: Row, job: Job, workplace: Workplace) -> None:
        transport_id = digest(self.name, message.source, message.topic, message.id, str(row[2]))[:32]
        outgoing = Outgoing.of(message, transport_id)
        alarm = Alarm(clock.now() + self.timeout)  # a quarter of the cost of `asyncio.timeout`
        alarm.arm()
        try:
            try:
                await self.broker.send(outgoing)
            finally:
                alarm.disarm()
        except (OSError, Rejected, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if cancelled and alarm.cancelled_by_others:
                raise
            if alarm.rang:
                reason = f"no confirmation within {self.timeout:g} s"
            else:
                # Some clients cancel the pending confirms of a connection that they have lost.
                reason = "the broker's client cancelled the send" if cancelled else errors.summarize(error)
            raise Postpone(reason, getattr(error, "retry_after", None)) from error

    async def close(self) -> None:
        await self.broker.close()
