"""A write that `seawall run` notices keeps its request's idempotency key, unless it only observes."""

import asyncio
import http.client
import sqlite3
import sys
from contextlib import closing

import flask
import pycurl
import pytest
import redis
import requests
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import seawall
from seawall import idempotency
from seawall.durable import Store
from tests.auto.support import CLIENTS, LONG, fetch
from tests.support.processes import Server, free_port
from tests.support.redis_server import redis_server


@pytest.fixture
def runs_of(tmp_path, monkeypatch):
    """How often two requests with one key run a handler that ends with a "try again"."""
    monkeypatch.setattr("seawall.idempotency._wsgi.STORE_WAIT", LONG)
    store = Store(f"sqlite:///{tmp_path}/keys.db")
    store.migrate()

    def runs_of(handler, status=429):
        app, runs = flask.Flask("service"), []
        app.post("/")(lambda: runs.append(handler()) or ("later", status))
        app.wsgi_app = idempotency.WSGIMiddleware(app.wsgi_app, store=store, scope=lambda request: "ada")
        statuses = [app.test_client().post("/", headers={"Idempotency-Key": "k"}).status_code for _ in range(2)]
        assert statuses[0] == status
        return len(runs)

    with closing(store):
        yield runs_of


def with_sqlite(server, is_write):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE orders (id)" if is_write else "SELECT 1")


def with_http_client(server, is_write):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST" if is_write else "GET", "/")
        connection.getresponse().read()


def with_curl_multi(server, is_write):
    with closing(pycurl.CurlMulti()) as multi, closing(pycurl.Curl()) as handle:
        handle.setopt(pycurl.URL, server.url)
        handle.setopt(pycurl.CUSTOMREQUEST, "POST" if is_write else "GET")
        handle.setopt(pycurl.WRITEFUNCTION, len)
        multi.add_handle(handle)
        while multi.perform()[1]:
            multi.select(1)


@pytest.mark.parametrize("client", [with_sqlite, with_http_client, with_curl_multi])
def test_a_write_through_a_library_that_is_not_covered_keeps_the_key(protect, server, runs_of, client):
    protect(timeout=LONG)
    assert runs_of(lambda: client(server, is_write=True)) == 1


@pytest.mark.parametrize("client", [with_sqlite, with_http_client, with_curl_multi])
@pytest.mark.parametrize(("is_write", "observe_only"), [(False, False), (True, True)])
def test_a_read_or_an_observed_write_frees_the_key(protect, server, runs_of, client, is_write, observe_only):
    protect(timeout=LONG, observe_only=observe_only)
    assert runs_of(lambda: client(server, is_write)) == 2


def test_a_redis_command_that_waits_to_take_something_keeps_the_key(protect, runs_of, tmp_path):
    protect(timeout=LONG)
    with redis_server(tmp_path) as server, redis.Redis("127.0.0.1", server.port) as client:
        client.rpush("vouchers", "first", "second")
        assert runs_of(lambda: client.blpop("vouchers", LONG)) == 1


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("observe_only", "status", "runs"), [(False, 429, 1), (True, 429, 2), (True, 503, 2)])
def test_a_patched_clients_write_keeps_the_key_unless_it_is_observed(
    protect, server, runs_of, client, observe_only, status, runs
):
    protect(timeout=LONG, observe_only=observe_only)
    assert runs_of(lambda: fetch(client, "POST", server.url), status) == runs


def create_table(connection):
    connection.exec_driver_sql("CREATE TABLE orders (id)")


def with_engine(**options):
    with sa.create_engine("sqlite://", poolclass=sa.NullPool, **options).begin() as connection:
        create_table(connection)


def with_autocommit():
    with_engine(isolation_level="AUTOCOMMIT")


def with_async_engine():
    async def write():
        async with create_async_engine("sqlite+aiosqlite://", poolclass=sa.NullPool).begin() as connection:
            await connection.run_sync(create_table)

    asyncio.run(write())


@pytest.mark.parametrize("write", [with_engine, with_autocommit, with_async_engine])
@pytest.mark.parametrize(("observe_only", "runs"), [(False, 1), (True, 2)])
def test_an_engines_write_keeps_the_key_unless_it_is_observed(protect, runs_of, write, observe_only, runs):
    protect(timeout=LONG, observe_only=observe_only)
    assert runs_of(write) == runs


def test_observing_does_not_hide_a_write_to_the_services_own_dependency(protect, server, runs_of):
    protect(timeout=LONG, observe_only=True)
    payments = seawall.Dependency("payments", timeout=LONG)
    charge = payments.protect(idempotent=False, thread=False)(lambda: requests.post(server.url, timeout=LONG))
    assert runs_of(charge) == 1


DJANGO = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path
from seawall import idempotency
from seawall.durable import Store

def write(request):
    connection.cursor().execute("CREATE TABLE IF NOT EXISTS orders (id)")
    return HttpResponse(status=429)

database = dict(ENGINE="django.db.backends.sqlite3", NAME=":memory:")
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES=dict(default=database), INSTALLED_APPS={apps})
urlpatterns = [path("autocommit", write), path("atomic", transaction.atomic(write))]
store = Store("sqlite:///keys.db")
store.migrate()
idempotency._wsgi.STORE_WAIT = 60
app = idempotency.WSGIMiddleware(get_wsgi_application(), store=store, scope=lambda request: "ada")
"""


@pytest.mark.parametrize(("apps", "is_kept"), [([], False), (["seawall.django"], True)])
def test_observing_leaves_it_to_the_project_whether_djangos_writes_keep_the_key(tmp_path, apps, is_kept):
    (tmp_path / "app.py").write_text(DJANGO.format(apps=apps))
    port = free_port()
    run = [sys.executable, "-m", "seawall", "run", "--timeout", LONG, "--observe-only", "--"]
    with Server([*run, sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{port}", "app:app"], port, cwd=tmp_path):
        for path in ("autocommit", "atomic"):
            url, headers = f"http://127.0.0.1:{port}/{path}", {"Idempotency-Key": path}
            _, repeat = (requests.post(url, headers=headers, timeout=LONG) for _ in range(2))
            assert (repeat.status_code, "Idempotent-Replayed" in repeat.headers) == (429, is_kept)
