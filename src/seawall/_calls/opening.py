"""Opens a blocking client's connection on another thread, so that the caller can leave a name look-up that hangs."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from seawall._util.threads import ThreadPool

T = TypeVar("T")


def open_in_time(
    threads: ThreadPool, open_connection: Callable[[], T], seconds: float | None, late: Callable[[], Exception]
) -> T:
    """Raises `late()` after that long. A connection that opens once its caller has left is closed."""
    opened: Future[T] = Future()
    if not threads.run_into(opened, open_connection):
        raise ConnectionError("no thread is free to connect on")
    try:
        return result_in_time(opened, seconds, late)
    except BaseException:
        opened.add_done_callback(_close)
        raise


def result_in_time(future: Future[T], seconds: float | None, late: Callable[[], Exception]) -> T:
    """Raises `late()` after that long, and leaves the work running. The work's own `TimeoutError` passes as it is."""
    try:
        future.exception(seconds)
    except TimeoutError:
        raise late() from None
    return future.result()


def _close(opened: Future[Any]) -> None:
    if opened.exception() is None:
        opened.result().close()
