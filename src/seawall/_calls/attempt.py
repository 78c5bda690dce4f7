"""One try at a dependency: how long it may take, the slot and tickets that it holds, and what its end tells the
dependency's state.

A healthy call runs only `attempt_at`, `start` and `returned`. They spell out their steps, since a call costs as much
as the steps do. `admission.py` has the way in for all other cases, and `call.py` what follows a failure.
"""

from collections.abc import Callable
from contextvars import Token
from typing import TYPE_CHECKING, Any, TypeVar, cast

from seawall._calls import overrides, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.call import Call
from seawall._calls.call_events import AttemptEnded, CallEnded, TimedOut
from seawall._calls.cancel_scope import CancelScope
from seawall._calls.classify.verdicts import FAILED, IGNORED, TIMED_OUT, UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER, Scope, current, innermost
from seawall._calls.errors import AttemptTimeout, DeadlineExceeded
from seawall._calls.state import DependencyState
from seawall._policies.breaker_pair import Tickets
from seawall._util import clock, events
from seawall._util.pauses import Latch
from seawall._util.text import duration

F = TypeVar("F", bound=Callable[..., Any])

# A server that was told our deadline gives up a little before it. That is still the deadline's doing.
_NEAR_THE_END_SECONDS = 0.05
_NEAR_THE_END_SHARE = 0.25

# Python binds the method of an imported object anew for each call.
_current_scope, _enter_scope, _leave_scope = current.get, current.set, current.reset


