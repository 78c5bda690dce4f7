"""A clock that jumps to the next moment that anything waits for, once everything is waiting."""

import asyncio
import functools
import inspect
import math
import random
import selectors
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, overload

from seawall._util import clock
from seawall.testing._state import forget_history

P = ParamSpec("P")
R = TypeVar("R")
Args = TypeVarTuple("Args")

# Locks and sockets cannot tell the clock that they are ready, so waiters look again this often, in real time.
_POLL_SECONDS = 0.001


class VirtualClock:
    """Counts the thread that made it, a dependency's threads, executor jobs and `spawn`ed threads as its own.

    Time stands still while any of them is at work. It knows nothing of real I/O: an answer from a socket comes "late".
    """

    def __init__(self, seed: int = 0) -> None:
        self._now = 0.0
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._participants = 1
        self._waiters: dict[object, tuple[float, Callable[[], object]]] = {}

    def now(self) -> float:
        return self._now

    def _draw(self) -> float:
        return self._random.random()

    def sleep(self, seconds: float) -> None:
        """Use this in place of `time.sleep`. In async code, `asyncio.sleep` is already virtual."""
        self._wait(lambda: False, seconds)

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Like `asyncio.run`, on this clock."""
        with asyncio.Runner(loop_factory=lambda: _VirtualLoop(self)) as runner:
            return runner.run(coroutine)

    def spawn(self, function: Callable[[*Args], R], *args: *Args) -> Callable[[], R]:
        """Run a function on a thread that shares this clock. Call what is returned to wait for its result."""
        future: Future[R] = Future()
        work_ended = self._work_began()

        def work() -> None:
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)
            work_ended()

        def join() -> R:
            self._wait(future.done, math.inf)
            return future.result()

        threading.Thread(target=work, daemon=True).start()
        return join

    def _acquire(self, lock: threading.Lock, seconds: float) -> bool:
        self._wait(lambda: not lock.locked(), seconds)
        return lock.acquire(blocking=False)

    def _work_began(self) -> Callable[[], None]:
        self._count(+1)
        return lambda: self._count(-1)

    def _wait(self, is_ready: Callable[[], object], seconds: float) -> None:
        """Wait until `is_ready()` is truthy, or that many virtual seconds have passed."""
        me = object()
        with self._changed:
            until = self._now + seconds
            if seconds > 0 and until == self._now:
                until = math.nextafter(until, math.inf)
            self._waiters[me] = until, is_ready
            try:
                while self._now < until and not is_ready():
                    if not self._jump():
                        self._changed.wait(_POLL_SECONDS)
            finally:
                del self._waiters[me]

    def _jump(self) -> bool:
        waiters = self._waiters.values()
        if len(waiters) < self._participants or any(until <= self._now or ready() for until, ready in waiters):
            return False
        soonest = min(until for until, _ in waiters)
        if soonest == math.inf:
            return False
        self._now = soonest
        self._changed.notify_all()
        return True

    def _count(self, change: int) -> None:
        with self._changed:
            self._participants += change
            self._changed.notify_all()


class _VirtualSelector(selectors.DefaultSelector):
    def __init__(self, source: VirtualClock) -> None:
        super().__init__()
        self._clock = source

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        poll = functools.partial(super().select, 0)
        if timeout is None or timeout > 0:
            self._clock._wait(poll, math.inf if timeout is None else timeout)
        return poll()


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, source: VirtualClock) -> None:
        self._clock = source
        super().__init__(_VirtualSelector(source))

    def time(self) -> float:
        return self._clock.now()

    def run_in_executor(
        self, executor: Executor | None, func: Callable[[*Args], R], *args: *Args
    ) -> "asyncio.Future[R]":
        # A thread for each job: one that waited in a pool's queue would hold the clock still for those ahead of it.
        own = ThreadPoolExecutor(1)
        work_ended = self._clock._work_began()
        future = super().run_in_executor(executor or own, func, *args)
        future.add_done_callback(lambda _: work_ended())
        own.shutdown(wait=False)
        return future


@contextmanager
def virtual_time(seed: int = 0) -> Iterator[VirtualClock]:
    """Put all of Seawall, in every thread, on a virtual clock that starts at 0, with jitter drawn from `seed`.

    Dependencies, rate limiters and middleware start afresh, since the times that they hold are another clock's.
    """
    source = VirtualClock(seed)
    with clock.replaced_by(source):
        forget_history()
        yield source


@overload
def in_virtual_time(test: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, R]: ...
@overload
def in_virtual_time(test: Callable[P, R]) -> Callable[P, R]: ...
def in_virtual_time(test: Callable[P, Any]) -> Callable[P, Any]:
    """Run a test in virtual time. An async test becomes a plain one, so it needs no asyncio plugin."""

    @functools.wraps(test)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        with virtual_time() as source:
            result = test(*args, **kwargs)
            return source.run(result) if inspect.iscoroutine(result) else result

    return run
