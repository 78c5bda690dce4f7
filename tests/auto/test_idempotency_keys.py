"""A write that `seawall run` notices, but does not bound, keeps its request's idempotency key."""

import http.client
import sqlite3
from contextlib import closing

import flask
import pycurl
import pytest
import redis

from seawall import idempotency
from seawall.durable import Store
from tests.auto.support import LONG
from tests.support.redis_server import redis_server


@pytest.fixture
def runs_of(tmp_path, monkeypatch):
    """How often two requests with one key run a handler that ends with a 429."""
    monkeypatch.setattr("seawall.idempotency._wsgi.STORE_WAIT", LONG)
    store = Store(f"sqlite:///{tmp_path}/keys.db")
    store.migrate()

    def runs_of(handler):
        app, runs = flask.Flask("service"), []
        app.post("/")(lambda: runs.append(handler()) or ("later", 429))
        app.wsgi_app = idempotency.WSGIMiddleware(app.wsgi_app, store=store, scope=lambda request: "ada")
        statuses = [app.test_client().post("/", headers={"Idempotency-Key": "k"}).status_code for _ in range(2)]
        assert statuses[0] == 429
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
