"""Several real worker processes behind one port."""

import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from seawall._metrics import catalogue as m
from seawall._metrics.multiprocess import MultiprocessStore, temporary_path
from seawall._metrics.scrape import Samples, ScrapeTarget
from seawall._metrics.tally import OTHER, Snapshot
from tests.metrics.support import get
from tests.support.docs import example
from tests.support.processes import Server, free_port, wait_until

APP = """
import os, pathlib, time
import prometheus_client, seawall, seawall.prometheus

own = prometheus_client.Counter("own_calls", "The application's own metric")
metrics = seawall.prometheus.instrument()
billing = seawall.Dependency("billing", timeout=120, retry=None, bulkhead=seawall.Bulkhead(limit=10),
                             breaker=seawall.Breaker(trip=seawall.Consecutive(1), open_for=600))

@billing.protect(idempotent=True, thread=False, fallback=seawall.Fallback(default=None))
def work(path):
    if path == "/fail":
        raise ConnectionError
    if path == "/hang":
        pathlib.Path("hanging").write_text(str(os.getpid()))
        time.sleep(100)

work("/warm-up")

def app(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics.wsgi_app(environ, start_response)
    own.inc()
    work(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]

asgi = metrics.asgi_app
"""


class Service(Server):
    def __init__(self, folder, *command, **variables):
        port = free_port()
        (folder / "service.py").write_text(APP)
        command = [sys.executable, "-m", *(word.format(port=port) for word in command)]
        super().__init__(command, port, cwd=folder, env=os.environ | {"TMPDIR": str(folder), **variables})
        self.url = f"http://127.0.0.1:{port}"

    def scrape(self):
        return Samples.parse(get(f"{self.url}/metrics"))

    def wait_for(self, value, metric, *labels):
        wait_until(lambda: self.scrape().get(metric, *labels) == value, what=f"{metric.name}{labels} to be {value}")


def gunicorn(folder, *options, app="service:app", **variables):
    bind = "--bind=127.0.0.1:{port}"
    return Service(folder, "gunicorn", bind, "--no-control-socket", "--workers=2", *options, app, **variables)


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_gauges_and_counts_are_right_while_workers_idle_and_die(tmp_path, options):
    warm_ups = 1 if options else 2
    with gunicorn(tmp_path, *options) as service, ThreadPoolExecutor() as threads:
        service.wait_for(2, m.BREAKER_STATE, "billing", "main", "closed")
        assert service.scrape().get(m.LIMIT, "billing") == 20  # the master is no worker
        for _ in range(20):
            get(f"{service.url}/ok")
        service.wait_for(20 + warm_ups, m.CALLS, "billing", "success")

        # One worker hangs, so the other answers every scrape.
        threads.submit(get, f"{service.url}/hang")
        hanging = int(wait_until(lambda: (tmp_path / "hanging").exists() and (tmp_path / "hanging").read_text()))
        service.wait_for(1, m.IN_FLIGHT, "billing")
        assert service.scrape().get(m.SATURATION, "billing") == 0.1
        idle = int(get(f"{service.url}/fail"))
        assert service.scrape().get(m.BREAKER_STATE, "billing", "main", "open") == 1

        os.kill(hanging, signal.SIGKILL)
        service.wait_for(0, m.IN_FLIGHT, "billing")
        service.wait_for(1, m.BREAKER_STATE, "billing", "main", "closed")
        assert service.scrape().get(m.BREAKER_STATE, "billing", "main", "open") == 1

        os.kill(idle, signal.SIGKILL)
        service.wait_for(2, m.BREAKER_STATE, "billing", "main", "closed")
        # A new worker may publish its gauges before it has made its warm-up call.
        service.wait_for(20 + (1 if options else 4), m.CALLS, "billing", "success")
        now = service.scrape()
        assert now.get(m.BREAKER_STATE, "billing", "main", "open") == 0
        assert now.get(m.CALLS, "billing", "transient") == 1


def test_counts_never_go_down_and_the_folder_does_not_grow_as_workers_are_recycled(tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    with gunicorn(tmp_path, "--preload", "--max-requests=8", PROMETHEUS_MULTIPROC_DIR=str(shared)) as service:
        seen = []
        for _ in range(30):
            get(f"{service.url}/ok")
            seen.append(service.scrape().get(m.CALLS, "billing", "success"))
        assert seen == sorted(seen)
        service.wait_for(31, m.CALLS, "billing", "success")
        assert "own_calls_total 30" in get(f"{service.url}/metrics")
        # The master's, two workers' and that of the dead.
        wait_until(lambda: len(list(shared.glob("seawall-*/*.json"))) == 4)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can have workers run as another user")
def test_workers_that_drop_root_after_the_fork_still_share():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o1777)
        with gunicorn(Path(name), "--preload", "--user=nobody") as service:
            service.wait_for(2, m.BREAKER_STATE, "billing", "main", "closed")


