"""How full a client's pool is, for metrics."""

import weakref
from typing import Any

from seawall._calls.dependency import Dependency
from seawall._calls.pool_usage import PoolUsage, measure_pool
from seawall.redis._client.private_names import connections_in_use


class _Gauge:
    def __init__(self, dependency: str, pool: Any) -> None:
        self._dependency, self._pool = dependency, weakref.ref(pool)
        measure_pool(self)

    def pool_usage(self) -> PoolUsage | None:
        if (pool := self._pool()) is None:
            return None
        return PoolUsage(self._dependency, connections_in_use(pool), 0, pool.max_connections)


_gauges: weakref.WeakKeyDictionary[Any, _Gauge] = weakref.WeakKeyDictionary()


def measure(pool: Any, dependency: Dependency) -> None:
    """A pool that several clients share counts once, for the first."""
    if pool not in _gauges:
        _gauges[pool] = _Gauge(dependency.name, pool)
