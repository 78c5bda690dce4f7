"""Four workers book a stream of orders, while they are killed and frozen, and PostgreSQL fails over to its standby.

Replication is asynchronous, so the failover may lose the last commits. The orders that count are those that the new
primary has. Each of them must be booked once, and in the order of its key.
"""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from seawall.durable import Store
from tests.durable.crash import worker_process
from tests.support.databases import PostgreSQL
from tests.support.processes import program, wait_until

WORKERS, KEYS = 4, 200
# Each message goes to a batch handler. One in this many, on the same keys, also goes to a handler of single messages.
ALSO_ALONE = 23

TABLES = """
    CREATE TABLE orders (number INTEGER);
    CREATE TABLE bookings (seq BIGSERIAL, handler TEXT, number INTEGER)
"""
ORDER = sa.text("INSERT INTO orders SELECT unnest(CAST(:numbers AS INTEGER[]))")
BOOK = sa.text("INSERT INTO bookings (handler, number) SELECT :handler, unnest(CAST(:numbers AS INTEGER[]))")
AUDIT = f"""
    WITH expected AS (
        SELECT 'batch' AS handler, number FROM orders
        UNION ALL SELECT 'single', number FROM orders WHERE number % {ALSO_ALONE} = 0
    ), booked AS (
        SELECT handler, number, lag(number) OVER (PARTITION BY handler, number % {KEYS} ORDER BY seq) AS previous
        FROM bookings
    )
    SELECT
        (SELECT count(*) FROM (TABLE expected EXCEPT SELECT handler, number FROM booked) AS each) AS lost,
        (SELECT count(*) FROM (SELECT handler, number FROM booked EXCEPT TABLE expected) AS each) AS "never ordered",
        (SELECT count(*) - count(DISTINCT (handler, number)) FROM booked) AS doubled,
        (SELECT count(*) FROM booked WHERE previous > number) AS reordered
"""


class Standby(PostgreSQL):
    """It streams from `primary` until it is promoted."""

    def __init__(self, primary):
        self.primary = primary
        super().__init__()

    def commands(self):
        copy = [program("pg_basebackup", package="postgresql"), "-D", self.data, "-R", "-c", "fast", "--no-sync"]
        return [*copy, "-h", "127.0.0.1", "-p", self.primary.port, "-U", "postgres"], super().commands()[1]

    def catch_up(self, timeout):
        [(position,)] = self.primary.execute("SELECT pg_current_wal_flush_lsn()")
        has_it = f"SELECT 1 WHERE pg_last_wal_receive_lsn() >= '{position}'"
        wait_until(lambda: self.execute(has_it), timeout=timeout, what="the standby to catch up")


def ledger(url, lease):
    store = Store(url, lease=lease)
    settings = {"backoff": 0.01, "timeout": 3 * lease}

    @store.handler("order.*", name="batch", batch=100, concurrency=3, **settings)
    def book_all(tx, messages):
        tx.execute(BOOK, {"handler": "batch", "numbers": [message.data for message in messages]})
        if any(message.data % 997 == 0 and message.attempt == 1 for message in messages):
            raise ConnectionResetError("a failure after the effect")

    @store.handler("order.large", name="single", concurrency=3, **settings)
    def book(tx, message):
        tx.execute(BOOK, {"handler": "single", "numbers": [message.data]})

    return store


def work(url, lease):
    asyncio.run(ledger(url, lease).worker().run())


def place_orders(store, numbers):
    """A key's orders are on two topics, so the outbox's tour of topics is put to the test too."""
    for start in range(0, len(numbers), KEYS):
        part = numbers[start : start + KEYS]
        try:
            with store.engine.begin() as tx:
                tx.execute(ORDER, {"numbers": list(part)})
                for topic, is_large in (("order.small", False), ("order.large", True)):
                    rows = [number for number in part if (number % ALSO_ALONE == 0) == is_large]
                    store.publish_many(tx, topic, rows, key=lambda number: str(number % KEYS))
        except sa.exc.OperationalError:  # whether it committed is read from the table afterwards
            time.sleep(0.2)


def booked(store):
    """Roughly, and at no cost however many there are."""
    with contextlib.suppress(sa.exc.DBAPIError), store.engine.connect() as connection:
        return connection.scalar(sa.text("SELECT last_value FROM bookings_seq_seq"))
    return 0


def is_empty(store):
    rows_left = "SELECT EXISTS (SELECT FROM seawall_outbox) OR EXISTS (SELECT FROM seawall_queue WHERE dead_at IS NULL)"
    with store.engine.connect() as connection:
        return not connection.scalar(sa.text(rows_left))


def run(folder, *, messages, rounds, seed, lease=1.5):
    """Returns what went wrong, which should be all zeros, and what happened."""
    chance, patience = random.Random(seed), 120 + messages / 200
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(PostgreSQL())
        name = sa.make_url(primary.create_database()).database
        standby = stack.enter_context(Standby(primary))
        hosts = f"host=127.0.0.1:{primary.port}&host=127.0.0.1:{standby.port}"
        url = f"postgresql+psycopg://postgres@/{name}?{hosts}&target_session_attrs=read-write"
        store = stack.enter_context(contextlib.closing(ledger(url, lease)))
        store.migrate()
        with store.engine.begin() as tx:
            tx.exec_driver_sql(TABLES)

        def start_worker():
            return stack.enter_context(worker_process(folder, work, url, lease))

        def inflict(fault):
            worker = workers[index := chance.randrange(WORKERS)]
            if fault == "kill a worker":
                worker.kill()
                workers[index] = start_worker()
            elif fault == "freeze a worker":
                os.kill(worker.pid, signal.SIGSTOP)
                time.sleep(lease * 1.5)
                os.kill(worker.pid, signal.SIGCONT)
            else:
                primary.kill()
                standby.execute("SELECT pg_promote()")

        workers = [start_worker() for _ in range(WORKERS)]
        faults = ["kill a worker", "freeze a worker"] * rounds
        faults.insert(rounds, "fail over")
        # Orders come in waves, and each fault strikes while its own wave is being booked.
        with ThreadPoolExecutor(1) as publisher:
            for wave, fault in enumerate(faults):
                numbers = range(messages * wave // len(faults), messages * (wave + 1) // len(faults))
                if fault == "fail over":  # It may lose orders of its own wave only.
                    standby.catch_up(patience)
                goal = booked(store) + chance.randrange(len(numbers) // 8, len(numbers) // 2)
                placing = publisher.submit(place_orders, store, numbers)
                wait_until(lambda goal=goal: booked(store) >= goal, timeout=patience, what="work to go on")
                inflict(fault)
                placing.result()
        with contextlib.suppress(AssertionError):  # the audit then tells what is missing
            wait_until(lambda: time.sleep(0.1) or is_empty(store), timeout=patience)
        with store.engine.connect() as connection:
            wrong = dict(connection.execute(sa.text(AUDIT)).mappings().one())
            orders = connection.scalar(sa.text("SELECT count(*) FROM orders"))
        wrong["dead letters"] = store.status().dead_letters
        wrong["workers that ended by themselves"] = sum(not worker.is_alive() for worker in workers)
        return wrong, {"committed": orders, **Counter(faults)}
