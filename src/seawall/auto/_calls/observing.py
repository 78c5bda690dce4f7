"""Observe-only mode: the substitute for `HostCall`, which is mixed into each library's own kind of call."""

from seawall._util import clock
from seawall.auto import _settings
from seawall.auto._calls.call import HostCall, latest


class ObservedHostCall(HostCall):
    """It is counted, and gives its client no limit."""

    def seconds_left(self) -> None:
        return None

    def seconds_to_connect(self) -> None:
        return None

    def _begin(self) -> float:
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
