"""Observe-only mode: substitutes for the attempt, the call and admission, which count and change nothing.

The breakers and limits keep their state as usual, so the counts say what they would have done.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from seawall._calls import overrides
from seawall._calls.adapter import CallAdapter, FunctionAdapter
from seawall._calls.admission import Cost, force
from seawall._calls.attempt import Attempt
from seawall._calls.call import Call
from seawall._calls.classify.verdicts import Verdict
from seawall._calls.errors import BulkheadFull, CircuitOpen, RateLimited
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._calls.state import DependencyState
from seawall._util.pauses import Pause

# An observed attempt is never cut short, but adapters need some finite time to hand to their clients.
_ATTEMPT_SECONDS = 86_400.0

# For each obstacle that admission reports: what would have been done about it, and why.
_WOULD_HAVE = {
    "outage": ("refuse", CircuitOpen.reason),
    "recovery": ("delay", CircuitOpen.reason),
    "queue_full": ("refuse", BulkheadFull.reason),
    "limit": ("delay", BulkheadFull.reason),
}


class ObservedCall(Call):
    def _retry(self, wait: float) -> Iterator[Pause]:
        self._state.would("retry", self._verdict.outcome)
        self.is_over = True
        return iter(())

    def _annotate(self) -> None:
        self._annotate_silently()


class ObservedAttempt(Attempt):
    __slots__ = ()

    call_type = ObservedCall

    def start_quickly(self) -> bool:
        with self.state.lock:
            self.state.calls += self.owner is None
        return False

    def _note_swallowed_failure(self) -> None:
        pass

    def _report_lateness(self, seconds: float, *, timed_out: bool, overran: bool) -> None:
        if seconds > self.allowed > 0:
            self.state.would("cut_short", "deadline" if self.is_short else "timeout")


class ObservedFunctionAdapter(FunctionAdapter):
    def judge_result(self, result: object) -> Verdict:
        """A plain function may return an awaitable, as it could without Seawall."""
        return CallAdapter.judge_result(self, result)


class _RateLimitLook(NamedTuple):
    state: DependencyState
    limiter: RateLimiter
    cost: Cost

    def block(self) -> None:
        with self._counting_errors():
            self._note(self.limiter.hit(self.state.settings.name, cost=self.cost()))

    async def wait(self) -> None:
        with self._counting_errors():
            self._note(await self.limiter.ahit(self.state.settings.name, cost=self.cost()))

    def _note(self, allowed: object) -> None:
        if not allowed:
            self.state.would("delay", RateLimited.reason)

    @contextmanager
    def _counting_errors(self) -> Iterator[None]:
        """A `cost=` that fails, or that no limit could ever pass, would have kept the call from being made."""
        try:
            yield
        except Exception:
            self.state.would("refuse", RateLimited.reason)


def admit_observed(attempt: Attempt, cost: Cost, is_async: bool) -> Iterator[Pause]:
    """Start at once, and only count what would have been in the way."""
    state = attempt.state
    attempt.call.is_async = is_async
    if attempt.owner is None:
        if state.limiter is not None:
            yield _RateLimitLook(state, state.limiter, cost)
        obstacle = force(attempt)
        forced = overrides.in_force(state.settings.name, "breaker")
        if attempt.allowed <= 0:
            state.would("refuse", "deadline")
        elif forced is not None and forced.action == "open":
            state.would("refuse", CircuitOpen.reason)
        elif obstacle is not None:
            state.would(*_WOULD_HAVE[obstacle])
    attempt.run(_ATTEMPT_SECONDS)
