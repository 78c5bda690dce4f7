"""What the executors need to know of the thing that they call. An adapter subclasses this to speak for its client."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from seawall._calls.classify.retry_info import retry_info_of
from seawall._calls.classify.verdicts import Outcome, Verdict
from seawall._calls.errors import SeawallError
from seawall._calls.state import DependencyLike

# What a function takes from the rate limit: a number, or a function of its arguments.
CostSetting = float | Callable[..., float]


class CallAdapter:
    """`target` names what is called, for logs: it must hold no secret."""

    # The user said that this must not run twice, so no call around it is retried either once it has run.
    runs_once = False
    # Its attempts run on the dependency's threads.
    is_threaded = False
    # Its attempt goes ahead whatever the breakers, the limits and the deadline say, as a commit must.
    is_never_refused = False
    # It may hold locks that other attempts are waiting for, so it is not held back for recovery or by throttling.
    holds_locks = False
    # Two runs of its function may race. The second gets `for_hedge()` as its adapter.
    can_hedge = False
    # For a client that talks to many hosts: the one that this call goes to.
    host = ""

    def __init__(self, dependency: DependencyLike, *, target: str, idempotent: bool) -> None:
        self.dependency = dependency
        self.target = target
        # Calls with the same endpoint share a breaker and a limit. It is never shown, so it may hold a path.
        self.endpoint = target
        self.idempotent = idempotent
        # Once such a call has been sent, the deadline of the request that made it refuses and cuts nothing more.
        self.has_effect = not idempotent
        # Results of these types are successes without asking `judge_result`. A subclass that judges must empty this.
        self.plain_types = dependency._classifier.plain_types

    @property
    def endpoint_name(self) -> str:
        """What logs and `stats()` call the endpoint."""
        return self.target

    @property
    def is_write(self) -> bool:
        """Whether two runs of a function around this call would each have an effect."""
        return not self.idempotent

    def for_hedge(self) -> "CallAdapter":
        return self

    def discard(self, result: Any) -> None:
        """Free what a result holds, when the other run of a hedged attempt has won."""

    def cost(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """What an attempt with these arguments takes from the dependency's rate limit."""
        return 1

    def judge_result(self, result: object) -> Verdict:
        return self.dependency._classifier.judge_result(result)

    def judge_error(self, error: Exception) -> Verdict:
        return self.dependency._classifier.judge_error(error)

    def why_unsafe(self, result_or_error: object, verdict: Verdict) -> str | None:
        """Why the attempt that ended with this result or error must not be made again, or None if it may.

        A refused connection is not enough here: a function may have done other things before it.
        """
        if not self.idempotent:
            return "the call is not idempotent"
        if getattr(result_or_error, "is_closed", True) is False:
            return "its response is still open"
        return None

    def prepare_retry(self) -> None:
        """Another attempt will follow, so put back whatever the last one used up."""

    def own_error(self, error: SeawallError) -> Exception:
        """The error to raise for one of ours, so that an adapter can make it its client's too."""
        return error

    def connection_error(self, error: ConnectionError) -> Exception:
        """The error that the client would raise for this one, for scripted faults."""
        return error


class FunctionAdapter(CallAdapter):
    """For a user's function, of which we see only the end. `thread` is None for an async one."""

    def __init__(
        self,
        dependency: DependencyLike,
        *,
        target: str,
        endpoint: str,
        idempotent: bool,
        thread: bool | None,
        cost: CostSetting,
    ) -> None:
        super().__init__(dependency, target=target, idempotent=idempotent)
        self.endpoint = endpoint
        self.runs_once = not idempotent
        self.is_threaded, self._thread = bool(thread), thread
        self.can_hedge = idempotent and not thread
        self._cost = cost if callable(cost) else _whole_cost(cost)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends this with a protected function. The types that it has seen so far stay behind."""
        names = "target", "endpoint", "idempotent"
        remake = partial(
            type(self), thread=self._thread, cost=self._cost, **{name: getattr(self, name) for name in names}
        )
        return remake, (self.dependency,)

    def cost(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return _whole_cost(self._cost(*args, **kwargs)) if callable(self._cost) else self._cost

    def judge_result(self, result: object) -> Verdict:
        verdict = super().judge_result(result)
        if self._thread is not None and inspect.isawaitable(result):
            raise TypeError(
                f"{self.dependency.name}: {self.target} returned an awaitable, whose work would run unprotected. "
                "Protect an `async def` that awaits it, or use acall()"
            )
        return verdict

    def judge_error(self, error: Exception) -> Verdict:
        """A function that has run may have had an effect before it failed, whatever its error says."""
        verdict, info = super().judge_error(error), retry_info_of(error)
        if verdict.outcome is Outcome.IGNORED and info is None:
            self.dependency._classifier.count_if_unknown(error)
        return verdict._replace(unsent=info is not None and info.never_ran)


def _whole_cost(cost: object) -> int:
    """An estimate such as `len(text) / 4` is rounded up, and every attempt costs at least 1."""
    if isinstance(cost, bool) or not isinstance(cost, int | float):
        raise TypeError(f"cost must be a number, or a function that returns one, not {cost!r}")
    if not 0 <= cost < math.inf:
        raise ValueError(f"cost must be finite and at least 0, not {cost!r}")
    return max(1, math.ceil(cost))
