"""Stores the attributes that a provider's email backend reads from a message, such as Anymail's `tags`.

They keep their types through JSON, since a backend may treat a date and its text differently.
"""

import base64
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.core import mail
from django.utils.functional import Promise
from django.utils.module_loading import import_string

from seawall.durable import InvalidMessage

# For each type that JSON lacks: how it is written as text, and read. A `datetime` is also a `date`, so it comes first.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# With a provider's template, these are None where the template's own are wanted.
_MAY_BE_NONE = ("from_email", "subject")
# Anymail reports its result in this one.
_NOT_READ = "anymail_status"


def store(message: mail.EmailMessage, backend: type) -> dict[str, Any]:
    """Raises `InvalidMessage` for an attribute that the backend may read and that cannot be stored."""
    if backend.__module__.startswith("django.core.mail."):
        return {}
    stored: dict[str, Any] = {name: None for name in _MAY_BE_NONE if getattr(message, name) is None}
    for name in _names(message, backend):
        # A class, such as Anymail's mark of an option that is not set, is callable too.
        if hasattr(message, name) and not callable(value := getattr(message, name)):
            stored[name] = _encode(value, name)
    return stored


def restore(message: mail.EmailMessage, stored: Mapping[str, Any]) -> None:
    for name, value in stored.items():
        setattr(message, name, _decode(value))


def _names(message: mail.EmailMessage, backend: type) -> Iterable[str]:
    """Anymail lists the attributes that it reads. Another backend may read any that Django's own message lacks."""
    if any(base.__module__.startswith("anymail.") for base in backend.__mro__):
        return [name for name, *_ in import_string("anymail.backends.base.BasePayload").anymail_message_attrs]
    own = set(dir(message)) - set(dir(mail.EmailMultiAlternatives())) - {_NOT_READ}
    return sorted(name for name in own if not name.startswith("_"))


def _encode(value: Any, attribute: str) -> Any:
    """A value of JSON's own stays as it is. Any other becomes a pair: the name of its type, and its content."""
    if isinstance(value, Promise):  # translated now, in the language of the request
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[_encode(each, attribute) for each in pair] for pair in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [_encode(each, attribute) for each in value]]
    for name, (kind, write, _) in _TEXTS.items():
        if isinstance(value, kind):
            return [name, write(value)]
    raise InvalidMessage(
        f"the mail's attribute {attribute!r} holds a value of type {type(value).__name__}, which cannot be stored. "
        "Give it plain data, or begin its name with an underscore if the sending backend does not read it"
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, content = value
    if name == "dict":
        return {_decode(key): _decode(each) for key, each in content}
    return _COLLECTIONS[name](map(_decode, content)) if name in _COLLECTIONS else _TEXTS[name][2](content)
