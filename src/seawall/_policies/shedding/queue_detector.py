"""Detects a growing queue early. Waiting for late answers would not do: the queue is several timeouts long by then.

It looks only at the *front*: the requests that finish before any that started after them. With no queue, their latency
is level, however mixed the work or sudden the traffic. A dependency that turns slow raises it in one step. Only a
growing queue raises it in several steps in a row.
"""

import math

_LATENCY_STEP = 1.15
_STEPS_THAT_SHOW_A_QUEUE = 3
_FALL = 0.7
_LEAST_COMPLETIONS_FOR_A_RATE = 4


class QueueDetector:
    def __init__(self) -> None:
        # The latency at the front, and when that request began.
        self.latency = 0.0
        self._front = -math.inf
        self._step = math.inf
        self._steps = 0
        # After a detection: the latency predicted for the newest requests, and the times between which they began.
        self._forecast = 0.0
        self._check_window = math.inf, math.inf

    def shows(self, began: float, latency: float, usual: float, timeout: float, in_flight: int, meanwhile: int) -> bool:
        """Take in a finished request, and say whether one that started now would spend half its time in a queue."""
        # A trivial answer, such as a 404, has not been through the queue.
        if began < self._front or latency < usual / 10:
            return False
        self._front, self.latency = began, latency
        if latency > _LATENCY_STEP * self._step:
            self._step = latency
            self._steps += 1
        elif latency < _FALL * self._step:
            self._step, self._steps = latency, 0
        if self._steps < _STEPS_THAT_SHOW_A_QUEUE or meanwhile < _LEAST_COMPLETIONS_FOR_A_RATE:
            return False
        forecast = latency * in_flight / meanwhile
        if latency < 1.25 * usual or forecast < max(timeout / 2, latency):
            return False
        now = began + latency
        self._forecast, self._check_window = min(forecast, timeout), (now - 0.15 * latency, now)
        return True

    def was_false_alarm(self, began: float, latency: float) -> bool:
        """Whether a request that should have been at the back of the queue has finished too soon for that."""
        earliest, latest = self._check_window
        if not earliest <= began <= latest:
            return False
        self._check_window = math.inf, math.inf
        return latency < self._forecast / 2
