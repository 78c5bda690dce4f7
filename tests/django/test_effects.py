"""The request's deadline never splits what a view writes, under Django's defaults."""

import asyncio
import gc
import threading
import time
import weakref

import psycopg.sql
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, connections, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client

import seawall
from seawall._calls import deadlines
from seawall.django import Shed
from tests.django import site
from tests.django.shop.models import Order
from tests.django.test_orm import SLOW, notes, run

TIMEOUT = 20


def status_of(view, server="wsgi", method="POST", middleware=(), timeout=TIMEOUT):
    async def under_asgi():
        return await AsyncClient().generic(method, "/")

    Order.objects.count()  # connects, so that a busy machine does not spend the timeout on that
    with site.serving(view, middleware, TIMEOUT=timeout):
        return (Client().generic(method, "/") if server == "wsgi" else async_to_sync(under_asgi)()).status_code


def outlast_the_deadline():
    """As if that much time had passed. A deadline that has been lifted is infinitely far away."""
    deadlines.current.get().ends_at -= TIMEOUT


def test_a_slow_view_in_autocommit_makes_both_its_writes(database):
    def transfer(request):
        Order.objects.create(note="debit")
        outlast_the_deadline()
        Order.objects.create(note="credit")
        return HttpResponse()

    assert status_of(transfer) == 200
    assert notes() == ["credit", "debit"]


@site.on_sqlite
def test_under_asgi_a_get_that_has_written_is_not_cancelled(database):
    def transfer(request):
        Order.objects.create(note="debit")
        time.sleep(2.1)
        Order.objects.create(note="credit")
        return HttpResponse()

    assert status_of(transfer, "asgi", "GET", timeout=2) == 200
    assert notes() == ["credit", "debit"]


def saves_a_session(get_response):
    def middleware(request):
        response = get_response(request)
        Order.objects.create(note="session")
        return response

    return middleware


@site.on_sqlite
def test_what_follows_a_late_commit_is_not_refused(database):
    def order(request):
        with transaction.atomic():
            Order.objects.create(note="order")
            transaction.on_commit(lambda: Order.objects.create(note="on_commit"))
            outlast_the_deadline()
        return HttpResponse()

    assert status_of(order, middleware=[f"{__name__}.saves_a_session"]) == 200
    assert notes() == ["on_commit", "order", "session"]


@site.on_sqlite
def test_a_transaction_that_has_not_committed_is_still_refused_whole(database):
    @transaction.atomic
    def transfer(request):
        Order.objects.create(note="debit")
        outlast_the_deadline()
        Order.objects.create(note="credit")

    assert status_of(transfer) == 504
    assert notes() == []


@site.on_sqlite
def test_a_write_in_a_detached_block_is_an_effect_too(database):
    def transfer(request):
        with seawall.detached():
            Order.objects.create(note="debit")
        outlast_the_deadline()
        Order.objects.create(note="credit")
        return HttpResponse()

    assert status_of(transfer) == 200


def test_after_an_effect_each_query_has_the_requests_timeout(database):
    def view(request):
        Order.objects.create(note="debit")
        run(SLOW[database])

    began = time.monotonic()
    assert status_of(view, timeout=0.3) == 504
    assert time.monotonic() - began < 4


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("way", ["select", "callproc", "copy", "the driver's commit"])
def test_a_write_that_bypasses_the_orm_is_an_effect(database, way):
    insert = "INSERT INTO shop_order (note) VALUES ('debit')"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE OR REPLACE FUNCTION debit() RETURNS void LANGUAGE sql AS $$ {insert} $$")

    def transfer(request):
        with connection.cursor() as cursor:
            if way == "select":
                cursor.execute("SELECT debit()")
            elif way == "callproc":
                cursor.callproc("debit")
            elif way == "copy":
                with cursor.copy("COPY shop_order (note) FROM STDIN") as copy:
                    copy.write_row(["debit"])
            else:
                cursor.execute("BEGIN")
                cursor.execute(insert)
                connection.connection.commit()
        outlast_the_deadline()
        Order.objects.create(note="credit")
        return HttpResponse()

    assert status_of(transfer) == 200
    assert notes() == ["credit", "debit"]


@pytest.mark.parametrize("cursor", ["the driver's", "Django's inner"])
def test_a_write_on_the_drivers_cursor_is_an_effect(database, cursor):
    def transfer(request):
        connection.ensure_connection()
        raw = connection.connection.cursor() if cursor == "the driver's" else connection.cursor().cursor
        raw.execute("INSERT INTO shop_order (note) VALUES ('debit')")
        assert seawall.time_left() == 20
        return HttpResponse()

    with site.serving(transfer):
        connection.close()
        assert Client().post("/").status_code == 200


def test_reading_or_inspecting_the_driver_is_no_effect(database):
    """Error trackers look at the driver's connection and cursor for each query."""

    def view(request):
        with connection.cursor() as cursor:
            assert connection.connection and cursor.cursor.connection
            cursor.execute("SELECT count(*) FROM shop_order")
            cursor.cursor.execute("SELECT 1")
        with transaction.atomic():
            connection.connection.cursor().execute("INSERT INTO shop_order (note) VALUES ('undone')")
            transaction.set_rollback(True)
        return HttpResponse(str(seawall.time_left() < 20))

    with site.serving(view):
        assert Client().post("/").text == "True"


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("form", [psycopg.sql.SQL, str.encode])
def test_sql_that_is_composed_or_encoded_is_read_like_any_other(database, form):
    def view(request):
        with connection.cursor() as cursor:
            cursor.execute(form("SELECT 1"))
            connection.connection.execute(form("SELECT 1"))
            assert seawall.time_left() < TIMEOUT
            cursor.execute(form("DELETE FROM shop_order"))
            assert seawall.time_left() == TIMEOUT
        return HttpResponse()

    assert status_of(view) == 200


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_the_cursor_classes_that_a_tracer_makes_for_each_connection_are_not_kept(database):
    connection.ensure_connection()
    driver, alive = connection.connection, weakref.WeakSet()
    plain = driver.cursor_factory
    for _ in range(200):
        driver.cursor_factory = type("Traced", (plain,), {})
        alive.add(driver.cursor_factory)
        connection.cursor().close()
    gc.collect()
    assert len(alive) < 100


