"""Real errors of the real libraries: a name that one of them changes must fail here."""

import http.client
import importlib
import sqlite3
import urllib.error
import urllib.request
from unittest import mock

import aiohttp
import anthropic
import asyncpg
import botocore.exceptions as aws
import grpc
import httpx
import httpx2
import openai
import psycopg
import pymysql
import pytest
import redis
import requests
import sqlalchemy
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from seawall._calls.classify.classifier import Classifier
from seawall._calls.classify.known_errors import _RULES
from seawall._calls.classify.responses import retry_after
from tests.support.processes import free_port

judge = Classifier("billing", (), None).judge_error
REQUEST = httpx2.Request("POST", "http://llm.test/")


def caught(function):
    with pytest.raises(Exception) as error:
        function()
    return error.value


def rpc_error(code, *trailers):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers))


def aws_error(status, code):
    return aws.ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "Get")


def requests_error(status):
    response = requests.Response()
    response.status_code = status
    return caught(response.raise_for_status)


def llm_error(kind, status):
    return kind("", response=httpx2.Response(status, request=REQUEST), body=None)


@pytest.mark.parametrize(
    "connect",
    [
        lambda url: httpx.get(url, trust_env=False),
        lambda url: httpx2.get(url, trust_env=False),
        lambda url: requests.get(url, timeout=9),
        lambda url: urllib3.request("GET", url, retries=0),
        lambda url: urllib.request.urlopen(url, timeout=9),
        lambda url: psycopg.connect(url.replace("http", "postgresql")),
        lambda url: openai.OpenAI(base_url=url, api_key="x", max_retries=0).models.list(),
    ],
)
def test_a_refused_connection_is_transient_and_unsent(connect):
    verdict = judge(caught(lambda: connect(f"http://127.0.0.1:{free_port()}/")))
    assert (verdict.outcome, verdict.unsent) == ("transient", True)


@pytest.mark.parametrize(
    "connect",
    [
        lambda port: psycopg.connect(host="127.0.0.1", port=port),
        lambda port: pymysql.connect(host="127.0.0.1", port=port),
        lambda port: sqlalchemy.create_engine(f"postgresql+psycopg://127.0.0.1:{port}/x").connect(),
        lambda port: redis.from_url(f"redis://127.0.0.1:{port}").ping(),
    ],
)
def test_a_database_that_is_down_is_transient(connect):
    assert judge(caught(lambda: connect(free_port()))).outcome == "transient"


