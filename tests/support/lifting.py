"""Runs a call that is already waiting when another part of its request makes the first write."""

import asyncio
import contextlib
import threading

import seawall
from seawall._util import clock
from seawall.asgi import Middleware
from tests.server.calling import call, serving


class Gate:
    """For the far end of the call, which waits here until the request's old deadline has passed."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def wait(self):
        self.reached.set()
        self.opened.wait(30)


async def beside_the_first_write(work, *, write=True):
    """The result of `await work(gate)`. A machine too slow to write before the deadline gets a longer deadline."""
    for timeout in 0.15, 1.5, 15:
        if results := await _try(work, timeout, write):
            return results[0]
    raise AssertionError("the call never began to wait in time")


async def _try(work, timeout, write):
    gate, results = Gate(), []

    async def handler(scope):
        ends_at = clock.now() + seawall.time_left()
        waiting = asyncio.ensure_future(work(gate))
        while not gate.reached.is_set() and not waiting.done():
            await asyncio.sleep(0.002)
        left = seawall.time_left()
        if write and left > timeout / 3:
            with contextlib.suppress(seawall.DeadlineExceeded):
                seawall.Dependency("bank", timeout=20).call(int, idempotent=False, thread=False)
        # Judged after the write, since a stall can come just before it.
        if is_in_time := clock.now() < ends_at - timeout / 3:
            await asyncio.wait([waiting], timeout=left + 0.05 if write else None)
        gate.opened.set()
        [result] = await asyncio.gather(waiting, return_exceptions=True)
        if is_in_time:
            results.append(result)

    await call(Middleware(serving(handler), timeout=timeout, shed=None), method="POST")
    return results
