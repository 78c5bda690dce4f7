"""Ties a handler's transaction to its messages: it commits with their deduplication records, and under their leases."""

import re

from seawall.durable._db.sql import Dialect, Write
from seawall.durable._queue import inbox
from seawall.durable._queue.consumer import Job, LostLease
from seawall.durable._queue.rows import seq_of
from seawall.durable._worker.delivery import DeliveryAttempt

_COMES_FIRST = re.compile(r"\s*(set\s+transaction|lock\s+table)\s", re.IGNORECASE)


class Fence:
    """`jobs` has the digest of each message that the handler is given, with the job that it belongs to."""

    __slots__ = ("_dialect", "attempt", "has_begun", "is_recorded", "jobs")

    def __init__(self, dialect: Dialect, attempt: DeliveryAttempt) -> None:
        self._dialect, self.attempt = dialect, attempt
        self.jobs: dict[str, Job] = {}
        self.has_begun = self.is_recorded = False

    @property
    def can_be_left_to_settling(self) -> bool:
        """Whether the records may be written later, with others, if the handler has not used its transaction.

        Not if the key's next message is about to start. After a crash, this one would then run again after that one.
        """
        return not self.attempt.continues

    def beginning(self, limit: float) -> Write:
        """The transaction's first statement. Its row count is 0 if an earlier run of it still stands."""
        return inbox.beginning(self._dialect, [(digest, job.token) for digest, job in self.jobs.items()], limit)

    def completion(self) -> Write:
        """The transaction's last statement. Give its row count to `check`."""
        messages = [(digest, job.token, seq_of(job.rows[0])) for digest, job in sorted(self.jobs.items())]
        return inbox.completion(self._dialect, self.attempt.items[0][0].stored.first_name, messages)

    def check(self, row_count: int) -> None:
        if row_count != len(self.jobs):
            raise LostLease

    def note_success(self) -> None:
        for digest, job in self.jobs.items():
            if self.is_recorded:
                job.recorded = {*job.recorded, digest}
            else:
                job.unrecorded = (*job.unrecorded, digest)


def must_come_first(sql: str) -> bool:
    """PostgreSQL wants such a statement before a transaction's first query, so the fence begins after it."""
    return bool(_COMES_FIRST.match(sql))
