"""The events of calling out. `target` is the function or the origin that was called, and never holds a secret."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from seawall._calls.classify.verdicts import Outcome
from seawall._policies.breaker import State
from seawall._util.events import Event
from seawall._util.text import describe_error, duration


def describe_end(error: BaseException | None, status: int | None) -> str:
    if status is not None:
        return str(status)
    return "a result that classify= called a failure" if error is None else describe_error(error)


def _for(endpoint: str | None) -> str:
    return "" if endpoint is None else f" for {endpoint}"


@dataclass(frozen=True)
class AttemptEnded(Event):
    """`outcome` is "ignored" for a cancelled attempt too."""

    dependency: str
    target: str
    number: int
    outcome: Outcome
    timed_out: bool
    seconds: float

    level = logging.NOTSET


@dataclass(frozen=True)
class CallEnded(Event):
    """`seconds` includes queueing and backoff. A fallback, if any, comes after."""

    dependency: str
    target: str
    attempts: int
    outcome: Outcome
    timed_out: bool
    seconds: float

    level = logging.NOTSET


@dataclass(frozen=True)
class TimedOut(Event):
    """`overran` means that the function could not be stopped, and went on past its time."""

    dependency: str
    target: str
    seconds: float
    allowed: float
    cut_short: bool
    overran: bool

    def __str__(self) -> str:
        limit = f"the {duration(self.allowed)} {'that the deadline left' if self.cut_short else 'timeout'}"
        if self.overran:
            what = f"took {duration(self.seconds)}, overrunning {limit}; hand time_left() to its client"
        elif self.seconds < self.allowed / 2:
            what = f"timed out after {duration(self.seconds)}, by a limit of its own within {limit}"
        else:
            what = f"timed out after {duration(self.seconds)} of {limit}"
        return f"{self.dependency}: {self.target} {what}"


@dataclass(frozen=True)
class Retrying(Event):
    dependency: str
    target: str
    number: int
    wait: float
    error: BaseException | None
    status: int | None

    level = logging.INFO

    def __str__(self) -> str:
        last = describe_end(self.error, self.status)
        return (
            f"{self.dependency}: {self.target} gets attempt {self.number} in {duration(self.wait)}; last error {last}"
        )


@dataclass(frozen=True)
class Hedged(Event):
    """A second attempt was started beside the first, which had run for `after` seconds."""

    dependency: str
    target: str
    after: float

    level = logging.DEBUG

    def __str__(self) -> str:
        return f"{self.dependency}: {self.target} gets a second attempt beside the first, after {duration(self.after)}"


@dataclass(frozen=True)
class GaveUp(Event):
    """`reason` is one of a few fixed words, and `explanation` the sentence for people."""

    dependency: str
    target: str
    reason: str
    explanation: str

    def __str__(self) -> str:
        return f"{self.explanation} ({self.target})"


@dataclass(frozen=True)
class Refused(Event):
    """An attempt was not made: "circuit_open", "bulkhead_full", "rate_limited" or "deadline"."""

    dependency: str
    reason: str
    explanation: str

    level = logging.WARNING

    @property
    def _log_group(self) -> Hashable:
        return self.dependency, self.reason

    def __str__(self) -> str:
        return self.explanation


@dataclass(frozen=True)
class BreakerChanged(Event):
    """`endpoint` names the function, command, request or host whose breaker it is. It is None for the dependency's.

    With `short_deadlines`, it is the second breaker, which holds back only calls that have little time.
    """

    dependency: str
    before: State
    after: State
    short_deadlines: bool
    endpoint: str | None = None

    @property
    def level(self) -> int:
        return logging.WARNING if "closed" in (self.before, self.after) else logging.DEBUG

    @property
    def _log_group(self) -> Hashable:
        return self.dependency, self.before, self.after

    def __str__(self) -> str:
        which = "the breaker for short deadlines" if self.short_deadlines else "the breaker"
        return f"{self.dependency}: {which} is {self.after.replace('_', '-')}{_for(self.endpoint)}"


@dataclass(frozen=True)
class ThrottleChanged(Event):
    """The automatic limit was lowered to `limit`, or is back to normal. `endpoint` is as for `BreakerChanged`."""

    dependency: str
    throttled: bool
    limit: int
    endpoint: str | None

    level = logging.INFO

    def __str__(self) -> str:
        what = f"are throttled to {self.limit} at once" if self.throttled else "are no longer throttled"
        return f"{self.dependency}: calls {what}{_for(self.endpoint)}"


@dataclass(frozen=True)
class Waited(Event):
    """A call has waited before an attempt: for "recovery" from an outage, or for a "slot" under the limit."""

    dependency: str
    target: str
    reason: str
    seconds: float

    level = logging.DEBUG

    def __str__(self) -> str:
        what = "the dependency to recover" if self.reason == "recovery" else "a slot"
        return f"{self.dependency}: {self.target} waited {duration(self.seconds)} for {what}"


@dataclass(frozen=True)
class FellBack(Event):
    """`source` is "stale", "default" or "call"."""

    dependency: str
    target: str
    source: str
    error: BaseException | None
    status: int | None

    def __str__(self) -> str:
        answer = {"stale": "a stale result", "default": "its default", "call": "its fallback function"}[self.source]
        return f"{self.dependency}: {self.target} answered with {answer} after {describe_end(self.error, self.status)}"


@dataclass(frozen=True)
class Observed(Event):
    """In observe-only mode: `action` is "refuse", "delay", "retry", "cut_short" or "fall_back"."""

    dependency: str
    action: str
    reason: str

    level = logging.INFO

    @property
    def _log_group(self) -> Hashable:
        return self.dependency, self.action

    def __str__(self) -> str:
        what = f"{self.action} a call ({self.reason})".replace("_", " ")
        return f"{self.dependency}: observing only; it would {what.replace('fall back', 'fall back on')}"
