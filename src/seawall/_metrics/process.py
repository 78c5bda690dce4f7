"""All that one process has to report."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from seawall._metrics import catalogue as m
from seawall._metrics import gauges
from seawall._metrics.background import Role
from seawall._metrics.tally import Sheet, Tally
from seawall.calls.dependency import dependencies
from seawall.calls.forks import after_fork
from seawall.policies import checks
from seawall.serving.admission import admissions

if TYPE_CHECKING:
    from seawall._metrics.stores import StoreWatch
    from seawall.durable import Store


class Process:
    def __init__(self, role: Role, my_turn: Callable[[str], bool] = lambda store: True) -> None:
        self.tally = Tally()
        self._role, self._my_turn = role, my_turn
        self._watches: dict[str, StoreWatch] = {}
        after_fork(self._forget)

    def watch(self, stores: Iterable["Store"], every: checks.Duration) -> None:
        seconds = checks.seconds("poll", every)
        for store in stores:
            from seawall._metrics.stores import StoreWatch
            from seawall.durable import Store

            if not isinstance(store, Store):
                raise TypeError(f"instrument() takes seawall.durable.Store objects, not a {type(store).__name__}")
            if (known := self._watches.get(store.source)) is None:
                watch = StoreWatch(store, seconds, self._role, self._my_turn)
                self._watches = {**self._watches, store.source: watch}
            elif known.store.database.url != store.database.url:
                raise ValueError(f"two stores have the source {store.source!r}: give each Store its own source=")

    def sheet(self) -> Sheet:
        return Sheet(self.counts().values | self.gauges().values)

    def counts(self, only: m.Metric | None = None) -> Sheet:
        self._start_at_zero()
        return self.tally.sheet(only)

    def gauges(self) -> Sheet:
        sheet = Sheet()
        if self._role.serves:
            for readings in (gauges.read_process(), *(watch.read() for watch in self._watches.values())):
                for metric, labels, value in readings:
                    sheet.put(metric, self.tally.bounded(metric, labels), value)
        return sheet

    def stop(self) -> None:
        watches, self._watches = self._watches, {}
        for watch in watches.values():
            watch.repeater.stop()

    def _start_at_zero(self) -> None:
        self.tally.start_at_zero((), ())
        for dependency in dependencies():
            self.tally.start_at_zero(m.DEPENDENCY, (dependency.name,))
        for server in admissions():
            for lane in server.lanes:
                self.tally.start_at_zero(m.ROUTE, (lane.server, lane.route))
        for watch in self._watches.values():
            for owner, name in watch.owners():
                self.tally.start_at_zero(owner, (name,))

    def _forget(self) -> None:
        """What the parent counted is the parent's to report."""
        self.tally = Tally()
        for watch in self._watches.values():
            watch.forget()
