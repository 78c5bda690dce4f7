"""One try at a dependency: how long it may take, the slots that it holds, and what its end tells the dependency.

An attempt is NEW until it is admitted, RUNNING while its function runs, ENDED while its result is recorded, and then
RELEASED. One that is refused goes straight to RELEASED. `admission.py` is the way in, and `call.py` decides what
follows a failure.

There is one fast path: `start_quickly` and most of `returned`. They serve a first attempt while all is well,
and then only count. A test holds them to the same results as the general path.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import Token
from enum import Enum, auto
from typing import Any, TypeVar, cast

from seawall._calls import overrides, serving, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.call import Call
from seawall._calls.call_events import AttemptEnded, CallEnded, TimedOut
from seawall._calls.cancel_scope import CancelScope
from seawall._calls.classify.verdicts import FAILED, IGNORED, SUCCESS, TIMED_OUT, UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER, Scope, current, innermost
from seawall._calls.errors import AttemptTimeout, DeadlineExceeded
from seawall._calls.signals import signal_of
from seawall._policies.admission.controller import Route
from seawall._policies.admission.ticket import AttemptResult, Ticket
from seawall._util import clock, events
from seawall._util.text import duration

F = TypeVar("F", bound=Callable[..., Any])

# A server that was told our deadline gives up a little before it. That is still the deadline's doing.
_NEAR_THE_END_SECONDS = 0.05
_NEAR_THE_END_SHARE = 0.25
_TIMER_SLACK = 0.001

# Looked up once, since every call uses them.
_current_scope, _enter_scope, _leave_scope = current.get, current.set, current.reset
_current_request = serving.current.get


class AttemptStage(Enum):
    NEW = auto()
    RUNNING = auto()
    ENDED = auto()
    RELEASED = auto()


NEW, RUNNING, ENDED, RELEASED = AttemptStage


class Attempt(CancelScope):
    """It is also the scope that `time_left()` reads while the function runs."""

    __slots__ = (
        "_allowed_at_first",
        "_call",
        "_token",
        "_trail",
        "adapter",
        "allowed",
        "holds",
        "number",
        "owner",
        "request",
        "route",
        "stage",
        "started",
        "state",
        "ticket",
    )

    call_type = Call

    # Set at admission: the fault domains that it passes, and its place among all the dependency's attempts.
    route: Route
    number: int
    _token: Token[Scope | None]

    def __init__(self, adapter: CallAdapter, call: Call | None) -> None:
        """The first attempt, or with `call` a later one. It holds nothing yet."""
        self.adapter = adapter
        self.state = state = adapter.dependency._state
        self._call = call
        self.stage = NEW
        # The attempt at the same dependency that this one runs inside. That one has the slots and does the retrying.
        self.owner: Attempt | None = None
        # None for an attempt that started quickly, until it needs one.
        self.ticket: Ticket | None = None
        # The attempt itself, its thread and its stream each hold the slots. The last to end frees them.
        self.holds = self.calls_inside = 0
        self.started = clock.now()
        self.allowed = state.longest_attempt
        # Set only if the attempt is extended.
        self._allowed_at_first = 0.0
        # The inbound request that the call is made for, if any.
        self.request = _current_request()
        if self.request is not None and serving.before_attempt is not None:
            serving.before_attempt()
        self.outer = _current_scope()
        if self.outer is not None:
            self._look_at_outer_scopes()

    @property
    def call(self) -> Call:
        """The logical call that this is an attempt of. It is made on first use: a healthy call never needs it."""
        if self._call is None:
            self._call = self.call_type(self.adapter, self.state, self.started, self.outer, self.owner is not None)
        return self._call

    # Starting

    def start_quickly(self) -> bool:
        """Start, if this is a first attempt and all is well. Otherwise it must go through `admission`."""
        if self.owner is not None or self._call is not None:
            return False
        state = self.state
        is_refused = self.request is not None and self.request.refuses(state.settings.name, self.adapter.host)
        with state.lock:
            state.calls += 1
            if is_refused or not state.allows_quick_start or overrides.active or self.allowed <= 0.0:
                return False
            if (route := state.admission.start_quickly(self.adapter.endpoint)) is None:
                return False
            self.number = state.attempts = state.attempts + 1
            self.route = route
            self.holds = 1
        self.run(self.allowed)
        return True

    def begin_at(self, now: float) -> None:
        """Work out the attempt's time afresh, after a wait."""
        self.allowed = min(self._own_timeout(), self.call.seconds_left(now))
        self.started = now

    def run(self, seconds: float) -> None:
        """The function is about to be called, and has this long."""
        self.ends_at = self.started + seconds
        self._token = _enter_scope(self)
        is_write = self.adapter.has_effect
        self._trail = trail.record_write() if is_write else None
        if self.request is not None:
            self.request.call_began(self, is_write=is_write)
        self.stage = RUNNING
        if self.outer is not None:
            self._count_in_outer_scopes(+1)

    def intercepted(self, function: F, *, is_async: bool) -> F:
        """The function, or what a test has put in its way."""
        intercept = self.state.intercept
        return function if intercept is None or self.owner is not None else cast(F, intercept(self, function, is_async))

    # Ending

    def returned(self, result: object) -> bool:
        """Take the function's result. True if it goes straight to the caller; otherwise `call` says what follows."""
        now, state, adapter = clock.now(), self.state, self.adapter
        verdict = SUCCESS if type(result) in adapter.plain_types else adapter.judge_result(result)
        if verdict is SUCCESS and self._call is None and self.holds == 1 and now <= self.ends_at:
            with state.lock:
                if state.admission.succeed_quickly(self.route, now, now - self.started):
                    state.successes += 1
                    self.holds = 0
                    self.ends_at = NEVER
                    self.stage = RELEASED
            if self.stage is RELEASED:
                _leave_scope(self._token)
                if self.request is not None:
                    is_write = adapter.has_effect
                    self.request.call_ended(self, is_write=is_write, had_effect=is_write)
                if events.listeners:
                    self._report_quick_success(now)
                return True
        self._end(result, verdict, raised=False)
        return False

    def raised(self, error: Exception) -> None:
        """Take the function's error, or the refusal to start it. `call` says what follows."""
        if self.stage is RUNNING:
            self._end(error, self.adapter.judge_error(error), raised=True)
        else:
            self._release()
            self.call.refused(error)

    def interrupted(self, error: BaseException) -> None:
        """Take whatever came out of the function after we cancelled it for being late."""
        timeout = self.timeout_error()
        # Judged first: what the function raised while it was being stopped says nothing about the request.
        verdict = self.adapter.judge_error(timeout)
        timeout.__cause__ = error
        self._end(timeout, verdict, raised=True)

    def abandon(self) -> None:
        """The caller has left, at whatever point: give back all that is held. Only a timeout that came first counts."""
        if self.stage is RUNNING:
            self.call.inner_verdict = None
            self._end(None, TIMED_OUT if clock.now() >= self.ends_at else IGNORED, raised=False)
        self._release()
        self.call.report(IGNORED)

    @property
    def is_short(self) -> bool:
        """Whether a deadline left it less than the full timeout."""
        if (owner := self.owner) is not None:
            return owner.is_short or self.started + self.allowed < owner.started + owner.allowed - 1e-6
        return self.allowed < self.state.settings.timeout

    def timeout_error(self) -> Exception:
        name, limit = self.state.settings.name, duration(self.allowed)
        if self.is_short:
            message = f"{name}: {self.adapter.target} did not answer in the {limit} that the deadline left"
            return self.adapter.own_error(DeadlineExceeded(message, dependency=name))
        message = f"{name}: {self.adapter.target} did not answer within the timeout of {limit}"
        return self.adapter.own_error(AttemptTimeout(message, dependency=name))

    def keep_slot(self) -> Callable[[], None]:
        """Keep the slot past the attempt's end, for a stream or a thread. Calling the result, once or more, lets go."""
        holder = self.owner or self
        with self.state.lock:
            kept = [holder] if holder.holds else []
            holder.holds += len(kept)

        def let_go() -> None:
            try:
                holder = kept.pop()
            except IndexError:
                return
            holder._let_go()

        return let_go

    def _let_go(self) -> None:
        with self.state.lock:
            self._drop_hold()
        self.state.announce()

    def _release(self) -> None:
        """Drop the attempt's own hold on its slots, once. A signal's exception can come between any two steps."""
        with self.state.lock:
            if self.stage is not RELEASED and self.holds:
                self._drop_hold()
            self.stage = RELEASED
        self.state.announce()

    def _drop_hold(self) -> None:
        self.holds -= 1
        if not self.holds:
            self.state.admission.release(self.route, self._own_ticket(), clock.now())

    def _own_ticket(self) -> Ticket:
        if self.ticket is None:
            self.ticket = Ticket(self.allowed, held=len(self.route))
        return self.ticket

    def _end(self, result_or_error: object, verdict: Verdict, *, raised: bool) -> None:
        now, call = clock.now(), self.call
        call.was_cut_needlessly = verdict.timed_out and self._has_met_its_old_limit(now - self.started)
        self.ends_at, self.stage = NEVER, ENDED
        with suppress(ValueError):  # an abandoned coroutine, closed by the garbage collector in another context
            _leave_scope(self._token)
        if verdict.unsent and self.calls_inside:
            verdict = verdict._replace(unsent=False)
        if verdict.unsent:
            self._count_in_outer_scopes(-1)
            trail.retract_write(self._trail)
        if self.request is not None:
            is_write = self.adapter.has_effect
            self.request.call_ended(self, is_write=is_write, had_effect=is_write and not verdict.unsent)
        call.record(result_or_error, verdict, now - self.started, raised=raised)
        if self.owner is not None:
            self.owner.call.inner_verdict = verdict
            return
        # The function may have swallowed the failure of its request, but the dependency did fail.
        inner, call.inner_verdict = call.inner_verdict, None
        if inner is not None and inner.outcome is not Outcome.SUCCESS and verdict.outcome not in UNAVAILABLE:
            verdict = inner
            if inner.outcome in UNAVAILABLE:
                self._note_swallowed_failure()
        call.route = self.route
        self._update_state(verdict, now)

    def _update_state(self, verdict: Verdict, now: float) -> None:
        state, seconds = self.state, now - self.started
        overran = verdict.outcome is Outcome.SUCCESS and seconds > self.allowed
        if overran:
            verdict = TIMED_OUT
        failed = verdict.outcome in FAILED
        timed_out = failed and verdict.timed_out
        is_short = self.is_short or self.call.was_cut_needlessly
        near_the_end = _is_near_the_end(seconds, self.allowed) or self.call.was_cut_needlessly
        result = AttemptResult(
            signal_of(verdict),
            self.started,
            now,
            self.allowed,
            self.number,
            cut_short=timed_out and near_the_end and is_short,
            retry_after=verdict.retry_after or 0.0,
            draw=clock.draw() if verdict.outcome in UNAVAILABLE else 1.0,
        )
        with state.lock:
            state.successes += verdict.outcome is Outcome.SUCCESS
            state.failures += failed
            state.timeouts += timed_out
            state.overruns += overran
            state.admission.record(self.route, self._own_ticket(), result)
        self._release()
        if timed_out and not overran and self.request is not None:
            self.request.timed_out(state.settings.name, self.adapter.host, cut_short=is_short)
        self._report_lateness(seconds, timed_out=timed_out and verdict.status is None, overran=overran)
        if events.listeners:
            name, target = state.settings.name, self.adapter.target
            events.emit(AttemptEnded(name, target, self.call.attempts, verdict.outcome, timed_out, seconds))

    def _note_swallowed_failure(self) -> None:
        trail.record_retries_exhausted()

    def _report_lateness(self, seconds: float, *, timed_out: bool, overran: bool) -> None:
        if timed_out:
            name, target = self.state.settings.name, self.adapter.target
            events.emit(TimedOut(name, target, seconds, self.allowed, self.is_short, overran))

    def _report_quick_success(self, now: float) -> None:
        name, target = self.state.settings.name, self.adapter.target
        for kind in (AttemptEnded, CallEnded):
            events.emit(kind(name, target, 1, Outcome.SUCCESS, False, now - self.started))

    # The request that it is made for

    def extend(self) -> None:
        """The request's deadline has been lifted while the attempt runs, so it may take as long as it could without."""
        longest, scope = min(self._own_timeout(), self.state.longest_attempt), self.outer
        while scope is not None:
            longest, scope = min(longest, scope.ends_at - self.started), scope.outer
        if self._call is not None:
            longest = min(longest, self._call.seconds_left(self.started))
        if longest > self.allowed + _TIMER_SLACK:
            self._allowed_at_first, self.allowed = self._allowed_at_first or self.allowed, longest
            self.ends_at = max(self.ends_at, self.started + longest)

    @property
    def latest_end(self) -> float:
        if self.request is None:
            return self.ends_at
        seconds = self.state.longest_attempt if self._call is None else self._call.longest_attempt(self.started)
        return max(self.ends_at, self.started + seconds)

    def _has_met_its_old_limit(self, seconds: float) -> bool:
        """Whether it was extended, and yet ended at the limit that its client or its server had been told before."""
        old = self._allowed_at_first
        return old > 0 and _is_near_the_end(seconds, old) and seconds < (old + self.allowed) / 2

    def _own_timeout(self) -> float:
        """A dependency with no timeout of its own is bounded by the request's, also once the deadline is lifted."""
        if self.request is None or self.adapter.dependency._has_own_timeout:
            return self.state.settings.timeout
        return self.request.seconds_per_call() or self.state.settings.timeout

    # The scopes around

    def tell_outer_attempts_of_retry(self) -> None:
        scope = self.outer
        while scope is not None:
            if isinstance(scope, Attempt):
                scope.call.retried_inside = True
            scope = scope.outer

    def _look_at_outer_scopes(self) -> None:
        """Shorten the attempt to the nearest deadline, and find its owner."""
        if not self.adapter.dependency._has_own_timeout and (own := self._own_timeout()) < self.allowed:
            self.allowed = own
        scope = self.outer = innermost()
        while scope is not None:
            if (left := scope.ends_at - self.started) < self.allowed:
                self.allowed = left
            if isinstance(scope, Attempt) and scope.state is self.state:
                self.owner = scope.owner or scope
            scope = scope.outer

    def _count_in_outer_scopes(self, change: int) -> None:
        scope = self.outer
        while scope is not None:
            scope.calls_inside += change
            if isinstance(scope, Attempt):
                if self.adapter.runs_once:
                    scope.call.writes_inside += change
                if self.adapter.is_write and scope._call is not None and scope._call.before_write is not None:
                    scope._call.before_write()
            scope = scope.outer


def _is_near_the_end(seconds: float, allowed: float) -> bool:
    return allowed - seconds <= max(_NEAR_THE_END_SECONDS, _NEAR_THE_END_SHARE * allowed)


def current_attempt() -> Attempt:
    """For a function that an executor is running: its attempt."""
    scope = current.get()
    while scope is not None and not isinstance(scope, Attempt):
        scope = scope.outer
    if scope is None:
        raise RuntimeError("no protected call is running here")
    return scope
