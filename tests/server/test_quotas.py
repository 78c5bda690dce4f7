"""A client can neither get round its rate limit nor use up another's."""

import pytest
from flask import Flask
from werkzeug.test import create_environ, run_wsgi_app

import seawall
import seawall.wsgi
from seawall._server.admission import Admission
from seawall._server.request import Request
from seawall._server.routes import Route

by_address = seawall.client_ip(trusted_proxies=["10.0.0.0/8"])


def passes(admission, *headers, path="/", peer="203.0.113.5"):
    request_context = admission.arrive("GET", path, lambda raw: Request("GET", path, headers, peer))
    return request_context.admit() is None


def once_an_hour(**options):
    options = {"rate_limit": "1/hour", **options}
    return Admission(timeout=30, key=lambda request: request.headers.get("X-Key") or by_address(request), **options)


def test_a_second_key_that_the_framework_ignores_earns_nothing_more_than_none():
    admission, key = once_an_hour(), ("x-key", "mine")
    assert [passes(admission, *[key] * times) for times in (1, 2, 3)] == [True, False, False]
    assert [passes(admission, key, ("x-key", junk)) for junk in "abc"] == [True, False, False]
    assert not passes(admission, ("x-key", "d"), key) and not passes(admission)


def test_other_repeated_headers_do_not_change_whose_request_it_is():
    admission = once_an_hour(priority=lambda request: request.headers.get("accept") and None)
    assert all(passes(admission, ("accept", "a"), ("accept", "b"), ("x-key", key)) for key in "ab")
    hops = [[("x-forwarded-for", f"198.51.100.{host}"), ("x-forwarded-for", "10.0.0.2")] for host in (1, 2, 2)]
    assert [passes(admission, *headers, peer="10.0.0.1") for headers in hops] == [True, True, False]


def test_an_address_given_as_a_key_is_not_that_address():
    admission = once_an_hour()
    assert passes(admission, ("x-key", "198.51.100.7"))
    assert [passes(admission, peer="198.51.100.7") for _ in "ab"] == [True, False]


def test_a_line_break_after_the_path_is_no_other_route():
    admission = once_an_hour(rate_limit=None, routes={"/login": Route(rate_limit="1/hour")})
    assert [passes(admission, path=path) for path in ("/login", "/login\n", "/logins")] == [True, False, True]


@pytest.mark.parametrize(("method", "path"), [("POST", "//login"), ("post", "/login"), ("POST", "login")])
def test_every_spelling_that_flask_serves_meets_the_routes_limit(method, path):
    app = Flask(__name__)
    app.post("/login")(lambda: "welcome")
    site = seawall.wsgi.Middleware(app, timeout=30, key=by_address, routes={"POST /login": Route(rate_limit="1/hour")})
    environ = {**create_environ(), "REQUEST_METHOD": method, "PATH_INFO": path}
    assert [run_wsgi_app(site, dict(environ))[1][:3] for _ in "ab"] == ["200", "429"]
