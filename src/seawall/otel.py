"""Seawall's metrics and traces for OpenTelemetry: `seawall.otel.instrument(store)`."""

import contextlib
import functools
import inspect
from typing import TYPE_CHECKING, Any

from seawall._metrics.background import Role
from seawall._metrics.catalogue import ALL, BUCKETS, Labels, Metric
from seawall._metrics.process import Process
from seawall._metrics.recording import record
from seawall._util import events
from seawall._util.extras import MissingExtra, needs_extra
from seawall._util.validation import Duration

with needs_extra("otel"):
    from opentelemetry import metrics, trace

    from seawall._metrics import spans

if TYPE_CHECKING:
    from seawall.durable import Store

__all__ = ["Telemetry", "instrument"]

_current: "Telemetry | None" = None


def instrument(
    *stores: "Store",
    poll: Duration = 5,
    meter_provider: metrics.MeterProvider | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> "Telemetry":
    """Measure and trace all that Seawall does in this process, and read each store's backlog every `poll` seconds.

    The providers default to the global ones, which may be set later. Calling it again adds stores.
    """
    global _current
    if _current is None:
        _current = Telemetry(meter_provider, tracer_provider)
    elif any(new not in (None, *_current._providers) for new in (meter_provider, tracer_provider)):
        raise ValueError("Seawall is instrumented already, with other providers: call stop() on that first")
    _current._process.watch(stores, poll)
    return _current


class Telemetry:
    """Made by `instrument`."""

    def __init__(
        self, meter_provider: metrics.MeterProvider | None, tracer_provider: trace.TracerProvider | None
    ) -> None:
        self._providers = meter_provider, tracer_provider
        self._process = Process(Role.of_this_process())
        instruments = _Instruments(metrics.get_meter("seawall", meter_provider=meter_provider), self._process)
        self._undo = contextlib.ExitStack()
        self._undo.callback(self._process.stop)
        self._undo.callback(instruments.stop)
        self._undo.callback(events.subscribe(functools.partial(record, instruments)))
        self._undo.callback(events.subscribe(spans.note_on_current_span))
        with contextlib.suppress(MissingExtra):  # without the durable extra there are no messages
            from seawall._metrics.message_spans import following

            self._undo.enter_context(following(trace.get_tracer("seawall", tracer_provider=tracer_provider)))

    def stop(self) -> None:
        """Measure and trace no more. For tests."""
        global _current
        self._undo.close()
        if _current is self:
            _current = None


class _Instruments:
    """Counters are observed from the tally, which is what lets them exist at zero. Histograms cannot be observed."""

    def __init__(self, meter: metrics.Meter, process: Process) -> None:
        self._process = process
        self._stopped = False
        self._histograms: dict[Metric, metrics.Histogram] = {}
        for metric in ALL.values():
            name, unit, about = metric.otel_name, "s" if metric.in_seconds else "", metric.description
            if metric.kind == "histogram":
                self._histograms[metric] = meter.create_histogram(name, unit, about, **_bucket_advice(meter))
            elif metric.kind == "counter":
                meter.create_observable_counter(name, [functools.partial(self._observations, metric)], unit, about)
            else:
                meter.create_observable_gauge(name, [functools.partial(self._observations, metric)], unit, about)

    def add(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        self._process.tally.add(metric, labels, amount)

    def observe(self, metric: Metric, labels: Labels, seconds: float) -> None:
        attributes = dict(zip(metric.labels, self._process.tally.bounded(metric, labels), strict=True))
        self._histograms[metric].record(seconds, attributes)

    def stop(self) -> None:
        self._stopped = True

    def _observations(self, metric: Metric, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        if self._stopped:
            return []
        snapshot = self._process.gauges() if metric.kind == "gauge" else self._process.counts(metric)
        return [
            metrics.Observation(value, dict(zip(metric.labels, labels, strict=True)))
            for labels, (value,) in snapshot.series(metric)
        ]


def _bucket_advice(meter: metrics.Meter) -> dict[str, Any]:
    """OpenTelemetry lets a library suggest a histogram's buckets from release 1.30 on."""
    option = "explicit_bucket_boundaries_advisory"
    return {option: BUCKETS} if option in inspect.signature(meter.create_histogram).parameters else {}
