import asyncio
import contextlib
import json
import os
import threading
import time

import pytest

import seawall
from seawall._server.health.probes import Health
from seawall._util import clock
from seawall.testing import in_virtual_time, virtual_time
from tests.support.processes import wait_until

PATHS = ["/health/live", "/health/startup", "/health/ready", "/health"]


@pytest.fixture(params=["sync", "async"])
def probe(request):
    """Probes in virtual time."""
    with virtual_time() as source:
        yield lambda health, path: health.probe(path) if request.param == "sync" else source.run(health.aprobe(path))


def started(**settings):
    health = Health(**settings)
    health.started()
    return health


def results(report):
    return {name: check["status"] for name, check in report.data["checks"].items()}


def broken():
    raise ConnectionError("could not reach postgresql://app:hunter2@db/orders")


def test_readiness_is_false_until_started_and_while_draining(probe):
    health = Health()
    assert [probe(health, path).status for path in PATHS] == [200, 503, 503, 503]
    health.started()
    assert [probe(health, path).status for path in PATHS] == [200, 200, 200, 200]
    health.drain()
    assert [probe(health, path).status for path in PATHS] == [200, 200, 503, 503]
    assert probe(health, "/health").data["probes"] == {"live": "ok", "startup": "ok", "ready": "failed"}


def test_only_a_critical_check_gates_readiness(probe):
    health = started()
    health.check("cache", broken)
    report = probe(health, "/health/ready")
    assert (report.status, report.data["status"], results(report)) == (200, "degraded", {"cache": "failed"})
    health.check("disk", lambda: False, critical=True)
    assert [probe(health, path).status for path in PATHS] == [200, 200, 503, 503]


def test_the_cause_is_logged_once_and_never_served(probe, caplog):
    health = started(cache_for=0)
    health.check("db", broken)
    bodies = [probe(health, "/health").body for _ in range(3)]
    assert json.loads(bodies[0])["checks"] == {"db": {"status": "failed", "critical": False}}
    assert not any(word in bodies[0] for word in (b"Error", b"reach", b"hunter2"))
    assert caplog.messages == ["health check db: ConnectionError: could not reach postgresql://db"]


def test_liveness_and_startup_run_no_check_nor_does_a_drain(probe):
    health, runs = started(), []
    health.check("db", lambda: runs.append(1), critical=True)
    assert probe(health, "/health/live").data == {"status": "ok", "heartbeats": {}}
    probe(health, "/health/startup")
    health.drain()
    probe(health, "/health/ready")
    assert not runs


def test_a_stuck_worker_fails_liveness(probe):
    health = started()
    heartbeat = health.heartbeat("worker", max_age=30)
    clock.sleep(30)
    assert probe(health, "/health/live").status == 200
    clock.sleep(1)
    assert [probe(health, path).status for path in PATHS] == [503, 200, 200, 503]
    assert probe(health, "/health/live").data["heartbeats"] == {"worker": {"status": "stale", "age": 31, "max_age": 30}}
    heartbeat.beat()
    assert probe(health, "/health/live").status == 200
    heartbeat.stop()
    clock.sleep(3600)
    assert probe(health, "/health/live").status == 200


def test_checks_run_side_by_side_under_their_timeouts(probe):
    health = started()
    for name in "abc":
        health.check(name, lambda: clock.sleep(0.8))
    health.check("slow", lambda: clock.sleep(1.2), timeout=1.5)
    health.check("late", lambda: clock.sleep(1.1))
    assert results(probe(health, "/health")) == {"a": "ok", "b": "ok", "c": "ok", "slow": "ok", "late": "timed_out"}
    assert clock.now() == pytest.approx(1.2)


def test_a_hung_check_that_is_not_critical_does_not_make_readiness_late(probe):
    health = started(timeout=5)
    health.check("shared", lambda: clock.sleep(60))
    report = probe(health, "/health/ready")
    assert (report.status, results(report), clock.now()) == (200, {"shared": "pending"}, 0.5)


def test_results_are_cached(probe):
    health, answers = started(cache_for=10), [True, False]
    health.check("db", answers.pop, critical=True)
    assert [probe(health, "/health/ready").status for _ in range(5)] == [503] * 5
    clock.sleep(10)
    assert probe(health, "/health/ready").status == 200


def test_a_check_has_its_own_deadline_and_not_the_probes(probe):
    health, seen = started(timeout=2), []
    health.check("db", lambda: seen.append(seawall.time_left()))
    with seawall.deadline(0.1):
        probe(health, "/health")
    assert seen == [2]


