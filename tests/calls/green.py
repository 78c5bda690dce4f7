"""A program for `test_other_runtimes.py`. It monkey-patches its process, before or after it sets Seawall up."""

# ruff: noqa: E402

import importlib
import sys

library, order = importlib.import_module(sys.argv[1]), sys.argv[2]


def patch():
    if library.__name__ == "gevent":
        importlib.import_module("gevent.monkey").patch_all()
    else:
        library.monkey_patch()


if order == "patch-first":
    patch()

import socket
import threading
import time

import seawall
from seawall._http_client.connecting import connect_in_time
from seawall._util import watchdog

api = seawall.Dependency("api", timeout=30, retry=seawall.Retry(jitter=None), bulkhead=seawall.Bulkhead(limit=20))
hasty = seawall.Dependency("hasty", timeout=0.05, retry=None)
limiter = seawall.RateLimiter(seawall.RateLimit(20, per=1, burst=1))
health = seawall.Health(timeout=20)
health.check("sleepy", lambda: time.sleep(0.01), critical=True)
health.started()
# This leaves an idle thread and a watchdog behind, from before the patch.
api.call(int, idempotent=True, thread=True)
watchdog.later(60, int)()

if order == "import-first":
    patch()


def together(function, count):
    results = []
    greenlets = [library.spawn(lambda: results.append(function())) for _ in range(count)]
    for greenlet in greenlets:
        greenlet.get() if library.__name__ == "gevent" else greenlet.wait()
    return results


def lets_others_run(function):
    ran = []
    library.spawn(ran.append, True)
    function()
    return bool(ran)


def meet_the_others():
    with seawall.deadline(20):
        return api.call(lambda: barrier.wait(20) >= 0 and 0 < seawall.time_left() <= 20, idempotent=True, thread=True)


def time_out():
    try:
        hasty.call(time.sleep, 30, idempotent=True, thread=True)
    except seawall.AttemptTimeout:
        return True


def fail_once():
    if not failed:
        failed.append(True)
        raise ConnectionResetError


def be_woken():
    woken = threading.Event()
    watchdog.later(0.01, woken.set)
    return woken.wait(20)


barrier, failed = threading.Barrier(10), []
assert together(meet_the_others, 10) == [True] * 10
assert together(time_out, 3) == [True] * 3
assert together(be_woken, 3) == [True] * 3
assert lets_others_run(lambda: api.call(fail_once, idempotent=True, thread=False))
assert lets_others_run(lambda: [limiter.acquire() for _ in range(3)])
assert together(lambda: health.probe("/health/ready").status, 3) == [200] * 3
socket.getaddrinfo = lambda *arguments, **options: time.sleep(0.01) or [(0, 0, 0, "", ("127.0.0.1", 0))]
assert together(lambda: connect_in_time("api.test", 80, 5, lambda address, _: address, ()), 3) == ["127.0.0.1"] * 3
