"""A message's history of failures, kept as JSON in its row and bounded in size."""

import json
import traceback
from dataclasses import dataclass
from datetime import datetime

from seawall._util.text import describe_error
from seawall.durable._db.sql import to_datetime

_KEPT = 20
_MAX_CAUSES = 4
_MAX_FRAMES = 25
_MAX_TRACEBACK = 8000


@dataclass(frozen=True)
class RecordedError:
    time: datetime
    error: str
    traceback: str | None


def summarize(error: BaseException) -> str:
    """One line, without SQL, parameters or tokens."""
    return describe_error(error)


def trace(error: BaseException) -> str:
    """The frames of the error and its causes. Their texts are summaries, so that a URL's secrets are not stored."""
    parts: list[str] = []
    link: BaseException | None = error
    while link is not None and len(parts) < _MAX_CAUSES:
        parts.append("".join(traceback.format_tb(link.__traceback__, limit=-_MAX_FRAMES)) + summarize(link))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\n\nwhich led to:\n".join(reversed(parts))[-_MAX_TRACEBACK:]


def append(history: str | None, now: int, summary: str, details: str | None = None) -> str:
    """Keeps the first failure, which tends to hold the cause, and the latest ones."""
    entries = [*json.loads(history or "[]"), {"at": now, "error": summary, "traceback": details}]
    del entries[1 : 1 - _KEPT]
    return json.dumps(entries)


def read(history: str | None) -> tuple[RecordedError, ...]:
    entries = json.loads(history or "[]")
    return tuple(RecordedError(to_datetime(each["at"]), each["error"], each["traceback"]) for each in entries)
