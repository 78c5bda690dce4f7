"""What Seawall changes in a requests session: its adapters get our hooks. The observing substitute adds none."""

from requests.adapters import BaseAdapter

from seawall._http_client.options import ClientOptions
from seawall._http_client.requests import pool
from seawall._http_client.requests.exchange import ObservedRequestsExchange, RequestsExchange


class ClientSetup:
    exchange_type = RequestsExchange

    def __init__(self, options: ClientOptions) -> None:
        self.options = options

    def prepared(self, adapter: BaseAdapter) -> BaseAdapter:
        pool.adopt(adapter)
        return adapter


class ObservedClientSetup(ClientSetup):
    exchange_type = ObservedRequestsExchange

    def __init__(self, options: ClientOptions) -> None:
        super().__init__(options.without_timeouts())

    def prepared(self, adapter: BaseAdapter) -> BaseAdapter:
        return adapter


def setup_for(options: ClientOptions) -> ClientSetup:
    return ObservedClientSetup(options) if options.dependency.settings.observe_only else ClientSetup(options)
