"""Who waits for a slot, in what order, and for how long.

A burst is best served in order. Under overload that order serves only requests that are about to expire, so once
requests are being refused the queue turns round: the newest goes first, and the rest hear "no" quickly.
"""

import math
from collections import OrderedDict
from typing import Generic, Literal, TypeVar, get_args

Priority = Literal["low", "normal", "high", "critical"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
Waiter = TypeVar("Waiter")

# The share of its timeout that a request may spend waiting.
_CALM_SHARE = 0.5
_OVERLOADED_SHARES: dict[Priority, float] = {"low": 0.05, "normal": 0.1, "high": 0.25, "critical": 0.5}
# Overload lasts while over one arrival in thirty is refused. Enough admissions in a row end it.
_ADMISSIONS_A_REFUSAL = 29
_MOST_DEBT = 150


class WaitingRoom(Generic[Waiter]):
    def __init__(self) -> None:
        self.size = 0
        # Refusals run it up, and admissions pay it off.
        self.debt = 0
        self._overloaded_until = -math.inf
        self._lines: dict[Priority, OrderedDict[Waiter, None]] = {priority: OrderedDict() for priority in PRIORITIES}

    def is_overloaded(self, now: float) -> bool:
        return self.debt > 0 and now < self._overloaded_until

    def longest_wait(self, priority: Priority, timeout: float, now: float) -> float:
        return timeout * (_OVERLOADED_SHARES[priority] if self.is_overloaded(now) else _CALM_SHARE)

    def refused(self, timeout: float, now: float) -> None:
        self.debt = min(_MOST_DEBT, self.debt + _ADMISSIONS_A_REFUSAL)
        self._overloaded_until = max(self._overloaded_until, now + 2 * timeout)

    def admitted(self, *, at_once: bool) -> None:
        # Under true overload hardly anyone finds a free slot. Without this, short waits would cause their own refusals.
        self.debt = max(0, self.debt - (_ADMISSIONS_A_REFUSAL // 2 if at_once else 1))

    def add(self, waiter: Waiter, priority: Priority) -> None:
        self._lines[priority][waiter] = None
        self.size += 1

    def remove(self, waiter: Waiter, priority: Priority) -> bool:
        if waiter not in (line := self._lines[priority]):
            return False
        del line[waiter]
        self.size -= 1
        return True

    def next(self, now: float) -> Waiter:
        line = next(line for line in reversed(self._lines.values()) if line)
        self.size -= 1
        return line.popitem(last=self.is_overloaded(now))[0]

    def displace_for(self, priority: Priority) -> Waiter | None:
        """Take out the oldest waiter of the lowest priority, if that is lower than this one."""
        for lower in PRIORITIES[: PRIORITIES.index(priority)]:
            if self._lines[lower]:
                self.size -= 1
                return self._lines[lower].popitem(last=False)[0]
        return None
