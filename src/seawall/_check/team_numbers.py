"""The three numbers that a team's standards set for the rules.

A number that is misread changes every verdict in silence. So a line is either read as its author meant it, or it stops
the run with its number and what to write.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from markdown_it import MarkdownIt

from seawall._check import CannotCheck
from seawall._check.masking import masked
from seawall._check.reading.statuses import Unclear, read_statuses

_MOST = r"(?:most|max(?:imum|\.)?)(?: (?:number|no\.) of| total| allowed)?"
_NAMES = {
    "attempts": rf"{_MOST} ?(?:attempts|tries)|total attempts|attempts? limit|attempts",
    "retries": rf"{_MOST} ?retr(?:ies|y count)|retry (?:limit|count)|(?:number of )?retries",
    "retry attempts": rf"(?:{_MOST} ?)?retry attempts",
    "timeout": rf"(?:longest|{_MOST})(?: allowed| request| call)? ?time[ -]?outs?"
    r"|timeout (?:limit|ceiling|cap|max|\(max(?:imum)?\))",
    "refused": r"(?:non|not|never)[ -]?retr(?:y|i)able(?: http)?(?: status(?:es)?)?(?: codes)?"
    r"|(?:never|do not|don't) retry(?: on)?|no retries on",
    "statuses": r"retr(?:y|i)(?:able)?(?: on)?(?: http)? (?:status(?:es| codes?)?|codes)|statuses to retry|retry on"
    r"|retryable(?: errors)?",
}
_NAME = "|".join(f"({pattern})" for pattern in _NAMES.values())
_SETTING = re.compile(
    rf"(?P<before>.*?)\b(?P<name>{_NAME})(?!\w)(?P<scope>[^:=|]{{0,60}}?) ?(?:[:=|]| -(?= ?\d))(?P<value>.*)"
)
_PLAIN_NAMES = r"attempts|(number of )?retries|retry (on|attempts)|retryable( errors)?"
"""These also begin ordinary sentences, so they count only before a number."""
_LEAD = re.compile(r"(?:[-*+|>#\N{BULLET} ]|\d+[.)]|\[[ x]\])*")
_HIDDEN = re.compile(r"(`[^`\n]*`)|<!--.*?(?:-->|\Z)|~~[^~\n]+~~|<(del|s)>[^<]*</\2>", re.DOTALL)
_PLAIN = str.maketrans({"*": "", "`": "", '"': "", "_": " ", "\\": "", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_DASHES = "[\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]"
_UNITS = {"ms|msecs?|milli(?:second)?s?": 0.001, "s|secs?|seconds?": 1, "m|mins?|minutes?": 60}
_UNIT = "|".join(_UNITS)
_NARROWS = re.compile(r"(^\W*(on|in)|\b(for|except|unless|when|if|only|but))\b(?! (all|any|every|each|total)\b)")
_QUALIFIES = re.compile(
    r"^ ?[%+]|(\bper |\ba |/ ?)(s|sec|second|min|minute|hour|day)\b"
    r"|\b(only|except|excluded|exempt|proposed|draft|connect|reads?|writes?|batch|jobs?|background|reports?|payments?)\b"
)
"""A few words after a number that make it a rate, or the number of some calls only."""
_ASIDE = re.compile(
    r"(for(?! (all|any|every|each)\b)|except\w*|only|examples?|bad|wrong|old|previous\w*|legacy|deprecated|proposed"
    r"|anti-?patterns?|(don't|do not|never) do|avoid)\b"
)
_ABOUT_EVERYTHING = re.compile(
    r"time.?out|deadline|retr[yi]|attempt|status|number|limit|default|setting|value|standard|resilien|polic|rule|\bour"
    r"|general|global|summary|\b(all|every|following|these)\b"
)
_NEAR_MISS = re.compile(
    rf"\b({_MOST} (attempts|retries|timeout)|longest timeout|retryable status(es)?)\b(.*\d| \|)"
    r"|^(\w+ ){0,2}timeouts? ?[:=|] ?\d|\btimeouts?\b.{0,30}\b(exceed|at most|(more|longer) than) \d"
    r"|\b(at most|up to|more than|max(imum)?( of)?) \d+ (retries|attempts|tries)|\bretry (at most|up to) \d"
    r"|^((never|do not|don't) retry|no retries) (on )?(5\d\d|429)\b"
    rf"|^({_MOST} (attempts|retries|timeout)|longest timeout)$"
)
_ONE_NUMBER = (
    "one number holds for the whole repository, so describe an exception in prose and mark its calls with "
    "`# seawall: ignore[rule] reason`"
)
_COUNTED = ("attempts", "retries", "retry attempts", "timeout")
_FIELDS = {"attempts": "most_attempts", "timeout": "longest_timeout", "statuses": "retryable_statuses"}
_MOST_COLUMNS, _NEARLY_A_CLASS = 1000, 90
_FEW_WORDS = 4
_LABEL, _ITEM = 7, 8
"""How deep a label and a list's item stand, where a heading's depth is its level."""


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
    refused: set[int] = set()
    for number, line, headings in _statements(markdown):
        where = f"{origin}, line {number}"
        try:
            name, value = _setting(line, headings) or ("", frozenset())
            if name == "refused":
                refused |= value
            elif name and (first := found.setdefault(name, (number, value)))[1] != value:
                raise Unclear(f"line {first[0]} gives another value; {_ONE_NUMBER}")
        except Unclear as error:
            raise CannotCheck(f"{where}: {masked(line[:100])!r}: {error}") from error
        narrow = (each for each in reversed(headings) if not _ABOUT_EVERYTHING.search(each))
        if name and (heading := next(narrow, "")):
            warnings.append(f"{where}: this holds for the whole repository, and not only for {heading[:100]!r}")
        elif not name and _NEAR_MISS.search(line):
            warnings.append(f"{where}: this sets nothing; on its own line, write for example `Longest timeout: 5 s`")
    numbers = Numbers(set_by_team=frozenset(found), **{_FIELDS[name]: value for name, (_, value) in found.items()})
    return _without(refused, numbers)


def _without(refused: set[int], numbers: Numbers) -> Numbers:
    """`Never retry: 4xx` leaves alone a 429 that the team itself lists as retryable."""
    if "statuses" in numbers.set_by_team:
        sizes = Counter(status // 100 for status in refused)
        refused = {status for status in refused if sizes[status // 100] < _NEARLY_A_CLASS}
    if refused.isdisjoint(numbers.retryable_statuses):
        return numbers
    statuses = numbers.retryable_statuses - refused
    return replace(numbers, retryable_statuses=statuses, set_by_team=numbers.set_by_team | {"statuses"})


def _statements(markdown: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that a reader sees as text, in plain lower case, with its number and the headings above it."""
    lines = markdown.split("\n")
    for token in MarkdownIt().parse(markdown):
        if token.map and (token.type in ("fence", "code_block") or token.content.lower().startswith("<pre")):
            lines[token.map[0] : token.map[1]] = [""] * (token.map[1] - token.map[0])
    visible = _HIDDEN.sub(lambda match: match[1] or "\n" * match[0].count("\n"), "\n".join(lines))
    visible = re.sub(r"\[([^][\n]*)\]\([^()\n]*\)", r"\1", visible)  # A link reads as its text.
    plain = re.sub(_DASHES, "-", visible.lower()).translate(_PLAIN)
    lines = [" ".join(line[:_MOST_COLUMNS].split()) for line in plain.split("\n")]
    outline = _outline(visible.split("\n"), lines)
    for position, (line, headings) in enumerate(zip(lines, outline, strict=True)):
        for more in lines[position + 1 : position + 10]:
            is_open = re.search(r"(,|\band|\bor|\([^)]*)$", line) and re.match(r"[a-z\d]", more)
            if _SETTING.match(more) or not (is_open or re.match(r"\(|(but|except|never|not) .*\d", more)):
                break
            line = f"{line} {more}"  # The line was wrapped.
        if not line.startswith("[//]:"):
            yield position + 1, _LEAD.sub("", line, count=1)[:_MOST_COLUMNS], headings


