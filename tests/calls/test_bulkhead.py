import asyncio
import contextvars
import gc
import os
import signal
import threading
import time

import pytest

import seawall
from seawall import AttemptTimeout, Breaker, Bulkhead, BulkheadFull, CircuitOpen, Consecutive, Dependency, Retry
from seawall._util import pauses
from seawall.testing import in_virtual_time
from tests.calls.conftest import HANG, After, end_of


def test_waiters_are_served_in_order_and_get_a_whole_attempt(world):
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=1, max_wait=9))
    function = world.script(billing, *(After(0.9, n) for n in range(4)))
    assert world.together(function, 4, gap=0.01) == [0, 1, 2, 3]
    assert function.starts == pytest.approx([0, 0.9, 1.8, 2.7])


def test_the_queue_is_bounded_in_length(world):
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=2, queue=3))
    ends = world.together(world.script(billing, After(0.1)), 8, gap=0.001)
    assert ends[:5] == ["ok"] * 5
    assert all(isinstance(end, BulkheadFull) and "the queue is full" in str(end) for end in ends[5:])
    assert (billing.stats().failures, billing.stats().retries) == (0, 0)


def test_the_wait_is_at_most_half_the_timeout(world):
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=1))
    _, refusal = world.together(world.script(billing, After(0.9)), 2, gap=0.01)
    assert "none came free in 500 ms" in str(refusal)
    assert (billing.stats().in_flight, billing.stats().queued) == (0, 0)


def test_a_wait_that_uses_up_the_deadline_is_saturation(world):
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=1))
    function = world.script(billing, After(0.9))
    first = world.clock.spawn(function)
    world.clock.sleep(0.1)
    with seawall.deadline(0.2):
        assert isinstance(end_of(function), BulkheadFull)
    assert world.now() == pytest.approx(0.3)
    assert (first(), billing.stats().timeouts) == ("ok", 0)


def test_the_queue_does_not_drain_into_an_open_breaker(world):
    billing = Dependency("billing", timeout=1, retry=None, breaker=Breaker(Consecutive(1)), bulkhead=Bulkhead(limit=1))
    ends = world.together(world.script(billing, After(0.1, ConnectionError)), 4, gap=0.01)
    assert [type(end) for end in ends] == [ConnectionError] + [CircuitOpen] * 3
    assert billing.stats().in_flight == 0


def test_backoff_holds_no_slot(world):
    billing = Dependency("billing", timeout=1, retry=Retry(base=1, jitter=None), bulkhead=Bulkhead(limit=1, queue=0))
    assert world.together(world.script(billing, ConnectionError, "ok"), 2, gap=0.5) == ["ok", "ok"]


@in_virtual_time
async def test_the_automatic_limit_grows_with_use_and_shrinks_with_timeouts():
    billing = Dependency("billing", timeout=1, retry=None, breaker=None)

    async def wave(calls, seconds):
        calls = (billing.acall(asyncio.sleep, seconds, idempotent=True) for _ in range(calls))
        await asyncio.gather(*calls, return_exceptions=True)
        return billing.stats().limit

    assert await wave(49, 0.1) == 100
    grown = await wave(100, 0.1)
    assert grown > 130
    assert await wave(10, 9) == grown - 10
    with seawall.deadline(0.5):
        assert await wave(10, 9) == grown - 10
    assert await wave(100, 9) == 100
    assert [await wave(1000, 0.01) for _ in range(3)][-1] == 1000


@pytest.mark.parametrize("turns", range(8))
@in_virtual_time
async def test_capacity_is_whole_after_a_cancellation_at_any_await(turns):
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=1))
    for victim in range(3):
        tasks = [asyncio.create_task(billing.acall(asyncio.sleep, 0, idempotent=True)) for _ in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0)
        tasks[victim].cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert ends[:victim] + ends[victim + 1 :] == [None, None]
        assert (billing.stats().in_flight, billing.stats().queued) == (0, 0)


@in_virtual_time
async def test_one_of_10000_waiters_is_woken_for_each_slot(monkeypatch):
    woken, real = [], pauses.Latch.open
    monkeypatch.setattr(pauses.Latch, "open", lambda latch: (woken.append(1), real(latch)))
    billing = Dependency("billing", timeout=999, bulkhead=Bulkhead(limit=1, queue=10_000))
    tasks = [asyncio.create_task(billing.acall(asyncio.sleep, 0.01, idempotent=True)) for _ in range(10_001)]
    await asyncio.sleep(0.035)
    assert (len(woken), billing.stats().queued) == (3, 9_997)
    await asyncio.gather(*tasks)
    assert len(woken) == 10_000


