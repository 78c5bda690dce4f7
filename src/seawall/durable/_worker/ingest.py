"""Takes messages in from a broker: written to the queue first, acknowledged after.

Workers take turns to listen, since two consumers of one queue would write a key's messages out of order. Handlers still
run on every worker.
"""

import asyncio
import base64
import contextlib
import json
import random
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util import events
from seawall.durable._db import own_source
from seawall.durable._db.database import Database
from seawall.durable._db.schema import (
    AT_ONCE,
    DEAD,
    HANDLER,
    LISTENER,
    NOT_DUE,
    READY,
    UNCLAIMED_INCOMING,
    UNREADABLE,
    queue,
)
from seawall.durable._db.sql import BATCH_BYTES, Now, to_milliseconds, within
from seawall.durable._message import MAX_NAME_LENGTH, UNNAMED_SOURCE, InvalidMessage, Message
from seawall.durable._queue import failure_history, leases, subscriptions
from seawall.durable._queue.consumer import LostLease
from seawall.durable._queue.dispatch import NOBODY_SUBSCRIBES
from seawall.durable._queue.rows import columns_of, digest, lane_for
from seawall.durable._queue.subscriptions import Subscription
from seawall.durable._worker.threads import Threads
from seawall.durable.brokers._contract import Incoming, Receiver, Source
from seawall.durable.events import DeadLettered, WorkerTrouble

# Both fit MariaDB's default packet of 16 MiB, the first when escaped and the second in base64.
MAX_INCOMING_BYTES = 4 * 1024 * 1024
MAX_UNREADABLE_BYTES = 8 * 1024 * 1024

_BATCH = 100
_BROKER_SECONDS = 15
_RECONNECT = Retry(base=0.1, cap=5.0)

# The row of a message, or that of a stand-in that keeps the bytes of one that cannot be read, and the reason.
_Read = tuple[dict[str, Any], str | None]


@dataclass(frozen=True)
class Listener:
    broker: Source
    topics: tuple[str, ...]
    group: str

    @property
    def turn(self) -> str:
        """The name of its lease, and of its stored topics."""
        return f"listen:{self.group[:80]}:{digest(type(self.broker).__name__, self.group)[:8]}"


