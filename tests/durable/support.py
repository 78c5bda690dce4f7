import asyncio
import contextlib
import os
import subprocess
import sys
import textwrap
import time

import pytest
import sqlalchemy as sa

from seawall.durable._db.schema import queue
from seawall.durable.brokers._contract import Incoming
from tests.support.docs import ROOT

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
on_postgresql = pytest.mark.parametrize("kind", ["postgresql"])
on_mariadb = pytest.mark.parametrize("kind", ["mariadb"])
on_servers = pytest.mark.parametrize("kind", ["postgresql", "mariadb"])

tables = sa.MetaData()
# It has no unique constraint, so an effect that happens twice shows twice.
effects = sa.Table("effects", tables, sa.Column("seq", sa.Integer, primary_key=True), sa.Column("what", sa.String(200)))


def effect(what):
    return sa.insert(effects).values(what=str(what))


def record(tx, message):
    tx.execute(effect(message.data))


def effects_in(store):
    with store.engine.connect() as connection:
        return list(connection.scalars(sa.select(effects.c.what).order_by(effects.c.seq)))


def publish(store, *data, topic="order.paid", **options):
    with store.engine.begin() as tx:
        return [store.publish(tx, topic, each, **options) for each in data]


def publish_many(store, data_and_keys):
    writes = [store.publication("order.paid", data, key=key) for data, key in data_and_keys]
    with store.engine.begin() as tx:
        tx.execute(writes[0].statement, [write.parameters for write in writes])


def end_first_leases(store):
    with store.engine.begin() as tx:
        tx.execute(queue.update().where(queue.c.lease.is_not(None)).values(due_at=1))


def of_type(emitted, kind):
    return [event for event in emitted if isinstance(event, kind)]


async def eventually(condition, timeout=40):
    give_up = time.monotonic() + timeout
    while not (value := await asyncio.to_thread(condition)):
        assert time.monotonic() < give_up, f"waited {timeout} s in vain"
        await asyncio.sleep(0.01)
    return value


class Heart:
    beats = 0

    def heartbeat(self, name, max_age):
        return self

    def beat(self):
        self.beats += 1

    def stop(self):
        pass


class MemoryBroker:
    """`before_send` may wait or raise. What is put in `waiting` comes again until it is acknowledged."""

    def __init__(self, before_send=None):
        self.before_send, self.sent, self.waiting, self.receivers, self.closed = before_send, [], [], 0, 0

    @property
    def data(self):
        return [outgoing.message.data for outgoing in self.sent]

    def put(self, body, topic="order.paid", **facts):
        self.waiting.append(Incoming(topic, body, **facts))

    async def send(self, outgoing):
        if self.before_send:
            await self.before_send(outgoing)
        self.sent.append(outgoing)

    async def subscribe(self, topics, group):
        self.receivers += 1
        return _Receiver(self)

    async def acknowledge(self, batch):
        del self.waiting[: len(batch)]

    async def close(self):
        self.closed += 1


class _Receiver:
    def __init__(self, broker):
        self.broker, self.acknowledge = broker, broker.acknowledge

    async def receive(self, limit):
        await asyncio.sleep(0 if self.broker.waiting else 0.02)
        return self.broker.waiting[:limit]

    async def close(self):
        self.broker.receivers -= 1


def write_app(folder, url, handlers, lease=30):
    """app.py, with `store` and these handlers."""
    head = f"""
        import os, pathlib, signal, time
        import sqlalchemy as sa
        from seawall.durable import Store
        store = Store({url!r}, lease={lease})
        def record(tx, what):
            tx.execute(sa.text("INSERT INTO effects (what) VALUES (:what)"), {{"what": what}})
    """
    (folder / "app.py").write_text(textwrap.dedent(head) + textwrap.dedent(handlers))


@contextlib.contextmanager
def process(folder, *arguments, **environment):
    """Python with these arguments. Its output goes to `.log`, a path."""
    log = folder / f"{time.monotonic_ns()}.log"
    with log.open("w") as output:
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
    child.log = log
    try:
        yield child
    finally:
        child.kill()
        child.wait()


def worker_process(folder, *options):
    return process(folder, "-m", "seawall", "worker", "app:store", *options)
