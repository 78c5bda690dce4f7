"""The two ways to wait for a driver and still leave on time: a watchdog thread, or tasks for async drivers.

They only carry out the limits that `database.py` sets.
"""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, ParamSpec, Protocol, TypeVar

from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import current_attempt
from seawall._calls.deadlines import time_left
from seawall._calls.executor import execute_async, execute_sync
from seawall._calls.extension import Extension
from seawall._calls.opening import open_in_time
from seawall._sql.drivers import LONGEST_INTERRUPT_SECONDS, DriverConnection
from seawall._util import clock, native_threads, watchdog

P = ParamSpec("P")
R = TypeVar("R")

# An interrupt that arrives between two round trips, as in `executemany`, stops nothing and has to be repeated.
_REPEAT_SECONDS = 0.05


class Watch:
    """Interrupt the work after `seconds`, if it is `interruptible`, and close its connection `grace` seconds later."""

    __slots__ = ("began", "driver_connection", "extension", "fired", "grace", "interruptible", "seconds")

    def __init__(
        self, driver_connection: DriverConnection, seconds: float, grace: float = 0.0, interruptible: bool = False
    ) -> None:
        self.driver_connection, self.seconds = driver_connection, seconds
        self.grace, self.interruptible = grace, interruptible
        self.began, self.fired = clock.real_now(), False
        # Runners ask it when the seconds are up, and wait on for any that it gives.
        self.extension = Extension()

    def abort(self) -> None:
        self.fired = self.fired or not self.driver_connection.embedded
        self.driver_connection.abort()


class Runner(Protocol):
    def protect(self, adapter: CallAdapter, attempt: Callable[P, R]) -> Callable[P, R]:
        """A function that makes a call of `attempt` under the adapter's dependency."""

    def later(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]: ...

    def connect(self, open_connection: Callable[[], R]) -> R:
        """For use inside a protected function. Ends with the attempt's time."""

    def run(self, watch: Watch, work: Callable[[], R]) -> R:
        """When this ends, no interrupt can hit the next statement: none is under way, or the connection is closed."""


