"""`WorkerClaim`, one request's hold on a worker. It decides whether the request may run, and records how it ended."""

import math
from collections.abc import Iterator

from seawall._calls.trail import Trail
from seawall._policies.isolation import workers
from seawall._policies.isolation.workers import Load, RequestOutcome, RunningRequest, WorkerDecision
from seawall._server.workers.pools import WorkerPool
from seawall._util import clock
from seawall._util.pauses import Pause, Sleep

# Other processes cannot wake a paused request, so it looks at the pool this often.
_POLL_SECONDS = 0.002
# Paths longer than this are cut before they go into the cache of keys.
_LONGEST_PATH = 200
_MOST_DEPENDENCIES = 16


class WorkerClaim:
    """Call `take`, carry out `pauses`, and look at `is_refused`. End with `release`, and with `learn` if it ran."""

    __slots__ = ("_called", "_keys", "_pool", "_timeout", "_work", "is_refused", "paused_for")

    def __init__(self, pool: WorkerPool, method: str, path: str, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._keys = pool.request_keys(method[:_LONGEST_PATH], path[:_LONGEST_PATH])
        self._work: RunningRequest | None = None
        # The dependencies that matter to the history, each with whether an attempt at it has timed out.
        self._called: dict[int, bool] = {}
        self.is_refused = False
        self.paused_for = 0.0

    def is_bystander(self, now: float) -> bool:
        return workers.is_bystander(self._pool.history, *self._keys, now)

    def take(self, now: float) -> WorkerDecision:
        self._hold(workers.begin(self._pool.history, *self._keys, self._timeout, now))
        return self._decide(now) if self._pool.may_be_half_busy() else WorkerDecision.RUN

    def pauses(self, queued_for: float) -> Iterator[Pause]:
        """After `take` has said PAUSE: wait until it is clear whether the other requests are stuck."""
        pool, began = self._pool, clock.now()
        if not pool.can_pause or not pool.pause_budget.allows(queued_for, self._timeout, began):
            return
        step, now = WorkerDecision.PAUSE, began
        while step is WorkerDecision.PAUSE and now - began < workers.STUCK_AFTER * self._timeout:
            yield Sleep(_POLL_SECONDS)
            step = self._decide(now := clock.now())
        self.paused_for = now - began
        if pool.load(self, now, only_earlier=True).busy < pool.size - 1:
            pool.pause_budget.charge(self.paused_for, self._timeout, now)

    def release(self) -> None:
        self._work = None
        self._pool.release(self)

    def learn(self, status: int | None, upload_seconds: float, trail: Trail, *, trust_timing: bool) -> None:
        """Without `trust_timing`, an untrusted client set the deadline, and so may have caused a slow failure."""
        if (work := self._work) is None:
            return
        now, timed_out = clock.now(), [key for key, was_late in self._called.items() if was_late]
        if trust_timing or timed_out or (status is not None and status < 400 and not trail.degraded):
            answered = [] if trail.retries_exhausted else list(self._called)
            seconds = now - work.began - self.paused_for - upload_seconds
            ending = RequestOutcome(seconds, status, timed_out, answered, bool(trail.degraded))
            workers.learn(self._pool.history, work, ending, self._timeout, now)

    # Uploads

    def suspend(self) -> None:
        """While a request waits for its body it is busy but never stuck, or a slow client could get others refused."""
        if (work := self._work) is not None:
            self._pool.hold(self, work._replace(stuck_at=math.inf, route=0))

    def resume(self, seconds: float) -> None:
        if (work := self._work) is not None:
            self._hold(work if work.is_failing else work._replace(stuck_at=work.stuck_at + seconds))

    # What the request's calls ask

    def has_spare_workers(self) -> bool:
        return (load := self._load_for_a_call()) is None or load.has_spare_workers()

    def brief_wait(self) -> float:
        return workers.brief_wait(self._pool.size, self._timeout)

    def is_short_of_workers(self) -> bool:
        return (load := self._load_for_a_call()) is not None and load.is_short_of_workers(clock.now())

    def refuses(self, dependency: str) -> bool:
        """A call to a failing dependency is failing work: it shares the same half of the pool."""
        history, now = self._pool.history, clock.now()
        if history.is_empty(now) or not (record := history.get(history.dependency_key(dependency), now)).expires:
            return False
        if record.is_failing and (work := self._work) is not None and (load := self._load_for_a_call()) is not None:
            if load.is_half_stuck(now):
                return True
            self._hold(work._replace(stuck_at=min(work.stuck_at, now)))
        self._note_call(record.key, timed_out=False)
        return False

    def timed_out(self, dependency: str) -> None:
        self._note_call(self._pool.history.dependency_key(dependency), timed_out=True)

    def _note_call(self, key: int, *, timed_out: bool) -> None:
        if key in self._called or len(self._called) < _MOST_DEPENDENCIES:
            self._called = {**self._called, key: timed_out or self._called.get(key, False)}

    def _load_for_a_call(self) -> Load | None:
        """None if the call holds no worker: it is async, or the request is over."""
        if self._work is None or not self._pool.holds_this_thread():
            return None
        return self._pool.load(self, clock.now())

    def _hold(self, work: RunningRequest) -> None:
        self._work = work
        self._pool.hold(self, work)

    def _decide(self, now: float) -> WorkerDecision:
        assert self._work is not None
        step = workers.decide(self._work, self._pool.load(self, now, only_earlier=True), now)
        self.is_refused = step is WorkerDecision.REFUSE
        return step
