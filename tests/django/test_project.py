"""The project from the docs, run as its owner would: `manage.py`, real servers and a real Celery worker."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import django
import httpx
import pytest
import sqlalchemy as sa

from tests.django.site import database_settings
from tests.support.databases import fresh_database
from tests.support.docs import example
from tests.support.processes import Server, free_port, wait_until
from tests.support.redis_server import redis_server

AUTH = """
INSTALLED_APPS += ["django.contrib.contenttypes", "django.contrib.auth"]
MIDDLEWARE += ["django.contrib.sessions.middleware.SessionMiddleware"]
MIDDLEWARE += ["django.contrib.auth.middleware.AuthenticationMiddleware"]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
"""
URLS = """
from django.contrib import auth
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path
from celery import chain, group
from shop import tasks, views
from shop.metrics import metrics

def sign_up(request):
    auth.login(request, auth.get_user_model().objects.create_user("ada"))
    return JsonResponse({})

def slow(request):
    connection.cursor().execute("SELECT SLEEP(60)" if connection.vendor == "mysql" else "SELECT pg_sleep(60)")

def order(request):
    with transaction.atomic():
        tasks.send_receipt.delay("a rollback")
        tasks.send_receipt.delay_on_commit("a rollback")
        group(tasks.send_receipt.s("a rollback") for _ in "ab").delay()
        transaction.set_rollback(True)
    with transaction.atomic():
        chain(tasks.send_receipt.si("a chain"), tasks.stubborn.si()).delay()
    result = tasks.place_order()
    with transaction.atomic():
        tasks.send_receipt.apply_async(["a copy"], task_id="twice")
        tasks.send_receipt.apply_async(["a copy"], None, "twice")
    return JsonResponse({"task": result.id})

urlpatterns = [path(view.__name__, view) for view in (views.pay, views.buy, sign_up, slow, order, metrics)]
"""
MORE_TASKS = """
@shared_task(bind=True, once=True)
def stubborn(self):
    Order.objects.create(note=f"try {self.request.retries}")
    send_receipt.delay(f"try {self.request.retries}")
    if not self.request.retries:
        raise self.retry(countdown=0)
