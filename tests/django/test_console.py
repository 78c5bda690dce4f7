"""The console in a Django project, under WSGI and ASGI, behind Django's CSRF middleware."""

import types

import httpx
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.test import Client, TestCase, override_settings
from django.urls import path

import seawall.django
from seawall.django import console
from tests.console.support import form, links_of, submit
from tests.django.site import MIDDLEWARE, inside, on_sqlite

PERMISSIONS = {"ada": ["shop.steer"], "bob": ["shop.watch"], "eve": []}

pytestmark = on_sqlite


def log_in(get_response):
    """In place of Django's authentication, which would need its tables."""

    def middleware(request):
        name = request.headers.get("X-User")
        request.user = types.SimpleNamespace(
            is_authenticated=True, get_username=lambda: name, has_perm=lambda each: each in PERMISSIONS[name]
        )
        return get_response(request)

    return middleware


@pytest.fixture(autouse=True)
def project(database, monkeypatch):
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("ops/seawall/", console.urls("shop.steer", view_permission="shop.watch"))]
    middleware = [MIDDLEWARE, "django.middleware.csrf.CsrfViewMiddleware", "tests.django.test_console.log_in"]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"transaction_mode": "IMMEDIATE"})
    with override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware):
        seawall.django.handler("order.paid", name="receipts")(lambda message: None)
        seawall.django.store.migrate()
        yield


def test_permissions_decide_who_sees_and_who_steers():
    client = httpx.Client(transport=httpx.WSGITransport(WSGIHandler()), base_url="http://testserver/ops/seawall/")
    assert client.get("sagas", headers={"X-User": "eve"}).status_code == 403
    assert "read-only" in client.get("", headers={"X-User": "bob"}).text

    url, fields = form(client.get("", headers={"X-User": "ada"}), "pause")
    assert client.post(url, data=fields, headers={"X-User": "bob"}).status_code == 403
    assert client.post(url, data=fields | {"csrf": ""}, headers={"X-User": "ada"}).status_code == 403
    page = client.post(url, data=fields, headers={"X-User": "ada"}, follow_redirects=True)
    assert "Paused receipts" in page.text and "paused by ada" in page.text
    assert all(href.startswith("/ops/seawall/") for href in links_of(page))


async def test_under_asgi():
    transport = httpx.ASGITransport(ASGIHandler())
    async with httpx.AsyncClient(transport=transport, headers={"X-User": "ada"}, follow_redirects=True) as client:
        page = await submit(client, await client.get("http://testserver/ops/seawall/"), "pause")
    assert "paused by ada" in page.text


def test_inside_a_test_case_it_sees_the_tests_data():
    with inside(TestCase):
        seawall.django.store.pause("receipts", by="the test")
        assert "paused by the test" in Client().get("/ops/seawall/", headers={"X-User": "ada"}).text
