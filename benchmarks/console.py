"""Each page of the console, on a store with a million queued messages, 100,000 dead letters and 100,000 sagas.

The target is 300 ms. A page is asked for five times through WSGI, and its median is given. Beside it is the CPU time
of this process and the database server, which on a busy machine says more. It needs Linux. The rows are written
straight into the tables: 80% of the messages are ready, 10% delayed, 5% retrying and 5% blocked behind their key.

python -m benchmarks.console [sqlite] [postgresql] [mariadb]
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa
from werkzeug.test import Client

from seawall.console import Console
from seawall.durable import Saga, Store
from seawall.durable._db.schema import DEAD, HEAD, NOT_DUE, POSTPONED, READY, UNPLACED, backlog_samples, queue
from seawall.durable._queue.samples import MINUTE
from seawall.durable._queue.status import OUTBOX
from seawall.durable.sagas._records import sagas
from tests.support.databases import KINDS, fresh_database, shared_server

TARGET_MS = 300
NAMES = ["receipts", "ledger", "search", "webhooks"]
CAUSE = "GiveUp: no address for order #"
GROUP = {"subscription": "receipts", "cause": CAUSE}
PAGES = [
    ("/", {}),
    ("/subscription", {"name": "receipts", "range": "day"}),
    *(("/messages", {"state": state}) for state in ("retrying", "in_flight", "delayed", "ready")),
    ("/messages", {"state": "ready", "page": 200}),
    ("/messages", {"state": "retrying", "subscription": "ledger"}),
    ("/messages", {"state": "retrying", "subscription": "receipts"}),
    ("/message", {"number": 500_000}),
    ("/dead-letters", {}),
    ("/dead-letters", {"find": "order-77"}),
    ("/dead-letters/group", GROUP),
    ("/dead-letters/group", {**GROUP, "page": 200}),
    ("/dead-letters/confirm", {**GROUP, "action": "replay"}),
    ("/sagas", {}),
    ("/sagas", {"state": "completed"}),
    ("/sagas", {"state": "stuck"}),
    ("/sagas", {"name": "checkout"}),
    ("/saga", {"id": "first"}),
    ("/workers", {}),
]
THOUSAND = sa.Table("thousand", sa.MetaData(), sa.Column("n", sa.BigInteger))


def fill(store):
    for name in NAMES:
        store.handler("order.paid", name=name)(lambda tx, message: None)
    checkout = store.register(Saga("checkout").step("charge", print, undo=None))
    store.migrate()
    THOUSAND.create(store.engine)
    now, high, low = round(time.time() * 1000), THOUSAND.alias(), THOUSAND.alias()
    n = high.c.n * 1000 + low.c.n
    text = sa.literal("order-") + sa.cast(n, sa.String(20))

    def add(table, thousands, values):
        columns = [each if isinstance(each, sa.ColumnElement) else sa.literal(each) for each in values.values()]
        rows = sa.select(*columns).select_from(high.join(low, sa.true())).where(high.c.n < thousands)
        with store.engine.begin() as tx:
            tx.execute(sa.insert(table).from_select(list(values), rows))

    with store.engine.begin() as tx:
        tx.execute(sa.insert(THOUSAND), [{"n": each} for each in range(1000)])
        store.start(tx, checkout, id="first")
        first = tx.execute(sa.select(sagas)).one()._asdict()
        counts = {"backlog": 250_000, "retrying": 0, "dead_letters": 0}
        minutes = [(now // MINUTE - ago) * MINUTE for ago in range(24 * 60)]
        samples = [{"sampled_at": at, "subscription": name, **counts} for at in minutes for name in (OUTBOX, *NAMES)]
        tx.execute(sa.insert(backlog_samples), samples)

    message = {
        "id": text,
        "source": "shop",
        "topic": "order.paid",
        "payload": f'"{"x" * 200}"',
        "size": 202,
        "ordering_key": n,
    }
    message |= {"subscription": sa.case(dict(enumerate(NAMES)), value=n % len(NAMES)), "queued_at": now - n}
    failed = {"position": HEAD, "last_error": "GiveUp: no address for order 8812", "subscription": "receipts"}
    later = now + 86_400_000
    add(queue, 800, message | {"due_at": 0, "state": READY, "position": UNPLACED})
    add(queue, 100, message | {"due_at": later + n, "queued_at": later + n})
    add(queue, 50, message | {"due_at": NOT_DUE, "position": n + 1})
    add(queue, 50, message | failed | {"due_at": later, "state": POSTPONED, "failing_since": now - n, "cause": CAUSE})
    cause = sa.case((n % 10 == 0, sa.literal("KeyError: field-") + sa.cast(n % 1000, sa.String(20))), else_=CAUSE)
    add(queue, 100, message | failed | {"due_at": NOT_DUE, "state": DEAD, "dead_at": now - n, "cause": cause})
    ended = {"id": text, "state": sa.case((n % 100 == 0, "stuck"), else_="completed"), "started_at": now - n}
    add(sagas, 100, {name: value for name, value in first.items() if value is not None} | ended)
    if store.engine.name == "postgresql":  # as autovacuum would within a minute
        with store.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")


def cpu_seconds(pid):
    """Of a process and its children."""
    total = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            total += int((thread / "schedstat").read_text().split()[0]) / 1e9
            total += sum(map(cpu_seconds, (thread / "children").read_text().split()))
    return total


def measure(store, server_pid):
    def spent():
        return time.process_time() + (cpu_seconds(server_pid) if server_pid else 0)

    client, slowest = Client(Console(store, authorize=lambda request: "benchmark")), 0
    for path, query in PAGES:
        times, cpu = [], []
        for _ in range(5):
            before, began = spent(), time.perf_counter()
            assert client.get(path, query_string=query).status_code == 200
            times.append((time.perf_counter() - began) * 1000)
            cpu.append((spent() - before) * 1000)
        slowest = max(slowest, median := statistics.median(times))
        asked = " ".join(f"{name}={value}" for name, value in query.items() if name != "cause")
        verdict = "  MISSED" * (median > TARGET_MS)
        print(f"{median:6.0f} ms, CPU {statistics.median(cpu):4.0f} ms  {path} {asked}{verdict}")
    before = spent()
    store.status()
    print(f"The exact status took {spent() - before:.1f} s of CPU. The load average is {os.getloadavg()[0]:.1f}.")
    return slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="DATABASE")
    slowest = 0
    for kind in parser.parse_args().kinds or KINDS:
        print(kind, flush=True)
        with tempfile.TemporaryDirectory() as folder, fresh_database(kind, Path(folder)) as url:
            store = Store(url)
            fill(store)
            slowest = max(slowest, measure(store, None if kind == "sqlite" else shared_server(kind).process.pid))
            store.close()
    sys.exit(slowest > TARGET_MS)


if __name__ == "__main__":
    main()
