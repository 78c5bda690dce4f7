import collections

import pytest

import seawall
import seawall.grpc
from tests.grpc.clients import Backend, Client
from tests.grpc.servers import blocking_server


@pytest.fixture
def backend():
    backend = Backend()
    with blocking_server(backend.methods()) as backend.address:
        yield backend


@pytest.fixture(params=["blocking", "aio"])
async def connect(request, backend):
    clients = collections.deque()

    def connect(timeout=20, address=None, breaker=None, classify=None, observe_only=False, **options):
        retry = seawall.Retry(base=0.001)
        dependency = seawall.Dependency(
            "stock", timeout=timeout, retry=retry, breaker=breaker, classify=classify, observe_only=observe_only
        )
        options.setdefault("idempotent", ["Get", "test.Service/List", "/test.Service/Upload"])
        clients.append(Client(request.param == "aio", address or backend.address, dependency, **options))
        return clients[-1]

    yield connect
    for client in clients:
        await client.settle(client.channel.close())
