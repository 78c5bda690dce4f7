"""Takes messages in from a broker: written to the queue first, acknowledged after.

Workers take turns to listen, since two consumers of one queue would write a key's messages out of order. Handlers still
run on every worker.

A broker cannot be trusted to remember for us. A RabbitMQ quorum queue drops a message after 20 deliveries, so while the
database refuses writes the listener keeps its batch and does not subscribe again. Kafka, NATS and Redis can forget a
group and deliver their history again, so the position of the last message is stored with each batch.
"""

import asyncio
import base64
import contextlib
import json
import os
import random
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util import clock, events
from seawall.durable._db import own_source
from seawall.durable._db.causes import error_columns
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
    broker_positions,
    queue,
)
from seawall.durable._db.sql import BATCH_BYTES, Now, to_milliseconds, within
from seawall.durable._message import MAX_NAME_LENGTH, UNNAMED_SOURCE, InvalidMessage, Message
from seawall.durable._queue import failure_history, leases, subscriptions
from seawall.durable._queue.consumer import LostLease
from seawall.durable._queue.dispatch import NOBODY_SUBSCRIBES
from seawall.durable._queue.retries import DRAIN_WAIT_SECONDS
from seawall.durable._queue.rows import columns_of, ordering_key_for
from seawall.durable._queue.subscriptions import Subscription
from seawall.durable._worker.registry import Listener, save_subscriptions
from seawall.durable._worker.threads import Threads
from seawall.durable.brokers._contract import Incoming, Receiver, ResumableSource
from seawall.durable.events import DeadLettered, WorkerTrouble

# Both fit MariaDB's default packet of 16 MiB, the first when escaped and the second in base64.
MAX_INCOMING_BYTES = 4 * 1024 * 1024
MAX_UNREADABLE_BYTES = 8 * 1024 * 1024

_BATCH = 100
_BROKER_SECONDS = 15
_TRIAL_WRITE_BYTES = 64 * 1024
_RECONNECT = Retry(base=0.1, cap=5.0)

# The row of a message, or that of a stand-in that keeps the bytes of one that cannot be read, and the reason.
_Read = tuple[dict[str, Any], str | None]


