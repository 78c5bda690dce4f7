"""The console is closed by default, wherever it is served."""

import httpx
import pytest
from fastapi import FastAPI
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from seawall.console import Console
from seawall.console._access import TokenLogin
from seawall.console._actions import ACTIONS
from seawall.console._app import _PAGES
from tests.console.support import form, links_of, submit
from tests.console.test_pages import visitor
from tests.durable.support import on_sqlite, record

pytestmark = on_sqlite


@pytest.fixture(autouse=True)
def subscription(store):
    store.handler("order.paid", name="receipts")(record)
    store.migrate()


def is_paused(store):
    return store.status().subscriptions[0].paused_at is not None


def test_authorize_is_required_and_only_a_plain_yes_admits(store):
    async def later(request):
        return None

    for settings in ({}, {"authorize": None}, {"authorize": later}):
        with pytest.raises(TypeError, match="authorize"):
            Console(store, **settings)
    for answer in (lambda request: later(request), lambda request: NotFound()):
        with pytest.raises(TypeError, match="must return the user's name"):
            visitor(store, authorize=answer).get("/")
    refused = visitor(store, authorize=lambda request: None)
    assert {refused.get(path).status_code for path in _PAGES} == {403}
    assert {refused.post(path).status_code for path in ACTIONS} == {403}


def test_the_token_moves_from_the_url_to_a_cookie(store):
    login = TokenLogin("ada")
    client = visitor(store, authorize=login)
    for token in ("", "wrong", "é"):
        refused = client.get("/", params={"token": token})
        assert refused.status_code == 403 and "seawall console" in refused.text
    page = client.get("/sagas", params={"token": login.token})
    assert (page.status_code, page.url) == (200, "http://localhost/sagas") and login.token not in page.text
    assert "HttpOnly" in page.history[0].headers["Set-Cookie"]


def test_a_domain_name_must_be_listed(store):
    client = visitor(store, hosts="Ops.Example.com")
    for host in ("localhost:9000", "127.0.0.1", "[::1]:80", "ops.example.com:8443"):
        assert client.get("/", headers={"Host": host}).status_code == 200
    for host in ("rebound.example", "localhost.rebound.example", "127.0.0.1.rebound.example"):
        assert client.get("/", headers={"Host": host}).status_code == 400


def test_an_action_needs_a_post_from_our_own_form(store):
    client = visitor(store)
    page = client.get("/")
    assert {client.get(path).status_code for path in ACTIONS} == {405}
    for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://localhost:81"}, {"Origin": "null"}):
        assert submit(client, page, "pause", headers).status_code == 403
    assert submit(client, page, "pause", csrf="another").status_code == 403
    assert submit(visitor(store), page, "pause", csrf="").status_code == 403
    assert submit(client, page, "pause", padding="x" * 600_000).status_code == 413
    assert not is_paused(store)
    assert submit(client, page, "pause", {"Origin": "http://localhost"}).status_code == 200 and is_paused(store)


def test_read_only_shows_no_form_and_takes_none(store):
    client = visitor(store, read_only=lambda request: "X-Guest" in request.headers)
    guest = {"X-Guest": "yes"}
    assert "<form" not in client.get("/", headers=guest).text
    url, fields = form(client.get("/"), "pause")
    for path in ACTIONS:
        assert "read-only" in client.post(path, data=fields, headers=guest).text
    assert not is_paused(store)
    assert client.post(url, data=fields).status_code == 200


def test_mounted_in_a_wsgi_application(store):
    app = DispatcherMiddleware(NotFound(), {"/ops/seawall": Console(store, authorize=lambda request: True)})
    client = httpx.Client(transport=httpx.WSGITransport(app), base_url="http://localhost", follow_redirects=True)
    page = submit(client, client.get("/ops/seawall"), "pause")
    assert "Paused receipts" in page.text and all(href.startswith("/ops/seawall/") for href in links_of(page))


async def test_mounted_in_an_asgi_application(store):
    app = FastAPI()
    app.mount("/seawall", Console(store, authorize=lambda request: request.environ["asgi.scope"]["client"][0]).asgi)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), follow_redirects=True) as client:
        page = await submit(client, await client.get("http://localhost/seawall"), "pause")
    assert "paused by 127.0.0.1" in page.text and all(href.startswith("/seawall/") for href in links_of(page))
