"""`seawall run` around real servers and commands."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

from seawall._cli import _supervising
from seawall._cli.run import command
from tests.auto.support import name_of
from tests.drill.processes import ps
from tests.support.cli import CliRunner
from tests.support.http_server import hang
from tests.support.processes import Server, accepts, free_port, wait_until

RUN = [sys.executable, "-m", "seawall", "run"]
PYTHON = [sys.executable, "-m"]

FLASK = """
import os, flask, requests, grpc
app = flask.Flask(__name__)
app.get("/ok", endpoint="ok")(lambda: "ok")
app.get("/call", endpoint="call")(lambda: requests.get(os.environ["HOST"]).text)
"""
FASTAPI = """
import os, fastapi, requests, grpc
app = fastapi.FastAPI()
app.get("/ok")(lambda: "ok")
app.get("/call")(lambda: requests.get(os.environ["HOST"]).text)
"""
DJANGO = """
import os, requests, grpc
from django.conf import settings
from django.core.{kind}gi import get_{kind}gi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

def query(request):
    connection.cursor().execute("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n")

database = dict(ENGINE="django.db.backends.sqlite3", NAME=":memory:")
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="dummy", DATABASES=dict(default=database))
urlpatterns = [
    path("ok", lambda request: HttpResponse("ok")),
    path("call", lambda request: HttpResponse(requests.get(os.environ["HOST"]).text)),
    path("query", query),
]
app = get_{kind}gi_application()
"""
GUNICORN, UVICORN = "gunicorn -b 127.0.0.1:{port} app:app", "uvicorn --port {port} app:app"


def status_once_admitted(url):
    """With a short timeout, any stall looks like a backlog, and the request is shed."""
    return wait_until(lambda: (status := requests.get(url, timeout=20).status_code) != 503 and status)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (FLASK, GUNICORN + " -k gevent"),
        (DJANGO.format(kind="ws"), GUNICORN + " --preload -w 2"),
        (DJANGO.format(kind="as"), UVICORN),
        (FASTAPI, UVICORN + " --workers 2"),
    ],
    ids=["flask-gevent", "django-preload", "django-asgi", "fastapi-workers"],
)
def test_an_unmodified_service_is_protected_and_measured(source, words, server, tmp_path):
    (tmp_path / "app.py").write_text(source)
    # A stand-in, since only its name matters to the report.
    (tmp_path / "grpc.py").touch()
    server.script(hang)
    port, metrics = free_port(), free_port()
    words = [*RUN, "--timeout", "300ms", "--route", "/ok=none", "--metrics", metrics, "--", *PYTHON, *words.split()]
    words = [str(word).format(port=port) for word in words]
    environment = {**os.environ, "HOST": server.url}
    with Server(
        words, port, ready=lambda: accepts(metrics) and accepts(port), cwd=tmp_path, env=environment
    ) as service:
        for path in ("ok", "call", "query")[: 3 if "django" in source else 2]:
            status = status_once_admitted(f"http://127.0.0.1:{port}/{path}")
            assert status == (200 if path == "ok" else 504), service.output()
        wanted = f'dependency="{name_of(server)}"'
        wait_until(lambda: wanted in requests.get(f"http://127.0.0.1:{metrics}/metrics", timeout=20).text)
        output = service.output()
    assert "timeout 0.3 s; covered: " in output
    assert "NOT covered: grpc" in output
    assert "Warning" not in output


def run(*words, **options):
    return subprocess.run([*RUN, "--timeout", "1", "--", *words], capture_output=True, text=True, timeout=60, **options)


def test_the_exit_status_passes_through_and_a_script_is_told_that_it_has_no_deadline():
    done = run("sh", "-c", f'{sys.executable} -c "print(7); exit(3)"')
    assert (done.returncode, done.stdout) == (3, "7\n")
    assert "nothing here gets a deadline" in done.stderr


@pytest.mark.parametrize("prefix", [[], ["env"]], ids=["python", "wrapper"])
def test_a_signal_reaches_the_service(prefix):
    program = "import signal, time; signal.signal(15, lambda *_: exit(42)); print(flush=True); time.sleep(30)"
    words = [*RUN, "--timeout", "1", "--", *prefix, sys.executable, "-c", program]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        # A wrapper's supervisor takes the signal only once it has started the command.
        wait_until(lambda: int(ps("-o", "caught=", "-p", str(process.pid))[0][0], 16) >> (signal.SIGTERM - 1) & 1)
        process.terminate()
        assert process.wait(20) == 42


def test_a_command_that_drops_the_environment_does_not_pass_for_protected():
    done = run("env", "-i", sys.executable, "-c", "pass")
    assert (done.returncode, "started no Python that Seawall could get into" in done.stderr) == (2, True)


def test_a_command_that_stays_unprotected_is_stopped(monkeypatch, capsys):
    monkeypatch.setattr(_supervising, "SECONDS_UNTIL_WARNING", 0.01)
    monkeypatch.setattr(_supervising, "SECONDS_UNTIL_STOP", 0.02)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    began = time.monotonic()
    assert _supervising.supervise(["sleep", "30"], lambda marker: dict(os.environ)) != 0
    assert (time.monotonic() - began < 10, "stopping: sleep" in capsys.readouterr().err) == (True, True)


def test_a_service_whose_environment_has_no_seawall_is_protected(server):
    python = Path(sys.base_prefix, "bin", "python3")
    program = f"import urllib.request as u, seawall\nwith seawall.deadline(0.05): u.urlopen({server.url!r})"
    server.script(hang)
    assert re.search("did not answer in time|not called", run(python, "-c", program).stderr)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (f"--timeout 1 -- {sys.executable} -I app.py", "cannot get in"),
        ("--timeout 1 -- no-such-server", "was not found"),
        ("--timeout soon -- true", "not a duration"),
        ("--timeout 0 -- true", "more than 0"),
        ("--timeout 1 --route /reports -- true", "--route is like"),
        ("--timeout 1 --route reports=5 -- true", "a route is like"),
        ("--timeout 1 --metrics http://x/metrics -- true", "address for metrics"),
        ("--timeout 1 --metrics {port} -- true", "cannot listen"),
    ],
)
def test_what_cannot_work_stops_it_before_the_service_starts(words, complaint, server):
    result = CliRunner().invoke(command, words.format(port=server.port).split())
    assert (result.exit_code, complaint in result.stderr) == (2, True), result.stderr
