"""Everything that Seawall decides, as a stream of typed events: `seawall.events.subscribe(listener)`."""

from seawall.calls.call_events import (
    AttemptEnded,
    BreakerChanged,
    CallEnded,
    FellBack,
    GaveUp,
    Observed,
    Refused,
    Retrying,
    TimedOut,
)
from seawall.calls.events import Event, subscribe
from seawall.calls.ledgers import RateKeysCrowded
from seawall.calls.overrides import OverrideChanged
from seawall.serving.events import (
    RequestEnded,
    RequestFailed,
    RequestObserved,
    RequestRateLimited,
    RequestShed,
    SheddingChanged,
)
from seawall.serving.health_checks import CheckChanged

__all__ = [
    "AttemptEnded",
    "BreakerChanged",
    "CallEnded",
    "CheckChanged",
    "Event",
    "FellBack",
    "GaveUp",
    "Observed",
    "OverrideChanged",
    "RateKeysCrowded",
    "Refused",
    "RequestEnded",
    "RequestFailed",
    "RequestObserved",
    "RequestRateLimited",
    "RequestShed",
    "Retrying",
    "SheddingChanged",
    "TimedOut",
    "subscribe",
]