CASES = {
    "transient": [
        httpx.RemoteProtocolError(""),
        httpx2.ReadError(""),
        requests.exceptions.ChunkedEncodingError(),
        requests_error(502),
        urllib3.exceptions.ProtocolError(),
        http.client.IncompleteRead(b""),
        urllib.error.HTTPError("", 503, "", {}, None),
        aiohttp.ServerDisconnectedError(),
        aiohttp.ClientResponseError(None, (), status=503),
        rpc_error(grpc.StatusCode.UNAVAILABLE),
        aws.ConnectionClosedError(endpoint_url=""),
        aws_error(500, "InternalError"),
        aws_error(400, "RequestTimeout"),
        requests_error(521),
        redis.ResponseError("NOREPLICAS Not enough good replicas to write."),
        llm_error(anthropic.APIStatusError, 529),
        asyncpg.AdminShutdownError(),
        pymysql.OperationalError(2013, ""),
    ],
    "timeout": [
        httpx.ReadTimeout(""),
        requests.ReadTimeout(),
        requests.ConnectionError(urllib3.exceptions.ReadTimeoutError(None, "", "")),
        aiohttp.SocketTimeoutError(),
        rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED),
        redis.TimeoutError(),
        aws.ReadTimeoutError(endpoint_url=""),
        openai.APITimeoutError(REQUEST),
        psycopg.errors.QueryCanceled(),
        requests_error(524),
    ],
    "busy": [
        llm_error(openai.RateLimitError, 429),
        rpc_error(grpc.StatusCode.RESOURCE_EXHAUSTED),
        aws_error(400, "ThrottlingException"),
        aws_error(503, "SlowDown"),
        aws_error(400, "LimitExceededException"),
        aws.EventStreamError({"Error": {"Code": "throttlingException"}}, "Converse"),
        requests_error(408),
        psycopg.errors.DeadlockDetected(),
        asyncpg.SerializationError(),
        pymysql.OperationalError(1213, ""),
    ],
    "failure": [requests_error(500), rpc_error(grpc.StatusCode.INTERNAL), psycopg.errors.DiskFull()],
    "rejected": [httpx.PoolTimeout(""), sqlalchemy.exc.TimeoutError(), redis.exceptions.MaxConnectionsError()],
    "ignored": [
        FileNotFoundError(2, ""),
        httpx.UnsupportedProtocol(""),
        requests_error(404),
        requests.exceptions.InvalidURL(),
        aiohttp.ContentTypeError(None, (), status=200),
        rpc_error(grpc.StatusCode.NOT_FOUND),
        redis.AuthenticationError(),
        aws_error(403, "AccessDenied"),
        psycopg.errors.UniqueViolation(),
        psycopg.errors.ConfigurationLimitExceeded(),
        psycopg.errors.ProtocolViolation("bind message supplies 1 parameters, but prepared statement requires 2"),
        psycopg.OperationalError('connection failed: connection to server failed: FATAL: role "ada" does not exist'),
        pymysql.OperationalError(1054, "no such column"),
        caught(lambda: sqlite3.connect(":memory:").execute("nonsense")),
        ExceptionGroup("", [ConnectionError(), KeyError()]),
    ],
}


@pytest.mark.parametrize(
    ("kind", "error"),
    [pytest.param(kind, error, id=f"{kind}-{type(error).__name__}") for kind in CASES for error in CASES[kind]],
)
def test_errors_are_known_also_as_a_cause(kind, error):
    expected = ("transient", True) if kind == "timeout" else (kind, False)
    verdict = judge(error)
    assert (verdict.outcome, verdict.timed_out) == expected
    wrapper = RuntimeError("wrapped")
    wrapper.__cause__ = error
    assert judge(wrapper) == verdict


def test_grpc_pushback():
    def pushback(value):
        return judge(rpc_error(grpc.StatusCode.UNAVAILABLE, ("grpc-retry-pushback-ms", value)))

    assert (pushback("250").retry_after, pushback("250").retries_exhausted, pushback("-1").retries_exhausted) == (
        0.25,
        False,
        True,
    )


def test_a_cause_that_loops_ends():
    error = RuntimeError()
    error.__cause__ = error
    assert judge(error).outcome == "ignored"


ERROR_MODULES = {
    "google": ["google.api_core.exceptions", "google.auth.exceptions"],
    "azure": ["azure.core.exceptions"],
    "kombu": ["kombu.exceptions"],
}


@pytest.mark.parametrize("package", sorted(set(_RULES) - {"psycopg_pool", "psycopg2", "MySQLdb", "asyncmy"}))
def test_every_name_in_the_table_exists(package):
    for module in ERROR_MODULES.get(package, [package]):
        importlib.import_module(module)

    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    names = {kind.__name__ for kind in family(Exception) if kind.__module__.partition(".")[0] == package}
    assert set(_RULES[package]) <= names


def test_the_headers_of_a_mock_response_are_read():
    error = requests.HTTPError(response=mock.Mock(status_code=503, headers={"Retry-After": "5"}))
    assert judge(error).retry_after == 5


@given(st.text() | st.from_regex(r"\w{3}, \d{1,3} (Jan|Feb) \d{1,12} \d\d:\d\d:\d\d (GMT|[+-]\d{1,9})", fullmatch=True))
def test_any_retry_after_gives_a_wait_or_none(text):
    wait = retry_after({"retry-after": text, "date": text[::-1]})
    assert wait is None or wait >= 0
