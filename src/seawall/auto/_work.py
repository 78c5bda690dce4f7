"""One request or Celery task, as the patched clients see it: what failed during it, and how long its calls may take."""

from asyncio import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol, Self

from seawall._calls import serving, trail
from seawall._server.request_calls import enclosing_request
from seawall._util import clock
from seawall._util.forks import after_fork
from seawall.auto import _hook, _patching, _settings

_MOST_TIMED_OUT = 100
# An event loop's timer can go off this early.
_TIMER_SLACK = 0.002


class Releasable(Protocol):
    def release(self) -> None: ...


class Work:
    """`with work:` goes around a task, or around a request's handler inside the middleware."""

    def __init__(self, idle_timeout: float | None = None) -> None:
        # A task has no deadline. Instead, each of its calls may be silent for this long.
        self.idle_timeout = idle_timeout
        self.is_over = self.has_used_executor = self._has_seen_failure = False
        # The host whose failure has not been followed by a success, and the status that stands for that failure.
        self.failure: tuple[str, int] | None = None
        # Only for observing, since the middleware then has no deadline to lift.
        self.has_written = False
        self.began = clock.now()
        self.running: set[Releasable] = set()
        self.timed_out: set[str] = set()
        self._trail = trail.current.get()

    def __enter__(self) -> Self:
        self._token = current.set(self)
        # An unseen write may be under way at any time, and a handler is never cancelled during a write.
        self._writing_request = enclosing_request() if _hook.has_unseen_writes() else None
        if self._writing_request is not None:
            self._writing_request.call_began(None, is_write=True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._writing_request is not None:
            self._writing_request.call_ended(None, is_write=True, had_effect=False)
        if self.has_used_executor and isinstance(error, CancelledError) and (request := enclosing_request()):
            # The handler's threads cannot be cancelled with it, and must not run on without a deadline.
            request.deadline.is_kept = request.deadline.ends_at <= clock.now() + _TIMER_SLACK
        self.is_over = True
        with suppress(ValueError):  # an abandoned coroutine, closed by the garbage collector in another context
            current.reset(self._token)

    # Lifting the deadline early

    def before_write(self) -> None:
        """A write that was cut for a late start may have happened, and a retry loop would then send it again."""
        if 0.5 < self._share_of_time_used() < 1:
            serving.note_effect()

    def _share_of_time_used(self) -> float:
        """From 0 to 1. It is 0 if the request has no deadline, or no longer has one."""
        if (request := enclosing_request()) is None:
            return 0.0
        ends_at = request.deadline.ends_at
        return 1.0 if ends_at <= (now := clock.now()) else (now - self.began) / (ends_at - self.began)

    # Failures

    def note_failure(self, host: str, status: int) -> None:
        self.failure, self._has_seen_failure = (host, status), True

    def note_timeout(self, endpoint: str) -> None:
        if len(self.timed_out) < _MOST_TIMED_OUT:
            self.timed_out.add(endpoint)

    def respond(self, status: int) -> int:
        """The response starts. Returns its status: a 500 that follows a dependency's failure becomes 503 or 504.

        That does not depend on the error, which a library may have wrapped and the handler may have caught.
        """
        self.is_over = True
        if status < 500:
            # Nobody waited for these calls, so they are background work, which the deadline must not cut.
            for call in self.running.copy():
                call.release()
        return self._status_for_error() if status == 500 else status

    def _status_for_error(self) -> int:
        if self.failure is not None:
            return self.failure[1]
        # The calls to a database do not pass through here, and only leave their mark on the trail.
        if self._trail is not None and self._trail.retries_exhausted and not self._has_seen_failure:
            return 504 if clock.now() - self.began >= 0.9 * _settings.current.timeout else 503
        return 500


class ObservedRequest(Work):
    def _status_for_error(self) -> int:
        return 500


# What the frameworks' patches put around each request.
request_type: type[Work] = Work

current: ContextVar[Work | None] = ContextVar("seawall.auto.work", default=None)


def under_way() -> Work | None:
    work = current.get()
    return None if work is None or work.is_over else work


def note_write() -> None:
    """A write that is not a call of ours is about to be sent. It lifts the deadline, and keeps an idempotency key."""
    serving.note_effect()
    if not _settings.current.observe_only:
        trail.record_write()


def assume_unseen_writes() -> None:
    """A loaded library's writes cannot be seen. From now on one is assumed, as soon as a deadline could split it."""

    def before_attempt() -> None:
        if (work := under_way()) is not None and work._share_of_time_used() > 0.5:
            serving.note_effect()

    _patching.replace(serving, "before_attempt", before_attempt)


# A pool's worker that is forked inside a request never leaves that request.
after_fork(lambda: current.set(None))
