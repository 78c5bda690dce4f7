"""Each way to use the store, on each database: operations a second, and the process's CPU time for each.

Every run is a fresh process with one worker at its defaults. Each database waits for the disk when it commits.

python -m benchmarks.store [sqlite] [postgresql] [mariadb]
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import sqlalchemy as sa
from werkzeug.test import Client

from seawall import idempotency
from seawall.durable import Saga, Store
from seawall.durable.brokers import Incoming
from tests.support.databases import KINDS, MariaDB, PostgreSQL, quick_to_connect

INSERT = sa.text("INSERT INTO effects VALUES (:n)")


def prepared(store, messages=0):
    store.migrate()
    with store.engine.begin() as tx:
        tx.exec_driver_sql("CREATE TABLE effects (n INTEGER)")
        store.publish_many(tx, "order.paid", range(messages))
    return store


def handler(url, count, function, **settings):
    store = Store(url)
    store.handler("order.paid", name="bench", **settings)(function)
    return prepared(store, count).drain


def idle(tx, message):
    pass


def insert(tx, message):
    tx.execute(INSERT, {"n": message.data})


def insert_all(tx, messages):
    tx.execute(INSERT, [{"n": message.data} for message in messages])


def django_handler(url, count, max_age):
    import django
    from django.conf import settings
    from django.db import connection

    url = sa.make_url(url)
    database = {"ENGINE": f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}"}
    database |= {"NAME": url.database, "USER": url.username or "", "HOST": url.host or "", "PORT": url.port or ""}
    settings.configure(INSTALLED_APPS=["seawall.django"], DATABASES={"default": {**database, "CONN_MAX_AGE": max_age}})
    django.setup()
    import seawall.django

    @seawall.django.handler("order.paid", name="bench")
    def book(message):
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO effects VALUES (%s)", [message.data])

    return prepared(seawall.django.store, count).drain


class Broker:
    """It confirms at once, and has `count` messages waiting."""

    def __init__(self, count=0):
        body = b'{"order": 7}'
        self.waiting = [Incoming("order.paid", body, id=str(n), content_type="application/json") for n in range(count)]

    async def send(self, outgoing):
        pass

    async def subscribe(self, topics, group):
        return self

    async def receive(self, limit):
        await asyncio.sleep(0 if self.waiting else 0.01)
        return self.waiting[:limit]

    async def acknowledge(self, batch):
        del self.waiting[: len(batch)]

    async def close(self):
        pass


def route(url, count):
    store = Store(url)
    store.route("order.paid", Broker())
    return prepared(store, count).drain


def listen(url, count):
    store = Store(url)
    store.listen(Broker(count), "order.paid", group="bench")
    store.handler("order.paid", name="bench")(idle)
    return prepared(store).drain


def sagas(url, count):
    store, saga = Store(url), Saga("bench")
    for name in ("one", "two", "three"):
        saga.step(name, lambda step: step.input, undo=lambda step: None)
    store.register(saga)
    with prepared(store).engine.begin() as tx:
        for number in range(count):
            store.start(tx, saga, number)
    return store.drain


def keyed_requests(url, count):
    def app(environ, start_response):
        start_response("201 Created", [("Content-Type", "text/plain")])
        return [b"charged"]

    keyed = idempotency.WSGIMiddleware(app, store=prepared(Store(url)), scope=lambda request: "ada")

    def post(number):
        return Client(keyed).post("/charges", headers={"Idempotency-Key": str(number)}, buffered=True).status_code

    def run():
        with ThreadPoolExecutor(8) as callers:
            assert set(callers.map(post, range(count))) == {201}

    return run


WAYS = {
    "a handler that does not use tx": (partial(handler, function=idle), 5000),
    "a handler with one INSERT": (partial(handler, function=insert), 1000),
    "the same with batch=100": (partial(handler, function=insert_all, batch=100), 5000),
    "Django's handler, CONN_MAX_AGE=0": (partial(django_handler, max_age=0), 300),
    "Django's handler, CONN_MAX_AGE=60": (partial(django_handler, max_age=60), 1000),
    "a route": (route, 5000),
    "listen, and a handler without tx": (listen, 5000),
    "a saga of three steps": (sagas, 500),
    "a request with an idempotency key": (keyed_requests, 500),
}


def measure(way, url):
    prepare, count = WAYS[way]
    run = prepare(url, count)
    began, cpu = time.perf_counter(), time.process_time()
    run()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    with contextlib.closing(Store(url)) as store:
        assert (store.status().backlog, store.status().dead_letters) == (0, 0)
    return f"{count / seconds:8,.0f}/s {cpu / count * 1e6:7,.0f} us of CPU"


@contextlib.contextmanager
def new_databases(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/store.db"
        return
    with PostgreSQL(fsync=True) if kind == "postgresql" else MariaDB("--innodb-flush-log-at-trx-commit=1") as server:
        yield lambda: quick_to_connect(server.create_database())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="|".join(KINDS))
    for kind in parser.parse_args().kinds or KINDS:
        print(kind)
        with new_databases(kind) as new_database:
            for way in WAYS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    print(f"  {way:38}{process.submit(measure, way, new_database()).result()}", flush=True)


if __name__ == "__main__":
    main()
