"""Runs a `thread=True` function on the dependency's threads, so that its caller can stop waiting at the timeout."""

import contextvars
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

from seawall._calls import trail
from seawall._calls.attempt import current_attempt
from seawall._calls.classify.retry_info import record_never_ran
from seawall._calls.deadlines import NEVER, ExtensibleScope, within
from seawall._calls.errors import BulkheadFull
from seawall._util import clock
from seawall._util.pauses import Latch, Until

P = ParamSpec("P")
R = TypeVar("R")


def on_thread(function: Callable[P, R]) -> Callable[P, R]:
    def attempt(*args: P.args, **kwargs: P.kwargs) -> R:
        job = _ThreadJob(partial(function, *args, **kwargs))
        for pause in job.pauses():
            pause.block()
        return job.result()

    return attempt


def on_thread_async(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    async def attempt(*args: P.args, **kwargs: P.kwargs) -> R:
        job = _ThreadJob(partial(function, *args, **kwargs))
        for pause in job.pauses():
            await pause.wait()
        return job.result()

    return attempt


class _ThreadJob(Generic[R]):
    _value: R
    _error: BaseException | None = None

    def __init__(self, function: Callable[[], R]) -> None:
        self._function = function
        self._attempt = current_attempt()
        self._context = contextvars.copy_context()
        # The attempt's own scope ends when the caller leaves, but the work must go on seeing that its time is up.
        self._scope = ExtensibleScope(self._attempt.ends_at, self._attempt.latest_end)
        self._ended = Latch()

    def pauses(self) -> Iterator[Until]:
        """Start the thread, and wait for it until the attempt's time is up."""
        attempt = self._attempt
        if attempt.request is not None:
            attempt.request.call_began(self, is_write=False)
        self._let_go = attempt.keep_slot()
        self._work_ended = clock.work_began()
        if not attempt.state.threads.start(self._work):
            self._finish()
            name = attempt.state.settings.name
            error = attempt.adapter.own_error(BulkheadFull(f"{name}: not called, no thread is free", dependency=name))
            record_never_ran(error, attempt.state)
            raise error
        attempt.call.thread_ended = self._ended
        waited_until = -NEVER
        while not self._ended.is_open and waited_until < attempt.ends_at:
            waited_until = attempt.ends_at
            yield Until(self._ended, waited_until - clock.now())

    def extend(self) -> None:
        """The request's deadline has been lifted. The work gets the time that its attempt now has."""
        if (ends_at := self._attempt.ends_at) == NEVER:  # the caller has left
            ends_at = self._attempt.started + self._attempt.state.longest_attempt
        self._scope.ends_at = max(self._scope.ends_at, ends_at)

    def result(self) -> R:
        if not self._ended.is_open:
            raise self._attempt.timeout_error()
        for name in self._context.run(trail.degraded):
            trail.mark_degraded(name)
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None

    def _work(self) -> Callable[[], None]:
        self._context.run(self._run)
        return self._finish

    def _run(self) -> None:
        try:
            with within(self._scope):
                self._value = self._function()
        except BaseException as error:
            self._error = error

    def _finish(self) -> None:
        if (request := self._attempt.request) is not None:
            request.call_ended(self, is_write=False, had_effect=False)
        self._let_go()
        self._ended.open()
        self._work_ended()
