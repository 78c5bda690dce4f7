"""`redis.asyncio.Redis` under a dependency."""

import asyncio
from functools import partial
from typing import Any, Self

import redis.asyncio

from seawall._calls.dependency import Dependency
from seawall._util import validation
from seawall.redis._client.client_setup import setup_for
from seawall.redis._client.command_state import current_state
from seawall.redis._client.commands import name_of, wait_of
from seawall.redis._client.connections import alocked_in_time
from seawall.redis._client.failover import adisconnect_if_demoted
from seawall.redis._client.pipelines import AsyncPipeline
from seawall.redis._client.pool_gauge import measure
from seawall.redis._client.pools import checked_url


class AsyncRedis(redis.asyncio.Redis):
    """The async form of `Redis`. Like redis-py's own client, it belongs to the event loop that first uses it."""

    def __init__(self, dependency: Dependency, *, idempotent: bool = False, **settings: Any) -> None:
        self.dependency, self._idempotent = dependency, validation.flag("idempotent", idempotent)
        self._setup = setup_for(dependency)
        super().__init__(**self._setup.client_arguments(settings))
        self._setup.prepare_pool(self.connection_pool)
        self._connection_lock = self._setup.async_connection_lock() if self.single_connection_client else None
        measure(self.connection_pool, dependency)

    @classmethod
    def from_url(cls, dependency: Dependency, url: str, *, idempotent: bool = False, **settings: Any) -> Self:  # type: ignore[override]
        is_single = settings.pop("single_connection_client", False)
        url, settings = checked_url(url), setup_for(dependency).client_arguments(settings)
        pool = redis.asyncio.ConnectionPool.from_url(url, **settings)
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
        idempotent = validation.flag("idempotent", idempotent) or self._idempotent
        return self._setup.async_pipeline_type(self.dependency, idempotent, *shared)

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        name, send = name_of(args), partial(super().execute_command, **options)
        if self._connection_lock is not None:
            send = partial(self._send_with_lock, self._connection_lock, send)
        if (wait := wait_of(name, args)) is None:
            adapter = self._setup.adapter_type(self.dependency, name, [args], idempotent=self._idempotent)
            return await adapter.arun(partial(send, *args))
        return await self._setup.arun_blocking(send, args, wait)

    async def _send_with_lock(self, lock: asyncio.Lock, send: Any, *command: Any) -> Any:
        if (state := current_state.get()) is None:
            return await send(*command)
        async with alocked_in_time(lock, state):
            if self.connection is not None:
                await adisconnect_if_demoted(self.connection_pool, self.connection)
            return await send(*command)
