"""What each event adds to the counters and histograms."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from seawall._calls import call_events as calls
from seawall._calls.classify.verdicts import Outcome
from seawall._metrics import catalogue as m
from seawall._metrics.catalogue import Labels, Metric
from seawall._server import events as serving
from seawall._util.events import Event

if TYPE_CHECKING:
    from seawall.durable import events as durable


class Sink(Protocol):
    def add(self, metric: Metric, labels: Labels, amount: float = 1) -> None: ...

    def observe(self, metric: Metric, labels: Labels, seconds: float) -> None: ...


def record(sink: Sink, event: Event) -> None:
    if recorder := _RECORDERS.get(type(event).__name__):
        recorder(sink, event)


def _end(event: calls.AttemptEnded | calls.CallEnded) -> Labels:
    return event.dependency, "timeout" if event.timed_out else event.outcome.value


def _attempt_ended(sink: Sink, event: calls.AttemptEnded) -> None:
    sink.add(m.ATTEMPTS, _end(event))
    if event.outcome is Outcome.SUCCESS:
        sink.observe(m.ATTEMPT_DURATION, (event.dependency,), event.seconds)


def _call_ended(sink: Sink, event: calls.CallEnded) -> None:
    sink.add(m.CALLS, _end(event))
    # Refusals take no time, and would make a dependency look fastest when it is down.
    if event.attempts:
        sink.observe(m.CALL_DURATION, (event.dependency,), event.seconds)


def _waited(sink: Sink, event: calls.Waited) -> None:
    sink.add(m.WAITS, (event.dependency, event.reason))
    sink.add(m.WAIT_TIME, (event.dependency, event.reason), event.seconds)


def _request_ended(sink: Sink, event: serving.RequestEnded) -> None:
    route, status = (event.server, event.route), event.status or 0
    sink.add(m.REQUESTS, (*route, f"{status // 100}xx" if 100 <= status < 600 else "none"))
    sink.observe(m.REQUEST_DURATION, route, event.seconds)
    if event.degraded:
        sink.add(m.DEGRADED, route)


def _delivered(sink: Sink, event: "durable.Delivered") -> None:
    sink.add(m.DELIVERIES, (event.subscription, "delivered"))
    sink.observe(m.DELIVERY_DURATION, (event.subscription,), event.seconds)


def _delivery(outcome: str) -> Callable[[Sink, "durable.MessageEvent"], None]:
    return lambda sink, event: sink.add(m.DELIVERIES, (event.subscription, outcome))


# By the name of the event's class, since some of the classes cannot be imported without their extra.
_RECORDERS: dict[str, Callable[[Sink, Any], None]] = {
    "AttemptEnded": _attempt_ended,
    "CallEnded": _call_ended,
    "Retrying": lambda sink, e: sink.add(m.RETRIES, (e.dependency,)),
    "Hedged": lambda sink, e: sink.add(m.HEDGES, (e.dependency,)),
    "Waited": _waited,
    "GaveUp": lambda sink, e: sink.add(m.GIVE_UPS, (e.dependency, e.reason)),
    "Refused": lambda sink, e: sink.add(m.REJECTIONS, (e.dependency, e.reason)),
    "FellBack": lambda sink, e: sink.add(m.FALLBACKS, (e.dependency, e.source)),
    "BreakerChanged": lambda sink, e: sink.add(m.TRANSITIONS, (e.dependency, m.BREAKERS[e.short_deadlines], e.after)),
    "Observed": lambda sink, e: sink.add(m.WOULD_HAVE, (e.dependency, e.action)),
    "RequestEnded": _request_ended,
    "RequestShed": lambda sink, e: sink.add(m.SHED, (e.server, e.route, e.priority, e.reason)),
    "RequestRateLimited": lambda sink, e: sink.add(m.RATE_LIMITED, (e.server, e.route)),
    "RequestFailed": lambda sink, e: sink.add(m.FAILED, (e.server, e.route, e.reason)),
    "RequestObserved": lambda sink, e: sink.add(m.REQUESTS_WOULD_HAVE, (e.server, e.route, e.action)),
    "LimitStoreDown": lambda sink, e: sink.add(m.LIMITED_ALONE, ()),
    "Delivered": _delivered,
    "DeliveryFailed": _delivery("failed"),
    "DeliveryPostponed": _delivery("postponed"),
    "DuplicateDropped": _delivery("duplicate"),
    "LeaseLost": _delivery("lease_lost"),
    "DeadLettered": lambda sink, e: sink.add(m.DELIVERIES, (e.subscription, "dead"), e.count),
    "SagaEnded": lambda sink, e: sink.add(m.SAGAS, (e.saga, e.state)),
    "SagaStuck": lambda sink, e: sink.add(m.SAGAS, (e.saga, "stuck")),
    "SagaStepEnded": lambda sink, e: sink.add(m.SAGA_STEPS, (e.saga, e.outcome)),
    "WorkerTrouble": lambda sink, e: sink.add(m.WORKER_ERRORS, ()),
    "WorkerFailed": lambda sink, e: sink.add(m.WORKER_ERRORS, ()),
}
