"""Shedding through the whole ASGI middleware, in virtual time."""

import asyncio
import random

import pytest

import seawall
from seawall._server.events import RequestShed, SheddingChanged
from seawall._util import clock
from seawall.asgi import EXEMPT, Middleware, Route, Shed
from seawall.testing import in_virtual_time
from tests.server.calling import call, offer, serving
from tests.server.simulation import poisson


def pool_of_five(**options):
    pool = asyncio.Semaphore(5)

    async def work(scope):
        async with pool:
            await asyncio.sleep(0.05)

    return Middleware(serving(work), timeout=1, **options)


def sleeping(seconds, **options):
    return Middleware(serving(lambda scope: asyncio.sleep(seconds)), **{"timeout": 1, **options})


def statuses(replies):
    return [reply.status for reply in replies]


def arrivals(*phases):
    return poisson(random.Random(0), *phases)


@in_virtual_time
async def test_overload_is_shed_quickly_and_probes_are_not(heard):
    app = pool_of_five(health=seawall.Health())
    replies, probes = await asyncio.gather(offer(app, arrivals((5, 500))), offer(app, range(5), path="/health/ready"))
    assert set(statuses(replies)) == {200, 503} and set(statuses(probes)) == {200}
    assert statuses(replies).count(200) >= 490
    last = next(reply for reply in reversed(replies) if reply.status == 503)
    assert (last.json["reason"], last.headers["retry-after"]) == ("overloaded", "1")
    assert last.seconds < 0.11 and "x-should-retry" not in last.headers
    stats = app.stats()
    assert (stats.in_flight, stats.queued, stats.admitted + stats.shed) == (0, 0, len(replies))
    assert sum(isinstance(event, RequestShed) for event in heard) == stats.shed
    await offer(app, range(10))
    assert [event.limit is None for event in heard if isinstance(event, SheddingChanged)] == [False, True]


@in_virtual_time
async def test_a_handler_that_blocks_the_loop_is_protected():
    async def compute(scope):
        clock.sleep(0.01)

    app, calls, times = Middleware(serving(compute), timeout=1), [], list(arrivals((4, 500)))

    async def timely(due):
        return (await call(app)).status == 200 and clock.now() - due < 1

    # As in a server, all that has arrived while the loop was blocked starts in its next turn.
    for due in times:
        asyncio.get_running_loop().call_at(due, lambda due=due: calls.append(asyncio.create_task(timely(due))))
    await asyncio.sleep(6)
    assert sum(await asyncio.gather(*calls)) >= 0.95 * 400


@pytest.mark.parametrize("seconds", [0.005, 0.8])
@in_virtual_time
async def test_bursts_pass_without_delay(seconds):
    app = sleeping(seconds)
    for _ in range(2):
        replies = await asyncio.gather(*(call(app) for _ in range(1000)))
        assert set(statuses(replies)) == {200}
        assert max(reply.seconds for reply in replies) == pytest.approx(seconds)


@in_virtual_time
async def test_calls_of_5_to_60_seconds_are_not_refused():
    chance = random.Random(1)
    app = Middleware(serving(lambda scope: asyncio.sleep(chance.uniform(5, 60))), timeout=70)
    assert set(statuses(await offer(app, arrivals((600, 2))))) == {200}


@in_virtual_time
async def test_priorities_by_route_and_by_function():
    app = pool_of_five(routes={"/pay": Route(priority="high")}, priority=lambda request: request.headers.get("rank"))
    pay, vip, rest = await asyncio.gather(
        offer(app, arrivals((4, 20)), path="/pay"),
        offer(app, arrivals((4, 20)), headers={"rank": "critical"}),
        offer(app, arrivals((4, 200)), headers={"rank": "nonsense"}),
    )
    assert set(statuses(pay + vip)) == {200}
    assert statuses(rest).count(503) > len(rest) / 2


