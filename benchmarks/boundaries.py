"""What the SQLAlchemy and gRPC adapters cost a healthy call, and how they hold up under slowness and overload."""

import asyncio
import logging
import statistics
import tempfile
import time
from contextlib import suppress

import grpc
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

import seawall
import seawall.grpc
import seawall.sqlalchemy
from tests.grpc.servers import DIRECT, aio_server, blocking_server, path
from tests.sql.conftest import DRIVERS, SLOW
from tests.support.databases import fresh_database


def median_seconds(work, times):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def processor_seconds(work, times=2000):
    """For each call, in all threads of this process. Unlike the wall clock, it says the same on a busy machine."""
    work()
    began = time.process_time()
    for _ in range(times):
        work()
    return (time.process_time() - began) / times


def measure_driver(name, url):
    kind, scheme, is_async = DRIVERS[name]
    url = sa.make_url(url).set(drivername=scheme)
    plain, protected = (create_async_engine(url).sync_engine if is_async else sa.create_engine(url) for _ in range(2))
    seawall.sqlalchemy.protect(protected, seawall.Dependency("db", timeout=5, breaker=None))
    with plain.connect() as bare, protected.connect() as bounded:

        def slow():
            with suppress(seawall.DeadlineExceeded), seawall.deadline(0.1):
                bounded.exec_driver_sql(SLOW[kind])
            bounded.rollback()

        without = processor_seconds(lambda: bare.exec_driver_sql("SELECT 1").all())
        within = processor_seconds(lambda: bounded.exec_driver_sql("SELECT 1").all())
        print(f"{name:14} {without * 1e6:5.0f} µs {within * 1e6:5.0f} µs {median_seconds(slow, 9) * 1e3:5.0f} ms")
    plain.dispose()
    protected.dispose()


def measure_grpc(protected):
    on_server = [seawall.grpc.ServerInterceptor(timeout=5)] if protected else []
    on_client = [seawall.grpc.ClientInterceptor(seawall.Dependency("stock", timeout=5))] if protected else []
    with (
        blocking_server({"Get": lambda request, context: request}, *on_server) as address,
        grpc.intercept_channel(grpc.insecure_channel(address, DIRECT), *on_client) as channel,
    ):
        get = channel.unary_unary(path("Get"))
        return processor_seconds(lambda: get(b"x", timeout=5))


async def goodput(address):
    """Offer 200 calls a second for 8 s, each with 1 s to live. Returns the successes a second in the last 4 s."""
    async with grpc.aio.insecure_channel(address, DIRECT) as channel:
        get, began, calls = channel.unary_unary(path("Get")), time.monotonic(), []
        for number in range(1600):
            await asyncio.sleep(began + number / 200 - time.monotonic())
            calls.append(get(b"", timeout=1))
        return [await call.code() for call in calls][800:].count(grpc.StatusCode.OK) / 4


async def measure_overload(protected):
    """Both servers can do 40 calls a second: four at a time, of 0.1 s each."""
    workers = asyncio.Semaphore(4)

    async def get(request, context):
        async with workers:
            return await asyncio.sleep(0.1, request)

    interceptors = [seawall.grpc.ServerInterceptor(timeout=1)] if protected else []
    with blocking_server({"Get": lambda request, _: time.sleep(0.1) or request}, *interceptors, threads=4) as address:
        blocking = await goodput(address)
    interceptors = [seawall.grpc.AioServerInterceptor(timeout=1)] if protected else []
    async with aio_server({"Get": get}, *interceptors) as address:
        return blocking, await goodput(address)


def main():
    logging.disable(logging.WARNING)
    print(f"{'':14} {'plain':>8} {'Seawall':>8} {'slow':>8}")
    for name, (kind, _, is_async) in DRIVERS.items():
        with tempfile.TemporaryDirectory() as folder, fresh_database(kind, folder) as url:
            asyncio.run(greenlet_spawn(measure_driver, name, url)) if is_async else measure_driver(name, url)
    print(f"{'gRPC':14} {measure_grpc(False) * 1e6:5.0f} µs {measure_grpc(True) * 1e6:5.0f} µs")
    for name, protected in ("plain", False), ("Seawall", True):
        blocking, aio = asyncio.run(measure_overload(protected))
        print(f"gRPC at 5x of 40/s, {name}: {blocking:.0f}/s blocking, {aio:.0f}/s aio")


if __name__ == "__main__":
    main()
