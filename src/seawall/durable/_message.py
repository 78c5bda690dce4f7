"""What a message is, and what it may hold. It is checked on the way in, while the publisher can still react."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from seawall.durable import _long_numbers
from seawall.durable._typed_data import to_plain

MAX_NAME_LENGTH = 255
MAX_HEADER_BYTES = 16 * 1024
MAX_DEPTH = 64
# With its headers and envelope, a message of this size fits the 1 MB that NATS and Kafka allow by default.
DEFAULT_MAX_BYTES = 900_000
UNNAMED_SOURCE = "seawall"

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_CONVERTING_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=to_plain)
_JSON_SCALARS = frozenset([str, int, float, bool, type(None)])
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class InvalidMessage(ValueError):
    """The message cannot be stored or read as it is."""


@dataclass(frozen=True, slots=True)
class Message:
    """One event. `source`, `id` and `topic` together identify it, through every redelivery and replay."""

    id: str
    topic: str
    data: Any
    key: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    source: str = UNNAMED_SOURCE
    time: datetime | None = None
    attempt: int = 1


def check_name(what: str, value: object, limit: int = MAX_NAME_LENGTH) -> str:
    """`value`, if every database and broker can carry it as an id, topic or key."""
    if not isinstance(value, str):
        raise InvalidMessage(f"the {what} must be a str, not {type(value).__name__}")
    if not 0 < len(value) <= limit:
        raise InvalidMessage(f"the {what} must have 1 to {limit} characters, not {len(value)}")
    if found := _UNPRINTABLE.search(value):  # a key may be personal, so the value is not quoted
        raise InvalidMessage(f"the {what} holds the control character {found[0]!r} at position {found.start()}")
    return value


def dump_data(data: object, max_bytes: int) -> str:
    """`data` as JSON text. Dataclasses, models, UUIDs, decimals, times and enums become plain values."""
    is_plain = _check_shape(data, max_bytes)
    try:
        if is_plain or not _long_numbers.find(data):
            text = _CONVERTING_ENCODER.encode(data)
        else:
            text = _long_numbers.dumps(data, _CONVERTING_ENCODER.encode, lambda number: number.text)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidMessage(f"the data cannot be stored as JSON: {error}") from error
    if size > max_bytes:
        raise InvalidMessage(f"the data takes {size:,} bytes, and the limit is {max_bytes:,}: send a reference to it")
    if not is_plain and text.count("{") + text.count("[") > MAX_DEPTH:
        _check_shape(json.loads(text), max_bytes)
    return text


def dump_headers(headers: Mapping[str, str]) -> str | None:
    if not headers:
        return None
    for name, value in headers.items():
        check_name("header name", name)
        if not isinstance(value, str):
            raise InvalidMessage(f"the header {name!r} must be a str, not {type(value).__name__}")
    text = json.dumps(dict(headers), separators=(",", ":"))
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidMessage(f"the headers take {len(text):,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    return text


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


def _check_shape(data: object, max_values: int) -> bool:
    """Refuse keys that `json` would silently turn into text, and nesting too deep for a consumer's parser.

    Returns whether it has seen all of the data. It cannot see into an object that has yet to be converted.
    """
    level, seen, is_plain = [data], 0, True
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if type(value) in _JSON_SCALARS:
                continue
            if isinstance(value, dict):
                for name in value:
                    if not isinstance(name, str):
                        raise InvalidMessage(f"the data has the key {name!r}, and JSON keys must be str")
                below.extend(value.values())
            elif isinstance(value, list | tuple):
                below.extend(value)
            else:
                is_plain = False
            if seen + len(below) > max_values:
                raise InvalidMessage(f"the data is over the limit of {max_values:,} bytes: send a reference to it")
        if not below:
            return is_plain
        level, seen = below, seen + len(below)
    raise InvalidMessage(f"the data is nested more than {MAX_DEPTH} deep, or holds itself")