def _outline(written: list[str], plain: list[str]) -> Iterator[list[str]]:
    """For each line, what heads it: headings, a label such as `For batch jobs:`, and the items that it is inside."""
    above: list[tuple[int, str]] = []
    previous = ""
    for line, text in zip(written, plain, strict=True):
        text, is_label = _LEAD.sub("", text, count=1), False
        if heading := re.match(r" {0,3}(#{1,6}) ", line):
            depth = len(heading[1])
        elif item := re.match(r"(\s*)([-*+]|\d+[.)]) ", line):
            depth = _ITEM + len(item[1])
        elif is_label := text.endswith(":") or re.fullmatch(r"\*\*[^*\d]+\*\*\s*", line) is not None:
            depth = _LABEL
        else:  # A new paragraph ends a label's reach, unless it is the first one after the label.
            is_first = bool(above) and previous == above[-1][1]
            starts_paragraph = bool(text) and not is_first and not line[0].isspace() and line[0] not in "|>"
            depth = _LABEL if starts_paragraph else _MOST_COLUMNS
        above = [each for each in above if each[0] < depth]
        yield [name for level, name in above if level > 1 or len(above) == 1]
        is_short = len(text.split()) <= _FEW_WORDS and not _SETTING.match(text)
        if heading or ((is_label or item) and (is_short or _ASIDE.match(text))):
            above.append((depth, text))
        previous = text or previous