def sync_only(get_response):
    return lambda request: get_response(request)


behind_either_kind_of_middleware = pytest.mark.parametrize("middleware", [[], [f"{__name__}.sync_only"]])


@behind_either_kind_of_middleware
@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("method", ["POST", "GET"])
async def test_an_async_view_whose_client_leaves_is_cancelled_only_before_its_first_write(writes, method, middleware):
    books, begun = [], asyncio.Event()
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=not writes, thread=False)(books.append)

    async def transfer(request):
        write("first")
        begun.set()
        await (asyncio.sleep(0.05) if writes else asyncio.Event().wait())
        write("second")
        return HttpResponse()

    with site.serving(transfer, middleware, TIMEOUT=20):
        serving = asyncio.create_task(AsyncClient().generic(method, "/"))
        await begun.wait()
        serving.cancel()  # as Django's handler does
        await asyncio.wait([serving])
    assert (serving.cancelled(), books) == (True, ["first", "second"] if writes else ["first"])


async def in_a_task_group(query):
    async with asyncio.TaskGroup() as group:
        group.create_task(sync_to_async(query)())


async def beside_another_wait(query):
    task = asyncio.create_task(sync_to_async(query)())
    while not task.done():
        await asyncio.sleep(0.01)


async def on_a_thread_of_asyncios(query):
    await asyncio.to_thread(lambda: (query(), connections.close_all()))


WAYS_TO_QUERY = {
    "directly": lambda query: sync_to_async(query)(),
    "gather": lambda query: asyncio.gather(sync_to_async(query)(), asyncio.sleep(0)),
    "wait_for": lambda query: asyncio.wait_for(asyncio.gather(sync_to_async(query)()), 60),
    "task group": in_a_task_group,
    "own task": beside_another_wait,
    "to_thread": on_a_thread_of_asyncios,
}


@site.on_sqlite
@behind_either_kind_of_middleware
@pytest.mark.parametrize("way", WAYS_TO_QUERY)
@pytest.mark.parametrize("writes", [True, False])
def test_a_client_that_leaves_during_a_query_does_not_split_an_async_views_writes(database, writes, way, middleware):
    in_query, has_left, steps = threading.Event(), threading.Event(), []

    def first_query():
        in_query.set()
        assert has_left.wait(60)
        return Order.objects.create(note="debit") if writes else Order.objects.count()

    async def transfer(request):
        await WAYS_TO_QUERY[way](first_query)
        if not writes:
            await asyncio.Event().wait()
        await Order.objects.acreate(note="credit")
        steps.append("ended")
        return HttpResponse()

    async def leave():
        serving = asyncio.create_task(AsyncClient().post("/"))
        await asyncio.to_thread(in_query.wait, 60)
        serving.cancel()  # as Django's handler does
        await asyncio.sleep(0.05)
        has_left.set()
        await asyncio.wait([serving], timeout=60)
        return serving.cancelled()

    with site.serving(transfer, middleware):
        assert async_to_sync(leave)()
    assert (notes(), steps) == ((["credit", "debit"], ["ended"]) if writes else ([], []))


@behind_either_kind_of_middleware
async def test_a_stream_that_is_made_for_a_client_who_has_left_gives_its_slot_back(middleware):
    has_written, has_left = asyncio.Event(), asyncio.Event()
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=False, thread=False)(has_written.set)

    async def view(request):
        write()
        await has_left.wait()
        return StreamingHttpResponse([b"receipt"])

    with site.serving(view, middleware, SHED=Shed(limit=1, queue=0)):
        serving = asyncio.create_task((client := AsyncClient()).post("/"))
        await has_written.wait()
        serving.cancel()
        has_left.set()
        await asyncio.wait([serving])
        assert (await client.post("/")).status_code == 200


@site.on_sqlite
@pytest.mark.parametrize("turns", range(10))
def test_a_query_that_begins_just_as_the_client_leaves_is_not_split_from_the_next(database, monkeypatch, turns):
    monkeypatch.setattr("seawall._server.tasks._DELAY_PER_TASK", 0)
    monkeypatch.setattr("seawall._server.context._task_finder._delay", 0)
    began, has_left, written = asyncio.Event(), asyncio.Event(), []

    def write(note):
        time.sleep(0.02)
        written.append(Order.objects.create(note=note).note)

    async def transfer(request):
        began.set()
        await has_left.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        await asyncio.gather(sync_to_async(write)("debit"))
        await sync_to_async(write)("credit")
        return HttpResponse()

    async def leave():
        serving = asyncio.create_task(AsyncClient().post("/"))
        await began.wait()
        serving.cancel()
        has_left.set()
        await asyncio.wait([serving], timeout=60)
        await sync_to_async(lambda: None)()  # The thread has finished what it was given.

    with site.serving(transfer):
        async_to_sync(leave)()
    assert written in ([], ["debit", "credit"])
