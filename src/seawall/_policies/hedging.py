"""When an attempt has been slow for long enough to be worth a second one beside it."""

from collections import deque

_SAMPLES = 200
_PERCENTILE = 95
# Sorting is the costly part, so it is done once for this many samples. There is no answer before the first time.
_SORT_EVERY = 20


class HedgeDelay:
    """The latency that 95% of an endpoint's recent attempts have stayed within."""

    def __init__(self) -> None:
        self.seconds: float | None = None
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._unsorted = 0

    def record(self, seconds: float) -> None:
        self._samples.append(seconds)
        self._unsorted += 1
        if self._unsorted == _SORT_EVERY:
            self._unsorted = 0
            self.seconds = sorted(self._samples)[len(self._samples) * _PERCENTILE // 100 - 1]
