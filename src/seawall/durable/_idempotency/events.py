"""What idempotency keys tell the event stream. No event holds a key, a caller or a path, which may be private."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from seawall._util.events import Event


@dataclass(frozen=True)
class KeyAnswered(Event):
    """The handler did not run. `reason` is "replayed", or that of the refusal."""

    reason: str
    status: int

    @property
    def level(self) -> int:
        return logging.DEBUG if self.reason == "replayed" else logging.INFO

    @property
    def _log_group(self) -> Hashable:
        return self.reason

    def __str__(self) -> str:
        return f"idempotency: answered {self.status}, {self.reason}"


@dataclass(frozen=True)
class ResponseNotKept(Event):
    status: int

    def __str__(self) -> str:
        return f"idempotency: a {self.status} response broke off or is too large to store; a repeat gets 500"


@dataclass(frozen=True)
class KeyOverrun(Event):
    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return (
            "idempotency: a handler succeeded after its key was undone or taken over, so its effect may be one too "
            "many. Complete the key in the handler's transaction to have that refused"
        )


@dataclass(frozen=True)
class KeyTrouble(Event):
    doing: str
    error: str

    @property
    def _log_group(self) -> Hashable:
        return self.doing

    def __str__(self) -> str:
        return f"idempotency: {self.doing} failed: {self.error}"
