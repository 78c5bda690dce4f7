"""What the durable queue tells the event stream. No event holds a message's data or key, which may be private."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from seawall._util.events import Event

__all__ = [
    "DeadLettered",
    "Delivered",
    "DeliveryFailed",
    "DeliveryPostponed",
    "DuplicateDropped",
    "LeaseLost",
    "MessageEvent",
    "WorkerFailed",
    "WorkerTrouble",
]


@dataclass(frozen=True)
class MessageEvent(Event):
    subscription: str
    topic: str
    id: str

    @property
    def _log_group(self) -> Hashable:
        return self.subscription

    @property
    def _about(self) -> str:
        return f"{self.subscription}: message {self.id} ({self.topic})"


@dataclass(frozen=True)
class Delivered(MessageEvent):
    """A handler committed, or a broker confirmed. It is emitted only while somebody subscribes to events."""

    seconds: float

    @property
    def level(self) -> int:
        return logging.DEBUG

    def __str__(self) -> str:
        return f"{self._about} was delivered in {self.seconds * 1000:.0f} ms"


@dataclass(frozen=True)
class DuplicateDropped(MessageEvent):
    @property
    def level(self) -> int:
        return logging.DEBUG

    def __str__(self) -> str:
        return f"{self._about} had been handled before"


@dataclass(frozen=True)
class DeliveryFailed(MessageEvent):
    attempt: int
    error: str
    retry_in: float

    def __str__(self) -> str:
        return f"{self._about} failed attempt {self.attempt}, next in {self.retry_in:.1f} s: {self.error}"


@dataclass(frozen=True)
class DeliveryPostponed(MessageEvent):
    """The fault is not the message's, so no attempt was used."""

    error: str
    retry_in: float

    def __str__(self) -> str:
        return f"{self._about} waits {self.retry_in:.1f} s, with no attempt used: {self.error}"


@dataclass(frozen=True)
class LeaseLost(MessageEvent):
    def __str__(self) -> str:
        return f"{self._about} outlasted this worker's lease, and another worker has it"


@dataclass(frozen=True)
class DeadLettered(Event):
    subscription: str
    topic: str
    error: str
    count: int = 1

    @property
    def level(self) -> int:
        return logging.ERROR

    @property
    def _log_group(self) -> Hashable:
        return self.subscription

    def __str__(self) -> str:
        return (
            f"{self.subscription}: {self.count} dead letter{'s' * (self.count > 1)} on {self.topic}: {self.error}. "
            "See `seawall dead-letters list`"
        )


@dataclass(frozen=True)
class WorkerTrouble(Event):
    """A part of the worker cannot reach the database or a broker, and keeps trying. Or `drain()` has given up."""

    part: str
    error: str

    @property
    def _log_group(self) -> Hashable:
        return self.part

    def __str__(self) -> str:
        return f"worker: {self.part} failed: {self.error}"


@dataclass(frozen=True)
class WorkerFailed(Event):
    error: str

    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return f"worker: it cannot go on, and has stopped: {self.error}"
