import json
import re

import pytest

from seawall._drill.errors import DrillError
from seawall._drill.service.plan import routes_from
from tests.support.docs import example

URL = 'url = "http://127.0.0.1:8000/a"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "plan.toml").write_bytes(text.encode(encoding))
        return routes_from([], [], tmp_path / "plan.toml", 4)

    return read


def test_the_documented_plan(read, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "s3cret")
    cart, order, probe = read(example("drill-service.md", "drill.toml"))
    assert (cart.name, cart.rate, order.name, order.rate, probe.is_probe) == ("GET /cart", 4, "POST /orders", 1, True)
    (head, body), (_, next_body) = (order.request().split(b"\r\n\r\n") for _ in range(2))
    assert b"Authorization: Bearer s3cret" in head and b"Content-Length: %d" % len(body) in head
    assert json.loads(body)["note"] != json.loads(next_body)["note"]
    assert order.accepts(201, b'{"state": "confirmed"}')
    assert not order.accepts(201, b"{}") and not order.accepts(200, b"confirmed")


def test_a_plan_saved_on_windows_reads_like_any_other(read):
    text = f'[[route]]\n{URL}body = """\nfirst\nsecond"""\n'
    assert read(text.replace("\n", "\r\n").replace("url", "URL"), "utf-8-sig") == read(text)


def test_a_name_holds_no_secret_and_is_never_used_twice(read, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    routes = read('[[route]]\nurl = "http://localhost:1/${KEY}/é b?token=s3cret"\n' * 2)
    assert [route.name for route in routes] == ["GET /${KEY}/é b", "GET /${KEY}/é b (2)"]
    assert routes[0].request().startswith(b"GET /s3cret/%C3%A9%20b?token=s3cret HTTP/1.1\r\n")
    assert "s3cret" not in repr(routes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "route 1: url is missing"),
        ("url = ", "not valid TOML"),
        (URL + "contians = 'x'", "unknown key 'contians'"),
        (URL + "rate = '4'", "rate must be a number"),
        (URL + "rate = nan", "rate must be from 1 to 50"),
        (URL + "rate = 5000", "rate must be from 1 to 50"),
        (URL + "status = 503", "status must be from 200 to 499"),
        (URL + "method = 'GET /b'", "cannot send the method"),
        (URL + "body = 'a'\njson = {}", "not both"),
        (URL + 'headers = { A = "b\\r\\nC: d" }', "one line of text"),
        (URL + "headers = { Content-Length = 3 }", "which the drill sets"),
        (URL + "probe = true", "one route that is not a probe"),
        ('url = "http://127.0.0.1:${NO_SUCH_PORT}/"', "NO_SUCH_PORT is not set"),
        ('url = "http://127.0.0.1:/"', "must have the form"),
        ('url = "127.0.0.1:8000"', "must have the form"),
        ('url = "http://shop.invalid/"', "shop.invalid is not loopback"),
        ('url = "http://127.0.0.1@shop.invalid/"', "shop.invalid is not loopback"),
    ],
)
def test_a_bad_route_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(DrillError, match=re.escape(cause)):
        read(f"[[route]]\n{text}\n")
