"""The shop for ten minutes, under steady load and rolling faults: does anything grow? Linux only, for /proc.

Records are kept for 90 s, and the stores' own maintenance tasks run at each sample, not every ten minutes. Inventory is
killed in each round, and its process is not measured, since a restart hides a leak: billing runs the same code of
Seawall's.
The exit status is 1 unless all is flat and the books agree.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import httpx2
import sqlalchemy as sa

from examples.shop import audit, customers, faults, settings
from seawall.durable import Store, metadata
from tests.examples.support import running_shop
from tests.support.processes import wait_until

ORDERS_A_SECOND = 4
KEEP = 90
SAMPLE_EVERY = 2.5
FAULT_SECONDS, CALM_SECONDS = 6, 9
KILLED = "inventory"
FAULTS = [
    ("billing", "hang"),
    ("recommendations", "hang"),
    ("inventory", "fail"),
    ("mail", "fail"),
    ("billing", "flaky"),
    ("inventory", "hang"),
    ("recommendations", "fail"),
    ("billing", "fail"),
]
ROUND = len(FAULTS) * (FAULT_SECONDS + CALM_SECONDS)
# A measure is flat if its mean in the last round is at most `factor` times that in the third last, plus `slack`.
# Rows that were never deleted would be twice as many.
ALLOWED = {"MiB": (1.02, 1), "threads": (1.1, 3), "sockets": (1.1, 5), "files": (1.1, 5), "rows": (1.2, 20)}

Sample = dict[tuple[str, str, str], float]


def pid_of(service: str) -> int:
    return int((settings.DATA / f"{service}.pid").read_text())


def sample(stores: dict[str, Store]) -> Sample:
    found: Sample = {}
    for service in (each for each in settings.SERVICES if each != KILLED):
        process = Path("/proc", str(pid_of(service)))
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        sockets = []
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sockets.append(os.readlink(descriptor).startswith("socket:"))
        found[service, "", "MiB"] = int(status["VmRSS"].split()[0]) / 1024
        found[service, "", "threads"] = int(status["Threads"])
        found[service, "", "sockets"], found[service, "", "files"] = sockets.count(True), sockets.count(False)
    for service, store in stores.items():
        for maintenance_task in store._maintenance_tasks:
            maintenance_task()
        with store._database.open("read") as connection:
            for name, table in metadata.tables.items():
                found[service, name, "rows"] = connection.scalar(sa.select(sa.func.count()).select_from(table))
    return found


async def roll_faults(checkout: Store) -> None:
    for part, fault in itertools.cycle(FAULTS):
        faults.switch(part, fault)
        await asyncio.sleep(FAULT_SECONDS)
        faults.switch(part, None)
        await asyncio.gather(asyncio.sleep(CALM_SECONDS), asyncio.to_thread(checkout.dead_letters.replay))


async def kill_in_each_round(rounds: int) -> None:
    """While it hangs, so that it dies with requests in hand. The shop starts it again."""
    moment = FAULTS.index((KILLED, "hang")) * (FAULT_SECONDS + CALM_SECONDS) + FAULT_SECONDS / 2
    for _ in range(rounds):
        await asyncio.sleep(moment)
        os.kill(pid_of(KILLED), signal.SIGKILL)
        await asyncio.sleep(ROUND - moment)


async def shop_steadily(seconds: float) -> collections.Counter[str]:
    answers = collections.Counter[str]()

    async def visit(number: int) -> None:
        answers[f"page {(await client.get('/products/hat', headers={'Authorization': 'browser'})).status_code}"] += 1
        answers[f"order {(await customers.buy(client, number)).status_code}"] += 1

    began = time.monotonic()
    limits = httpx2.Limits(max_connections=100, keepalive_expiry=2)
    client = httpx2.AsyncClient(base_url=settings.url("checkout"), timeout=30, limits=limits, trust_env=False)
    async with client, asyncio.TaskGroup() as visits:
        for number in range(round(seconds * ORDERS_A_SECOND)):
            await asyncio.sleep(began + number / ORDERS_A_SECOND - time.monotonic())
            visits.create_task(visit(number))
    return answers


async def soak(rounds: int, stores: dict[str, Store]) -> list[list[Sample]]:
    samples: list[list[Sample]] = [[] for _ in range(rounds)]
    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        rolling = tasks.create_task(roll_faults(stores["checkout"]))
        tasks.create_task(kill_in_each_round(rounds))
        load = tasks.create_task(shop_steadily(rounds * ROUND))
        while (index := int((time.monotonic() - began) / ROUND)) < rounds:
            samples[index].append(await asyncio.to_thread(sample, stores))
            await asyncio.sleep(SAMPLE_EVERY)
        rolling.cancel()
    print("answers:", dict(sorted(load.result().items())))
    return samples


def report(samples: list[list[Sample]]) -> bool:
    print(f"{'mean in each round of':>34} {ROUND} s")
    verdicts = []
    for key in samples[0][0]:
        means = [statistics.fmean(each[key] for each in of_round) for of_round in samples]
        factor, slack = ALLOWED[key[2]]
        verdicts.append(flat := means[-1] <= means[-3] * factor + slack)
        if any(means):
            name = " ".join(filter(None, key))
            print(f"{name:40}", *(f"{mean:8.1f}" for mean in means), " flat" if flat else " GROWS")
    return all(verdicts)


@click.command()
@click.option("--rounds", type=click.IntRange(min=4), default=5, help=f"Of all the faults, {ROUND} s each.")
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, running_shop(Path(folder), SHOP_KEEP_KEYS=str(KEEP)) as shop:
        stores = {
            service: Store(settings.database(service), keep_marks=KEEP, keep_sagas=KEEP)
            for service in ("checkout", "billing", "inventory")
        }
        flat = report(asyncio.run(soak(rounds, stores)))
        for part in faults.PARTS:
            faults.switch(part, None)
        stores["checkout"].dead_letters.replay()
        wait_until(lambda: not (status := stores["checkout"].status()).sagas and not status.backlog, timeout=120)
        print(books := audit.audit())
        restarts = shop.output().count(" is starting on ") - len(settings.SERVICES)
        print(f"{rounds} kills, {restarts} restarts, {shop.output().count('Traceback')} tracebacks in the log")
    whole = books.orders == rounds * ROUND * ORDERS_A_SECOND and books.receipts == books.confirmed
    passed = flat and whole and not books.problems and restarts == rounds
    print("All is flat, and the books agree." if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
