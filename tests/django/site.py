"""One Django project in the test process. Its `default` database is pointed at each kind of server in turn."""

import contextlib
import types

import django
import pytest
import sqlalchemy as sa
from django.conf import settings
from django.db import connections
from django.test import override_settings
from django.urls import path

ENGINES = {"sqlite": "sqlite3", "postgresql": "postgresql", "mysql": "mysql"}
MIDDLEWARE = "seawall.django.Middleware"

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def database_settings(url, **more):
    url = sa.make_url(url)
    engine = f"django.db.backends.{ENGINES[url.get_backend_name()]}"
    address = {"USER": url.username or "", "HOST": url.host or "", "PORT": url.port or ""}
    return {"ENGINE": engine, "NAME": url.database, **address, **more}


def set_up():
    if not settings.configured:
        try:
            import MySQLdb  # noqa: F401
        except ImportError:
            import pymysql

            pymysql.install_as_MySQLdb()
        settings.configure(
            INSTALLED_APPS=["seawall.django", "tests.django.shop"],
            MIDDLEWARE=[MIDDLEWARE],
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
            SEAWALL={"TIMEOUT": 20},
            ALLOWED_HOSTS=["testserver"],
            SECRET_KEY="only for tests",
            LOGGING_CONFIG=None,
            REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
        )
        django.setup()


@contextlib.contextmanager
def pointed_at(url, **more):
    from seawall.django import _orm, _stores

    def switch(given):
        connections.close_all()
        with contextlib.suppress(AttributeError):
            del connections["default"]
        connections.settings["default"] = connections.configure_settings({"default": given})["default"]
        if _stores.get_store.cache_info().currsize:
            _stores.get_store().close()
        for cached in (_stores.get_store, _orm.dependencies, _orm._default_dependency):
            cached.cache_clear()

    before = connections.settings["default"]
    switch(database_settings(url, **more))
    try:
        yield
    finally:
        switch(before)


def new_store():
    """The project's store, made again from the settings as they now are."""
    from seawall.django import _stores

    _stores.get_store().close()
    _stores.get_store.cache_clear()
    return _stores.get_store()


@contextlib.contextmanager
def second_database(folder, **more):
    """The alias `second`, with the table of orders."""
    from seawall.django import _orm
    from tests.django.shop.models import Order

    given = database_settings(f"sqlite:///{folder}/second.db", **more)
    connections.settings["second"] = connections.configure_settings({"default": given})["default"]
    try:
        with connections["second"].schema_editor() as editor:
            editor.create_model(Order)
        yield Order.objects.using("second")
    finally:
        connections["second"].close()
        del connections["second"], connections.settings["second"]
        _orm.dependencies.cache_clear()


@contextlib.contextmanager
def dying_after_the_commit(monkeypatch):
    """As if the process were killed as soon as `second` has committed."""
    from seawall.django import _other_databases

    def commit_and_die():
        connections["second"].connection.commit()
        raise SystemExit

    monkeypatch.setattr(_other_databases, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(connections["second"], "_commit", commit_and_die)
    with pytest.raises(SystemExit):
        yield


@contextlib.contextmanager
def inside(base):
    """As in a test of a class with that base."""
    case = type("Case", (base,), {})
    case.setUpClass()
    try:
        yield
    finally:
        case.tearDownClass()
        case.doClassCleanups()
    assert not case.tearDown_exceptions


def serving(view, middleware=(), **seawall):
    """Settings under which every path is this view."""
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view), path("<path:rest>", lambda request, rest: view(request))]
    return override_settings(
        ROOT_URLCONF=urls, MIDDLEWARE=[MIDDLEWARE, *middleware], SEAWALL={"TIMEOUT": 20, **seawall}
    )


set_up()
