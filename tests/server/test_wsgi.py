import io
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import FileWrapper
from wsgiref.validate import validator

import pytest
from flask import Flask
from werkzeug.test import Client, create_environ

import seawall
import seawall.flask
from seawall._server.health import lifecycle
from seawall._util.registry import Registry
from seawall.testing import virtual_time
from seawall.wsgi import Middleware, Route, Shed, post_worker_init

PROXY = {"REMOTE_ADDR": "10.0.0.1"}


def hello(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [str(seawall.time_left()).encode()]


def get(app, *arguments, **request):
    return Client(validator(app)).open(*arguments, buffered=True, **request)


def refused_connection(**protection):
    @seawall.Dependency("stock", timeout=1, retry=None).protect(idempotent=True, thread=False, **protection)
    def ask():
        raise ConnectionRefusedError

    return ask()


def test_the_deadline_routes_and_probes():
    with virtual_time():
        app = Middleware(hello, timeout=2, routes={"/café": Route(timeout=9)}, health=seawall.Health())
        short = {"X-Request-Timeout-Ms": "500"}
        assert [get(app).text, get(app, "/café").text, get(app, headers=short).text] == ["2.0", "9.0", "0.5"]
        assert get(app, method="POST", headers=short).text == "2.0"
        assert get(app, headers={"X-Request-Timeout-Ms": "0"}).json["reason"] == "expired"
        assert get(app, "/health/ready").json["status"] in ("ok", "degraded")
    assert seawall.time_left() is None


def test_a_rate_limit():
    app = Middleware(hello, timeout=30, rate_limit="1/hour", key=lambda request: request.headers["X-Api-Key"])
    replies = [get(app, headers={"x-api-key": key}) for key in "aab"]
    assert [reply.status_code for reply in replies] == [200, 429, 200]
    assert all("RateLimit" in reply.headers for reply in replies)


@pytest.mark.parametrize("shed", [Shed(), Shed(limit=1)])
def test_an_error_replaces_a_response_that_has_not_begun(shed):
    def eager(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        return refused_connection()

    def lazy(environ, start_response):
        yield from eager(environ, start_response)

    for app in (Middleware(eager, timeout=30, shed=shed), Middleware(lazy, timeout=30, shed=shed)):
        reply = get(app)
        assert (reply.status_code, reply.headers["X-Should-Retry"], app.stats().in_flight) == (503, "false", 0)


def test_a_bug_passes_and_frees_its_slot():
    app = Middleware(lambda environ, start_response: 1 / 0, timeout=30, shed=Shed(limit=1))
    with pytest.raises(ZeroDivisionError):
        get(app)
    assert app.stats().in_flight == 0


def test_the_write_callable():
    def old(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])(b"a")
        return [b"b"]

    written = []
    body = Middleware(old, timeout=30)(create_environ(), lambda *head: written.append)
    assert [*written, *body] == [b"a", b"b"]


def test_a_file_stays_a_file_and_a_fixed_slot_is_held_until_it_closes():
    file = io.BytesIO(b"x")

    def download(environ, start_response):
        start_response("200 OK", [])
        return FileWrapper(file)

    assert isinstance(Middleware(download, timeout=30)(create_environ(), lambda *head: print), FileWrapper)
    app = Middleware(download, timeout=30, shed=Shed(limit=1))
    body = app(create_environ(), lambda *head: print)
    assert app.stats().in_flight == 1
    body.close()
    assert file.closed and app.stats().in_flight == 0


def test_request_start_is_believed_from_trusted_proxies_alone():
    app = Middleware(hello, timeout=100, trusted_proxies=["10.0.0.0/8"])

    def after(seconds, peer=PROXY):
        return get(app, "/", headers={"X-Request-Start": f"t={time.time() - seconds:.3f}"}, environ_base=peer)

    assert float(after(60, peer={"REMOTE_ADDR": "203.0.113.5"}).text) > 90
    assert 30 < float(after(60).text) <= 40.01
    assert after(101).json["reason"] == "overloaded"


def test_threads_never_exceed_a_fixed_limit():
    inside, most, lock = [], [], threading.Lock()

    def count(environ, start_response):
        with lock:
            inside.append(1)
            most.append(len(inside))
        time.sleep(0.002)
        inside.pop()
        return hello(environ, start_response)

    app = Middleware(count, timeout=120, shed=Shed(limit=3))
    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(lambda _: get(app).status_code, range(200))) == {200}
    assert max(most) <= 3
    assert (app.stats().admitted, app.stats().in_flight, app.stats().queued) == (200, 0, 0)


