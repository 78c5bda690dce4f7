"""One server of a rate-limit store, for threads and for any number of event loops.

A node keeps its own list of idle connections, because taking one from a redis-py pool and giving it back costs more
than the round trip. The bulkhead bounds their number.
"""

import asyncio
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import redis
import redis.asyncio
from redis.exceptions import AskError, NoScriptError

from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import current_attempt
from seawall._calls.classify.verdicts import FAILURE, Verdict
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_async, execute_sync
from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.trips import Consecutive
from seawall._util import clock
from seawall.redis._client import private_names
from seawall.redis._client.client_setup import setup_for
from seawall.redis._client.command_state import CommandState
from seawall.redis._client.errors import as_redis_error
from seawall.redis._client.pools import take_over

Address = tuple[str, int]
# A connection, and when it was last used.
Idle = list[tuple[Any, float]]

_CONNECTIONS = 32
# After this long unused, a connection is first checked for having been closed by the server.
_FRESH_SECONDS = 0.1


class NotRun(NamedTuple):
    """The server did not run the script, because it lacks the script or because another node has the key."""

    error: NoScriptError | AskError


Reply = bytes | str | NotRun


class _StoreAdapter(CallAdapter):
    def judge_error(self, error: Exception) -> Verdict:
        """Every error counts against the breaker, since a full or read-only server is as unusable as a dead one."""
        return FAILURE

    def own_error(self, error: SeawallError) -> Exception:
        return as_redis_error(error)


def _was_closed(connection: Any) -> bool:
    """An idle connection has nothing to read, unless the server has closed it. The next send connects again."""
    try:
        return private_names.is_connected(connection) and connection.can_read()
    except (redis.ConnectionError, OSError):
        return True


class Node:
    """One server. It has its own breaker, so that a dead shard does not cut off the others.

    `send` and `asend` take commands in Redis's wire format, and give the reply to the last.
    """

    def __init__(self, name: str, timeout: float, url: str, settings: dict[str, Any], address: Address | None) -> None:
        self._dependency = Dependency(
            name,
            timeout=timeout,
            retry=None,
            breaker=Breaker(trip=Consecutive(3), open_for=1),
            bulkhead=Bulkhead(limit=_CONNECTIONS, queue=10_000, max_wait=timeout),
        )
        settings = setup_for(self._dependency).client_arguments({"protocol": 2, **private_names.ANONYMOUS, **settings})
        self._pools = [kind.ConnectionPool.from_url(url, **settings) for kind in (redis, redis.asyncio)]
        for pool in self._pools:
            if address is not None:
                pool.connection_kwargs.update(host=address[0], port=address[1])
            take_over(pool)
        self.host: str = self._pools[0].connection_kwargs.get("host", "localhost")
        self._idle: dict[tuple[int, asyncio.AbstractEventLoop | None], Idle] = {}
        # Making a connection object opens no socket, but it raises now for a bad setting.
        self._idle_here(None).append((self._new_connection(is_async=False), 0.0))
        adapter = _StoreAdapter(self._dependency, target="EVALSHA", idempotent=False)
        adapter.has_effect = False  # Counting a request is not one of the request's writes.
        self.send, self.asend = execute_sync(adapter, self._send), execute_async(adapter, self._asend)

    def close(self) -> None:
        for connection, _ in self._idle.pop((os.getpid(), None), ()):
            connection.disconnect()

    async def aclose(self) -> None:
        for connection, _ in self._idle.pop((os.getpid(), asyncio.get_running_loop()), ()):
            await connection.disconnect(nowait=True)

    def _send(self, commands: Sequence[bytes]) -> Reply:
        idle, attempt = self._idle_here(None), current_attempt()
        connection, is_stale = self._take(idle, is_async=False)
        reply: Reply
        with CommandState(self._dependency, attempt.ends_at):
            try:
                if is_stale and _was_closed(connection):
                    connection.disconnect()
                for command in commands:
                    connection.send_packed_command([command], check_health=False)
                    reply = connection.read_response()
            except (NoScriptError, AskError) as error:
                reply = NotRun(error)
            except BaseException:
                connection.disconnect()  # after a failover, a new connection finds the new primary
                raise
        idle.append((connection, attempt.started))
        return reply

    async def _asend(self, commands: Sequence[bytes]) -> Reply:
        idle, attempt = self._idle_here(asyncio.get_running_loop()), current_attempt()
        connection, is_stale = self._take(idle, is_async=True)
        reply: Reply
        with CommandState(self._dependency, attempt.ends_at):
            try:
                if is_stale:
                    await private_names.disconnect_if_closed(connection)
                for command in commands:
                    await connection.send_packed_command(command, check_health=False)
                    reply = await connection.read_response()
            except (NoScriptError, AskError) as error:
                reply = NotRun(error)
            except BaseException:
                await connection.disconnect(nowait=True)
                raise
        idle.append((connection, attempt.started))
        return reply

    def _idle_here(self, loop: asyncio.AbstractEventLoop | None) -> Idle:
        owner = os.getpid(), loop
        if (idle := self._idle.get(owner)) is None:
            for process, other in list(self._idle):
                if other is not None and other.is_closed():
                    self._idle.pop((process, other), None)
            idle = self._idle.setdefault(owner, [])
        return idle

    def _take(self, idle: Idle, *, is_async: bool) -> tuple[Any, bool]:
        try:
            connection, used = idle.pop()
        except IndexError:
            return self._new_connection(is_async=is_async), False
        return connection, clock.now() - used > _FRESH_SECONDS

    def _new_connection(self, *, is_async: bool) -> Any:
        pool = self._pools[is_async]
        return pool.connection_class(**pool.connection_kwargs)