class BrokerIngest:
    """One listener at work in one worker."""

    def __init__(self, listener: Listener, database: Database, wake: Callable[[], None]) -> None:
        # Whether the broker had nothing when last asked, or another worker is the one that asks.
        self.idle = False
        # Cancelling is not enough: Python 3.11's `wait_for`, which the brokers' clients use, can swallow that.
        self.stopping = False
        self._listener, self._database, self._wake = listener, database, wake
        self._threads = Threads("ingest")
        self._holder = uuid.uuid4().hex
        self._renewed = 0.0
        self._failures = 0
        # When the first and the last of the broker's failures in a row happened.
        self._outage: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return self._listener.group

    @property
    def has_stalled(self) -> bool:
        """Whether the broker has been failing for so long that `drain()` should give up on it."""
        return self._outage is not None and self._outage[1] - self._outage[0] > DRAIN_WAIT_SECONDS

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
                    self._report(error)
                    if not isinstance(error, sa.exc.SQLAlchemyError):
                        now = clock.real_now()
                        self._outage = self._outage[0] if self._outage else now, now
                    await self._give_up_turn()  # another worker may be able to reach the broker
                    await asyncio.sleep(_RECONNECT.backoff(self._failures, random.random()))
        finally:
            await self._give_up_turn()
            self._threads.close()

    def _report(self, error: Exception) -> None:
        self.idle = False
        self._failures += 1
        events.emit(WorkerTrouble(f"listening as {self._listener.group}", failure_history.summarize(error)))

    async def _listen(self) -> None:
        """A receiver skips other topics for good, so the topics are stored: workers with older code take them too."""
        self.idle = False
        ours = Subscription(self._listener.turn, LISTENER, self._listener.topics)
        stored = (await self._database.call(self._threads, "read", subscriptions.load)).get(ours.name, ours)
        topics = tuple(dict.fromkeys([*ours.patterns, *stored.patterns]))
        await self._database.call(self._threads, "shared", self._check_room)
        positions = await self._database.call(self._threads, "read", self._read_positions)
        broker, group = self._listener.broker, self._listener.group
        try:
            async with asyncio.timeout(_BROKER_SECONDS):
                if isinstance(broker, ResumableSource):
                    receiver = await broker.resume(topics, group, positions)
                else:
                    receiver = await broker.subscribe(topics, group)
        except ValueError as error:
            raise _WrongSetting(error) from error
        try:
            # The topics are saved only once the broker has accepted them, or a bad one would stop every worker.
            await save_subscriptions(self._database, self._threads, [ours])
            while not self.stopping:
                await self._take_batch(receiver)
                self._failures = 0
        finally:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(receiver.close(), 5)

    async def _take_batch(self, receiver: Receiver) -> None:
        if clock.real_now() - self._renewed > self._database.lease / 3 and not await self._lease(leases.keep_turn):
            raise LostLease
        async with asyncio.timeout(_BROKER_SECONDS):
            batch = await receiver.receive(_BATCH)
        self.idle, self._outage = not batch, None
        if batch:
            await self._store(batch)
            async with asyncio.timeout(_BROKER_SECONDS):
                await receiver.acknowledge(batch)

    async def _store(self, batch: Sequence[Incoming]) -> None:
        """Messages are parsed outside the transaction, because parsing can take seconds."""
        while batch:
            part = within(BATCH_BYTES, batch, size=lambda incoming: len(incoming.body))
            read = await self._threads.run(partial(_read_all, part))
            positions = dict(incoming.position for incoming in part if incoming.position is not None)
            for event in await self._keep_trying(partial(self._write, read, positions)):
                events.emit(event)
            self._wake()
            batch = batch[len(part) :]

    async def _keep_trying(self, write: Callable[[sa.Connection], list[DeadLettered]]) -> list[DeadLettered]:
        """Try the write until it works, for as long as this worker can renew its turn."""
        while True:
            try:
                return await self._database.call(self._threads, "shared", write)
            except (sa.exc.SQLAlchemyError, OSError) as error:
                if self.stopping or clock.real_now() - self._renewed > self._database.lease:
                    raise
                self._report(error)
            await asyncio.sleep(min(_RECONNECT.backoff(self._failures, random.random()), self._database.lease / 3))
            with contextlib.suppress(sa.exc.SQLAlchemyError, OSError):
                if not await self._lease(leases.keep_turn):
                    raise LostLease

    def _check_room(self, connection: sa.Connection) -> None:
        """Raises if the database is full. Each subscription would then use up a delivery of the waiting messages."""
        self._write_positions(connection, {"": os.urandom(_TRIAL_WRITE_BYTES // 2).hex()})
        self._delete_positions(connection, [""])

    def _read_positions(self, connection: sa.Connection) -> dict[str, str]:
        ours = sa.select(broker_positions).where(broker_positions.c.listener == self._listener.turn)
        return {row.log: row.position for row in connection.execute(ours)}

    def _write_positions(self, connection: sa.Connection, positions: Mapping[str, str]) -> None:
        self._delete_positions(connection, list(positions))
        rows = [{"listener": self._listener.turn, "log": log, "position": place} for log, place in positions.items()]
        connection.execute(sa.insert(broker_positions), rows)

    def _delete_positions(self, connection: sa.Connection, logs: Sequence[str]) -> None:
        columns = broker_positions.c
        connection.execute(
            broker_positions.delete().where(columns.listener == self._listener.turn, columns.log.in_(logs))
        )

    def _write(
        self, read: Sequence[_Read], positions: Mapping[str, str], connection: sa.Connection
    ) -> list[DeadLettered]:
        if not leases.keep_turn(connection, self._listener.turn, self._holder, self._database.lease):
            raise LostLease
        now = connection.scalars(sa.select(Now())).one()
        # Never to a route, or a service that sends and listens on one topic would pass its messages round for ever.
        handlers = [each for each in subscriptions.load(connection).values() if each.kind == HANDLER]
        alive = {"queued_at": now, "due_at": AT_ONCE, "state": READY, "dead_at": None, "errors": None}
        alive |= {"last_error": None, "cause": None}
        rows: list[dict[str, Any]] = []
        dead: Counter[tuple[str, str, str]] = Counter()
        ours = own_source.read(connection)
        for columns, fault in read:
            # Our own message joins its first copy, whose ordering key was chosen before it had that source.
            if columns["source"] == ours:
                columns["ordering_key"] = ordering_key_for(UNNAMED_SOURCE, columns["id"], columns["message_key"])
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
            rows.append({**columns, **alive, **death, **error_columns(error), "subscription": name})
            dead[name, columns["topic"], error] += 1
        connection.execute(sa.insert(queue), rows)
        if positions:
            self._write_positions(connection, positions)
        return [DeadLettered(*what, count) for what, count in dead.items()]

    async def _lease(self, act: Callable[[sa.Connection, str, str, float], bool], seconds: float | None = None) -> bool:
        began, seconds = clock.real_now(), self._database.lease if seconds is None else seconds
        held = await self._database.call(
            self._threads, "shared", lambda connection: act(connection, self._listener.turn, self._holder, seconds)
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
