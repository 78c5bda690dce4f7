"""What the application has declared on a store, which is all that a worker needs to know of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from seawall.durable._db.database import Database
from seawall.durable._queue import subscriptions
from seawall.durable._queue.consumer import Consumer
from seawall.durable._queue.rows import digest
from seawall.durable._queue.subscriptions import Subscription
from seawall.durable._worker.threads import Threads
from seawall.durable._worker.waking import Wakers
from seawall.durable.brokers._contract import Source

# Many times what it takes. A rename that ran out of time would do so at every try, and hold up all workers each time.
_SECONDS_TO_MOVE_A_ROW = 0.002


@dataclass(frozen=True)
class Listener:
    broker: Source
    topics: tuple[str, ...]
    group: str

    @property
    def turn(self) -> str:
        """The name of its lease, and of its stored topics."""
        return f"listen:{self.group[:80]}:{digest(type(self.broker).__name__, self.group)[:8]}"


@dataclass(eq=False)
class ConsumerRegistry:
    database: Database
    consumers: dict[str, Consumer] = field(default_factory=dict)
    listeners: list[Listener] = field(default_factory=list)
    wakers: Wakers = field(default_factory=Wakers)
    # Each worker calls these in a thread, about every ten minutes.
    maintenance_tasks: list[Callable[[], object]] = field(default_factory=list)

    def add(self, consumer: Consumer) -> None:
        taken = {name for each in self.consumers.values() for name in (each.name, *each.subscription.former_names)}
        for name in taken.intersection((consumer.name, *consumer.subscription.former_names)):
            raise ValueError(f"the name {name!r} is taken: give another name=, or one call a list of topics")
        self.consumers[consumer.name] = consumer


class HasRegistry(Protocol):
    """A `Store`."""

    _registry: ConsumerRegistry


async def save_subscriptions(database: Database, threads: Threads, wanted: Sequence[Subscription]) -> None:
    """Usually they are stored already, and then the other workers are not held up."""
    if not await database.call(threads, "read", partial(subscriptions.are_saved, wanted=wanted)):
        rows = await database.call(threads, "read", partial(subscriptions.rows_to_move, wanted=wanted))
        await database.call(threads, "write", partial(subscriptions.save, wanted=wanted), rows * _SECONDS_TO_MOVE_A_ROW)
