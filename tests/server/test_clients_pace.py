"""A client's slowness, or a thread's, is not the service's load, and fails nobody else."""

import asyncio
import io
import random
import threading

import pytest
from fastapi import Depends, FastAPI, Request
from fastapi.responses import StreamingResponse
from flask import Flask, request
from werkzeug.test import create_environ, run_wsgi_app

import seawall
import seawall.wsgi
from seawall._server.events import RequestEnded, RequestFailed, SheddingChanged
from seawall._util import clock
from seawall.asgi import Middleware, Shed
from seawall.testing import in_virtual_time, virtual_time
from tests.server.calling import call, offer, serving
from tests.server.test_asgi import each_way, shop
from tests.server.test_shedding import arrivals, pool_of_five, sleeping, statuses
from tests.support.processes import wait_until


@pytest.mark.parametrize("observe_only", [False, True])
@in_virtual_time
async def test_slow_uploads_get_nobody_refused(observe_only):
    chance = random.Random(0)
    app = Middleware(serving(lambda scope: asyncio.sleep(chance.expovariate(20))), timeout=1, observe_only=observe_only)
    reads, uploads = await asyncio.gather(
        offer(app, arrivals((15, 100))), offer(app, arrivals((15, 40)), method="POST", upload_takes=3.5)
    )
    assert set(statuses(reads + uploads)) == {200}
    assert (app.stats().in_flight, app.stats().would_have) == (0, {})


@in_virtual_time
async def test_slow_uploads_take_no_capacity_under_overload():
    app = pool_of_five()
    reads, uploads = await asyncio.gather(
        offer(app, arrivals((8, 200))), offer(app, arrivals((8, 40)), method="POST", upload_takes=60)
    )
    assert statuses(reads).count(200) > 760 and 200 in statuses(uploads)


@in_virtual_time
async def test_writes_whose_bodies_lag_are_still_shed():
    replies = await offer(pool_of_five(), arrivals((8, 300)), method="POST", upload_takes=0.03)
    assert sum(reply.status == 200 and reply.seconds < 1 for reply in replies) > 720


@in_virtual_time
async def test_an_upload_keeps_a_fixed_slot():
    app = sleeping(0.1, shed=Shed(limit=1))
    assert statuses(await offer(app, [0, 1], method="POST", upload_takes=5)) == [200, 503]


@pytest.mark.parametrize(("trust", "left"), [(False, 2), (True, 0)])
@in_virtual_time
async def test_an_upload_uses_none_of_a_writes_time_but_its_trusted_callers(trust, left):
    async def pay(request: Request):
        await request.body()
        return seawall.time_left()

    headers = {"X-Request-Timeout-Ms": "1000"}
    assert (await call(shop(pay, trust_deadline=trust), "/", "POST", headers, upload_takes=5)).json == left


@pytest.mark.parametrize("read", [lambda: request.get_data(), lambda: b"".join(request.environ["wsgi.input"])])
def test_nor_does_it_under_wsgi(read):
    class Dripping(io.RawIOBase):
        left = 5

        def readinto(self, buffer):
            if not self.left:
                return 0
            clock.sleep(1)
            self.left, buffer[0] = self.left - 1, ord("x")
            return 1

    app = Flask(__name__)
    app.post("/")(lambda: f"{read().decode()} {seawall.time_left()}")
    environ = {**create_environ(method="POST"), "wsgi.input": Dripping(), "CONTENT_LENGTH": "5"}
    with virtual_time():
        assert list(run_wsgi_app(seawall.wsgi.Middleware(app, timeout=2), environ)[0]) == [b"xxxxx 2.0"]


@in_virtual_time
async def test_a_limit_is_not_kept_through_a_silence(heard):
    app = pool_of_five()
    await offer(app, arrivals((4, 500)))
    await asyncio.sleep(600)
    app.app = sleeping(0.7).app
    assert set(statuses(await offer(app, [0] * 200 + [1] * 200))) == {200}
    assert [event.limit is None for event in heard if isinstance(event, SheddingChanged)] == [False, True]


@each_way
@pytest.mark.asyncio_loop
async def test_a_late_def_endpoint_is_answered_for_and_keeps_what_it_uses(wrap, heard, time_travel):
    release, steps = threading.Event(), []

    async def session():
        try:
            yield
        finally:
            steps.append("closed")

    def report(session=Depends(session)):  # noqa: B008
        time_travel.skip(30)
        release.wait(30)
        steps.append(seawall.time_left())

    app = FastAPI()
    app.get("/")(report)
    reply = asyncio.create_task(call(wrap(app, timeout=30)))
    await asyncio.to_thread(wait_until, lambda: any(isinstance(event, RequestFailed) for event in heard), timeout=20)
    assert steps == []
    release.set()
    assert ((await reply).status, (await reply).headers["connection"], steps) == (504, "close", [0, "closed"])
    assert [event.status for event in heard if isinstance(event, RequestFailed | RequestEnded)] == [504, 504]


async def run_sync_in_worker_thread(seconds):
    """Waits as older anyio does for a thread, which a cancellation would leave behind."""
    done = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().call_later(seconds, done.set_result, None)
    await done


async def endless():
    while True:
        yield b"x"


async def fail():
    raise seawall.DeadlineExceeded


@pytest.mark.parametrize("then", [lambda: asyncio.sleep(0, StreamingResponse(endless())), asyncio.Event().wait, fail])
@in_virtual_time
async def test_a_thread_keeps_its_slot_and_what_follows_it_is_cancelled(then):
    async def report():
        await run_sync_in_worker_thread(5)
        return await then()

    app = shop(report, shed=Shed(limit=1))
    late, second = await offer(app, [0, 3], headers={"X-Request-Timeout-Ms": "1500"})
    assert (late.status, late.json["reason"], late.seconds, second.status) == (504, "timeout", pytest.approx(1.55), 503)
    assert (app.stats().in_flight, app.stats().failed) == (0, 1)


@in_virtual_time
async def test_a_bug_after_the_late_answer_is_still_raised():
    async def report():
        await run_sync_in_worker_thread(5)
        raise KeyError

    with pytest.raises(KeyError):
        await call(shop(report, lambda app, **options: app.add_middleware(Middleware, **options) or app))
