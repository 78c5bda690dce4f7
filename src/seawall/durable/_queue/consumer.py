"""What the queue asks of anything that takes messages from it: a handler, a route to a broker, or another kind."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util import validation
from seawall.durable._db.sql import Row
from seawall.durable._message import Message, check_name
from seawall.durable._queue.subscriptions import Subscription, check_subscription_name
from seawall.durable._worker.threads import Threads

_LONGEST_BACKOFF = 300


class GiveUp(Exception):
    """Raise it in a handler when no retry can help: the message becomes a dead letter at once."""


class Postpone(Exception):
    """The fault is not the message's. It comes again, no sooner than `retry_after`, and no attempt is used."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class LostLease(Exception):
    """Another worker has the message, so this one must not commit."""


@dataclass(frozen=True, slots=True)
class Failure:
    error: str
    traceback: str | None
    retry_in: float | None  # None makes a dead letter
    uses_attempt: bool = True


@dataclass(eq=False, slots=True)
class Job:
    """The leased head of a lane, and perhaps rows behind it. The first `done` rows are finished."""

    consumer: "Consumer"
    stored: Subscription
    token: str
    rows: list[Row]
    size: int
    alone: bool = False
    handled_before: bool = False
    done: int = 0
    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class RunnerResources:
    """What one worker lends to one consumer. Work that has overrun its timeout and goes on belongs in `stuck`."""

    threads: Threads
    stuck: set[asyncio.Future[Any]]


class Consumer(ABC):
    """With no `topics`, it gets only the rows that `rows.addressed_to` writes for it."""

    kind: ClassVar[str]
    # Whether it runs the application's code, which is deduplicated and may kill the worker.
    handles: ClassVar[bool]
    # How many messages of one key it may deliver, one after another, on one lease.
    run_length: ClassVar[int] = 1

    def __init__(
        self,
        name: str,
        topics: Sequence[str],
        *,
        attempts: int,
        backoff: validation.Duration,
        timeout: validation.Duration,
        concurrency: int,
    ) -> None:
        self.name = check_subscription_name(name)
        self.subscription = Subscription(name, self.kind, tuple(check_name("topic", topic) for topic in topics))
        base = validation.seconds("backoff", backoff)
        self.retry = Retry(validation.count("attempts", attempts), base, max(base, _LONGEST_BACKOFF))
        self.timeout = validation.seconds("timeout", timeout)
        self.concurrency = validation.count("concurrency", concurrency)

    @abstractmethod
    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        """Make one attempt, within `timeout`. Any exception but `Postpone` and `LostLease` uses it up."""

    def keeps_dead_letter(self, connection: sa.Connection, message: Message, error: str) -> bool:
        """Called in the transaction that would make the dead letter. False drops the message in its place."""
        return True

    async def close(self) -> None:  # noqa: B027 - most have nothing to close
        """The worker has stopped."""
