"""`redis.asyncio.Redis` under a dependency."""

import asyncio
from functools import partial
from typing import Any, Self

import redis.asyncio

from seawall._calls.dependency import Dependency
from seawall._util import validation
from seawall.redis._client.adapter import RedisAdapter
from seawall.redis._client.command_state import current_exchange
from seawall.redis._client.commands import name_of, wait_of
from seawall.redis._client.connections import ain_time
from seawall.redis._client.failover import adisconnect_if_demoted
from seawall.redis._client.pipelines import AsyncPipeline
from seawall.redis._client.pool_gauge import measure
from seawall.redis._client.pools import checked_url, settings_for, take_over
from seawall.redis._client.sentinels import bound_sentinels
from seawall.redis._client.time_limited import BlockingCommand


class AsyncRedis(redis.asyncio.Redis):
    """As `Redis`. Like redis-py's own, it belongs to the event loop that first uses it."""

    def __init__(self, dependency: Dependency, *, idempotent: bool = False, **settings: Any) -> None:
        self.dependency, self._idempotent = dependency, validation.flag("idempotent", idempotent)
        super().__init__(**settings_for(dependency, settings))
        self._connection_lock: asyncio.Lock | None = None
        if not dependency.settings.observe_only:
            take_over(self.connection_pool)
            bound_sentinels(self.connection_pool, dependency)
            # redis-py has such a lock too, but we could not tell that a command had timed out waiting for it.
            self._connection_lock = asyncio.Lock() if self.single_connection_client else None
        measure(self.connection_pool, dependency)

    @classmethod
    def from_url(cls, dependency: Dependency, url: str, *, idempotent: bool = False, **settings: Any) -> Self:  # type: ignore[override]
        is_single = settings.pop("single_connection_client", False)
        pool = redis.asyncio.ConnectionPool.from_url(checked_url(url), **settings_for(dependency, settings))
        return cls.from_pool(dependency, pool, idempotent=idempotent, single_connection_client=is_single)

    @classmethod
    def from_pool(cls, dependency: Dependency, pool: redis.asyncio.ConnectionPool, **settings: Any) -> Self:  # type: ignore[override]
        client = cls(dependency, connection_pool=pool, **settings)
        client.auto_close_connection_pool = True
        return client

    def client(self) -> Self:
        own = {"idempotent": self._idempotent, "single_connection_client": True}
        return type(self)(self.dependency, connection_pool=self.connection_pool, **own)

    def pipeline(self, transaction: bool = True, shard_hint: Any = None, *, idempotent: bool = False) -> AsyncPipeline:
        shared = self.connection_pool, self.response_callbacks, transaction, shard_hint
        return AsyncPipeline(self.dependency, validation.flag("idempotent", idempotent) or self._idempotent, *shared)

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        name, send = name_of(args), partial(super().execute_command, **options)
        if self._connection_lock is not None:
            send = partial(self._send_in_turn, self._connection_lock, send)
        if (wait := wait_of(name, args)) is None:
            return await RedisAdapter(self.dependency, name, [args], idempotent=self._idempotent).arun(
                partial(send, *args)
            )
        if self.dependency.settings.observe_only:
            return await send(*args)
        blocking = BlockingCommand(self.dependency, args, wait)
        async with blocking.abounded():
            reply = await send(*blocking.command)
        return blocking.checked(reply)

    async def _send_in_turn(self, lock: asyncio.Lock, send: Any, *command: Any) -> Any:
        if (exchange := current_exchange.get()) is None:
            return await send(*command)
        async with ain_time(lock, exchange):
            if self.connection is not None:
                await adisconnect_if_demoted(self.connection_pool, self.connection)
            return await send(*command)
