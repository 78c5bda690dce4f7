"""Between the application's types and plain JSON values. pydantic converts, and is imported only when it is needed."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any
from uuid import UUID

from seawall._util.extras import needs_extra
from seawall.durable import _long_numbers

_SCALARS = (UUID, Decimal, date, time, timedelta, Enum)
_MASKED_SECRET = "*" * 10
_MISFITS_NAMED = 5
_PROBE = "seawall-long-number"


class DoesNotFit(ValueError):
    """Its text names fields and kinds of error. It quotes no value, since values may be private."""


def to_plain(value: Any) -> Any:
    """The JSON value for an object that is not one. Decimals, UUIDs and times become text, so no digit is lost."""
    is_record = dataclasses.is_dataclass(type(value)) or hasattr(type(value), "__pydantic_serializer__")
    if not (is_record or isinstance(value, _SCALARS)):
        raise TypeError(f"a {type(value).__name__} is no JSON value, dataclass, model, UUID, decimal, time or enum")
    serializer = _any_serializer()
    plain = serializer.to_python(value, mode="json", round_trip=True, warnings=False)
    if is_record and _MASKED_SECRET in repr(plain):
        secrets = (_pydantic().SecretStr, _pydantic().SecretBytes, _pydantic().Secret)
        if any(isinstance(each, secrets) for each in _leaves(serializer.to_python(value, warnings=False))):
            raise TypeError("it holds a pydantic secret, of which only asterisks would be stored")
    return plain


class DataType:
    """A handler's `data=`."""

    def __init__(self, kind: Any) -> None:
        self._name = getattr(kind, "__name__", "its type")
        try:
            self._adapter = _pydantic().TypeAdapter(kind)
        except (_pydantic().PydanticUserError, AttributeError) as error:
            raise TypeError(
                f"data must be a type that pydantic can read, such as a dataclass, not {kind!r:.80}"
            ) from error
        self._declared = {each for each in _leaves(self._adapter.core_schema) if isinstance(each, str)}

    def read(self, json_text: str) -> Any:
        """It reads text, not values, because a strict model takes a date or a UUID as a string only from JSON."""
        try:
            return self._validate(self._quote_long_decimals(json_text) if "decimal" in self._declared else json_text)
        except _pydantic().ValidationError as error:
            misfits = error.errors(include_input=False, include_context=False, include_url=False)
        # A place may hold a key of the data, so only the names that the type declares are shown.
        named = []
        for misfit in misfits[:_MISFITS_NAMED]:
            place = ".".join(part if part in self._declared else "*" for part in misfit["loc"])
            named.append(f"{place or 'the whole'} ({misfit['type'].replace('_', ' ')})")
        more = f" and {len(misfits) - len(named):,} more" * (len(misfits) > len(named))
        raise DoesNotFit(f"the data does not fit {self._name}: {', '.join(named)}{more}")

    def _validate(self, json_text: str) -> Any:
        return self._adapter.validate_json(json_text, by_alias=True, by_name=True)

    def _quote_long_decimals(self, json_text: str) -> str:
        """pydantic reads a JSON number through a float even for a `Decimal`, whereas it reads text exactly."""
        if not _long_numbers.may_be_in(json_text) or not _long_numbers.find(data := _long_numbers.loads(json_text)):
            return json_text
        # With an object in place of each long number, pydantic's errors say which type it expects there.
        probe = _long_numbers.dumps(data, json.dumps, lambda number: json.dumps({_PROBE: id(number)}))
        expected: dict[str, set[int]] = {"decimal_type": set(), "string_type": set()}
        with suppress(Exception):  # The application's own validator may fail on the object in any way.
            try:
                self._validate(probe)
            except _pydantic().ValidationError as error:
                for misfit in error.errors():
                    if misfit["type"] in expected and isinstance(given := misfit["input"], dict) and _PROBE in given:
                        expected[misfit["type"]].add(given[_PROBE])
        decimals = expected["decimal_type"] - expected["string_type"]  # Quoted, a `Decimal | str` would be text.
        return _long_numbers.dumps(
            data, json.dumps, lambda each: f'"{each.text}"' if id(each) in decimals else each.text
        )


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


@cache
def _pydantic() -> ModuleType:
    with needs_extra("durable"):
        import pydantic
    return pydantic


@cache
def _any_serializer() -> Any:
    """NaN stays NaN, to be refused as it is in plain data. By default it would become null."""
    return _pydantic().TypeAdapter(Any, config={"ser_json_inf_nan": "constants"}).serializer
