"""The fast path must give the same results as the general one."""

import asyncio
import random

import httpx
import pytest

import seawall
import seawall.events
from seawall import Breaker, Bulkhead, Dependency, FailureRate
from seawall._policies.admission.controller import AdmissionController
from seawall.testing import virtual_time


def play(settings, seed):
    """Mostly healthy traffic with bursts and faults. Gives every event and a snapshot after each arrival."""
    chance, log = random.Random(seed), []

    async def work(seconds, end):
        await asyncio.sleep(seconds)
        if end is ConnectionError:
            raise end
        return end

    async def other_work(seconds, end):
        return await work(seconds, end)

    async def traffic(dependency):
        tasks, bad = [], [ConnectionError, httpx.Response(429), httpx.Response(404)]
        for n in range(400):
            end = chance.choice(bad) if 250 < n < 256 or chance.random() < 0.005 else "ok"
            call = dependency.acall(chance.choice([work, other_work]), chance.random() / 5, end, idempotent=True)
            tasks.append(asyncio.create_task(call))
            await asyncio.sleep(0 if 30 < n < 170 else chance.random() / 5)
            log.append(dependency.stats())
        await asyncio.gather(*tasks, return_exceptions=True)

    stop = seawall.events.subscribe(lambda event: log.append(repr(event)))
    try:
        with virtual_time(seed) as clock:
            clock.run(traffic(Dependency("billing", timeout=1, **settings)))
    finally:
        stop()
    return log


@pytest.mark.parametrize(
    "settings", [{}, {"breaker": Breaker(FailureRate())}, {"bulkhead": Bulkhead(limit=5)}, {"bulkhead": None}]
)
def test_the_fast_path_agrees_with_the_general_one(settings, monkeypatch):
    quick, real = [], AdmissionController.succeed_quickly
    monkeypatch.setattr(AdmissionController, "succeed_quickly", lambda *args: real(*args) and not quick.append(1))
    with_fast_path = play(settings, 1)
    assert len(quick) > 20 or "breaker" in settings
    monkeypatch.setattr(AdmissionController, "start_quickly", lambda *_: None)
    monkeypatch.setattr(AdmissionController, "succeed_quickly", lambda *_: False)
    assert play(settings, 1) == with_fast_path
