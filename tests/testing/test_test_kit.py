import asyncio
import contextlib
import subprocess
import sys
import time

import pytest

import seawall
from seawall.testing import faults, virtual_time
from tests.calls.conftest import end_of
from tests.support.docs import example


def test_faults_play_in_turn(world):
    billing = seawall.Dependency("billing", timeout=1, retry=seawall.Retry(attempts=5, jitter=None))
    function = world.script(billing, "paid")
    with faults(billing, "refuse", "hang", "commit_then_time_out") as script:
        assert function() == "paid"
    assert [(attempt.number, attempt.ran) for attempt in script.attempts] == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert [attempt.at for attempt in script.attempts] == pytest.approx([0, 0.1, 1.3, 2.7])
    assert len(function.starts) == 2
    assert (function(), len(script.attempts)) == ("paid", 4)


@pytest.mark.parametrize(
    ("fault", "kind", "unknown"),
    [
        ("refuse", ConnectionRefusedError, False),
        ("fail", ConnectionResetError, True),
        ("commit_then_time_out", seawall.AttemptTimeout, True),
        (KeyError, KeyError, True),
    ],
)
def test_what_each_fault_raises(world, fault, kind, unknown):
    billing = seawall.Dependency("billing", timeout=1)
    with faults(billing, then=fault):
        error = end_of(world.script(billing, "paid", idempotent=False))
    assert (type(error), seawall.outcome_unknown(error)) == (kind, unknown)


def test_an_unknown_fault_is_refused():
    with pytest.raises(ValueError, match="hang"), faults(seawall.Dependency("billing", timeout=1), "hung"):
        pass


def test_a_seed_repeats_the_jitter():
    def elapsed(seed):
        with virtual_time(seed) as clock:
            billing = seawall.Dependency("billing", timeout=1)
            with faults(billing, "fail", "fail"):
                billing.call(int, idempotent=True, thread=False)
            return clock.now()

    assert elapsed(1) == elapsed(1) != elapsed(2)


def test_what_happened_on_another_clock_does_not_reach_into_virtual_time():
    billing = seawall.Dependency("billing", timeout=1, retry=None, breaker=seawall.Breaker(seawall.Consecutive(1)))
    limiter = seawall.RateLimiter("1/second")
    with faults(billing, "fail"), pytest.raises(ConnectionError):
        billing.call(int, idempotent=True, thread=False)
    assert limiter.hit() and billing.stats().state == "open"
    with virtual_time() as clock:
        clock.sleep(60)
        assert limiter.hit() and billing.stats().state == "closed"


@pytest.mark.parametrize("start_afresh", [virtual_time, lambda: contextlib.nullcontext(seawall.testing.reset())])
def test_a_script_plays_to_the_end_of_its_block_and_no_further(start_afresh):
    billing = seawall.Dependency("billing", timeout=1, retry=None)
    with faults(billing, then=KeyError), start_afresh(), pytest.raises(KeyError):
        billing.call(int, idempotent=True, thread=False)
    assert billing.call(int, idempotent=True, thread=False) == 0


def test_virtual_time_waits_for_an_executors_work():
    with virtual_time() as clock:
        assert clock.run(asyncio.wait_for(asyncio.to_thread(lambda: time.sleep(0.05) or "done"), 1)) == "done"
        assert clock.now() == 0


LEFT_ALONE = """
def test_1_opens_the_breaker_without_asking_for_the_plugin():
    seawall.override("billing", "open", lasting=60, reason="left behind")

def test_2_still_sees_that_and_real_time():
    assert billing.stats().state == "open"
    assert seawall._util.clock.now is seawall._util.clock.real_now

def test_3_asks_for_a_reset(seawall_reset):
    assert billing.stats().state == "closed"

class TestInAClass:
    @__import__("pytest").mark.parametrize("hours", [1, 2])
    async def test_sleeps(self, seawall_clock, hours):
        await __import__("asyncio").sleep(hours * 3600)
        assert seawall_clock.now() == hours * 3600
"""


@pytest.mark.parametrize("options", [["-p", "no:asyncio"], ["--asyncio-mode=auto"], ["--asyncio-mode=strict"]])
def test_the_plugin_in_a_users_project(tmp_path, options):
    (tmp_path / "test_payments.py").write_text(example("testing.md", "test_payments.py") + LEFT_ALONE)
    command = [sys.executable, "-m", "pytest", "-q", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0 and "7 passed" in run.stdout, run.stdout


def test_any_number_of_executor_jobs_share_the_clock():
    async def jobs():
        await asyncio.gather(*(asyncio.to_thread(clock.sleep, 1) for _ in range(40)))

    with virtual_time() as clock:
        clock.run(jobs())
        assert clock.now() == 1


def test_a_scripted_hang_on_a_thread_is_not_retried_as_a_real_one_is_not(clock):
    billing = seawall.Dependency("billing", timeout=1)
    with faults(billing, "hang"), pytest.raises(seawall.AttemptTimeout):
        billing.call(int, idempotent=True, thread=True)
