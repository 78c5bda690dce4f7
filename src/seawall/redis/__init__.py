"""redis-py clients under a dependency, and the rate limits and overrides that machines share."""

from seawall._util.extras import needs_extra

with needs_extra("redis"):
    from seawall.redis._client.asynchronous import AsyncRedis
    from seawall.redis._client.blocking import Redis
    from seawall.redis._overrides import FleetOverrides
    from seawall.redis._rate_limits.limits import LimitStoreDown, LimitStoreRecovered, RedisLimits

__all__ = ["AsyncRedis", "FleetOverrides", "LimitStoreDown", "LimitStoreRecovered", "Redis", "RedisLimits"]
