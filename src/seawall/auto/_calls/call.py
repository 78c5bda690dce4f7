"""One request of a patched client, run once under its host's dependency.

How long it may take depends on where it is made:

- Under a deadline, or with a `timeout` from the settings file, it has its attempt's time.
- In a Celery task, it may be silent for the timeout, unless its client has a timeout of its own or it is a long poll.
- Anywhere else it is background work, such as a long poll or a download. It is counted and never refused, and only
  its connecting is bounded.
"""

import math
import weakref
from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import Attempt, current_attempt
from seawall._calls.classify.responses import judge_response
from seawall._calls.classify.verdicts import IGNORED, RETRYABLE, SUCCESS, TIMED_OUT, UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER, Scope, has_time_limit, time_left, within
from seawall._calls.dependency import Dependency
from seawall._calls.errors import CircuitOpen, DeadlineExceeded, SeawallError
from seawall._calls.executor import execute_async, execute_sync
from seawall._policies.event_loop_breaker import EventLoopBreaker
from seawall._util import clock
from seawall._util.text import duration
from seawall.auto import _settings, _work
from seawall.auto._calls import blocking, hosts
from seawall.auto._notices import notify

R = TypeVar("R")
ClientError = Callable[[SeawallError], Exception]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_NO_TYPES: set[type] = set()
# Sockets round their timeouts.
_TIMER_SLACK = 0.002
# A request's body of this size may take long to send.
_LARGE_BODY = 2**20

