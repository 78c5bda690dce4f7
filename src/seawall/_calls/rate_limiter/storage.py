"""Where a limiter's counts are kept: in this process, unless a store shares them."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from math import floor
from typing import Protocol, runtime_checkable

from seawall._calls.rate_limiter.decision import Decision
from seawall._policies.rate_limit.combined import algorithm_for
from seawall._policies.rate_limit.key_table import KeyTable
from seawall._policies.rate_limit.rates import SECOND, RateLimit
from seawall._util import clock, events


class RateLimitStorage(Protocol):
    """The arguments are those of `Algorithm.decide`."""

    def decide(self, key: str, cost: int, ahead: int, slack: int) -> Decision: ...

    async def adecide(self, key: str, cost: int, ahead: int, slack: int) -> Decision: ...


@runtime_checkable
class LimitStore(Protocol):
    def storage(self, local: "LocalStorage") -> RateLimitStorage:
        """A shared storage with the name and limits of `local`, which takes over while the store is away."""
        ...


@dataclass(frozen=True)
class RateKeysCrowded(events.Event):
    """A limiter is near `max_keys` and forgets lightly used keys, or is `full` and may forget any new key."""

    limiter: str
    max_keys: int
    full: bool

    @property
    def _log_group(self) -> Hashable:
        return self.limiter, self.full

    def __str__(self) -> str:
        what = "new keys may be forgotten early" if self.full else "lightly used keys are forgotten early"
        return f"rate limiter {self.limiter}: too many keys for max_keys={self.max_keys}, so {what}"


class LocalStorage:
    """The counts of one limiter in this process."""

    def __init__(self, name: str, limits: tuple[RateLimit, ...], max_keys: int) -> None:
        self.name, self.limits = name, limits
        self._algorithm = algorithm_for(limits)
        self._max_keys = max_keys
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._table = KeyTable(self._algorithm, self._max_keys)
        self._states = self._table.states
        self._quiet_until = {False: 0, True: 0}

    def __len__(self) -> int:
        return len(self._states)

    def decide(self, key: str, cost: int, ahead: int, slack: int, quiet: bool = False) -> Decision:
        """`quiet` leaves out the warning about too many keys."""
        warning = None
        with self._lock:
            now = floor(clock.now() * 1e6 + 0.5)
            state = self._states.get(key)
            answer = self._algorithm.decide(state, now, cost, ahead, slack, True)
            if answer[1]:
                self._table.note_refusal(key)
            elif state is not None:
                self._states[key] = answer[0]
            else:
                warning = self._add(key, answer[0], now)
        if warning is not None and not quiet:
            events.emit(warning)
        return Decision(answer, self.limits)

    def _add(self, key: str, state: object, now: int) -> RateKeysCrowded | None:
        """Returns the warning to emit, at most one of each kind in ten seconds."""
        forgotten = self._table.forgotten_early
        full = not self._table.add(key, state, now)
        if (full or self._table.forgotten_early > forgotten) and now >= self._quiet_until[full]:
            self._quiet_until[full] = now + 10 * SECOND
            return RateKeysCrowded(self.name, self._max_keys, full)
        return None

    async def adecide(self, key: str, cost: int, ahead: int, slack: int) -> Decision:
        return self.decide(key, cost, ahead, slack)
