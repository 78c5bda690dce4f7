import contextlib
import os
import signal
import socket
import threading
import time

import pytest
import sqlalchemy as sa
from asgiref.sync import async_to_sync
from django import db
from django.db import connection, transaction
from django.http import JsonResponse
from django.test import AsyncClient, Client, override_settings

import seawall
import seawall.django
from seawall._sql import database as sql_database
from seawall.django import _orm
from seawall.django._transactions import AtomicTransaction
from seawall.durable._db.link import Link
from tests.django import site
from tests.django.shop.models import Order
from tests.support import brokers
from tests.support.databases import fresh_database, shared_server

on_mariadb = pytest.mark.parametrize("url", ["mariadb"], indirect=True)

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
SLOW = {"sqlite": f"{ENDLESS} WHERE i < 0", "postgresql": "SELECT pg_sleep(30)", "mysql": "SELECT SLEEP(30)"}


def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


@pytest.fixture(autouse=True)
def patience(request, monkeypatch):
    """A busy machine must not be taken for a frozen server."""
    if "real_limits" not in request.fixturenames:
        monkeypatch.setattr(sql_database, "GRACE_SECONDS", 10)
        monkeypatch.setattr(sql_database, "LEAST_SECONDS_TO_FINISH", 10)


@pytest.fixture
def real_limits():
    """For a server that is frozen."""


@contextlib.contextmanager
def timing_out_later(seconds=0.15):
    """The deadline begins when the block calls what this gives, after the steps that have to succeed."""
    began = time.monotonic()
    with pytest.raises(seawall.DeadlineExceeded) as raised, contextlib.ExitStack() as stack:
        stack.enter_context(seawall.deadline(60))
        yield lambda: stack.enter_context(seawall.deadline(seconds))
    assert isinstance(raised.value, db.OperationalError)
    assert time.monotonic() - began < 8


@contextlib.contextmanager
def timing_out():
    with timing_out_later() as begin:
        begin()
        yield


def notes():
    return sorted(Order.objects.values_list("note", flat=True))


def test_a_slow_query_ends_with_the_deadline_and_the_connection_is_usable(database):
    with timing_out():
        run(SLOW[database])
    with seawall.deadline(20):
        assert Order.objects.count() == 0


@pytest.mark.parametrize("client", ["wsgi", "asgi"])
def test_a_request_that_waits_for_a_lock_gets_504_and_writes_nothing(database, other, client):
    Order.objects.create(note="old")
    other.execute(sa.text("UPDATE shop_order SET note = 'locked'"))

    async def view(request):
        return JsonResponse({"rows": await Order.objects.aupdate(note="new")})

    async def post():
        return await AsyncClient().post("/")

    began = time.monotonic()
    with site.serving(view, TIMEOUT=0.3):
        response = Client().post("/") if client == "wsgi" else async_to_sync(post)()
    assert response.status_code == 504 and time.monotonic() - began < 8
    other.rollback()
    assert notes() == ["old"]


def test_a_timeout_rolls_atomic_back(database):
    with timing_out_later() as begin, transaction.atomic():
        Order.objects.create(note="lost")
        begin()
        run(SLOW[database])
    Order.objects.create(note="kept")
    assert notes() == ["kept"]


def test_a_swallowed_timeout_never_passes_for_a_commit(database):
    try:
        with transaction.atomic():
            Order.objects.create(note="first")
            with timing_out():
                run(SLOW[database])
    except db.Error:
        assert notes() == []
    else:
        assert notes() == ["first"]


def test_a_savepoint_contains_a_timeout(database):
    with transaction.atomic():
        Order.objects.create(note="before")
        with timing_out_later() as begin, transaction.atomic():
            begin()
            run(SLOW[database])
        Order.objects.create(note="after")
    assert notes() == ["after", "before"]


def test_work_that_was_done_in_time_still_commits(database):
    with contextlib.ExitStack() as stack, transaction.atomic():
        Order.objects.create(note="done")
        stack.enter_context(seawall.deadline(0))
    assert notes() == ["done"]


