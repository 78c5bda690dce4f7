"""What a client library hides: disconnects, cancellation, and bodies that come in pieces or break off."""

import asyncio
import io
from typing import Annotated

import fastapi
import httpx2
import pytest
from sqlalchemy.ext.asyncio import AsyncSession

import seawall
import seawall.asgi
from seawall import idempotency
from tests.durable.support import effect, effects_in, on_sqlite
from tests.idempotency.sites import by_user, is_replay, on_asgi, on_wsgi, refusal

HEADERS = {"idempotency-key": "k", "authorization": "ada"}
WHOLE = {"type": "http.request", "body": b"{}"}
GONE = {"type": "http.disconnect"}


async def call(app, *incoming, headers=(), broken=False, version="2.3", **more):
    """The messages that an ASGI application sends."""
    waiting, sent = asyncio.Queue(), []
    for message in incoming or [WHOLE]:
        waiting.put_nowait(message)

    async def send(message):
        if broken:
            raise OSError("the client has left")
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in [*HEADERS.items(), *headers]]
    scope = {"type": "http", "method": "POST", "path": "/charges", "query_string": b"", "headers": pairs}
    await app({**scope, "asgi": {"spec_version": version}, **more}, waiting.get, send)
    return sent


def call_wsgi(app, body=b"{}", **environ):
    """The statuses that a WSGI application gives, and its unread body."""
    base = {"REQUEST_METHOD": "POST", "PATH_INFO": "/charges", "CONTENT_LENGTH": "2", "wsgi.input": io.BytesIO(body)}
    base |= {"HTTP_IDEMPOTENCY_KEY": "k", "HTTP_AUTHORIZATION": "ada", "wsgi.url_scheme": "http", "HTTP_HOST": "site"}
    statuses = []
    return statuses, app(base | environ, lambda status, headers: statuses.append(status) or (lambda chunk: None))


