"""Projects that lack a library. Each runs its own tests in a process that cannot import that library."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.django.site import database_settings
from tests.django.test_project import Project
from tests.support.databases import fresh_database
from tests.support.docs import example

# Run in both projects, on PostgreSQL.
DEADLINE_TESTS = """
import time
from django.db import connection, connections, transaction
from django.test import SimpleTestCase, TransactionTestCase, override_settings
from django.http import JsonResponse
from django.urls import path
import seawall
from shop.models import Order

urlpatterns = [path("count", lambda request: JsonResponse({"orders": Order.objects.count()}))]

@override_settings(ROOT_URLCONF=__name__)
class Deadline(TransactionTestCase):
    def test_a_locked_table_is_504_and_then_all_is_well(self):
        other = connections.create_connection("default")
        other.cursor().execute("BEGIN; LOCK shop_order")
        began = time.monotonic()
        status = self.client.get("/count", headers={"X-Request-Timeout-Ms": "200"}).status_code
        other.close()
        assert status == 504 and time.monotonic() - began < 5
        assert self.client.get("/count").json() == {"orders": 0}

    def test_rows_are_read_in_chunks_within_a_deadline(self):
        with seawall.deadline(30):
            Order.objects.bulk_create(Order() for _ in range(250))
            assert len(list(Order.objects.iterator(chunk_size=100))) == 250
        with self.assertRaises(seawall.DeadlineExceeded), transaction.atomic(), seawall.deadline(0.1):
            cursor = connection.chunked_cursor()
            cursor.execute("SELECT pg_sleep(30)")
            cursor.fetchall()

    def test_the_probe_asks_the_database(self):
        give_up = time.monotonic() + 30  # A check has a second, which a busy machine may miss.
        while self.client.get("/health/ready").json()["status"] != "ok":
            assert time.monotonic() < give_up
            time.sleep(0.1)
"""

WITHOUT_SQLALCHEMY_TESTS = """
from django.core.management import CommandError, call_command

class WithoutTheStore(TransactionTestCase):
    def test_its_tables_are_ready_for_the_day_it_is_installed(self):
        assert "seawall_outbox" in connection.introspection.table_names()

    def test_each_of_its_names_gives_the_install_line(self):
        names = ["publish", "handler", "start", "first_time", "send_task", "store", "testing"]
        for line in [*(f"from seawall.django import {name}" for name in names), "import seawall.django.idempotency"]:
            with self.assertRaisesMessage(ImportError, 'seawall[django,durable]"'):
                exec(line)

    def test_so_does_each_of_its_commands(self):
        for words in (["worker"], ["status"], ["sagas", "list"], ["dead-letters", "list"], ["db", "migrate"]):
            with self.assertRaisesMessage(CommandError, 'seawall[django,durable]"'):
                call_command("seawall", *words)

    def test_other_commands_work(self):
        call_command("check", fail_level="WARNING")
        call_command("seawall", "explain", "settings", "--request-timeout", "10", "--strict")
"""

WITH_PSYCOPG2_TESTS = """
from seawall.django import store

class Driver(SimpleTestCase):
    databases = {"default"}

    def test_django_and_the_store_use_psycopg2(self):
        assert connection.Database.__name__ == store.engine.driver == "psycopg2"

    def test_sql_on_the_driver_is_seen(self):
        from seawall.django import _direct_use

        _direct_use.of(connection).listeners.append((seen := []).append)
        with connection.cursor() as cursor:
            cursor.callproc("version")
        connection.connection.cursor().execute("SELECT 1")
        connection.connection.commit()
        assert seen == ["CALL", "SELECT 1", "COMMIT"]
"""


def hiding(*packages):
    return f"import sys\nsys.modules.update(dict.fromkeys({packages!r}))\n"


def test_without_sqlalchemy_requests_are_bounded_and_the_store_says_what_to_install(tmp_path):
    with fresh_database("postgresql", tmp_path) as url:
        settings = hiding("sqlalchemy", "greenlet", "aiosqlite") + example("django.md", "settings.py")
        settings += f"DATABASES = {{'default': {database_settings(url)!r}}}\nSECRET_KEY = 'x'\n"
        (tmp_path / "shop").mkdir()
        (tmp_path / "shop/__init__.py").touch()
        shutil.copy(Path(__file__).parent / "shop/models.py", tmp_path / "shop")
        (tmp_path / "shop/tests.py").write_text(DEADLINE_TESTS + WITHOUT_SQLALCHEMY_TESTS)
        (tmp_path / "settings.py").write_text(settings)
        command = [sys.executable, "-m", "django", "test", "shop", "--noinput", "--settings", "settings"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0 and "Ran 7 tests" in done.stderr, done.stderr


def test_with_psycopg2_requests_are_bounded_and_the_store_and_handlers_work(tmp_path):
    with fresh_database("postgresql", tmp_path) as url:
        project = Project(tmp_path, url, hiding("psycopg"), OPTIONS={"assume_role": "postgres"})
        (tmp_path / "shop/test_driver.py").write_text(DEADLINE_TESTS + WITH_PSYCOPG2_TESTS)
        printed = project.manage("test", "--noinput")
    assert "Ran 8 tests" in printed and "no issues" in printed
