"""`Process`, which gathers the counters, histograms and gauges of one process."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from seawall._calls.dependency import dependencies
from seawall._metrics import catalogue as m
from seawall._metrics import gauges
from seawall._metrics.background import Role
from seawall._metrics.tally import Snapshot, Tally
from seawall._server.admission import admissions
from seawall._util import validation
from seawall._util.forks import after_fork

if TYPE_CHECKING:
    from seawall._metrics.stores import StoreWatch
    from seawall.durable import Store


class Process:
    def __init__(self, role: Role, my_turn: Callable[[str], bool] = lambda store: True) -> None:
        self.tally = Tally()
        self._role, self._my_turn = role, my_turn
        self._watches: dict[str, StoreWatch] = {}
        after_fork(self._forget)

    def watch(self, stores: Iterable["Store"], every: validation.Duration) -> None:
        seconds = validation.seconds("poll", every)
        for store in stores:
            from seawall._metrics.stores import StoreWatch
            from seawall.durable import Store

            if not isinstance(store, Store):
                raise TypeError(f"instrument() takes seawall.durable.Store objects, not a {type(store).__name__}")
            if (known := self._watches.get(store.source)) is None:
                watch = StoreWatch(store, seconds, self._role, self._my_turn)
                self._watches = {**self._watches, store.source: watch}
            elif known.store._database.url != store._database.url:
                raise ValueError(f"two stores have the source {store.source!r}: give each Store its own source=")

    def snapshot(self) -> Snapshot:
        return Snapshot(self.counts().values | self.gauges().values)

    def counts(self, only: m.Metric | None = None) -> Snapshot:
        self._start_at_zero()
        return self.tally.snapshot(only)

    def gauges(self) -> Snapshot:
        snapshot = Snapshot()
        if self._role.serves:
            for readings in (gauges.read_process(), *(watch.read() for watch in self._watches.values())):
                for metric, labels, value in readings:
                    snapshot.put(metric, self.tally.bounded(metric, labels), value)
        return snapshot

    def stop(self) -> None:
        watches, self._watches = self._watches, {}
        for watch in watches.values():
            watch.repeater.stop()

    def _start_at_zero(self) -> None:
        self.tally.start_at_zero((), ())
        for dependency in dependencies():
            self.tally.start_at_zero(m.DEPENDENCY, (dependency.name,))
        for server in admissions():
            for route_config in server.route_configs:
                self.tally.start_at_zero(m.ROUTE, (route_config.server, route_config.route))
        for watch in self._watches.values():
            for owner, name in watch.owners():
                self.tally.start_at_zero(owner, (name,))

    def _forget(self) -> None:
        """What the parent counted is the parent's to report."""
        self.tally = Tally()
        for watch in self._watches.values():
            watch.forget()
