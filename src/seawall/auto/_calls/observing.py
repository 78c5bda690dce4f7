"""Observe-only mode: the substitute for `HostCall`, which is mixed into each library's own kind of call."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from seawall._calls import trail
from seawall._calls.deadlines import NEVER
from seawall._util import clock, watchdog
from seawall.auto import _settings
from seawall.auto._calls.call import Arguments, HostCall, Keywords, R, latest
from seawall.auto._notices import notify


class ObservedHostCall(HostCall):
    """It is counted, and gives its client no limit."""

    _cancel_notice: Callable[[], None] | None = None

    def run(self, send: Callable[..., R], arguments: Arguments, keywords: Keywords) -> R:
        with self._hiding_write():
            return super().run(send, arguments, keywords)

    async def arun(self, send: Callable[..., Awaitable[R]], arguments: Arguments, keywords: Keywords) -> R:
        with self._hiding_write():
            return await super().arun(send, arguments, keywords)

    def _hiding_write(self) -> AbstractContextManager[None]:
        """Without `seawall run`, this write would not keep the request's idempotency key."""
        return trail.hidden() if self.has_effect and _settings.current.observe_only else nullcontext()

    def seconds_left(self) -> None:
        """This is asked before each wait on a socket. In a task, each of those would have the whole idle timeout."""
        if latest.get() is self and self.idle_timeout is not None and (attempt := self.attempt) is not None:
            spent = clock.now() - attempt.started
            if spent <= attempt.allowed:
                attempt.allowed = spent + self.idle_timeout
                self._notify_after(self.idle_timeout)

    def leave_waiting_to_client(self) -> None:
        super().leave_waiting_to_client()
        if self.attempt is not None:
            self.attempt.allowed = self.dependency.timeout
            self._notify_after(None)

    def sends_in_pieces(self, sock: Any) -> bool:
        """Not if that would give the socket's own timeout to each piece."""
        return super().sends_in_pieces(sock) and sock.gettimeout() is None

    def seconds_to_connect(self) -> None:
        return None

    def _begin(self) -> float:
        ends_at = self._end_if_enforced()
        # The dependency counts a call when it ends, which a hung one may never do.
        if ends_at != NEVER and (left := ends_at - clock.now()) > 0:
            self._notify_after(left)
        return ends_at

    def _end(self) -> None:
        self._notify_after(None)
        super()._end()

    def _notify_after(self, seconds: float | None) -> None:
        if self._cancel_notice is not None:
            self._cancel_notice()
        self._cancel_notice = None if seconds is None else watchdog.later(seconds, self._notify_of_wait)

    def _notify_of_wait(self) -> None:
        # Not every transfer of a task can be seen to move. pycurl's cannot.
        unless = "" if self.idle_timeout is None or self.has_deadline else ", unless data is flowing"
        message = f"{self.host}: observing only; a call is still waiting, and would be cut now{unless}"
        notify((self.host, "waiting"), message)

    def _end_if_enforced(self) -> float:
        # The socket and sleep patches find no call, and do nothing, unless silence is what would cut it.
        latest.set(self if self.is_blocking and self.idle_timeout is not None and not self.has_deadline else None)
        if (work := self.work) is None:
            return self.retries_end_at
        # The middleware sets no deadline in this mode, and the dependency needs one to tell what it would cut.
        self.is_never_refused = False
        has_own_time = work.has_written or work.idle_timeout is not None
        work.has_written |= self.has_effect
        if work.idle_timeout is not None and self.idle_timeout is None:
            return self.retries_end_at
        return (clock.now() if has_own_time else work.began) + _settings.current.timeout

    def _event_loop_breaker(self) -> None:
        return None
