"""What Seawall changes in a session: its connector, timeout and retries. The observing substitute changes none."""

import sys
from typing import Any

import aiohttp

from seawall._http_client.aiohttp.hops import AiohttpExchange, ObservedAiohttpExchange
from seawall._http_client.aiohttp.private_names import stop_own_retries
from seawall._http_client.options import ClientOptions
from seawall._http_client.pool import Pool, most_connections

# aiohttp's keep-alive timer needs a number, so this stands for no limit.
_A_YEAR = 365 * 24 * 3600.0


class ClientSetup:
    exchange_type = AiohttpExchange

    def __init__(self, options: ClientOptions) -> None:
        self.options = options

    def client_arguments(self, given: dict[str, Any], asked: Pool | None) -> dict[str, Any]:
        arguments = dict(given)
        if given.get("connector") is None:
            arguments["connector"] = self._connector(given.get("loop"))
        elif asked is not None and asked != Pool(max_idle=asked.max_idle, max_age=asked.max_age):
            raise TypeError("with connector=, give max_connections and idle_timeout as its limit and keepalive_timeout")
        if not given.keys() & {"timeout", "read_timeout", "conn_timeout"}:
            # aiohttp's default of five minutes in all would end a long stream.
            arguments["timeout"] = aiohttp.ClientTimeout()
        return arguments

    def prepare(self, session: aiohttp.ClientSession) -> None:
        stop_own_retries(session)

    def _connector(self, loop: Any) -> aiohttp.TCPConnector:
        pool = self.options.pool
        most = most_connections(pool, self.options.dependency.settings.bulkhead)
        return aiohttp.TCPConnector(
            limit=0 if most == sys.maxsize else most, keepalive_timeout=pool.idle_timeout or _A_YEAR, loop=loop
        )


class ObservedClientSetup(ClientSetup):
    exchange_type = ObservedAiohttpExchange

    def __init__(self, options: ClientOptions) -> None:
        super().__init__(options.without_timeouts())

    def client_arguments(self, given: dict[str, Any], asked: Pool | None) -> dict[str, Any]:
        return given

    def prepare(self, session: aiohttp.ClientSession) -> None:
        pass


def setup_for(options: ClientOptions) -> ClientSetup:
    return ObservedClientSetup(options) if options.dependency.settings.observe_only else ClientSetup(options)
