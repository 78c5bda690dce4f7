"""The cases, and how one is run and judged.

Requests arrive at random times, whatever became of the earlier ones, and each user waits 5 s. A case's figure is the
share of requests, sent during the fault to routes that do not depend on it, that were answered with 200 in time.
"""

import asyncio
import contextlib
import os
import random
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from seawall._drill.load import send
from tests.support.databases import fresh_database
from tests.support.docs import ROOT
from tests.support.http_server import HttpServer, hang
from tests.support.processes import Server, free_port, wait_until

USER_WAITS = 5.0
LEAD, TAIL = 1.0, 5.0
# After the fault, the route that it broke must be whole again within this many seconds.
RECOVERY = 4.0

# For each server: its command, its processes, and the threads of each.
SERVERS = {
    "sync": ("gunicorn --bind 127.0.0.1:{port} --workers 4 {site}()", 4, 1),
    "threads": ("gunicorn --bind 127.0.0.1:{port} --threads 8 {site}()", 1, 8),
    "2x4 threads": ("gunicorn --bind 127.0.0.1:{port} --workers 2 --threads 4 {site}()", 2, 4),
    "fastapi": ("uvicorn --port {port} --no-access-log --factory {site}", 1, 40),
    "waitress": ("waitress --listen 127.0.0.1:{port} --threads 4 --call {site}", 1, 4),
}
_MEASURED = ("sync", "threads", "2x4 threads", "fastapi")
# For each fault: the share of calls that hang.
HANGING = {"hang": 1.0, "half hang": 0.5, "no fault": 0.0}


@dataclass(frozen=True)
class Case:
    server: str
    fault: str  # one of HANGING, or "locked row"
    rate: float  # requests a second to each route
    call_takes: float = 0.05
    lasts: float = 10.0

    @property
    def floor(self):
        return 0.99 if self.fault == "no fault" else 0.95

    def __str__(self):
        return f"{self.server}, {self.fault}, {self.rate:.0f}/s"


class Result(NamedTuple):
    served: float
    slowest: float
    recovered_after: float

    def meets(self, case):
        return self.served >= case.floor and self.recovered_after <= RECOVERY


def _at_three_quarters(server, call_takes):
    _, processes, threads = SERVERS[server]
    # A request takes about 3 ms besides its call.
    return Case(server, "no fault", 0.75 * processes * threads / (call_takes + 0.003), call_takes, lasts=14.0)


CASES = [
    *(Case(server, fault, rate) for server in _MEASURED for fault in ("hang", "half hang") for rate in (2, 20)),
    *(Case(server, "locked row", rate, lasts=11.0) for server in ("sync", "threads") for rate in (2, 20)),
    # With calls of 50 ms, FastAPI's 40 threads would be limited by the processor.
    *(_at_three_quarters(server, 0.3 if server == "fastapi" else 0.05) for server in _MEASURED),
    *(_at_three_quarters(server, 1.0) for server in _MEASURED),
]


@contextlib.contextmanager
def serving(server, site, folder, **settings):
    """Start a server with one of the applications in `sites.py`, and wait until each of its workers has loaded it."""
    (command, processes, _), port = SERVERS[server], free_port()
    words = command.format(port=port, site=f"benchmarks.blocking.sites:{site}").split()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "HOME": folder, "TMPDIR": folder, **settings}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with Server([sys.executable, "-m", *words], port, cwd=folder, env=environment) as running:
        wait_until(lambda: len(list(folder.glob("loaded-*"))) >= processes, what="the workers to load")
        yield running


def run(case, folder, seed=1):
    chance = random.Random(seed)
    with (_locked_row if case.fault == "locked row" else _hanging_calls)(case, folder, chance) as scene:
        samples = asyncio.run(_offer(case, *scene, chance))
    broken = samples.pop("broken", [])
    during = [[each for each in route if LEAD <= each.due < LEAD + case.lasts] for route in samples.values()]
    return Result(
        served=min(sum(each.ok for each in route) / len(route) for route in during),
        slowest=max(each.latency for route in during for each in route),
        recovered_after=max([0.0, *(each.due - LEAD - case.lasts for each in broken if not each.ok)]),
    )


@contextlib.contextmanager
def _hanging_calls(case, folder, chance):
    def answer(request):
        request.pause(case.call_takes)
        request.sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nin stock")

    def faulty(request):
        (hang if chance.random() < HANGING[case.fault] else answer)(request)

    paths = {"stock": "/stock"} if case.fault == "no fault" else {"about": "/about", "broken": "/stock"}
    site = "fastapi_shop" if case.server == "fastapi" else "flask_shop"
    with HttpServer() as stock:
        stock.script(answer)
        with serving(case.server, site, folder, TIMEOUT=USER_WAITS, CALL_TIMEOUT=2, STOCK_URL=stock.url) as server:
            yield server.port, paths, lambda: stock.script(faulty), lambda: stock.script(answer)


@contextlib.contextmanager
def _locked_row(case, folder, chance):
    paths = {
        "reads": lambda: f"/read/{chance.randint(1, 100)}",
        "other rows": lambda: f"/bump/{chance.randint(2, 100)}",
        "broken": "/bump/1",
    }
    lock = sa.text("SELECT FROM counter WHERE id = 1 FOR UPDATE")
    with fresh_database("postgresql", folder) as url, sa.create_engine(url, poolclass=sa.NullPool).connect() as admin:
        admin.execute(sa.text("CREATE TABLE counter AS SELECT generate_series(1, 100) AS id, 0 AS hits"))
        admin.commit()
        url = sa.make_url(url)
        address = {"HOST": url.host, "PORT": url.port, "USER": url.username, "NAME": url.database}
        settings = {f"DATABASE_{key}": value for key, value in address.items()}
        with serving(case.server, "django_counters", folder, TIMEOUT=10, **settings) as server:
            yield server.port, paths, lambda: admin.execute(lock), admin.rollback


async def _offer(case, port, paths, begin_fault, end_fault, chance):
    """The samples of each route."""
    for path in paths.values():
        [warm_up] = await send([port], [0], timeout=20, path=path)
        assert warm_up.ok, f"the server answered {warm_up.status}"
    loop, origin = asyncio.get_running_loop(), time.monotonic()
    loop.call_later(LEAD, begin_fault)
    loop.call_later(LEAD + case.lasts, end_fault)
    phases = (0, LEAD), (LEAD, case.lasts), (LEAD + case.lasts, TAIL if "broken" in paths else 0)

    def times():
        drawn = (start + length * chance.random() for start, length in phases for _ in range(round(case.rate * length)))
        return sorted(drawn)

    sending = [send([port], times(), timeout=USER_WAITS, path=path, origin=origin) for path in paths.values()]
    return dict(zip(paths, await asyncio.gather(*sending), strict=True))
