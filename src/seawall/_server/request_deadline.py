"""A request's deadline, and the rule that it never splits a write.

The deadline refuses and cuts calls, and under asyncio it may cancel the handler. Once the request has had an effect it
does none of these: it is *lifted*, and each later call is bounded by its own timeout.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from seawall._calls.cancel_scope import CancelScope
from seawall._calls.deadlines import NEVER, Scope
from seawall._calls.serving import RunningCall

# How long a cancelled handler has to end by itself, and how often one that cannot be cancelled yet is looked at.
_GRACE = 0.05


class RequestDeadline(CancelScope):
    """`timeout` is the route's. `if_still_running` is called once if the handler outlasts its cancellation."""

    __slots__ = (
        "calls",
        "has_new_effect",
        "if_still_running",
        "is_kept",
        "is_lifted",
        "seconds_per_call",
        "stream_scope",
        "timeout",
        "writes",
    )

    def __init__(self, ends_at: float, timeout: float) -> None:
        super().__init__(ends_at)
        self.timeout = timeout
        self.if_still_running: Callable[[], None] | None = None
        # A gRPC caller's deadline, which goes on after the response has started.
        self.stream_scope: Scope | None = None
        self.is_lifted = False
        # There has been an effect since the handler last sent a message of its stream.
        self.has_new_effect = False
        # The handler was cancelled and its thread runs on, so the deadline must outlast the response.
        self.is_kept = False
        self.seconds_per_call: float | None = None
        # The calls and writes under way, which several threads may report. Each operation on these two is atomic,
        # which `+= 1` would not be.
        self.calls: dict[RunningCall, None] = {}
        self.writes: list[None] = []

    @property
    def latest_end(self) -> float:
        return NEVER

    def end(self, *, has_succeeded: bool) -> None:
        """The response has started. What runs on, such as a stream or a background task, has no deadline.

        A handler that succeeded without waiting for a call has left it as background work, so that is extended too.
        """
        if not self.is_kept:
            self.ends_at, self.seconds_per_call = NEVER, None
            if has_succeeded and self.calls:
                self._extend_calls()

    # Effects

    @property
    def is_writing(self) -> bool:
        return self.has_new_effect or bool(self.writes)

    @property
    def is_calling(self) -> bool:
        return bool(self.calls or self.writes)

    def note_effect(self) -> None:
        self.has_new_effect = True
        if not self.is_lifted:
            self._lift()

    def _lift(self) -> None:
        self.is_lifted = True
        if self.ends_at != NEVER and self.timeout != NEVER:
            self.seconds_per_call = self.timeout
        self.ends_at = NEVER
        if self.stream_scope is not None:
            self.stream_scope.ends_at = NEVER
        self._extend_calls()

    def _extend_calls(self) -> None:
        # They are in the order in which they began, so a call is extended before those inside it.
        for call in list(self.calls):
            call.extend()

    # Cancelling the handler

    def watch(self, now: float) -> None:
        if not self.is_lifted:
            super().watch(now)

    def expire_now(self) -> None:
        if not self.expired and not self.is_lifted:
            self._cancel_task()

    def _expire(self) -> None:
        if self.is_lifted:
            return
        if self.writes:
            # If the write has its effect, the handler must go on. So wait to see.
            self._handle = self._task.get_loop().call_later(_GRACE, self._expire)
            return
        if not _awaits_a_thread(self._task):
            self.expire_now()
        self._handle = self._task.get_loop().call_later(_GRACE, self._look_again)

    def _look_again(self) -> None:
        tell = None
        if self.expired or not self.is_writing:
            tell, self.if_still_running = self.if_still_running, None
        if not self.expired:
            self._expire()
        if tell is not None:
            tell()


def _awaits_a_thread(task: "asyncio.Task[Any]") -> bool:
    """Whether the task waits for a `def` endpoint under an older anyio, such as 4.9.

    Cancelling it there leaves the thread running, while FastAPI closes the database session that the thread is using.
    Newer releases of anyio wait for the thread themselves, in a coroutine with another name.
    """
    innermost: Any = task.get_coro()
    while hasattr(inner := getattr(innermost, "cr_await", None), "cr_await"):
        innermost = inner
    return getattr(innermost, "__name__", None) == "run_sync_in_worker_thread"
