"""How many requests may run at once, found from their latency, with no capacity figure given.

There is no limit until `queue_detector.py` sees a queue, since a slow service is not always an overloaded one. The
limit is then the throughput multiplied by a target latency, which the code calls the aim (Little's law).

If the work itself takes longer than the aim, that rule would lower the limit to nothing. So each cut in the limit is
checked. If latency falls, there was a queue. If it does not, the work is slow by nature, and the aim is raised.
"""

import math

from seawall._policies.shedding.queue_detector import QueueDetector

CEILING = 10_000
_FLOOR = 2
_LEAST_COMPLETIONS = 20
_LEAST_COMPLETIONS_WHEN_SLOW = 4
_EXPERIMENTAL_CUT = 0.6
# In timeouts: how long the limit must be idle to be lifted, and how long an estimate of the work's latency is believed.
_CALM = 5
_BELIEF = 10
# The usual latency is an average over at least this many requests. A shorter one would follow a slowly growing queue.
_LEAST_MEMORY = 100


class _DecisionWindow:
    """The completions from which one decision is made."""

    def __init__(self, began: float, to_skip: int = 0) -> None:
        self.began = began
        # After a change of the limit, the first requests to finish are the quickest, so this many are left out.
        self.to_skip = to_skip
        self.count = self.late = 0
        self.refused = False
        self._latencies = self._squares = self._timeouts = 0.0

    def add(self, latency: float, timeout: float, late: bool) -> None:
        self.count += 1
        self.late += late
        self._latencies += latency
        self._squares += latency * latency
        self._timeouts += timeout

    @property
    def latency(self) -> float:
        return self._latencies / self.count

    @property
    def timeout(self) -> float:
        return self._timeouts / self.count

    def is_complete(self, now: float, in_flight: int) -> bool:
        age, mean = now - self.began, self.latency
        if age >= 2 * self.timeout:
            return self.count >= _LEAST_COMPLETIONS_WHEN_SLOW
        if age < max(self.timeout / 10, 2 * mean) or self.count < max(_LEAST_COMPLETIONS, in_flight):
            return False
        # The standard error of the mean is within a tenth of it.
        return self._squares / self.count - mean * mean <= 0.01 * mean * mean * self.count