def test_uvicorns_workers_share_too(tmp_path, monkeypatch):
    monkeypatch.setenv("UVICORN_TIMEOUT_WORKER_HEALTHCHECK", "60")
    command = ["uvicorn", "--port={port}", "--workers=2", "--lifespan=off"]
    with Service(tmp_path, *command, "service:asgi") as service:
        service.wait_for(2, m.CALLS, "billing", "success")


def test_the_manuals_flask_service_reports_its_store_from_every_worker(tmp_path):
    (tmp_path / "shop.py").write_text(example("metrics.md", "shop.py"))
    with gunicorn(tmp_path, "--preload", app="shop:app") as service:
        service.wait_for(1, m.STORE_UP, "shop")
        service.wait_for(2, m.BREAKER_STATE, "billing", "main", "closed")
        assert all(ScrapeTarget(service.url).scrape().get(m.BACKLOG, "shop", m.OUTBOX) == 0 for _ in range(6))


def snapshot(calls):
    return Snapshot({(m.CALLS, ("billing", "success")): [calls], (m.IN_FLIGHT, ("billing",)): [1]})


def test_the_folder_survives_being_emptied_and_a_broken_file(tmp_path):
    folder = MultiprocessStore(lambda: tmp_path)
    folder.write(lambda: snapshot(1))
    [inner] = tmp_path.iterdir()
    for path in inner.iterdir():
        path.unlink()
    for name in ("cut.json", "cut.alive"):
        (inner / name).touch()
    folder.write(lambda: snapshot(2))
    assert folder.read() == snapshot(2)
    folder.fold_in_the_dead()
    assert folder.read() == snapshot(2) and not list(tmp_path.glob("*/cut.*"))
    folder.close()


def test_a_frozen_process_keeps_its_counts_and_loses_its_gauges(tmp_path):
    folder = MultiprocessStore(lambda: tmp_path)
    folder.write(lambda: snapshot(3))
    [file] = tmp_path.glob("*/*.json")
    os.utime(file, (time.time() - 60,) * 2)
    assert folder.read().values == {(m.CALLS, ("billing", "success")): [3]}
    folder.close()


def test_workers_that_each_bring_new_names_do_not_grow_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr("seawall._metrics.tally.MOST_NAMES", 3)
    survivor, seen = MultiprocessStore(lambda: tmp_path), []
    for number in range(10):
        counts = Snapshot({(m.RETRIES, (name,)): [1] for name in ("billing", f"tenant-{number}")})
        worker = MultiprocessStore(lambda: tmp_path)
        worker.write(lambda counts=counts: counts)
        worker.close()
        seen.append(survivor.read())
        survivor.fold_in_the_dead()
        assert survivor.read() == seen[-1]
    survivor.close()
    totals = {name: count for (name,), (count,) in seen[-1].series(m.RETRIES)}
    assert totals == {"billing": 10, "tenant-0": 1, "tenant-1": 1, OTHER: 8}


@pytest.mark.parametrize("named", [False, True], ids=["temporary", "named"])
@pytest.mark.parametrize("planted", ["link", "open folder", "file"])
def test_a_name_that_another_user_took_neither_stops_it_nor_gets_its_files(tmp_path, monkeypatch, named, planted):
    shared, theirs = tmp_path / "shared", tmp_path / "theirs"
    shared.mkdir()
    theirs.mkdir(mode=0o700)
    monkeypatch.setattr("tempfile.tempdir", str(shared))
    assert temporary_path(1) != temporary_path(2)
    shutil.rmtree(temporary_path(1).parent)
    locate = (lambda: shared) if named else (lambda: temporary_path(1))
    running = MultiprocessStore(locate)
    running.write(lambda: snapshot(1))
    [ours] = shared.iterdir()
    assert ours.stat().st_mode & 0o777 == 0o700

    shutil.rmtree(ours)  # as a cleaner of temporary files does
    if planted == "link":
        ours.symlink_to(theirs)
    else:
        ours.touch() if planted == "file" else ours.mkdir()
        ours.chmod(0o777)
    starting = MultiprocessStore(locate)
    for folder in (running, starting):
        folder.write(lambda: snapshot(2))
    assert starting.read().values[m.CALLS, ("billing", "success")] == [4]
    assert not list(theirs.iterdir()) and not list(ours.glob("*"))
    running.close()
    starting.close()
