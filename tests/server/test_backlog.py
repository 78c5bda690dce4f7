"""What becomes of requests that have waited in a blocking server's backlog. In virtual time, with a timeout of 5 s."""

import asyncio
import random

import pytest

from seawall._server.admission import Admission
from seawall._server.request import Request
from seawall._util import clock
from seawall.testing import virtual_time
from tests.server.test_isolation import BlockingServer, Scene

pytestmark = pytest.mark.waits


def run(scenario):
    with virtual_time() as time:
        return time.run(scenario)


async def takes_as_its_path_says(path):
    await asyncio.sleep({"/quick": 0.01, "/second": 1, "/slow": 3, "/stalled": 11}[path])


async def is_run(admission, path, waited=0.0, by_proxy=None, client_timeout=None):
    context = admission.arrive("GET", path, lambda _: Request(), safe=True, client_timeout=client_timeout)
    context.waited_before(waited, by_proxy=by_proxy)
    if await context.aadmit():
        return False
    with context:
        await takes_as_its_path_says(path)
        context.responding(200)
    return True


def test_a_burst_that_the_workers_can_finish_in_time_is_served_whole():
    async def burst():
        server = BlockingServer(takes_as_its_path_says)
        return await asyncio.gather(*(server("/second") for _ in range(15)))

    assert run(burst()) == [200] * 15


@pytest.mark.parametrize("seed", range(5))
def test_a_process_that_has_most_of_the_connections_loses_no_more_than_it_must(seed):
    """Of 6 requests a second, one process of four threads gets 5 until its backlog is over 3 s long, and then 3."""
    chance, waits = random.Random(seed), []

    async def user(server):
        began = clock.now()
        status = await server("/second")
        waits.append(clock.now() - began - 1)
        return status

    async def uneven():
        server, users = BlockingServer(takes_as_its_path_says), []
        for rate in [5] * 64 + [3] * 40:
            users.append(asyncio.create_task(user(server)))
            await asyncio.sleep(chance.uniform(0.9, 1.1) / rate)
        return await asyncio.gather(*users)

    assert set(run(uneven())) == {200} and max(waits) > 2.6


@pytest.mark.parametrize(
    ("path", "waited", "runs"),
    [("/quick", 3.2, True), ("/second", 3.6, True), ("/second", 3.9, False), ("/slow", 2.6, False)],
)
def test_a_request_runs_if_it_has_the_time_that_its_own_route_takes(path, waited, runs):
    async def scenario():
        admission = Admission(timeout=5)
        for each in ["/slow", "/second", *["/quick"] * 50]:
            await is_run(admission, each)
        return await is_run(admission, path, waited)

    assert run(scenario()) == runs


@pytest.mark.parametrize(("losses", "runs"), [(1, [True, True]), (12, [False, True])])
def test_only_repeated_losses_shorten_the_wait_and_only_for_a_while(losses, runs):
    async def scenario():
        admission = Admission(timeout=5)
        for _ in range(losses):
            assert not await is_run(admission, "/quick", 6)
            await asyncio.sleep(1)
        return [await asyncio.sleep(pause) or await is_run(admission, "/quick", 3) for pause in (7, 11)]

    assert run(scenario()) == runs


@pytest.mark.parametrize("times", [1.5, 5])
def test_under_overload_the_workers_stay_useful_and_answers_come_well_before_the_timeout(times):
    async def latencies():
        server, chance = BlockingServer(lambda path: asyncio.sleep(chance.expovariate(5))), random.Random(1)

        async def user(at):
            await asyncio.sleep(at)
            began = clock.now()
            return clock.now() - began if await server("/") == 200 and at >= 20 else None

        return await asyncio.gather(*(user(chance.uniform(0, 40)) for _ in range(int(40 * 20 * times))))

    served = sorted(each for each in run(latencies()) if each is not None)
    assert len(served) >= 0.9 * 20 * 20 and served[len(served) // 2] < 3 and served[-1] < 5


def test_the_first_losses_of_an_overload_spare_a_higher_priority():
    server = BlockingServer(
        lambda path: asyncio.sleep(0.05), timeout=2, priority=lambda request: request.headers["user"]
    )
    streams = {"high": (30, lambda: server("/", "high")), "normal": (65, lambda: server("/", "normal"))}
    assert Scene().play(streams, patience=2)["high"] >= 0.97


def test_a_proxys_wrong_clock_is_learned_although_quick_requests_would_still_fit():
    async def scenario():
        admission = Admission(timeout=5)
        await is_run(admission, "/slow")
        for _ in range(110):
            await is_run(admission, "/quick", by_proxy=3)
            await asyncio.sleep(0.1)
        return await is_run(admission, "/slow", by_proxy=3)

    assert run(scenario())


def test_a_long_wait_that_a_proxy_reports_is_judged_like_any_other():
    assert run(is_run(Admission(timeout=5), "/second", by_proxy=3))


def test_a_worker_that_stalls_does_not_take_a_real_backlog_for_a_proxys_wrong_clock():
    async def scenario():
        admission = Admission(timeout=5)
        assert await is_run(admission, "/stalled", by_proxy=3)
        return [await is_run(admission, "/quick", by_proxy=waited) for waited in (14, 10, 6)]

    assert run(scenario()) == [False] * 3


def test_overload_is_shed_when_callers_wait_a_little_less_than_the_timeout():
    server = BlockingServer(lambda path: asyncio.sleep(0.2))
    streams = {"twice the capacity": (40, lambda: server("/", client_timeout=4))}
    assert Scene().play(streams, patience=4)["twice the capacity"] >= 0.45


def test_a_caller_with_little_patience_gets_nobody_else_refused():
    async def scenario():
        admission = Admission(timeout=5)
        for _ in range(20):
            assert not await is_run(admission, "/quick", 3, client_timeout=3.1)
            await asyncio.sleep(1)
        return await is_run(admission, "/quick", 3)

    assert run(scenario())


def test_one_slow_success_is_forgotten_as_quick_ones_come_out_of_a_backlog():
    async def scenario():
        server = BlockingServer(lambda path: asyncio.sleep(3))
        await server("/quick")
        for _ in range(20):
            assert await is_run(server.admission, "/quick", 1)
        return await is_run(server.admission, "/quick", 3)

    assert run(scenario())
