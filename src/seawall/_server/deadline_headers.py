"""How long a caller says that it will wait, and how long a proxy says that the request has waited.

Anybody can send these, so a value that is not plainly legible counts as absent.
"""

import re
from collections.abc import Callable

from seawall._headers.names import TIMEOUT

_DECIMAL = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20})?")
_GRPC_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_GRPC_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_MOST_REPEATS = 8

REQUEST_START = "x-request-start"
# Proxies give the time in seconds (nginx), milliseconds (Heroku), microseconds (Apache) or nanoseconds.
_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
# A longer wait is a wrong clock or a wrong unit: no proxy holds a request for this long.
_LONGEST_BELIEVABLE_WAIT = 3600.0


def _milliseconds(text: str) -> float | None:
    return max(0.0, float(text) / 1000) if _DECIMAL.fullmatch(text) else None


def _envoy_milliseconds(text: str) -> float | None:
    return _milliseconds(text) or None  # to Envoy, 0 is no timeout


def _grpc_timeout(text: str) -> float | None:
    match = _GRPC_TIMEOUT.fullmatch(text)
    return int(match[1]) * _GRPC_UNITS[match[2]] if match else None


_READERS: dict[str, Callable[[str], float | None]] = {
    TIMEOUT.lower(): _milliseconds,
    "x-envoy-expected-rq-timeout-ms": _envoy_milliseconds,
    "grpc-timeout": _grpc_timeout,
}
DEADLINE_HEADERS = tuple(_READERS)


def client_timeout(name: str, value: str, so_far: float | None = None) -> float | None:
    """The seconds that one of `DEADLINE_HEADERS` allows, or `so_far` if that is less or the header is illegible."""
    for text in value.split(",", _MOST_REPEATS)[:_MOST_REPEATS]:
        seconds = _READERS[name](text.strip(" \t"))
        if seconds is not None and (so_far is None or seconds < so_far):
            so_far = seconds
    return so_far


def time_waited(request_start: str, wall_clock: float) -> float | None:
    """The seconds since the moment in an `X-Request-Start` header. Of several, the nearest proxy's is the last."""
    text = request_start.rpartition(",")[2].strip(" \t").removeprefix("t=").partition(" ")[0]
    if _DECIMAL.fullmatch(text):
        for ticks in _TICKS_PER_SECOND:
            waited = wall_clock - float(text) / ticks
            if abs(waited) <= _LONGEST_BELIEVABLE_WAIT:
                return max(0.0, waited)
    return None
