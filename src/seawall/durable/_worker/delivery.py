"""The order in which a runner attempts the messages of some jobs. It does no I/O, so threads and tasks share it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from seawall.durable._queue.consumer import Job

# A job, and the index of one of its rows.
Item = tuple[Job, int]


@dataclass(eq=False, slots=True)
class DeliveryAttempt:
    """One call of a consumer. `continues` says that a later message of its key is to follow on the same lease."""

    delivery: "Delivery"
    items: Sequence[Item]
    continues: bool
    is_part_of_a_failed_batch: bool = False


class Delivery:
    """One job's rows, one at a time, until one fails."""

    __slots__ = ("began", "handled", "is_over", "jobs")

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.began: float | None = None
        # Setting it stops the delivery. The rows that are not done then go back to the queue.
        self.is_over = False
        # In a batch that was split, the digests of the messages that its earlier parts have finished.
        self.handled: Set[str] = frozenset()

    def next_attempt(self) -> DeliveryAttempt:
        job = self.jobs[0]
        return DeliveryAttempt(self, ((job, job.done),), job.done + 1 < len(job.rows))

    def succeeded(self, attempt: DeliveryAttempt) -> None:
        self.jobs[0].done += 1
        if not attempt.continues:
            self.is_over = True

    def failed(self, attempt: DeliveryAttempt) -> None:
        """If the attempt was for one message, that message's job has been given its failure."""
        self.is_over = True


class BatchDelivery(Delivery):
    """The rows of several jobs in one attempt.

    A batch that fails is split in half, again and again, until the bad message stands alone. Once a message has
    failed, the later ones of its key are left out.
    """

    __slots__ = ("_parts", "_was_split")

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__(jobs)
        self._parts = [[(job, index) for job in jobs for index in range(len(job.rows))]]  # the next is the last
        self._was_split = False

    def next_attempt(self) -> DeliveryAttempt:
        items = self._parts[-1]
        job, index = items[-1]
        return DeliveryAttempt(self, items, index + 1 < len(job.rows), self._was_split)

    def succeeded(self, attempt: DeliveryAttempt) -> None:
        for job, _ in attempt.items:
            job.done += 1
        self._go_on_with(self._parts[:-1])
        if not self.is_over:
            self.handled |= {job.digests[index] for job, index in attempt.items}

    def failed(self, attempt: DeliveryAttempt) -> None:
        items, middle = self._parts[-1], len(attempt.items) // 2
        self._was_split = True
        self._go_on_with([*self._parts[:-1], items[middle:], items[:middle]])

    def _go_on_with(self, parts: list[list[Item]]) -> None:
        self._parts = [left for part in parts if (left := [item for item in part if item[0].failure is None])]
        if not self._parts:
            self.is_over = True


def deliveries_of(jobs: Sequence[Job], batch: int) -> list[Delivery]:
    """Put as many jobs together as fit in a batch."""
    if batch == 1:
        return [Delivery((job,)) for job in jobs]
    groups: list[list[Job]] = []
    room = 0
    for job in jobs:
        if len(job.rows) > room:
            groups.append([])
            room = batch
        groups[-1].append(job)
        room -= len(job.rows)
    return [BatchDelivery(group) for group in groups]
