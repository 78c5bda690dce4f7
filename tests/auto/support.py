"""Unmodified clients and one-route applications, as a service would write them."""

import asyncio
import io
import threading
import time
import urllib.request
from typing import NamedTuple

import aiohttp
import celery
import flask
import httpx
import httpx2
import pycurl
import pytest
import requests
import urllib3
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from seawall.auto._calls import hosts

TIMEOUT = 0.2
# Far below the 30 s for which the servers hang, and far above a busy machine's delays.
SOON = 10.0
# The timeout of a test with a step that has to succeed. `time_travel` gets such a test past its deadline.
LONG = 60
with_long_timeout = pytest.mark.parametrize("request_timeout", [LONG])

# Werkzeug compiles routes with `ast`, which early releases of Python 3.11 cannot do from two threads at once.
_compiling_routes = threading.Lock()


def with_requests(method, url):
    return requests.request(method, url).content


def with_urllib3(method, url):
    with urllib3.PoolManager() as pool:
        return pool.request(method, url).data


def with_urllib(method, url):
    with urllib.request.urlopen(urllib.request.Request(url, method=method)) as response:
        return response.read()


def with_httpx(method, url, library=httpx):
    return library.request(method, url, timeout=None, verify=False).content


def with_httpx2(method, url):
    return with_httpx(method, url, httpx2)


def with_pycurl(method, url):
    handle, body = pycurl.Curl(), io.BytesIO()
    handle.setopt(pycurl.URL, url)
    handle.setopt(pycurl.CUSTOMREQUEST, method)
    handle.setopt(pycurl.WRITEDATA, body)
    handle.perform()
    return body.getvalue()


async def with_async_httpx(method, url, library=httpx):
    async with library.AsyncClient(timeout=None, verify=False) as client:
        return (await client.request(method, url)).content


async def with_async_httpx2(method, url):
    return await with_async_httpx(method, url, httpx2)


async def with_aiohttp(method, url):
    async with aiohttp.ClientSession() as session, session.request(method, url) as response:
        return await response.read()


# Each client, and what a service catches around it.
CLIENTS = {
    with_requests: requests.RequestException,
    with_urllib3: urllib3.exceptions.HTTPError,
    with_urllib: OSError,
    with_httpx: httpx.TransportError,
    with_httpx2: httpx2.TransportError,
    with_pycurl: pycurl.error,
    with_async_httpx: httpx.TransportError,
    with_async_httpx2: httpx2.TransportError,
    with_aiohttp: aiohttp.ClientError,
}


def fetch(client, method, url):
    result = client(method, url)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


class Served(NamedTuple):
    status: int
    seconds: float
    result: object
    error: Exception | None


def serve(handler, method="GET", path="/"):
    """Run a function as the handler of one Flask request. Like many a service, it answers 500 for any error."""
    ending = [None, None]

    def view():
        try:
            ending[0] = handler()
        except Exception as error:
            ending[1] = error
            return "failed", 500
        return "ok"

    with _compiling_routes:
        app = flask.Flask("service")
        app.add_url_rule(path, view_func=view, methods=[method])
    began = time.monotonic()
    return Served(app.test_client().open(path, method=method).status_code, time.monotonic() - began, *ending)


async def serve_async(handler, method="GET"):
    """The same for a coroutine function under Starlette."""
    ending = [None, None]

    async def view(request):
        try:
            ending[0] = await handler()
        except Exception as error:
            ending[1] = error
            return PlainTextResponse("failed", 500)
        return PlainTextResponse("ok")

    began = time.monotonic()
    response = await ask(Starlette(routes=[Route("/", view, methods=[method])]), method)
    return Served(response.status_code, time.monotonic() - began, *ending)


async def ask(app, method="GET", path="/"):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://service") as client:
        return await client.request(method, path)


def name_of(server):
    return f"127.0.0.1:{server.port}"


def stats_of(server):
    return hosts._hosts[name_of(server)].dependency.stats()


def in_a_task(function):
    @celery.Celery(set_as_current=False).task(shared=False)
    def job():
        return function()

    return job.apply(throw=True).result
