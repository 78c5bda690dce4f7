"""What the queue asks of anything that takes messages from it: a handler, a route to a broker, or a saga."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import sqlalchemy as sa

from seawall._util import validation
from seawall.durable._db.sql import Row
from seawall.durable._message import Message, check_name
from seawall.durable._queue.retries import DEFAULT_RETRY_FOR, RetryRule
from seawall.durable._queue.subscriptions import Subscription, check_subscription_name
from seawall.durable._worker.threads import Threads


class GiveUp(Exception):
    """Raise it in a handler when no retry can help: the message becomes a dead letter at once."""


class Postpone(Exception):
    """The fault is not the message's. It comes again, no sooner than `retry_after`, and no attempt is used."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class CallRefused(Postpone):
    """A call was refused without being made, as by an open circuit. It is postponed only until `retry_for` is up."""


class LeftToOthers(Postpone):
    """This worker's code cannot take the message, as in a rolling deploy. Other workers may have it at once.

    For a while, this worker claims no message that was left for the same reason. So the reason must name what it lacks.
    """


class Outage(Postpone):
    """What all the subscription's messages need is down: the store's database, or a route's broker.

    A `retry_after` holds back the whole subscription, in every worker.
    """


class LostLease(Exception):
    """Another worker has the message or has handled it, so this one must not commit."""


@dataclass(frozen=True, slots=True)
class DeliveryFailure:
    error: str
    traceback: str | None
    retry_in: float | None  # None makes a dead letter
    # The column of the row that counts it. A postponement counts in neither.
    counts_in: Literal["attempts", "retries"] | None = "attempts"
    holds_subscription: bool = False


@dataclass(eq=False, slots=True)
class Job:
    """The leased head of a key, and perhaps the rows behind it, which are delivered in order on the same lease.

    The first `done` rows are finished, and `failure` belongs to the next. The rest are given back untouched.
    """

    consumer: "Consumer"
    stored: Subscription
    token: str
    rows: list[Row]
    size: int
    claimed_at: int  # by the database's clock
    alone: bool = False
    done: int = 0
    failure: DeliveryFailure | None = None
    lost_lease: bool = False
    # For a consumer that deduplicates: the digest of each row, and what is known of their deduplication records.
    digests: Sequence[str] = ()
    recorded: Set[str] = frozenset()
    partly_committed: Set[str] = frozenset()
    # The digest of the last finished row, if its handler never used its transaction. Settling writes that record.
    unrecorded: Sequence[str] = ()
    # For any other consumer that commits: what its `lost_commits` should find in the database.
    receipt: Any = None
    # For a consumer that schedules its own retries, as a saga does: the delivery did nothing but that. It says whether
    # an attempt was used, or the work was only postponed.
    setback: Literal["failed", "postponed"] | None = None


@dataclass(frozen=True, slots=True)
class RunnerResources:
    """What one worker lends to one consumer. Work that has overrun its timeout and goes on belongs in `stuck`."""

    threads: Threads
    stuck: set[Any] = field(default_factory=set)


class Consumer:
    """With no `topics`, it gets only the rows that `rows.addressed_to` writes for it."""

    kind: ClassVar[str]
    # Whether it runs the application's code, which may kill the worker.
    handles: ClassVar[bool]
    # Whether it keeps deduplication records, by which copies of a message are dropped.
    deduplicates: ClassVar[bool] = False
    # How many messages of one key it may deliver, one after another, on one lease.
    run_length: int = 1
    # How many messages one attempt takes.
    batch: int = 1

    def __init__(
        self,
        name: str,
        topics: Sequence[str],
        *,
        attempts: int | None,
        backoff: validation.Duration,
        timeout: validation.Duration,
        concurrency: int,
        retry_for: validation.Duration = DEFAULT_RETRY_FOR,
        renamed_from: str | None = None,
    ) -> None:
        self.name = check_subscription_name(name)
        patterns = tuple(check_name("topic", topic) for topic in topics)
        former_names = () if renamed_from is None else (check_subscription_name(renamed_from, "renamed_from"),)
        if renamed_from == name:
            raise ValueError(f"renamed_from must be the name that {name!r} had before")
        self.subscription = Subscription(name, self.kind, patterns, former_names)
        self.retry = RetryRule.of(attempts, retry_for, backoff)
        self.timeout = validation.seconds("timeout", timeout)
        self.concurrency = validation.count("concurrency", concurrency)

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        """Make one attempt, within `timeout`. A handler has a runner of its own, and does without this."""
        raise NotImplementedError

    def keeps_dead_letter(self, connection: sa.Connection, message: Message, error: str) -> bool:
        """Called in the transaction that would make the dead letter. False drops the message in its place."""
        return True

    def lost_commits(self, connection: sa.Connection, jobs: Sequence[Job]) -> Iterable[Job]:
        """Of finished jobs that have a `receipt`, those whose commits a failover has lost. They are delivered again."""
        return ()

    def describe(self) -> dict[str, object]:
        """What a worker says of this consumer in the table of workers, as JSON."""
        return {"kind": self.kind, "concurrency": self.concurrency}

    async def close(self) -> None:
        """The worker has stopped."""
