"""The numbers themselves: a snapshot of values that can be added to another, and one process's running counts."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

from seawall._metrics.catalogue import ALL, BUCKETS, Labels, Metric

# Names come from the application, which may make a dependency for each tenant. The rest share one series.
MOST_NAMES = 200
OTHER = "(other)"


@dataclass
class Snapshot:
    """A counter or a gauge is one number. A histogram is the count in each bucket, that above them, and the sum."""

    values: dict[tuple[Metric, Labels], list[float]] = field(default_factory=dict)

    def put(self, metric: Metric, labels: Labels, *numbers: float) -> None:
        held = self.values.get((metric, labels))
        self.values[metric, labels] = list(numbers if held is None else map(metric.combine, held, numbers))

    def absorb(self, others: Iterable[tuple["Snapshot", bool]], *, for_good: bool) -> None:
        """Add each snapshot's counts, and its gauges if it comes with True.

        Each new worker may bring new names, so once this snapshot has its fill of them, further counts share one.
        Only names that are added `for_good` fill it, or a live worker's would come and go with the order of reading.
        """
        names = Names()
        for metric, labels in self.values:
            names.bounded(metric, labels)
        for other, with_gauges in others:
            for (metric, labels), numbers in other.values.items():
                if metric.kind != "gauge":
                    self.put(metric, names.bounded(metric, labels, remember=for_good), *numbers)
                elif with_gauges:
                    self.put(metric, labels, *numbers)

    def series(self, metric: Metric) -> Iterator[tuple[Labels, list[float]]]:
        return ((labels, numbers) for (each, labels), numbers in self.values.items() if each is metric)


def width(metric: Metric) -> int:
    return len(BUCKETS) + 2 if metric.kind == "histogram" else 1


class Names:
    """The names that have series of their own: the first to come, of each kind of owner."""

    def __init__(self) -> None:
        self._known: defaultdict[Labels, set[Labels]] = defaultdict(set)

    def admit(self, owner: Labels, names: Labels, *, remember: bool = True) -> Labels:
        known = self._known[owner]
        if names not in known and len(known) >= MOST_NAMES:
            return (OTHER,) * len(names)
        if remember:
            known.add(names)
        return names

    def bounded(self, metric: Metric, labels: Labels, *, remember: bool = True) -> Labels:
        own = len(metric.owner)
        return *self.admit(metric.owner, labels[:own], remember=remember), *labels[own:]


class Tally:
    def __init__(self) -> None:
        self._values: dict[tuple[Metric, Labels], list[float]] = {}
        self._names = Names()
        self._zeroed: set[tuple[Labels, Labels]] = set()
        # Re-entrant, because the garbage collector can end an abandoned call in the middle of other work.
        self._lock = threading.RLock()

    def add(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        with self._lock:
            (self._values.get((metric, labels)) or self._new(metric, labels))[0] += amount

    def observe(self, metric: Metric, labels: Labels, seconds: float) -> None:
        with self._lock:
            numbers = self._values.get((metric, labels)) or self._new(metric, labels)
            numbers[bisect_left(BUCKETS, seconds)] += 1
            numbers[-1] += seconds

    def start_at_zero(self, owner: Labels, names: Labels) -> None:
        """A series that first appears at 1 has not increased, so no query would see that first event."""
        with self._lock:
            names = self._names.admit(owner, names)
            if (owner, names) in self._zeroed:
                return
            self._zeroed.add((owner, names))
            for metric in ALL.values():
                if metric.kind != "gauge" and metric.owner == owner:
                    for choice in product(*metric.choices.values()):
                        self._new(metric, (*names, *choice))

    def bounded(self, metric: Metric, labels: Labels) -> Labels:
        with self._lock:
            return self._names.bounded(metric, labels)

    def snapshot(self, only: Metric | None = None) -> Snapshot:
        with self._lock:
            return Snapshot({key: each.copy() for key, each in self._values.copy().items() if only in (None, key[0])})

    def _new(self, metric: Metric, labels: Labels) -> list[float]:
        return self._values.setdefault((metric, self.bounded(metric, labels)), [0] * width(metric))
