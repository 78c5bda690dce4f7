"""Reads the metrics pages while somebody is looking, and gives the tables that `seawall top` shows."""

import math
import threading
from collections.abc import Sequence

from seawall._metrics.recent import Fleet
from seawall._metrics.scrape import ScrapeTarget
from seawall._metrics.tables import Cell, tables_of
from seawall._util import clock

# Rates cover about this many seconds. After a longer time without a look they start anew.
_WINDOW = 15
# A page waits this long for the services. One that answers later is shown at the next refresh.
_WAIT = 0.1


class Dependencies:
    def __init__(self, urls: Sequence[str]) -> None:
        self._targets = ScrapeTarget.distinct(urls)
        self._fleet = Fleet(self._targets, _WINDOW)
        self._looked_at = -math.inf
        self._lock = threading.Lock()

    def tables(self) -> dict[tuple[str, ...], list[list[Cell]]]:
        with self._lock:
            if clock.real_now() - self._looked_at > 2 * _WINDOW:
                self._fleet = Fleet(self._targets, _WINDOW)
            self._looked_at = clock.real_now()
            return tables_of(self._fleet.refresh(_WAIT))
