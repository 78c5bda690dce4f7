"""The arithmetic of a drill. Spans of time include their start and leave out their end."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from seawall._drill.load import RequestSample

HEALTHY = 0.95
_WINDOW = 1.0
_WINDOW_STEPS = 10


@dataclass
class StackRun:
    """What was seen of one stack: `samples` at the sender, and `arrivals` where the work is done."""

    stack: str
    samples: list[RequestSample] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    breaker_openings: int = 0
    longest_stall: float = 0.0  # of any server's event loop
    stalled_role: str = ""
    busiest: float = 0.0  # the share of a core that any server used in one second
    busiest_role: str = ""


def percentile(values: Iterable[float], share: float) -> float | None:
    """By nearest rank, so it is always a value that occurred. None if there is none, or it is infinite."""
    ranked = sorted(values)
    value = ranked[max(0, math.ceil(round(share * len(ranked), 9)) - 1)] if ranked else math.inf
    return value if math.isfinite(value) else None


class Measures:
    """Questions to ask of a run. A success is a 200 within `in_time` of when the request was due."""

    def __init__(self, run: StackRun, in_time: float) -> None:
        self._in_time = in_time
        self._samples = sorted(run.samples, key=lambda sample: sample.due)
        self._dues = [sample.due for sample in self._samples]
        self._arrivals = sorted(run.arrivals)
        self._good_answers = sorted(sample.due + sample.latency for sample in self._samples if self._is_good(sample))

    def due_in(self, start: float, end: float) -> list[RequestSample]:
        return self._samples[_span(self._dues, start, end)]

    def success(self, start: float, end: float) -> float | None:
        """The share of the requests due in the span that succeeded."""
        samples = self.due_in(start, end)
        return sum(map(self._is_good, samples)) / len(samples) if samples else None

    def refused(self, start: float, end: float) -> float | None:
        samples = self.due_in(start, end)
        return sum(sample.refused for sample in samples) / len(samples) if samples else None

    def failures(self, start: float, end: float) -> int:
        return sum(not self._is_good(sample) for sample in self.due_in(start, end))

    def load(self, start: float, end: float) -> float:
        """Arrivals a second, whatever became of them."""
        return _rate(self._arrivals, start, end)

    def peak_load(self, start: float, end: float) -> float:
        """The load in the busiest second of the span."""
        return max(self.load(*window) for window in _windows(start, end))

    def goodput(self, start: float, end: float) -> float:
        """Successes a second, by when they were answered: by when they were sent, a queue would pass for capacity."""
        return _rate(self._good_answers, start, end)

    def latency(self, start: float, end: float, share: float, *, refusals: bool = True) -> float | None:
        """A percentile of the wait for any answer. None if it falls on a request that got none."""
        samples = [sample for sample in self.due_in(start, end) if refusals or not sample.refused]
        return percentile((math.inf if sample.status is None else sample.latency for sample in samples), share)

    def recovery(self, mended: float, end: float) -> float | None:
        """Seconds from `mended` until every second of requests is healthy, to the end. None if the last is not."""
        recovered = None
        for start, stop in reversed(_windows(mended, end)):
            if (self.success(start, stop) or 0.0) < HEALTHY:
                break
            recovered = round(start - mended, 6)
        return recovered

    def _is_good(self, sample: RequestSample) -> bool:
        return sample.ok and sample.latency <= self._in_time


def _span(rising: Sequence[float], start: float, end: float) -> slice:
    # Appointed times fall exactly on the edges, and rounding must not choose their side.
    return slice(bisect_left(rising, start - 1e-9), bisect_left(rising, end - 1e-9))


def _windows(start: float, end: float) -> list[tuple[float, float]]:
    """One-second windows, sliding by a tenth. A shorter span is one window."""
    steps = math.floor(round((end - start - _WINDOW) * _WINDOW_STEPS, 6))
    starts = [start + step / _WINDOW_STEPS for step in range(max(0, steps) + 1)]
    return [(moment, min(moment + _WINDOW, end)) for moment in starts]


def _rate(rising: Sequence[float], start: float, end: float) -> float:
    return len(rising[_span(rising, start, end)]) / round(end - start, 9)