class BrokerIngest:
    """One listener at work in one worker."""

    def __init__(self, listener: Listener, database: Database, wake: Callable[[], None]) -> None:
        # Whether the broker had nothing when last asked, or another worker is the one that asks.
        self.idle = False
        # Cancelling is not enough: Python 3.11's `wait_for`, which the brokers' clients use, can swallow that.
        self.stopping = False
        self._listener, self._database, self._wake = listener, database, wake
        self._threads = Threads("intake")
        self._holder = uuid.uuid4().hex
        self._renewed = 0.0
        self._failures = 0

    async def run(self) -> None:
        """Until stopped. A `ValueError` from `subscribe` is a wrong setting, and ends the worker."""
        try:
            while not self.stopping:
                try:
                    if await self._lease(leases.take_turn):
                        await self._listen()
                    self.idle = True
                    await asyncio.sleep(min(1.0, self._database.lease / 3))
                except _WrongSetting as error:
                    raise ValueError(f"cannot listen as {self._listener.group!r}: {error}") from error.__cause__
                except LostLease:
                    continue
                except Exception as error:
                    self.idle = False
                    self._failures += 1
                    events.emit(WorkerTrouble(f"listening as {self._listener.group}", failure_history.summarize(error)))
                    await self._give_up_turn()  # another worker may be able to reach the broker
                    await asyncio.sleep(_RECONNECT.backoff(self._failures, random.random()))
        finally:
            await self._give_up_turn()
            self._threads.close()

    async def _listen(self) -> None:
        """A receiver passes over other topics for good. So topics are stored, and an older worker takes the new too."""
        self.idle = False
        ours = Subscription(self._listener.turn, LISTENER, self._listener.topics)
        stored = (await self._database.call(self._threads, "read", subscriptions.load)).get(ours.name, ours)
        topics = tuple(dict.fromkeys([*ours.patterns, *stored.patterns]))
        try:
            async with asyncio.timeout(_BROKER_SECONDS):
                receiver = await self._listener.broker.subscribe(topics, self._listener.group)
        except ValueError as error:
            raise _WrongSetting(error) from error
        try:
            # Only now, or a topic that the broker refuses would stop every worker.
            await self._database.call(self._threads, "write", partial(subscriptions.save, wanted=[ours]))
            while not self.stopping:
                await self._take_batch(receiver)
                self._failures = 0
        finally:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(receiver.close(), 5)

    async def _take_batch(self, receiver: Receiver) -> None:
        if time.monotonic() - self._renewed > self._database.lease / 3 and not await self._lease(leases.keep_turn):
            raise LostLease
        async with asyncio.timeout(_BROKER_SECONDS):
            batch = await receiver.receive(_BATCH)
        self.idle = not batch
        if batch:
            await self._store(batch)
            async with asyncio.timeout(_BROKER_SECONDS):
                await receiver.acknowledge(batch)

    async def _store(self, batch: Sequence[Incoming]) -> None:
        """Parsing can take seconds. Inside the transaction it would hold the queue's lock, and run out of time."""
        while batch:
            part = within(BATCH_BYTES, batch, size=lambda incoming: len(incoming.body))
            read = await self._threads.run(partial(_read_all, part))
            for event in await self._database.call(self._threads, "write", partial(self._write, read)):
                events.emit(event)
            self._wake()
            batch = batch[len(part) :]

    def _write(self, read: Sequence[_Read], connection: sa.Connection) -> list[DeadLettered]:
        if not leases.keep_turn(connection, self._listener.turn, self._holder, self._database.lease):
            raise LostLease
        now = connection.scalars(sa.select(Now())).one()
        # Never to a route, or a service that sends and listens on one topic would pass its messages round for ever.
        handlers = [each for each in subscriptions.load(connection).values() if each.kind == HANDLER]
        alive = {"queued_at": now, "due_at": AT_ONCE, "state": READY, "dead_at": None, "errors": None}
        rows: list[dict[str, Any]] = []
        dead: Counter[tuple[str, str, str]] = Counter()
        ours = own_source.read(connection)
        for columns, fault in read:
            if columns["source"] == ours:  # it joins its first copy, whose lane was chosen before it had that source
                columns["lane"] = lane_for(UNNAMED_SOURCE, columns["id"], columns["message_key"])
            if takers := [each.name for each in handlers if not fault and each.takes(columns["topic"])]:
                rows += [{**columns, **alive, "subscription": name} for name in takers]
                continue
            name, error = (UNREADABLE, fault) if fault else (UNCLAIMED_INCOMING, NOBODY_SUBSCRIBES)
            death = {
                "due_at": NOT_DUE,
                "state": DEAD,
                "dead_at": now,
                "errors": failure_history.append(None, now, error),
            }
            rows.append({**columns, **alive, **death, "subscription": name})
            dead[name, columns["topic"], error] += 1
        connection.execute(sa.insert(queue), rows)
        return [DeadLettered(*what, count) for what, count in dead.items()]

    async def _lease(self, act: Callable[[sa.Connection, str, str, float], bool], seconds: float | None = None) -> bool:
        began, seconds = time.monotonic(), self._database.lease if seconds is None else seconds
        held = await self._database.call(
            self._threads, "write", lambda connection: act(connection, self._listener.turn, self._holder, seconds)
        )
        self._renewed = began if held and seconds else 0.0
        return held

    async def _give_up_turn(self) -> None:
        if self._renewed:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._lease(leases.keep_turn, 0), 2)


class _WrongSetting(Exception):
    pass


def _read_all(batch: Sequence[Incoming]) -> list[_Read]:
    return [_read(incoming) for incoming in batch]


def _read(incoming: Incoming) -> _Read:
    try:
        if len(incoming.body) > MAX_INCOMING_BYTES:
            raise InvalidMessage(f"the body has {len(incoming.body):,} bytes, and the limit is {MAX_INCOMING_BYTES:,}")
        message = incoming.decode()
        created_at = message.time and to_milliseconds(message.time)
        return {**columns_of(message, MAX_INCOMING_BYTES), "created_at": created_at}, None
    except (InvalidMessage, RecursionError) as error:
        said = {"id": incoming.id, "key": incoming.key, "content_type": incoming.content_type, **incoming.headers}
        kept = {
            "body_base64": base64.b64encode(incoming.body[:MAX_UNREADABLE_BYTES]).decode(),
            "body_bytes": len(incoming.body),
            "transport": json.dumps(said, default=repr)[: 64 * 1024],
        }
        topic = ascii(incoming.topic)[1:-1][:MAX_NAME_LENGTH] or "?"
        stand_in = Message(str(uuid.uuid4()), topic, kept, source=topic)
        return {**columns_of(stand_in, 2 * MAX_UNREADABLE_BYTES), "created_at": None}, failure_history.summarize(error)
