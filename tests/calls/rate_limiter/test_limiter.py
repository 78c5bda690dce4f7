import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._calls.rate_limiter.storage import LocalStorage
from seawall._policies.rate_limit import key_table
from seawall._policies.rate_limit.rates import RateLimit
from seawall._util import clock
from seawall.testing import in_virtual_time, virtual_time
from tests.support.processes import wait_until

ALGORITHMS = ["token_bucket", "sliding_window", "fixed_window", "leaky_bucket"]


def count_calls(monkeypatch, owner, name):
    calls, original = [0], getattr(owner, name)

    def counted(*args):
        calls[0] += 1
        return original(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


async def waiter(limiter, key="k", **settings):
    await limiter.aacquire(key, **settings)
    return round(clock.now(), 5)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
def test_sixteen_threads_are_admitted_exactly_the_limit(algorithm):
    limiter, start = RateLimiter(RateLimit("100/week", algorithm=algorithm)), threading.Barrier(16)

    def hammer(_):
        start.wait()
        return sum(bool(limiter.hit("k")) for _ in range(100))

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(16) as pool:
            assert sum(pool.map(hammer, range(16))) == 100
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_thousand_keys_are_all_remembered(algorithm):
    limiter = RateLimiter(RateLimit("1/hour", algorithm=algorithm))
    assert sum(bool(limiter.hit(key)) for _ in range(5) for key in range(2000)) == 2000


def test_a_million_one_off_keys_do_not_wash_out_a_limited_one(caplog):
    limiter = RateLimiter("5/day")
    assert limiter.hit("limited", cost=5)
    assert all(map(limiter.hit, map(str, range(1_000_000))))
    assert len(limiter._local) <= 200_000
    assert not limiter.hit("limited")
    assert "lightly used keys are forgotten" in caplog.text


@pytest.mark.parametrize("rate", ["1/hour", "5/hour"])
@in_virtual_time
def test_no_call_pays_for_a_sweep(monkeypatch, rate):
    limiter, looks = RateLimiter(rate, max_keys=1000), count_calls(monkeypatch, key_table, "share_used")
    for key in range(4000):
        if key == 3000:
            clock.sleep(7200)
        looks[0] = 0
        limiter.hit(key)
        assert looks[0] <= 8


@in_virtual_time
def test_a_flood_of_keys_locks_nobody_out_and_frees_no_limited_key(caplog):
    limiter = RateLimiter("1/hour", max_keys=100)
    assert limiter.hit("before the flood")
    assert all(limiter.hit(key) for key in range(500))
    assert [bool(limiter.hit("during the flood")) for _ in range(2)] == [True, False]
    assert all(limiter.hit(key) for key in range(500, 1000))
    assert not limiter.hit("before the flood") and not limiter.hit("during the flood")
    assert len(limiter._local) == 100 and "new keys may be forgotten early" in caplog.text
    clock.sleep(3600)
    assert sum(bool(limiter.hit(key)) for _ in range(2) for key in range(1000, 1080)) == 80


@pytest.mark.parametrize("max_keys", [1, 2, 9, 40])
@in_virtual_time
def test_the_table_stays_bounded_when_every_key_of_a_flood_is_refused(max_keys):
    limiter = RateLimiter("1/hour", max_keys=max_keys)
    for key in range(300):
        clock.sleep(30)
        assert limiter.hit(key) and not limiter.hit(key) and len(limiter._local) <= max_keys


@in_virtual_time
def test_a_key_is_kept_while_any_of_its_limits_is_in_use():
    limiter = RateLimiter(["1/second", "1/day"])
    limiter.hit("k")
    for key in range(50):
        clock.sleep(2)
        limiter.hit(key)
    assert not limiter.hit("k")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@in_virtual_time
def test_idle_keys_are_dropped(algorithm):
    limiter = RateLimiter(RateLimit("10/second", algorithm=algorithm))
    for key in range(3000):
        limiter.hit(key)
        clock.sleep(0.01)
    assert len(limiter._local) < 300


@in_virtual_time
def test_a_busy_sliding_window_does_not_grow():
    limiter = RateLimiter(RateLimit("100/second", algorithm="sliding_window"))
    for _ in range(2000):
        assert limiter.hit("k")
        clock.sleep(0.01)
    assert len(limiter._local._states["k"][0]) < 150


@in_virtual_time
async def test_waiters_go_in_turn_and_a_large_one_is_not_starved():
    limiter = RateLimiter(RateLimit("1/second", burst=3))
    waiters = asyncio.gather(*(waiter(limiter, cost=cost) for cost in (3, 3, 1, 2)))
    await asyncio.sleep(2)
    assert not limiter.hit("k")
    assert await waiters == [0, 3, 4, 6]


@in_virtual_time
async def test_other_keys_proceed_while_one_waits():
    limiter = RateLimiter("1/minute")
    queue = asyncio.gather(waiter(limiter), waiter(limiter), waiter(limiter, "other"))
    await asyncio.sleep(1)
    assert limiter.hit("third")
    assert await queue == [0, 60, 0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@in_virtual_time
async def test_a_caller_behind_a_long_line_is_refused_at_once(algorithm):
    limiter = RateLimiter(RateLimit("2/10s", algorithm=algorithm))
    queue = [asyncio.create_task(waiter(limiter)) for _ in range(6)]
    await asyncio.sleep(0)
    with seawall.deadline(22), pytest.raises(seawall.RateLimited) as refusal:
        await waiter(limiter)
    assert clock.now() == 0
    assert refusal.value.retry_after == (25 if algorithm == "token_bucket" else 30)
    assert await waiter(limiter, max_wait=refusal.value.retry_after) == refusal.value.retry_after
    await asyncio.gather(*queue)


@in_virtual_time
async def test_a_wait_that_proves_longer_than_foreseen_ends_on_time():
    limiter = RateLimiter(RateLimit("5/10s", algorithm="fixed_window"))
    queue = [asyncio.create_task(waiter(limiter, cost=3)) for _ in range(5)]  # each leaves two units unused
    await asyncio.sleep(0)
    with pytest.raises(seawall.RateLimited):
        await waiter(limiter, max_wait=31)
    assert clock.now() <= 31
    assert await asyncio.gather(*queue) == [0, 10, 20, 30, 40]


@in_virtual_time
async def test_cancelled_waiters_cost_nothing():
    limiter = RateLimiter("1/second")
    queue = [asyncio.create_task(waiter(limiter)) for _ in range(10)]
    await asyncio.sleep(0.5)
    for place in (1, 2, 3, 5, 6, 8, 9):
        queue[place].cancel()
    assert [await queue[4], await queue[7], await waiter(limiter)] == [1, 2, 3]
    assert not limiter._queues.by_key


@in_virtual_time
async def test_ten_thousand_waiters_are_woken_one_for_each_permit(monkeypatch):
    limiter, asked = RateLimiter(RateLimit("1000/second", burst=1)), count_calls(monkeypatch, LocalStorage, "decide")
    times = await asyncio.gather(*(waiter(limiter) for _ in range(10_000)))
    assert times == [place / 1000 for place in range(10_000)]
    assert asked[0] <= 3 * 10_000


@in_virtual_time
def test_late_timers_do_not_slow_a_leaky_bucket(monkeypatch):
    limiter, sleep = RateLimiter(RateLimit("100/second", algorithm="leaky_bucket")), clock.sleep
    with monkeypatch.context() as patch:
        patch.setattr(clock, "sleep", lambda seconds: sleep(seconds + 0.002))
        for _ in range(101):
            limiter.acquire()
    assert clock.now() == pytest.approx(1.002)


def test_threads_and_tasks_share_one_line():
    with virtual_time() as time:
        limiter = RateLimiter("1/10s")

        def on_thread(delay):
            time.sleep(delay)
            limiter.acquire("k")
            return time.now()

        async def in_task():
            await asyncio.sleep(2)
            return await waiter(limiter)

        threads = [time.spawn(on_thread, delay) for delay in (0, 1, 3)]
        assert [time.run(in_task()), *(join() for join in threads)] == [20, 0, 10, 30]


def test_the_system_clock_does_not_matter(monkeypatch):
    limiter, later = RateLimiter("1/minute"), time.time() + 3600
    limiter.hit()
    monkeypatch.setattr(time, "time", lambda: later)
    assert not limiter.hit()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_whole_permits_and_no_line():
    limiter = RateLimiter("1/second")
    limiter.hit("k")
    waiter = threading.Thread(target=limiter.acquire, args=["k"])
    waiter.start()
    wait_until(lambda: limiter._queues.by_key or not waiter.is_alive())
    if not (child := os.fork()):
        os._exit(0 if limiter.hit("k") else 1)
    assert os.waitpid(child, 0)[1] == 0
    waiter.join()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: RateLimiter([]), "at least one"),
        (lambda: RateLimiter(100), "100/minute"),
        (lambda: RateLimiter("1/s", store="redis://:secret@host"), "RedisLimits.*not a str$"),
        (lambda: RateLimiter("1/s", max_keys=0), "max_keys"),
        (lambda: RateLimiter("5/s").hit(None), "key must be"),
        (lambda: RateLimiter("5/s").hit(cost=-1), "cost"),
        (lambda: RateLimiter("5/s").hit(cost=0.5), "cost"),
        (lambda: RateLimiter(["9/s", "5/hour"]).hit(cost=6), "can never pass.*5/hour"),
        (lambda: RateLimiter("5/s").acquire(max_wait=float("nan")), "max_wait"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        misuse()


@in_virtual_time
def test_a_dependency_counts_every_attempt():
    api, times = seawall.Dependency("api", timeout=1, total_timeout=60, rate_limit="1/10s"), []

    @api.protect(idempotent=True, thread=False)
    def call():
        times.append(clock.now())
        raise ConnectionError

    with pytest.raises(ConnectionError):
        call()
    assert times == pytest.approx([0, 10, 20])


@in_virtual_time
async def test_a_dependency_refuses_what_its_limit_cannot_serve_in_time():
    api = seawall.Dependency("api", timeout=1, total_timeout=3.5, rate_limit=["1/second", "100/hour"])

    @api.protect(idempotent=True)
    async def call():
        return round(clock.now(), 5)

    *served, refusal = await asyncio.gather(*(call() for _ in range(4)), return_exceptions=True)
    assert served == [0, 1, 2]
    assert isinstance(refusal, seawall.RateLimited)
    assert (refusal.dependency, refusal.retry_after) == ("api", 3)
    assert (api.stats().rejections, api.stats().failures) == (1, 0)
