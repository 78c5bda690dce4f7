"""A list of HTTP statuses as a person writes it, such as `429, 502-504 (never 400 or 404)` or `5xx except 501`."""

import re
from http import HTTPStatus
from typing import NamedTuple

from seawall._check.reading.remarks import Unclear, unread_in

_PHRASES = "|".join(f"{each.value}(?= ?[(:-]? ?{re.escape(each.phrase.lower())}\\b)" for each in HTTPStatus)
_NAMED = re.compile(
    rf"\b({_PHRASES})( ?\([^()]*\)| ?[:-]? ?[a-z][a-z' -]*?(?= ?(?:[,;.(]|and\b|or\b|but\b|except\b|$)))"
)
_ITEM = r"([1-5](?:\d\d|\dx|xx))s?(?: ?(?:-|\.\.|to|through|thru) ?([1-5]\d\d))?"
_FILLER = (
    r"http|status(?:es)?|codes?|errors?|failures?|responses?|client|server|connection|network|timeouts?"
    r"|with retry-after|all|any|every|other|only|just|also|plus|the|an?|and|n?or|on|for"
)
_LIST = rf"(?:\b(?:{_ITEM}|{_FILLER}|retry|retried)\b|[ ,/&+:\[\]])+"
_NEGATION = r"never|not|no|don't|except(?:ing)?|excluding|without|minus|other than|apart from"
_CLAUSE_END = re.compile(
    rf"[;()|]|(?<=[\dx]): (?!\d)|, (?=because|since|honou?r|respect)|\.(?: |$)(?<!\.\. )|(?<!\d) - | - (?!\d)"
    rf"|,? (?=but\b)|, (?=(?:and )?(?:{_NEGATION})\b)"
)
_NEGATED = re.compile(rf"(?P<kept>{_LIST})?\b(?:do )?(?P<word>{_NEGATION})\b(?P<refused>{_LIST})")
_NEGATED_AFTER = re.compile(
    rf"(?P<refused>{_LIST})\b(?:are|is|must|should) (?:never|not)(?: be)?(?: retried| retryable)?"
)
_GLOSS = re.compile(
    rf"((?:{_FILLER}|rate[ -]limit\w*|throttl\w+|(bad )?gateway|transient|temporary|(service )?unavailable|overload\w*"
    r"|resets?|refused|these|those|(and )?nothing else|(never )?(any|every)thing else)\b[ ,/]*)+"
)
"""Words that only say what the statuses are."""
_MOST_CHARACTERS = 500
_WIDER_THAN_ANY = 1000


class Statuses(NamedTuple):
    """What a line mentions, each mention as a range."""

    retried: list[range]
    refused: list[range]
    unread: list[str]

    def narrowest(self, status: int) -> tuple[int, int]:
        """How wide the narrowest mention is that retries it, and that refuses it."""
        retried, refused = (
            min((len(each) for each in spans if status in each), default=_WIDER_THAN_ANY) for spans in self[:2]
        )
        return retried, refused

    def allowed(self) -> frozenset[int]:
        """Where a status is both retried and refused, the narrower mention decides. Of two equal ones, the refusal."""
        widths = {status: self.narrowest(status) for span in self.retried for status in span}
        return frozenset(status for status, (retried, refused) in widths.items() if retried < refused)

    def disputed(self) -> list[int]:
        mentioned = sorted({status for span in self.retried for status in span})
        return [status for status in mentioned if len(set(self.narrowest(status))) == 1]


def read_statuses(value: str) -> Statuses:
    """The value of `Retryable statuses`, in lower case."""
    found = Statuses([], [], [])
    if re.fullmatch(r"none\.?", value):
        return found
    if len(value) > _MOST_CHARACTERS:
        raise Unclear(f"write it in at most {_MOST_CHARACTERS} characters")
    value = _NAMED.sub(_without_name, value)  # As in `404 (Not Found)`, which negates nothing.
    for clause in _CLAUSE_END.split(value):
        clause = re.sub(r"^(and |but (?=never|not|do))", "", clause.strip(" ,"))
        if re.search(r"\d", clause) and not re.match(r"because |see |adr|rfc", clause):
            _read_clause(clause, found.retried, found.refused)
        elif not _GLOSS.fullmatch(clause):
            found.unread.extend(unread_in(f"; {clause}"))
    if not found.retried:
        raise Unclear("write HTTP statuses, such as 429, 502-504")
    if disputed := found.disputed():
        raise Unclear(f"it both lists and refuses {disputed[0]}")
    return found


def read_refused(value: str) -> Statuses:
    """The value of `Never retry`. What it excepts, as in `4xx except 429`, may be retried."""
    refused, excepted, unread = read_statuses(value)
    is_within = all(any(set(span) <= set(wide) for wide in refused) for span in excepted)
    if not is_within or re.search(r"\b(never|retry|retried)\b(?!-)", value):
        raise Unclear("write statuses and their exceptions alone, such as 4xx except 429")
    return Statuses(excepted, refused, unread)


def _without_name(match: re.Match[str]) -> str:
    return match[1] if match[2].strip(" ():-") == HTTPStatus(int(match[1])).phrase.lower() else match[0]


def _read_clause(clause: str, kept: list[range], refused: list[range]) -> None:
    unclear = Unclear(f"{clause!r} is unclear; write statuses alone, such as 429, 502-504 (never 400 or 404)")
    if re.fullmatch(_LIST, clause):
        spans = _spans(clause)
        if any(span != wide and set(span) <= set(wide) for span in spans for wide in kept):
            raise unclear  # `5xx (502, 503)` may be examples, or the whole list.
        kept += spans
    elif match := _NEGATED_AFTER.fullmatch(clause):
        refused += _spans(match["refused"])
    elif (match := _NEGATED.fullmatch(clause)) and (spans := _spans(match["refused"])):
        kept += _spans(match["kept"] or "")
        is_within = all(any(set(span) <= set(wide) for wide in kept) for span in spans)
        if match["kept"] and len(spans) > 1 and not is_within and match["word"] not in ("never", "not"):
            raise unclear  # In `5xx except 501, 429`, the 429 may belong to either side.
        refused += spans
    else:
        raise unclear


def _spans(text: str) -> list[range]:
    spans = []
    for first, last in re.findall(rf"\b{_ITEM}\b", text):
        spans.append(range(int(first.replace("x", "0")), int(last or first.replace("x", "9")) + 1))
        if not spans[-1]:
            raise Unclear(f"write the range as {last}-{first}")
    return spans
