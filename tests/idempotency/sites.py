"""One blocking handler behind FastAPI or Flask, so that each test runs on both protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fastapi
import flask
import httpx2
import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient
from starlette.concurrency import run_in_threadpool

import seawall.asgi
import seawall.flask
import seawall.wsgi
from seawall import idempotency
from seawall.durable._idempotency import table
from tests.durable.support import effect

on_asgi = pytest.mark.parametrize("protocol", ["asgi"])
on_wsgi = pytest.mark.parametrize("protocol", ["wsgi"])
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def by_user(request):
    return request.headers.get("authorization")


def fastapi_app(handle):
    app = fastapi.FastAPI()

    @app.api_route("/{path:path}", methods=METHODS)
    async def route(path: str, request: fastapi.Request):
        body, status, headers = await run_in_threadpool(handle, path, await request.body())
        response_type = fastapi.Response if isinstance(body, bytes) else fastapi.responses.StreamingResponse
        response = response_type(body, status)
        for name, value in headers:
            response.headers.append(name, value)
        return response

    return app


def flask_app(handle):
    app = flask.Flask(__name__)
    seawall.flask.handle_errors(app)
    app.route("/<path:path>", methods=METHODS)(lambda path: flask.Response(*handle(path, flask.request.get_data())))
    return app


class Site:
    """`handler(path, body)` gives a body, a status and headers. `inside` and `outside` add Seawall's middleware."""

    def __init__(self, protocol, store, handler=None, *, inside=None, outside=None, **options):
        self.runs = []
        handler = handler or (lambda path, body: (b"run %d" % len(self.runs), 201, []))

        def handle(path, body):
            self.runs.append(body)
            return handler(path, body)

        if protocol == "asgi":
            app, guard, keyed = fastapi_app(handle), seawall.asgi.Middleware, idempotency.ASGIMiddleware
        else:
            app, guard, keyed = flask_app(handle), seawall.wsgi.Middleware, idempotency.WSGIMiddleware
        app = keyed(guard(app, **inside) if inside else app, store=store, **{"scope": by_user, **options})
        self.keys = app._keys
        self.app = guard(app, **outside) if outside else app
        if protocol == "asgi":
            self.client = TestClient(self.app, raise_server_exceptions=False, follow_redirects=False)
        else:
            self.client = httpx2.Client(transport=httpx2.WSGITransport(self.app), base_url="http://site")

    def post(self, key="k", body=b"{}", *, path="/charges", user="ada", method="POST", headers=()):
        given = [(name, value) for name, value in [("Idempotency-Key", key), ("Authorization", user)] if value]
        return self.client.request(method, path, content=body, headers=[*given, *headers])

    def start(self, *arguments, **options):
        """The future of a request that is sent in the background."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(self.post, *arguments, **options)
        pool.shutdown(wait=False)
        return future


class Gate:
    """Stops the first handler that comes to it, until it is opened."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set

    def stop(self):
        if not self._reached.is_set():
            self._reached.set()
            assert self._opened.wait(30)

    def wait(self):
        assert self._reached.wait(30)


def charge(store, what="charge", before_commit=lambda: None):
    with store.engine.begin() as tx:
        tx.execute(effect(what))
        idempotency.current().complete(tx, {"committed": True}, status=201)
        before_commit()
    return b"charged", 201, []


def set_every_key(store, **values):
    with store.engine.begin() as tx:
        tx.execute(sa.update(table.keys).values(**values))


def column(store, name):
    with store.engine.connect() as connection:
        return connection.scalars(sa.select(table.keys.c[name])).all()


def refusal(response):
    assert response.headers["content-type"] == "application/problem+json", response.text
    return response.status_code, response.json()["reason"]


def is_replay(response):
    return response.headers.get("idempotent-replayed") == "true"
