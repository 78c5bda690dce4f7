"""Seawall's metrics for Prometheus: `metrics = seawall.prometheus.instrument(store)`."""

import atexit
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seawall._metrics.asgi_page import PageFromThread
from seawall._metrics.background import Repeater, Role, warn
from seawall._metrics.catalogue import ALL, BUCKETS, Metric
from seawall._metrics.process import Process
from seawall._metrics.recording import record
from seawall._metrics.tally import Snapshot
from seawall._util import events
from seawall._util.extras import needs_extra
from seawall._util.validation import Duration

with needs_extra("prometheus"):
    import prometheus_client
    from prometheus_client import core
    from prometheus_client.multiprocess import MultiProcessCollector

if TYPE_CHECKING:
    from seawall._metrics.multiprocess import MultiprocessStore
    from seawall.durable import Store

__all__ = ["Metrics", "instrument"]

_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_WRITE_EVERY = 1.0
_BOUNDS = (*map(str, BUCKETS), "+Inf")

_current: "Metrics | None" = None


def instrument(*stores: "Store", poll: Duration = 5) -> "Metrics":
    """Measure every dependency and middleware in this process, and read each store's backlog every `poll` seconds.

    Calling it again adds stores, and returns the same object.
    """
    global _current
    _current = _current or Metrics()
    _current._process.watch(stores, poll)
    return _current


class Metrics:
    """Made by `instrument`. It is a collector in prometheus_client's default registry, and may join others."""

    def __init__(self) -> None:
        role = Role.of_this_process()
        self._folder = folder = _shared_folder(role)
        self._process = Process(role) if folder is None else Process(role, folder.my_turn)
        self._unsubscribe = events.subscribe(lambda event: record(self._process.tally, event))
        self._writer = None if folder is None else Repeater("sharing with the other workers", self._share, role)
        if folder is not None:
            atexit.register(self._write)
            if not role.serves:  # a master has no thread to write what it counted while it loaded the application
                os.register_at_fork(after_in_parent=self._write)
        prometheus_client.REGISTRY.register(self)
        self.registry = prometheus_client.REGISTRY
        if os.environ.get(_VARIABLE):
            # In this mode the application's own metrics are in prometheus_client's files, and not in its registry.
            self.registry = prometheus_client.CollectorRegistry()
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
            self.registry.register(self)
        self.wsgi_app: Callable[..., Any] = prometheus_client.make_wsgi_app(self.registry)
        self.asgi_app: Callable[..., Any] = PageFromThread(prometheus_client.make_asgi_app(self.registry))

    def serve(self, port: int, host: str = "127.0.0.1") -> None:
        """Answer scrapes from a thread, for a process that has no web server."""
        prometheus_client.start_http_server(port, host, self.registry)

    def stop(self) -> None:
        """Measure no more. For tests."""
        global _current
        if _current is not self:
            return
        _current = None
        self._unsubscribe()
        self._process.stop()
        prometheus_client.REGISTRY.unregister(self)
        if self._folder is not None and self._writer is not None:
            atexit.unregister(self._write)
            self._writer.stop()
            self._write()
            self._folder.close()
            self._folder = None

    def describe(self) -> Iterator[core.Metric]:
        return (_family(metric, Snapshot()) for metric in ALL.values())

    def collect(self) -> Iterator[core.Metric]:
        self._write()
        snapshot = self._process.snapshot() if self._folder is None else self._folder.read()
        return (_family(metric, snapshot) for metric in ALL.values())

    def _write(self) -> None:
        try:
            if self._folder is not None:
                self._folder.write(self._process.snapshot)
        except OSError as error:
            warn("sharing with the other workers", error)

    def _share(self) -> float:
        self._write()
        if self._folder is not None:
            self._folder.fold_in_the_dead()
        return _WRITE_EVERY


def _shared_folder(role: Role) -> "MultiprocessStore | None":
    named = os.environ.get(_VARIABLE)
    if os.name != "posix" or (not named and role.master is None):
        return None
    from seawall._metrics.multiprocess import MultiprocessStore, temporary_path

    try:
        return MultiprocessStore(Path(named).absolute().resolve if named else partial(temporary_path, role.master or 0))
    except OSError as error:
        advice = f"set {_VARIABLE} to a folder that they can write to"
        raise OSError(f"the workers cannot share their metrics ({error}): {advice}") from error


def _family(metric: Metric, snapshot: Snapshot) -> core.Metric:
    if metric.kind == "histogram":
        histogram = core.HistogramMetricFamily(metric.name, metric.description, labels=metric.labels)
        for labels, (*counts, total) in snapshot.series(metric):
            histogram.add_metric(labels, list(zip(_BOUNDS, accumulate(counts), strict=True)), total)
        return histogram
    kind = core.CounterMetricFamily if metric.kind == "counter" else core.GaugeMetricFamily
    family = kind(metric.name, metric.description, labels=metric.labels)
    for labels, (value,) in snapshot.series(metric):
        family.add_metric(labels, value)
    return family
