"""The thread pool for blocking work that may never end. Each user has its own, so stuck work starves nobody else.

Unlike the standard pool it never queues work, and the process can exit while a thread is stuck. Under gevent and
eventlet its threads are greenlets, even if the pool was made before their monkey-patching.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")

# Does the work, and returns what to do once its thread is ready for more.
Work = Callable[[], Callable[[], None]]

_IDLE_SECONDS = 30.0


class _ThreadHandle:
    """Hands work to one thread. Waking it with no work ends it."""

    def __init__(self, work: Work) -> None:
        self.work: Work | None = work
        # Monkey-patching replaces `threading.Lock`, so this tells a thread from a greenlet.
        self.kind = threading.Lock
        self.woken = threading.Lock()
        self.woken.acquire()


class ThreadPool:
    """Starts a thread when none is idle, up to `most` at work. `busy` is how many are at work now."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = f"seawall-{name}", most
        # It may be a native lock among greenlets, so nothing that waits, such as starting a thread, is done under it.
        self._lock = threading.RLock()
        self._idle: list[_ThreadHandle] = []
        self._closed = False
        self.busy = 0

    def start(self, work: Work) -> bool:
        """False if no thread is to be had."""
        with self._lock:
            if self.busy >= self._most:
                return False
            self.busy += 1
            if self._idle and self._idle[-1].kind is threading.Lock:
                worker = self._idle.pop()
                worker.work = work
                worker.woken.release()
                return True
        try:
            threading.Thread(target=self._serve, args=[_ThreadHandle(work)], name=self._name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self.busy -= 1
            return False
        return True

    def run_into(self, future: Future[T], function: Callable[[], T]) -> bool:
        """Like `start`. `function` sees the caller's context variables, and its result or error goes to `future`."""
        context = contextvars.copy_context()

        def work() -> Callable[[], None]:
            try:
                return partial(future.set_result, context.run(function))
            except BaseException as error:
                return partial(future.set_exception, error)

        return self.start(work)

    def close(self) -> None:
        """End the idle threads now, and the others when their work is done."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().woken.release()

    def _serve(self, worker: _ThreadHandle) -> None:
        while (work := worker.work) is not None:
            worker.work = None
            finish = work()
            with self._lock:
                self.busy -= 1
                if stays := not self._closed:
                    self._idle.append(worker)
            finish()
            del work, finish
            if not stays:
                return
            if not worker.woken.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if worker in self._idle:
                        self._idle.remove(worker)
                        return
                worker.woken.acquire()  # work came just as the wait ended
