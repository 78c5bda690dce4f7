"""The CPU time that `seawall run` adds to an outbound request, through each library. The target is under 10%.

The servers are other processes and answer at once, so only the client's work is counted. Rounds alternate between the
bare library and the patched one, inside a request, and the ratio is the median over the pairs of rounds.
With `--floor`, the patch of `least_patch.py` takes its turn too.
"""

import argparse
import asyncio
import contextlib
import functools
import inspect
import io
import itertools
import multiprocessing
import smtplib
import socket
import statistics
import tempfile
import time
import urllib.request
from types import SimpleNamespace

import aiohttp
import botocore.session
import django
import httpx
import httpx2
import openai
import pycurl
import redis
import redis.asyncio
import requests
import sqlalchemy as sa
import stripe
import urllib3
from django.conf import settings
from django.db import connections, models

import seawall.auto
from benchmarks import least_patch
from benchmarks.http_client import serve
from seawall._server.admission import Admission
from seawall.auto import _hook, _patching, _work
from seawall.django import _orm
from tests.support.databases import PostgreSQL
from tests.support.redis_server import redis_server

TIMEOUT = 60
TARGET = 1.10
SECONDS_A_ROUND = 0.1


def serve_mail(listener):
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as lines:
            connection.sendall(b"220 ready\r\n")
            for line in lines:
                if line.lower() == b"data\r\n":
                    connection.sendall(b"354 go on\r\n")
                    next(each for each in lines if each == b".\r\n")
                connection.sendall(b"250 ok\r\n")


def with_pycurl(at):
    def request():
        # A handle for each request, as simple services use it.
        handle = pycurl.Curl()
        handle.setopt(pycurl.URL, at.url)
        handle.setopt(pycurl.WRITEDATA, io.BytesIO())
        handle.perform()
        handle.close()

    return request


def with_aiohttp(at):
    session = aiohttp.ClientSession()

    async def request():
        async with session.get(at.url) as response:
            await response.read()

    request.close = session.close
    return request


def with_async_redis(at):
    client = redis.asyncio.Redis.from_url(at.redis)
    request = bound(client.get, "key")
    request.close = client.aclose
    return request


def with_boto3(at):
    session = botocore.session.Session()
    session.set_credentials("dummy", "dummy")
    client = session.create_client("s3", "us-east-1", endpoint_url=at.origin)
    return lambda: client.get_object(Bucket="files", Key="a")["Body"].read()


def with_stripe(at):
    stripe.enable_telemetry = False
    return bound(stripe.StripeClient("sk_dummy", base_addresses={"api": at.origin}).v1.customers.retrieve, "cus_1")


def with_smtplib(at):
    def request():
        with smtplib.SMTP("127.0.0.1", at.mail_port, "localhost") as client:
            client.sendmail("a@example.org", "b@example.org", "Subject: hello\n\nhello")
            client.close()

    return request


def with_sqlalchemy(at):
    engine, statement = sa.create_engine(at.database), sa.text("SELECT 1")

    def request():
        with engine.connect() as connection:
            connection.scalar(statement)

    return request


@functools.cache
def set_up_django(database_url):
    """Returns a model of a table that every PostgreSQL has, and an endless supply of aliases for its database."""
    url, aliases = sa.make_url(database_url), ("default", "second", "third")
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database, "USER": url.username}
    settings.configure(DATABASES={alias: database | {"HOST": url.host, "PORT": url.port} for alias in aliases})
    django.setup()

    class AccessMethod(models.Model):
        amname = models.TextField(primary_key=True)

        class Meta:
            app_label, db_table = "benchmark", "pg_am"

    return AccessMethod, itertools.cycle(aliases)


def with_django_model(at):
    model, aliases = set_up_django(at.database)
    alias = next(aliases)
    connection = functools.cache(lambda: connections[alias])  # late, since an event loop's connections are its own

    def request():
        if _hook.is_watching():
            _orm.protect(connection())
        model.objects.using(alias).get(pk="btree")

    return request


def with_django(at):
    set_up_django(at.database)
    connection = connections.create_connection("default")

    def request():
        if _hook.is_watching():
            _orm.protect(connection)
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
            cursor.fetchall()

    return request


def bound(function, *arguments):
    return lambda: function(*arguments)


