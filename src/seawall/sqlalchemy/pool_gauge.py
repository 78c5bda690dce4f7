"""How full an engine's pool is, for metrics."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import QueuePool

from seawall.calls.pool_usage import PoolUsage, measure_pool


class PoolGauge:
    """It is read for as long as something holds it."""

    def __init__(self, dependency: str, pool: QueuePool) -> None:
        self._dependency, self._pool = dependency, pool
        self._waiting: set[object] = set()
        measure_pool(self)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting.add(caller := object())
        try:
            yield
        finally:
            self._waiting.discard(caller)

    def pool_usage(self) -> PoolUsage:
        pool = self._pool
        limit = None if pool._max_overflow < 0 else pool.size() + pool._max_overflow
        return PoolUsage(self._dependency, pool.checkedout(), len(self._waiting), limit)
