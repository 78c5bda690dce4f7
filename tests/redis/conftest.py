import asyncio
import contextlib
import inspect
import socket
import threading
import time

import pytest
import redis

import seawall
from seawall.redis import AsyncRedis, Redis
from tests.support.redis_server import redis_server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def admin(server):
    with redis.Redis.from_url(server.url) as admin:
        admin.flushall()
        admin.config_resetstat()
        yield admin


class Wire:
    """Stands before the real server. `spoil(word, fault)` spoils the reply to a request with that word."""

    def __init__(self, port):
        self.target, self.faults, self.closed = port, [], threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}/0"
        threading.Thread(target=self.accept, daemon=True).start()

    def spoil(self, word, fault, times=1):
        self.faults += [(word.encode(), fault)] * times

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far, due = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self.target)), []
                for pump in (self.requests, self.replies):
                    threading.Thread(target=pump, args=(near, far, due), daemon=True).start()

    def requests(self, near, far, due):
        with contextlib.suppress(OSError):
            while data := near.recv(65536):
                if self.faults and self.faults[0][0] in data:
                    due.append(self.faults.pop(0)[1])
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def replies(self, near, far, due):
        with contextlib.suppress(OSError), near, far:
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := far.recv(65536):
                fault = due.pop() if due else None
                if fault == "drop":
                    near.shutdown(socket.SHUT_RDWR)
                    return
                if fault == "hang":
                    self.closed.wait(30)
                for piece in [data[n : n + 1] for n in range(len(data))] if fault == "drip" else [data]:
                    near.sendall(piece)
                    time.sleep(0.03 * (fault == "drip"))


@pytest.fixture
def wire(server, admin):
    wire = Wire(server.port)
    yield wire
    wire.closed.set()
    wire.listener.shutdown(socket.SHUT_RDWR)
    wire.listener.close()


async def done(result):
    """Lets one test drive either client."""
    return await result if inspect.isawaitable(result) else result


async def close(client):
    """Either client, on any release: redis-py 5.0.0 has no `aclose`, and its blocking `close` leaves the pool open."""
    await done(getattr(client, "aclose", client.close)())
    await done(client.connection_pool.disconnect())


@pytest.fixture(params=[Redis, AsyncRedis])
def kind(request):
    return request.param


@pytest.fixture
async def connect(kind, wire):
    clients = []

    def connect(url=wire.url, *, timeout=10, attempts=3, breaker=None, observe_only=False, **settings):
        retry = seawall.Retry(attempts=attempts, base=0.001, budget=None)
        dependency = seawall.Dependency(
            "cache", timeout=timeout, retry=retry, breaker=breaker, observe_only=observe_only
        )
        clients.append(kind.from_url(dependency, url, **settings))
        return clients[-1]

    yield connect
    for client in clients:
        await close(client)
    await asyncio.sleep(0)


@contextlib.contextmanager
def raises_soon(error):
    began = time.monotonic()
    with pytest.raises(error) as caught:
        yield caught
    assert time.monotonic() - began < 5
