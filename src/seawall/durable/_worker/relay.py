"""Sends a subscription's messages to a broker: many keys at once, one key in order, and no transaction held."""

import asyncio
from collections.abc import Sequence
from typing import Any

from seawall._calls.cancel_scope import CancelScope
from seawall._calls.errors import Rejected
from seawall._util import clock
from seawall.durable._db.schema import ROUTE
from seawall.durable._db.sql import BATCH, Row
from seawall.durable._message import Message
from seawall.durable._queue import failure_history
from seawall.durable._queue.consumer import Consumer, Job, Outage, Postpone, RunnerResources
from seawall.durable._queue.rows import digest
from seawall.durable.brokers._contract import Outgoing, Sender


class BrokerRoute(Consumer):
    kind = ROUTE
    handles = False
    run_length = BATCH

    def __init__(self, broker: Sender, name: str, topics: Sequence[str], **settings: Any) -> None:
        super().__init__(name, topics, **settings)
        self.broker = broker
        # A send that waits for a connection spends its timeout there, and is then cut off halfway and repeated.
        self.concurrency = min(self.concurrency, getattr(broker, "max_in_flight", None) or self.concurrency)

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        transport_id = digest(job.stored.first_name, message.source, message.topic, message.id, str(row[2]))[:32]
        outgoing = Outgoing.of(message, transport_id)
        cancel_scope = CancelScope(clock.now() + self.timeout)  # a quarter of the cost of `asyncio.timeout`
        cancel_scope.arm()
        try:
            try:
                await self.broker.send(outgoing)
            finally:
                cancel_scope.disarm()
        except (OSError, Rejected, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if cancelled and cancel_scope.cancelled_by_others:
                raise
            if cancel_scope.expired:
                reason = f"no confirmation within {self.timeout:g} s"
            else:
                # Some clients cancel the pending confirms of a connection that they have lost.
                reason = "the broker's client cancelled the send" if cancelled else failure_history.summarize(error)
            # A sender of the application's may call many tenants, of which only this one's circuit is open.
            kind = Postpone if isinstance(error, Rejected) else Outage
            raise kind(reason, getattr(error, "retry_after", None)) from error

    async def close(self) -> None:
        await self.broker.close()
