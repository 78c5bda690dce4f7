"""What has happened lately at several services, from scrapes of their running totals."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from seawall._metrics.catalogue import ALL
from seawall._metrics.scrape import SCRAPE_TIMEOUT, Key, Samples, ScrapeFailed, ScrapeTarget


class Recent(NamedTuple):
    """In `samples`, gauges are as they are now, and counts are a second's worth."""

    samples: Samples
    troubles: list[str]
    answering: int


class Window:
    """One service's last scrapes."""

    def __init__(self, target: ScrapeTarget, seconds: float) -> None:
        self.target = target
        self.trouble: str | None = f"{target.name} has not answered yet"
        self._seconds = seconds
        self._scrapes: deque[tuple[float, Samples]] = deque()
        self.samples = Samples()

    def add(self, now: float, samples: Samples) -> None:
        scrapes = self._scrapes
        if scrapes and samples.counted_since(scrapes[-1][1]) is None:
            scrapes.clear()
        scrapes.append((now, samples))
        while len(scrapes) > 2 and now - scrapes[1][0] >= self._seconds:
            scrapes.popleft()
        began, first = scrapes[0]
        values: dict[Key, float] = {key: value for key, value in samples.values.items() if ALL[key[0]].kind == "gauge"}
        if now > began:
            values |= {key: count / (now - began) for key, count in (samples.counted_since(first) or {}).items()}
        self.samples, self.trouble = Samples(values.items()), None

    def refresh(self) -> None:
        try:
            samples = self.target.scrape()
        except ScrapeFailed as failure:
            # Old figures are dropped: they must not pass for the present.
            self._scrapes.clear()
            self.samples, self.trouble = Samples(), str(failure)
        else:
            self.add(time.monotonic(), samples)


class Fleet:
    """Each service is scraped from a thread of its own, so one that hangs does not hold up the others' rows."""

    def __init__(self, targets: Sequence[ScrapeTarget], seconds: float) -> None:
        self._windows = [Window(target, seconds) for target in targets]
        self._threads: dict[Window, tuple[float, threading.Thread]] = {}

    def refresh(self, wait: float) -> Recent:
        began = time.monotonic()
        for window in self._windows:
            if window not in self._threads or not self._threads[window][1].is_alive():
                self._threads[window] = began, threading.Thread(target=window.refresh, daemon=True)
                self._threads[window][1].start()
        answering, troubles = [], []
        for window, (since, thread) in self._threads.items():
            thread.join(max(0.0, began + wait - time.monotonic()))
            if thread.is_alive() and (late := time.monotonic() - since) > SCRAPE_TIMEOUT:
                troubles.append(f"{window.target.name} has not answered for {late:.0f} s")
            elif window.trouble:
                troubles.append(window.trouble)
            else:
                answering.append(window.samples)
        return Recent(Samples.combined(answering), troubles, len(answering))
