import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall._server.deadline_headers import DEADLINE_HEADERS, client_timeout, time_waited
from seawall._server.request import Request
from seawall._server.routes import RouteTable

NOW = 1_800_000_000.0
hostile = st.text() | st.text("0123456789.,-+ \teEHMSmunt=_٣") | st.floats().map(str) | st.integers().map(str)


@pytest.mark.parametrize(
    ("name", "value", "seconds"),
    [
        ("x-request-timeout-ms", "1500", 1.5),
        ("x-request-timeout-ms", " 2.5\t", 0.0025),
        ("x-request-timeout-ms", "900, junk, 400", 0.4),
        ("x-request-timeout-ms", "-3", 0),
        ("x-envoy-expected-rq-timeout-ms", "250", 0.25),
        ("x-envoy-expected-rq-timeout-ms", "0", None),
        ("grpc-timeout", "2S", 2),
        ("grpc-timeout", "2M", 120),
        ("grpc-timeout", "2m", 0.002),
        ("grpc-timeout", "2s", None),
        ("grpc-timeout", "123456789S", None),
        *[("x-request-timeout-ms", value, None) for value in ("", "nan", "inf", "1e3", "1_0", "٣", "5\n", "9" * 5000)],
    ],
)
def test_deadline_headers(name, value, seconds):
    assert client_timeout(name, value) == seconds


@settings(max_examples=300)
@given(st.sampled_from(DEADLINE_HEADERS), hostile, st.floats(0, 100))
def test_no_header_lengthens_a_deadline(name, value, so_far):
    alone = client_timeout(name, value)
    assert alone is None or 0 <= alone < math.inf
    assert client_timeout(name, value, so_far) == (so_far if alone is None else min(alone, so_far))


@pytest.mark.parametrize(
    "value",
    ["t=1799999999.750", "1799999999750", "t=1799999999750000 D=5", "1799999999750000000", "1, t=1799999999.75"],
)
def test_request_start_in_each_proxys_unit(value):
    assert time_waited(value, NOW) == pytest.approx(0.25, abs=1e-5)


def test_request_start_from_a_wrong_clock():
    assert time_waited("t=1800000005", NOW) == 0
    assert time_waited("t=12", NOW) is None


@settings(max_examples=300)
@given(hostile)
def test_any_request_start_is_a_bounded_wait_or_nothing(value):
    assert 0 <= (time_waited(value, NOW) or 0) <= 3600


def test_a_request_joins_repeated_headers_and_shows_no_secret():
    request = Request(headers=[("Via", "a"), ("via", "b"), ("Cookie", "x=secret"), ("cookie", "y=2")])
    assert (request.headers["VIA"], request.headers["cookie"]) == ("a, b", "x=secret; y=2")
    assert "secret" not in repr(request) + repr(request.headers)


TABLE = RouteTable({"post /orders/{id}/pay": "pay", "GET /a.b/": "dot", "/files/*": "files", "/files/x": "never"}, None)


@pytest.mark.parametrize(
    ("method", "path", "found"),
    [
        ("POST", "/orders/7/pay", "pay"),
        ("POST", "/orders/7/pay/", "pay"),
        ("GET", "/orders/7/pay", None),
        ("POST", "/orders/7/8/pay", None),
        ("HEAD", "/a.b", "dot"),
        ("GET", "/axb", None),
        ("PUT", "/files", "files"),
        ("PUT", "/files/x", "files"),
        ("PUT", "/files/a\n/b", "files"),
        ("PUT", "/filesystem", None),
        ("GET", "/x /files/a", None),
    ],
)
def test_routes(method, path, found):
    assert TABLE.find(method, path) == found


@pytest.mark.parametrize("pattern", ["search", "/a/*/b", "/a?b=1", "/{path:path}", "", 7])
def test_a_pattern_that_could_never_match_is_refused(pattern):
    with pytest.raises(ValueError, match="a route is like"):
        RouteTable({pattern: 1}, None)