@pytest.fixture(params=["with the middleware", "alone"])
def site(request):
    app = Flask(__name__)
    if request.param != "alone":
        app.wsgi_app = Middleware(app.wsgi_app, timeout=30)
    seawall.flask.handle_errors(app)
    app.register_error_handler(500, lambda error: ("sorry", 500))
    app.after_request(lambda response: response.headers.add("Access-Control-Allow-Origin", "*") or response)

    @app.get("/open")
    def circuit_open():
        raise seawall.CircuitOpen(retry_after=4)

    app.get("/refused", endpoint="refused")(refused_connection)
    app.get("/bug", endpoint="bug")(lambda: 1 / 0)
    return app.test_client()


@pytest.mark.parametrize(("path", "reason"), [("/open", "circuit_open"), ("/refused", "dependency_unavailable")])
def test_flask_answers_for_a_dependency(site, path, reason):
    reply = site.get(path)
    assert (reply.status_code, reply.json["reason"], reply.content_length) == (503, reason, len(reply.data))
    assert reply.headers.getlist("X-Should-Retry") == ["false"]
    assert reply.headers["Access-Control-Allow-Origin"] == "*"


def test_flask_keeps_its_own_errors(site):
    assert (site.get("/bug").text, site.get("/missing").status_code) == ("sorry", 404)


def test_flask_marks_a_degraded_answer():
    app = Flask(__name__)
    app.wsgi_app = Middleware(app.wsgi_app, timeout=30)
    app.get("/")(lambda: refused_connection(fallback=seawall.Fallback(default="nothing")))
    reply = app.test_client().get("/")
    assert (reply.text, reply.headers["X-Degraded"], reply.headers["Cache-Control"]) == ("nothing", "stock", "no-store")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_all_its_slots():
    app = Middleware(hello, timeout=30, shed=Shed(limit=1, queue=0))
    unfinished = app(create_environ(), lambda *head: print)
    assert get(app).status_code == 503
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(get(app).status_code))
    child.start()
    child.join()
    unfinished.close()
    assert child.exitcode == 200


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("preloaded", [False, True])
def test_sigterm_reaches_the_server_once_from_behind_two_middlewares(preloaded, monkeypatch):
    monkeypatch.setattr(lifecycle, "_all", Registry())  # an earlier test's middleware would delay the signal

    def worker():
        heard, healths = [], [seawall.Health(), seawall.Health()]

        def set_servers_handler():
            signal.signal(signal.SIGTERM, lambda *_: heard.append([each.is_draining for each in healths]))

        signal.signal(signal.SIGTERM, signal.SIG_DFL) if preloaded else set_servers_handler()
        apps = [Middleware(hello, timeout=30, health=health) for health in healths]
        if preloaded:
            set_servers_handler()
        post_worker_init(apps)
        signal.raise_signal(signal.SIGTERM)
        assert heard == [[True, True]]

    child = multiprocessing.get_context("fork").Process(target=worker)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sigterm_reaches_the_server_in_a_child_that_inherits_a_handler_in_front_of_ours(monkeypatch):
    monkeypatch.setattr(lifecycle, "_all", Registry())
    heard, before = [], signal.signal(signal.SIGTERM, lambda *_: heard.append("server"))

    def worker():
        Client(app).get("/health/ready")
        signal.raise_signal(signal.SIGTERM)
        assert heard == ["profiler", "server"]

    try:
        app = Middleware(hello, timeout=30, health=seawall.Health(), drain_for=0)
        ours = signal.signal(signal.SIGTERM, lambda *arguments: (heard.append("profiler"), ours(*arguments)))
        child = multiprocessing.get_context("fork").Process(target=worker)
        child.start()
    finally:
        signal.signal(signal.SIGTERM, before)
    child.join()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("variable", [("SERVER_SOFTWARE", "gunicorn/27"), ("KUBERNETES_SERVICE_HOST", "cluster")])
def test_a_deployed_worker_that_no_probe_has_reached_drains_too(variable, monkeypatch):
    def worker():
        heard, health = [], seawall.Health()
        signal.signal(signal.SIGTERM, lambda *_: heard.append("server"))
        post_worker_init(app := Middleware(hello, timeout=30, health=health))
        signal.raise_signal(signal.SIGTERM)
        assert health.is_draining and not heard and get(app).status_code == 200

    monkeypatch.setenv(*variable)
    monkeypatch.setattr(lifecycle, "_all", Registry())
    child = multiprocessing.get_context("fork").Process(target=worker)
    child.start()
    child.join()
    assert child.exitcode == 0
