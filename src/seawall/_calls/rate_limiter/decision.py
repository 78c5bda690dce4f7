"""A rate limiter's answer."""

from seawall._policies.rate_limit.algorithm import Answer
from seawall._policies.rate_limit.rates import SECOND, RateLimit


class Decision:
    """Truthy if the call is allowed. With several limits, the figures are those of the tightest, `limit`."""

    # No `__init__` and no `__bool__`: the two calls would be a third of the cost of allowing a request.
    __slots__ = ("_answer", "degraded", "limits")

    _answer: Answer
    limits: tuple[RateLimit, ...]
    degraded: bool  # the shared store could not be asked, so this process decided alone

    @property
    def allowed(self) -> bool:
        return bool(self)

    @property
    def retry_after(self) -> float:
        """Seconds until the same call would be allowed, if no other comes first. 0 if it was allowed."""
        return self._answer[1] / SECOND

    @property
    def remaining(self) -> int:
        """The units that are left now."""
        return self._answer[2]

    @property
    def reset_after(self) -> float:
        """Seconds until the whole limit is available again."""
        return self._answer[3] / SECOND

    @property
    def limit(self) -> RateLimit:
        return self._answer[4]

    def __repr__(self) -> str:
        figures = f"remaining={self.remaining}, retry_after={self.retry_after}, reset_after={self.reset_after}"
        return f"Decision(allowed={self.allowed}, {figures}, limit={self.limit!r}, degraded={self.degraded})"


class _Refusal(Decision):
    __slots__ = ()

    def __bool__(self) -> bool:
        return False


def decision_from(answer: Answer, limits: tuple[RateLimit, ...]) -> Decision:
    decision = _Refusal() if answer[1] else Decision()
    decision._answer, decision.limits, decision.degraded = answer, limits, False
    return decision
