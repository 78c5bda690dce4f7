"""Seawall's three uses of Redis, each of which works without the others.

- `Redis` and `AsyncRedis` are redis-py's clients under a `Dependency` (`_client/`).
- `RedisLimits` shares a rate limit between processes (`_rate_limits/`).
- `FleetOverrides` carries an operator's overrides to every process (`_overrides.py`).
"""

from seawall._util.extras import needs_extra

with needs_extra("redis"):
    from seawall.redis._client.asynchronous import AsyncRedis
    from seawall.redis._client.blocking import Redis
    from seawall.redis._overrides import FleetOverrides
    from seawall.redis._rate_limits.limits import LimitStoreDown, LimitStoreRecovered, RedisLimits

__all__ = ["AsyncRedis", "FleetOverrides", "LimitStoreDown", "LimitStoreRecovered", "Redis", "RedisLimits"]
