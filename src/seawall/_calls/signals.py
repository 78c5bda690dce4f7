"""Translates the verdict on an attempt into what the breaker and the concurrency limit need to know of it."""

from seawall._calls.classify.verdicts import Outcome, Verdict
from seawall._policies.admission.ticket import Signal

_CONFLICT = 409


def signal_of(verdict: Verdict) -> Signal:
    match verdict.outcome:
        case Outcome.SUCCESS:
            return Signal.SUCCESS
        case Outcome.FAILURE:
            return Signal.ERROR
        case Outcome.TRANSIENT if verdict.timed_out:
            return Signal.TIMEOUT
        case Outcome.TRANSIENT:
            return Signal.UNREACHABLE if verdict.status is None else Signal.UNAVAILABLE
        case Outcome.BUSY:
            # Losing a race with another request says nothing about the dependency's load.
            return Signal.NONE if verdict.conflict or verdict.status == _CONFLICT else Signal.THROTTLED
        case Outcome.IGNORED if verdict.status is not None:
            return Signal.REJECTED
        case _:
            return Signal.NONE
