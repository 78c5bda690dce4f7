"""Durations as people write them in a file or a command: `0.8`, `800ms`, `10 min`, `1h30m`."""

import re

MICROSECONDS_A_SECOND = 1_000_000
_DAY = 86_400 * MICROSECONDS_A_SECOND
# By length in microseconds. The first name of each is the one that we write.
UNITS = {
    7 * _DAY: ("week", "weeks", "w", "wk"),
    _DAY: ("day", "days", "d"),
    3600 * MICROSECONDS_A_SECOND: ("hour", "hours", "h", "hr", "hrs"),
    60 * MICROSECONDS_A_SECOND: ("minute", "minutes", "m", "min", "mins"),
    MICROSECONDS_A_SECOND: ("second", "seconds", "s", "sec", "secs"),
    1000: ("millisecond", "milliseconds", "ms"),
}
LENGTHS = {name: length for length, names in UNITS.items() for name in names}

_LONGEST_TEXT = 60
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_PART = rf"({_NUMBER}) *([a-z]+) *"


def parse_duration(text: str) -> float:
    """In seconds. A bare number is seconds."""
    plain = text.strip().lower()
    if len(plain) <= _LONGEST_TEXT:
        if re.fullmatch(_NUMBER, plain):
            return float(plain)
        parts = re.findall(_PART, plain)
        if re.fullmatch(f"(?:{_PART})+", plain) and all(unit in LENGTHS for _, unit in parts):
            return sum(float(number) * LENGTHS[unit] for number, unit in parts) / MICROSECONDS_A_SECOND
    raise ValueError(f'{text[:_LONGEST_TEXT]!r} is not a duration: write seconds, or "800ms", "30s", "10m", "2h"')
