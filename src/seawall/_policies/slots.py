"""A fixed number of slots, such as a pool's connections, and those who wait for one."""

from collections import OrderedDict
from typing import Generic, TypeVar

Waiter = TypeVar("Waiter")


class Slots(Generic[Waiter]):
    """First in, first out. A freed slot is handed straight to the next waiter, so nobody jumps the queue."""

    def __init__(self, limit: int, longest_queue: int) -> None:
        self.limit = limit
        self._longest_queue = longest_queue
        self.in_flight = 0
        self.waiting: OrderedDict[Waiter, None] = OrderedDict()

    def take(self) -> bool:
        if self.in_flight < self.limit:
            self.in_flight += 1
            return True
        return False

    def join(self, waiter: Waiter) -> bool:
        if len(self.waiting) >= self._longest_queue:
            return False
        self.waiting[waiter] = None
        return True

    def withdraw(self, waiter: Waiter) -> bool:
        """Leave the queue. False means that the waiter was handed a slot first, and now owns it."""
        return self.waiting.pop(waiter, False) is None

    def free(self) -> list[Waiter] | None:
        """Give a slot back, and return the waiters that now own one."""
        self.in_flight -= 1
        if not self.waiting:
            return None
        served = []
        while self.waiting and self.take():
            served.append(self.waiting.popitem(last=False)[0])
        return served
