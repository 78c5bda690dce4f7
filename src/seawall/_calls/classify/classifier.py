"""Gives each result and error of an attempt its verdict, from the built-in table and the dependency's own settings.

The distinction matters: retrying a bug wastes time, and counting a bad request opens the breaker for everyone.
"""

import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from seawall._calls.classify.causes import causes
from seawall._calls.classify.known_errors import judge_if_known, judge_if_permanent
from seawall._calls.classify.library_retries import was_retried_by_library
from seawall._calls.classify.responses import judge_if_response
from seawall._calls.classify.unknown_errors import UnknownErrors
from seawall._calls.classify.verdicts import BROKEN, IGNORED, RETRYABLE, SUCCESS, UNAVAILABLE, Outcome, Verdict
from seawall._calls.errors import Rejected
from seawall._util import events
from seawall._util.text import describe_error

Classify = Callable[[Any], Outcome | None]
Transient = type[Exception] | int

_RESPONSE_CLASSES = {
    ("httpx", "Response"),
    ("httpx2", "Response"),
    ("requests", "Response"),
    ("urllib3", "BaseHTTPResponse"),
    ("aiohttp", "ClientResponse"),
}
_MOST_PLAIN_TYPES = 1024


class Classifier:
    """The built-in knowledge, with one dependency's `transient=` and `classify=` laid over it."""

    def __init__(self, name: str, transient: Iterable[Transient] | Transient, classify: Classify | None) -> None:
        self.transient = tuple(transient) if isinstance(transient, Iterable) else (transient,)
        for item in self.transient:
            is_status = isinstance(item, int) and 400 <= item <= 599
            if not is_status and not (isinstance(item, type) and issubclass(item, BaseException)):
                raise TypeError(f"transient takes exception types and HTTP statuses from 400 to 599, not {item!r}")
        if classify is not None and not callable(classify):
            raise TypeError(f"classify must be a function, not {classify!r}")
        self._name = name
        self._types = tuple(item for item in self.transient if isinstance(item, type))
        self._classify = classify
        self._unknown = UnknownErrors(name)
        # Types of result that are always a success. A call that returns one skips `judge_result`.
        self.plain_types: set[type] = set()

    def judge_result(self, result: object) -> Verdict:
        kind = type(result)
        if kind in self.plain_types:
            return SUCCESS
        if isinstance(result, Coroutine):
            result.close()
            raise TypeError(
                f"{self._name}: the function returned a coroutine, which would run unprotected. "
                "Protect an `async def` that awaits it, or use acall()"
            )
        if any((base.__module__.partition(".")[0], base.__name__) in _RESPONSE_CLASSES for base in kind.__mro__):
            return self.amend(result, judge_if_response(result) or SUCCESS)
        if self._classify is None and len(self.plain_types) < _MOST_PLAIN_TYPES and not isinstance(result, Awaitable):
            self.plain_types.add(kind)
        return self.amend(result, SUCCESS)

    def judge_error(self, error: BaseException) -> Verdict:
        if isinstance(error, ExceptionGroup):
            return self.amend(error, _judge_together([self.judge_error(member) for member in error.exceptions]))
        chain = list(causes(error))
        known = [verdict for link in chain if (verdict := judge_if_known(link))]
        verdict = known[0] if known else IGNORED
        if verdict.outcome is Outcome.REJECTED or any(isinstance(link, Rejected) for link in chain):
            return Verdict(Outcome.REJECTED, unsent=True)
        if verdict.outcome is Outcome.TRANSIENT and verdict.status is None:
            if verdict == BROKEN:
                # A wrapper only says "connection error". The error inside it says which kind.
                verdict = verdict._replace(
                    unsent=any(other.unsent for other in known), timed_out=any(other.timed_out for other in known)
                )
            if permanent := next(filter(None, map(judge_if_permanent, chain)), None):
                verdict = verdict._replace(outcome=permanent.outcome)
        if any(isinstance(link, self._types) for link in chain):
            verdict = verdict._replace(outcome=Outcome.TRANSIENT)
        verdict = self.amend(error, verdict)
        if verdict.outcome in RETRYABLE and any(map(was_retried_by_library, chain)):
            return verdict._replace(retries_exhausted=True, unsent=False)
        return verdict

    def count_if_unknown(self, error: BaseException) -> None:
        """Call once for each error of a function that was judged IGNORED."""
        if self._classify is None and not any(map(judge_if_known, causes(error))):
            self._unknown.count(type(error))

    def amend(self, end: object, verdict: Verdict) -> Verdict:
        """Apply the user's statuses and function to the built-in verdict on a result or an error."""
        if verdict.status is not None and verdict.status in self.transient:
            verdict = verdict._replace(outcome=Outcome.TRANSIENT)
        if self._classify is None:
            return verdict
        try:
            outcome = self._classify(end)
            return verdict if outcome is None else verdict._replace(outcome=Outcome(outcome))
        except Exception as error:
            # Raising would lose the result of a call that has already had its effect.
            message = f"{self._name}: classify= failed, so the built-in rules apply: {describe_error(error)}"
            events.log(logging.ERROR, ("classify", self._name), message)
            return verdict


def _judge_together(verdicts: list[Verdict]) -> Verdict:
    """A group is the dependency's fault, or worth a retry, only if all its members are."""
    if any(verdict.outcome not in UNAVAILABLE for verdict in verdicts):
        return IGNORED
    deciding = next((verdict for verdict in verdicts if verdict.outcome not in RETRYABLE), verdicts[0])
    waits = [verdict.retry_after for verdict in verdicts if verdict.retry_after is not None]
    # Tasks that the group cancelled may have sent something, so there is never proof that nothing was.
    return deciding._replace(
        unsent=False,
        retries_exhausted=any(verdict.retries_exhausted for verdict in verdicts),
        retry_after=max(waits, default=None),
    )
