"""The three numbers that a team's standards set for the rules.

A number that is misread changes every verdict in silence. So a line is either read as its author meant it, or it stops
the run with its number and what to write. Nothing on a setting's line is passed over without a word.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from seawall._check import CannotCheck
from seawall._check.masking import masked
from seawall._check.reading.remarks import ONE_NUMBER, Unclear, doubtful_among, unread_in
from seawall._check.reading.statements import MOST, NAMES, SETTING, Statement, statements
from seawall._check.reading.statuses import Statuses, read_refused, read_statuses

_PLAIN_NAMES = r"attempts|(number of )?retries|retry (only )?(on|attempts)( only)?|retryable( errors)?"
"""These also begin ordinary sentences, so they count only before a number."""
_UNITS = {"ms|msecs?|milli(?:second)?s?": 0.001, "s|secs?|seconds?": 1, "m|mins?|minutes?": 60}
_UNIT = "|".join(_UNITS)
_STATUS = r"\b[1-5](\d\d|\dx|xx)s?\b"
_NEAR_MISS = re.compile(
    rf"\b({MOST} (attempts|retries|timeout)|longest timeout|retryable status(es)?)\b.*\d"
    r"|^(\w+ ){0,2}timeouts? ?[:=|] ?\d|\btimeouts?\b.{0,30}\b(exceed|at most|(more|longer) than) \d"
    r"|\b(at most|up to|more than|max(imum)?( of)?) \d+ (retries|attempts|tries)|\bretry (at most|up to) \d"
    r"|^((never|do not|don't|only) )?(retry|no retries):? (only )?(on )?(5\d\d|5xx|429)\b"
    r"|^(http )?(status|code)[\w ]*, retr|^(max(imum)?|statuses|(status )?codes) ?[:=|] ?\d"
    r"|^((and|or|also|plus) )?(429|5\d\d|5xx)[\dx, .-]*$"
    rf"|^({MOST} (attempts|retries|timeout)|longest timeout)$"
)
_FIELDS = {"attempts": "most_attempts", "timeout": "longest_timeout", "statuses": "retryable_statuses"}
_MOST_QUOTED = 100


@dataclass(frozen=True)
class Numbers:
    most_attempts: int = 10
    longest_timeout: float = 30
    retryable_statuses: frozenset[int] = frozenset({408, 425, 429, 500, 502, 503, 504})
    set_by_team: frozenset[str] = frozenset()
    """To exceed the team's own number is a defect; to exceed ours only asks for a review."""

    def describe(self) -> str:
        statuses = ", ".join(map(str, sorted(self.retryable_statuses))) or "none"
        texts = (
            f"Most attempts: {self.most_attempts}",
            f"Longest timeout: {self.longest_timeout:g} s",
            f"Retryable statuses: {statuses}",
        )
        owners = ("yours" if name in self.set_by_team else "default" for name in _FIELDS)
        return " ".join(f"{text} ({owner})." for text, owner in zip(texts, owners, strict=True))


def read_numbers(markdown: str, origin: str, warnings: list[str]) -> Numbers:
    """`markdown` has the file's own line numbers."""
    found: dict[str, tuple[int, Any]] = {}
    lists: list[Statuses] = []
    for statement in statements(markdown):
        where, notes = f"{origin}, line {statement.line}", list[str]()
        try:
            name, value = _setting(statement, notes)
            if isinstance(value, Statuses):
                lists.append(value)
                value = value.allowed()
            if name in _FIELDS and (first := found.setdefault(name, (statement.line, value)))[1] != value:
                raise Unclear(f"line {first[0]} gives another value; {ONE_NUMBER}")
        except Unclear as error:
            raise CannotCheck(masked(f"{where}: {statement.text[:_MOST_QUOTED]!r}: {error}")) from error
        if name in ("statuses", "refused") and (disputed := _together(lists).disputed()):
            notes.append(f"{disputed[0]} is both listed and refused, so it may not be retried")
        warnings += [masked(f"{where}: {note}") for note in notes]
    numbers = Numbers(set_by_team=frozenset(found), **{_FIELDS[name]: value for name, (_, value) in found.items()})
    return _with_statuses(_together(lists), numbers)


def _together(lists: list[Statuses]) -> Statuses:
    retried = {span for each in lists for span in each.retried}
    return Statuses(list(retried), list({span for each in lists for span in each.refused}), [])


def _with_statuses(mentioned: Statuses, numbers: Numbers) -> Numbers:
    """A team that only refuses some statuses keeps the rest of ours."""
    statuses = mentioned.allowed()
    if "statuses" not in numbers.set_by_team:
        statuses |= numbers.retryable_statuses.difference(*mentioned.refused)
    if statuses == numbers.retryable_statuses:
        return numbers
    return replace(numbers, retryable_statuses=statuses, set_by_team=numbers.set_by_team | {"statuses"})


