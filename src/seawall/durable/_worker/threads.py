"""The core's thread pool, for code on an event loop."""

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from seawall._util.threads import ThreadPool

T = TypeVar("T")


class Threads(ThreadPool):
    """The caller bounds how much work it hands over."""

    def __init__(self, name: str) -> None:
        super().__init__(name, sys.maxsize)

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Call `function` with the caller's context variables."""
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        future: asyncio.Future[T] = loop.create_future()

        def deliver(settle: Callable[[Any], None], value: object) -> None:
            if not future.done():
                settle(value)

        def work() -> Callable[[], None]:
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = future.set_result, context.run(function)
            except BaseException as error:
                outcome = future.set_exception, as_exception(error)

            def report() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(deliver, *outcome)

            return report

        if not self.start(work):
            raise RuntimeError("can't start new thread")
        return future


def as_exception(error: BaseException) -> Exception:
    """A handler's `SystemExit` is its failure, and must not end the worker. No future can hold a `StopIteration`."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"{type(error).__name__} was raised: {error}")
    wrapped.__cause__ = error
    return wrapped
