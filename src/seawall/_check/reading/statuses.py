"""A list of HTTP statuses as a person writes it, such as `429, 502-504 (never 400 or 404)` or `5xx except 501`."""

import re
from http import HTTPStatus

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
    rf"[;()]|\.(?: |$)(?<!\.\. )|(?<!\d) - | - (?!\d)|,? (?=but\b)|, (?=(?:and )?(?:{_NEGATION})\b)"
)
_NEGATED = re.compile(rf"(?P<kept>{_LIST})?\b(?:do )?(?P<word>{_NEGATION})\b(?P<refused>{_LIST})")
_NEGATED_AFTER = re.compile(
    rf"(?P<refused>{_LIST})\b(?:are|is|must|should) (?:never|not)(?: be)?(?: retried| retryable)?"
)
_MOST_CHARACTERS = 500


class Unclear(Exception):
    """The value can be read in more than one way, or in none. The message says what to write."""


def read_statuses(value: str) -> frozenset[int]:
    """`value` is in lower case. Where a status is both listed and refused, the narrower mention decides."""
    if re.fullmatch(r"none\.?", value):
        return frozenset()
    if len(value) > _MOST_CHARACTERS:
        raise Unclear(f"write it in at most {_MOST_CHARACTERS} characters")
    kept: list[range] = []
    refused: list[range] = []
    value = _NAMED.sub(_without_name, value)  # As in `404 (Not Found)`, which negates nothing.
    for clause in _CLAUSE_END.split(value):
        _read_clause(re.sub(r"^(and |but (?=never|not|do))", "", clause.strip(" ,")), kept, refused)
    if not kept:
        raise Unclear("write the HTTP statuses that may be retried, such as 429, 502-504")
    statuses = set()
    for status in {status for span in kept for status in span}:
        narrowest = [min((len(each) for each in spans if status in each), default=1000) for spans in (kept, refused)]
        if narrowest[0] == narrowest[1]:
            raise Unclear(f"it both lists and refuses {status}")
        if narrowest[0] < narrowest[1]:
            statuses.add(status)
    return frozenset(statuses)


def _without_name(match: re.Match[str]) -> str:
    return match[1] if match[2].strip(" ():-") == HTTPStatus(int(match[1])).phrase.lower() else match[0]


def _read_clause(clause: str, kept: list[range], refused: list[range]) -> None:
    unclear = Unclear(f"{clause!r} is unclear; write statuses alone, such as 429, 502-504 (never 400 or 404)")
    if not re.search(r"\d", clause):
        if re.fullmatch(rf"({_NEGATION})\b( retr\w+| ever| be)*", clause):  # As in `429, 500 (never)`.
            raise unclear
    elif re.fullmatch(_LIST, clause):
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