# Each makes a client, and returns a function that sends one request through it.
LIBRARIES = {
    "requests": lambda at: bound(requests.Session().get, at.url),
    "urllib3": lambda at: bound(urllib3.PoolManager().request, "GET", at.url),
    "urllib": lambda at: lambda: urllib.request.urlopen(at.url).read(),
    "httpx": lambda at: bound(httpx.Client().get, at.url),
    "httpx2": lambda at: bound(httpx2.Client().get, at.url),
    "httpx async": lambda at: bound(httpx.AsyncClient().get, at.url),
    "httpx2 async": lambda at: bound(httpx2.AsyncClient().get, at.url),
    "aiohttp": with_aiohttp,
    "pycurl": with_pycurl,
    "boto3": with_boto3,
    "stripe": with_stripe,
    "openai": lambda at: bound(openai.OpenAI(base_url=at.origin, api_key="dummy").models.retrieve, "model"),
    "redis": lambda at: bound(redis.Redis.from_url(at.redis).get, "key"),
    "redis async": with_async_redis,
    "smtplib": with_smtplib,
    "sqlalchemy": with_sqlalchemy,
    "django": with_django,
    "django model": with_django_model,
}


@contextlib.contextmanager
def in_a_protected_request():
    seawall.auto.protect(timeout=TIMEOUT)
    request = Admission(timeout=TIMEOUT, shed=None).arrive("GET", "/", None)
    request.admit()
    with request, _work.Work():
        yield
    _hook.stop_watching()
    _patching.undo()


def cpu_per_request(loop, request, count):
    async def repeat_async():
        for _ in range(count):
            await request()

    # The first request also makes the host's dependency.
    is_async = inspect.isawaitable(first := request())
    if is_async:
        loop.run_until_complete(first)
    began = time.process_time()
    if is_async:
        loop.run_until_complete(repeat_async())
    else:
        for _ in range(count):
            request()
    return (time.process_time() - began) / count


def compare(loop, name, at, rounds, with_floor):
    async def make():
        return LIBRARIES[name](at)

    patches = [contextlib.nullcontext, in_a_protected_request]
    if with_floor:
        patches.append(lambda: least_patch.applied(TIMEOUT, is_async=name == "aiohttp" or name.endswith("async")))
    # An engine stays protected once a request has used it, so each side has a client of its own.
    sides = [(patch, loop.run_until_complete(make()), []) for patch in patches]
    count = max(20, int(SECONDS_A_ROUND / cpu_per_request(loop, sides[0][1], 20)))
    for _ in range(rounds):
        for patch, request, times in sides:
            with patch():
                times.append(cpu_per_request(loop, request, count))
    for _, request, _ in sides:
        if hasattr(request, "close"):
            loop.run_until_complete(request.close())
    bare, *patched = (times for _, _, times in sides)
    ratios = [statistics.median(b / a for a, b in zip(bare, times, strict=True)) for times in patched]
    micros, is_met = statistics.median(bare) * 1e6, ratios[0] < TARGET
    added = "".join(f" {micros * (ratio - 1):9.0f} {ratio - 1:6.1%}" for ratio in ratios)
    print(f"{name:13} {micros:8.0f}{added}  {'met' if is_met else 'MISSED'}")
    return is_met


@contextlib.contextmanager
def in_another_process(server):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.Process(target=server, args=(listener,), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LIBRARY", help=f"of {', '.join(LIBRARIES)}; all by default")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--floor", action="store_true", help="also measure the least patch that would do")
    options = parser.parse_args()
    names = options.names or list(LIBRARIES)
    with contextlib.ExitStack() as stack:
        at = SimpleNamespace(origin=f"http://127.0.0.1:{stack.enter_context(in_another_process(serve))}")
        at.url, at.mail_port = at.origin + "/prices/7", stack.enter_context(in_another_process(serve_mail))
        at.redis = stack.enter_context(redis_server(stack.enter_context(tempfile.TemporaryDirectory()))).url
        if {"sqlalchemy", "django", "django model"} & set(names):
            at.database = stack.enter_context(PostgreSQL()).create_database()
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        print(f"{'':13} {'bare, µs':>8} {'added, µs':>9}", f"{'floor, µs':>16}" if options.floor else "")
        results = [compare(loop, name, at, options.rounds, options.floor) for name in names]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
