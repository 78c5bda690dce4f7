"""What Seawall changes in a redis-py client: its settings, its pool, and the waits that no attempt covers.

The observing substitute changes none of them, so its client only counts commands and pipelines.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from seawall._calls.dependency import Dependency
from seawall._http_client.options import checked_dependency
from seawall.redis._client.adapter import ObservedRedisAdapter, RedisAdapter
from seawall.redis._client.commands import Command, ServerWait
from seawall.redis._client.pipelines import AsyncPipeline, ObservedAsyncPipeline, ObservedPipeline, Pipeline
from seawall.redis._client.pools import take_over
from seawall.redis._client.sentinels import bound_sentinels
from seawall.redis._client.time_limited import BlockingCommand

# Subscriptions and blocking commands hold connections outside the bulkhead.
_SPARE_CONNECTIONS = 100


class ClientSetup:
    adapter_type = RedisAdapter
    pipeline_type = Pipeline
    async_pipeline_type = AsyncPipeline

    def __init__(self, dependency: Dependency) -> None:
        self._dependency = dependency

    def client_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """redis-py's settings, with the defaults that follow from the dependency."""
        for name in ("retry", "retry_on_error", "retry_on_timeout"):
            if given.get(name):
                raise TypeError(
                    f"{name}= would multiply the attempts: give the Dependency a seawall.Retry(...) instead"
                )
        timeout, bulkhead = self._dependency.timeout, self._dependency.settings.bulkhead
        room = {} if bulkhead is None else {"max_connections": bulkhead._ceiling + _SPARE_CONNECTIONS}
        return {"socket_timeout": timeout, "socket_connect_timeout": timeout, **room, **given}

    def prepare_pool(self, pool: Any) -> None:
        take_over(pool)
        bound_sentinels(pool, self._dependency)

    def take_single_connection(self, arguments: dict[str, Any]) -> "threading.RLock | None":
        """Remove `single_connection_client` from a blocking client's arguments, and return a lock if it was set.

        Given that setting, redis-py would connect in its constructor, outside any attempt.
        """
        return threading.RLock() if arguments.pop("single_connection_client", False) else None

    def async_connection_lock(self) -> asyncio.Lock | None:
        """redis-py has such a lock too, but we could not tell that a command had timed out waiting for it."""
        return asyncio.Lock()

    def run_blocking(self, send: Callable[..., Any], command: Command, wait: ServerWait) -> Any:
        """Run a command that waits in the server, such as BLPOP."""
        blocking = BlockingCommand(self._dependency, command, wait)
        with blocking.bounded():
            reply = send(*blocking.command)
        if (rest := blocking.rest(reply)) is not None:
            return self.run_blocking(send, *rest)
        return blocking.checked(reply)

    async def arun_blocking(self, send: Callable[..., Awaitable[Any]], command: Command, wait: ServerWait) -> Any:
        blocking = BlockingCommand(self._dependency, command, wait)
        async with blocking.abounded():
            reply = await send(*blocking.command)
        if (rest := blocking.rest(reply)) is not None:
            return await self.arun_blocking(send, *rest)
        return blocking.checked(reply)


class ObservedClientSetup(ClientSetup):
    adapter_type = ObservedRedisAdapter
    pipeline_type = ObservedPipeline
    async_pipeline_type = ObservedAsyncPipeline

    def client_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def prepare_pool(self, pool: Any) -> None:
        pass

    def take_single_connection(self, arguments: dict[str, Any]) -> None:
        return None

    def async_connection_lock(self) -> None:
        return None

    def run_blocking(self, send: Callable[..., Any], command: Command, wait: ServerWait) -> Any:
        return send(*command)

    async def arun_blocking(self, send: Callable[..., Awaitable[Any]], command: Command, wait: ServerWait) -> Any:
        return await send(*command)


def setup_for(dependency: Dependency) -> ClientSetup:
    setup_type = ObservedClientSetup if checked_dependency(dependency).settings.observe_only else ClientSetup
    return setup_type(dependency)