@in_virtual_time
async def test_a_fixed_limit_an_own_limit_and_an_exemption():
    routes = {"/own": Route(shed=Shed(limit=1, queue=0)), "/free": EXEMPT, "/unshed": Route(shed=None)}
    app = sleeping(0.3, shed=Shed(limit=2), routes=routes)
    shared, own, free, unshed = await asyncio.gather(*(offer(app, [0] * 6, path=path) for path in ("/", *routes)))
    assert statuses(shared) == [200, 200, 200, 200, 503, 503]
    assert statuses(own) == [200] + [503] * 5
    assert set(statuses(free + unshed)) == {200}


@in_virtual_time
async def test_long_requests_on_their_own_route_do_not_blind_the_shedder():
    pool = pool_of_five().app

    async def app(scope, receive, send):
        await (sleeping(3, timeout=60).app if scope["path"] == "/report" else pool)(scope, receive, send)

    site = Middleware(app, timeout=1, routes={"/report": Route(timeout=60)})
    reports, rest = await asyncio.gather(
        offer(site, arrivals((8, 20)), path="/report"), offer(site, arrivals((8, 300)))
    )
    assert set(statuses(reports)) == {200}
    assert statuses(rest).count(200) > 760


@in_virtual_time
async def test_one_hasty_trusted_caller_does_not_lift_the_limit(heard):
    app = pool_of_five(trust_deadline=True, priority=lambda request: "critical" if request.headers else None)
    await asyncio.gather(offer(app, arrivals((4, 300))), offer(app, arrivals((4, 10)), headers={"grpc-timeout": "30m"}))
    assert sum(isinstance(event, SheddingChanged) for event in heard) == 1


@in_virtual_time
async def test_refusals_end_with_the_overload():
    app = sleeping(0.2, shed=Shed(limit=2), timeout=8)
    await offer(app, arrivals((10, 50)))
    assert statuses((await offer(app, arrivals((200, 8))))[200:]).count(503) == 0


@in_virtual_time
async def test_a_fixed_slot_is_held_to_the_end_of_a_stream():
    async def stream(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await asyncio.sleep(10)

    assert statuses(await offer(Middleware(stream, timeout=1, shed=Shed(limit=1)), [0, 5, 11])) == [200, 503, 200]


@pytest.mark.parametrize(("trust", "steered"), [(False, False), (True, True)])
@in_virtual_time
async def test_only_a_trusted_deadline_steers_the_shedder(trust, steered, heard):
    await offer(sleeping(0.2, trust_deadline=trust), arrivals((3, 100)), headers={"X-Request-Timeout-Ms": "100"})
    assert any(isinstance(event, SheddingChanged) for event in heard) == steered


@in_virtual_time
async def test_slow_uploads_do_not_steer_the_shedder(heard):
    replies = await offer(sleeping(0.01), arrivals((6, 50)), method="POST", upload_takes=3)
    assert set(statuses(replies)) == {200}
    assert not any(isinstance(event, SheddingChanged) for event in heard)


@in_virtual_time
async def test_a_write_waits_no_longer_than_its_caller():
    replies = await offer(sleeping(0.4, shed=Shed(limit=1)), [0, 0], method="POST", headers={"grpc-timeout": "100m"})
    assert (replies[1].json["reason"], replies[1].seconds) == ("expired", pytest.approx(0.1))


@pytest.mark.parametrize("shed", [Shed(), Shed(limit=3)])
@in_virtual_time
async def test_capacity_is_whole_after_cancellations_at_any_moment(shed):
    app, chance = sleeping(0.05, shed=shed), random.Random(0)
    for _ in range(30):
        calls = [asyncio.create_task(call(app)) for _ in range(20)]
        for task in chance.sample(calls, 15):
            await asyncio.sleep(chance.choice([0, 0, 0, 0.05]))
            task.cancel()
        ends = await asyncio.gather(*calls, return_exceptions=True)
        assert not any(isinstance(end, Exception) for end in ends)
        assert (app.stats().in_flight, app.stats().queued) == (0, 0)
