"""What an attempt brings to admission (`Ticket`), and what it reports when it has ended (`AttemptResult`)."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple


class TicketStatus(Enum):
    MOVING = auto()  # in no queue: it has passed every domain that it has tried so far
    QUEUED = auto()
    REFUSED = auto()


class TicketRefusal(NamedTuple):
    cause: Literal["breaker", "queue_full", "waited"]
    # For "breaker", the time until the next probe. Otherwise, how long the ticket has waited.
    seconds: float
    limit: int = 0


@dataclass(slots=True, eq=False)
class Ticket:
    # The time that the attempt would have if it started now, and the time that its whole call has left.
    allowed: float
    seconds_left: float = 0.0
    call_began: float = 0.0
    # When the caller wants the call to end. It is infinite if only the automatic total timeout bounds the call, and
    # the call may then queue for longer than `seconds_left`, as a batch must.
    deadline: float = math.inf
    # False for a call that would rather fail than wait for the dependency to recover.
    may_wait: bool = False
    # True if it must not be held back. It is not throttled, and where it would wait for recovery it is a probe.
    skips_waits: bool = False
    # True if the call would be retried should this attempt fail, so that it loses little by being a probe.
    can_retry: bool = False
    # True while an override holds the breaker closed.
    ignores_breakers: bool = False
    # Even without `may_wait`, it may wait for a dependency that has gone away suddenly, until the outage is this old.
    brief_wait: float = 0.0

    status: TicketStatus = TicketStatus.MOVING
    refusal: TicketRefusal | None = None
    # How many domains of its route it holds a slot in.
    held: int = 0
    # Whether its result has been recorded. A stream or a thread can hold the slots for longer.
    has_ended: bool = False
    # False if it went ahead although a breaker was open. The breakers then take no notice of its result.
    counts: bool = True
    # When it first joined a queue, when it must leave the one that it is in, and when it will next look by itself.
    queued_at: float | None = None
    waits_until: float = math.inf
    wakes_at: float = math.inf
    waited_for_recovery: bool = False
    # Whatever the caller needs in order to wake this ticket's thread or task. It is handed back once.
    waker: object = None


class Signal(Enum):
    """What the end of an attempt says about the dependency."""

    SUCCESS = auto()
    NONE = auto()  # a bug, a cancellation, a lost race between two transactions
    REJECTED = auto()  # a 4xx: the request was wrong, but the dependency is up
    ERROR = auto()  # a 500, which is often the doing of one request
    UNAVAILABLE = auto()  # a 502 or a 503
    THROTTLED = auto()  # a 429
    UNREACHABLE = auto()
    TIMEOUT = auto()


class AttemptResult(NamedTuple):
    signal: Signal
    started: float
    ended: float
    allowed: float
    # The attempt's place among all those of its dependency, in the order in which they started.
    number: int = 0
    # It timed out only because its caller's deadline left it less than the full timeout.
    cut_short: bool = False
    retry_after: float = 0.0
    # Random, from 0 to 1.
    draw: float = 1.0

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @property
    def is_answer(self) -> bool:
        return self.signal is Signal.SUCCESS or self.signal is Signal.REJECTED

    @property
    def asks_to_slow_down(self) -> bool:
        """A 503 with a Retry-After says the same as a 429."""
        return self.signal is Signal.THROTTLED or (self.signal is Signal.UNAVAILABLE and self.retry_after > 0)
