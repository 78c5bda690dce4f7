"""Everything that Seawall decides, as a stream of typed events: `seawall.events.subscribe(listener)`."""

from seawall._calls.call_events import (
    AttemptEnded,
    BreakerChanged,
    CallEnded,
    FellBack,
    GaveUp,
    Hedged,
    Observed,
    Refused,
    Retrying,
    ThrottleChanged,
    TimedOut,
    Waited,
)
from seawall._calls.overrides import OverrideChanged
from seawall._calls.rate_limiter.storage import RateKeysCrowded
from seawall._server.events import (
    RequestEnded,
    RequestFailed,
    RequestObserved,
    RequestRateLimited,
    RequestShed,
    SheddingChanged,
)
from seawall._server.health.checks import CheckChanged
from seawall._util.events import Event, subscribe

__all__ = [
    "AttemptEnded",
    "BreakerChanged",
    "CallEnded",
    "CheckChanged",
    "Event",
    "FellBack",
    "GaveUp",
    "Hedged",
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
    "ThrottleChanged",
    "TimedOut",
    "Waited",
    "subscribe",
]
