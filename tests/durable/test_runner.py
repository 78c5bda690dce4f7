"""When a consumer's runner asks its worker for a cycle."""

import asyncio

from seawall.durable._worker.capacity import Capacity
from seawall.durable._worker.runner import ConsumerRunner
from tests.durable.support import MemoryBroker, eventually, on_sqlite, publish
from tests.durable.test_poll_cycle import run


@on_sqlite
async def test_it_asks_for_no_cycle_while_it_holds_too_much_to_claim_more(store, monkeypatch):
    monkeypatch.setattr(Capacity, "reserve", 20)
    turns = asyncio.Semaphore(60)
    store.route("*", broker := MemoryBroker(lambda _: turns.acquire()), concurrency=1)
    store.migrate()
    publish(store, *range(100))
    jobs = run(store, keys=100)
    runner = ConsumerRunner(jobs[0].consumer, wake=lambda: None)
    runner.start(jobs)
    await eventually(lambda: len(broker.sent) == 60)
    assert runner.demand() is None and not runner.wants_cycle
    for _ in range(30):
        turns.release()
    await eventually(lambda: runner.wants_cycle)
    await runner.cut_short()
