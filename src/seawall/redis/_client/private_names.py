"""The private names of redis-py that we rely on, and the places where its releases from 5.0 to 8 differ."""

import inspect
from typing import Any

import redis
import redis.asyncio
from redis.connection import AbstractConnection
from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from seawall._util.version_checks import require

require("redis", redis.Connection(), "_connect", "_sock")  # type: ignore[no-untyped-call]
require("redis", redis.asyncio.Connection(), "_reader")
for _pool in (redis.ConnectionPool(), redis.asyncio.ConnectionPool()):
    require("redis", _pool, "_available_connections", "_in_use_connections")

_VERSION: tuple[Any, ...] = redis.VERSION[:2]

# The settings that leave CLIENT SETINFO out of the handshake.
ANONYMOUS: dict[str, None] = (
    {"driver_info": None}
    if "driver_info" in inspect.signature(AbstractConnection.__init__).parameters
    else {"lib_name": None, "lib_version": None}
)
IS_BEFORE_8_1 = _VERSION < (8, 1)
_CLUSTER_ERRORS = {"ASK": AskError, "MOVED": MovedError, "TRYAGAIN": TryAgainError, "CLUSTERDOWN": ClusterDownError}


class SocketHook:
    """A mixin for a blocking connection class. The connection gets its socket from `open_socket`."""

    def open_socket(self, connect: Any) -> Any:
        raise NotImplementedError

    def _connect(self) -> Any:
        return self.open_socket(super()._connect)  # type: ignore[misc]


def raise_cluster_error(error: redis.ResponseError) -> None:
    """Raise a cluster's error reply as its own class. Older releases do that only in their cluster client."""
    code, _, rest = str(error).partition(" ")
    if type(error) is redis.ResponseError and code in _CLUSTER_ERRORS:
        raise _CLUSTER_ERRORS[code](rest) from None


def unwrapped(connection: Any) -> Any:
    """With client-side caching, the pool hands out a proxy that holds the connection."""
    return getattr(connection, "_conn", connection)


def socket_of(connection: Any) -> Any:
    """A blocking connection's socket, or None."""
    return unwrapped(connection)._sock


def is_connected(connection: Any) -> bool:
    """Before 8.0, only async connections have an `is_connected` attribute."""
    connected: bool | None = getattr(connection, "is_connected", None)
    return socket_of(connection) is not None if connected is None else connected


async def disconnect_if_closed(connection: Any) -> None:
    """If the server has closed an idle async connection, close our end too, so that the next send connects again.

    Before 8.2, a pool hands out such a connection as it is.
    """
    reader = connection._reader
    if reader is not None and (reader.at_eof() or reader.exception() is not None):
        await connection.disconnect(nowait=True)


def get_connection(pool: Any) -> Any:
    """Before 5.3 a pool requires a command's name, and since then it warns of one."""
    return pool.get_connection("_") if _VERSION < (5, 3) else pool.get_connection()


def connections_in_use(pool: Any) -> int:
    return len(getattr(pool, "_in_use_connections", ()))  # A blocking pool, when only observed, has no such set.


def has_connections(pool: Any) -> bool:
    return bool(pool._available_connections or pool._in_use_connections)