def client_of(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://site", headers=HEADERS)


def keyed_app(store, **options):
    app = fastapi.FastAPI()
    app.add_middleware(idempotency.ASGIMiddleware, store=store, **{"scope": by_user, **options})
    return app


@on_sqlite
@on_asgi
@pytest.mark.parametrize("how", [{}, {"broken": True, "version": "2.4"}])
async def test_a_stream_is_finished_for_the_retry_of_a_client_that_left(new_site, how):
    site = new_site(lambda *_: (iter([b"a", b"b", b"c"]), 200, []))
    await call(site.app, WHOLE, GONE, **how)
    assert ((await call(site.app))[1]["body"], len(site.runs)) == (b"abc", 1)


@on_sqlite
@on_asgi
async def test_an_endless_stream_stops_after_its_client_left(new_site, new_store):
    async def ticks():
        while True:
            yield b"."
            await asyncio.sleep(0.01)

    site = new_site(lambda *_: (ticks(), 200, []), new_store(lease=0.3))
    await asyncio.wait_for(call(site.app, WHOLE, GONE), 20)
    assert b"response_not_kept" in (await call(site.app))[1]["body"]


@on_sqlite
@on_asgi
async def test_a_body_in_pieces_counts_only_if_it_is_whole_and_small_enough(new_site):
    site, piece = new_site(max_request_bytes=3), {"type": "http.request", "body": b"{", "more_body": True}
    assert (await call(site.app, piece, GONE))[0]["status"] == 400
    assert (await call(site.app, *[piece] * 4))[0]["status"] == 413
    assert (await call(site.app, headers=[("idempotency-key", "second")]))[0]["status"] == 400
    await call(site.app, piece, {"type": "http.request", "body": b"}"})
    await call(site.app)
    assert site.runs == [b"{}"]


@on_sqlite
@pytest.mark.parametrize(("atomic", "status", "runs"), [(False, 500, 1), (True, 200, 2)])
async def test_a_cancelled_handler_runs_again_only_if_it_is_atomic(store, atomic, status, runs):
    app, began, seen = keyed_app(store, atomic=atomic), asyncio.Event(), []

    @app.post("/charges")
    async def hang():
        seen.append(began.set())
        await asyncio.sleep(30 if len(seen) == 1 else 0)

    task = asyncio.create_task(call(app))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    async with asyncio.timeout(20):
        while (answered := (await call(app))[0]["status"]) == 409:
            pass
    assert (answered, len(seen)) == (status, runs)


async def test_an_async_session_completes_and_undoes(store):
    async def verified_user(request):
        return 7

    app = keyed_app(store, scope=verified_user, atomic=True)

    @app.post("/charges")
    async def pay():
        async with AsyncSession(store.async_engine) as tx, tx.begin():
            assert not await idempotency.current().aundo(tx, "other")
            await tx.execute(effect("charge"))
            await idempotency.current().acomplete(tx, {"ok": 1})
        return {"ok": 1}

    async with client_of(app) as client:
        assert [is_replay(await client.post("/charges")) for _ in range(2)] == [False, True]
        assert (await client.post("/charges", headers={"idempotency-key": "other"})).status_code == 410
        async with AsyncSession(store.async_engine) as tx, tx.begin():
            assert (await idempotency.aundo(store, tx, 7, "k")).effect == "applied"
        assert (await client.post("/charges")).status_code == 410
    assert effects_in(store) == ["charge"]
    await store.aclose()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_a_transaction_that_ends_after_the_response_does_not_deadlock(store):
    app = keyed_app(store, atomic=True)

    def transaction():
        with store.engine.begin() as tx:
            yield tx

    @app.post("/charges")
    def pay(tx: Annotated[object, fastapi.Depends(transaction)]):
        tx.execute(effect("charge"))
        idempotency.current().complete(tx)
        return "paid"

    async with asyncio.timeout(10), client_of(app) as client:
        await client.post("/charges")
        while (again := await client.post("/charges")).status_code == 409:
            pass
    assert (again.json(), effects_in(store)) == ("paid", ["charge"])


@on_sqlite
@on_asgi
async def test_a_locked_database_blocks_neither_the_loop_nor_the_key(new_site, store):
    site = new_site()
    with store.engine.begin() as tx, seawall.deadline(0.2):
        tx.execute(effect("holds the write lock"))
        assert (await call(site.app))[0]["status"] == 503
    async with asyncio.timeout(10):
        while (status := (await call(site.app))[0]["status"]) == 409:
            pass
    assert (status, len(site.runs)) == (201, 1)


@on_sqlite
@on_wsgi
def test_a_wsgi_stream_that_is_closed_early_is_finished_for_the_retry(new_site):
    site = new_site(lambda *_: ((idempotency.current().key.encode() for _ in range(3)), 200, []))
    call_wsgi(site.app)[1].close()
    assert (site.post().content, len(site.runs)) == (b"kkk", 1)


@on_sqlite
@on_wsgi
def test_a_stream_that_breaks_off_is_neither_replayed_nor_made_again(new_site):
    site = new_site(lambda *_: ((b"%d" % (1 // number) for number in (1, 0)), 200, []))
    with pytest.raises(ZeroDivisionError):
        list(call_wsgi(site.app)[1])
    assert (refusal(site.post()), len(site.runs)) == ((500, "response_not_kept"), 1)


@on_sqlite
@on_wsgi
def test_a_wsgi_body_counts_only_if_it_is_whole_and_small_enough(new_site):
    site, chunked = new_site(max_request_bytes=3), {"CONTENT_LENGTH": "", "HTTP_TRANSFER_ENCODING": "chunked"}
    assert call_wsgi(site.app, b"{")[0] == call_wsgi(site.app, **chunked)[0] == ["400 Bad Request"]
    chunked["wsgi.input_terminated"] = True
    assert call_wsgi(site.app, b"1234", **chunked)[0][0].startswith("413")
    call_wsgi(site.app, **chunked)[1].close()
    assert (is_replay(site.post()), site.runs) == (True, [b"{}"])


@on_sqlite
@on_wsgi
def test_a_doubled_slash_is_no_way_round_a_route(new_site):
    site = new_site(required=["POST /charges"])
    bare = {"REQUEST_METHOD": "POST", "PATH_INFO": "//charges", "wsgi.url_scheme": "http", "HTTP_HOST": "site"}
    assert b"key_missing" in next(iter(site.app(bare, lambda *_: None)))


@on_sqlite
async def test_applications_under_two_prefixes_do_not_answer_for_each_other(new_site, protocol):
    site, statuses = new_site(), []
    for mount in ("/billing", "/stock"):
        if protocol == "asgi":
            statuses.append((await call(site.app, root_path=mount, path=f"{mount}/charges"))[0]["status"])
        else:
            [status], body = call_wsgi(site.app, SCRIPT_NAME=mount)
            list(body)
            statuses.append(int(status[:3]))
    assert statuses == [201, 422]


@on_sqlite
def test_a_bare_wsgi_application_may_write_or_raise(store):
    def app(environ, start_response):
        if environ["HTTP_IDEMPOTENCY_KEY"] == "bad":
            raise SystemExit
        start_response("200 OK", [])(b"a")
        return [b"b"]

    keyed = idempotency.WSGIMiddleware(app, store=store, scope=by_user)
    assert [list(call_wsgi(keyed)[1]) for _ in range(2)] == [[b"b"], [b"ab"]]
    with pytest.raises(SystemExit):
        call_wsgi(keyed, HTTP_IDEMPOTENCY_KEY="bad")
    assert b"outcome_unknown" in call_wsgi(keyed, HTTP_IDEMPOTENCY_KEY="bad")[1][0]


@on_sqlite
@pytest.mark.parametrize("status", [401, 429, 503])
@pytest.mark.parametrize("charges", [True, False])
@pytest.mark.parametrize("has_main_middleware", [True, False])
async def test_a_try_again_keeps_the_key_while_a_write_is_in_flight(
    store, monkeypatch, status, charges, has_main_middleware
):
    monkeypatch.setattr("seawall.idempotency._asgi.STORE_WAIT", 60)
    payments, app = seawall.Dependency("payments", timeout=60), fastapi.FastAPI()
    app.add_middleware(idempotency.ASGIMiddleware, store=store, scope=by_user)
    if has_main_middleware:
        app.add_middleware(seawall.asgi.Middleware, timeout=60)
    calls, answered = [], asyncio.Event()

    @app.post("/charges")
    async def charge():
        sent = asyncio.Event()

        async def request():
            sent.set()
            await answered.wait()

        async def check_quota():
            await sent.wait()
            if not charges:  # A read holds the key only while its task runs.
                asyncio.get_running_loop().call_later(0.01, answered.set)
            raise fastapi.HTTPException(status, headers={"Retry-After": "5"})

        calls.append(asyncio.create_task(payments.acall(request, idempotent=not charges)))
        await asyncio.gather(calls[-1], check_quota())

    answers = [(await call(app))[0] for _ in range(2)]
    answered.set()
    await asyncio.gather(*calls)
    assert ([each["status"] for each in answers], len(calls)) == ([status] * 2, 1 if charges else 2)
    assert [b"retry-after" in dict(each["headers"]) for each in answers] == [not charges] * 2
