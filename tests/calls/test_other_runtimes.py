"""Seawall under gevent, eventlet and trio, and in a user's test that freezes time."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import freezegun
import pytest
import trio

import seawall
import seawall.asgi
import seawall.httpx
from seawall._util import clock, watchdog
from tests.support.processes import wait_until


@pytest.mark.parametrize("order", ["patch-first", "import-first"])
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_every_wait_lets_other_greenlets_run(library, order):
    command = [sys.executable, "-P", Path(__file__).with_name("green.py"), library, order]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_trio_is_refused_in_plain_words():
    api = seawall.Dependency("api", timeout=1)
    app = seawall.asgi.Middleware(None, timeout=1)
    for work in (
        lambda: api.acall(trio.sleep, 0, idempotent=True),
        lambda: api.acall(trio.sleep, 0, idempotent=True, fallback=seawall.Fallback(default=1)),
        lambda: api.acall(int, idempotent=True, thread=True),
        lambda: seawall.httpx.AsyncClient(api, trust_env=False).get("http://api.test/"),
        lambda: app({"type": "http", "method": "POST", "path": "/", "headers": []}, None, None),
    ):
        with pytest.raises(RuntimeError, match="does not support trio"):
            trio.run(work)
    assert (api.stats().in_flight, api.stats().failures) == (0, 0)


@pytest.mark.parametrize("date", ["1970-01-01", "2040-01-01"])
def test_frozen_time_does_not_move_the_clock_or_the_watchdog(date):
    limiter, woken, before = seawall.RateLimiter("100/second"), threading.Event(), clock.now()
    with freezegun.freeze_time(date):
        assert limiter.hit(cost=100)
        watchdog.later(0.01, woken.set)
        during = clock.now()
    assert before < during < clock.now()
    wait_until(limiter.hit, timeout=5)
    assert woken.wait(5)


def test_a_loop_that_ran_in_frozen_time_still_times_calls_out():
    api = seawall.Dependency("api", timeout=0.05, retry=None)

    async def main():
        with freezegun.freeze_time("2040-01-01"):
            await api.acall(asyncio.sleep, 0, idempotent=True)
        await api.acall(asyncio.sleep, 5, idempotent=True)

    with pytest.raises(seawall.AttemptTimeout):
        asyncio.run(main())


class Query:
    def __await__(self):
        return asyncio.sleep(0).__await__()


@pytest.mark.parametrize("thread", [True, False])
def test_a_plain_function_may_not_return_an_awaitable_though_an_async_one_may(thread):
    api = seawall.Dependency("api", timeout=5)

    async def make():
        return Query()

    assert isinstance(asyncio.run(api.acall(make, idempotent=True)), Query)
    with pytest.raises(TypeError, match="returned an awaitable"):
        api.call(Query, idempotent=True, thread=thread)
    assert api.stats().in_flight == 0
