"""Keeps the digits of a JSON number that a float would round, from another producer's message to a `Decimal` field.

`json` can read such a number exactly but cannot write it, so data that holds one is written here.
"""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A float holds any number of up to 15 digits.
_MANY_DIGITS = re.compile(r"[\d.]{16}")


class LongNumber(float):
    """The nearest float, with the number as it was written."""

    __slots__ = ("text",)
    text: str


def may_be_in(text: str | bytes) -> bool:
    return bool(_MANY_DIGITS.search(text if isinstance(text, str) else text.decode("latin-1")))


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=_number) if may_be_in(text) else json.loads(text)


def find(data: object) -> list[LongNumber]:
    if isinstance(data, dict | list):
        return [number for each in (data.values() if isinstance(data, dict) else data) for number in find(each)]
    return [data] if isinstance(data, LongNumber) else []


def dumps(data: object, encode: Callable[[object], str], write: Callable[[LongNumber], str]) -> str:
    """`write` gives the JSON for each long number, and `encode` for every other value."""
    if isinstance(data, dict):
        return "{" + ",".join(f"{encode(name)}:{dumps(each, encode, write)}" for name, each in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ",".join(dumps(each, encode, write) for each in data) + "]"
    return write(data) if isinstance(data, LongNumber) else encode(data)


def _number(text: str) -> float:
    nearest = float(text)
    if not nearest or math.isinf(nearest) or Decimal(repr(nearest)) == Decimal(text):
        return nearest
    number = LongNumber(nearest)
    number.text = text
    return number
