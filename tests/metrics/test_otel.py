import asyncio
import contextlib
from importlib.metadata import version

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from packaging.version import Version

import seawall
import seawall.otel
from seawall._metrics import catalogue as m
from seawall.durable import Store, hooks
from seawall.durable.brokers import RedisStreams
from tests.metrics.support import call, saga_that_gets_stuck, scrape
from tests.support.brokers import durable_redis_server
from tests.support.processes import wait_until


class Sdk:
    def __init__(self):
        self.reader, self.exporter, traces = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
        traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = traces.get_tracer("test").start_as_current_span
        self.telemetry = seawall.otel.instrument(meter_provider=MeterProvider([self.reader]), tracer_provider=traces)

    def spans(self):
        return {span.name: span for span in self.exporter.get_finished_spans()}

    def points(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [scope] = [scope for scope in resource.scope_metrics if scope.scope.name == "seawall"]
        return {
            (each.name, *point.attributes.values()): point for each in scope.metrics for point in each.data.data_points
        }


@pytest.fixture
def sdk():
    sdk = Sdk()
    yield sdk
    sdk.telemetry.stop()


def test_it_reports_what_prometheus_does(sdk, metrics, name, seawall_clock):
    billing = seawall.Dependency(name, timeout=1, breaker=seawall.Breaker(trip=seawall.Consecutive(2)))
    assert sdk.points()["seawall.rejections", name, "circuit_open"].value == 0
    for error in (None, ConnectionError, ConnectionError):
        call(billing, error, fallback=seawall.Fallback(default=0))

    points, theirs = sdk.points(), scrape(metrics).values
    plain = {key: value for key, value in theirs.items() if key[1][:1] == (name,) and key[2] is None}
    assert len(plain) > 50 and sum(plain.values()) > 10
    assert plain == {key: points[m.ALL[key[0]].otel_name, *key[1]].value for key in plain}
    durations = points["seawall.call.duration", name]
    assert durations.count == 2
    if Version(version("opentelemetry-api")) >= Version("1.30"):
        assert tuple(durations.explicit_bounds) == m.BUCKETS


def test_a_store_is_reported(sdk, store):
    store.migrate()
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", {})
    assert seawall.otel.instrument(store) is sdk.telemetry
    assert wait_until(lambda: sdk.points().get(("seawall.backlog", "shop", m.OUTBOX))).value == 1


def test_retries_rejections_and_fallbacks_are_events_on_the_current_span(sdk, name, seawall_clock):
    billing = seawall.Dependency(name, timeout=1, retry=seawall.Retry(attempts=2))
    with sdk.span("request"):
        call(billing, ConnectionError("https://ann:s3cret@bank.example/pay?card=4111"))
        seawall.override(name, "open", lasting=60, reason="restore")
        call(billing, fallback=seawall.Fallback(default=0))

    retry, gave_up, rejected, fallback = events = sdk.spans()["request"].events
    assert [event.name for event in events] == [f"seawall.{n}" for n in ("retry", "gave_up", "rejected", "fallback")]
    assert retry.attributes["seawall.error"] == "ConnectionError: https://bank.example"
    assert (retry.attributes["seawall.dependency"], retry.attributes["seawall.number"]) == (name, 2)
    assert (gave_up.attributes["seawall.reason"], rejected.attributes["seawall.reason"]) == ("attempts", "circuit_open")
    assert fallback.attributes["seawall.source"] == "default"
    assert "s3cret" not in sdk.spans()["request"].to_json()


async def test_a_trace_follows_a_message_through_the_outbox_a_broker_and_a_saga(sdk, store, tmp_path):
    ledger, heard = Store(f"sqlite:///{tmp_path}/ledger.db", source="ledger"), []
    saga = ledger.register(saga_that_gets_stuck())

    @ledger.handler("order.paid", name="books")
    def book(tx, message):
        with sdk.span("in the handler"):
            heard.append(dict(baggage.get_all()))
            ledger.start(tx, saga, {})

    with durable_redis_server(tmp_path) as redis, contextlib.closing(ledger):
        store.route("order.*", RedisStreams(redis.url), name="out")
        ledger.listen(RedisStreams(redis.url), "order.*", group="ledger")
        store.migrate()
        ledger.migrate()
        with sdk.span("request"), store.engine.begin() as tx:
            store.publish(tx, "order.paid", {"id": 7}, headers={"baggage": "tenant=7"})
        with sdk.span("start-up"):
            async with ledger.worker(), store.worker():
                await asyncio.to_thread(wait_until, lambda: ledger.status().stuck_sagas)

    spans = sdk.spans()
    names = {span.context.span_id: span.name for span in sdk.exporter.get_finished_spans()}
    assert {name: names[span.parent.span_id] for name, span in spans.items() if span.parent} == {
        "deliver out": "request",
        "deliver books": "request",
        "in the handler": "deliver books",
        "deliver saga:checkout": "in the handler",
        "step checkout.charge": "deliver saga:checkout",
        "step checkout.reserve": "deliver saga:checkout",
        "undo checkout.charge": "deliver saga:checkout",
    }
    undo = spans["undo checkout.charge"]
    assert undo.context.trace_id == spans["request"].context.trace_id and heard == [{"tenant": "7"}]
    assert undo.status.status_code is StatusCode.ERROR and "s3cret" not in undo.to_json()


def test_each_attempt_has_a_span_and_a_message_without_a_trace_starts_its_own(sdk, store):
    @store.handler("order.paid", name="shipping", backoff=0.01)
    async def ship(tx, message):
        assert message.attempt == 2

    store.migrate()
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", {})
    with sdk.span("start-up"):
        store.drain()

    first, second, _ = sdk.exporter.get_finished_spans()
    assert (first.attributes["error.type"], second.attributes["seawall.attempt"]) == ("AssertionError", 2)
    assert first.parent is None and second.status.is_ok


def stored_headers(store, given):
    return store.publication("order.paid", {}, headers=given).parameters["headers"]


def test_the_trace_never_fails_a_publish_nor_replaces_the_callers_own(sdk, store):
    with sdk.span("request"):
        assert "traceparent" in stored_headers(store, {"own": "x" * 15_000})
        assert "traceparent" not in stored_headers(store, {"own": "x" * 16_370})
        assert stored_headers(store, {"traceparent": "mine"}) == '{"traceparent":"mine"}'


def test_a_requests_baggage_is_not_stored_with_a_message(sdk, store):
    token = context.attach(baggage.set_baggage("session", "s3cret"))
    with sdk.span("request"):
        headers = stored_headers(store, {})
    context.detach(token)
    assert "traceparent" in headers and "s3cret" not in headers


def test_other_providers_are_refused_until_it_is_stopped(sdk):
    with pytest.raises(ValueError, match="instrumented already"):
        seawall.otel.instrument(tracer_provider=TracerProvider())
    sdk.telemetry.stop()
    assert not hooks.on_publish and not hooks.around_delivery
