"""One deadline from an HTTP client, through an HTTP service and a gRPC service, into a PostgreSQL query.

Every layer has a timeout of 30 s and is free to try three times, so stacked naively they would make 27 transactions.
"""

import asyncio
import collections
import contextlib
import socket
import time

import grpc
import pytest
import sqlalchemy as sa
import uvicorn
from sqlalchemy.ext.asyncio import create_async_engine

import seawall
import seawall.asgi
import seawall.grpc
import seawall.httpx2
import seawall.sqlalchemy
from tests.grpc.servers import DIRECT, aio_server, blocking_server, path
from tests.support.databases import fresh_database
from tests.support.processes import wait_until

QUERIES = {
    "fine": "SELECT 'in stock'",
    "hangs": "SELECT pg_sleep(60)",
    "conflicts": "DO $$ BEGIN RAISE serialization_failure; END $$",
}
SLEEPERS = f"SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query = '{QUERIES['hangs']}'"


class Chain:
    def __init__(self):
        retry = seawall.Retry(base=0.01)
        self.layers = {name: seawall.Dependency(name, timeout=30, retry=retry) for name in ("shop", "stock", "db")}
        self.ends_at = collections.defaultdict(list)

    def note(self, hop):
        self.ends_at[hop].append(time.monotonic() + seawall.time_left())

    def retries(self):
        return {name: layer.stats().retries for name, layer in self.layers.items()}

    def query(self, connection, request):
        self.note("sql")
        return connection.scalar(sa.text(QUERIES[request.decode()])).encode()

    @contextlib.asynccontextmanager
    async def blocking_stock_service(self, url):
        engine = seawall.sqlalchemy.protect(sa.create_engine(url), self.layers["db"])
        query = seawall.sqlalchemy.transaction(engine)(self.query)

        def get(request, context):
            self.note("grpc")
            return query(request)

        with blocking_server({"Get": get}, seawall.grpc.ServerInterceptor(timeout=30)) as address:
            yield address
        engine.dispose()

    @contextlib.asynccontextmanager
    async def async_stock_service(self, url):
        engine = seawall.sqlalchemy.protect(create_async_engine(url.replace("psycopg", "asyncpg")), self.layers["db"])

        @seawall.sqlalchemy.transaction(engine)
        async def query(connection, request):
            return await connection.run_sync(self.query, request)

        async def get(request, context):
            self.note("grpc")
            return await query(request)

        async with aio_server({"Get": get}, seawall.grpc.AioServerInterceptor(timeout=30)) as address:
            yield address
        await engine.dispose()

    @contextlib.asynccontextmanager
    async def shop_service(self, stock_address):
        interceptors = seawall.grpc.aio_client_interceptors(self.layers["stock"], idempotent=True)
        channel = grpc.aio.insecure_channel(stock_address, DIRECT, interceptors=interceptors)

        async def app(scope, receive, send):
            self.note("http")
            body = await channel.unary_unary(path("Get"))(scope["path"].strip("/").encode())
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": body})

        config = uvicorn.Config(seawall.asgi.Middleware(app, timeout=30), lifespan="off", log_config=None)
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                await serving
                await channel.close()


@pytest.fixture(params=["blocking_stock_service", "async_stock_service"])
async def chain(request, tmp_path):
    chain = Chain()
    with fresh_database("postgresql", tmp_path) as url:
        chain.plain = sa.create_engine(url, poolclass=sa.NullPool)
        async with (
            getattr(chain, request.param)(url) as stock_address,
            chain.shop_service(stock_address) as shop_url,
            seawall.httpx2.AsyncClient(chain.layers["shop"], base_url=shop_url, trust_env=False) as chain.client,
        ):
            assert (await chain.client.get("/fine")).text == "in stock"
            chain.ends_at.clear()
            yield chain


async def test_every_hop_gives_up_in_time_and_nobody_repeats_the_hang(chain):
    began = time.monotonic()
    with seawall.deadline(2.5):
        try:
            response = await chain.client.get("/hangs")
        except seawall.DeadlineExceeded:
            response = None  # on a busy machine the answer can take longer to get back than the margins allow
    assert 2 < time.monotonic() - began < 15
    assert response is None or (response.status_code, response.headers["x-should-retry"]) == (504, "false")
    # Each hop ran once, under the caller's deadline and not its own 30 s.
    [http], [rpc], [sql] = (chain.ends_at[hop] for hop in ("http", "grpc", "sql"))
    assert max(http, rpc, sql) < began + 15 and sql <= rpc + 0.1
    async with asyncio.timeout(10):
        while any(layer.stats().in_flight for layer in chain.layers.values()):
            await asyncio.sleep(0.02)
    # PostgreSQL acts on a cancellation in its own time.
    with chain.plain.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        sleepers = sa.text(f"{SLEEPERS} AND state = 'active'")
        await asyncio.to_thread(wait_until, lambda: connection.scalar(sleepers) == 0, timeout=10)
    assert chain.retries() == {"shop": 0, "stock": 0, "db": 0}
    assert (await chain.client.get("/fine")).text == "in stock"


async def test_only_the_layer_next_to_the_failure_retries(chain):
    began = time.monotonic()
    with seawall.deadline(15):
        response = await chain.client.get("/conflicts")
    assert (response.status_code, response.headers["x-should-retry"]) == (502, "false")
    assert {hop: len(ends) for hop, ends in chain.ends_at.items()} == {"http": 1, "grpc": 1, "sql": 3}
    assert chain.retries() == {"shop": 0, "stock": 0, "db": 2}
    assert max(chain.ends_at["sql"]) < began + 25
