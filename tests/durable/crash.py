"""A shop sends orders through Redis to a ledger, while workers, the broker and the database are killed and frozen.

Each worker process serves both services. A seed fixes the orders and the faults, not their timing.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import redis
import sqlalchemy as sa

from seawall.durable import Store, _cloudevents
from seawall.durable.brokers import RedisStreams
from tests.durable.support import effect, effects, effects_in, record, tables
from tests.support.brokers import durable_redis_server
from tests.support.databases import SERVERS, quick_to_connect
from tests.support.processes import wait_until

LEASE = 1.5
WORKERS = 4
KEYS = 40
FAULTS = ("kill a worker", "freeze a worker", "restart the broker", "restart the database")


def services(shop_url, ledger_url, broker_url):
    shop, ledger = Store(shop_url, lease=LEASE, source="shop"), Store(ledger_url, lease=LEASE)
    settings = {"attempts": 30, "backoff": 0.01, "timeout": 3}
    shop.route("order.*", RedisStreams(broker_url), **settings)
    ledger.listen(RedisStreams(broker_url), "order.*", group="ledger")

    @ledger.handler("order.paid", name="ledger", **settings)
    def book(tx, message):
        record(tx, message)
        if message.data % 50 == 0 and message.attempt == 1:
            raise RuntimeError("a failure after the effect")

    return shop, ledger


def place_orders(shop, numbers, rolled_back, pause):
    """Each order is an effect in the shop's own table and a message, in one transaction."""
    for number in numbers:
        time.sleep(pause)
        try:
            with shop.engine.connect() as tx:
                tx.execute(effect(number))
                shop.publish(tx, "order.paid", number, key=str(number % KEYS))
                tx.rollback() if number in rolled_back else tx.commit()
        except sa.exc.DBAPIError:  # whether it committed is read from the table afterwards
            time.sleep(0.1)


def count_effects(store):
    with contextlib.suppress(sa.exc.DBAPIError), store.engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(effects))
    return 0


def audit(committed, sent, booked, rolled_back):
    by_key = defaultdict(list)
    for number in booked:
        by_key[number % KEYS].append(number)
    return {
        "lost": len(set(committed) - set(booked)),
        "sent though not committed": len((set(sent) | set(booked)) - (set(committed) - rolled_back)),
        "doubled": len(booked) - len(set(booked)),
        "keys out of order": sum(numbers != sorted(numbers) for numbers in by_key.values()),
    }


def run(kind, folder, *, messages, rounds, seed):
    """Returns what went wrong, which should be all zeros, and what happened."""
    chance = random.Random(seed)
    total = messages * 11 // 10
    rolled_back = set(chance.sample(range(total), total - messages))
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(durable_redis_server(folder))
        database = None if kind == "sqlite" else stack.enter_context(SERVERS[kind]())
        urls = [database.create_database() if database else f"sqlite:///{folder}/{name}.db" for name in "ab"]
        urls = [quick_to_connect(url) for url in urls]
        shop, ledger = stores = services(*urls, broker.url)
        for store in stores:
            stack.callback(store.close)
            store.migrate()
            tables.create_all(store.engine)

        def start_worker():
            return stack.enter_context(worker_process(folder, work, *urls, broker.url))

        def inflict(fault):
            index = chance.randrange(WORKERS)
            if fault == "kill a worker":
                workers[index].kill()
                workers[index] = start_worker()
            elif fault == "freeze a worker":
                os.kill(workers[index].pid, signal.SIGSTOP)
                time.sleep(LEASE * 1.5)
                os.kill(workers[index].pid, signal.SIGCONT)
            else:
                server = broker if fault == "restart the broker" else database
                server.kill()
                time.sleep(0.3)
                server.start()

        workers = [start_worker() for _ in range(WORKERS)]
        wait_until(lambda: all((folder / f"worker-{worker.pid}.log").exists() for worker in workers), timeout=90)
        kinds = FAULTS if database else FAULTS[:-1]
        faults = [fault for _ in range(rounds) for fault in chance.sample(kinds, len(kinds))]
        # Orders come in waves, and each fault strikes while its own wave is being placed and booked.
        with ThreadPoolExecutor(1) as publisher:
            for wave, fault in enumerate(faults):
                numbers = range(total * wave // len(faults), total * (wave + 1) // len(faults))
                booked_before = count_effects(ledger)
                placing = publisher.submit(place_orders, shop, numbers, rolled_back, pause=0.002)
                goal = booked_before + chance.randrange(1, len(numbers) // 4)
                wait_until(lambda goal=goal: count_effects(ledger) >= goal, timeout=120, what="work to go on")
                inflict(fault)
                placing.result()
        committed = [int(what) for what in effects_in(shop)]
        with contextlib.suppress(AssertionError):  # the audit then tells what is missing
            wait_until(
                lambda: count_effects(ledger) >= len(committed) and not any(s.status().backlog for s in stores),
                timeout=120,
            )
        with redis.Redis.from_url(broker.url) as client:
            sent = [_cloudevents.decode(fields[b"body"], topic="-").data for _, fields in client.xrange("seawall")]
        wrong = audit(committed, sent, [int(what) for what in effects_in(ledger)], rolled_back)
        wrong["dead letters"] = sum(store.status().dead_letters for store in stores)
        wrong["workers that ended by themselves"] = sum(not worker.is_alive() for worker in workers)
        wrong["missing at the broker"] = len(set(committed) - set(sent))
        return wrong, {"committed": len(committed), "copies sent": len(sent) - len(set(sent)), **Counter(faults)}


@contextlib.contextmanager
def worker_process(folder, work, *urls):
    """Forked from a process that has done the imports, which cost more than a worker's whole share of the work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "psycopg", "pymysql"])
    worker = context.Process(target=_logging_to, args=[folder, work, *urls])
    worker.start()
    try:
        yield worker
    finally:
        worker.kill()
        worker.join()


def _logging_to(folder, work, *urls):
    logging.basicConfig(filename=folder / f"worker-{os.getpid()}.log")
    work(*urls)


def work(*urls):
    async def both():
        await asyncio.gather(*(store.worker().run() for store in stores))

    stores = services(*urls)
    asyncio.run(both())
