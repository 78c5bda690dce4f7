"""Encodes and decodes messages as CloudEvents 1.0, so that a consumer needs no Seawall to read them.

They are sent in structured mode, in which the body alone is the whole event. They are received in structured mode, in
binary mode (attributes as `ce-` headers), or as plain JSON from a producer that knows nothing of CloudEvents.
"""

import base64
import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from seawall.durable import _long_numbers
from seawall.durable._message import MAX_NAME_LENGTH, InvalidMessage, Message, check_name, to_json

CONTENT_TYPE = "application/cloudevents+json"

_KEY = "partitionkey"
_OTHER_HEADERS = "seawallheaders"  # a JSON object of the headers whose names CloudEvents does not allow
_RESERVED = frozenset(
    {"specversion", "id", "source", "type", "time", "datacontenttype", "data", "data_base64", _KEY, _OTHER_HEADERS}
)
_ATTRIBUTE_NAME = re.compile("[a-z0-9]{1,20}")
_BINARY_MODE_PREFIX = re.compile("ce[-_]|cloudevents[:_]", re.IGNORECASE)


def encode(message: Message) -> bytes:
    """The structured event. A header such as `traceparent` becomes the extension attribute of that name."""
    event: dict[str, Any] = {"specversion": "1.0", "id": message.id, "source": message.source, "type": message.topic}
    if message.time is not None:
        event["time"] = message.time.astimezone(UTC).isoformat().replace("+00:00", "Z")
    if message.key is not None:
        event[_KEY] = message.key
    others = {}
    for name, value in message.headers.items():
        if _ATTRIBUTE_NAME.fullmatch(name) and name not in _RESERVED and value and value.isprintable():
            event[name] = value
        else:
            others[name] = value
    if others:
        event[_OTHER_HEADERS] = json.dumps(others, separators=(",", ":"))
    event["datacontenttype"], event["data"] = "application/json", message.data
    return to_json(event).encode()


def decode(
    body: bytes,
    *,
    topic: str,
    id: str | None = None,
    key: str | None = None,
    content_type: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Message:
    """Read what a broker delivered, or raise `InvalidMessage`. The keywords are what the broker says of it."""
    headers, id, key = headers or {}, _as_name(id), _as_name(key)
    media_type = (content_type or "").partition(";")[0].strip().lower()
    attributes, others = _split_binary_mode(headers)
    if "specversion" in attributes:
        return _from_event({**attributes, "data": _read_data(body, media_type) if body else None}, key, others)
    data = _read_data(body, media_type)
    if media_type == CONTENT_TYPE or (isinstance(data, dict) and data.keys() >= {"specversion", "id", "type"}):
        return _from_event(data, key, {})
    # Equal bodies may be two real events, so a message without an id is never taken for a copy.
    return _checked(id or str(uuid.uuid4()), topic, data, key, dict(headers), source=topic, time=None)


def _as_name(text: str | None) -> str | None:
    """A broker's key or id may be binary or long. Its digest keeps order and tells copies just as well."""
    if not text or (text.isprintable() and len(text) <= MAX_NAME_LENGTH):
        return text or None
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _split_binary_mode(headers: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    attributes, others = {}, {}
    for name, value in headers.items():
        if prefix := _BINARY_MODE_PREFIX.match(name):
            # Only the bindings that spell the prefix "ce-" percent-encode their values.
            attributes[name[prefix.end() :].lower()] = unquote(value) if prefix[0].endswith("-") else value
        else:
            others[name] = value
    return attributes, others


def _read_data(body: bytes, media_type: str) -> Any:
    try:
        if media_type.startswith("text/") and not media_type.endswith("json"):
            return body.decode("utf-8-sig")
        return _long_numbers.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidMessage(f"the body is neither JSON nor declared as text: {error}") from error


def _from_event(event: Any, key: str | None, headers: dict[str, str]) -> Message:
    if not isinstance(event, dict):
        raise InvalidMessage("a CloudEvent must be a JSON object")
    if missing := [name for name in ("id", "source", "type") if event.get(name) is None]:
        raise InvalidMessage(f"the CloudEvent has no {' and no '.join(missing)}")
    for name, value in event.items():
        if name not in _RESERVED and value is not None:
            headers[name] = value if isinstance(value, str) else json.dumps(value)
    try:
        headers.update(json.loads(event.get(_OTHER_HEADERS) or "{}"))
        time = datetime.fromisoformat(event["time"].upper()) if event.get("time") else None
        time = time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
        encoded = event.get("data_base64")
        raw = None if encoded is None else base64.b64decode(encoded, validate=True)
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidMessage(f"the CloudEvent has a malformed attribute: {error}") from error
    data = event.get("data") if raw is None else _read_data(raw, str(event.get("datacontenttype", "")).lower())
    return _checked(event["id"], event["type"], data, event.get(_KEY) or key or None, headers, event["source"], time)


def _checked(
    id: object, topic: object, data: Any, key: object, headers: dict[str, str], source: object, time: datetime | None
) -> Message:
    return Message(
        id=check_name("id", id),
        topic=check_name("topic", topic),
        data=data,
        key=None if key is None else check_name("key", key),
        headers=headers,
        source=check_name("source", source),
        time=time,
    )
