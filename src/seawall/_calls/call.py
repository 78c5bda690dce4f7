"""One logical call across its attempts: whether to try again, and what the caller is told when it is over."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from seawall._calls import overrides, serving, trail, waiting
from seawall._calls.adapter import CallAdapter
from seawall._calls.call_events import CallEnded, GaveUp, Refused, Retrying, Waited, describe_end
from seawall._calls.classify.retry_info import RetryInfo, are_retries_exhausted, attach_retry_info
from seawall._calls.classify.verdicts import IGNORED, REJECTED, RETRYABLE, UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER, Scope
from seawall._calls.errors import Rejected, SeawallError
from seawall._calls.signals import signal_of
from seawall._calls.state import DependencyState
from seawall._policies.admission.controller import Route
from seawall._policies.admission.queue import seconds_to_keep
from seawall._policies.admission.ticket import Signal
from seawall._util import clock, events
from seawall._util.pauses import Latch, Pause, Sleep, Until
from seawall._util.text import duration

# A retry needs as long as the last attempt took, or this share of the timeout if that is less.
_LEAST_SHARE_FOR_A_RETRY = 0.1
# A thread that was handed `time_left()` ends just after its attempt does. It is worth this short a wait.
_THREAD_GRACE_SECONDS = 0.05
_THREAD_GRACE_SHARE = 0.1
# The last attempt is held back until between these shares of the breaker's wait have passed since the first failure.
_HOLD_FROM, _HOLD_UP_TO = 0.6, 0.75

Stop = tuple[str, str]  # why there is no retry: a word for metrics, and a clause for people


class Call:
    # The fault domains of the last attempt that ran.
    route: Route

    def __init__(
        self, adapter: CallAdapter, state: DependencyState, began: float, outer: Scope | None, nested: bool
    ) -> None:
        self._adapter = adapter
        self._state = state
        self._outer = outer
        self._nested = nested
        self.began = began
        self._total_ends_at = began + state.settings.total_timeout
        self.is_async = False
        self.attempts = 0
        self.is_over = False
        # Opens when the thread of the last attempt ends.
        self.thread_ended: Latch | None = None
        # The verdict on the last call to the same dependency made inside the running attempt.
        self.inner_verdict: Verdict | None = None
        # What protected calls inside its attempts have done: runs of functions that must not run twice, and retries.
        self.writes_inside = 0
        self.retried_inside = False
        # Whether a request with an idempotency key may have been sent inside one of its attempts.
        self.sent_keyed_write = False
        # Set while two runs of a hedged attempt may race. It is called before a call inside that is not idempotent.
        self.before_write: Callable[[], None] | None = None
        # For adapters: what must stay the same across attempts, such as an idempotency key.
        self.memo: dict[Hashable, Any] = {}
        # The last attempt ran into a deadline that had been lifted, because its limit was handed on before that.
        self.was_cut_needlessly = False
        # How the last attempt ended.
        self._result_or_error: object = None
        self._raised = False
        self._verdict = IGNORED
        self._took = 0.0
        self._first_ended_at = began
        # Whether any attempt may have reached the dependency.
        self._reached = False
        self._stop: Stop | None = None

    # Time

    @property
    def deadline(self) -> float:
        """When the caller wants the call to end, or NEVER. The automatic total timeout is not the caller's wish.

        It is worked out each time, since a deadline ends with its block, and this call may outlive that.
        """
        ends_at, scope = NEVER if self._state.settings.total_is_automatic else self._total_ends_at, self._outer
        if (seconds := serving.seconds_per_call()) is not None:
            # The request's deadline has been lifted. Its caller still waits, so the call must not queue for minutes.
            has_own = self._adapter.dependency._has_own_timeout
            ends_at = min(ends_at, self.began + (self._state.settings.total_timeout if has_own else seconds))
        while scope is not None:
            ends_at, scope = min(ends_at, scope.ends_at), scope.outer
        return ends_at

    def seconds_left(self, now: float) -> float:
        return min(self._total_ends_at, self.deadline) - now

    def longest_attempt(self, now: float) -> float:
        """How long an attempt that starts now could take if there were no deadline."""
        return min(self._state.longest_attempt, self._total_ends_at - now)

    def extend_automatic_timeout(self, seconds: float) -> None:
        """The automatic total timeout makes room for attempts and backoff. Queues have bounds of their own."""
        if self._state.settings.total_is_automatic:
            self._total_ends_at += seconds

    @property
    def may_wait(self) -> bool:
        return waiting.may_wait(is_async=self.is_async)

    @property
    def brief_wait(self) -> float:
        return waiting.brief_wait()

    @property
    def skips_waits(self) -> bool:
        return self._adapter.holds_locks or waiting.are_skipped(self._state.settings.name)

    # What the attempts report

    def record(self, result_or_error: object, verdict: Verdict, took: float, *, raised: bool) -> None:
        if not self.attempts:
            self._first_ended_at = clock.now()
        self.attempts += 1
        self._result_or_error, self._verdict, self._took, self._raised = result_or_error, verdict, took, raised
        self._reached = self._reached or not verdict.unsent

    def refused(self, error: Exception) -> None:
        """An attempt could not start. After a real failure, that failure is still what the caller sees."""
        self.is_over = True
        if not isinstance(error, SeawallError):
            self._result_or_error, self._verdict, self._raised = error, IGNORED, True
            return
        name = error.dependency = self._state.settings.name
        reason = error.reason if isinstance(error, Rejected) else "deadline"
        with self._state.lock:
            self._state.rejections += 1
        events.emit(Refused(name, reason, str(error)))
        if self.attempts:
            self._stop = reason, f"the next attempt was refused ({reason.replace('_', ' ')})"
        else:
            self._result_or_error, self._verdict, self._raised = self._adapter.own_error(error), REJECTED, True

    # Retrying

    def pauses_before_retry(self, *, is_async: bool) -> Iterator[Pause]:
        """Yield the waits before the next attempt, or none and set `is_over`."""
        settings, verdict, self.is_async = self._state.settings, self._verdict, is_async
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
        is_owed = self.was_cut_needlessly and settings.retry is not None and settings.retry.budget == "auto"
        if self._stop is None and not is_owed:
            self._stop = self._why_the_dependency_says_no(wait)
        if self._stop is None:
            yield from self._retry(wait)
        else:
            self.is_over = True

    def _retry(self, wait: float) -> Iterator[Pause]:
        name, status = self._state.settings.name, self._verdict.status
        events.emit(Retrying(name, self._adapter.target, self.attempts + 1, wait, self._error, status))
        self._adapter.prepare_retry()
        with trail.pending_write(self._adapter.has_effect):
            yield Sleep(wait)
            yield from self._hold_back_last_attempt()

    def _why_not_retry(self, wait: float) -> Stop | None:
        settings, verdict = self._state.settings, self._verdict
        # A timeout can come before the error of an inner layer that has run out of retries.
        inner_has_retried = verdict.timed_out and self.retried_inside
        inner_gave_up = are_retries_exhausted(self._result_or_error, asking=id(self._state))
        if (verdict.retries_exhausted or inner_has_retried or inner_gave_up) and not self.was_cut_needlessly:
            return "spent", "a layer nearer the failure has given up"
        if settings.retry is None:
            return "retries_off", "retries are off"
        if overrides.in_force(settings.name, "retries"):
            return "override", "an override has switched retries off"
        if self.attempts >= settings.retry.attempts:
            return "attempts", "no attempts are left"
        if unsafe := self._adapter.why_unsafe(self._result_or_error, verdict):
            return "unsafe", unsafe
        if self.writes_inside:
            return "unsafe", "a call inside it is not idempotent"
        if verdict.timed_out and not self.was_cut_needlessly and serving.is_short_of_workers():
            return "workers_busy", "the server is short of workers"
        if self.seconds_left(clock.now()) - wait <= min(self._took, _LEAST_SHARE_FOR_A_RETRY * settings.timeout):
            return "deadline", f"there is no time for a wait of {duration(wait)} and another attempt"
        return None

    def _why_the_dependency_says_no(self, wait: float) -> Stop | None:
        state, admission, retry = self._state, self._state.admission, self._state.settings.retry
        may_wait, now, asked = self.may_wait, clock.now(), self._verdict.retry_after or 0.0
        # With no deadline it is probably a job, and giving up would only bring the next job sooner.
        competes = signal_of(self._verdict) is Signal.THROTTLED and self.deadline != NEVER
        with state.lock:
            is_open = admission.is_open(self.route)
            may_wait = may_wait or now < admission.restart_began(self.route) + self.brief_wait
            if admission.stops_retries(self.route, now, wait) or (is_open and not may_wait):
                return "failing", "the dependency keeps failing"
            is_automatic = retry is not None and retry.budget == "auto"
            # A retry that waits for the breaker to close adds nothing to the load while the dependency is down.
            if state.budget is None or (is_automatic and is_open and not self._verdict.timed_out):
                return None
            if is_automatic and admission.allows_free_retry(self.route, asked, competes_for_quota=competes):
                state.budget.spend(now, state.calls)
                return None
            if is_automatic and not self._verdict.timed_out and admission.mostly_fails(self.route):
                return "failing", "the dependency keeps failing"
            if state.budget.spend(now, state.calls):
                return None
        return "budget", "the budget is empty"

    def _hold_back_last_attempt(self) -> Iterator[Pause]:
        """With little other traffic, backoff alone would use up every attempt in the first moment of a restart.

        So after two quick failures, the last attempt waits until some call succeeds, or a restart would be over.
        """
        state, settings, verdict = self._state, self._state.settings, self._verdict
        is_last = settings.retry is not None and 2 <= self.attempts == settings.retry.attempts - 1
        wait = settings.breaker._longest_wait if settings.breaker else 0.0
        if not (is_last and wait) or verdict.timed_out or verdict.conflict or self.skips_waits:
            return
        now, latch, host = clock.now(), Latch(), self.route[1]
        share = _HOLD_FROM + (_HOLD_UP_TO - _HOLD_FROM) * clock.draw()
        latest = self.deadline - seconds_to_keep(settings.timeout, self.deadline - self.began, host.history.latency)
        until = min(self._first_ended_at + (verdict.retry_after or 0.0) + share * wait, latest - 0.01)
        may_wait = self.may_wait
        with state.lock:
            if not may_wait:
                until = min(until, state.admission.restart_began(self.route) + self.brief_wait)
            if until <= now or not host.watch_for_success(latch, since=self._first_ended_at):
                return
        try:
            yield Until(latch, until - now)
        finally:
            with state.lock:
                host.stop_watching(latch)
        self.extend_automatic_timeout(waited := clock.now() - now)
        events.emit(Waited(settings.name, self._adapter.target, "recovery", waited))

    # The end

    def conclude(self) -> Any:
        """Return the last result or raise the last error, annotated for the layers above."""
        if self._verdict.outcome is not Outcome.SUCCESS:
            self._annotate()
        self.report(self._verdict)
        if self._raised:
            raise self._hand_over()
        return self._hand_over()

    def report(self, verdict: Verdict) -> None:
        if events.listeners and not self._nested:
            name, target, seconds = self._state.settings.name, self._adapter.target, clock.now() - self.began
            events.emit(CallEnded(name, target, self.attempts, verdict.outcome, verdict.timed_out, seconds))

    def _hand_over(self) -> Any:
        """An error's traceback refers to this call, so keeping the error would make a cycle."""
        result_or_error, self._result_or_error = self._result_or_error, None
        return result_or_error

    @property
    def _error(self) -> BaseException | None:
        return self._result_or_error if isinstance(self._result_or_error, BaseException) else None

    def _annotate(self) -> None:
        """Say on the error or response why retrying stopped, and that the layers above must not retry."""
        if self._nested:
            return self._annotate_silently()
        unavailable, note = self._verdict.outcome in UNAVAILABLE, None
        if unavailable:
            trail.record_retries_exhausted()
        if self.attempts > 1 or (self.attempts and unavailable):
            reason, why = self._stop or ("not_transient", "the error is not transient")
            name, left = self._state.settings.name, duration(max(0.0, self.seconds_left(clock.now())))
            what = "not retried" if self.attempts == 1 else f"gave up after {self.attempts} attempts"
            # The nominal timeout of a dependency that has none of its own would only confuse.
            time = f"{left} left; " if self._adapter.dependency._has_own_timeout or self.deadline < NEVER else ""
            note = f"{name}: {what}, {why}; {time}last error {describe_end(self._error, self._verdict.status)}"
            if unavailable:
                events.emit(GaveUp(name, self._adapter.target, reason, note))
        info = RetryInfo(id(self._state), unavailable or self.attempts > 1, self._reached, note, self.sent_keyed_write)
        return attach_retry_info(self._result_or_error, info._replace(transient=self._verdict.outcome in RETRYABLE))

    def _annotate_silently(self) -> None:
        """Leave the retrying to the layers above. They must still not start one beside a thread that is at work."""
        is_running = self.thread_ended is not None and not self.thread_ended.is_open
        by = id(self) if is_running else id(self._state)
        attach_retry_info(self._result_or_error, RetryInfo(by, is_running, self._reached, None))
