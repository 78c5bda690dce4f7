"""`RateLimit`, the settings of one limit, and the parser for text such as "100/minute".

The parser never guesses at a misspelt unit, since a wrong guess could be 60 times off.
"""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from seawall._util import validation
from seawall._util.durations import LENGTHS, MICROSECONDS_A_SECOND, UNITS

AlgorithmName = Literal["token_bucket", "sliding_window", "fixed_window", "leaky_bucket"]

# Rate limits count time in whole microseconds, so that rounding never admits one more, and all stores agree.
SECOND = MICROSECONDS_A_SECOND
MOST_UNITS = 10**12

_SHORTEST, _LONGEST = SECOND // 1000, 366 * LENGTHS["day"]
_LONGEST_TEXT = 100
_RATE = re.compile(r"(?P<count>.*?) ?(?:/|\bper\b) ?(?P<multiple>[0-9]+(?:\.[0-9]+)?)? ?(?P<unit>.*)")
_COUNT = re.compile(r"(?P<digits>[0-9]+|[1-9][0-9]{0,2}(?:[,_][0-9]{3})+)(?: ?(?:requests?|reqs?|calls?))?")


@dataclass(frozen=True, init=False)
class RateLimit:
    """`RateLimit("100/minute")`, `"100 per min"` or `"5/10s"`; from numbers, `RateLimit(100, per=60)`.

    `burst` is the size of a token bucket, and is the count unless given.
    """

    count: int
    microseconds: int
    algorithm: AlgorithmName
    burst: int

    def __init__(
        self,
        rate: str | int,
        *,
        per: validation.Duration | None = None,
        algorithm: AlgorithmName = "token_bucket",
        burst: int | None = None,
    ) -> None:
        if isinstance(rate, str) == (per is not None):
            raise TypeError(f'write RateLimit("100/minute") or RateLimit(100, per=60), not {rate!r} with per={per!r}')
        count, period = _parse(rate) if isinstance(rate, str) else (rate, validation.seconds("per", per) * SECOND)
        if not _SHORTEST <= period <= _LONGEST:
            raise ValueError(f"a rate limit's period must be from 1 ms to 366 days, not {period / SECOND:g} s")
        validation.one_of("algorithm", algorithm, get_args(AlgorithmName))
        if burst is not None and algorithm != "token_bucket":
            raise ValueError(f"burst is the size of a token_bucket, and a {algorithm} has none")
        count = _units("a rate limit's count", count)
        usual_burst = 1 if algorithm == "leaky_bucket" else count
        burst = usual_burst if burst is None else _units("burst", burst)
        if burst * period / count > 100 * _LONGEST:
            raise ValueError(f"a burst of {burst} would take over 100 years to refill")
        validation.set_fields(self, count=count, microseconds=round(period), algorithm=algorithm, burst=burst)

    @property
    def period(self) -> float:
        """In seconds."""
        return self.microseconds / SECOND

    @property
    def largest_cost(self) -> int:
        """A leaky bucket lets any cost through, and then stays shut for as long as that is worth."""
        return self.count if self.algorithm == "leaky_bucket" else self.burst

    def __str__(self) -> str:
        for length, (name, *_) in UNITS.items():
            multiple, rest = divmod(self.microseconds, length)
            if not rest:
                return f"{self.count}/{name}" if multiple == 1 else f"{self.count}/{multiple} {name}s"
        return f"{self.count}/{self.period:.6f} seconds"

    def __repr__(self) -> str:
        if self.algorithm != "token_bucket":
            return f"RateLimit({str(self)!r}, algorithm={self.algorithm!r})"
        return f"RateLimit({str(self)!r}{'' if self.burst == self.count else f', burst={self.burst}'})"


def own_burst(limit: RateLimit) -> int | None:
    """The `burst=` that it takes to write this limit."""
    return limit.burst if limit.algorithm == "token_bucket" and limit.burst != limit.count else None


def _units(name: str, value: object) -> int:
    if (units := validation.count(name, value)) > MOST_UNITS:
        raise ValueError(f"{name} must be at most {MOST_UNITS:,}, not {units:,}")
    return units


def _parse(text: str) -> tuple[int, float]:
    def refusal(cause: str) -> ValueError:
        shown = text[:_LONGEST_TEXT]
        return ValueError(f'{shown!r} is not a rate limit: {cause}. Write "100/minute", "100 per min" or "5/10s"')

    if len(text) > _LONGEST_TEXT:
        raise refusal(f"it is over {_LONGEST_TEXT} characters long")
    if not (rate := _RATE.fullmatch(" ".join(text.lstrip("\ufeff").lower().split()))):
        raise refusal('it has no "/" or "per"')
    if not (count := _COUNT.fullmatch(rate["count"])):
        raise refusal(f"the count must be a whole number, not {rate['count']!r}")
    unit = rate["unit"]
    if _RATE.fullmatch(unit):
        raise refusal("it holds more than one rate; give several limits as a list")
    if unit in ("month", "months", "mo", "year", "years", "y"):
        raise refusal('months and years vary in length; count days, as in "1000/30 days"')
    if unit not in LENGTHS:
        raise refusal(f"the unit must be ms, second, minute, hour, day or week, not {unit!r}")
    return int(re.sub("[,_]", "", count["digits"])), float(rate["multiple"] or 1) * LENGTHS[unit]
