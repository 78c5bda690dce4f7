"""A handler says "try again" and leaves a task behind, as `asyncio.gather` does. That task may have yet to write."""

import asyncio
from functools import partial

import fastapi
import pytest
from fastapi.responses import RedirectResponse, StreamingResponse

import seawall
import seawall.asgi
from seawall import idempotency
from tests.durable.support import on_sqlite
from tests.idempotency.sites import by_user
from tests.idempotency.test_protocols import call

pytestmark = on_sqlite


class Shop:
    """Its handler is refused by a quota while its other task, which waits for `go_on`, has not called anything."""

    def __init__(self, store, *, writes=True, inner_middleware=False):
        self.app, self.calls, self.go_on, self.runs = fastapi.FastAPI(), [], asyncio.Event(), 0
        self.charge = partial(seawall.Dependency("payments", timeout=60).acall, self._pay, idempotent=not writes)
        if inner_middleware:
            self.app.add_middleware(seawall.asgi.Middleware, timeout=60)
        self.app.add_middleware(idempotency.ASGIMiddleware, store=store, scope=by_user)
        self.app.post("/charges")(self._handle)

    async def sibling(self):
        await self.go_on.wait()
        await self.charge()

    async def charge_after(self, seconds):
        await asyncio.sleep(seconds)
        await self.charge()

    async def status(self):
        return (await call(self.app))[0]["status"]

    async def status_once_not_in_use(self):
        async with asyncio.timeout(60):
            while (status := await self.status()) == 409:
                await asyncio.sleep(0.01)
        return status

    async def _pay(self):
        self.calls.append("charge")

    async def _check_quota(self):
        if self.runs == 1:
            raise fastapi.HTTPException(429)

    async def _handle(self):
        self.runs += 1
        await asyncio.gather(self._check_quota(), self.sibling())


class ShopThatHandsOver(Shop):
    async def sibling(self):
        await self.go_on.wait()
        self.successor = asyncio.create_task(self.charge_after(0.2))


@pytest.fixture
def short_store_wait(monkeypatch):
    monkeypatch.setattr("seawall.idempotency._asgi.STORE_WAIT", 0.05)


@pytest.mark.parametrize("new_shop", [Shop, ShopThatHandsOver, partial(Shop, inner_middleware=True)])
async def test_a_task_that_writes_after_the_answer_keeps_the_key(store, short_store_wait, new_shop):
    shop = new_shop(store)
    assert await shop.status() == 429
    shop.go_on.set()
    assert (await shop.status_once_not_in_use(), shop.calls, shop.runs) == (429, ["charge"], 1)


async def test_a_task_that_writes_and_ends_before_it_is_looked_for_keeps_the_key(store, monkeypatch):
    """A busy event loop puts the search off, and by then a middleware further in has finished with the request."""
    monkeypatch.setattr("seawall.durable._idempotency.lease._task_finder._delay", 0.3)
    shop = Shop(store, inner_middleware=True)
    shop.sibling = lambda: shop.charge_after(0.05)
    assert await shop.status() == 429
    assert (await shop.status_once_not_in_use(), shop.calls, shop.runs) == (429, ["charge"], 1)


async def test_the_key_is_in_use_until_a_task_that_only_reads_has_ended(store, short_store_wait):
    shop = Shop(store, writes=False)
    assert [await shop.status(), await shop.status()] == [429, 409]
    shop.go_on.set()
    assert await shop.status_once_not_in_use() == 200


async def test_a_task_that_outlasts_the_lease_is_taken_for_background_work(store, new_store, short_store_wait):
    shop, forever = Shop(new_store(lease=1)), asyncio.Event()
    shop.sibling = lambda: forever.wait() if shop.runs == 1 else asyncio.sleep(0)
    assert await shop.status() == 429
    async with asyncio.timeout(60):
        while await shop.status() != 200:
            await asyncio.sleep(0.05)
    forever.set()


@pytest.mark.parametrize("layers", [0, 1, 3])
@pytest.mark.parametrize(
    "answer",
    [
        lambda: RedirectResponse("/elsewhere"),
        lambda: fastapi.Response("later", 429),
        lambda: StreamingResponse(iter(["la", "ter"]), 429),
    ],
)
async def test_the_tasks_that_carry_a_response_do_not_delay_the_freeing_of_its_key(store, monkeypatch, layers, answer):
    monkeypatch.setattr("seawall.idempotency._asgi.STORE_WAIT", 600)
    app, runs = fastapi.FastAPI(), []
    for _ in range(layers):
        app.middleware("http")(lambda request, call_next: call_next(request))
    app.add_middleware(idempotency.ASGIMiddleware, store=store, scope=by_user)
    app.post("/charges")(lambda: runs.append(1) or answer())
    for _ in range(2):
        async with asyncio.timeout(20):
            head, *body = await call(app)
        assert head["status"] == answer().status_code and not body[-1].get("more_body")
        assert b"".join(each["body"] for each in body) == (b"later" if head["status"] == 429 else b"")
    assert len(runs) == 2


async def test_a_responses_background_task_delays_neither_it_nor_its_key(store, monkeypatch):
    monkeypatch.setattr("seawall.idempotency._asgi.STORE_WAIT", 600)
    app, answered, sent = fastapi.FastAPI(), asyncio.Event(), []

    @app.post("/charges")
    async def refuse(background: fastapi.BackgroundTasks):
        background.add_task(answered.wait)
        return fastapi.Response("later", 429)

    async def server(scope, receive, send):
        async def note(message):
            sent.append(message.get("status") or message["body"])
            if message["type"] == "http.response.body":
                answered.set()

        await idempotency.ASGIMiddleware(app, store=store, scope=by_user)(scope, receive, note)

    async with asyncio.timeout(20):
        await call(server)
    assert sent == [429, b"later"]