def test_the_orm_behaves_as_ever_under_a_deadline(database):
    with seawall.deadline(60):
        made = Order.objects.bulk_create(Order(note=str(number)) for number in range(2500))
        assert len({order.id for order in made}) == 2500
        assert sum(1 for _ in Order.objects.iterator(chunk_size=700)) == len(Order.objects.all()) == 2500
        with pytest.raises(db.IntegrityError):
            Order.objects.create(id=made[0].id)
        with connection.cursor() as cursor:
            cursor.execute("SELECT note FROM shop_order")
            assert len(list(cursor)) == 2500
            cursor.execute("SELECT %s UNION SELECT 2", [1])
            assert sorted(cursor.fetchall()) == [(1,), (2,)]
    assert _orm.dependencies()["default"].stats().failures == 0


def test_rows_that_are_made_as_they_are_read_are_bounded(database):
    if database == "mysql":
        pytest.skip("its driver reads all rows at once")
    sql = ENDLESS if database == "sqlite" else "SELECT pg_sleep(30)"
    with transaction.atomic(), timing_out_later() as begin, transaction.atomic(), connection.chunked_cursor() as cursor:
        begin()
        cursor.execute(f"{sql} WHERE i < 5000" if database == "sqlite" else sql)
        cursor.fetchall()


def test_the_projects_own_wrapper_is_left_alone(database):
    seen = []
    connection.close()
    with connection.execute_wrapper(lambda execute, sql, *rest: seen.append(sql) or execute(sql, *rest)):
        Order.objects.count()
    seen.clear()
    with timing_out():
        run(SLOW[database])
    assert seen == []


def test_a_dependency_bounds_statements_and_only_within_a_deadline(url):
    own = seawall.Dependency("db", timeout=0.2, breaker=seawall.Breaker(trip=seawall.Consecutive(1), open_for=60))
    with override_settings(SEAWALL={"DATABASES": {"default": own}}), site.pointed_at(url):
        connection.ensure_connection()
        with seawall.deadline(20):
            with pytest.raises(seawall.AttemptTimeout):
                run(SLOW[connection.vendor])
            with pytest.raises(seawall.CircuitOpen) as raised:
                Order.objects.count()
        assert isinstance(raised.value, db.OperationalError)
        assert Order.objects.filter(id=0).count() == 0


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_server_that_never_greets_is_left_at_the_deadline(kind):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        with (
            site.pointed_at(f"{kind}://shop@127.0.0.1:{silent.getsockname()[1]}/shop"),
            site.serving(lambda request: Order.objects.count(), TIMEOUT=0.2),
        ):
            assert Client().get("/").status_code == 504
        assert time.monotonic() - began < 4


@pytest.mark.parametrize("step", ["statement", "commit"])
def test_a_frozen_server_costs_one_connection(tmp_path, step, real_limits):
    with fresh_database("postgresql", tmp_path) as url, site.pointed_at(url):
        [(backend,)] = run("SELECT pg_backend_pid()")
        try:
            with timing_out_later() as begin, transaction.atomic():
                run("SELECT 1")
                os.kill(backend, signal.SIGSTOP)
                begin()
                if step == "statement":
                    run("SELECT 1")
        finally:
            os.kill(backend, signal.SIGCONT)
        assert run("SELECT pg_backend_pid()") != [(backend,)]


@contextlib.contextmanager
def frozen(server):
    """It thaws by itself too, since nothing else would end a wait inside a driver that is written in C."""
    thaw = threading.Timer(30, server.signal, [signal.SIGCONT])
    with brokers.frozen(server):
        thaw.start()
        try:
            yield
        finally:
            thaw.cancel()


@on_mariadb
@pytest.mark.parametrize("query", [lambda: run("SELECT 1"), Order.objects.count], ids=["sql", "orm"])
def test_a_frozen_mariadb_is_left_at_the_deadline(database, real_limits, query):
    with seawall.deadline(60):  # The first bounded query on a connection asks for its id.
        before = run("SELECT CONNECTION_ID()")
    with frozen(shared_server("mariadb")), timing_out():
        query()
    assert run("SELECT CONNECTION_ID()") != before


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_manual_transaction_does_not_go_on_without_the_connection_that_was_cut(database, real_limits):
    transaction.set_autocommit(False)
    Order.objects.create(note="debit")
    [(backend,)] = run("SELECT pg_backend_pid()")
    os.kill(backend, signal.SIGSTOP)
    try:
        with timing_out():
            run("SELECT 1")
    finally:
        os.kill(backend, signal.SIGCONT)
    with pytest.raises(db.Error):
        Order.objects.create(note="credit")
    transaction.rollback()
    transaction.set_autocommit(True)
    assert notes() == []


