"""The automatic limit and its queue: batches, quotas, lost capacity and lasting overload."""

import asyncio
import collections
import itertools
import tracemalloc

import httpx
import pytest

import seawall
from seawall import Bulkhead, BulkheadFull, Dependency
from seawall._policies.admission import controller, domain
from seawall.events import ThrottleChanged
from seawall.testing import in_virtual_time
from tests.calls.conftest import HANG, After, end_of


def test_a_batch_waits_its_turn(world):
    billing = Dependency("billing", timeout=1, retry=None)
    calls = 1000 if world.is_async else 130
    assert world.together(world.script(billing, After(0.9)), calls) == ["ok"] * calls
    assert world.now() > billing.total_timeout


@pytest.mark.parametrize("bound", ["deadline", "total_timeout"])
@in_virtual_time
async def test_a_batch_keeps_to_the_time_that_its_caller_set(bound):
    billing = Dependency("billing", timeout=1, total_timeout=3 if bound == "total_timeout" else "auto")
    with seawall.deadline(3 if bound == "deadline" else 999):
        calls = [billing.acall(asyncio.sleep, 0.9, idempotent=True) for _ in range(1500)]
        ends = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(end) for end in ends} == {type(None), BulkheadFull}
    assert asyncio.get_running_loop().time() <= 3


@in_virtual_time
async def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(domain, "AUTOMATIC_QUEUE", 50)
    billing = Dependency("billing", timeout=1, bulkhead=Bulkhead(queue=20))
    calls = [billing.acall(asyncio.sleep, 0.1, idempotent=True) for _ in range(150)]
    ends = await asyncio.gather(*calls, return_exceptions=True)
    assert sum("the queue is full" in str(end) for end in ends) == 30


def test_a_quota_is_found_and_let_go_of(world, heard):
    billing, accepted = Dependency("billing", timeout=5), []

    def five_a_second():
        if sum(at > world.now() - 1 for at in accepted) >= 5:
            return After(0.01, httpx.Response(429, headers={"Retry-After": "1"}))
        accepted.append(world.now())
        return After(0.5)

    function = world.script(billing, five_a_second)
    assert world.together(function, 40).count("ok") >= 39
    assert len(function.starts) < 100 and world.now() < 20
    assert billing.stats().throttled and billing.stats().limit < 10
    world.clock.sleep(3)
    assert not billing.stats().throttled and billing.stats().limit == 100
    assert [event.throttled for event in heard(ThrottleChanged)] == [True, False]


@pytest.mark.parametrize(("workers", "quota", "window"), [(20, 60, 60), (50, 100, 10)])
@in_virtual_time
async def test_workers_lose_no_job_to_a_quota_that_says_when_it_is_renewed(workers, quota, window):
    llm, loop, used = Dependency("llm", timeout=window), asyncio.get_running_loop(), collections.Counter()
    jobs = iter(range(3 * quota))

    @llm.protect(idempotent=True)
    async def ask():
        number, second = divmod(loop.time(), window)
        used[number] += 1
        if used[number] > quota:
            return await asyncio.sleep(0.02, httpx.Response(429, headers={"Retry-After": str(window - int(second))}))
        return await asyncio.sleep(0.5 + used[number] / 1000, "done")

    async def worker():
        return [await ask() for _ in jobs]

    assert {end for ends in await asyncio.gather(*(worker() for _ in range(workers))) for end in ends} == {"done"}


@pytest.mark.parametrize("world", ["async"], indirect=True)
def test_requests_beyond_a_steady_quota_are_hardly_retried(world):
    billing, accepted = Dependency("billing", timeout=1), [0]

    def fifty_a_second():
        if accepted[0] > 50 * world.now():
            return httpx.Response(429)
        accepted[0] += 1
        return "ok"

    function = world.script(billing, fifty_a_second)

    async def request(at):
        await asyncio.sleep(at)
        with seawall.deadline(2):
            return await function.protected()

    async def requests():
        return await asyncio.gather(*(request(n / 80) for n in range(400)))

    assert world.clock.run(requests()).count("ok") >= 250
    assert len(function.starts) < 1.15 * 400


@in_virtual_time
async def test_lasting_overload_with_no_deadline_does_not_make_every_call_slow():
    billing, loop, server = Dependency("billing", timeout=1), asyncio.get_running_loop(), asyncio.Semaphore(1)

    async def work():
        async with server:
            await asyncio.sleep(0.1)

    async def seconds_taken():
        began = loop.time()
        await asyncio.gather(billing.acall(lambda: asyncio.shield(work()), idempotent=True), return_exceptions=True)
        return loop.time() - began

    tasks = []
    for _ in range(20 * 90):
        tasks.append(asyncio.create_task(seconds_taken()))
        await asyncio.sleep(1 / 20)
    assert max((await asyncio.gather(*tasks))[-200:]) < billing.total_timeout
    assert billing.stats().successes > 0.8 * 10 * 90


def stuck_until(clock, dependency, seconds):
    """A function on the dependency's threads. A run that begins before that time never ends within the test."""
    return dependency.protect(idempotent=False, thread=True)(lambda: clock.sleep(900 if clock.now() < seconds else 0.1))


def test_threads_that_never_end_do_not_keep_a_lowered_limit_full(clock):
    function = stuck_until(clock, Dependency("billing", timeout=1), 10)
    while clock.now() < 12:
        end_of(function)
        clock.sleep(0.1)
    assert [end_of(function) for _ in range(5)] == [None] * 5
    assert clock.now() < 13
    clock.sleep(999)