def test_a_hung_thread_is_not_joined_by_many(probe):
    health, runs = started(), []
    health.check("db", lambda: (runs.append(clock.now()), clock.sleep(1000 if clock.now() < 500 else 0)), critical=True)
    for _ in range(40):
        assert results(probe(health, "/health/ready")) == {"db": "timed_out"}
        clock.sleep(10)
    assert runs == [0, 61, 122]
    clock.sleep(1000)
    assert probe(health, "/health/ready").status == 200


@in_virtual_time
async def test_many_probes_share_one_run_and_a_cancelled_probe_harms_none():
    health, runs = started(), []

    @health.check("db", critical=True)
    async def ping():
        runs.append(1)
        await asyncio.sleep(0.3)

    first, *others = [asyncio.create_task(health.aprobe("/health/ready")) for _ in range(200)]
    await asyncio.sleep(0.1)
    first.cancel()
    assert {report.status for report in await asyncio.gather(*others)} == {200}
    assert runs == [1]


@pytest.mark.parametrize(("stubborn", "expected_runs"), [(False, 5), (True, 1)])
@in_virtual_time
async def test_hung_tasks_do_not_pile_up(stubborn, expected_runs):
    health, runs = started(), []

    @health.check("db", critical=True)
    async def hang():
        runs.append(1)
        with contextlib.suppress(*[asyncio.CancelledError] * stubborn):
            await asyncio.sleep(1000)
        await asyncio.sleep(1000)

    for _ in range(5):
        assert results(await health.aprobe("/health/ready")) == {"db": "timed_out"}
        await asyncio.sleep(5)
        assert len(asyncio.all_tasks()) == 1 + stubborn
    assert len(runs) == expected_runs


async def test_a_lambda_that_returns_a_coroutine_is_awaited_on_the_applications_loop():
    health, loops = started(timeout=20), []

    async def ping():
        loops.append(asyncio.get_running_loop())
        return False

    health.check("db", lambda: ping(), critical=True)
    assert results(await health.aprobe("/health/ready")) == {"db": "failed"}
    assert loops == [asyncio.get_running_loop()]


def test_async_checks_work_under_a_sync_server():
    health = started(timeout=20)
    health.check("fine", lambda: asyncio.sleep(0))
    health.check("hung", lambda: asyncio.sleep(30), timeout=0.05)
    began = time.monotonic()
    assert results(health.probe("/health")) == {"fine": "ok", "hung": "timed_out"}
    assert time.monotonic() - began < 10


def test_threads_that_an_async_check_leaves_stuck_do_not_pile_up_under_a_sync_server():
    health, release, runs = started(timeout=0.2, cache_for=0), threading.Event(), []
    health.check("db", lambda: runs.append(1) or asyncio.to_thread(release.wait, 30))
    wait_until(lambda: results(health.probe("/health")) == {"db": "timed_out"} and runs)
    for _ in range(10):
        time.sleep(0.01)
        health.probe("/health")
    release.set()
    assert runs == [1]


def test_a_check_whose_loop_has_closed_runs_again():
    with virtual_time() as source:
        health, pauses = started(timeout=5), [0, 60]

        @health.check("db")
        async def ping():
            await asyncio.sleep(pauses.pop())

        assert [results(source.run(health.aprobe("/health/ready")))["db"] for _ in range(2)] == ["pending", "ok"]


def test_an_open_breaker_shows_and_does_not_gate(probe):
    billing = seawall.Dependency("billing-in-health", timeout=1, breaker=seawall.Breaker(seawall.Consecutive(1)))
    namesake = seawall.Dependency(billing.name, timeout=1)
    with pytest.raises(ConnectionError):
        billing.call(broken, idempotent=False, thread=False)
    report = probe(started(), "/health/ready")
    assert (report.status, report.data["status"]) == (200, "degraded")
    assert report.data["dependencies"][namesake.name] == {"breaker": "open"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_check():
    health, parent, release = started(), os.getpid(), threading.Event()
    health.check("db", lambda: os.getpid() != parent or release.wait(), timeout=30)
    health.probe("/health/ready")
    if not (child := os.fork()):
        os._exit(0 if results(health.probe("/health")) == {"db": "ok"} else 1)
    release.set()
    assert os.waitpid(child, 0)[1] == 0


def test_paths():
    health = Health(path="/-/")
    assert health.paths == ("/-", "/-/live", "/-/ready", "/-/startup")
    assert [health.handles(path) for path in ("/-/live/", "/-/other", "/health")] == [True, False, False]
    with pytest.raises(ValueError, match="no probe"):
        health.probe("/health")


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda health: Health(timeout=0), "timeout"),
        (lambda health: Health(path="health"), "path"),
        (lambda health: health.check(broken), "check's name must be printable text"),
        (lambda health: health.check("db", True), "uncalled"),
        (lambda health: [health.check("db", broken) for _ in range(2)], "already"),
        (lambda health: health.heartbeat("worker", max_age=float("nan")), "max_age"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        misuse(Health())