class AdaptiveLimit:
    def __init__(self) -> None:
        self.is_on = False
        self.limit = CEILING
        # The mean latency without a queue, as far as is known.
        self.base = 0.0
        self._base_weight = 0.0
        self._queue_detector = QueueDetector()
        self._late_share = 0.0
        self._window = _DecisionWindow(0.0)
        self._base_found_at = self._needed_at = self._changed_at = self._forgot_at = -math.inf
        self._steered_at = -math.inf
        self._is_first_guess = self._queue_is_proven = False
        # After a cut: the latency at or below which the cut counts as having helped.
        self._hoped_for: float | None = None

    def aim(self, timeout: float) -> float:
        """The latency to hold: enough of a queue to keep the service busy, with most of the timeout to spare."""
        return max(timeout / 4, 1.15 * self.base, min(1.5 * self.base, self.base + (timeout - self.base) / 3))

    def watch(
        self, now: float, began: float, timeout: float, late: bool, in_flight: int, meanwhile: int, weight: int
    ) -> None:
        """With no limit on, a request has ended. `meanwhile` counts those that did so while it ran, and itself.

        It stands for `weight` requests like it.
        """
        latency = now - began
        if self._queue_detector.shows(began, latency, self.base, timeout, in_flight, meanwhile):
            rate = meanwhile / latency
            self._turn_on(now, first_guess=True)
            self._set(max(rate * self.aim(timeout), min(in_flight, rate * timeout / 3)), now, in_flight)
            return
        self._late_share += (late - self._late_share) * weight / (weight + _LEAST_COMPLETIONS)
        if not late:
            if now - self._forgot_at > _BELIEF * timeout:
                self._forgot_at = now
                self._base_weight = max(self._base_weight / 2, min(self._base_weight, _LEAST_MEMORY))
            self._base_weight += weight
            self.base += (latency - self.base) * weight / self._base_weight
        elif (
            self._late_share > 0.5
            and self._queue_detector.latency > timeout / 2
            and now - self._base_found_at > _CALM * timeout
        ):
            # Most requests are late with no climb before it: the overload was sudden, or the work has become slow.
            self._turn_on(now, first_guess=False)
            self._cut(latency, in_flight, 1.0, now, in_flight)

    def steer(self, now: float, began: float, timeout: float, late: bool, in_flight: int, meanwhile: int) -> None:
        """With the limit on, a request has ended."""
        latency, window = now - began, self._window
        self._steered_at = now
        if self._queue_detector.was_false_alarm(began, latency) or now - self._needed_at > _CALM * timeout:
            self._turn_off()
        elif window.to_skip:
            window.to_skip, window.began = window.to_skip - 1, now
            # The first limit was estimated from a few requests. Raise it if these show a higher throughput.
            if self._is_first_guess and meanwhile >= _LEAST_COMPLETIONS and timeout / 4 < latency < timeout:
                self.limit = min(CEILING, max(self.limit, int(meanwhile / latency * timeout / 4)))
        elif began >= self._changed_at:
            window.add(latency, timeout, late)
            if window.is_complete(now, in_flight):
                self._window, self._is_first_guess = _DecisionWindow(now), False
                self._learn(window, now)
                if self.is_on:
                    self._adjust(window, now, in_flight)

    def lapse(self, now: float, timeout: float) -> None:
        """Lift the limit after a time with no traffic. `steer` cannot, since it runs only when a request ends."""
        if self.is_on and now - max(self._needed_at, self._steered_at) > _CALM * timeout:
            self._turn_off()
            # Start afresh, or the rise that began the last overload would count against the next burst.
            self._queue_detector = QueueDetector()

    def held_back(self, now: float, *, refused: bool) -> None:
        """A request had to queue for want of a slot, or has given up on one."""
        self._needed_at = now
        self._window.refused |= refused

    def _learn(self, window: _DecisionWindow, now: float) -> None:
        hoped_for, self._hoped_for, latency = self._hoped_for, None, window.latency
        if hoped_for is not None and latency <= hoped_for:
            self._queue_is_proven = True
        elif hoped_for is not None and (self.limit <= _FLOOR or window.late * 5 < window.count):
            # The cut did not help, and too few requests timed out to hide an improvement. So the work is this slow.
            self.base, self._base_found_at = min(latency, window.timeout), now
            if not self._queue_is_proven:
                self._turn_off()
        if latency < self.base:
            self.base = (self.base + latency) / 2

    def _adjust(self, window: _DecisionWindow, now: float, in_flight: int) -> None:
        latency, timeout, rate = window.latency, window.timeout, window.count / (now - window.began)
        aim, many_late = self.aim(timeout), window.late * 20 > window.count
        base_in_doubt = many_late and now - self._base_found_at > _BELIEF * timeout
        if (window.refused or many_late) and latency > (timeout / 3 if base_in_doubt else 1.4 * aim):
            self._cut(latency, min(self.limit, rate * latency), window.late / window.count, now, in_flight)
            return
        if not window.refused:
            aim = max(aim, timeout / 3)
        # With mixed work the throughput is noisy. Take the lower of two estimates, and near the aim move half-way.
        room = min(rate, self.limit / max(latency, 1e-6)) * aim
        if latency > aim / 3:
            room = math.sqrt(room * self.limit)
        if latency < 1.1 * self.base and window.refused:
            room = max(room, 1.3 * self.limit)  # there is no queue at all
        if window.refused or room > self.limit:
            self._set(room, now, in_flight)

    def _cut(self, latency: float, at_work: float, late_share: float, now: float, in_flight: int) -> None:
        self._needed_at, self._hoped_for = now, latency * (1 + _EXPERIMENTAL_CUT) / 2
        # A timeout hides how late a request would have been, so many of them call for a deeper cut.
        self._set(at_work * _EXPERIMENTAL_CUT * max(0.4, 1 - late_share), now, in_flight)

    def _turn_on(self, now: float, *, first_guess: bool) -> None:
        self.is_on, self._is_first_guess, self._queue_is_proven = True, first_guess, False
        self._needed_at, self._hoped_for, self._window = now, None, _DecisionWindow(now)

    def _turn_off(self) -> None:
        self.is_on, self.limit = False, CEILING
        self._late_share, self._base_weight = 0.0, min(self._base_weight, _LEAST_MEMORY)

    def _set(self, limit: float, now: float, in_flight: int) -> None:
        before, self.limit = self.limit, min(CEILING, max(_FLOOR, math.ceil(limit)))
        if abs(self.limit - before) * 10 >= before:
            self._window, self._changed_at = _DecisionWindow(now, to_skip=in_flight), now
