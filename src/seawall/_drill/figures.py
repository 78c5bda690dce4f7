"""A measured figure for each stack, its target, and how both are put into words."""

import operator
from dataclasses import dataclass
from typing import Literal

Unit = Literal["share", "times", "seconds", "count"]

_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


def in_words(value: float, unit: Unit, *, finely: bool = False) -> str:
    if unit == "share":
        return f"{value:.{3 if finely else 1}%}".replace(".0%", "%")
    if unit == "times":
        return f"{value:.{4 if finely else 2}f}x"
    if unit == "count":
        return f"{value:,.0f}"
    if 0 < value < 0.1:
        return f"{1000 * value:.{2 if finely else 0}f} ms" if value >= 0.001 else "1 ms"
    return f"{round(value, 5 if finely else 2):g} s"


@dataclass(frozen=True)
class Target:
    relation: Literal["at most", "at least", "under"]
    limit: float


@dataclass(frozen=True)
class Figure:
    """A value of None could not be measured, misses its target, and is shown as `when_none`.

    A figure that does not apply to a stack has no value for it.
    """

    key: str
    label: str
    unit: Unit
    values: dict[str, float | None]
    target: Target | None = None
    when_none: str = "-"

    def met(self, stack: str) -> bool | None:
        """None where there is nothing to judge."""
        if self.target is None or stack not in self.values:
            return None
        value = self.values[stack]
        return value is not None and bool(_RELATIONS[self.target.relation](value, self.target.limit))

    def shown(self, stack: str) -> str:
        if (value := self.values.get(stack)) is None:
            return self.when_none if stack in self.values else "-"
        words = in_words(value, self.unit)
        # A near miss must not be rounded into looking like the target.
        if self.target is not None and value != self.target.limit and words == in_words(self.target.limit, self.unit):
            return in_words(value, self.unit, finely=True)
        return words

    @property
    def target_shown(self) -> str:
        if self.target is None:
            return ""
        if self.target == Target("at most", 0):
            return "none"
        return f"{self.target.relation} {in_words(self.target.limit, self.unit)}"
