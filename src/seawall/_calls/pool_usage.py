"""Collects how full each adapter's connection pool is, so that metrics can tell a full pool from a slow dependency."""

from typing import NamedTuple, Protocol

from seawall._util.registry import Registry


class PoolUsage(NamedTuple):
    dependency: str
    in_use: int
    queued: int
    limit: int | None


class _HasPool(Protocol):
    def pool_usage(self) -> PoolUsage | None: ...


_measured: Registry[_HasPool] = Registry()


def measure_pool(owner: _HasPool) -> None:
    """Have `pool_usages` ask `owner`, for as long as it lives. It may be asked from any thread."""
    _measured.add(owner)


def pool_usages() -> list[PoolUsage]:
    return [usage for owner in _measured.living() if (usage := owner.pool_usage())]