def test_a_coroutine_that_is_dropped_gives_its_slot_back():
    billing, loop = Dependency("billing", timeout=60), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.create_task(billing.acall(asyncio.sleep, 60, idempotent=True))
    loop.run_until_complete(asyncio.sleep(0))
    assert billing.stats().in_flight == 1
    loop.close()
    asyncio.run(billing.acall(asyncio.sleep, 0, idempotent=True))
    gc.collect()
    assert billing.stats().in_flight == 0


def run_threaded(world, dependency, function, *args, idempotent=True):
    if world.is_async:
        return world.clock.run(dependency.acall(function, *args, idempotent=idempotent, thread=True))
    return dependency.call(function, *args, idempotent=idempotent, thread=True)


def test_a_thread_has_the_callers_context_and_the_dependencys_name(world):
    user = contextvars.ContextVar("user")
    user.set("ada")

    def look():
        return user.get(), seawall.time_left(), threading.current_thread().name

    assert run_threaded(world, Dependency("billing", timeout=1), look) == ("ada", 1, "seawall-billing")


def test_threads_are_reused(world):
    billing = Dependency("billing", timeout=1)
    assert len({run_threaded(world, billing, threading.current_thread) for _ in range(20)}) == 1


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_stuck_thread_releases_its_caller_but_keeps_its_slot(world, idempotent):
    billing, seen = Dependency("billing", timeout=1), []

    def stuck():
        world.clock.sleep(10)
        seen.append(seawall.time_left())

    with pytest.raises(AttemptTimeout) as error:
        run_threaded(world, billing, stuck, idempotent=idempotent)
    assert world.now() == pytest.approx(1.05 if idempotent else 1)
    assert seawall.outcome_unknown(error.value)
    assert (billing.stats().attempts, billing.stats().in_flight) == (1, 1)
    world.clock.sleep(10)
    assert (seen, billing.stats().in_flight) == ([0], 0)


def test_a_thread_that_ends_with_its_time_is_retried(world):
    billing, delays = Dependency("billing", timeout=1), [1.01, 0]
    assert run_threaded(world, billing, lambda: world.clock.sleep(delays.pop(0)) or "ok") == "ok"
    assert billing.stats().attempts == 2


def test_no_retry_starts_beside_a_nested_thread(world):
    billing = Dependency("billing", timeout=1)
    with pytest.raises(TimeoutError):
        billing.call(lambda: run_threaded(world, billing, world.clock.sleep, 10), idempotent=True, thread=False)
    assert (billing.stats().attempts, billing.stats().in_flight) == (1, 1)
    world.clock.sleep(10)
    assert billing.stats().in_flight == 0


def test_a_threads_error_reaches_the_caller(world):
    with pytest.raises(ZeroDivisionError):
        run_threaded(world, Dependency("billing", timeout=1), lambda: 1 / 0)


def test_one_stuck_dependency_leaves_another_alone(world):
    stuck = Dependency("stuck", timeout=1, retry=None, bulkhead=Bulkhead(limit=1))
    caller = world.clock.spawn(end_of, world.script(stuck, HANG))
    assert world.script(Dependency("well", timeout=1), "ok")() == "ok"
    assert world.now() == 0
    caller()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_whole_slots_threads_and_timers():
    billing = Dependency("billing", timeout=30, retry=None, bulkhead=Bulkhead(limit=2, queue=0))
    began, finish = threading.Barrier(3), threading.Event()

    def occupy():
        billing.call(lambda: (began.wait(), finish.wait()), idempotent=True, thread=True)

    asyncio.run(billing.acall(asyncio.sleep, 0, idempotent=True))
    threads = [threading.Thread(target=occupy) for _ in range(2)]
    for thread in threads:
        thread.start()
    began.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            assert billing.call(os.getpid, idempotent=True, thread=True) == os.getpid()
            started = time.monotonic()
            with seawall.deadline(0.05), pytest.raises(TimeoutError):
                asyncio.run(billing.acall(asyncio.sleep, 30, idempotent=True))
            os._exit(0 if time.monotonic() - started < 10 else 1)
        finally:
            os._exit(1)
    finish.set()
    for thread in threads:
        thread.join()
    assert os.waitpid(child, 0)[1] == 0
