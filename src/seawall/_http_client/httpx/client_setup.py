"""What Seawall changes in an httpx client: its timeout and its pools. The observing substitute changes neither."""

from types import ModuleType
from typing import Any

from seawall._http_client.connections import Connections
from seawall._http_client.httpx import private_names
from seawall._http_client.httpx.exchange import HttpxExchange, ObservedHttpxExchange
from seawall._http_client.httpx.pool import AsyncPool, PoolSwitch, SyncPool
from seawall._http_client.options import ClientOptions
from seawall._http_client.pool import Pool

# The most connections, the most idle ones and their expiry, when the user has not chosen any.
_LIBRARY_LIMITS = 100, 20, 5.0


class ClientSetup:
    exchange_type = HttpxExchange

    def __init__(self, options: ClientOptions) -> None:
        self.options = options

    def client_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The library's default of five seconds for each read would cut a longer timeout short."""
        return {"timeout": None, **given}

    def pool_for(
        self, transport: Any, pool_class: type[SyncPool | AsyncPool], core: ModuleType, asked: Pool | None
    ) -> SyncPool | AsyncPool | None:
        """This client's pool for `transport`, or None if the transport keeps its own connections."""
        if (switch := PoolSwitch.install(transport, core)) is None:
            return None
        limits = private_names.limits_of(switch.original)
        pool = asked or (Pool() if limits == _LIBRARY_LIMITS else as_pool(*limits))
        return pool_class(switch, core, Connections(pool, self.options.dependency))


class ObservedClientSetup(ClientSetup):
    exchange_type = ObservedHttpxExchange

    def __init__(self, options: ClientOptions) -> None:
        super().__init__(options.without_timeouts())

    def client_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def pool_for(
        self, transport: Any, pool_class: type[SyncPool | AsyncPool], core: ModuleType, asked: Pool | None
    ) -> None:
        return None


def setup_for(options: ClientOptions) -> ClientSetup:
    return ObservedClientSetup(options) if options.dependency.settings.observe_only else ClientSetup(options)


def as_pool(most: int | None, most_idle: int | None, idle_timeout: float | None) -> Pool:
    """The `Pool` that means the same as the library's limits."""
    return Pool(most, 0) if idle_timeout == 0 else Pool(most, most_idle, idle_timeout)
