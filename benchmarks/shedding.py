"""Goodput under overload and refusals under healthy load: uvicorn and FastAPI on loopback, with `timeout=` alone.

    python -m benchmarks.shedding [ROW ...] [--loop asyncio|uvloop] [--bare]

`--bare` leaves the middleware out. Arrivals are random (Poisson) and open-loop, and a client gives up at the timeout.
"""

import argparse
import asyncio
import math
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from fastapi import FastAPI

from seawall._drill.load import send
from seawall.asgi import Middleware
from tests.server.simulation import poisson
from tests.support.processes import Server, free_port

TIMEOUT = 1.0
WARM_UP = 2.0
SETTLED = 10 * TIMEOUT
OVERLOAD = 15 * TIMEOUT


class Row(NamedTuple):
    path: str
    capacity: int
    times: float
    target: float | None = None  # the least goodput; without one, the row is healthy and counts refusals
    burst: int = 0


ROWS = {
    "pool-2x": Row("/pool", 100, 2, 0.9),
    "pool-5x": Row("/pool", 100, 5, 0.9),
    "cpu-2x": Row("/cpu", 100, 2, 0.8),
    "cpu-5x": Row("/cpu", 100, 5, 0.8),
    "sync-2x": Row("/sync", 200, 2, 0.8),
    "sync-5x": Row("/sync", 200, 5, 0.8),
    "sync-cpu-5x": Row("/sync-cpu", 100, 5, 0.8),
    "pool-80%": Row("/pool", 100, 0.8),
    "cpu-80%": Row("/cpu", 100, 0.8),
    "sync-80%": Row("/sync", 200, 0.8),
    "mixed": Row("/mixed", 200, 1),
    "light": Row("/light", 1000, 1),
    "burst": Row("/wide", 800, 0.05, burst=200),
}


def application():
    app, pool, wide_pool, chance = FastAPI(), asyncio.Semaphore(5), asyncio.Semaphore(40), random.Random(1)

    @app.get("/pool")
    async def five_connections():
        async with pool:
            await asyncio.sleep(0.05)

    @app.get("/wide")
    async def forty_connections():
        async with wide_pool:
            await asyncio.sleep(0.05)

    @app.get("/sync-cpu")
    def compute():
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass

    @app.get("/cpu")
    async def compute_on_the_loop():
        compute()

    @app.get("/sync")
    def on_one_of_forty_threads():
        time.sleep(0.2)

    @app.get("/light")
    async def light():
        await asyncio.sleep(0.005)

    @app.get("/mixed")
    async def mixed():
        await asyncio.sleep(0.8 if chance.random() < 0.1 else 0.005)

    return app if os.environ.get("BARE") else Middleware(app, timeout=TIMEOUT)


def load(row, loop, bare):
    port, rate = free_port(), row.times * row.capacity
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.shedding:application", "--port", port]
    command += ["--loop", loop, "--log-level", "error", "--timeout-keep-alive", 60]
    phases = [(WARM_UP, min(rate, row.capacity / 2)), (0, row.burst), (3 if row.burst else OVERLOAD, rate)]
    with Server(command, port, env={**os.environ, "BARE": "1" if bare else ""}) as server:
        began, starved = time.monotonic(), seconds_starved(server.process.pid)
        samples = asyncio.run(send([port], poisson(random.Random(0), *phases), timeout=TIMEOUT, path=row.path))
        return samples, (seconds_starved(server.process.pid) - starved) / (time.monotonic() - began)


def seconds_starved(pid):
    """How long the server has waited for a core. On a busy machine, a CPU-bound row has that much less capacity.

    In a virtual machine, that includes the time which the host has taken from the average core.
    """
    if not (figures := Path(f"/proc/{pid}/schedstat")).exists():
        return math.nan
    stolen_ticks = int(Path("/proc/stat").read_text().split()[8])
    return int(figures.read_text().split()[1]) / 1e9 + stolen_ticks / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def goodput(samples, start, end):
    return sum(each.ok and start <= each.due + each.latency - WARM_UP < end for each in samples) / (end - start)


def report(row, samples):
    if row.target is None:
        refused, failed = sum(each.status == 503 for each in samples), sum(not each.ok for each in samples)
        verdict = "met" if refused < len(samples) / 1000 else "MISSED"
        median = statistics.median(each.latency for each in samples) * 1000
        return f"refused {refused} of {len(samples)} ({verdict}); failed in any way {failed}; median {median:.1f} ms"
    early, settled = goodput(samples, 0, 5) / row.capacity, goodput(samples, SETTLED, OVERLOAD) / row.capacity
    # Of all that were not refused, so that a request that timed out counts too.
    taken = sorted(each.latency for each in samples if each.due >= WARM_UP + SETTLED and each.status != 503)
    p99 = taken[int(0.99 * len(taken))]
    verdict = "met" if settled >= row.target and p99 < TIMEOUT else "MISSED"
    return f"first 5 s {early:4.0%}; from 10 s {settled:4.0%}, p99 {p99 * 1000:4.0f} ms ({row.target:.0%}: {verdict})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS).replace("%", "%%"))
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    parser.add_argument("--bare", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    for name in arguments.rows or ROWS:
        samples, starved = load(ROWS[name], arguments.loop, arguments.bare)
        print(f"{name:13}{report(ROWS[name], samples)}; waited for a core {starved:.0%}", flush=True)


if __name__ == "__main__":
    main()
