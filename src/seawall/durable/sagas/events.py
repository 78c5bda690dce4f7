"""What sagas tell the event stream. No event holds a saga's input or results, which may be private."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from seawall._util.events import Event, emit
from seawall.durable.sagas._records import ENDINGS, Change

__all__ = ["SagaEnded", "SagaEvent", "SagaStepEnded", "SagaStuck", "SagasStillStuck", "SignalIgnored"]


@dataclass(frozen=True)
class SagaEvent(Event):
    saga: str

    @property
    def _log_group(self) -> Hashable:
        return self.saga


@dataclass(frozen=True)
class SagaStepEnded(SagaEvent):
    """One attempt. `outcome` is done, refused, failed, gave_up or postponed.

    A local step is done with an `error` if that came after its commit, as from a commit hook.
    """

    id: str
    step: str
    undo: bool
    outcome: str
    seconds: float
    error: str | None

    @property
    def level(self) -> int:
        if self.outcome == "done" and not self.error:
            return logging.DEBUG
        return logging.INFO if self.outcome == "refused" else logging.WARNING

    def __str__(self) -> str:
        error = f": {self.error}" if self.error else ""
        return f"saga {self.saga} {self.id}: {'undo of ' * self.undo}{self.step} {self.outcome}{error}"


@dataclass(frozen=True)
class SagaEnded(SagaEvent):
    """`state` is completed or compensated, and `seconds` counts from the start."""

    id: str
    state: str
    seconds: float
    reason: str | None

    @property
    def level(self) -> int:
        return logging.DEBUG if self.state == "completed" else logging.INFO

    def __str__(self) -> str:
        return f"saga {self.saga} {self.id} {self.state}{f': {self.reason}' if self.reason else ''}"


@dataclass(frozen=True)
class SagaStuck(SagaEvent):
    id: str
    reason: str

    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return f"saga {self.saga} {self.id} is stuck: {self.reason}. See `seawall sagas show`"


@dataclass(frozen=True)
class SagasStillStuck(SagaEvent):
    """Each worker repeats it about every ten minutes, until somebody acts."""

    count: int

    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return f"saga {self.saga}: {self.count:,} stuck. See `seawall sagas list --state stuck`"


@dataclass(frozen=True)
class SignalIgnored(SagaEvent):
    """The signal came after the saga had turned back, or the saga has no wait of that name."""

    id: str
    signal: str
    reason: str

    @property
    def level(self) -> int:
        return logging.WARNING

    def __str__(self) -> str:
        return f"saga {self.saga} {self.id} ignores the signal {self.signal}, because {self.reason}"


def announce(change: Change) -> None:
    """Call it once the change has committed."""
    saga = change.after
    if saga.state in ENDINGS and saga.ended_at is not None:
        emit(SagaEnded(saga.name, saga.id, saga.state, max(0, saga.ended_at - saga.started_at) / 1000, saga.reason))
    elif saga.state == "stuck":
        emit(SagaStuck(saga.name, saga.id, saga.reason or ""))
