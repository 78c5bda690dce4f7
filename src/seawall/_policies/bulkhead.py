"""The settings of the bulkhead, which keeps one slow dependency from tying up every thread, task and connection.

Its state machines are in `admission/limits.py` and `admission/queue.py`.
"""

from dataclasses import dataclass
from typing import Literal

from seawall._util import validation

# The automatic limit of an endpoint starts at the floor. No automatic limit is ever above the ceiling.
AUTOMATIC_FLOOR = 100
AUTOMATIC_CEILING = 1000
# How many calls may wait: under the automatic limit, which lets a whole batch queue, and under a fixed one.
AUTOMATIC_QUEUE = 100_000
_QUEUE_FOR_A_FIXED_LIMIT = 1000


@dataclass(frozen=True, init=False)
class Bulkhead:
    """How many attempts may run at once (`limit`), how many may wait (`queue`), and for how long (`max_wait`)."""

    limit: int | Literal["auto"]
    queue: int | Literal["auto"]
    max_wait: float | Literal["auto"]

    def __init__(
        self,
        limit: int | Literal["auto"] = "auto",
        queue: int | Literal["auto"] | None = "auto",
        max_wait: validation.Duration | Literal["auto"] = "auto",
    ) -> None:
        validation.set_fields(
            self,
            limit="auto" if limit == "auto" else validation.count("Bulkhead limit", limit),
            queue="auto"
            if queue == "auto"
            else validation.count("Bulkhead queue", 0 if queue is None else queue, least=0),
            max_wait="auto" if max_wait == "auto" else validation.seconds("Bulkhead max_wait", max_wait),
        )

    @property
    def _ceiling(self) -> int:
        """The most attempts that can ever run at once."""
        return AUTOMATIC_CEILING if self.limit == "auto" else self.limit

    @property
    def _longest_queue(self) -> int:
        if self.queue != "auto":
            return self.queue
        return AUTOMATIC_QUEUE if self.limit == "auto" else _QUEUE_FOR_A_FIXED_LIMIT

    def _longest_wait(self, timeout: float) -> float:
        """The wait for a slot under a fixed limit, and for a call that must not wait long."""
        if self.queue == 0:
            return 0.0
        return timeout / 2 if self.max_wait == "auto" else self.max_wait
