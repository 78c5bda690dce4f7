"""One outgoing RPC and all its attempts: what may be sent again, and how long each wait may be. Sync and async."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import grpc

from seawall._calls import trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import current_attempt
from seawall._calls.call_events import TimedOut
from seawall._calls.classify.verdicts import SUCCESS, Verdict
from seawall._calls.deadlines import deadline, time_left, time_to_deadline
from seawall._calls.dependency import Dependency
from seawall._calls.errors import AttemptTimeout, DeadlineExceeded, SeawallError
from seawall._http_client.options import Limit, checked_dependency, limit_seconds, shortest
from seawall._util import clock, events
from seawall._util.text import duration
from seawall.grpc._errors import connection_error, own_error
from seawall.grpc._wire import DEGRADED, NOT_PROCESSED, PUSHBACK, Methods, trailer

# gRPC keeps time by its own clock, in whole milliseconds.
_TIMER_SLACK = 0.003

# In the place of the first message of a stream that has none.
END = object()


class ClientSettings:
    def __init__(self, dependency: Dependency, idempotent: bool | Iterable[str], idle_timeout: Limit) -> None:
        self.dependency = checked_dependency(dependency)
        self.idempotent = Methods("idempotent", idempotent)
        self.idle_timeout = limit_seconds("idle_timeout", idle_timeout, dependency.timeout)
        self.rpc_type: type[Rpc] = ObservedRpc if dependency.settings.observe_only else Rpc


class Reply(NamedTuple):
    """What a good attempt gives: gRPC's call, and its response or first message."""

    call: Any
    message: Any


class _Details(NamedTuple):
    method: Any
    timeout: float | None
    metadata: Any
    credentials: Any
    wait_for_ready: bool | None
    compression: Any


def copy_of(details: Any) -> _Details:
    copy = _Details._make(getattr(details, name, None) for name in _Details._fields)
    return copy._replace(metadata=copy.metadata and list(copy.metadata))


class Rpc(CallAdapter):
    def __init__(self, settings: ClientSettings, details: Any, *, sends_stream: bool, gets_stream: bool) -> None:
        method = details.method.decode() if isinstance(details.method, bytes) else details.method
        super().__init__(settings.dependency, target=method, idempotent=method in settings.idempotent)
        self.plain_types = set()
        self.gets_stream = gets_stream
        self.can_hedge = self.idempotent and not (sends_stream or gets_stream)
        # Its first attempt is its last, so what that attempt's call says is final.
        self.is_sent_once = sends_stream
        self._details, self._sends_stream, self._idle_timeout = details, sends_stream, settings.idle_timeout
        self._ends_at = None if details.timeout is None else clock.now() + details.timeout

    def time_remaining(self) -> float | None:
        """What is left of the `timeout=` that the stub was given, which covers all attempts and the whole stream."""
        return None if self._ends_at is None else max(0.0, self._ends_at - clock.now())

    def limits(self, also: float | None = None) -> AbstractContextManager[None]:
        seconds = shortest(self.time_remaining(), also)
        return nullcontext() if seconds is None else deadline(seconds)

    def details(self) -> Any:
        """For the attempt that is running. A native deadline cannot be lifted, so a stream does not get ours."""
        seconds = self.time_remaining() if self.gets_stream else time_left()
        if isinstance(self._details, grpc.aio.ClientCallDetails):
            return self._details._replace(timeout=seconds)  # type: ignore[attr-defined]
        return copy_of(self._details)._replace(timeout=seconds)

    def keep_slot_for(self, call: Any) -> Callable[[], None]:
        let_go = current_attempt().keep_slot()
        call.add_done_callback(lambda _: let_go())
        return let_go

    def raise_if_late(self, error: Any) -> None:
        """Turn gRPC's report of our own time limit into our error, which says whose limit it was."""
        timed_out = hasattr(error, "code") and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        if timed_out and (time_left() or 0.0) <= _TIMER_SLACK and trailer(error.trailing_metadata(), PUSHBACK) is None:
            raise current_attempt().timeout_error() from error

    def note_trailers(self, trailers: Any) -> None:
        if trailer(trailers, DEGRADED) is not None:
            trail.mark_degraded(self.dependency.name)

    def seconds_for_the_first_message(self) -> float | None:
        return time_left()

    def seconds_for_a_message(self) -> float | None:
        return shortest(self._idle_timeout, time_to_deadline())

    def silence_error(self, seconds: float) -> Exception:
        """Report a stream whose next message did not come in that time, and return the error for it."""
        name, by_deadline = self.dependency.name, seconds != self._idle_timeout
        events.emit(TimedOut(name, self.target, seconds, seconds, by_deadline, False))
        if by_deadline:
            return own_error(DeadlineExceeded(f"{name}: the deadline ended the stream {self.target}", dependency=name))
        message = f"{name}: the stream {self.target} was silent for the idle timeout of {duration(seconds)}"
        return own_error(AttemptTimeout(message, dependency=name))

    def judge_result(self, result: Any) -> Verdict:
        return SUCCESS if result.message is END else self.dependency._classifier.judge_result(result.message)

    def judge_error(self, error: Exception) -> Verdict:
        verdict = super().judge_error(error)
        trailers = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
        return verdict._replace(unsent=True) if trailer(trailers, NOT_PROCESSED) == self.target else verdict

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        if self._sends_stream:
            return "its stream of requests cannot be sent again"
        if self.gets_stream and isinstance(end, Reply):
            return "its stream has begun"
        if not (self.idempotent or verdict.unsent):
            return f"{self.target} is not listed as idempotent, and may have had its effect"
        return None

    def own_error(self, error: SeawallError) -> Exception:
        return own_error(error)

    def connection_error(self, error: ConnectionError) -> Exception:
        return connection_error(error)


class ObservedRpc(Rpc):
    """In observe-only mode, an RPC is sent once as the stub made it, and none of its waits is limited."""

    def __init__(self, settings: ClientSettings, details: Any, *, sends_stream: bool, gets_stream: bool) -> None:
        super().__init__(settings, details, sends_stream=sends_stream, gets_stream=gets_stream)
        self.is_sent_once = True

    def details(self) -> Any:
        return self._details

    def raise_if_late(self, error: Any) -> None:
        pass

    def note_trailers(self, trailers: Any) -> None:
        pass

    def seconds_for_the_first_message(self) -> float | None:
        return None

    def seconds_for_a_message(self) -> float | None:
        return None
