"""Sets up a redis-py pool for a dependency, so that its connections have time limits and never retry by themselves."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.connection import parse_url

from seawall._http_client.mixins import with_mixin
from seawall.redis._client import failover
from seawall.redis._client.command_state import BeforeSending, current_state
from seawall.redis._client.connections import AsyncBoundedConnection, BoundedConnection
from seawall.redis._client.private_names import disconnect_if_closed, has_connections


def checked_url(url: object) -> str:
    if not isinstance(url, str):
        raise TypeError(f'Redis needs a URL such as "redis://host:6379/0", not a {type(url).__name__}')
    try:
        parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        # Its message can quote a piece of the password.
        raise ValueError("the URL must be like redis://:password@host:6379/0, the password %-encoded") from None
    return url


def take_over(pool: Any) -> None:
    """Have the pool make our connections, with redis-py's retries off."""
    if isinstance(pool, redis.BlockingConnectionPool | redis.asyncio.BlockingConnectionPool):
        raise TypeError("a blocking pool's wait knows no deadline: give the Dependency a Bulkhead(limit=...) instead")
    is_async = isinstance(pool, redis.asyncio.ConnectionPool)
    mixin = AsyncBoundedConnection if is_async else BoundedConnection
    if issubclass(pool.connection_class, mixin):
        return
    if has_connections(pool):
        raise ValueError("this pool already has connections, which no deadline would bound: give a new pool")
    pool.connection_class = with_mixin(mixin, pool.connection_class)
    never = (redis.asyncio.retry if is_async else redis.retry).Retry(NoBackoff(), 0)
    pool.connection_kwargs.update(retry=never, retry_on_error=[], retry_on_timeout=False)
    # The reference is weak so that a pool which is dropped closes its connections at once.
    pool.get_connection = partial(_aget_connection if is_async else _get_connection, weakref.ref(pool))


def _get_connection(reference: Any, *args: Any, **options: Any) -> Any:
    pool = reference()
    with _first_checkout():
        connection = type(pool).get_connection(pool, *args, **options)
    failover.disconnect_if_demoted(pool, connection)
    return connection


async def _aget_connection(reference: Any, *args: Any, **options: Any) -> Any:
    pool = reference()
    with _first_checkout():
        connection = await type(pool).get_connection(pool, *args, **options)
    await disconnect_if_closed(connection)
    await failover.adisconnect_if_demoted(pool, connection)
    return connection


def _first_checkout() -> AbstractContextManager[None]:
    """If an attempt fails while it gets its first connection, that proves that its command was not sent."""
    state = current_state.get()
    if state is None or state.had_connection:
        return nullcontext()
    state.had_connection = True
    return BeforeSending(state)
