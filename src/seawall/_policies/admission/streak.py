"""The default rule for opening a breaker: a run of failures that is too long to be chance."""

import math

from seawall._policies.admission.history import History
from seawall._policies.admission.ticket import AttemptResult, Signal

# Failures in a row that open the breaker. An answer may concern one user only, so it takes more of them than silence.
_WITHOUT_ANSWER, _UNAVAILABLE, _THROTTLED = 3, 10, 30
# With no success for this long, there are no other users to shut out, and answers count like silence.
_QUIET_SECONDS = 1.0
# Failures of any kind, 500s too, open the breaker once there are this many and they have gone on for this long.
_SLOW_FAILURES, _SLOW_SECONDS = 5, 4.0
# A failure that comes this long after the one before it begins a new streak.
_FORGOTTEN_AFTER = 60.0
_HEALTHY = 0.9


class Streak:
    def __init__(self, history: History) -> None:
        self._history = history
        self.length = 0
        self.began = self._failed_at = -math.inf
        # Whether it began as a restart does: a healthy dependency suddenly failed, without hanging.
        self.is_like_a_restart = False
        self._scale = 1.0
        self._last_number = 0
        # Whether the failed attempts started one straight after another, and whether an older one has since succeeded.
        self._is_unbroken = self._saw_older_success = False

    def succeeded(self, result: AttemptResult) -> None:
        """When calls are slow, some that began before an outage still succeed during it. They do not end its streak."""
        if self._is_unbroken and result.started < self.began:
            self._saw_older_success = True
        else:
            self.length = 0

    def failed(self, result: AttemptResult) -> bool:
        """Record a failure, and say whether it opens the breaker."""
        now, follows = result.ended, result.number == self._last_number + 1
        is_stale = result.started - self._failed_at > _FORGOTTEN_AFTER
        if not self.length or is_stale or (self._saw_older_success and not follows):
            self.length, self.began, self._saw_older_success = 0, now, False
            is_sudden = self._history.health > _HEALTHY and result.signal not in (Signal.TIMEOUT, Signal.ERROR)
            self._is_unbroken = follows = is_sudden
            self.is_like_a_restart = is_sudden and not result.asks_to_slow_down
            # The more often attempts fail anyway, the longer the streaks that come by chance.
            self._scale = max(0.01, self._history.health) ** -2
        self.length += 1
        self._failed_at, self._last_number, self._is_unbroken = now, result.number, self._is_unbroken and follows
        if self.length >= _SLOW_FAILURES and now - self.began >= _SLOW_SECONDS:
            return True
        return result.signal is not Signal.ERROR and self.length >= int(self._scale * self._needed(result))

    def _needed(self, result: AttemptResult) -> int:
        is_silence = result.signal is Signal.UNREACHABLE or result.signal is Signal.TIMEOUT
        if is_silence or result.ended - self._history.succeeded_at >= _QUIET_SECONDS:
            return _WITHOUT_ANSWER
        return _THROTTLED if result.asks_to_slow_down else _UNAVAILABLE
