"""Runs a health check once for all the probes that ask, so that probes do not pile up on a slow dependency."""

import asyncio
import contextvars
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

from seawall._calls.deadlines import Scope, within
from seawall._util import clock, events
from seawall._util.pauses import Latch
from seawall._util.text import describe_error, duration

Result = Literal["ok", "failed", "timed_out", "pending"]

# A thread cannot be stopped. One that hangs on a dead socket must not fail its check for good, nor be joined by many.
_GIVE_UP_ON_A_RUN_AFTER = 60.0
_MOST_STUCK_RUNS = 3


@dataclass(frozen=True)
class CheckChanged(events.Event):
    """A health check has another result than before. `cause` is for the log; probes never show it."""

    check: str
    result: Result
    cause: str

    @property
    def level(self) -> int:
        return logging.INFO if self.result == "ok" else logging.WARNING

    @property
    def _log_group(self) -> Hashable:
        return self.check

    def __str__(self) -> str:
        return f"health check {self.check}: {'passes again' if self.result == 'ok' else self.cause}"


class _CheckRun:
    def __init__(self, ends_at: float, loop: asyncio.AbstractEventLoop | None) -> None:
        self.ends_at, self.loop = ends_at, loop
        self.judged = False
        self.waiters: set[Latch] = set()
        self.task: asyncio.Task[None] | None = None

    @property
    def is_lost(self) -> bool:
        return self.loop is not None and self.task is not None and (self.task.done() or self.loop.is_closed())


class HealthCheck:
    def __init__(
        self, name: str, function: Callable[[], object], *, critical: bool, timeout: float, cache_for: float
    ) -> None:
        self.name, self.critical, self.timeout = name, critical, timeout
        self._function, self._cache_for = function, cache_for
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._runs: list[_CheckRun] = []
        self._result: Result = "pending"
        self._fresh_until = float("-inf")

    def refresh(self, latch: Latch, loop: asyncio.AbstractEventLoop | None) -> float:
        """Start a run if one is due. Returns until when it is worth waiting for `latch`, which opens on a result."""
        self._judge_if_late()
        with self._lock:
            now = clock.now()
            runs = self._runs = [run for run in self._runs if not run.is_lost]
            is_due = now >= self._fresh_until and len(runs) < _MOST_STUCK_RUNS
            is_due = is_due and all(now >= run.ends_at + _GIVE_UP_ON_A_RUN_AFTER for run in runs)
            if is_due:
                runs.append(_CheckRun(now + self.timeout, loop))
            if not runs or (run := runs[-1]).judged:
                return now
            run.waiters.add(latch)
        if is_due:
            self._start(run)
        return run.ends_at

    def result(self) -> Result:
        self._judge_if_late()
        return self._result

    def _start(self, run: _CheckRun) -> None:
        # Neither way inherits the probe's context, with its deadline and its trace.
        if run.loop is not None and inspect.iscoroutinefunction(self._function):
            self._start_task(run, self._function)
            return
        work_ended = clock.work_began()
        name = f"seawall-health-{self.name}"
        try:
            threading.Thread(target=self._work, args=(run, work_ended), name=name, daemon=True).start()
        except RuntimeError as error:
            self._end(run, error)
            work_ended()

    def _work(self, run: _CheckRun, work_ended: Callable[[], None]) -> None:
        try:
            with within(Scope(run.ends_at)):
                value = self._function()
            if not inspect.isawaitable(value):
                self._end(run, value)
            elif run.loop is None:
                # The run lasts until the loop has closed, which waits for any thread that the check left stuck.
                self._end(run, asyncio.run(_outcome(lambda: value, run.ends_at)))
            else:
                # `lambda: client.ping()` is async too, and its client belongs to the application's loop.
                run.loop.call_soon_threadsafe(self._start_task, run, lambda: value)
        except BaseException as error:
            self._end(run, error)
        finally:
            work_ended()

    def _start_task(self, run: _CheckRun, function: Callable[[], Awaitable[Any]]) -> None:
        assert run.loop is not None
        run.task = run.loop.create_task(self._await(run, function), context=contextvars.Context())

    async def _await(self, run: _CheckRun, function: Callable[[], Awaitable[Any]]) -> None:
        self._end(run, await _outcome(function, run.ends_at))

    def _end(self, run: _CheckRun, value: object) -> None:
        with self._lock:
            self._runs = [other for other in self._runs if other is not run]
        if clock.now() > run.ends_at or isinstance(value, TimeoutError):
            self._time_out(run)
        elif isinstance(value, BaseException):
            self._judge(run, "failed", describe_error(value))
        else:
            self._judge(run, "failed" if value is False else "ok", "it returned False" if value is False else "")

    def _judge_if_late(self) -> None:
        runs = self._runs
        if runs and clock.now() >= runs[-1].ends_at:
            self._time_out(runs[-1])

    def _time_out(self, run: _CheckRun) -> None:
        self._judge(run, "timed_out", f"no answer in time (its timeout is {duration(self.timeout)})")

    def _judge(self, run: _CheckRun, result: Result, cause: str) -> None:
        with self._lock:
            if run.judged:
                return
            run.judged = True
            before, self._result = self._result, result
            self._fresh_until = min(clock.now(), run.ends_at) + self._cache_for
        if result != before and (before, result) != ("pending", "ok"):
            events.emit(CheckChanged(self.name, result, cause))
        while run.waiters:
            run.waiters.pop().open()


async def _outcome(function: Callable[[], Awaitable[Any]], ends_at: float) -> object:
    try:
        with within(Scope(ends_at)):
            async with asyncio.timeout(ends_at - clock.now()):
                return await function()
    except Exception as error:
        return error