class Attempt(CancelScope):
    """Made by `attempt_at`. Also the scope that `time_left()` reads while the function runs."""

    __slots__ = ("_call", "_token", "adapter", "allowed", "holds", "owner", "started", "state", "tickets")

    adapter: CallAdapter
    state: DependencyState
    tickets: Tickets
    started: float
    allowed: float
    # The attempt at the same dependency that this one runs inside. It has the slot, the breaker and the retries.
    owner: "Attempt | None"
    # The attempt itself, its thread and its stream each hold the slot. The last to end frees it.
    holds: int
    _call: Call | None
    _token: Token[Scope | None] | None

    if TYPE_CHECKING:

        def __init__(self) -> None: ...
    else:
        __init__ = object.__init__  # a constructor in Python costs twice what `attempt_at` does to call

    def start(self) -> bool:
        """Start, if nothing is in the way. Otherwise the executor must go through `admission`."""
        if self.owner is not None or self._call is not None:
            return False
        state = self.state
        try:  # half the cost of `with`
            state.lock.acquire()
            tickets = state.breakers.closed_tickets
            if tickets and state.is_plain and not overrides.active and self.allowed > 0.0 and state.slots.take():
                self.holds = 1
                self.tickets = tickets
                state.quick_starts += 1
            else:
                state.other_calls += 1
                return False
        finally:
            try:  # noqa: SIM105
                state.lock.release()
            except RuntimeError:  # a signal's exception ended the wait for the lock, and must pass as itself
                pass
        self.ends_at = self.started + self.allowed  # `run`, spelled out
        self._token = _enter_scope(self)
        if self.outer is not None:
            self._count_in_outer_scopes(+1)
        return True

    def run(self, seconds: float) -> None:
        self.ends_at = self.started + seconds
        self._token = _enter_scope(self)
        if self.outer is not None:
            self._count_in_outer_scopes(+1)

    def intercepted(self, function: F, *, is_async: bool) -> F:
        """The function, or what a test has put in its way."""
        intercept = self.state.intercept
        return function if intercept is None or self.owner is not None else cast(F, intercept(self, function, is_async))

    def returned(self, result: object) -> bool:
        """Take the function's result. True if it goes straight to the caller; otherwise `call` says what follows."""
        now = clock.now()
        if type(result) not in self.adapter.plain_types or now > self.ends_at or self._call is not None:
            self._end(result, self.adapter.judge_result(result), raised=False)
            return False
        state = self.state
        try:
            state.lock.acquire()
            self.ends_at = NEVER
            _leave_scope(self._token)  # type: ignore[arg-type]
            self._token = None
            state.successes += 1
            self.holds -= 1
            served = None if self.holds else state.slots.free(True)
            if not state.breakers.ignores_success:
                state.breakers.succeeded(self.tickets, now)
            elif served is None and not events.listeners:
                return True
        finally:
            try:  # noqa: SIM105
                state.lock.release()
            except RuntimeError:  # as in `start`
                pass
        state.announce(served)
        if events.listeners:
            for kind in (AttemptEnded, CallEnded):
                events.emit(
                    kind(state.settings.name, self.adapter.target, 1, Outcome.SUCCESS, False, now - self.started)
                )
        return True

    def raised(self, error: Exception) -> None:
        """Take the function's error, or the refusal to start it. `call` says what follows."""
        if self._token is None:
            call = self.call
            self._step_back(call)
            call.refused(error)
        else:
            self._end(error, self.adapter.judge_error(error), raised=True)

    def interrupted(self, error: BaseException) -> None:
        """Take whatever came out of the function after we cancelled it for being late."""
        timeout = self.timeout_error()
        # Judged first: what the function raised while it was being stopped says nothing about the request.
        verdict = self.adapter.judge_error(timeout)
        timeout.__cause__ = error
        self._end(timeout, verdict, raised=True)

    def abandon(self) -> None:
        """The caller has left, at whatever point: give back all that is held. Only a timeout that came first counts."""
        if self._token is not None:
            self.call.inner_verdict = None
            self._end(None, TIMED_OUT if clock.now() >= self.ends_at else IGNORED, raised=False)
        elif not hasattr(self, "tickets"):
            self._step_back(self.call)
        self.call.report(IGNORED)

    def _step_back(self, call: Call) -> None:
        if call.waiter is not None:
            self.leave_queue(call.waiter)
        if self.holds:
            self._let_go()

    def leave_queue(self, turn: Latch) -> None:
        with self.state.lock:
            self.holds = 0 if self.state.slots.withdraw(turn) else 1
            self.call.waiter = None

    def tell_outer_attempts_of_retry(self) -> None:
        scope = self.outer
        while scope is not None:
            if isinstance(scope, Attempt):
                scope.call.retried_inside = True
            scope = scope.outer

    def begin_at(self, now: float) -> None:
        """Work out the attempt's time afresh, after a wait."""
        self.allowed = min(self.state.settings.timeout, self.call.seconds_left(now))
        self.started = now

    @property
    def call(self) -> Call:
        """The logical call that this is an attempt of. Made on first use: a healthy call never needs it."""
        if self._call is None:
            self._call = Call(self.adapter, self.state, self.started, self.outer, self.owner is not None)
        return self._call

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

    def _let_go(self, succeeded: bool = False) -> None:
        with self.state.lock:
            self.holds -= 1
            served = None if self.holds else self.state.slots.free(succeeded)
        self.state.announce(served)

    def _look_around(self, now: float) -> None:
        scope = self.outer = innermost()
        while scope is not None:
            if scope.ends_at - now < self.allowed:
                self.allowed = scope.ends_at - now
            if isinstance(scope, Attempt) and scope.state is self.state:
                self.owner = scope.owner or scope
            scope = scope.outer

    def _count_in_outer_scopes(self, change: int) -> None:
        scope = self.outer
        while scope is not None:
            scope.calls_inside += change
            if self.adapter.runs_once and isinstance(scope, Attempt):
                scope.call.writes_inside += change
            scope = scope.outer

    def _end(self, end: object, verdict: Verdict, *, raised: bool) -> None:
        now, token, call = clock.now(), self._token, self.call
        assert token is not None
        self.ends_at, self._token = NEVER, None
        try:  # noqa: SIM105
            _leave_scope(token)
        except ValueError:  # an abandoned coroutine, closed by the garbage collector in some other context
            pass
        if verdict.unsent and self.calls_inside:
            verdict = verdict._replace(unsent=False)
        if verdict.unsent:
            self._count_in_outer_scopes(-1)
        call.record(end, verdict, now - self.started, raised=raised)
        if self.owner is not None:
            self.owner.call.inner_verdict = verdict
            return
        # The function may have swallowed the failure of its request, but the dependency did fail.
        inner, call.inner_verdict = call.inner_verdict, None
        if inner is not None and inner.outcome is not Outcome.SUCCESS and verdict.outcome not in UNAVAILABLE:
            verdict = inner
            if inner.outcome in UNAVAILABLE and not self.state.settings.observe_only:
                trail.record_retries_exhausted()
        self._update_state(verdict, now)

    def _update_state(self, verdict: Verdict, now: float) -> None:
        state, settings, seconds = self.state, self.state.settings, now - self.started
        overran = verdict.outcome is Outcome.SUCCESS and seconds > self.allowed
        if overran:
            verdict = TIMED_OUT
        failed = verdict.outcome in FAILED
        timed_out = failed and verdict.timed_out
        near_the_end = self.allowed - seconds <= max(_NEAR_THE_END_SECONDS, _NEAR_THE_END_SHARE * self.allowed)
        cut_short = timed_out and near_the_end and self.is_short
        succeeded = verdict.outcome is Outcome.SUCCESS
        with state.lock:
            state.successes += succeeded
            state.failures += failed
            state.timeouts += timed_out
            state.overruns += overran
            if timed_out and not self.is_short:
                state.slots.timed_out()
            if succeeded:
                state.breakers.succeeded(self.tickets, now)
            elif not failed or settings.breaker is None:
                state.breakers.undecided(self.tickets)
            elif cut_short:
                state.breakers.cut_short(self.tickets, now, clock.draw(), self.allowed)
            else:
                state.breakers.failed(self.tickets, now, clock.draw())
        self._let_go(succeeded)
        name, target = settings.name, self.adapter.target
        if settings.observe_only and seconds > self.allowed > 0:
            state.would("cut_short", "deadline" if self.is_short else "timeout")
        elif timed_out and verdict.status is None and not settings.observe_only:
            events.emit(TimedOut(name, target, seconds, self.allowed, self.is_short, overran))
        if events.listeners:
            events.emit(AttemptEnded(name, target, self.call.attempts, verdict.outcome, timed_out, seconds))


def attempt_at(adapter: CallAdapter, call: Call | None) -> Attempt:
    """The first attempt, or with `call` a later one. It holds nothing yet."""
    attempt = Attempt()
    attempt.adapter = adapter
    attempt.state = state = adapter.dependency._state
    attempt._call = call
    attempt._token = attempt.owner = None
    attempt.holds = attempt.calls_inside = 0
    attempt.started = clock.now()
    attempt.allowed = state.longest_attempt
    attempt.outer = outer = _current_scope()
    if outer is not None:
        attempt._look_around(attempt.started)
    return attempt


def current_attempt() -> Attempt:
    """For a function that an executor is running: its attempt."""
    scope = current.get()
    while scope is not None and not isinstance(scope, Attempt):
        scope = scope.outer
    if scope is None:
        raise RuntimeError("no protected call is running here")
    return scope
