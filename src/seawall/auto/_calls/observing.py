"""Observe-only mode: the substitute for `HostCall`, which is mixed into each library's own kind of call."""

from collections.abc import Callable

from seawall._calls.deadlines import NEVER
from seawall._util import clock, watchdog
from seawall.auto import _settings
from seawall.auto._calls.call import HostCall, latest
from seawall.auto._notices import notify


class ObservedHostCall(HostCall):
    """It is counted, and gives its client no limit."""

    _cancel_notice: Callable[[], None] | None = None

    def seconds_left(self) -> None:
        return None

    def seconds_to_connect(self) -> None:
        return None

    def _begin(self) -> float:
        ends_at = self._end_if_enforced()
        # The dependency counts a call when it ends, which a hung one may never do.
        if ends_at != NEVER and (left := ends_at - clock.now()) > 0:
            self._cancel_notice = watchdog.later(left, self._notify_of_wait)
        return ends_at

    def _end(self) -> None:
        if self._cancel_notice is not None:
            self._cancel_notice()
        super()._end()

    def _notify_of_wait(self) -> None:
        # The sockets are not watched in this mode, so a task's transfer that is moving looks like one that is not.
        unless = "" if self.idle_timeout is None or self.has_deadline else ", unless data is flowing"
        message = f"{self.host}: observing only; a call is still waiting, and would be cut now{unless}"
        notify((self.host, "waiting"), message)

    def _end_if_enforced(self) -> float:
        # The socket and sleep patches then find no call, and do nothing.
        latest.set(None)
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
