"""Real SDKs, aimed at our own server: each failure is read by their rules, and their retries are not multiplied."""

import asyncio
import contextlib
import json
import logging
import smtplib
import socketserver
import struct
import threading

import anthropic
import botocore.config
import botocore.session
import bson
import elasticsearch
import google.api_core.exceptions
import google.api_core.retry
import kombu
import openai
import pymongo
import pytest
import redis
import redis.backoff
import redis.retry
import requests
import stripe
import urllib3
from azure.core import PipelineClient
from azure.core.exceptions import HttpResponseError
from azure.core.pipeline.policies import RetryPolicy
from azure.core.rest import HttpRequest

import seawall
from seawall._calls.classify.classifier import Classifier
from seawall._util.text import describe_error
from tests.support.http_server import HttpServer, abort, reply
from tests.support.processes import free_port

judge = Classifier("sdk", (), None).judge_error
JSON = {"Content-Type": "application/json", "X-Elastic-Product": "Elasticsearch", "retry-after-ms": "1"}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0.001)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with HttpServer() as server:
        yield server


def failure(status, headers=None, **error):
    body = {"error": {"message": "about SECRET", "type": "some_error", **error}, "message": "about SECRET"}
    return reply(status, json.dumps(body).encode(), {**JSON, **(headers or {})})


def with_stripe(url, retries):
    client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": url}, max_network_retries=retries)
    return lambda: client.v1.customers.retrieve("cus_1")


def with_async_stripe(url, retries):
    async def retrieve():
        http = stripe.HTTPXClient()
        options = {"base_addresses": {"api": url}, "max_network_retries": retries, "http_client": http}
        try:
            await stripe.StripeClient("sk_test_dummy", **options).v1.customers.retrieve_async("cus_1")
        finally:
            await http.close_async()

    return lambda: asyncio.run(retrieve())


def with_elasticsearch(url, retries):
    return elasticsearch.Elasticsearch(url, max_retries=retries).info


def with_botocore(url, retries):
    login = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    config = botocore.config.Config(retries={"mode": "standard", "max_attempts": retries}, defaults_mode="legacy")
    return (
        botocore.session.get_session().create_client("dynamodb", endpoint_url=url, config=config, **login).list_tables
    )


def with_openai(url, retries):
    return openai.OpenAI(api_key="dummy", base_url=url, max_retries=retries).models.list


def with_anthropic(url, retries):
    return anthropic.Anthropic(api_key="dummy", base_url=url, max_retries=retries).models.list


def with_azure(url, retries):
    client = PipelineClient(url, policies=[RetryPolicy(retry_total=retries, retry_backoff_factor=0)])

    def operation():
        pipeline_response = client._pipeline.run(HttpRequest("GET", url))
        raise HttpResponseError(response=pipeline_response.http_response)

    # This is the shape of each generated operation, and those live in packages under `azure`.
    return type(operation)(
        operation.__code__, {**globals(), "__name__": "azure.example"}, closure=operation.__closure__
    )


def with_google(url, retries):
    def get():
        raise google.api_core.exceptions.from_http_response(requests.get(url, timeout=9))

    return get


SDKS = [with_stripe, with_elasticsearch, with_botocore, with_openai, with_anthropic, with_azure]


def falls_back(function):
    sdk = seawall.Dependency("sdk", timeout=20, retry=seawall.Retry(base=0.001))
    return sdk.call(function, idempotent=True, thread=False, fallback=seawall.Fallback(default="later")) == "later"


def caught(function):
    with pytest.raises(Exception) as error:
        function()
    return error.value


@pytest.mark.parametrize("sdk", [*SDKS, with_google])
def test_each_status_is_read_and_no_body_is_logged(server, sdk):
    call = sdk(server.url, 0)
    for status, outcome in [(503, "transient"), (429, "busy"), (404, "ignored")]:
        server.script(failure(status))
        verdict = judge(error := caught(call))
        assert (verdict.outcome, verdict.status, verdict.retries_exhausted) == (outcome, status, False)
        assert str(status) in describe_error(error)
        assert "SECRET" not in describe_error(error)
    server.script(abort)
    assert (judge(error := caught(call)).outcome, judge(error).retries_exhausted) == ("transient", False)


@pytest.mark.parametrize("sdk", [*SDKS, with_async_stripe])
@pytest.mark.parametrize("step", [failure(503), abort], ids=["503", "lost"])
def test_what_an_sdk_has_retried_is_not_retried_again(server, sdk, step):
    server.script(step)
    assert falls_back(sdk(server.url, 1))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("sdk", "step", "requests_made"),
    [
        (with_stripe, failure(500), 3),
        (with_stripe, failure(500, {"Stripe-Should-Retry": "false"}), 1),
        (with_stripe, failure(400, {"Stripe-Should-Retry": "true"}), 3),
        (with_stripe, failure(409, code="idempotency_key_in_use"), 3),
        (with_openai, failure(500), 3),
        (with_openai, failure(429, code="insufficient_quota"), 1),
        (with_anthropic, failure(529, {"x-should-retry": "false"}), 1),
        (with_google, failure(403, errors=[{"reason": "rateLimitExceeded"}]), 3),
    ],
)
def test_an_sdks_own_rules_say_what_is_retried(server, sdk, step, requests_made):
    server.script(step)
    assert falls_back(sdk(server.url, 0))
    assert len(server.requests) == requests_made