def test_a_call_does_not_wait_long_behind_slots_that_stuck_threads_hold(clock, monkeypatch):
    monkeypatch.setattr(controller, "AUTOMATIC_FLOOR", 2)
    function = stuck_until(clock, Dependency("billing", timeout=1), 999)
    assert [type(end_of(function)) for _ in range(3)] == [seawall.AttemptTimeout] * 2 + [BulkheadFull]
    assert clock.now() == pytest.approx(2.5)
    clock.sleep(999)


def test_an_attempt_that_cannot_be_stopped_does_not_keep_a_lowered_limit_full(clock):
    billing, steps = Dependency("billing", timeout=1, retry=None), [900, *[TimeoutError] * 9]

    @billing.protect(idempotent=True, thread=False)
    def function():
        step = steps.pop(0) if steps else 0.9
        clock.sleep(1 if step is TimeoutError else step)
        if step is TimeoutError:
            raise step

    stuck = clock.spawn(function)
    while steps:
        clock.sleep(0.5)
        end_of(function)
    clock.sleep(2)
    began = clock.now()
    assert [end_of(function) for _ in range(5)] == [None] * 5
    assert clock.now() - began < 10
    stuck()


def test_impatient_callers_do_not_throttle_the_others(world):
    billing = Dependency("billing", timeout=1)
    function = world.script(billing, After(0.5))
    for _ in range(3):
        with seawall.deadline(0.05):
            end_of(function)
    assert billing.stats().short_deadline_state == "open"
    began = world.now()
    assert world.together(function, 20) == ["ok"] * 20
    assert world.now() - began == pytest.approx(0.5)


def test_a_broken_function_does_not_hold_up_another(world):
    billing = Dependency("billing", timeout=1)
    broken, working = world.script(billing, HANG, name="broken"), world.script(billing, "ok", name="working")
    world.together(broken, 10)
    began = world.now()
    assert (working(), world.now()) == ("ok", began)
    assert (billing.stats().state, billing.stats().open_endpoints) == ("closed", ("broken",))


def test_three_functions_that_fail_in_a_row_reveal_an_outage_to_a_fourth(world):
    billing = Dependency("billing", timeout=1, retry=None, breaker=seawall.Breaker(wait=0))
    ends = [end_of(world.script(billing, ConnectionError, name=name)) for name in "abcd"]
    assert [type(end) for end in ends] == [ConnectionError] * 3 + [seawall.CircuitOpen]
    assert billing.stats().state == "open"


@pytest.mark.parametrize("fails", [False, True])
def test_memory_is_flat_however_many_endpoints_and_hosts_there_are(monkeypatch, fails):
    monkeypatch.setattr(controller, "MOST_ENDPOINTS", 50)
    admission = controller.AdmissionController(1, seawall.Breaker(), Bulkhead())
    signal = domain.Signal.UNREACHABLE if fails else domain.Signal.SUCCESS

    def visit(numbers):
        for n in numbers:
            route = admission.route(f"host{n} /path{n}", f"host{n}", "GET")
            for _ in range(3):
                admission.force(route, ticket := domain.Ticket(1), n)
                admission.record(route, ticket, domain.AttemptResult(signal, n, n, 1))
                admission.release(route, ticket, n)
            admission.shared.changes.clear()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert visit(range(100)) * 1.2 > visit(range(100, 500))
    finally:
        tracemalloc.stop()
    assert len(admission.routes) == 50


@pytest.mark.parametrize("slow", [0.7, 0.85])
@pytest.mark.parametrize("fault", ["restart", "hang"])
@in_virtual_time
async def test_a_dependency_that_is_slow_by_nature_is_not_throttled_for_good_after_a_fault(fault, slow):
    reports, turns = Dependency("reports", timeout=1), itertools.count()
    now = asyncio.get_running_loop().time

    @reports.protect(idempotent=True)
    async def report():
        if fault == "restart" and 2 <= now() < 3:
            raise ConnectionRefusedError
        if fault == "hang" and 2 <= now() < 5:
            await asyncio.sleep(60)
        await asyncio.sleep(slow if next(turns) % 10 else 0.02)

    async def user(arrives):
        await asyncio.sleep(arrives)
        with seawall.deadline(3):
            await report()

    ends = await asyncio.gather(*(user(n / 20) for n in range(1200)), return_exceptions=True)
    assert ends[-200:] == [None] * 200 and not reports.stats().throttled


@in_virtual_time
async def test_the_queue_of_a_dependency_with_one_worker_is_not_taken_for_slowness_by_nature():
    reports, worker, served = Dependency("reports", timeout=1), asyncio.Lock(), []
    now = asyncio.get_running_loop().time

    async def work():
        async with worker:
            await asyncio.sleep(0.25)

    @reports.protect(idempotent=True)
    async def report():
        await asyncio.shield(work())  # a server does not notice that its caller has left

    async def user(arrives):
        await asyncio.sleep(arrives)
        with seawall.deadline(3):
            await report()
        served.append(now())

    await asyncio.gather(*(user(n / 12) for n in range(1440)), return_exceptions=True)
    assert sum(30 < at < 120 for at in served) >= 0.95 * 90 / 0.25
