"""Under real servers."""

import asyncio
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from seawall._drill.load import evenly, send
from tests.support.docs import ROOT, example
from tests.support.processes import Server, free_port, wait_until

UVICORN = "uvicorn --port {port} --factory tests.server.sites:fastapi_site"
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --threads 2 tests.server.sites:flask_site()"
GRANIAN = "granian --interface asgi --host 127.0.0.1 --port {port} --factory tests.server.sites:fastapi_site"
GRANIAN_WSGI = GRANIAN.replace("asgi", "wsgi").replace("fastapi", "flask")
HYPERCORN = "hypercorn --bind 127.0.0.1:{port} tests.server.sites:fastapi_site()"
PRELOADED = f"{GUNICORN} --preload --config python:seawall.wsgi"


@contextmanager
def running(command, folder, **variables):
    port = free_port()
    words = [sys.executable, "-m", *command.format(port=port).split()]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HOME": str(folder), **variables}
    limits = httpx2.Limits(max_keepalive_connections=0)
    with (
        Server(words, port, cwd=folder, env=environment) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, limits=limits, trust_env=False) as client,
    ):
        assert client.get("/health/ready").status_code == 200
        yield server, client


def once_admitted(client, path, **options):
    """The status of the first request that is not shed. With a short timeout, any stall looks like a backlog."""
    return wait_until(lambda: (status := client.get(path, **options).status_code) != 503 and status)


@pytest.mark.parametrize(
    "command",
    [UVICORN, GUNICORN, PRELOADED],
    ids=["uvicorn", "gunicorn", "preload"],
)
def test_sigterm_fails_readiness_first_and_requests_finish(command, tmp_path):
    with ThreadPoolExecutor() as threads, running(command, tmp_path) as (server, client):
        held = threads.submit(client.post, "/hold")
        wait_until((tmp_path / "begun").exists)
        server.process.terminate()
        wait_until(lambda: client.get("/health/ready").status_code == 503, what="readiness to fail")
        assert [client.get(path).status_code for path in ("/health/live", "/block")] == [200, 200]
        server.signal(signal.SIGTERM)
        (tmp_path / "release").touch()
        assert "done" in held.result().text
        server.process.wait(25)


@pytest.mark.parametrize(
    "command",
    [
        GRANIAN,
        GRANIAN_WSGI,
        f"{GRANIAN_WSGI.replace('.sites', '.gevent_site')} --py-runtime gevent",
        HYPERCORN,
        f"{HYPERCORN} --workers 0",
        f"{PRELOADED} --worker-class gevent",
    ],
    ids=["granian", "granian-wsgi", "granian-gevent", "hypercorn", "hypercorn-alone", "gevent"],
)
def test_other_servers_drain_and_then_stop_by_themselves(command, tmp_path):
    with ThreadPoolExecutor() as threads, running(command, tmp_path, DRAIN_FOR="2.5") as (server, client):
        held = threads.submit(client.post, "/hold")
        wait_until((tmp_path / "begun").exists)
        server.process.terminate()
        wait_until(lambda: client.get("/health/ready").status_code == 503, what="readiness to fail")
        assert client.get("/block").status_code == 200
        (tmp_path / "release").touch()
        assert "done" in held.result().text
        assert server.process.wait(25) == 0
        assert "Traceback" not in server.output()


def test_granian_drains_when_a_thread_other_than_the_main_one_takes_sigterm(tmp_path):
    with running(GRANIAN_WSGI, tmp_path) as (_, client):
        assert client.post("/sigterm").status_code == 200
        wait_until(lambda: client.get("/health/ready").status_code == 503, what="readiness to fail")


def test_a_warm_up_that_ends_after_sigterm_does_not_bring_traffic_back(tmp_path):
    with running(UVICORN, tmp_path) as (server, client):
        server.process.terminate()
        wait_until(lambda: client.get("/health/ready").status_code == 503, what="readiness to fail")
        assert [client.post("/warmed").status_code, client.get("/health/ready").status_code] == [200, 503]


def test_a_def_endpoint_that_hangs_is_answered_for_in_time(tmp_path):
    with running(UVICORN, tmp_path, TIMEOUT="1") as (server, client):
        assert once_admitted(client, "/hold") == 504
        (tmp_path / "release").touch()
        assert client.get("/health/live").status_code == 200
        assert "Traceback" not in server.output()


def test_the_server_stops_by_itself_after_the_drain(tmp_path):
    with running(UVICORN.replace("fastapi_site", "briefly_draining_site"), tmp_path) as (server, _):
        server.process.terminate()
        server.process.wait(30)
        assert "Application shutdown complete" in server.output()


@pytest.mark.parametrize(
    "command",
    [f"{UVICORN} --loop uvloop", f"{UVICORN} --loop asyncio", GUNICORN],
    ids=["uvloop", "asyncio", "gunicorn"],
)
def test_a_queue_that_forms_in_the_sockets_is_shed(command, tmp_path):
    if "gunicorn" in command and sys.platform != "linux":
        pytest.skip("only Linux tells how long a request has lain in its socket")
    with running(command, tmp_path, TIMEOUT="1") as (server, client):
        # Three times the capacity. Unprotected, the last request would wait for 4 s, and none would be refused.
        samples = asyncio.run(send([server.port], evenly((2, 150)), timeout=30, path="/block"))
        statuses = [sample.status for sample in samples]
        assert statuses.count(503) > 100 and statuses.count(200) > 10 and None not in statuses
        if "uvicorn" in command:
            assert once_admitted(client, "/hang", headers={"X-Request-Timeout-Ms": "900"}) == 504
        assert "Traceback" not in server.output()


def test_the_flask_example_under_preloaded_workers(tmp_path):
    for name in ("shop.py", "gunicorn.conf.py"):
        (tmp_path / name).write_text(example("middleware.md", name).replace("timeout=2.0", "timeout=60.0"))
    with (
        running("gunicorn --bind 127.0.0.1:{port} shop:app", tmp_path) as (_, client),
        ThreadPoolExecutor(4) as threads,
    ):
        assert all(0 < left <= 60 for left in threads.map(lambda _: client.get("/").json()["time_left"], range(12)))
