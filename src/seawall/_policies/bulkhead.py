"""One slow dependency must not tie up every thread, task and connection of its caller."""

from collections import OrderedDict
from typing import Generic, Literal, TypeVar

from seawall._util import validation
from seawall._util.records import Frozen

Waiter = TypeVar("Waiter")

AUTOMATIC_FLOOR = 100
AUTOMATIC_CEILING = 1000


class Bulkhead(Frozen):
    """How many attempts may run at once (`limit`), how many may wait (`queue`), and for how long (`max_wait`)."""

    limit: int | Literal["auto"]
    queue: int
    max_wait: float | Literal["auto"]

    def __init__(
        self,
        limit: int | Literal["auto"] = "auto",
        queue: int | None = 1000,
        max_wait: validation.Duration | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(
            limit="auto" if limit == "auto" else validation.count("Bulkhead limit", limit),
            queue=0 if queue is None else validation.count("Bulkhead queue", queue, least=0),
            max_wait="auto" if max_wait == "auto" else validation.seconds("Bulkhead max_wait", max_wait),
        )

    @property
    def ceiling(self) -> int:
        """The most attempts that can ever run at once."""
        return AUTOMATIC_CEILING if self.limit == "auto" else self.limit

    def longest_wait(self, timeout: float) -> float:
        if self.queue == 0:
            return 0.0
        return timeout / 2 if self.max_wait == "auto" else self.max_wait


class Slots(Generic[Waiter]):
    """The slots in use, and those who wait for one, first in, first out.

    A freed slot is handed straight to the next waiter, so nobody waits while one is free and nobody jumps the queue.
    """

    def __init__(self, settings: Bulkhead) -> None:
        self.limit = self._floor = AUTOMATIC_FLOOR if settings.limit == "auto" else settings.limit
        self._ceiling = settings.ceiling
        self._longest_queue = settings.queue
        self.in_flight = 0
        self.waiting: OrderedDict[Waiter, None] = OrderedDict()

    def take(self) -> bool:
        if self.in_flight < self.limit:
            self.in_flight += 1
            return True
        return False

    def take_regardless(self) -> int:
        """Take a slot even if none is free, and say how far over the limit that is."""
        self.in_flight += 1
        return max(0, self.in_flight - self.limit)

    def join(self, waiter: Waiter) -> bool:
        if len(self.waiting) >= self._longest_queue:
            return False
        self.waiting[waiter] = None
        return True

    def withdraw(self, waiter: Waiter) -> bool:
        """Leave the queue. False means that the waiter was handed a slot first, and now owns it."""
        return self.waiting.pop(waiter, False) is None

    def free(self, succeeded: bool = False) -> list[Waiter] | None:
        """Give a slot back, and return the waiters that now own one."""
        if succeeded and self.in_flight * 2 >= self.limit and self.limit < self._ceiling:
            self.limit += 1
        self.in_flight -= 1
        if not self.waiting:
            return None
        served = []
        while self.waiting and self.take():
            served.append(self.waiting.popitem(last=False)[0])
        return served

    def timed_out(self) -> None:
        self.limit = max(self._floor, self.limit - 1)
