"""Handlers beside pgqueuer, on one PostgreSQL of its own, with fsync on.

A rate is timed in a fresh process, from the worker's start until its last handler has been called. Each side has a pool
of ten connections, opened before that. Each rate is given as a ratio to pgqueuer at its defaults, as Seawall is at its
own, and to pgqueuer tuned to batches of 100.

The two do not do the same work. pgqueuer's handler sends its INSERT straight to asyncpg, and it commits by itself.
Seawall's goes through a SQLAlchemy session and psycopg, in a transaction with the lease's check and the deduplication
record. Seawall's time also includes moving each message from the outbox to the queue.

python -m benchmarks.handlers [rates] [publish] [hot_key] [scaling] [urgent]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import asyncpg
import sqlalchemy as sa
from pgqueuer import QueueManager
from pgqueuer.types import QueueExecutionMode

from benchmarks._proxy import at_a_distance
from benchmarks.relay import DATA, KEYS, pgqueuer_queries
from seawall.durable import Store
from tests.support.databases import PostgreSQL
from tests.support.processes import wait_until

RUNS = 3
POOL = 10  # asyncpg's default size, and a handler's default concurrency
TUNED = {"batch_size": 100}
TABLE = "CREATE TABLE effects (n INTEGER)"
INSERT = sa.text("INSERT INTO effects VALUES (:order)")
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["benchmarks.relay", "psycopg", "pymysql"])
missed = []


def report(what, figure, ratio, target, *, at_most=False):
    is_met = ratio <= target if at_most else ratio >= target
    missed.extend([] if is_met else [what])
    print(f"  {what:18}{figure:44}{ratio:7.2f}   target {target:<4g}{'' if is_met else 'MISSED'}", flush=True)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(function, *arguments).result()


def declare(store, style, calls):
    """Each call of the handler adds its time to `calls`."""

    def idle(tx, message):
        calls.append(time.perf_counter())

    async def idle_async(tx, message):
        calls.append(time.perf_counter())

    def insert(tx, message):
        tx.execute(INSERT, message.data)
        calls.append(time.perf_counter())

    async def insert_async(tx, message):
        await tx.execute(INSERT, message.data)
        calls.append(time.perf_counter())

    def batch(tx, messages):
        tx.execute(INSERT, [message.data for message in messages])
        calls.extend([time.perf_counter()] * len(messages))

    function = {each.__name__: each for each in (idle, idle_async, insert, insert_async, batch)}[style]
    store.handler("order.paid", name="bench", batch=100 if style == "batch" else None)(function)


def fill(url, count, keys="no key"):
    with contextlib.closing(Store(url)) as store:
        store.migrate()
        with store.engine.begin() as tx:
            tx.exec_driver_sql(TABLE)
            rows = [{**DATA, "order": number} for number in range(count)]
            store.publish_many(tx, "order.paid", rows, key=lambda row: KEYS[keys](row["order"]))
    return url


async def open_pool(store, is_async):
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(POOL):
            if is_async:
                await stack.enter_async_context(store.async_engine.connect())
            else:
                stack.enter_context(store.engine.connect())


def seawall_rate(url, style, count):
    """Messages a second, and this process's CPU time for each in microseconds."""
    store, calls = Store(url), []
    declare(store, style, calls)

    async def run():
        await open_pool(store, "async" in style)
        began, cpu = time.perf_counter(), time.process_time()
        await store.worker().run(drain=True)
        return began, time.process_time() - cpu

    began, cpu = asyncio.run(run())
    with store.engine.connect() as connection:
        effects = connection.scalar(sa.text("SELECT count(DISTINCT n) FROM effects"))
    assert len(calls) == count and store.status().backlog == 0 and effects == (0 if "idle" in style else count)
    return count / (max(calls) - began), cpu / count * 1e6


def pgqueuer_rate(url, inserts, count, settings):
    async def run():
        connection, queries = await pgqueuer_queries(url)
        await queries.install()
        await connection.execute(TABLE)
        await queries.enqueue(["paid"] * count, [json.dumps(DATA).encode()] * count, [0] * count)
        manager, calls = QueueManager(queries), []
        async with asyncpg.create_pool(url.replace("+psycopg", "")) as pool:

            @manager.entrypoint("paid")
            async def paid(job):
                if inserts:
                    await pool.execute("INSERT INTO effects VALUES ($1)", json.loads(job.payload)["order"])
                calls.append(time.perf_counter())

            began, cpu = time.perf_counter(), time.process_time()
            await manager.run(mode=QueueExecutionMode.drain, **settings)
        assert len(calls) == count
        return count / (calls[-1] - began), (time.process_time() - cpu) / count * 1e6

    return asyncio.run(run())


