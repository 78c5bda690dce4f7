"""The order in which a runner attempts the messages of some jobs. It does no I/O, so threads and tasks share it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from seawall.durable._queue.consumer import Job

# A job, and the index of one of its rows.
Item = tuple[Job, int]


@dataclass(eq=False, slots=True)
class Attempt:
    """One call of a consumer. `continues` says that later messages of its keys are to follow on the same lease."""

    delivery: "Delivery"
    items: list[Item]
    continues: bool
    is_part_of_a_failed_batch: bool = False


class Delivery:
    """One job's rows, one at a time, or the rows of several jobs as one batch.

    A batch that fails is split in half, again and again, until the bad message stands alone. Once a message has
    failed, the later ones of its key are left out.
    """

    __slots__ = ("_ends", "_items", "_next", "_size", "_stopped", "began", "jobs")

    def __init__(self, jobs: list[Job], batch: int) -> None:
        self.jobs, self._size = jobs, batch
        self.began: float | None = None
        self._items = [(job, index) for job in jobs for index in range(len(job.rows))]
        self._next = 0
        self._ends: list[int] = []  # of the parts that a failed batch was split into, the nearest last
        self._stopped = False

    @property
    def is_over(self) -> bool:
        return self._stopped or self._next >= len(self._items)

    def next_attempt(self) -> Attempt | None:
        while not self.is_over:
            end = self._end()
            if items := [item for item in self._items[self._next : end] if item[0].failure is None]:
                continues = end < len(self._items) and self._items[end][0] is items[-1][0]
                return Attempt(self, items, continues, bool(self._ends))
            self.advance()
        return None

    def succeeded(self, attempt: Attempt) -> None:
        for job, _ in attempt.items:
            job.done += 1
        self.advance()

    def split(self, attempt: Attempt) -> None:
        self._ends += [self._end(), self._items.index(attempt.items[len(attempt.items) // 2], self._next)]

    def advance(self) -> None:
        self._next = self._end()
        while self._ends and self._ends[-1] <= self._next:
            self._ends.pop()

    def stop(self) -> None:
        """The rows that are not done go back to the queue."""
        self._stopped = True

    def _end(self) -> int:
        return self._ends[-1] if self._ends else min(self._next + self._size, len(self._items))


def deliveries_of(jobs: Sequence[Job], batch: int) -> Iterator[Delivery]:
    """Put as many jobs together as fit in a batch."""
    together: list[Job] = []
    rows = 0
    for job in jobs:
        if together and rows + len(job.rows) > batch:
            yield Delivery(together, batch)
            together, rows = [], 0
        together.append(job)
        rows += len(job.rows)
    if together:
        yield Delivery(together, batch)
