"""One outgoing RPC and all its attempts: what may be sent again, and how long each wait may be. Sync and async."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import grpc

from seawall._calls import deadlines, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import current_attempt
from seawall._calls.call_events import TimedOut
from seawall._calls.classify.verdicts import SUCCESS, Verdict
from seawall._calls.deadlines import deadline, most_time_left, time_left, time_left_in
from seawall._calls.dependency import Dependency
from seawall._calls.errors import AttemptTimeout, DeadlineExceeded, SeawallError
from seawall._headers.margin import less_margin
from seawall._http_client.options import TimeoutSetting, checked_dependency, limit_seconds, shortest
from seawall._util import clock, events
from seawall._util.pauses import Pause
from seawall._util.text import duration
from seawall.grpc._connecting import pauses_until_connected
from seawall.grpc._errors import connection_error, own_error
from seawall.grpc._private_names import channel_behind
from seawall.grpc._wire import DEGRADED, NOT_PROCESSED, PUSHBACK, TIMEOUT, Methods, trailer

# gRPC keeps time by its own clock, in whole milliseconds.
_TIMER_SLACK = 0.003

# In the place of the first message of a stream that has none.
END = object()


class ClientSettings:
    def __init__(self, dependency: Dependency, idempotent: bool | Iterable[str], idle_timeout: TimeoutSetting) -> None:
        self.dependency = checked_dependency(dependency)
        self.idempotent = Methods("idempotent", idempotent)
        self.idle_timeout = limit_seconds("idle_timeout", idle_timeout, dependency.timeout)
        self.rpc_type: type[Rpc] = ObservedRpc if dependency.settings.observe_only else Rpc


class Reply(NamedTuple):
    """What a good attempt gives: gRPC's call, and its response or first message."""

    call: Any
    message: Any


class RpcWait:
    """One wait for the server. Its deadline can end or be lifted meanwhile, so ask again when it is due."""

    def __init__(self, idle_timeout: float | None = None) -> None:
        self._scope = deadlines.current.get()
        self.began = clock.now()
        self._idle_timeout = idle_timeout

    @property
    def is_idle(self) -> bool:
        return self._idle_timeout is not None and clock.now() >= self.began + self._idle_timeout - _TIMER_SLACK

    def seconds_left(self) -> float | None:
        idle = None if self._idle_timeout is None else max(0.0, self.began + self._idle_timeout - clock.now())
        return shortest(idle, time_left_in(self._scope))

    @property
    def is_over(self) -> bool:
        return (left := self.seconds_left()) is not None and left <= _TIMER_SLACK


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
        # gRPC is given it only once, so what that call says is final.
        self.is_sent_once = sends_stream
        self._details, self._sends_stream, self._idle_timeout = details, sends_stream, settings.idle_timeout
        self._ends_at = None if details.timeout is None else clock.now() + details.timeout
        # The running attempt has not given the RPC to gRPC.
        self._is_held_back = False

    def time_remaining(self) -> float | None:
        """What is left of the `timeout=` that the stub was given, which covers all attempts and the whole stream."""
        return None if self._ends_at is None else max(0.0, self._ends_at - clock.now())

    def limits(self, also: float | None = None) -> AbstractContextManager[None]:
        seconds = shortest(self.time_remaining(), also)
        return nullcontext() if seconds is None else deadline(seconds)

    def pauses_before_sending(self, continuation: Any) -> Iterator[Pause]:
        """Hold back an RPC that can be sent only once, until its channel is connected."""
        can_fail_early = not self._details.wait_for_ready and (self._sends_stream or not self.idempotent)
        if can_fail_early and (channel := channel_behind(continuation)) is not None:
            self._is_held_back = True
            yield from pauses_until_connected(channel)
            self._is_held_back = False

    def needs_timer(self) -> bool:
        """Whether we end the running attempt by cancelling it, and keep the request's deadline from gRPC.

        gRPC's deadline cannot be lifted. That does no harm only if the RPC could then be sent again.
        """
        attempt, retry = current_attempt(), self.dependency.settings.retry
        if attempt.request is None or (most_time_left() or 0.0) <= (time_left() or 0.0) + _TIMER_SLACK:
            return False
        if self._sends_stream or not self.idempotent or attempt.owner is not None:
            return True
        return retry is None or retry.budget != "auto" or attempt.call.attempts + 1 >= retry.attempts

    def details(self, *, has_timer: bool) -> Any:
        """For the attempt that is running. gRPC's deadline would cover a whole stream, which gets only the stub's."""
        seconds = self.time_remaining() if self.gets_stream else most_time_left() if has_timer else time_left()
        is_async = isinstance(self._details, grpc.aio.ClientCallDetails)
        details = (self._details if is_async else copy_of(self._details))._replace(timeout=seconds)
        if not has_timer or self.gets_stream:
            return details
        pairs = [(name, value) for name, value in details.metadata or () if name != TIMEOUT]
        pairs.append((TIMEOUT, str(max(1, int(1000 * less_margin(time_left() or 0.0))))))
        return details._replace(metadata=grpc.aio.Metadata(*pairs) if is_async else pairs)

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

    def wait_for_the_first_message(self) -> RpcWait | None:
        return RpcWait()

    def wait_for_a_message(self) -> RpcWait | None:
        return RpcWait(self._idle_timeout)

    def silence_error(self, wait: RpcWait) -> Exception:
        """Report a stream whose next message did not come in time, and return the error for it."""
        name, by_deadline, seconds = self.dependency.name, not wait.is_idle, clock.now() - wait.began
        events.emit(TimedOut(name, self.target, seconds, seconds, by_deadline, False))
        if by_deadline:
            return own_error(DeadlineExceeded(f"{name}: the deadline ended the stream {self.target}", dependency=name))
        message = (
            f"{name}: the stream {self.target} was silent for the idle timeout of {duration(self._idle_timeout or 0.0)}"
        )
        return own_error(AttemptTimeout(message, dependency=name))

    def judge_result(self, result: Any) -> Verdict:
        return SUCCESS if result.message is END else self.dependency._classifier.judge_result(result.message)

    def judge_error(self, error: Exception) -> Verdict:
        verdict = super().judge_error(error)
        trailers = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
        is_unsent = self._is_held_back or trailer(trailers, NOT_PROCESSED) == self.target
        return verdict._replace(unsent=True) if is_unsent else verdict

    def prepare_retry(self) -> None:
        self._is_held_back = False

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        if self._sends_stream and not self._is_held_back:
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

    def pauses_before_sending(self, continuation: Any) -> Iterator[Pause]:
        return iter(())

    def needs_timer(self) -> bool:
        return False

    def details(self, *, has_timer: bool) -> Any:
        return self._details

    def raise_if_late(self, error: Any) -> None:
        pass

    def note_trailers(self, trailers: Any) -> None:
        pass

    def wait_for_the_first_message(self) -> RpcWait | None:
        return None

    def wait_for_a_message(self) -> RpcWait | None:
        return None