def _setting(line: str, headings: list[str]) -> tuple[str, Any] | None:
    if not (match := _SETTING.match(line)):
        return None
    kind = next(kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, match["name"]))
    value, *cells = (cell.strip() for cell in match["value"].split("|"))
    value = re.sub(r"^(at most|up to|no more than|<=|\N{LESS-THAN OR EQUAL TO}) ?", "", value)
    unit = re.fullmatch(rf"\(?(?:in )?({_UNIT})\)?", scope := match["scope"].strip())
    is_whole_line = not match["before"] and (unit or not scope)
    is_plain = kind == "refused" or re.fullmatch(_PLAIN_NAMES, match["name"])
    is_number = re.match(r"\d", value) or (kind == "retries" and re.fullmatch(r"none\.?", value))
    if not is_number and (is_plain or not is_whole_line):
        return None
    if is_plain and not is_whole_line:
        return None
    is_narrowed = any(re.match(r"\d", cell) or (kind in _COUNTED and _qualifies(cell)) for cell in cells)
    if not is_whole_line or is_narrowed or any(map(_ASIDE.match, headings)):
        raise Unclear(f"this seems to hold for a part of the code only; {_ONE_NUMBER}")
    if kind in ("statuses", "refused"):
        return kind, read_statuses(value)
    if kind == "timeout":
        return kind, _seconds(value, unit[1] if unit else "")
    return "attempts", _attempts(value, kind)


def _seconds(value: str, unit: str) -> float:
    match = re.fullmatch(rf"(\d{{0,9}}\.?\d{{1,9}}) ?({_UNIT})?\b(.*)", value)
    if not match or not float(match[1]) or re.match(r"[,.]\d| ?[-/]\d", match[3]):
        raise Unclear("write one duration, such as 500 ms or 2.5 s")
    unit = match[2] or unit
    if not unit and (re.match(r" ?\w", match[3]) or float(match[1]) >= 100):
        raise Unclear("write a duration with its unit: ms, s or min")
    _refuse_conditions(match[3])
    return float(match[1]) * next((size for names, size in _UNITS.items() if re.fullmatch(names, unit)), 1)


def _attempts(value: str, kind: str) -> int:
    """The first call is an attempt, and no retry."""
    match = re.fullmatch(r"(\d{1,9}|none\b)(?![.,-]?\d)(.*)", value)
    if not match or (kind != "retries" and re.fullmatch("0+|none", match[1])):
        raise Unclear("write a whole number, such as 3")
    count, remark = 0 if match[1] == "none" else int(match[1]), match[2]
    if re.search(r"(excluding|not (counting|including)|after|plus|besides) the (first|initial|original)", remark):
        attempts = count + 1
    elif re.match(
        r"[ ,(]*(in total|total|(including|counting) the (first|initial|original)|the first included)", remark
    ):
        attempts = count if kind != "retries" or "total" not in remark else count + 1
    elif kind == "retry attempts" or re.match(" ?retr" if kind == "attempts" else " ?(attempt|tries)", remark):
        raise Unclear("say whether the first call counts: `Most attempts` counts it, and `Max retries` does not")
    else:
        attempts = count + (kind == "retries")
    agrees = rf"\b{attempts} (total )?(attempts?|tries|calls)|\b{attempts - 1} retr(y|ies)|\b1 (initial|first|call|try)"
    _refuse_conditions(re.sub(agrees, "", remark))
    return attempts


def _refuse_conditions(remark: str) -> None:
    has_number = re.search(r"\d", re.sub(r"\b(p\d+|(adr|rfc)[ -]?\d+)\b", "", remark))
    if has_number or _NARROWS.search(remark) or _qualifies(remark):
        raise Unclear(f"it has a second number or a condition; {_ONE_NUMBER}")


def _qualifies(remark: str) -> bool:
    return len(remark.split()) <= _FEW_WORDS and _QUALIFIES.search(remark) is not None
