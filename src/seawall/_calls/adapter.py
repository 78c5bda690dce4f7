"""What the executors need to know of the thing that they call. An adapter subclasses this to speak for its client."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, Any

from seawall._calls.classify.classifier import causes
from seawall._calls.classify.retry_info import retry_info_of, tells_the_whole_story
from seawall._calls.classify.verdicts import Verdict
from seawall._calls.errors import Rejected, SeawallError

if TYPE_CHECKING:
    from seawall._calls.dependency import Dependency


class CallAdapter:
    """`target` names what is called, for logs: it must hold no secret."""

    # The user said that this must not run twice, so no call around it is retried either once it has run.
    runs_once = False
    # Its attempts run on the dependency's threads.
    is_threaded = False

    def __init__(self, dependency: "Dependency", *, target: str, idempotent: bool) -> None:
        self.dependency = dependency
        self.target = target
        self.idempotent = idempotent
        # Results of these types are successes without asking `judge_result`. A subclass that judges must empty this.
        self.plain_types = dependency._classifier.plain_types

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

    def own_error(self, error: SeawallError) -> Exception:
        """The error to raise for one of ours, so that an adapter can make it its client's too."""
        return error

    def connection_error(self, error: ConnectionError) -> Exception:
        """The error that the client would raise for this one, for scripted faults."""
        return error


class FunctionAdapter(CallAdapter):
    """For a user's function, of which we see only the end. `thread` is None for an async one."""

    def __init__(self, dependency: "Dependency", *, target: str, idempotent: bool, thread: bool | None) -> None:
        super().__init__(dependency, target=target, idempotent=idempotent)
        self.runs_once = not idempotent
        self.is_threaded, self._thread = bool(thread), thread

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends this with a protected function. The types that it has seen so far stay behind."""
        remake = partial(FunctionAdapter, target=self.target, idempotent=self.idempotent, thread=self._thread)
        return remake, (self.dependency,)

    def judge_result(self, result: object) -> Verdict:
        verdict = super().judge_result(result)
        if self._thread is not None and inspect.isawaitable(result) and not self.dependency.settings.observe_only:
            raise TypeError(
                f"{self.dependency.name}: {self.target} returned an awaitable, whose work would run unprotected. "
                "Protect an `async def` that awaits it, or use acall()"
            )
        return verdict

    def judge_error(self, error: Exception) -> Verdict:
        verdict = super().judge_error(error)
        return verdict._replace(unsent=False) if verdict.unsent and not self._is_about_our_request(error) else verdict

    def _is_about_our_request(self, error: Exception) -> bool:
        """That another dependency was not reached says nothing of this one."""
        for link in causes(error):
            if (info := retry_info_of(link)) is not None:
                return info.by == id(self.dependency._state) and not info.reached
            if isinstance(link, Rejected):
                return link.dependency == self.dependency.name
        # A bare client shows only its last request. A write may have gone out in one before it.
        return self.idempotent and tells_the_whole_story(error)
