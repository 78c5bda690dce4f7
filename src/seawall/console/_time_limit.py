"""Runs a page or an action in a thread, so that the user gets an answer even while the database is frozen."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable

from werkzeug.exceptions import ServiceUnavailable
from werkzeug.wrappers import Response

SECONDS = 10.0
# A thread that waits on a frozen database cannot be stopped, so their number is bounded.
MOST_THREADS = 32


class TimeLimit:
    def __init__(self) -> None:
        self._threads = threading.BoundedSemaphore(MOST_THREADS)

    def run(self, respond: Callable[[], Response], *, is_action: bool) -> Response:
        if not self._threads.acquire(blocking=False):
            raise ServiceUnavailable("Too many requests are waiting for the database, so this one did nothing.")
        answer = concurrent.futures.Future[Response]()

        def work() -> None:
            try:
                answer.set_result(respond())
            except BaseException as error:
                answer.set_exception(error)
            finally:
                self._threads.release()

        # Not a pool's thread, for which the process would wait at its exit.
        threading.Thread(
            target=contextvars.copy_context().run, args=[work], name="seawall-console", daemon=True
        ).start()
        if concurrent.futures.wait([answer], SECONDS).done:
            return answer.result()
        if is_action:
            raise ServiceUnavailable(
                f"This action has not ended within {SECONDS:g} s. It goes on, and may still happen. "
                "Look before you repeat it: its outcome will be in the log."
            )
        raise ServiceUnavailable(f"The database gave no answer within {SECONDS:g} s.")
