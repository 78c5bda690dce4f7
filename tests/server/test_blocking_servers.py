"""Real workers find their pool with no set-up, and sync workers see each other, through `kill -9` too."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import seawall.asgi
from benchmarks.blocking.cases import serving
from seawall._policies.isolation.workers import RunningRequest
from seawall._server.workers import shared_file
from tests.support.http_server import HttpServer, reply
from tests.support.processes import wait_until


@pytest.mark.parametrize("kind, workers", [("sync", 4), ("threads", 8), ("waitress", 4)])
def test_a_hung_route_never_gets_the_last_worker(kind, workers, tmp_path):
    release = threading.Event()

    def until_released(request):
        release.wait(30)
        reply()(request)

    with HttpServer() as stock, ThreadPoolExecutor(workers) as users:
        stock.script(until_released)
        with (
            # The last request pauses for a third of the timeout, unless it has lain in its socket for a tenth.
            serving(kind, "flask_shop", tmp_path, TIMEOUT=10, CALL_TIMEOUT=30, STOCK_URL=stock.url) as server,
            httpx2.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=30, trust_env=False) as client,
        ):
            held = [users.submit(client.get, "/stock") for _ in range(workers - 1)]
            wait_until(lambda: len(stock.requests) == workers - 1)
            assert client.get("/stock").json()["reason"] == "isolated"
            assert client.get("/about").status_code == 200
            release.set()
            assert [each.result().status_code for each in held] == [200] * (workers - 1)
            # A worker may give up its claim just after its answer has gone.
            wait_until(lambda: client.get("/stock").status_code == 200, timeout=5, what="the route to be served again")


def test_fastapis_threads_are_found():
    app = FastAPI()
    app.get("/")(lambda: site.stats().workers)
    site = seawall.asgi.Middleware(app, timeout=30)
    assert TestClient(site).get("/").json() == 40


STUCK_WORKER = """
import sys
from seawall._policies.isolation.history import IsolationRecord
from seawall._policies.isolation.workers import RunningRequest
from seawall._server.workers.shared_file import open_shared_file

file = open_shared_file("test")
file.write(RunningRequest(1, 2, 3, 4))
file.history.put(IsolationRecord(file.history.dependency_key("stock"), expires=100, endings=0b111))
print("stuck", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def test_processes_share_their_requests_and_history_and_a_killed_one_holds_nothing(folder):
    file = shared_file.open_shared_file("test")
    with subprocess.Popen([sys.executable, "-c", STUCK_WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"stuck\n"
        assert file.read_others(now=5) == [RunningRequest(1, 2, 3, 4)]
        other.kill()
    assert file.read_others(now=5) == []
    assert file.history.get(file.history.dependency_key("stock"), 5).is_failing


def test_a_file_that_an_earlier_server_left_is_wiped_or_deleted(folder):
    prefix = f"{shared_file._PREFIX}{os.geteuid()}"
    for name in ("same", "old", "new"):
        (folder / f"{prefix}-{name}").touch(0o600)
        (folder / f"{prefix}-{name}").write_bytes(b"\x7f" * 200_000)
    os.utime(folder / f"{prefix}-old", (0, 0))
    file = shared_file.open_shared_file("same")
    assert file.read_others(now=0) == [] and file.history.is_empty(0)
    assert sorted(path.name for path in folder.iterdir()) == [f"{prefix}-new", f"{prefix}-same"]


@pytest.mark.parametrize("trap", ["symbolic link", "hard link", "readable by all"])
def test_a_file_that_is_not_private_is_left_alone(trap, folder):
    path, precious = folder / "workers", folder / "precious"
    precious.touch(0o644 if trap == "readable by all" else 0o600)
    precious.write_text("keep")
    if trap == "readable by all":
        precious.rename(path)
    else:
        (path.symlink_to if trap == "symbolic link" else path.hardlink_to)(precious)
    with pytest.raises(OSError):
        shared_file.SharedFile(path)
    assert path.read_text() == "keep"
