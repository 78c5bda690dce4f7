"""The rule for poison messages: those that kill the worker which handles them, say by using up its memory.

When a worker dies, nobody knows which of its messages was to blame. Each of them uses an attempt and counts a *loss*.
After two losses in a row, or a loss on its last attempt, a message is a *suspect*. A worker that meets a suspect goes
into quarantine: it lets its handlers finish, and then runs the suspect alone. Only a death in such a run makes a dead
letter, so the messages that merely ran beside the poison are spared.

The rows that may have followed a head on its lease count a loss too, but use no attempt. Each of them then needs a
lease of its own. Otherwise a poison message deep in such a run would kill a worker for every message before it.
"""

from collections.abc import Collection
from enum import Enum, auto

from seawall.durable._db.schema import ALONE
from seawall.durable._queue.consumer import Consumer, Job

WORKER_LOST = "the worker died, or lost its lease, while it had this message"


def is_suspect(consumer: Consumer, attempts: int, losses: int) -> bool:
    return losses > 1 or (losses == 1 and attempts >= consumer.retry.attempts)


def is_poison(consumer: Consumer, attempts: int, state: str) -> bool:
    """For a row whose worker has died while it was in this state. `attempts` includes the one that was lost."""
    return state == ALONE and attempts >= consumer.retry.attempts


class Admit(Enum):
    """Which messages a worker may claim for the application's code. Routes to brokers are never held back."""

    ALL = auto()  # but no suspects
    NONE = auto()
    ONE_SUSPECT = auto()


class Quarantine:
    """One worker's part in the rule."""

    def __init__(self) -> None:
        self._suspect_waits = False

    def admits(self, in_hand: Collection[Job]) -> Admit:
        """`in_hand` are the worker's unfinished jobs that run the application's code."""
        if not in_hand:
            return Admit.ONE_SUSPECT if self._suspect_waits else Admit.ALL
        return Admit.NONE if self._suspect_waits or next(iter(in_hand)).alone else Admit.ALL

    def after_cycle(self, admitted: Admit, *, saw_suspect: bool) -> None:
        self._suspect_waits = saw_suspect or (self._suspect_waits and admitted is not Admit.ONE_SUSPECT)
