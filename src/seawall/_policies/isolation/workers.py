"""Which requests may take one of a blocking server's workers. T stands for the request's timeout.

1. A request is *stuck* once it has run for T/3, or for half as long again as its route's last success.
2. A path, route or dependency is *failing* while its requests keep ending badly: see `learn`.
3. Failing work counts as stuck from its start, and is refused while half the workers are stuck.
4. A hang can take every worker before any request has ended. So a route that already holds a worker does not get the
   last one until it is known whether the other requests are moving (it runs) or stuck (it is refused).

Healthy traffic is never capped: it may use every worker.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from seawall._policies.isolation.history import IsolationHistory, IsolationRecord

# Shares of T.
STUCK_AFTER = 1 / 3
_SLOW_SUCCESS = 1 / 5
_SLOW_ERROR = 1 / 20
_REMEMBERED_FOR = 2
# Pauses that prove needless may take this share of a process's time, of which T/10 can be saved up.
_NEEDLESS_PAUSES = 0.02
_PAUSES_SAVED_UP = 1 / 10
# In seconds: a restart of two, and the gap until the next probe.
_LONGEST_BRIEF_WAIT = 2.5


class RunningRequest(NamedTuple):
    """A request that holds a worker. `route` and `path` are keys in the `IsolationHistory`."""

    began: float
    stuck_at: float
    route: int
    path: int

    @property
    def is_failing(self) -> bool:
        return self.stuck_at <= self.began


class Load(NamedTuple):
    """A pool as one request sees it: `others` are the requests ahead of it, and `busy` the workers that they hold.

    Under ASGI `others` includes async requests, which hold no worker.
    """

    size: int
    busy: int
    others: Sequence[RunningRequest]

    @property
    def half(self) -> int:
        return (self.size + 1) // 2

    def stuck(self, now: float) -> int:
        return min(self.busy, sum(other.stuck_at <= now for other in self.others))

    def has_spare_workers(self) -> bool:
        """Whether the request may hold its worker while it waits for a dependency to recover."""
        return self.size > 1 and self.busy < self.half

    def is_short_of_workers(self, now: float) -> bool:
        return self.size > 1 and (self.busy >= self.size - 1 or self.stuck(now) >= self.half)

    def is_half_stuck(self, now: float) -> bool:
        return self.stuck(now) >= self.half


class WorkerDecision(Enum):
    RUN = auto()
    PAUSE = auto()
    REFUSE = auto()


class RequestOutcome(NamedTuple):
    """`timed_out` and `answered` are keys of dependencies: those with an attempt that timed out, and the others."""

    seconds: float
    status: int | None
    timed_out: Sequence[int] = ()
    answered: Sequence[int] = ()
    fell_back: bool = False


def begin(history: IsolationHistory, route: int, path: int, timeout: float, now: float) -> RunningRequest:
    if history.is_empty(now):
        return RunningRequest(now, now + STUCK_AFTER * timeout, route, path)
    of_route = history.get(route, now)
    if of_route.is_failing or history.get(path, now).is_failing:
        return RunningRequest(now, now, route, path)
    return RunningRequest(now, now + max(STUCK_AFTER * timeout, 1.5 * of_route.slow_success), route, path)


def decide(work: RunningRequest, load: Load, now: float) -> WorkerDecision:
    if work.is_failing and load.is_half_stuck(now):
        return WorkerDecision.REFUSE
    if load.busy < load.size - 1:
        return WorkerDecision.RUN
    same_route = [other for other in load.others if other.route == work.route]
    stuck_paths = [other.path for other in same_route if other.stuck_at <= now]
    # Several requests stuck on one other path point to a locked row, which says nothing about this path.
    is_another_row = len(stuck_paths) > 1 and len(set(stuck_paths)) == 1 and stuck_paths[0] != work.path
    if stuck_paths and not is_another_row and load.stuck(now) >= load.size - 1:
        return WorkerDecision.REFUSE
    return WorkerDecision.PAUSE if len(stuck_paths) < len(same_route) else WorkerDecision.RUN


def brief_wait(size: int, timeout: float) -> float:
    """For how much of a dependency's restart every worker may wait. After that, only half of them may.

    One worker that failed at once would take each request from the backlog and lose it. If all wait, the backlog keeps
    the requests. They stop before they count as stuck, so healthy routes are only delayed.
    """
    return min(_LONGEST_BRIEF_WAIT, STUCK_AFTER * timeout) if size > 1 else 0.0


def is_bystander(history: IsolationHistory, route: int, path: int, now: float) -> bool:
    """Whether other work has just ended badly, and this has not. The backlog is then of the other work's making."""
    return history.is_troubled(now) and not (history.get(route, now).endings or history.get(path, now).endings)


def learn(history: IsolationHistory, work: RunningRequest, ending: RequestOutcome, timeout: float, now: float) -> None:
    """An ending is bad if an attempt timed out, the request took T, or it gave a 5xx slowly.

    Quick errors count neither way, since they hold no worker for long.
    """
    is_error = ending.status is None or ending.status >= 500
    if ending.timed_out or ending.seconds >= timeout or (is_error and ending.seconds >= _SLOW_ERROR * timeout):
        history.note_trouble(now + timeout)
        _blame(history, work, ending, ending.fell_back and not is_error, now, now + _REMEMBERED_FOR * timeout)
    elif ending.status is not None and ending.status < 400:
        if ending.seconds > _SLOW_SUCCESS * timeout:
            record = history.get(work.route, now).with_ending(bad=False)
            history.put(record._replace(slow_success=ending.seconds, expires=now + _REMEMBERED_FOR * timeout))
        elif history.is_empty(now):
            return
        else:
            _credit(history, work.route, now)
        for key in (work.path, *ending.answered):
            _credit(history, key, now)


def _blame(
    history: IsolationHistory, work: RunningRequest, ending: RequestOutcome, fell_back: bool, now: float, expires: float
) -> None:
    """Blame the narrowest thing: a route only if its paths take turns to fail, and a dependency only if routes do.

    A request that fell back counts against the dependency alone, since refusing just the call gives a quick answer.
    """

    def blame(record: IsolationRecord, culprit: int, *, always: bool) -> None:
        if always or record.last_blamed != culprit:
            record = record.with_ending(bad=True)
        history.put(record._replace(last_blamed=culprit, slow_success=0.0, expires=expires))

    for dependency in ending.timed_out:
        blame(history.get(dependency, now), work.route, always=fell_back)
    if not (fell_back and ending.timed_out):
        blame(history.get(work.route, now), work.path, always=False)
        blame(history.get(work.path, now), work.path, always=True)


def _credit(history: IsolationHistory, key: int, now: float) -> None:
    """A success makes no new record, so healthy traffic leaves the table empty."""
    if (record := history.get(key, now)).expires:
        history.put(record.with_ending(bad=False)._replace(slow_success=0.0))


class PauseBudget:
    """A busy, healthy service often needs its last worker. This keeps the pauses from slowing it down."""

    def __init__(self) -> None:
        self._spent_until = -math.inf

    def allows(self, queued_for: float, timeout: float, now: float) -> bool:
        return now >= self._spent_until and queued_for <= timeout / 10

    def charge(self, seconds: float, timeout: float, now: float) -> None:
        """A pause has proved needless: an earlier request ended."""
        saved_since = now - _PAUSES_SAVED_UP * timeout / _NEEDLESS_PAUSES
        self._spent_until = max(self._spent_until, saved_since) + seconds / _NEEDLESS_PAUSES