def _setting(statement: Statement, notes: list[str]) -> tuple[str, Any]:
    """The name is empty if it sets nothing. What was not read goes into `notes`."""
    match = SETTING.match(statement.text)
    kind = next(kind for kind, pattern in NAMES.items() if re.fullmatch(pattern, match["name"])) if match else ""
    if match is None or not _is_meant_to_set(match, kind):
        has_value = match and (re.search(r"\d", match["value"]) if match["before"] else match["value"].strip())
        if has_value or _NEAR_MISS.search(statement.text):
            notes.append("this sets nothing; on its own line, write for example `Longest timeout: 5 s`")
        return "", None
    if not _is_whole(match):
        raise Unclear(f"this seems to hold for a part of the code only; {ONE_NUMBER}")
    is_list, text = kind in ("statuses", "refused"), _value(match)
    for heading in doubtful_among(statement, is_about_http=is_list):
        notes.append(f"this holds for the whole repository, whatever {heading[:_MOST_QUOTED]!r} says")
    value: Statuses | float
    if is_list:
        value = read_statuses(text) if kind == "statuses" else read_refused(text)
        unread = value.unread
    else:
        value, remark = _seconds(text, _unit(match)) if kind == "timeout" else _attempts(text, kind)
        unread = unread_in(remark)
    notes += [f"{each[:_MOST_QUOTED]!r} is taken for a remark, and sets nothing" for each in unread]
    return kind if is_list or kind == "timeout" else "attempts", value


def _value(setting: re.Match[str]) -> str:
    return re.sub(r"^(at most|up to|no more than|<=|\N{LESS-THAN OR EQUAL TO}) ?", "", setting["value"].strip(" |,"))


def _unit(setting: re.Match[str]) -> str:
    """As in `Longest timeout (ms): 500`."""
    unit = re.fullmatch(rf"\(?(?:in )?({_UNIT})\)?", setting["scope"].strip())
    return unit[1] if unit else ""


def _is_whole(setting: re.Match[str]) -> bool:
    """Whether the name stands alone before its value."""
    return not setting["before"] and (bool(_unit(setting)) or not setting["scope"].strip())


def _is_meant_to_set(setting: re.Match[str], kind: str) -> bool:
    value = _value(setting)
    if kind in ("statuses", "refused"):
        is_number = re.search(_STATUS, value)
    else:
        is_number = re.match(r"\d|none\.?$" if kind == "retries" else r"\d", value)
    if kind == "refused" or re.fullmatch(_PLAIN_NAMES, setting["name"]):
        return bool(is_number) and _is_whole(setting)
    return bool(is_number) or _is_whole(setting)


def _seconds(value: str, unit: str) -> tuple[float, str]:
    """The duration, and the rest of the line."""
    match = re.fullmatch(rf"(\d{{0,9}}\.?\d{{1,9}}) ?({_UNIT})?\b(.*)", value)
    if not match or not float(match[1]) or re.match(r"[,.]\d| ?[-/]\d", match[3]):
        raise Unclear("write one duration, such as 500 ms or 2.5 s")
    unit = match[2] or unit
    if not unit and (re.match(r" ?\w", match[3]) or float(match[1]) >= 100):
        raise Unclear("write a duration with its unit: ms, s or min")
    return float(match[1]) * next((size for names, size in _UNITS.items() if re.fullmatch(names, unit)), 1), match[3]


def _attempts(value: str, kind: str) -> tuple[int, str]:
    """The number of attempts, and the rest of the line. The first call is an attempt, and no retry."""
    match = re.fullmatch(r"(\d{1,9}|none\b)(?![.,-]?\d)(.*)", value)
    if not match or (kind != "retries" and re.fullmatch("0+|none", match[1])):
        raise Unclear("write a whole number, such as 3")
    count, remark = 0 if match[1] == "none" else int(match[1]), match[2]
    first = r"(the )?(first|initial|original)( (call|attempt|try|request|one))?"
    without = rf"(excluding|not (counting|including)|after|plus|besides) {first}"
    including = rf"(including|includes|counting|counts) {first}|{first} included"
    if re.search(without, remark):
        attempts = count + 1
    elif re.search(including, remark):
        attempts = count
    elif re.match(r"[ ,(]*(in total|total)", remark):
        attempts = count + (kind == "retries")
    elif kind == "retry attempts" or re.match(" ?retr" if kind == "attempts" else " ?(attempt|tries)", remark):
        raise Unclear("say whether the first call counts: `Most attempts` counts it, and `Max retries` does not")
    else:
        attempts = count + (kind == "retries")
    agrees = (
        rf"\b{attempts} (total )?(attempts?|tries|calls)( in all)?|\b{attempts - 1} retr(y|ies)"
        r"|\b1 (initial|first|call|try)( (call|attempt|try|request))?( \+| plus)?"
    )
    return attempts, re.sub(f"{without}|{including}|{agrees}", "", remark)
