"""Nothing can interrupt a name look-up, so a blocking client opens its connection on a thread that can be left."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from seawall.calls.threads import Threads

Connection = TypeVar("Connection")


def open_in_time(
    threads: Threads, open_connection: Callable[[], Connection], seconds: float | None, late: Callable[[], Exception]
) -> Connection:
    """Raises `late()` after that long. A connection that opens once its caller has left is closed."""
    opened: Future[Connection] = Future()
    context = contextvars.copy_context()

    def work() -> Callable[[], None]:
        try:
            return partial(opened.set_result, context.run(open_connection))
        except BaseException as error:
            return partial(opened.set_exception, error)

    if not threads.start(work):
        raise ConnectionError("no thread is free to connect on")
    try:
        opened.exception(seconds)
    except BaseException as error:
        opened.add_done_callback(_close)
        if isinstance(error, TimeoutError):
            raise late() from None
        raise
    return opened.result()


def _close(opened: Future[Any]) -> None:
    if opened.exception() is None:
        opened.result().close()
