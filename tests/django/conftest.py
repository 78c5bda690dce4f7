import concurrent.futures

import pytest
import sqlalchemy as sa
from django.core.management import call_command
from django.db import connection, connections

from tests.django import site
from tests.durable.conftest import overrun
from tests.server.conftest import heard
from tests.support.databases import KINDS, fresh_database

__all__ = ["heard", "overrun"]


@pytest.fixture(scope="module", params=KINDS)
def url(request, tmp_path_factory):
    """A database that `migrate` has been run on."""
    with fresh_database(request.param, tmp_path_factory.mktemp("django")) as url:
        with site.pointed_at(url):
            call_command("migrate", run_syncdb=True, verbosity=0)
        yield url


@pytest.fixture
def database(url):
    """Django's `default` is that database, emptied, and the store is new."""
    from seawall.django import testing

    with site.pointed_at(url):
        testing.clear()
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM shop_order")
        yield connection.vendor


@pytest.fixture
def other(url, database):
    """Somebody else's connection."""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as other:
        yield other


@pytest.fixture
def in_thread():
    def closing(function):
        try:
            return function()
        finally:
            connections.close_all()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        yield lambda function: threads.submit(closing, function)
