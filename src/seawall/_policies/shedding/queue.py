"""Who waits for a slot, in what order, and for how long.

A burst is best served in order. Under overload that order serves only requests that are about to expire, so once
requests are being refused the order is reversed: the newest goes first, and the rest are refused quickly.

Within a priority, tenants take turns. A light tenant's request is thus served at once, and those that wait too long
and are refused belong to the heaviest.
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


class _FairQueue(Generic[Waiter]):
    """The waiters of one priority. The tenant whose turn is next stands first."""

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[int, OrderedDict[Waiter, None]] = OrderedDict()
        # The tenant that last had the most waiters. Looking for it afresh would take a pass over all of them.
        self._heaviest = 0

    def __bool__(self) -> bool:
        return bool(self._by_tenant)

    def count(self, tenant: int) -> int:
        return len(self._by_tenant.get(tenant, ()))

    @property
    def heaviest(self) -> int:
        return self._heaviest if self._heaviest in self._by_tenant else next(iter(self._by_tenant), 0)

    def add(self, waiter: Waiter, tenant: int) -> None:
        self._by_tenant.setdefault(tenant, OrderedDict())[waiter] = None
        if self.count(tenant) > self.count(self._heaviest):
            self._heaviest = tenant

    def has(self, waiter: Waiter, tenant: int) -> bool:
        return waiter in self._by_tenant.get(tenant, ())

    def remove(self, waiter: Waiter, tenant: int) -> bool:
        if not self.has(waiter, tenant):
            return False
        waiters = self._by_tenant[tenant]
        del waiters[waiter]
        if not waiters:
            del self._by_tenant[tenant]
        return True

    def pop(self, tenant: int, *, newest: bool) -> Waiter:
        waiters = self._by_tenant[tenant]
        self.remove(waiter := next(reversed(waiters) if newest else iter(waiters)), tenant)
        return waiter

    def pop_next(self, *, newest: bool) -> Waiter:
        self._by_tenant.move_to_end(tenant := next(iter(self._by_tenant)))
        return self.pop(tenant, newest=newest)


class WaitingRoom(Generic[Waiter]):
    def __init__(self) -> None:
        self.size = 0
        # Each refusal adds to this, and each admission takes from it. The service is overloaded while it is above 0.
        self.debt = 0
        self._overloaded_until = -math.inf
        self._queues: dict[Priority, _FairQueue[Waiter]] = {priority: _FairQueue() for priority in PRIORITIES}

    def is_overloaded(self, now: float) -> bool:
        return self.debt > 0 and now < self._overloaded_until

    def longest_wait(self, priority: Priority, timeout: float, now: float, *, is_light: bool = False) -> float:
        """A light tenant's turn comes soon even under overload, so its wait is not cut short."""
        return timeout * (_OVERLOADED_SHARES[priority] if self.is_overloaded(now) and not is_light else _CALM_SHARE)

    def refused(self, timeout: float, now: float) -> None:
        self.debt = min(_MOST_DEBT, self.debt + _ADMISSIONS_A_REFUSAL)
        self._overloaded_until = max(self._overloaded_until, now + 2 * timeout)

    def admitted(self, *, at_once: bool) -> None:
        # A request that finds a free slot is strong evidence that the overload is over, so it counts for more.
        # Otherwise the short waits of overload would cause further refusals, and keep it going.
        self.debt = max(0, self.debt - (_ADMISSIONS_A_REFUSAL // 2 if at_once else 1))

    def add(self, waiter: Waiter, priority: Priority, tenant: int = 0) -> None:
        self._queues[priority].add(waiter, tenant)
        self.size += 1

    def has(self, waiter: Waiter, priority: Priority, tenant: int = 0) -> bool:
        return self._queues[priority].has(waiter, tenant)

    def remove(self, waiter: Waiter, priority: Priority, tenant: int = 0) -> bool:
        removed = self._queues[priority].remove(waiter, tenant)
        self.size -= removed
        return removed

    def next(self, now: float) -> Waiter:
        queue = next(queue for queue in reversed(self._queues.values()) if queue)
        self.size -= 1
        return queue.pop_next(newest=self.is_overloaded(now))

    def displace_for(self, priority: Priority, tenant: int = 0) -> Waiter | None:
        """Make room in a full queue, at the cost of a lower priority, or else of a tenant with more waiters."""
        queue = next(
            (self._queues[each] for each in PRIORITIES[: PRIORITIES.index(priority)] if self._queues[each]), None
        )
        if queue is None:
            queue = self._queues[priority]
            if queue.count(queue.heaviest) <= queue.count(tenant) + 1:
                return None
        self.size -= 1
        return queue.pop(queue.heaviest, newest=False)
