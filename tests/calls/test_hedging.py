"""Hedging, in virtual time."""

import asyncio
import itertools

import pytest

import seawall
from seawall import Bulkhead, Dependency, Retry
from seawall.events import Hedged
from seawall.testing import in_virtual_time


def now():
    return asyncio.get_running_loop().time()


async def warmed(dependency, *steps, idempotent=True):
    """A function that has answered in 0.1 s twenty times. Its next runs await these steps, and then take 0.1 s."""
    steps, running = [None] * 20 + list(steps), []

    @dependency.protect(idempotent=idempotent)
    async def search():
        step = steps.pop(0) if steps else None
        running.append(step)
        try:
            return await (asyncio.sleep(0.1, "usual") if step is None else step())
        finally:
            running.remove(step)

    for _ in range(20):
        await search()
    search.running = running
    return search


def takes(seconds, end="slow"):
    async def step():
        await asyncio.sleep(seconds)
        if isinstance(end, type):
            raise end
        return end

    return step


@in_virtual_time
async def test_a_slow_attempt_is_overtaken_and_cancelled(heard):
    index = Dependency("index", timeout=5, hedge=True)
    search = await warmed(index, takes(3))
    began = now()
    assert await search() == "usual"
    assert now() - began == pytest.approx(0.2)
    stats = index.stats()
    assert (search.running, stats.hedges, stats.attempts, stats.successes, stats.in_flight) == ([], 1, 22, 21, 0)
    assert [event.after for event in heard(Hedged)] == [pytest.approx(0.1)]


@pytest.mark.parametrize(
    ("first", "second", "answer"),
    [
        (takes(0.15), takes(1, "second"), "slow"),
        (takes(0.15, ConnectionError), takes(1, "second"), "second"),
        (takes(1), takes(0, ConnectionError), "slow"),
    ],
)
@in_virtual_time
async def test_the_first_good_answer_wins(first, second, answer):
    search = await warmed(Dependency("index", timeout=5, hedge=True), first, second)
    assert await search() == answer


@in_virtual_time
async def test_a_hedge_is_one_of_the_attempts():
    index = Dependency("index", timeout=5, hedge=True)
    search = await warmed(index, *[takes(1, ConnectionError)] * 9)
    with pytest.raises(ConnectionError):
        await search()
    assert index.stats().attempts == 20 + 3


@pytest.mark.parametrize(
    "settings",
    [
        {"hedge": False},
        {"retry": None},
        {"bulkhead": Bulkhead(limit=1)},
        {"rate_limit": "21/hour"},
        {"observe_only": True},
    ],
)
@in_virtual_time
async def test_no_hedge_without_the_means_for_one(settings):
    index = Dependency("index", timeout=5, **{"hedge": True} | settings)
    assert await (await warmed(index, takes(3)))() == "slow"
    assert (index.stats().hedges, index.stats().in_flight, index.stats().queued) == (0, 0, 0)


@in_virtual_time
async def test_a_write_is_never_hedged():
    search = await warmed(Dependency("index", timeout=5, hedge=True), takes(3), idempotent=False)
    assert await search() == "slow"


@pytest.mark.parametrize("before", [0, 0.5])
@in_virtual_time
async def test_a_write_inside_a_hedged_function_happens_once(before):
    audit, writes = Dependency("audit", timeout=5), []

    @audit.protect(idempotent=False)
    async def write():
        writes.append(1)
        await asyncio.sleep(1)

    def reads_then_writes(seconds):
        async def step():
            await asyncio.sleep(seconds)
            await write()
            return "written"

        return step

    index = Dependency("index", timeout=5, hedge=True)
    search = await warmed(index, reads_then_writes(before), reads_then_writes(before - 0.1))
    assert (await search(), writes) == ("written", [1])


@in_virtual_time
async def test_the_budget_pays_for_hedges():
    index = Dependency("index", timeout=5, hedge=True, retry=Retry(budget=0.1))
    search = await warmed(index, *[takes(3)] * 50)
    await asyncio.gather(*(search() for _ in range(50)))
    assert index.stats().hedges == 10


@in_virtual_time
async def test_cancelling_the_call_stops_both_runs():
    index = Dependency("index", timeout=5, hedge=True)
    search = await warmed(index, takes(3), takes(3))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(search(), 1)
    assert (search.running, index.stats().in_flight) == ([], 0)


@in_virtual_time
async def test_it_cuts_the_tail_for_little_more_load():
    index, count = Dependency("index", timeout=5, hedge=True), itertools.count(1)

    @index.protect(idempotent=True)
    async def search():
        n = next(count)
        await asyncio.sleep(1 if n % 40 == 0 else 0.05 + n % 10 / 1000)

    seconds = []
    for _ in range(500):
        began = now()
        await search()
        seconds.append(now() - began)
    assert max(seconds) < 0.13
    assert index.stats().attempts < 1.1 * 500


@in_virtual_time
async def test_a_fallback_inside_a_run_is_still_reported():
    recs = Dependency("recs", timeout=1, retry=None)
    inner = recs.protect(idempotent=True, fallback=seawall.Fallback(default=[]))(takes(0, ConnectionError))
    seawall.testing.reset()
    await (await warmed(Dependency("index", timeout=5, hedge=True), inner))()
    assert seawall.degraded() == {"recs"}