def rates(server):
    """Each entrant is its label, style, number of messages and target. pgqueuer runs by turns with them."""
    groups = {
        "does not use tx": [("def", "idle", 15_000, 2), ("async def", "idle_async", 15_000, 2)],
        "makes one INSERT": [
            ("def", "insert", 2_000, 0.7),
            ("async def", "insert_async", 2_000, 0.7),
            ("def, batch=100", "batch", 15_000, 4),
        ],
    }
    for (group, entrants), inserts in zip(groups.items(), (False, True), strict=True):
        default, tuned, ours = [], [], {entrant: [] for entrant in entrants}
        for _ in range(RUNS):
            count = 2_000 if inserts else 5_000
            default.append(in_fresh_process(pgqueuer_rate, server.create_database(), inserts, count, {}))
            tuned.append(in_fresh_process(pgqueuer_rate, server.create_database(), inserts, 2 * count, TUNED))
            for (_, style, count, _), results in ours.items():
                results.append(in_fresh_process(seawall_rate, fill(server.create_database(), count), style, count))
        default, tuned = statistics.median_low(default), statistics.median_low(tuned)
        print(f"a handler that {group}, median of {RUNS}; pgqueuer: {shown(*default)}; tuned: {shown(*tuned)}")
        for (label, *_, target), results in ours.items():
            rate, cpu = statistics.median_low(results)
            report(label, f"{shown(rate, cpu)}, {rate / tuned[0]:.2f} of tuned", rate / default[0], target)


def shown(rate, cpu):
    return f"{rate:,.0f}/s, {cpu:.0f} us of CPU"


def publish(server, count=10_000):
    rows = [{**DATA, "order": number} for number in range(count)]

    async def pgqueuer(url):
        connection, queries = await pgqueuer_queries(url)
        await queries.install()
        began = time.perf_counter()
        await queries.enqueue(["paid"] * count, [json.dumps(row).encode() for row in rows], [0] * count)
        seconds = time.perf_counter() - began
        await connection.close()
        return count / seconds

    def seawall(url):
        with contextlib.closing(Store(fill(url, 1))) as store, store.engine.connect() as tx:
            began = time.perf_counter()
            store.publish_many(tx, "order.paid", rows)
            tx.commit()
            return count / (time.perf_counter() - began)

    pairs = [(asyncio.run(pgqueuer(server.create_database())), seawall(server.create_database())) for _ in range(RUNS)]
    peer, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"publishing {count:,} at once, median of {RUNS}; pgqueuer: {peer:,.0f}/s")
    report("publish_many", f"{ours:,.0f}/s", ours / peer, 1)


def hot_key(server, count=600):
    print(f"round trips for each of {count:,} messages with one key")
    for style in ("idle", "insert", "insert_async"):
        with at_a_distance(fill(server.create_database(), count, "one hot key"), 0) as (url, round_trips):
            rate, _ = in_fresh_process(seawall_rate, url, style, count)
            report(style, f"{rate:,.0f}/s", round_trips.value / count, 5, at_most=True)


def work(url):
    store = Store(url)
    declare(store, "insert", [])
    asyncio.run(store.worker().run())


def scaling(server, seconds=3):
    def rate(workers, keys):
        direct = fill(server.create_database(), 2500 * (seconds + 1) * workers // 4, keys)
        with at_a_distance(direct, 0.01) as (url, _), contextlib.ExitStack() as stack:
            for _ in range(workers):
                (worker := PROCESSES.Process(target=work, args=[url])).start()
                stack.callback(worker.join)
                stack.callback(worker.kill)
            engine = sa.create_engine(direct, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
            connection = stack.enter_context(engine.connect())

            def handled():
                return connection.scalar(sa.text("SELECT count(*) FROM effects"))

            wait_until(lambda: handled() > 150 * workers)
            before, began = handled(), time.perf_counter()
            time.sleep(seconds)
            return (handled() - before) / (time.perf_counter() - began)

    print("four workers against one, 10 ms from the database, with one INSERT for each message")
    for keys in ("no key", "100 keys"):
        one, four = rate(1, keys), rate(4, keys)
        report(keys, f"{four:,.0f}/s against {one:,.0f}/s", four / one, 3)


def urgent_waits(url):
    store, flood, arrived = Store(url), [], threading.Event()
    declare(store, "idle", flood)
    store.handler("password.reset", name="urgent")(lambda tx, message: arrived.set())

    def ping():
        arrived.clear()
        with store.engine.begin() as tx:
            store.publish(tx, "password.reset", {})
            committing = time.perf_counter()
        assert arrived.wait(60)
        return time.perf_counter() - committing

    async def run():
        async with store.worker():
            await asyncio.to_thread(wait_until, lambda: flood)
            return [await asyncio.to_thread(ping) for _ in range(9)]

    waits = asyncio.run(run())
    assert store.status().outbox, "the flood must outlast the pings"
    return waits


def urgent(server, count=100_000):
    waits = in_fresh_process(urgent_waits, fill(server.create_database(), count))
    print(f"seconds for an urgent message behind {count:,} in another topic")
    report("median of 9", f"the longest took {max(waits):.2f}", statistics.median(waits), 0.1, at_most=True)


def main():
    parts = {each.__name__: each for each in (rates, publish, hot_key, scaling, urgent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    with PostgreSQL(fsync=True) as server:
        for name in parser.parse_args().parts or parts:
            parts[name](server)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
