"""How full an engine's pool is, for metrics."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import QueuePool

from seawall._calls.pool_usage import PoolUsage, measure_pool
from seawall.sqlalchemy._private_names import most_connections


class PoolGauge:
    """It is read for as long as something holds it."""

    def __init__(self, dependency: str, pool: QueuePool) -> None:
        self._dependency, self._pool = dependency, pool
        self._waiting: set[object] = set()
        measure_pool(self)

    def wait(self, take: Callable[..., Any], *arguments: Any) -> Any:
        """Run `take`, and count its caller as waiting meanwhile."""
        self._waiting.add(caller := object())
        try:
            return take(*arguments)
        finally:
            self._waiting.discard(caller)

    def pool_usage(self) -> PoolUsage:
        return PoolUsage(self._dependency, self._pool.checkedout(), len(self._waiting), most_connections(self._pool))
