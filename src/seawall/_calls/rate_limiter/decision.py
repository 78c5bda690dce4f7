"""`Decision`, a rate limiter's answer."""

from seawall._policies.rate_limit.algorithm import Answer
from seawall._policies.rate_limit.rates import SECOND, RateLimit


class Decision:
    """Truthy if the call is allowed. With several limits, the figures are those of the tightest, `limit`.

    `remaining` is the units that are left now. `degraded` means that the shared store could not be asked, so this
    process decided alone.
    """

    __slots__ = ("_reset", "_wait", "degraded", "limit", "limits", "remaining")

    def __init__(self, answer: Answer, limits: tuple[RateLimit, ...]) -> None:
        _, self._wait, self.remaining, self._reset, self.limit = answer
        self.limits = limits
        self.degraded = False

    def __bool__(self) -> bool:
        return self._wait == 0

    @property
    def allowed(self) -> bool:
        return self._wait == 0

    @property
    def retry_after(self) -> float:
        """Seconds until the same call would be allowed, if no other comes first. 0 if it was allowed."""
        return self._wait / SECOND

    @property
    def reset_after(self) -> float:
        """Seconds until the whole limit is available again."""
        return self._reset / SECOND

    def __repr__(self) -> str:
        figures = f"remaining={self.remaining}, retry_after={self.retry_after}, reset_after={self.reset_after}"
        return f"Decision(allowed={self.allowed}, {figures}, limit={self.limit!r}, degraded={self.degraded})"
