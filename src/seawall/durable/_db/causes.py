"""The columns that say why a message is failing, in a form by which many messages can be grouped."""

import json
import re

from seawall.durable._message import MAX_NAME_LENGTH

# An address, a word of four or more characters that holds a digit, or a number that is no HTTP status.
_PARTICULARS = re.compile(r"[\w.+-]+@[\w.-]+|\b(?=[\w-]{4})[\w-]*\d[\w-]*|\b(?![1-5]\d\d\b)\d+\b")
_STATUS_NAMED = re.compile(r"(?i)\b(?:http|status|answer|response|error '|code)")


def cause_of(error: str) -> str:
    """The error without what differs between messages: `GiveUp: no order 8812` becomes `GiveUp: no order #`."""
    kind, colon, text = error[: 4 * MAX_NAME_LENGTH].partition(": ")
    text = _PARTICULARS.sub("#", text)
    if not _STATUS_NAMED.search(error):
        text = re.sub(r"\b\d+\b", "#", text)
    return (kind + colon + text)[:MAX_NAME_LENGTH]


def error_columns(error: str) -> dict[str, str]:
    return {"last_error": error, "cause": cause_of(error)}


def columns_from_history(history: str, *, dead: bool) -> dict[str, object]:
    """For a row that schema version 1 wrote, which had only its history of failures."""
    try:
        entries = json.loads(history)
        first_at, error = int(entries[0]["at"]), str(entries[-1]["error"])
    except (ValueError, LookupError, TypeError):
        first_at, error = None, "its history of failures cannot be read"
    return {**error_columns(error), "failing_since": None if dead else first_at}
