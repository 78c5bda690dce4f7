"""One request, from its arrival to its end. `entry.py` has the way in, and this module all that follows it."""

from asyncio import CancelledError
from collections.abc import Callable
from contextvars import Token
from typing import Self, TypeVar

from seawall._calls import deadlines, serving
from seawall._calls.deadlines import NEVER, ExtensibleScope, Scope
from seawall._calls.serving import ServedRequest
from seawall._calls.trail import Trail
from seawall._policies.shedding.queue import Priority
from seawall._server.entry import ENDED, RESPONDING, RUNNING, TIMER_SLACK, Entry
from seawall._server.events import RequestEnded, RequestFailed
from seawall._server.failures import Failure, failure_of
from seawall._server.request_calls import RequestCalls
from seawall._server.request_deadline import RequestDeadline
from seawall._server.route_config import RouteConfig
from seawall._server.tasks import Task, TaskFinder
from seawall._util import clock, events

T = TypeVar("T")

_task_finder = TaskFinder(serving.current)


class RequestContext(Entry):
    """Made by `Admission.arrive`. An adapter moves it through these stages:

        ARRIVED <---> QUEUED        waiting for a slot
           |
           | admit() or aadmit() ---> REFUSED    answer with the refusal
           v
        ADMITTED                    holds a slot and a worker
           | with request_context:
           v
        RUNNING                     the deadline and the trail are in force
           | responding() or failure()
           v
        RESPONDING                  the deadline is over, and the worker and an adaptive slot are free
           | the end of `with`, or after outlive_block() a call of leave()
           v
        ENDED

    Each step after RUNNING makes any that was left out, and does nothing if it is repeated.
    """

    # Set when the `with` block is entered.
    _deadline: RequestDeadline
    _calls: RequestCalls
    _tokens: tuple[Token[Scope | None], Token[ServedRequest | None]]

    def __init__(self, route_config: RouteConfig, priority: Priority, method: str, path: str) -> None:
        super().__init__(route_config, priority, method, path)
        self.trail = Trail()
        self._status: int | None = None
        self._responded_at = self.arrived
        self._may_cancel = self._outlives_block = False

    def __enter__(self) -> Self:
        self._start_deadline()
        calls = self._calls = RequestCalls(self._deadline, self._claim, has_trusted_deadline=self._has_trusted_deadline)
        self._tokens = deadlines.current.set(self._deadline), serving.current.set(calls)
        self.trail.__enter__()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._leave_context()
        if not self._outlives_block:
            self.leave(measured=error is None or isinstance(error, Exception))

    # While the handler runs

    @property
    def is_writing(self) -> bool:
        """Whether the handler is in the middle of an effect, or has had one since its stream's last message."""
        return self.stage in (RUNNING, RESPONDING) and self._deadline.is_writing

    @property
    def is_calling(self) -> bool:
        """Whether one of the handler's protected calls is under way."""
        return self.stage in (RUNNING, RESPONDING) and self._deadline.is_calling

    async def with_tasks(self, use: Callable[[list[Task]], T]) -> T:
        """Call `use` with the unfinished tasks that run the handler, or that it has started."""
        return await _task_finder.with_tasks(self._calls, use) if self.stage in (RUNNING, RESPONDING) else use([])

    def cancel_when_late(self, if_still_running: Callable[[], None] | None = None) -> None:
        """Cancel the current task at the deadline, unless the response has started or there has been an effect.

        `if_still_running` is called if that does not end it, as on a thread. It may answer with `late_failure`.
        """
        if self._deadline.ends_at != NEVER:
            self._may_cancel = True
            self._deadline.arm()
            self._deadline.if_still_running = if_still_running

    def bound_stream(self, ends_at: float) -> None:
        """Add a deadline that goes on after the response has started, up to the request's end."""
        self._deadline.stream_scope = scope = ExtensibleScope(ends_at, NEVER)
        deadlines.current.set(scope)

    def late_failure(self) -> Failure:
        """What to answer for a handler that runs on. It keeps its slot and its spent deadline until it ends."""
        return self._report(self._timeout_failure(), None)

    def cancel_now(self) -> None:
        """After `late_failure`: the handler has come back from its thread, and has nobody to answer."""
        if self._may_cancel and self.stage is RUNNING:
            self._deadline.expire_now()

    def keep_deadline(self) -> None:
        """The handler's thread runs on although its task was cancelled, so the deadline must outlast the response."""
        self._deadline.is_kept = True

    def suspend(self) -> float:
        """The handler begins to wait for its client. Give the result to `resume` when the wait is over."""
        if (limiter := self._limiter) is not None:
            with limiter.lock:
                limiter.shedder.suspend(self._ticket)
        if self._claim is not None:
            self._claim.suspend()
        return clock.now()

    def resume(self, began: float) -> None:
        """The wait for the client, as in an upload, is over. Its length says nothing about the load."""
        if (limiter := self._limiter) is not None:
            with limiter.lock:
                limiter.shedder.resume(self._ticket)
        if self.stage is RUNNING:
            seconds = clock.now() - began
            self.upload_seconds += seconds
            if self._claim is not None:
                self._claim.resume(seconds)
            # Extend the deadline by the upload time. Otherwise a slow network could make a write time out.
            if not self._may_cancel and not self._obeys_client:
                self._deadline.ends_at += seconds

    # The end

    def responding(self, status: int | None = None, *, measured: bool = True) -> None:
        """The response starts. Unless it is `measured`, the time that it took says nothing about the service.

        An adaptive slot is freed here, since the rest goes at the client's pace. A fixed one is held to the end.
        """
        self._status = status or self._status
        if self.stage is not RUNNING:
            return
        self.stage, self._calls.is_open = RESPONDING, False
        now = self._responded_at = clock.now()
        is_trusted = self._has_trusted_deadline
        # An untrusted client's deadline may have cut this request short, and must not get others refused.
        if not is_trusted and now >= self._deadline.ends_at - TIMER_SLACK:
            measured = False
        self._end_deadline()
        if (claim := self._claim) is not None:
            claim.learn(self._status, self.upload_seconds, self.trail, trust_timing=measured and is_trusted)
            claim.release()
        if (limiter := self._limiter) is not None:
            is_hung = measured and limiter.note_ending(self, self._method, self._path, self._status, now)
            if limiter.shedder.adaptive is not None:
                self._free_slot(now, measured=measured and not is_hung)

    def sending_message(self) -> None:
        """The handler has a message for its stream. Whatever it wrote before that is taken to be complete."""
        self.responding(200)
        self._deadline.has_new_effect = False

    def failure(self, error: BaseException) -> Failure | None:
        """What to answer for an error that left the handler, or None if the error must pass. Call it inside `with`."""
        failure, cancelled = failure_of(error), isinstance(error, CancelledError)
        self.responding(measured=isinstance(error, Exception) or (self._may_cancel and self._deadline.expired))
        if self.was_cancelled(error):
            failure = self._timeout_failure()
        if failure is not None:
            return self._report(failure, None if cancelled else error)
        self._status = self._status or (None if cancelled else 500)
        return None

    def was_cancelled(self, error: BaseException) -> bool:
        """After `responding`: whether this error is the cancellation from `cancel_when_late`, and nobody else's."""
        is_ours = self._may_cancel and self._deadline.expired and not self._deadline.cancelled_by_others
        return is_ours and isinstance(error, CancelledError)

    def outlive_block(self) -> None:
        """The response goes on after the `with` block, as a WSGI stream does. Call `leave` when it is over."""
        self._outlives_block = True

    def leave(self, *, measured: bool = True) -> None:
        if self.stage is ENDED:
            return
        self.responding(measured=measured)
        self.stage = ENDED
        if self._deadline.stream_scope is not None:
            self._deadline.stream_scope.ends_at = NEVER
        if self._limiter is not None:
            self._free_slot(clock.now(), measured=False)
        if events.listeners:
            config, waited = self.route_config, 0.0 if self.began == NEVER else self.began - self.arrived
            seconds, degraded = self._responded_at - self.arrived, bool(self.trail.degraded)
            events.emit(
                RequestEnded(config.server, config.route, self.priority, self._status, waited, seconds, degraded)
            )

    @property
    def _has_trusted_deadline(self) -> bool:
        return not self._obeys_client or self._client_timeout == self.timeout

    def _start_deadline(self) -> None:
        timeout = self.route_config.timeout
        seconds = self._client_timeout if self._obeys_client and self._client_timeout is not None else timeout
        self._deadline, self.stage = RequestDeadline(self.arrived + seconds, timeout), RUNNING

    def _end_deadline(self) -> None:
        self._deadline.end(has_succeeded=self._status is not None and self._status < 500)
        if self._may_cancel:
            self._deadline.disarm()
            # The callback refers to this object, and the cycle would leave every request to the garbage collector.
            self._deadline.if_still_running = None

    def _leave_context(self) -> None:
        self.trail.__exit__()
        try:
            deadlines.current.reset(self._tokens[0])
            serving.current.reset(self._tokens[1])
        except ValueError:  # the block was left in another context than it was entered in
            pass

    def _timeout_failure(self) -> Failure:
        made_calls = self._deadline.calls_inside > 0
        return Failure(504, "timeout", retries_exhausted=self.trail.retries_exhausted or made_calls)

    def _report(self, failure: Failure, error: BaseException | None) -> Failure:
        config, seconds, self._status = self.route_config, clock.now() - self.arrived, failure.status
        config.counts.failed += 1
        events.emit(RequestFailed(config.server, config.route, failure.status, failure.reason, seconds, error))
        return failure