class BlockingRunner:
    """For blocking drivers. Statements run on the caller's thread."""

    def protect(self, adapter: CallAdapter, attempt: Callable[P, R]) -> Callable[P, R]:
        return execute_sync(adapter, attempt)

    def later(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        return watchdog.later(seconds, action)

    def connect(self, open_connection: Callable[[], R]) -> R:
        # On a thread, since a name look-up has no timeout and libpq's is two seconds at the least.
        attempt = current_attempt()
        return open_in_time(attempt.state.threads, open_connection, time_left(), attempt.timeout_error)

    def run(self, watch: Watch, work: Callable[[], R]) -> R:
        if native_threads.are_replaced() and watch.driver_connection.blocks_greenlets():
            return _run_under_native_thread(watch, work)
        timers = _Timers(watch)
        try:
            return work()
        finally:
            timers.stop()


class _Timers:
    """The watchdog's timers for one step. Cancelling a timer waits for it if it is running, so `stop` misses none."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._abort_at = watch.began + watch.seconds + watch.grace
        self._interrupter: tuple[threading.Event, threading.Thread] | None = None
        self._cancels: list[Callable[[], None]] = []
        if watch.interruptible or not watch.driver_connection.embedded:
            self._cancels.append(watchdog.later(watch.seconds, self._time_is_up))

    def stop(self) -> None:
        while self._cancels:
            self._cancels.pop()()
        if self._interrupter is not None:
            (ended, thread), watch = self._interrupter, self._watch
            ended.set()
            thread.join(None if watch.driver_connection.embedded else max(0.0, self._abort_at - clock.real_now()))
            if thread.is_alive():
                watch.abort()

    def _time_is_up(self) -> None:
        watch = self._watch
        if gained := watch.extension.take():
            self._abort_at += gained
            self._cancels.append(watchdog.later(gained, self._time_is_up))
            return
        if not watch.driver_connection.embedded:
            self._cancels.append(watchdog.later(watch.grace, watch.abort))
        if watch.interruptible:
            watch.fired, ended = True, threading.Event()
            self._interrupter = ended, _start_interrupting(watch.driver_connection, ended)


def _run_under_native_thread(watch: Watch, work: Callable[[], R]) -> R:
    ended = native_threads.Event()

    def keep_time() -> None:
        seconds = watch.seconds
        while not ended.wait(seconds) and (seconds := watch.extension.take()):
            pass
        if ended.is_set():
            return
        all_ended = ended
        if watch.interruptible:
            watch.fired = True
            all_ended = native_threads.start(lambda: _keep_interrupting(watch.driver_connection, ended))
        if not all_ended.wait(None if watch.driver_connection.embedded else watch.grace):
            watch.abort()

    timekeeper_ended = native_threads.start(keep_time)
    try:
        return work()
    finally:
        ended.set()
        timekeeper_ended.wait()


def _start_interrupting(driver_connection: DriverConnection, ended: threading.Event) -> threading.Thread:
    in_context = contextvars.copy_context().run
    thread = threading.Thread(
        target=in_context,
        args=[_keep_interrupting, driver_connection, ended],
        name="seawall-sql-interrupt",
        daemon=True,
    )
    thread.start()
    return thread


def _keep_interrupting(driver_connection: DriverConnection, ended: threading.Event | native_threads.Event) -> None:
    while not ended.is_set():
        with suppress(Exception):  # if the server cannot be asked, the connection is closed instead
            driver_connection.interrupt()
        ended.wait(_REPEAT_SECONDS)


class TaskRunner:
    """For async drivers that are called as plain code: `spawn` runs such code, and inside it `wait` awaits."""

    def __init__(self, spawn: Callable[..., Coroutine[Any, Any, Any]], wait: Callable[[Awaitable[Any]], Any]) -> None:
        self._spawn, self._wait = spawn, wait
        self._tasks: set[asyncio.Task[Any]] = set()

    def protect(self, adapter: CallAdapter, attempt: Callable[P, R]) -> Callable[P, R]:
        execute = execute_async(adapter, self._spawn)
        return lambda *arguments, **keywords: self._wait(execute(attempt, *arguments, **keywords))

    def later(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        return asyncio.get_running_loop().call_later(seconds, action).cancel

    def connect(self, open_connection: Callable[[], R]) -> R:
        return open_connection()

    def run(self, watch: Watch, work: Callable[[], R]) -> R:
        being_handled = sys.exception()
        try:
            return self._wait(self._run(watch, work))  # type: ignore[no-any-return]
        except Exception as error:
            # Python does not chain errors across tasks, and a failed rollback must still show what it was for.
            error.__context__ = error.__context__ or being_handled
            raise

    async def _run(self, watch: Watch, work: Callable[[], Any]) -> Any:
        # A task of its own keeps cancellation from the driver: psycopg would wait 10 s for a frozen server to confirm
        # it, and aiomysql would leave the statement running.
        working, stop_at = self._start(self._spawn(work)), asyncio.get_running_loop().time() + watch.seconds
        try:
            await asyncio.wait([working], timeout=watch.seconds)
            while not working.done() and (gained := watch.extension.take()):
                stop_at += gained
                await asyncio.wait([working], timeout=gained)
        finally:
            if not working.done():
                # The caller may be cancelled now, or again: by the attempt's own timeout, for one.
                await _see_through(self._start(self._stop(watch, working, stop_at)))
        return working.result()

    async def _stop(self, watch: Watch, working: "asyncio.Task[Any]", stop_at: float) -> None:
        pending, seconds = [working], max(0.0, stop_at - asyncio.get_running_loop().time())
        if watch.interruptible:
            watch.fired, seconds = True, 0.0
            pending.append(self._start(self._keep_interrupting(watch.driver_connection, working)))
        _, late = await asyncio.wait(pending, timeout=seconds + watch.grace)
        if late:
            watch.abort()
            await asyncio.wait(late if watch.driver_connection.embedded else [working])

    async def _keep_interrupting(self, driver_connection: DriverConnection, working: "asyncio.Task[Any]") -> None:
        while not working.done():
            with suppress(Exception):  # if the server cannot be asked, the connection is closed instead
                async with asyncio.timeout(LONGEST_INTERRUPT_SECONDS):
                    await self._spawn(driver_connection.interrupt)
            await asyncio.wait([working], timeout=_REPEAT_SECONDS)

    def _start(self, job: Coroutine[Any, Any, R]) -> "asyncio.Task[R]":
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a cancelled caller never asks, and asyncio would log it


async def _see_through(task: "asyncio.Task[None]") -> None:
    """Wait for the task's end, and only then pass on any cancellation that came meanwhile."""
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