@pytest.mark.parametrize(("kind", "outcome"), [("overloaded_error", "transient"), ("invalid_request_error", "ignored")])
def test_an_error_inside_a_stream_is_read_by_its_type(server, kind, outcome):
    event = json.dumps({"type": "error", "error": {"type": kind, "message": "no"}})
    server.script(reply(200, f"event: error\ndata: {event}\n\n".encode(), {"Content-Type": "text/event-stream"}))
    options = {"model": "m", "messages": [], "max_tokens": 1, "stream": True}
    for create in (
        anthropic.Anthropic(api_key="dummy", base_url=server.url).messages.create,
        openai.OpenAI(api_key="dummy", base_url=server.url).chat.completions.create,
    ):
        assert judge(caught(lambda create=create: list(create(**options)))).outcome == outcome


def test_other_libraries_retry_loops_are_seen(server):
    server.script(failure(503))
    port, no_wait = free_port(), {"interval_start": 0, "interval_step": 0}
    once_more = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    for call in (
        google.api_core.retry.Retry(initial=0.001, timeout=0.01)(with_google(server.url, 0)),
        lambda: urllib3.request("GET", f"http://127.0.0.1:{port}", retries=1),
        redis.Redis("127.0.0.1", port, retry=once_more, retry_on_error=[redis.ConnectionError]).ping,
        lambda: kombu.Connection(f"amqp://127.0.0.1:{port}").ensure_connection(max_retries=1, **no_wait),
    ):
        verdict = judge(caught(call))
        assert (verdict.outcome, verdict.retries_exhausted) == ("transient", True)


@contextlib.contextmanager
def serving(handle):
    handler = type("Handler", (socketserver.StreamRequestHandler,), {"handle": handle})
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("code", "retries", "outcome"),
    [(10107, False, "transient"), (89, True, "transient"), (112, False, "busy"), (2, False, "ignored")],
)
def test_mongodbs_codes(code, retries, outcome):
    def handle(self):
        while head := self.rfile.read(16):
            size, number, _, operation = struct.unpack("<4i", head)
            is_find = b"find\0" in self.rfile.read(size - 16)
            hello = {"ok": 1, "ismaster": True, "minWireVersion": 0, "maxWireVersion": 21}
            body = bson.encode({"ok": 0, "code": code, "errmsg": "about SECRET"} if is_find else hello)
            operation, prefix = (2013, bytes(5)) if operation == 2013 else (1, struct.pack("<iqii", 0, 0, 0, 1))
            self.wfile.write(struct.pack("<4i", 16 + len(prefix + body), 0, number, operation) + prefix + body)

    with serving(handle) as port, pymongo.MongoClient("127.0.0.1", port, retryReads=retries) as client:
        verdict = judge(error := caught(client.shop.orders.find_one))
    assert (verdict.outcome, verdict.retries_exhausted) == (outcome, retries)
    assert "SECRET" not in describe_error(error)


@pytest.mark.parametrize(("code", "outcome"), [(421, "transient"), (450, "busy"), (550, "ignored")])
@pytest.mark.parametrize("at", [b"mail", b"rcpt"])
def test_a_mail_servers_replies(at, code, outcome):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            self.wfile.write(b"%d not for SECRET\r\n" % code if line.lower().startswith(at) else b"250 ok\r\n")

    with serving(handle) as port, contextlib.closing(smtplib.SMTP("127.0.0.1", port, "localhost", 9)) as mail:
        error = caught(lambda: mail.sendmail("a@shop.test", "SECRET@shop.test", "hello"))
    assert judge(error).outcome == outcome
    assert "SECRET" not in describe_error(error)


class VendorDown(Exception):
    pass


@pytest.mark.parametrize(("kind", "lines"), [(VendorDown, 1), (KeyError, 0), (redis.DataError, 0)])
def test_an_unknown_error_that_keeps_coming_is_logged_once_with_the_setting_for_it(caplog, kind, lines):
    def call():
        raise kind

    vendor = seawall.Dependency("vendor", timeout=1).protect(idempotent=True, thread=False)(call)
    with caplog.at_level(logging.WARNING, "seawall"):
        caught(vendor)
        assert not caplog.text
        for _ in range(30):
            caught(vendor)
    assert caplog.text.count(f"transient=({__name__}.VendorDown,)") == len(caplog.records) == lines


@pytest.mark.parametrize(
    "message",
    [
        "Incorrect key sk_live_SECRET123",
        "Illegal header value b'SECRET\\n'",
        "sent {'Authorization': 'Token SECRET'}",
        "refused Bearer SECRET",
        "host=db password=SECRET",
        "Field 'id' expected a number but got 'SECRET'.",
        "bad session eyJhbGciOi.SECRET.x",
    ],
)
def test_a_credential_in_any_error_is_masked(message):
    assert "SECRET" not in describe_error(VendorDown(message))
