import asyncio

import httpx
import pytest

import seawall
from seawall import Breaker, CircuitOpen, Consecutive, Dependency, FailureCount, FailureRate
from seawall.events import BreakerChanged
from seawall.testing import in_virtual_time
from tests.calls.conftest import HANG, After, end_of


def billing(trip="auto", **breaker):
    return Dependency("billing", timeout=1, retry=None, breaker=Breaker(trip, **breaker))


def failures_until_open(world, dependency, gap):
    fail = world.script(dependency, ConnectionError)
    while dependency.stats().state == "closed" and len(fail.starts) < 1000:
        world.clock.sleep(gap)
        end_of(fail)
    return len(fail.starts)


def half_open(world, **breaker):
    dependency = billing(Consecutive(1), open_for=1, **breaker)
    end_of(world.script(dependency, ConnectionError))
    world.clock.sleep(1)
    return dependency


@pytest.mark.parametrize(("gap", "failures"), [(1 / 128, 65), (0.125, 20), (1, 6), (10, 5)])
def test_a_breaker_that_stays_open_for_a_set_time_needs_a_streak_that_has_lasted(world, gap, failures):
    assert failures_until_open(world, billing(open_for=30), gap) == failures


@pytest.mark.parametrize(("gap", "failures"), [(0, 3), (10, 3), (61, 1000)])
def test_the_automatic_breaker_opens_at_three_failures_that_belong_together(world, gap, failures):
    assert failures_until_open(world, billing(), gap) == failures


@pytest.mark.parametrize(
    ("trip", "steps", "gap", "state"),
    [
        ("auto", "xxxx.xxxx", 10, "closed"),
        (Consecutive(3), "xx.xx", 0, "closed"),
        (Consecutive(3), ".xxx", 0, "open"),
        (FailureCount(3, window=10), "x.x.x", 2, "open"),
        (FailureCount(3, window=10), "x.x.x.x", 3, "closed"),
        (FailureRate(0.5, min_calls=4, window=10), "xxx", 0, "closed"),
        (FailureRate(0.5, min_calls=4, window=10), "..xx", 1, "open"),
        (FailureRate(0.5, min_calls=4, window=10), "...xx", 1, "closed"),
        (FailureRate(0.5, min_calls=4, window=10), "xxxxxx", 4, "closed"),
        (FailureRate(0.5, min_calls=4, window=10), "..........xxx", 2, "open"),
    ],
)
def test_trip_rules(world, trip, steps, gap, state):
    dependency = billing(trip, open_for=999)
    function = world.script(dependency, *(ConnectionError if step == "x" else "ok" for step in steps))
    for _ in steps:
        end_of(function)
        world.clock.sleep(gap)
    assert (dependency.stats().state, len(function.starts)) == (state, len(steps))


def test_an_open_breaker_refuses_and_says_for_how_long(world):
    dependency = billing(Consecutive(1), open_for=10)
    function = world.script(dependency, ConnectionError)
    end_of(function)
    world.clock.sleep(4)
    refusal = end_of(function)
    assert isinstance(refusal, CircuitOpen)
    assert (refusal.retry_after, refusal.dependency, len(function.starts)) == (6, "billing", 1)
    assert not seawall.outcome_unknown(refusal)
    assert dependency.stats().rejections == 1


@pytest.mark.parametrize("end", [ValueError, httpx.Response(404), httpx.Response(429)])
def test_bugs_and_4xx_neither_count_nor_break_a_streak(world, end):
    dependency = billing(Consecutive(2))
    function = world.script(dependency, ConnectionError, end, end, httpx.Response(500))
    states = [(end_of(function), dependency.stats().state)[1] for _ in range(4)]
    assert states == ["closed", "closed", "closed", "open"]


@pytest.mark.parametrize("probes", [1, 3])
def test_fifty_racing_callers_make_only_the_probes(world, probes, heard):
    dependency = half_open(world, probes=probes)
    ends = world.together(world.script(dependency, After(0.1)), 50)
    assert (ends.count("ok"), sum(isinstance(end, CircuitOpen) for end in ends)) == (probes, 50 - probes)
    assert [event.after for event in heard(BreakerChanged)] == ["open", "half_open", "closed"]


def test_a_failed_probe_opens_it_again(world):
    dependency = half_open(world)
    function = world.script(dependency, HANG)
    assert isinstance(end_of(function), TimeoutError)
    assert end_of(function).retry_after == pytest.approx(1)


@pytest.mark.parametrize("end", [httpx.Response(404), ValueError, asyncio.CancelledError])
def test_a_probe_that_decides_nothing_frees_its_place(world, end):
    dependency = half_open(world)
    function = world.script(dependency, end, "ok")
    try:
        end_of(function)
    except asyncio.CancelledError:
        assert end is asyncio.CancelledError
    assert dependency.stats().state == "half_open"
    assert function() == "ok"
    assert dependency.stats().state == "closed"


