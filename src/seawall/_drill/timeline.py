"""Which series a timeline shows, and on what scale, so that the terminal and the charts tell one story."""

from collections.abc import Callable
from dataclasses import dataclass

from seawall._drill.comparison import Comparison, Point
from seawall._drill.scale import CAPACITY


@dataclass(frozen=True)
class Series:
    """`value` is in `unit`, and lies from 0 to `top`. `mark` is a level worth drawing, with its name."""

    name: str
    title: str
    unit: str
    value: Callable[[Point], float | None]
    top: float
    mark: tuple[float, str] | None = None


def series_of(comparison: Comparison) -> list[Series]:
    trial, capacity = comparison.trial, (CAPACITY, "capacity")
    points = [point for timeline in comparison.timelines.values() for point in timeline]

    def wait(point: Point) -> float | None:
        seconds = point.p99 if trial.is_overload else point.p50
        return trial.longest_wait if point.timed and seconds is None else seconds

    def succeeded(point: Point) -> float | None:
        return None if point.success is None else 100 * point.success

    success = Series("Success", "Requests that succeed", "%", succeeded, 100)
    timeout = (trial.in_time, "timeout")
    if trial.is_overload:
        top = max(CAPACITY, *(point.goodput for point in points))
        return [
            Series("Goodput", "Answers in time (goodput)", "/s", lambda point: point.goodput, top, capacity),
            success,
            Series("Wait", "p99 wait, unless refused", " s", wait, trial.longest_wait, timeout),
        ]
    top = max(CAPACITY, *(point.load for point in points))
    return [
        success,
        Series("Load", "Load on the dependency", "/s", lambda point: point.load, top, capacity),
        Series("Wait", "Median wait for an answer", " s", wait, trial.longest_wait, timeout),
    ]