# The latest call of this thread or task. The socket and sleep patches ask it what to do.
latest: ContextVar["HostCall | None"] = ContextVar("seawall.auto.call", default=None)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What all the calls to one endpoint share. `endpoints.py` makes these, and the calls."""

    call_type: type[Any]
    dependency: Dependency
    host: str
    target: str
    key: str
    is_read: bool
    has_own_timeout: bool


class HostCall(CallAdapter):
    """`client_error` turns one of our errors into one that the client could have raised."""

    # After the call, its socket still delivers the rest of the answer, as with an HTTP body.
    has_tail = False
    # The client retries by itself within this one call.
    retries_inside = False
    # It is a write that was cut, or a retry of one. That write may still take effect, so it must not be sent again.
    is_cut_write = False

    def __init__(self, endpoint: Endpoint, client_error: ClientError) -> None:
        self.dependency, self.host, self.target = endpoint.dependency, endpoint.host, endpoint.target
        self.endpoint, self.idempotent = endpoint.key, endpoint.is_read
        self.has_effect = not self.idempotent
        self.client_error = client_error
        self.work = work = _work.under_way()
        if work is not None and self.has_effect:
            work.before_write()
        # In a task: for how long the host may be silent.
        self.idle_timeout = None if work is None else work.idle_timeout
        self.has_deadline = endpoint.has_own_timeout or has_time_limit()
        self.is_never_refused = not self.has_deadline and self.idle_timeout is None
        self.plain_types = _NO_TYPES
        self.is_blocking, self.bytes_sent = False, 0
        self.socket: weakref.ref[Any] | None = None
        # The attempt, while the client is at work.
        self.attempt: Attempt | None = None
        self.verdict: Verdict | None = None
        # The time was up, whatever error the client then made of that.
        self.is_late = False
        # The end of the time that this call shares with its client's retries of it.
        self.retries_end_at = NEVER
        # The client is backing off, and its next call to this endpoint is a retry.
        self.will_be_retried, self.skipped_sleeps = False, 0

    # Running

    def run(self, send: Callable[..., R], arguments: Arguments, keywords: Keywords) -> R:
        """Make the call `send(*arguments, **keywords)`. A patch passes on what it was given, and nothing is copied."""
        self.is_blocking = True
        ends_at = self._begin()
        breaker = None
        if self.work is not None and _get_running_loop() is not None:
            blocking.report(self.host)
            if (breaker := self._event_loop_breaker()) is not None:
                began = clock.now()
                self._refuse_if_open(breaker.open_for(began))
                ends_at = min(ends_at, began + breaker.call_limit)
        try:
            if ends_at == NEVER:
                return execute_sync(self, self._attempt)(send, arguments, keywords)
            with within(Scope(ends_at)):
                return execute_sync(self, self._attempt)(send, arguments, keywords)
        finally:
            if breaker is not None and self.verdict is not None:
                breaker.record(now := clock.now(), now - began, timed_out=self.verdict.timed_out)
            self._end()
            # This call stays the thread's latest, and must not keep its request's body alive.
            del self.client_error

    async def arun(self, send: Callable[..., Awaitable[R]], arguments: Arguments, keywords: Keywords) -> R:
        ends_at = self._begin()
        if self.idle_timeout is not None and not self.has_deadline:
            ends_at = min(ends_at, clock.now() + self.idle_timeout)
        try:
            if ends_at == NEVER:
                return await execute_async(self, self._attempt)(send, arguments, keywords)
            with within(Scope(ends_at)):
                return await execute_async(self, self._attempt)(send, arguments, keywords)
        finally:
            self._end()

    def _attempt(self, send: Callable[..., R], arguments: Arguments, keywords: Keywords) -> R:
        attempt = self.attempt = current_attempt()
        if self.has_deadline:
            # Any earlier end is a scope around the attempt, which therefore ends no later.
            self.retries_end_at = attempt.ends_at
            if self.work is not None:
                self.work.running.add(self)
        return send(*arguments, **keywords)

    def _begin(self) -> float:
        """Refuse a repeat that there is no time for. Returns a limit for this call beyond its deadline, or `NEVER`."""
        before, work = latest.get(), self.work
        latest.set(self)
        if before is not None and before.will_be_retried and before.endpoint == self.endpoint:
            self.retries_end_at, self.skipped_sleeps = before.retries_end_at, before.skipped_sleeps
            self.is_cut_write = before.is_cut_write
            if self.retries_end_at <= clock.now():
                self._refuse(DeadlineExceeded(f"{self.host}: not called again, there is no time for another try"))
        # After a write, each call has its own time. That must not let a retry loop wait for one hung host again.
        if work is not None and self.endpoint in work.timed_out:
            self._refuse(DeadlineExceeded(f"{self.host}: not called again, it has timed out in this request"))
        return self.retries_end_at

    def _event_loop_breaker(self) -> EventLoopBreaker | None:
        return hosts.event_loop_breaker(self.host) if self.has_deadline else None

    def _end(self) -> None:
        attempt, self.attempt, work, verdict = self.attempt, None, self.work, self.verdict
        if work is None:
            return
        work.running.discard(self)
        if attempt is None or verdict is None or (verdict is SUCCESS and work.failure is None):
            return
        if verdict.outcome in RETRYABLE or verdict.outcome is Outcome.REJECTED:
            work.note_failure(self.host, 504 if verdict.timed_out else 503)
        elif work.failure is not None and work.failure[0] == self.host and verdict.outcome not in UNAVAILABLE:
            work.failure = None
        # A task may run for hours, and one timeout must not close an endpoint for the rest of it.
        is_request = work.idle_timeout is None
        if is_request and self.is_late and clock.now() - attempt.started >= _settings.current.timeout / 2:
            work.note_timeout(self.endpoint)

    def release(self) -> None:
        """The request has been answered without waiting for this call, which is therefore background work."""
        if (attempt := self.attempt) is not None and not hosts.host_named(self.host).has_own_timeout:
            self.has_deadline, self.retries_end_at = False, NEVER
            attempt.ends_at = attempt.started + self.dependency.timeout
            attempt.allowed = self.dependency.timeout

    # Time

    def uses(self, sock: Any) -> bool:
        """For a blocking call: whether a socket that this thread is about to wait on is the call's."""
        if self.attempt is None:
            return self.socket is not None and self.socket() is sock
        if self.has_tail:
            self.socket = weakref.ref(sock)
        return True

    def seconds_left(self) -> float | None:
        """The limit for the client's next wait, or None if it has none."""
        if self.attempt is None:
            left, work = time_left(), self.work
            return left if left is not None or work is None or work.is_over else self.idle_timeout
        if self.is_late:
            return -math.inf
        return self.attempt.ends_at - clock.now() if self.has_deadline else self.idle_timeout

    def seconds_to_connect(self) -> float | None:
        """The limit for connecting, where neither `seconds_left` nor the client has one."""
        return _settings.current.timeout

    def leave_waiting_to_client(self) -> None:
        """In a task, silence is expected of a long poll, and a client with a timeout has said how much it accepts."""
        self.idle_timeout = None

    def sends_in_pieces(self, sock: Any) -> bool:
        """A timeout is for the whole of a `sendall`. In a task only silence counts, so each piece gets its own."""
        return self.idle_timeout is not None

    def has_more_time(self) -> bool:
        """After a wait has used up `seconds_left`: whether the call's limit was lifted in the meantime."""
        left = self.seconds_left()
        return left is None or (self.attempt is not None and self.has_deadline and left > _TIMER_SLACK)

    def ran_out_of_time(self) -> SeawallError:
        """Note that a wait was ended at `seconds_left`, and return the error for it."""
        self.note_cut(was_sent=bool(self.bytes_sent) or self.attempt is None)
        self.is_late = self.has_deadline or self.is_cut_write
        if self.attempt is None and self.work is not None:
            self.work.note_failure(self.host, 504)
        return DeadlineExceeded(f"{self.target} did not answer in time", dependency=self.dependency.name)

    def note_cut(self, *, was_sent: bool) -> None:
        """A limit of ours has ended a wait, which the client would have seen through."""
        if self.idle_timeout is not None and not self.has_deadline and not self.is_late:
            what = f"a task's call was cut after {duration(self.idle_timeout)} of silence"
            notify((self.host, "cut"), f"{self.host}: {what}. If it should wait longer, give its client a timeout.")
        if was_sent and self.has_effect and self.work is not None:
            self.is_cut_write, self.retries_end_at = True, -math.inf

    # Refusing

    def _refuse_if_open(self, seconds: float) -> None:
        if seconds:
            why = "it timed out while it blocked the event loop"
            message = f"{self.host}: not called, {why}; try again in {duration(seconds)}"
            self._refuse(CircuitOpen(message, retry_after=seconds))

    def _refuse(self, error: SeawallError) -> NoReturn:
        """Refuse through the dependency, so that its counts and events show it."""
        state = self.dependency._state
        with state.lock:
            state.calls += 1
        call = Attempt(self, None).call
        call.refused(error)
        call.conclude()
        raise AssertionError("a refused call raises")

    # What the dependency asks

    def own_error(self, error: SeawallError) -> Exception:
        is_timeout = isinstance(error, TimeoutError)
        if self.attempt is not None:
            self.note_cut(was_sent=True)
            self.is_late = True
        else:
            self.retries_end_at = -math.inf
            # A retry that is refused keeps the status of the failure that it follows.
            if self.work is not None and not (self.work.failure and self.work.failure[0] == self.host):
                self.work.note_failure(self.host, 504 if is_timeout else 503)
        return self.client_error(error)

    def judge_result(self, result: Any) -> Verdict:
        verdict = self.verdict_on_result(result)
        self.verdict = verdict if verdict is SUCCESS else self.dependency._classifier.amend(result, verdict)
        return self.verdict

    def judge_error(self, error: Exception) -> Verdict:
        verdict = self.verdict_on_error(error)
        if self.bytes_sent and self.retries_inside:
            # The client retried, and its error speaks only of the last try.
            verdict = verdict._replace(unsent=False)
        if self.is_late:
            verdict = TIMED_OUT._replace(unsent=verdict.unsent)
        elif verdict.timed_out and not verdict.unsent and self._may_be_long_poll():
            # A long poll often ends with its client's own timeout.
            verdict = IGNORED
        self.verdict = verdict
        return verdict

    def _may_be_long_poll(self) -> bool:
        if self.is_never_refused:
            return True
        if self.has_deadline or self.idle_timeout is not None or self.attempt is None:
            return False
        return self.idempotent and clock.now() - self.attempt.started > _settings.current.timeout

    def why_unsafe(self, result_or_error: object, verdict: Verdict) -> str:
        return "seawall run leaves that to the client"

    def verdict_on_result(self, result: Any) -> Verdict:
        return SUCCESS

    def verdict_on_error(self, error: Exception) -> Verdict:
        return self.dependency._classifier.judge_error(error)


class HttpCall(HostCall):
    has_tail = True

    def leave_upload_to_client(self, headers: Mapping[str, str]) -> None:
        """For an async client in a task. Its sending cannot be seen, so a long upload would be taken for silence."""
        length = headers.get("Content-Length", "")
        if "Transfer-Encoding" in headers or (length.isdecimal() and int(length) >= _LARGE_BODY):
            self.leave_waiting_to_client()

    def verdict_on_result(self, result: Any) -> Verdict:
        return judge_response(getattr(result, "status_code", None) or result.status, result.headers)