"""


class Project:
    def __init__(self, folder, url, more="", **database):
        self.folder, self.url = folder, url
        self.env = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(folder)}
        databases = {"default": database_settings(url, **database)}
        rest = f"DATABASES = {databases!r}\nROOT_URLCONF = 'urls'\nSECRET_KEY = 'x'\nALLOWED_HOSTS = ['*']\n{more}\n"
        files = {
            f"shop/{name}": example("django-messages.md", name)
            for name in ("views.py", "seawall_handlers.py", "tests.py")
        }
        files |= {
            "settings.py": example("django.md", "settings.py") + AUTH + rest,
            "urls.py": URLS,
            "shop/metrics.py": example("django.md", "metrics.py"),
            "shop/__init__.py": "from shop.celery import app\n",
            "shop/models.py": (Path(__file__).parent / "shop/models.py").read_text(),
            "shop/celery.py": example("celery.md", "celery.py"),
            "shop/tasks.py": example("celery.md", "tasks.py") + MORE_TASKS,
        }
        (folder / "shop").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)

    def manage(self, *words, code=0):
        command = [sys.executable, "-m", "django", *words]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=150)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def running(self, *words, port=None):
        ready = None if port else lambda: True
        return Server([sys.executable, "-m", *words], port, ready=ready, cwd=self.folder, env=self.env)

    def notes(self):
        with sa.create_engine(self.url, poolclass=sa.NullPool).connect() as connection:
            return sorted(connection.scalars(sa.text("SELECT note FROM shop_order")))


def test_under_gunicorn_with_celery_on_postgresql(tmp_path):
    port = free_port()
    with fresh_database("postgresql", tmp_path) as url, redis_server(tmp_path) as redis:
        more = "from seawall.django import Route\nSEAWALL['ROUTES'] = {'/order': Route(timeout=90)}\n"
        more += f"SEAWALL['CELERY'] = 'shop.celery.app'\nCELERY_BROKER_URL = {redis.url!r}"
        project = Project(tmp_path, url, more)
        project.manage("migrate", "--run-syncdb")
        web = ["gunicorn", "--threads", "2", "-b", f"127.0.0.1:{port}", "django.core.wsgi:get_wsgi_application()"]
        celery = ["celery", "-A", "shop", "worker", "-c", "2", "-l", "info", "--without-mingle", "--without-gossip"]
        with (
            project.running("django", "seawall", "worker") as worker,
            project.running(*celery) as tasks,
            project.running(*web, port=port),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
        ):
            wait_until(lambda: client.get("/health/ready").status_code == 200)
            task = client.post("/order").json()["task"]
            receipts = [f"receipt for {each}" for each in ("1", "a chain", "a copy", "try 1")]
            wait_until(lambda: len(project.notes()) >= 6 and "[twice]: dropped" in tasks.output(), timeout=90)
            assert project.notes() == ["placed", *receipts, "try 1"]
            assert task in tasks.output()
            assert 'dependency="database"' in client.get("/metrics").text
            assert client.get("/slow", headers={"X-Request-Timeout-Ms": "500"}).status_code == 504
            worker.signal(signal.SIGTERM)
            assert worker.process.wait(60) == 0, worker.output()


def test_under_uvicorn_with_pymysql_on_mariadb(tmp_path):
    port = free_port()
    with fresh_database("mariadb", tmp_path) as url:
        project = Project(tmp_path, url, "import pymysql\npymysql.install_as_MySQLdb()\nSEAWALL['DRAIN_FOR'] = 60")
        project.manage("migrate", "--run-syncdb")
        web = ["uvicorn", "--port", port, "--factory", "django.core.asgi:get_asgi_application"]
        with (
            project.running(*web, port=port) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
        ):
            wait_until(lambda: client.get("/health/ready").json()["status"] == "ok")
            client.post("/pay").raise_for_status()
            client.post("/sign_up").raise_for_status()
            headers = {"Idempotency-Key": "k"}
            assert len({client.post("/buy", headers=headers).json()["saga"] for _ in range(2)}) == 1
            assert client.get("/slow", headers={"X-Request-Timeout-Ms": "500"}).status_code == 504
            server.signal(signal.SIGTERM)
            wait_until(lambda: client.get("/health/ready").status_code == 503)
            assert client.get("/nowhere").headers["Connection"] == "close"
        project.manage("seawall", "worker", "--drain")
        assert project.notes() == ["reserved kettle", "shipped"]


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_projects_own_tests_use_the_test_database(tmp_path, kind):
    with fresh_database(kind, tmp_path) as url:
        project = Project(tmp_path, url, **({"TEST": {"NAME": "its-own.db"}} if kind == "sqlite" else {}))
        assert "Ran 3 tests" in project.manage("test", "--noinput")
        assert not sa.inspect(sa.create_engine(url, poolclass=sa.NullPool)).get_table_names()


def test_the_projects_own_tests_run_in_memory_with_tasks_and_email(tmp_path):
    settings = example("django-tasks.md", "settings.py") + example("django-email.md", "settings.py")
    project = Project(tmp_path, f"sqlite:///{tmp_path}/shop.db", settings)
    for name in ("jobs.py", "test_jobs.py"):
        text = example("django-tasks.md", name)
        (tmp_path / "shop" / name).write_text(
            text if django.VERSION >= (6,) else text.replace("django.tasks", "django_tasks")
        )
    assert "Ran 4 tests" in project.manage("test")


def test_a_misspelt_key_stops_the_start(tmp_path):
    project = Project(tmp_path, f"sqlite:///{tmp_path}/shop.db", "SEAWALL['RATELIMIT'] = '5/second'")
    assert "did you mean 'RATE_LIMIT'" in project.manage("check", code=1)
