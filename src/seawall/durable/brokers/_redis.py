"""Redis Streams: one stream for all the topics, and a consumer group for each service that listens."""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from seawall._util import clock, validation
from seawall._util.extras import needs_extra
from seawall._util.text import describe_error
from seawall.durable._message import check_name
from seawall.durable.brokers._address import Address
from seawall.durable.brokers._contract import BrokerUnavailable, Incoming, Outgoing, Receiver
from seawall.durable.brokers._receiving import WAIT_SECONDS, BaseReceiver, as_text
from seawall.durable.brokers._redis_durability import wait_until_in_file, why_forgetful
from seawall.durable.brokers._sending import CONNECT_SECONDS, Adapter, BaseProducer, trim_regularly

with needs_extra("redis"):
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import ReadOnlyError, ResponseError

# Every receiver of a group has this one name, so each inherits what the last one left unacknowledged.
_CONSUMER = "seawall"
_CHECK_SECONDS = 1


class RedisStreams(Adapter):
    """An entry is deleted once every group has acknowledged it and it is older than `keep`; never, with None.

    Nothing is sent to a server that would lose it in a crash, or may evict it. `check_durability=False` is for one that
    is made durable in another way. `options` go to `redis.asyncio.Redis.from_url`.
    """

    def __init__(
        self,
        url: str,
        *,
        stream: str = "seawall",
        keep: validation.Duration | None = timedelta(hours=1),
        check_durability: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(Address.of([url], ["redis", "rediss", "unix"]))
        self._stream = check_name("stream", stream)
        self._keep = None if keep is None else validation.seconds("keep", keep, allow_zero=True)
        self._check_durability = validation.flag("check_durability", check_durability)
        self._url, self._options = url, options

    async def subscribe(self, topics: Sequence[str], group: str) -> Receiver:
        return await self.resume(topics, group, {})

    async def resume(self, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> Receiver:
        return await _Receiver(self, topics, group, positions).started()

    def _producer(self) -> BaseProducer:
        return _Producer(self)

    def _client(self) -> Any:
        options = {"socket_timeout": CONNECT_SECONDS, "retry": Retry(NoBackoff(), 0), **self._options}
        client = Redis.from_url(self._url, **options)
        # The URL outranks keywords, and a body need not be text.
        client.connection_pool.connection_kwargs.update(decode_responses=False)
        return client


class _Producer(BaseProducer):
    """Sends are pipelined: those that arrive during one round trip go together in the next."""

    def __init__(self, broker: RedisStreams) -> None:
        self._broker, self._stream, self._client = broker, broker._stream, broker._client()
        self._waiting: dict[asyncio.Future[object], Outgoing] = {}
        self._leaving: dict[asyncio.Future[object], Outgoing] = {}
        self._wanted = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._closed = False
        self._check_at = 0.0
        self._run_id: object = None

    async def open(self) -> None:
        await self._check_durability()
        trimming = trim_regularly(self._trim, self._broker._keep, self._broker._address)
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(trimming)]

    async def send(self, outgoing: Outgoing) -> None:
        if self._closed:
            raise BrokerUnavailable("the connection was closed")
        reply = asyncio.get_running_loop().create_future()
        self._waiting[reply] = outgoing
        self._wanted.set()
        try:
            if isinstance(error := await reply, Exception):
                raise BrokerUnavailable(describe_error(error))
        finally:
            self._waiting.pop(reply, None)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for reply in self._waiting | self._leaving:
            reply.cancel()
        await self._client.connection_pool.disconnect()

    async def _write(self) -> None:
        while not self._closed:
            await self._wanted.wait()
            self._wanted.clear()
            self._leaving, self._waiting = self._waiting, {}
            try:
                await self._check_durability()
                results = await self._add(self._leaving.values())
            except Exception as error:
                results = [error] * len(self._leaving)
                self._check_at = 0.0  # The next batch may reach another server, or one that has restarted.
            for reply, result in zip(self._leaving, results, strict=True):
                if not reply.done():
                    reply.set_result(result)
            self._leaving = {}
            if any(isinstance(result, ReadOnlyError) for result in results):
                # A failover has demoted this server. Connecting again finds the new primary under the same name.
                with contextlib.suppress(Exception):
                    await self._client.connection_pool.disconnect()

    async def _add(self, batch: Iterable[Outgoing]) -> list[Any]:
        """Returns each message's entry id, or its error."""
        pipeline = self._client.pipeline(transaction=False)
        for outgoing in batch:
            fields = {"topic": outgoing.message.topic, "content-type": outgoing.content_type}
            pipeline.xadd(self._stream, {**fields, "body": outgoing.body})
        results: list[Any] = await pipeline.execute(raise_on_error=False)
        if self._broker._check_durability and not all(isinstance(result, Exception) for result in results):
            await wait_until_in_file(self._client, self._run_id)
        return results

    async def _trim(self, keep: float) -> None:
        if not await self._client.exists(self._stream) or not (groups := await self._client.xinfo_groups(self._stream)):
            return
        now, _ = await self._client.time()
        needed = [(max(0, int((now - keep) * 1000)), 0)]
        for group in groups:
            pending = await self._client.xpending(self._stream, group["name"])
            milliseconds, number = as_text(pending["min"] or group["last-delivered-id"]).split("-")
            needed.append((int(milliseconds), int(number)))
        # An approximate trim deletes less than it may, never more, and a bounded number at a time.
        while await self._client.xtrim(self._stream, minid="{}-{}".format(*min(needed)), approximate=True):
            pass

    async def _check_durability(self) -> None:
        """Checked every second, because the client may have reconnected to a server with other settings."""
        if not self._broker._check_durability or clock.real_now() < self._check_at:
            return
        try:
            info = await self._client.info()
            fault, self._run_id = why_forgetful(info), info.get("run_id")
        except ResponseError as error:
            fault = f"its settings cannot be read ({error}): allow INFO there"
        if fault:
            raise BrokerUnavailable(f"nothing is sent, because {fault}, or give check_durability=False")
        self._check_at = clock.real_now() + _CHECK_SECONDS


class _Receiver(BaseReceiver):
    def __init__(self, broker: RedisStreams, topics: Sequence[str], group: str, positions: Mapping[str, str]) -> None:
        super().__init__(broker._address, topics, group)
        self._positions = positions
        self._stream, self._client = broker._stream, broker._client()

    async def _open(self) -> None:
        # If the last entry that we stored is gone, then so are all before it, or else this is a new stream.
        last = self._positions.get(self._stream)
        start = last if last and await self._client.xrange(self._stream, last, last) else "0"
        try:
            await self._client.xgroup_create(self._stream, self.group, id=start, mkstream=True)
        except ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def _take(self, limit: int) -> Sequence[Incoming]:
        # New entries are only made pending, and every batch is read from the front of the pending list. So nothing
        # overtakes an entry that went to an earlier receiver, even to one that woke from a freeze just now.
        entries = await self._read("0", limit)
        if not entries and await self._read(">", limit, block=WAIT_SECONDS * 1000):
            entries = await self._read("0", limit)
        return [self._incoming(as_text(id), fields) for id, fields in entries]

    async def _settle(self, taken: Sequence[Incoming]) -> None:
        await self._client.xack(self._stream, self.group, *(incoming.receipt for incoming in taken))

    async def _close(self) -> None:
        await self._client.connection_pool.disconnect()

    def _wants(self, incoming: Incoming) -> bool:
        return incoming.topic == self._stream or self.listens_to(incoming.topic)

    async def _read(self, start: str, limit: int, block: int | None = None) -> list[tuple[bytes, dict[bytes, bytes]]]:
        reply = await self._client.xreadgroup(self.group, _CONSUMER, {self._stream: start}, limit, block)
        if isinstance(reply, dict):  # under an explicit protocol=3
            return [entry for [entries] in reply.values() for entry in entries]
        return [entry for _, entries in reply for entry in entries]

    def _incoming(self, id: str, fields: dict[bytes, bytes]) -> Incoming:
        body = fields.pop(b"body", None)
        said = {as_text(name): as_text(value) for name, value in fields.items()}
        topic, own_id, position = said.get("topic") or self._stream, f"{self._stream}/{id}", (self._stream, id)
        if body is None:
            # The fields are the data. An entry that was deleted while pending has none, and ends as a dead letter.
            return Incoming(topic, json.dumps(said).encode() if said else b"", own_id, receipt=id, position=position)
        said.pop("topic", None)
        key, content_type = said.pop("key", None), said.pop("content-type", None)
        return Incoming(topic, body, said.pop("id", None) or own_id, key, content_type, said, id, position)
