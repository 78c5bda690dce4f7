"""`Retry`: the settings for retries, and the backoff between attempts.

The backoff grows and is random, so that callers that failed together do not all come back together.
"""

from dataclasses import dataclass
from typing import Literal

from seawall._util import validation

Jitter = Literal["full", "additive"] | None

# Callers that were told the same Retry-After are spread over this share of it.
_RETRY_AFTER_SPREAD = 0.1
# The automatic total timeout has room for a `Retry-After: 1` before each retry.
_ROOM_FOR_RETRY_AFTER = 1.25
_MOST_DOUBLINGS = 64
_AUTOMATIC_BUDGET = 0.1


@dataclass(frozen=True, init=False)
class Retry:
    """How often to try, and how long to wait in between. `attempts` includes the first.

    The wait doubles from `base` up to `cap`. Full jitter waits a random part of that; additive jitter waits all of it
    and up to `base` more. `budget` is the share of calls that may be retried, and `None` lifts it. The automatic
    budget is a tenth, and more for as long as most attempts succeed.
    """

    attempts: int
    base: float
    cap: float
    jitter: Jitter
    budget: float | Literal["auto"] | None

    def __init__(
        self,
        attempts: int = 3,
        base: validation.Duration = 0.1,
        cap: validation.Duration = 5.0,
        jitter: Jitter = "full",
        budget: float | Literal["auto"] | None = "auto",
    ) -> None:
        validation.one_of("Retry jitter", jitter, ("full", "additive", None))
        validation.set_fields(
            self,
            attempts=validation.count("Retry attempts", attempts),
            base=validation.seconds("Retry base", base),
            cap=validation.seconds("Retry cap", cap),
            jitter=jitter,
            budget=budget if budget in ("auto", None) else validation.share("Retry budget", budget),
        )

    @property
    def _budget_share(self) -> float | None:
        """The tokens that each call earns."""
        return _AUTOMATIC_BUDGET if self.budget == "auto" else self.budget

    def backoff(self, failed_attempts: int, draw: float, retry_after: float | None = None) -> float:
        """Seconds to wait after that many failures. `draw` is random, from 0 to 1."""
        wait = min(self.cap, self.base * 2.0 ** min(failed_attempts - 1, _MOST_DOUBLINGS))
        if self.jitter == "full":
            wait *= draw
        elif self.jitter == "additive":
            wait += self.base * draw
        return wait if retry_after is None else max(wait, retry_after * (1 + _RETRY_AFTER_SPREAD * draw))

    def _room_for_waits(self) -> float:
        """Seconds that hold the longest backoff before every retry."""
        retries = self.attempts - 1
        waits = [max(self.backoff(n + 1, 1.0), _ROOM_FOR_RETRY_AFTER) for n in range(min(retries, _MOST_DOUBLINGS))]
        return sum(waits) + max(waits, default=0.0) * (retries - len(waits))
