"""Seeded random schedules of tasks, threads, cancellations and faults, held against the invariants."""

import asyncio
import contextlib
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall import Breaker, Bulkhead, Consecutive, Dependency, Retry
from seawall._policies import budget
from seawall._policies.admission import circuit, streak
from seawall.testing import virtual_time
from tests.support.processes import wait_until

SEEDS = range(int(os.environ.get("SEAWALL_STRESS_SEEDS", "8")))
EXPECTED = (ConnectionError, TimeoutError, KeyError, seawall.Rejected)


class Watched:
    """The dependency's side: counts what runs at once."""

    def __init__(self, dependency):
        self.dependency, self.lock = dependency, threading.Lock()
        self.running = self.most_running = 0

    @contextlib.contextmanager
    def request(self, chance):
        with self.lock:
            self.running += 1
            self.most_running = max(self.most_running, self.running)
        try:
            yield
        finally:
            with self.lock:
                self.running -= 1
        if error := chance.choice([None, None, ConnectionError, ConnectionError, KeyError]):
            raise error

    def check(self, seconds):
        stats = self.dependency.stats()
        assert (stats.in_flight, stats.queued) == (0, 0)
        assert self.most_running <= self.dependency.settings.bulkhead._ceiling
        assert stats.retries <= budget.CAP + 0.1 * stats.calls + seconds
        assert stats.attempts >= stats.successes + stats.failures


@pytest.mark.parametrize("seed", SEEDS)
def test_tasks_and_threads_in_virtual_time(seed):
    chance = random.Random(seed)
    with virtual_time(seed) as clock:
        breaker, bulkhead = Breaker(Consecutive(3), open_for=0.3), Bulkhead(limit=chance.randint(1, 5), queue=8)
        dependency = Dependency("billing", timeout=0.2, retry=Retry(budget=0.1), breaker=breaker, bulkhead=bulkhead)
        watched, probes = Watched(dependency), []

        async def request():
            circuit = dependency._state.admission.whole.breakers.main
            is_probe = circuit.state == "half_open"
            assert circuit.state != "open"
            assert not (is_probe and probes), "two probes at once"
            probes.extend([1] * is_probe)
            try:
                with watched.request(chance):
                    await asyncio.sleep(chance.choice([0, 0.01, 0.1, 5]))
            finally:
                del probes[:is_probe]

        def blocking(seconds):
            with watched.request(random.Random(seconds)):
                clock.sleep(seconds)

        async def caller():
            began, limit = clock.now(), chance.choice([0.05, 0.3, 99])
            try:
                with seawall.deadline(limit), contextlib.suppress(*EXPECTED):
                    if chance.random() < 0.1:
                        await dependency.acall(blocking, chance.uniform(0, 0.4), idempotent=True, thread=True)
                    else:
                        await dependency.acall(request, idempotent=True)
            finally:
                assert clock.now() - began <= min(limit, dependency.total_timeout) + 0.006

        async def schedule():
            tasks = []
            for _ in range(300):
                tasks.append(asyncio.create_task(caller()))
                await asyncio.sleep(chance.choice([0, 0, 0.01, 0.1]))
                if chance.random() < 0.3:
                    chance.choice(tasks[-8:]).cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.sleep(1)
            return [end for end in ends if isinstance(end, Exception)]

        assert clock.run(schedule()) == []
        watched.check(clock.now())
        assert dependency.stats().attempts > 30, "the schedule must reach the dependency"


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_real_threads_and_event_loops_share_one_dependency(seed, is_automatic, monkeypatch):
    monkeypatch.setattr(circuit, "_SHORTEST_PAUSE", 0.002)
    monkeypatch.setattr(streak, "_SLOW_SECONDS", 0)
    breaker, retry = (
        Breaker(wait=0.02) if is_automatic else Breaker(Consecutive(5), open_for=0.001),
        Retry(base=0.001, budget=0.1),
    )
    bulkhead = Bulkhead() if is_automatic else Bulkhead(limit=3)
    dependency = Dependency("billing", timeout=0.05, retry=retry, breaker=breaker, bulkhead=bulkhead)
    watched, surprises, began = Watched(dependency), [], time.monotonic()

    def blocking(chance):
        with watched.request(chance):
            time.sleep(chance.choice([0, 0.001]))

    async def request(chance):
        with watched.request(chance):
            await asyncio.sleep(chance.choice([0, 0.001]))

    async def tasks(chance):
        for _ in range(25):
            batch = [asyncio.create_task(dependency.acall(request, chance, idempotent=True)) for _ in range(4)]
            await asyncio.sleep(chance.choice([0, 0.001]))
            chance.choice(batch).cancel()
            ends = await asyncio.gather(*batch, return_exceptions=True)
            surprises.extend(end for end in ends if isinstance(end, Exception) and not isinstance(end, EXPECTED))

    def worker(number):
        chance = random.Random(f"{seed}-{number}")
        if number % 2:
            return asyncio.run(tasks(chance))
        for _ in range(100):
            with contextlib.suppress(*EXPECTED):
                dependency.call(blocking, chance, idempotent=True, thread=chance.random() < 0.3)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(worker, range(8)))
    finally:
        sys.setswitchinterval(interval)
    wait_until(lambda: dependency.stats().in_flight == 0, what="the slots to come back")
    assert surprises == []
    watched.check(time.monotonic() - began)