@on_mariadb
@pytest.mark.parametrize("whose", ["a handler's", "the store's own"])
def test_a_worker_can_cut_a_connection_in_the_middle_of_a_statement(database, whose):
    with contextlib.ExitStack() as stack:
        if whose == "a handler's":
            link = stack.enter_context(contextlib.closing(AtomicTransaction(30)))
            execute = link.open().cursor().execute
        else:
            execute = stack.enter_context(seawall.django.store._database.open("read", link := Link())).exec_driver_sql
        threading.Timer(0.2, link.abort).start()
        with pytest.raises((db.OperationalError, sa.exc.OperationalError, TimeoutError)):
            execute("SELECT SLEEP(30)")


def test_the_wait_for_djangos_pool_is_bounded(tmp_path):
    pytest.importorskip("psycopg_pool")
    options = {"pool": {"min_size": 1, "max_size": 1}, "isolation_level": 4}
    with fresh_database("postgresql", tmp_path) as url, site.pointed_at(url, OPTIONS=options):
        _orm.protect_all()
        try:
            connection.pool.open()
            with connection.pool.connection(), pytest.raises(seawall.BulkheadFull), seawall.deadline(0.1):
                run("SELECT 1")
            with seawall.deadline(20), transaction.atomic():
                assert run("SHOW transaction_isolation") == [("serializable",)]
        finally:
            connection.close()
            connection.close_pool()


def test_observing_counts_a_late_query_and_lets_it_run(url):
    with override_settings(SEAWALL={"OBSERVE_ONLY": True}), site.pointed_at(url):
        _orm.protect_all()
        with seawall.deadline(0), transaction.atomic():
            assert list(run("SELECT 1")) == [(1,)]
        assert _orm.dependencies()["default"].stats().would_have["refuse"]


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("seconds", [None, 20])
@pytest.mark.parametrize("block", [contextlib.nullcontext, transaction.atomic])
def test_a_connection_to_a_demoted_primary_is_dropped(database, seconds, block):
    with connection.cursor() as cursor:
        cursor.execute("SET default_transaction_read_only = on")
    with seawall.deadline(seconds) if seconds else contextlib.nullcontext():
        with pytest.raises(db.InternalError, match="read-only"), block():
            Order.objects.create(note="refused")
        Order.objects.create(note="on the new primary")
    assert notes() == ["on the new primary"]


def end_session(other, driver):
    """As a restart of the server would."""
    if connection.vendor == "postgresql":
        other.exec_driver_sql(f"SELECT pg_terminate_backend({driver.info.backend_pid}, 60000)")
    else:
        other.exec_driver_sql(f"KILL {driver.thread_id()}")
    return driver


@pytest.mark.parametrize("url", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.parametrize("during", ["set-up", "the start of a transaction", "a query"])
def test_a_lost_connection_is_a_502_at_whichever_step(url, database, other, monkeypatch, during):
    def view(request):
        if during == "set-up":
            connect = connection.get_new_connection
            monkeypatch.setattr(connection, "get_new_connection", lambda given: end_session(other, connect(given)))
        else:
            run("SELECT 1")
            end_session(other, connection.connection)
        with contextlib.nullcontext() if during == "a query" else transaction.atomic():
            return JsonResponse({"orders": Order.objects.count()})

    # On PostgreSQL, Django sets a connection up with a query only if its time zone differs.
    with site.pointed_at(url, TIME_ZONE="Asia/Tokyo"), site.serving(view):
        response = Client(raise_request_exception=False).get("/")
        monkeypatch.undo()
    assert (response.status_code, response["X-Should-Retry"]) == (502, "false")


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_wrong_setting_that_fails_the_set_up_is_still_a_500(url, database):
    with site.pointed_at(url, OPTIONS={"assume_role": "nobody"}), site.serving(lambda request: run("SELECT 1")):
        assert Client(raise_request_exception=False).get("/").status_code == 500
