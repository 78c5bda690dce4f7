"""One logical call across its attempts: whether to try again, and what the caller is told when it is over."""

from collections.abc import Hashable, Iterator
from typing import Any

from seawall._calls import overrides, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.call_events import CallEnded, GaveUp, Refused, Retrying, describe_end
from seawall._calls.classify.retry_info import RetryInfo, are_retries_exhausted, attach_retry_info
from seawall._calls.classify.verdicts import IGNORED, REJECTED, RETRYABLE, SUCCESS, UNAVAILABLE, Verdict
from seawall._calls.deadlines import Scope
from seawall._calls.errors import Rejected, SeawallError
from seawall._calls.state import DependencyState
from seawall._util import clock, events
from seawall._util.pauses import Latch, Pause, Sleep, Until
from seawall._util.text import duration

# A retry needs as long as the last attempt took, or this share of the timeout if that is less.
_LEAST_SHARE_FOR_A_RETRY = 0.1
# A thread that was handed `time_left()` ends just after its attempt does. It is worth this short a wait.
_THREAD_GRACE_SECONDS = 0.05
_THREAD_GRACE_SHARE = 0.1

Stop = tuple[str, str]  # a word for metrics, and a clause for people


class Call:
    def __init__(
        self, adapter: CallAdapter, state: DependencyState, began: float, outer: Scope | None, nested: bool
    ) -> None:
        self._adapter = adapter
        self._state = state
        self._began = began
        self._outer = outer
        self._nested = nested
        self.attempts = 0
        self.is_over = False
        # Its attempt's place in the bulkhead's queue.
        self.waiter: Latch | None = None
        # Opens when the thread of the last attempt ends.
        self.thread_ended: Latch | None = None
        # The verdict on the last call to the same dependency made inside the running attempt.
        self.inner_verdict: Verdict | None = None
        # What protected calls inside its attempts have done: runs of functions that must not run twice, and retries.
        self.writes_inside = 0
        self.retried_inside = False
        # For adapters: what must stay the same across attempts, such as an idempotency key.
        self.memo: dict[Hashable, Any] = {}
        self._end: object = None
        self._raised = self._reached = False
        self._verdict = IGNORED
        self._took = 0.0
        self._stop: Stop | None = None

    def seconds_left(self, now: float) -> float:
        """Worked out each time, since a deadline ends with its block, and this call may outlive that."""
        seconds, scope = self._state.settings.total_timeout - (now - self._began), self._outer
        while scope is not None:
            seconds, scope = min(seconds, scope.ends_at - now), scope.outer
        return seconds

    def record(self, result_or_error: object, verdict: Verdict, took: float, *, raised: bool) -> None:
        self.attempts += 1
        self._end, self._verdict, self._took, self._raised = result_or_error, verdict, took, raised
        self._reached = self._reached or not verdict.unsent

    def refused(self, error: Exception) -> None:
        """An attempt could not start. After a real failure, that failure is still what the caller sees."""
        self.is_over = True
        if not isinstance(error, SeawallError):
            self._end, self._verdict, self._raised = error, IGNORED, True
            return
        name = error.dependency = self._state.settings.name
        reason = error.reason if isinstance(error, Rejected) else "deadline"
        with self._state.lock:
            self._state.rejections += 1
        events.emit(Refused(name, reason, str(error)))
        if self.attempts:
            self._stop = reason, f"the next attempt was refused ({reason.replace('_', ' ')})"
        else:
            self._end, self._verdict, self._raised = self._adapter.own_error(error), REJECTED, True

    def pauses_before_retry(self) -> Iterator[Pause]:
        """Yield the waits before the next attempt, or none and set `is_over`."""
        settings, verdict = self._state.settings, self._verdict
        if self.is_over or self._nested or verdict.outcome not in RETRYABLE:
            self.is_over = True
            return
        wait = settings.retry.backoff(self.attempts, clock.draw(), verdict.retry_after) if settings.retry else 0.0
        self._stop = self._why_not_retry(wait)
        if self._stop is None and self.thread_ended is not None and not self.thread_ended.is_open:
            grace = min(_THREAD_GRACE_SECONDS, _THREAD_GRACE_SHARE * settings.timeout)
            yield Until(self.thread_ended, min(grace, self.seconds_left(clock.now()) - wait))
            if not self.thread_ended.is_open:
                self._stop = "still_running", "the attempt is still running on its thread"
        self._stop = self._stop or self._ask_state()
        if self._stop is None and settings.observe_only:
            self._state.would("retry", verdict.outcome)
        if self._stop is not None or settings.observe_only:
            self.is_over = True
            return
        events.emit(Retrying(settings.name, self._adapter.target, self.attempts + 1, wait, self._error, verdict.status))
        yield Sleep(wait)

    def conclude(self) -> Any:
        """Return the last result or raise the last error, marked for the layers above."""
        if self._verdict.outcome is not SUCCESS.outcome:
            self._mark()
        self.report(self._verdict)
        if self._raised:
            raise self._hand_over()
        return self._hand_over()

    def _hand_over(self) -> Any:
        """An error's traceback refers to this call, so keeping the error would make a cycle."""
        result_or_error, self._end = self._end, None
        return result_or_error

    def report(self, verdict: Verdict) -> None:
        if events.listeners and not self._nested:
            name, seconds = self._state.settings.name, clock.now() - self._began
            events.emit(
                CallEnded(name, self._adapter.target, self.attempts, verdict.outcome, verdict.timed_out, seconds)
            )

    @property
    def _error(self) -> BaseException | None:
        return self._end if isinstance(self._end, BaseException) else None

    def _why_not_retry(self, wait: float) -> Stop | None:
        settings, verdict = self._state.settings, self._verdict
        # A timeout can come before the inner layer's spent error does.
        if (
            verdict.retries_exhausted
            or (verdict.timed_out and self.retried_inside)
            or are_retries_exhausted(self._end, asking=id(self._state))
        ):
            return "spent", "a layer nearer the failure has given up"
        if settings.retry is None:
            return "retries_off", "retries are off"
        if overrides.in_force(settings.name, "retries"):
            return "override", "an override has switched retries off"
        if self.attempts >= settings.retry.attempts:
            return "attempts", "no attempts are left"
        if unsafe := self._adapter.why_unsafe(self._end, verdict):
            return "unsafe", unsafe
        if self.writes_inside:
            return "unsafe", "a call inside it is not idempotent"
        if self.seconds_left(clock.now()) - wait <= min(self._took, _LEAST_SHARE_FOR_A_RETRY * settings.timeout):
            return "deadline", f"there is no time for a wait of {duration(wait)} and another attempt"
        return None

    def _ask_state(self) -> Stop | None:
        state = self._state
        with state.lock:
            if state.breakers.too_sick_to_retry:
                return "failing", "the dependency keeps failing"
            if state.budget is not None and not state.budget.spend(clock.now(), state.calls):
                return "budget", "the budget is empty"
        return None

    def _mark(self) -> None:
        if self._nested or self._state.settings.observe_only:
            # The enclosing attempt decides on retries, but must not start one beside a thread that is still at work.
            running = self.thread_ended is not None and not self.thread_ended.is_open
            attach_retry_info(
                self._end, RetryInfo(id(self) if running else id(self._state), running, self._reached, None)
            )
            return
        unavailable, note = self._verdict.outcome in UNAVAILABLE, None
        if unavailable:
            trail.record_retries_exhausted()
        if self.attempts > 1 or (self.attempts and unavailable):
            reason, why = self._stop or ("not_transient", "the error is not transient")
            name, left = self._state.settings.name, duration(max(0.0, self.seconds_left(clock.now())))
            what = "not retried" if self.attempts == 1 else f"gave up after {self.attempts} attempts"
            note = f"{name}: {what}, {why}; {left} left; last error {describe_end(self._error, self._verdict.status)}"
            if unavailable:
                events.emit(GaveUp(name, self._adapter.target, reason, note))
        attach_retry_info(self._end, RetryInfo(id(self._state), unavailable or self.attempts > 1, self._reached, note))
