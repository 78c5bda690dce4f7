"""Bounds the look-ups of a Sentinel pool, which asks each Sentinel in turn for the primary before it connects.

The pool gets its own clients for that. Each may use a share of the attempt's time, so that a frozen Sentinel leaves
time for the next one and for the command. The application's own `Sentinel` object is not changed.
"""

import asyncio
import copy
from typing import Any

import redis
import redis.asyncio

from seawall._calls.dependency import Dependency
from seawall._util import clock
from seawall.redis._client.command_state import CommandState, current_state
from seawall.redis._client.pools import take_over


class _SentinelClient:
    connection_pool: Any

    def __init__(self, dependency: Dependency, share: float, **settings: Any) -> None:
        self._dependency, self._share = dependency, share
        super().__init__(**settings)

    def _seconds(self) -> float:
        state = current_state.get()
        left = self._dependency.timeout if state is None else state.ends_at - clock.now()
        return min(left, self._dependency.timeout) * self._share


class _Blocking(_SentinelClient, redis.Redis):
    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            with CommandState(self._dependency, clock.now() + self._seconds()):
                return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        finally:
            # Look-ups are rare, and closing the application's client would not close this one.
            self.connection_pool.disconnect(inuse_connections=False)


class _Async(_SentinelClient, redis.asyncio.Redis):  # type: ignore[misc]
    async def execute_command(self, *args: Any, **options: Any) -> Any:
        seconds = self._seconds()
        try:
            with CommandState(self._dependency, clock.now() + seconds):
                async with asyncio.timeout(seconds):
                    return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except TimeoutError as error:
            raise redis.TimeoutError("Timeout asking a Sentinel") from error
        finally:
            await self.connection_pool.disconnect(inuse_connections=False)


def bound_sentinels(pool: Any, dependency: Dependency) -> None:
    """Does nothing to a pool that has no Sentinels, or whose Sentinels are bounded already."""
    manager = copy.copy(getattr(pool, "sentinel_manager", None))
    if manager is None or any(isinstance(each, _SentinelClient) for each in manager.sentinels):
        return
    kind = _Async if isinstance(pool, redis.asyncio.ConnectionPool) else _Blocking
    share = 1 / (len(manager.sentinels) + 1)
    addresses = [each.connection_pool.connection_kwargs for each in manager.sentinels]
    manager.sentinels = [
        kind(dependency, share, host=address["host"], port=address["port"], **manager.sentinel_kwargs)
        for address in addresses
    ]
    for client in manager.sentinels:
        take_over(client.connection_pool)
    pool.sentinel_manager = manager
    if hasattr(pool, "proxy"):  # the blocking pool's connections reach it through this
        pool.proxy.sentinel_manager = manager
