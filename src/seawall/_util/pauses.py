"""`Pause` and its kinds, which describe a wait for sync and async code alike.

Code that decides to wait yields a pause. A thread carries it out with `block`, and a task with `wait`.
"""

import asyncio
import threading
from contextlib import suppress
from typing import NamedTuple, Protocol

from seawall._util import clock

NEEDS_ASYNCIO = (
    "Seawall's async code needs asyncio, and no asyncio event loop is running. It does not support trio: "
    "use anyio's asyncio backend, or your server's asyncio or uvloop worker"
)


def running_loop() -> asyncio.AbstractEventLoop:
    """Like `asyncio.get_running_loop`, with an error that says what is wrong under another async library."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(NEEDS_ASYNCIO) from None


class Pause(Protocol):
    def block(self) -> None: ...

    async def wait(self) -> None: ...


class Sleep(NamedTuple):
    seconds: float

    def block(self) -> None:
        clock.sleep(self.seconds)

    async def wait(self) -> None:
        running_loop()
        await asyncio.sleep(self.seconds)


class Latch:
    """Opened once, from any thread, for one waiter, which may be a thread or a task on any event loop."""

    __slots__ = ("_future", "_shut", "is_open")

    def __init__(self) -> None:
        self.is_open = False
        self._shut = threading.Lock()
        self._shut.acquire()
        self._future: asyncio.Future[None] | None = None

    def open(self) -> None:
        self.is_open = True
        self._shut.release()
        if (future := self._future) is not None:
            with suppress(RuntimeError):  # the waiter's loop has closed
                future.get_loop().call_soon_threadsafe(_resolve, future)

    def block(self, seconds: float) -> None:
        if not self.is_open:
            clock.acquire(self._shut, seconds)

    async def wait(self, seconds: float) -> None:
        loop = running_loop()
        # Published before `is_open` is read, so that `open` on another thread cannot slip between the two.
        future = self._future = loop.create_future()
        if self.is_open:
            return
        timer = loop.call_later(seconds, _resolve, future)
        try:
            await future
        finally:
            timer.cancel()


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class Until(NamedTuple):
    """Wait until the latch opens, but no longer than `seconds`."""

    latch: Latch
    seconds: float

    def block(self) -> None:
        self.latch.block(self.seconds)

    async def wait(self) -> None:
        await self.latch.wait(self.seconds)
