"""Seawall's decisions as events on the current span, where they explain why it took so long or failed."""

import dataclasses
from typing import Any

from opentelemetry import trace

from seawall._calls import call_events as calls
from seawall._server import events as serving
from seawall._util.events import Event
from seawall._util.text import describe_error

_NAMES: dict[type[Any], str] = {
    calls.Retrying: "seawall.retry",
    calls.Hedged: "seawall.hedge",
    calls.Waited: "seawall.wait",
    calls.Refused: "seawall.rejected",
    calls.FellBack: "seawall.fallback",
    calls.TimedOut: "seawall.timeout",
    calls.GaveUp: "seawall.gave_up",
    calls.BreakerChanged: "seawall.breaker",
    calls.ThrottleChanged: "seawall.throttle",
    calls.Observed: "seawall.would_have",
    serving.RequestShed: "seawall.shed",
    serving.RequestRateLimited: "seawall.rate_limited",
    serving.RequestObserved: "seawall.would_have",
    serving.RequestFailed: "seawall.request_failed",
}
_PRIVATE_FIELDS = {"client"}


def note_on_current_span(event: Event) -> None:
    if (name := _NAMES.get(type(event))) is None or not (span := trace.get_current_span()).is_recording():
        return
    assert dataclasses.is_dataclass(event)
    attributes = {
        f"seawall.{field.name}": describe_error(value) if isinstance(value, BaseException) else value
        for field in dataclasses.fields(event)
        if field.name not in _PRIVATE_FIELDS and (value := getattr(event, field.name)) is not None
    }
    span.add_event(name, attributes)
