"""The kinds of pool. Each keeps a list of the requests that hold its workers, and a history of their endings."""

import asyncio
import functools
import itertools
import os
from collections.abc import Hashable
from typing import Protocol

from seawall._policies.isolation.history import IsolationHistory
from seawall._policies.isolation.workers import Load, PauseBudget, RunningRequest
from seawall._server.workers.shared_file import SharedFile

_LARGEST_POOL = 10_000


class WorkerPool:
    """The threads of one process. Single operations on a dict are atomic, so it needs no lock."""

    # Whether a request may wait here, on its own worker, to see what becomes of the others.
    can_pause = True

    def __init__(self, size: int, history: IsolationHistory | None = None) -> None:
        self._size = size
        self.history = history or IsolationHistory(os.urandom(8))
        self.request_keys = functools.lru_cache(maxsize=256)(self.history.request_keys)
        self.pause_budget = PauseBudget()
        self._running: dict[Hashable, RunningRequest] = {}

    @property
    def size(self) -> int:
        return self._size

    def hold(self, holder: Hashable, work: RunningRequest) -> None:
        """Record a request, or replace its record."""
        self._running[holder] = work

    def release(self, holder: Hashable) -> None:
        self._running.pop(holder, None)

    def may_be_half_busy(self) -> bool:
        """A quick test, for a request that has just been recorded. If it is false, no rule can apply."""
        return 2 * (len(self._running) - 1) >= self._size - 1

    def load(self, holder: Hashable, now: float, *, only_earlier: bool = False) -> Load:
        """The pool without `holder`'s own request, and with `only_earlier` without those that came after it."""
        others = self._others(holder, only_earlier)
        return Load(self._size, len(others), others)

    def total_load(self, now: float) -> Load:
        """The whole pool, for statistics."""
        return self.load(None, now)

    def holds_this_thread(self) -> bool:
        """Whether a call that is made here keeps one of the pool's workers busy."""
        return True

    def _others(self, holder: Hashable, only_earlier: bool) -> list[RunningRequest]:
        running = self._running.copy().items()
        if only_earlier:
            return [work for _, work in itertools.takewhile(lambda entry: entry[0] is not holder, running)]
        return [work for other, work in running if other is not holder]


class ProcessPool(WorkerPool):
    """Processes that each serve one request at a time, and see each other through a shared file."""

    def __init__(self, size: int, file: SharedFile) -> None:
        super().__init__(size, file.history)
        self._file = file

    def hold(self, holder: Hashable, work: RunningRequest) -> None:
        super().hold(holder, work)
        self._file.write(work)

    def release(self, holder: Hashable) -> None:
        super().release(holder)
        self._file.write(None)

    def may_be_half_busy(self) -> bool:
        return True

    def load(self, holder: Hashable, now: float, *, only_earlier: bool = False) -> Load:
        others = self._file.read_others(now)
        if only_earlier and (own := self._running.get(holder)) is not None:
            others = [other for other in others if other.began < own.began]
        return Load(self._size, len(others), others)

    def total_load(self, now: float) -> Load:
        running = [*self._file.read_others(now), *self._running.copy().values()]
        return Load(self._size, len(running), running)


class ThreadLimiter(Protocol):
    """The part of anyio's `CapacityLimiter` that is used here."""

    @property
    def total_tokens(self) -> float: ...

    @property
    def borrowed_tokens(self) -> int: ...


class AsyncThreadPool(WorkerPool):
    """The threads on which Starlette and FastAPI run `def` endpoints.

    It is not known which requests are on a thread. So all are listed, and the limiter says how many threads are busy.
    """

    can_pause = False

    def __init__(self, limiter: ThreadLimiter) -> None:
        super().__init__(0)
        self._limiter = limiter

    @property
    def size(self) -> int:
        return int(min(self._limiter.total_tokens, _LARGEST_POOL))

    def may_be_half_busy(self) -> bool:
        return 2 * self._limiter.borrowed_tokens >= self._limiter.total_tokens - 1

    def load(self, holder: Hashable, now: float, *, only_earlier: bool = False) -> Load:
        busy = self._limiter.borrowed_tokens - (holder in self._running and self.holds_this_thread())
        # Thousands of async requests may be in flight, and the oldest are the ones that matter.
        oldest, own = list(itertools.islice(self._running.values(), 4 * self.size)), self._running.get(holder)
        return Load(self.size, max(0, busy), [work for work in oldest if work is not own])

    def holds_this_thread(self) -> bool:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return True
        return False