def test_a_probe_that_cannot_be_stopped_gives_up_its_place(world):
    dependency = half_open(world)
    stuck = world.clock.spawn(lambda: dependency.call(world.clock.sleep, 60, idempotent=True, thread=False))
    function = world.script(dependency, "ok")
    world.clock.sleep(0.5)
    assert isinstance(end_of(function), CircuitOpen)
    world.clock.sleep(0.7)
    assert function() == "ok"
    stuck()
    assert dependency.stats().state == "closed"


def test_hanging_probes_under_steady_traffic_reopen_it(world):
    dependency = half_open(world)
    function = world.script(dependency, HANG)
    world.together(function, 17, gap=0.25)
    assert function.starts == [1, 3, 5]


def test_a_probe_does_not_refuse_its_own_request(world):
    dependency = half_open(world)
    assert dependency.call(world.script(dependency, "ok"), idempotent=True, thread=False) == "ok"
    assert dependency.stats().state == "closed"


@pytest.mark.parametrize("late_end", ["ok", ConnectionError])
def test_a_call_from_before_the_trip_changes_nothing(world, heard, late_end):
    dependency = billing(Consecutive(1), open_for=10)
    function = world.script(dependency, After(0.9, late_end), ConnectionError)
    world.together(function, 2, gap=0.1)
    assert [event.after for event in heard(BreakerChanged)] == ["open"]
    assert end_of(function).retry_after == pytest.approx(9.2)


def test_the_pause_is_a_tenth_of_the_outage_within_bounds(world):
    dependency = billing(Consecutive(1))
    function, shares = world.script(dependency, ConnectionError), []
    while world.now() < 600:
        end_of(function)
        pause = end_of(function).retry_after
        shares.append(pause / min(30, max(0.5, world.now() / 10)))
        world.clock.sleep(pause + 1e-9)
    assert 0.5 <= min(shares) < 0.6 and 0.9 < max(shares) <= 1


def test_no_lock_is_held_across_a_call(world):
    assert world.together(world.script(billing(), After(0.05)), 10) == ["ok"] * 10
    assert world.now() == pytest.approx(0.05)


def impatient(function, seconds):
    with seawall.deadline(seconds):
        return end_of(function)


def test_impatient_callers_open_the_breaker_only_for_themselves(world):
    dependency = billing()
    function = world.script(dependency, After(0.5))
    ends = [impatient(function, 0.1) for _ in range(4)]
    assert [isinstance(end, CircuitOpen) for end in ends] == [False] * 3 + [True]
    assert (dependency.stats().state, dependency.stats().short_deadline_state) == ("closed", "open")
    assert isinstance(impatient(function, 0.12), CircuitOpen)
    assert impatient(function, 0.6) == "ok"
    assert dependency.stats().short_deadline_state == "closed"
    assert isinstance(impatient(function, 0.1), TimeoutError)


def test_a_caller_with_the_full_timeout_is_never_refused_for_the_impatient(world):
    function = world.script(billing(), After(0.95))
    while not isinstance(impatient(function, 0.9), CircuitOpen):
        assert world.now() < 10
    assert function() == "ok"


def test_a_504_from_a_server_that_kept_our_short_deadline_is_cut_short_too(world):
    dependency = billing(Consecutive(2))
    function = world.script(dependency, After(0.09, httpx.Response(504)))
    for _ in range(2):
        impatient(function, 0.1)
    assert (dependency.stats().state, dependency.stats().short_deadline_state) == ("closed", "open")


@pytest.mark.parametrize("end", [ConnectionError, TimeoutError])
def test_a_quick_failure_under_a_short_deadline_counts_in_full(world, end):
    dependency = billing(Consecutive(1))
    impatient(world.script(dependency, After(0.1, end)), 0.5)
    assert dependency.stats().state == "open"


async def open_loop(dependency, function, rate, seconds):
    """Each call as (when it began, whether it succeeded)."""
    loop = asyncio.get_running_loop()

    async def one():
        began = loop.time()
        try:
            await dependency.acall(function, idempotent=True)
        except (ConnectionError, TimeoutError, seawall.Rejected):
            return began, False
        return began, True

    tasks = []
    for _ in range(rate * seconds):
        tasks.append(asyncio.create_task(one()))
        await asyncio.sleep(1 / rate)
    return await asyncio.gather(*tasks)


def test_back_within_15_s_of_a_120_s_outage():
    with seawall.testing.virtual_time() as clock:

        async def server():
            await asyncio.sleep(0.01)
            if clock.now() < 120:
                raise ConnectionError

        dependency = Dependency("billing", timeout=0.5)
        calls = clock.run(open_loop(dependency, server, rate=40, seconds=140))
    assert max(began for began, good in calls if not good) < 135
    assert dependency.stats().failures < 200


@in_virtual_time
async def test_slow_healthy_traffic_is_not_refused():
    dependency = Dependency("llm", timeout=5)
    calls = await open_loop(dependency, lambda: asyncio.sleep(2), rate=80, seconds=40)
    assert all(good for _, good in calls)
    assert dependency.stats().limit > 160
