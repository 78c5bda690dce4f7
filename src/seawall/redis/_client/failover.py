"""Leaves a Redis server that has been demoted to a replica.

In a failover of a managed Redis, the name moves to the new primary but open connections stay with the old one, which
answers each write with READONLY. A connection that hears this is closed before its next command, and so are the others
in its pool. None is closed while in use, so no reply and no WATCH is lost.
"""

import math
from typing import Any

import redis

from seawall._util import clock
from seawall.redis._client.private_names import unwrapped

# A client that writes to a replica by mistake must not reconnect its whole pool for each write.
_LEAST_SECONDS_BETWEEN_FAILOVERS = 1.0

_HEARD_READONLY = "_seawall_heard_readonly"
# On a pool, the time of its last failover. On a connection, the pool's value when the connection was last used.
_FAILED_OVER_AT = "_seawall_failed_over_at"


def note_error_reply(connection: Any, error: redis.ResponseError) -> None:
    # Before Redis 7, a script wraps the reply in an error of its own.
    if isinstance(error, redis.ReadOnlyError) or "-READONLY " in str(error):
        setattr(connection, _HEARD_READONLY, True)


def disconnect_if_demoted(pool: Any, connection: Any) -> None:
    """Call before a connection is used. It connects again by itself when it sends."""
    if _catch_up(pool, connection):
        connection.disconnect()


async def adisconnect_if_demoted(pool: Any, connection: Any) -> None:
    if _catch_up(pool, connection):
        await connection.disconnect(nowait=True)


def _catch_up(pool: Any, connection: Any) -> bool:
    """Share what the connection has heard with its pool. True if the connection may lead to a demoted server."""
    own, latest = vars(unwrapped(connection)), getattr(pool, _FAILED_OVER_AT, -math.inf)
    heard = own.pop(_HEARD_READONLY, False)
    if heard and (now := clock.now()) - latest >= _LEAST_SECONDS_BETWEEN_FAILOVERS:
        setattr(pool, _FAILED_OVER_AT, latest := now)
    is_behind = own.get(_FAILED_OVER_AT, latest) != latest
    own[_FAILED_OVER_AT] = latest
    return bool(heard or is_behind)
