"""The least patch that bounds a call and counts it in a breaker. `benchmarks.run --floor` measures it.

It shows how much of the cost of `seawall run` any patch in Python would have. It has one breaker for all hosts, and
knows nothing of statuses, endpoints, writes, retries, telemetry or the bodies of async responses.
"""

import contextlib
import smtplib
import socket
import threading
import time
import urllib.request
from contextvars import ContextVar

import aiohttp
import httpx
import httpx2
import psycopg
import pycurl
import redis
import redis.asyncio
import urllib3

from seawall._calls.cancel_scope import CancelScope
from seawall._util import watchdog
from seawall.auto import _patching

FAILURES_TO_OPEN = 5

deadline = ContextVar("deadline")


class Breaker:
    def __init__(self):
        self._lock, self._calls, self._failures = threading.Lock(), 0, 0

    def __enter__(self):
        with self._lock:
            self._calls += 1
            if self._failures >= FAILURES_TO_OPEN:
                raise ConnectionError("the breaker is open")

    def __exit__(self, kind, error, traceback):
        with self._lock:
            self._failures = 0 if kind is None else self._failures + 1


breaker = Breaker()


def counted(original):
    def call(*arguments, **keywords):
        with breaker:
            return original(*arguments, **keywords)

    return call


def bounded_wait(original):
    def wait(sock, *arguments):
        own, left = sock.gettimeout(), deadline.get() - time.monotonic()
        if own is not None and own <= left:
            return original(sock, *arguments)
        sock.settimeout(left)
        try:
            return original(sock, *arguments)
        finally:
            sock.settimeout(own)

    return wait


def counted_and_cancelled(original):
    async def call(*arguments, **keywords):
        # This shares one timer between calls, which makes it cheaper than `asyncio.timeout`.
        scope = CancelScope(deadline.get())
        with breaker:
            scope.arm()
            try:
                return await original(*arguments, **keywords)
            finally:
                scope.disarm()

    return call


def counted_and_interrupted(original):
    def execute(cursor, *arguments, **keywords):
        with breaker:
            cancel_timer = watchdog.later(deadline.get() - time.monotonic(), cursor.connection.cancel)
            try:
                return original(cursor, *arguments, **keywords)
            finally:
                cancel_timer()

    return execute


class Curl(pycurl.Curl):
    def perform(self):
        with breaker:
            self.setopt(pycurl.TIMEOUT_MS, int(1000 * (deadline.get() - time.monotonic())))
            return super().perform()


SOCKET_PATCHES = [(socket.socket, name, bounded_wait) for name in ("connect", "recv", "recv_into")]
PATCHES = [
    (urllib3.HTTPConnectionPool, "urlopen", counted),
    (urllib.request.AbstractHTTPHandler, "do_open", counted),
    *((library.HTTPTransport, "handle_request", counted) for library in (httpx, httpx2)),
    *((library.AsyncHTTPTransport, "handle_async_request", counted_and_cancelled) for library in (httpx, httpx2)),
    (aiohttp.ClientSession, "_request", counted_and_cancelled),
    (redis.Redis, "execute_command", counted),
    (redis.asyncio.Redis, "execute_command", counted_and_cancelled),
    *((smtplib.SMTP, name, counted) for name in ("connect", "sendmail")),
    (psycopg.Cursor, "execute", counted_and_interrupted),
]


@contextlib.contextmanager
def applied(timeout, *, is_async):
    for patch in PATCHES if is_async else PATCHES + SOCKET_PATCHES:
        _patching.wrap(*patch)
    _patching.replace(pycurl, "Curl", Curl)
    token = deadline.set(time.monotonic() + timeout)
    yield
    deadline.reset(token)
    _patching.undo()
