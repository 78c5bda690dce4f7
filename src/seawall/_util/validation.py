"""Checks of settings. They run when an object is made, so that a bad setting stops start-up and not a later call."""

import math
from collections.abc import Collection
from datetime import timedelta

Duration = float | timedelta


def seconds(name: str, value: object, *, allow_zero: bool = False) -> float:
    """A finite, positive duration in seconds."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'at least' if allow_zero else 'more than'} 0, not {value!r}")
    return float(number)


def count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise (ValueError if isinstance(value, float) else TypeError)(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return value


def share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be more than 0 and at most 1, not {value!r}")
    return float(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def label(name: str, value: object) -> str:
    """Text that names something in logs and metrics."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f"{name} must be printable text, not {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def set_fields(instance: object, **values: object) -> None:
    """For a frozen dataclass whose own `__init__` checks and converts its arguments."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)
