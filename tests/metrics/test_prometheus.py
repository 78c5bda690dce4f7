import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import seawall
import seawall.aiohttp
import seawall.asgi
import seawall.httpx2
import seawall.prometheus
from seawall._http_client.pool import Pool
from seawall._metrics import catalogue as m
from seawall._metrics import recording
from seawall._metrics.tally import OTHER
from seawall._util import events
from seawall.durable import GiveUp, Store
from tests.metrics.support import call, get, page, saga_that_gets_stuck, scrape
from tests.support.docs import ROOT, find_page
from tests.support.http_server import HttpServer, hang
from tests.support.processes import free_port, program, wait_until


def test_nothing_listens_or_runs_until_it_is_switched_on():
    code = (
        "import threading, seawall.prometheus, seawall.otel; from seawall._util import events;"
        "assert not events.listeners and threading.active_count() == 1;"
        "seawall.prometheus.instrument(); assert events.listeners and threading.active_count() == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_calls_and_attempts_are_counted_by_outcome(metrics, name, seawall_clock, seawall_faults):
    billing = seawall.Dependency(name, timeout=1)
    seawall_faults(billing, "hang", "ok")
    call(billing)
    call(billing, ConnectionError, fallback=seawall.Fallback(default=0))
    call(billing, KeyError)

    now = scrape(metrics)
    assert [now.get(m.CALLS, name, end) for end in ("success", "transient", "ignored", "timeout")] == [1, 1, 1, 0]
    assert [now.get(m.ATTEMPTS, name, end) for end in ("success", "transient", "ignored", "timeout")] == [1, 3, 1, 1]
    assert now.get(m.RETRIES, name) == 3
    assert now.get(m.GIVE_UPS, name, "attempts") == now.get(m.FALLBACKS, name, "default") == 1
    assert now.get(m.BUDGET, name) == pytest.approx(billing.stats().budget)
    assert now.histogram(m.ATTEMPT_DURATION, name).count == 1
    assert now.histogram(m.CALL_DURATION, name).bound_of(3) == 1.5


def test_every_series_is_there_at_zero_before_its_first_event(metrics, name, store, seawall_clock):
    billing = seawall.Dependency(name, timeout=1, breaker=seawall.Breaker(trip=seawall.Consecutive(2)))
    store.handler("order.paid", name="shipping")(lambda tx, message: None)
    store.register(saga_that_gets_stuck())
    store.migrate()
    seawall.prometheus.instrument(store)
    before = scrape(metrics)
    for _ in range(3):
        call(billing, ConnectionError, fallback=seawall.Fallback(default=0))

    changed = {key for key, change in scrape(metrics).counted_since(before).items() if change}
    assert len({key[0] for key in changed}) == 8
    assert all(before.values[key] == 0 for key in changed)
    assert before.get(m.DELIVERIES, "shipping", "dead") == before.get(m.SAGAS, "checkout", "stuck") == 0


def test_the_catalogue_knows_every_reason_for_not_retrying():
    source = (ROOT / "src/seawall/_calls/call.py").read_text()
    reasons = set(re.findall(r'(?:return|_stop =|or \() ?"(\w+)", ', source))
    assert len(reasons) > 5 and reasons <= set(m.GIVE_UPS.choices["reason"])


def test_an_open_breaker_shows_and_its_refusals_do_not_flatter_the_latency(metrics, name, seawall_clock):
    billing = seawall.Dependency(name, timeout=1, retry=None, breaker=seawall.Breaker(trip=seawall.Consecutive(1)))
    for _ in range(4):
        call(billing, ConnectionError)

    now = scrape(metrics)
    assert [now.get(m.BREAKER_STATE, name, "main", state) for state in m.STATES] == [0, 1, 0]
    assert now.get(m.TRANSITIONS, name, "main", "open") == 1
    assert now.get(m.REJECTIONS, name, "circuit_open") == now.get(m.CALLS, name, "rejected") == 3
    assert now.histogram(m.CALL_DURATION, name).count == 1


def test_the_breaker_for_short_deadlines_shows_apart(metrics, name, seawall_clock, seawall_faults):
    billing = seawall.Dependency(name, timeout=5, breaker=seawall.Breaker(trip=seawall.Consecutive(1)))
    seawall_faults(billing, then="hang")
    with seawall.deadline(1):
        call(billing)

    now = scrape(metrics)
    assert now.get(m.BREAKER_STATE, name, "short_deadline", "open") == 1
    assert now.get(m.BREAKER_STATE, name, "main", "closed") == 1
    assert now.get(m.TRANSITIONS, name, "short_deadline", "open") == 1


def test_an_override_shows_until_it_expires_with_no_call_made(metrics, name, seawall_clock):
    billing = seawall.Dependency(name, timeout=1)
    seawall.override(billing.name, "open", lasting=60, reason="a private reason")
    assert scrape(metrics).get(m.OVERRIDE_LEFT, name, "open") == 60
    assert "private" not in page(metrics)

    seawall_clock.sleep(61)
    now = scrape(metrics)
    assert now.get(m.OVERRIDE_LEFT, name, "open") == now.get(m.BREAKER_STATE, name, "main", "open") == 0


def test_observe_only_counts_show(metrics, name):
    billing = seawall.Dependency(name, timeout=1, observe_only=True)
    call(billing, ConnectionError)
    now = scrape(metrics)
    assert (now.get(m.OBSERVE_ONLY, name), now.get(m.WOULD_HAVE, name, "retry"), now.get(m.RETRIES, name)) == (1, 1, 0)


@pytest.mark.parametrize("client", [seawall.httpx2.AsyncClient, seawall.aiohttp.ClientSession])
async def test_a_full_pool_and_bulkhead_show(metrics, name, client):
    billing = seawall.Dependency(name, timeout=60, bulkhead=seawall.Bulkhead(limit=3))
    with HttpServer() as server:
        server.script(hang)
        async with client(billing, pool=Pool(max_connections=2)) as session:

            async def ask():
                await session.get(f"{server.url}/accounts/7?token=s3cret")

            tasks = [asyncio.create_task(ask()) for _ in range(4)]
            await asyncio.to_thread(wait_until, lambda: len(server.requests) == 2)
            now = await asyncio.to_thread(scrape, metrics)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert scrape(metrics).get(m.POOL_IN_USE, name) == scrape(metrics).get(m.IN_FLIGHT, name) == 0
    assert [now.get(each, name) for each in (m.POOL_IN_USE, m.POOL_QUEUED, m.POOL_SATURATION)] == [2, 1, 1]
    assert [now.get(each, name) for each in (m.IN_FLIGHT, m.QUEUED, m.LIMIT, m.SATURATION)] == [3, 1, 3, 1]
    assert not re.search(r"accounts|s3cret|127\.0\.0\.1", page(metrics))


def test_requests_are_labelled_by_route_and_never_by_path_or_client(metrics, name):
    app, recs = FastAPI(), seawall.Dependency(name, timeout=1, retry=None)
    routes = {"/users/{id}": seawall.asgi.Route(rate_limit="1/hour"), "/metrics": seawall.asgi.EXEMPT}
    app.add_middleware(seawall.asgi.Middleware, timeout=30, name=name, routes=routes, key=lambda request: "k-123")
    app.add_route("/metrics", metrics.asgi_app)

    @app.get("/users/{id}")
    def user(id: str):
        call(recs, ConnectionError, fallback=seawall.Fallback(default=0))

    @app.get("/down")
    @recs.protect(idempotent=True)
    async def down():
        raise ConnectionRefusedError

    with TestClient(app) as client:
        assert scrape(metrics).get(m.RATE_LIMITED, name, "/users/{id}") == 0
        assert [client.get(path).status_code for path in ("/users/ann", "/users/bob", "/down")] == [200, 429, 503]
        assert client.get("/down", headers={"X-Request-Timeout-Ms": "0"}).status_code == 503
        text = client.get("/metrics").text

    now = scrape(metrics)
    assert now.get(m.REQUESTS, name, "/users/{id}", "2xx") == now.get(m.DEGRADED, name, "/users/{id}") == 1
    assert now.get(m.RATE_LIMITED, name, "/users/{id}") == now.get(m.SHED, name, "*", "normal", "expired") == 1
    assert now.get(m.FAILED, name, "*", "dependency_unavailable") == now.get(m.REQUESTS, name, "*", "5xx") == 1
    assert "seawall_requests_total" in text and not re.search("/ann|/bob|k-123", text)


def test_what_an_observing_middleware_would_have_done_shows(metrics, name):
    options = {"rate_limit": "1/hour", "key": lambda request: "k-123", "observe_only": True}
    client = TestClient(seawall.asgi.Middleware(FastAPI(), timeout=30, name=name, **options))
    assert [client.get("/").status_code for _ in range(3)] == [404] * 3
    now = scrape(metrics)
    assert (now.get(m.REQUESTS_WOULD_HAVE, name, "*", "rate_limit"), now.get(m.RATE_LIMITED, name, "*")) == (2, 0)


def test_every_recorder_is_for_a_real_event():
    source = "".join(path.read_text() for path in (ROOT / "src/seawall").rglob("*.py"))
    assert [name for name in recording._RECORDERS if f"class {name}(" not in source] == []


def test_too_many_names_share_one_series(metrics, name, monkeypatch):
    first = seawall.Dependency(name, timeout=1)
    scrape(metrics)
    monkeypatch.setattr("seawall._metrics.tally.MOST_NAMES", 1)
    tenants = [seawall.Dependency(f"tenant-{number}", timeout=1) for number in range(50)]
    for dependency in (first, *tenants):
        call(dependency)

    now = scrape(metrics)
    assert (now.get(m.CALLS, name, "success"), now.get(m.CALLS, OTHER, "success")) == (1, 50)
    assert "tenant-" not in page(metrics)


def test_no_count_is_lost_among_threads(metrics, name):
    billing = seawall.Dependency(name, timeout=60)
    threads = [threading.Thread(target=lambda: [call(billing) for _ in range(300)]) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert scrape(metrics).get(m.CALLS, name, "success") == 1800


def test_promtool_accepts_the_page_whatever_the_names(metrics):
    odd = seawall.Dependency('a "quoted" \\ {näme}', timeout=1)
    call(odd)
    assert scrape(metrics).get(m.CALLS, odd.name, "success") == 1
    command = [program("promtool", package="prometheus"), "check", "metrics"]
    done = subprocess.run(command, input=page(metrics), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_second_call_counts_nothing_twice_and_stop_ends_it(name):
    listeners, billing = events.listeners, seawall.Dependency(name, timeout=1)
    metrics = seawall.prometheus.instrument()
    assert seawall.prometheus.instrument() is metrics
    call(billing)
    assert scrape(metrics).get(m.CALLS, name, "success") == 1
    metrics.stop()
    assert events.listeners == listeners and "seawall_" not in page(metrics)


def test_a_forked_child_does_not_report_its_parents_counts(metrics, name):
    billing = seawall.Dependency(name, timeout=1)
    call(billing)
    if (child := os.fork()) == 0:
        status = 99
        with contextlib.suppress(Exception):
            status = int(scrape(metrics).get(m.CALLS, name, "success"))
        os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


async def test_a_scrape_needs_neither_the_event_loop_nor_its_threads(metrics, monkeypatch):
    loop, snapshot, loop_ran = asyncio.get_running_loop(), metrics._process.snapshot, threading.Event()

    def slow_snapshot():
        loop.call_soon_threadsafe(loop_ran.set)
        assert loop_ran.wait(10)
        return snapshot()

    monkeypatch.setattr(metrics._process, "snapshot", slow_snapshot)
    await loop.shutdown_default_executor()
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(metrics.asgi_app)) as client:
        response = await client.get("http://shop/metrics")
    assert response.headers["Content-Encoding"] == "gzip" and "seawall_worker_errors_total 0" in response.text


def test_a_process_without_a_web_server_can_serve_its_page():
    port = free_port()
    code = f"import seawall.prometheus as p; p.instrument().serve({port}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        text = get(f"http://127.0.0.1:{port}/metrics")
        process.communicate(b"\n")
    assert "seawall_worker_errors_total 0" in text


def test_backlog_dead_letters_and_stuck_sagas_show(metrics, store):
    @store.handler("order.paid", name="shipping")
    def ship(tx, message):
        if message.data == "bad":
            raise GiveUp("no address")

    saga = store.register(saga_that_gets_stuck())
    store.migrate()
    with store.engine.begin() as tx:
        for data in ("good", "bad", "parked"):
            store.publish(tx, "order.paid", data, key="order-7")
        store.start(tx, saga, {})
    store.drain()
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", "new")
    seawall.prometheus.instrument(store, poll=0.05)

    wait_until(lambda: scrape(metrics).get(m.BACKLOG_AGE, "shop", m.OUTBOX))
    now = scrape(metrics)
    assert now.get(m.BACKLOG, "shop", m.OUTBOX) == now.get(m.BACKLOG, "shop", "shipping") == 1
    assert now.get(m.DEAD_LETTERS, "shop", "shipping") == now.get(m.STORE_UP, "shop") == 1
    assert now.get(m.STUCK_SAGAS, "shop", "checkout") == now.get(m.SAGAS, "checkout", "stuck") == 1
    assert now.get(m.DELIVERIES, "shipping", "delivered") == now.get(m.DELIVERIES, "shipping", "dead") == 1


def test_a_scrape_does_not_wait_for_a_frozen_database(metrics, monkeypatch):
    from tests.support.brokers import frozen
    from tests.support.databases import PostgreSQL

    monkeypatch.setattr("seawall._metrics.stores._GRACE", 0.5)
    with PostgreSQL() as server, contextlib.closing(Store(server.create_database())) as store:
        store.migrate()
        with store.engine.begin() as tx:
            store.publish(tx, "order.paid", {})
        seawall.prometheus.instrument(store, poll=0.05)
        wait_until(lambda: scrape(metrics).get(m.STORE_UP, "seawall"))
        backends = [pid for (pid,) in server.execute("SELECT pid FROM pg_stat_activity WHERE datname LIKE 'test%%'")]
        with frozen(server), stopped(backends):
            wait_until(lambda: scrape(metrics).get(m.STORE_UP, "seawall") == 0)
            began = time.monotonic()
            assert scrape(metrics).get(m.BACKLOG, "seawall", m.OUTBOX) == 1
            assert time.monotonic() - began < 5
        wait_until(lambda: scrape(metrics).get(m.STORE_UP, "seawall"))
        metrics.stop()


@contextlib.contextmanager
def stopped(processes):
    """PostgreSQL puts each backend in a process group of its own."""

    def send(number):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):  # its connection had just been closed
                os.kill(process, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def test_a_store_that_was_never_read_reports_no_figures(metrics, store, caplog):
    seawall.prometheus.instrument(store, poll=0.05)
    wait_until(lambda: "reading the store 'shop' failed" in caplog.text)
    now = scrape(metrics)
    assert now.get(m.STORE_UP, "shop") == 0 and not now.owners(m.BACKLOG)


def test_wrong_stores_are_refused(metrics, store, tmp_path):
    with pytest.raises(TypeError, match="Store objects, not a str"):
        seawall.prometheus.instrument("sqlite:///shop.db")
    with pytest.raises(ValueError, match="its own source="):
        seawall.prometheus.instrument(store, Store(f"sqlite:///{tmp_path}/other.db", source="shop"))


def test_the_manual_lists_every_metric():
    text = find_page("metrics.md").read_text()
    assert [name for name in m.ALL if f"`{name.removeprefix('seawall_')}`" not in text] == []
