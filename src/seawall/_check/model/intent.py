"""What names and remarks say that code is for. They are only hints, so they turn a defect into a review, no more."""

import ast
import re

from seawall._check.model.scopes import scope_of

_BEST_EFFORT = (
    r"telemetry|analytics|record_event|metric|heartbeat|(?<![a-z])(ping|track(ing)?|usage|stats|progress|(pre)?warm\w*|logs?|tests?)"
    r"(?![a-z])"
)
_COMES_BACK = (
    r"(?i)sweep|reconcil|watchdog|re-?(enqueue|queue)|will (be )?retr|next (beat|run|tick|cycle)|beat task|periodic"
)


def is_best_effort(*names: str) -> bool:
    """Whether these name a message whose loss harms nobody."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", " ".join(names))  # `AuditLogRecord` has the word `log`.
    return re.search(_BEST_EFFORT, spaced.lower()) is not None


def is_periodic(name: str) -> bool:
    """Whether this names work that looks for what is due, and so finds it again next time."""
    return re.match(r"_*(check_for|poll|probe|scan_for|sweep|monitor|watch|reconcile)(_|$)", name.lower()) is not None


def makes_up_for_losses(name: str) -> bool:
    """Whether this names a job that looks for work which was left undone."""
    return (
        re.search(r"(^|_)(re(play|send|queue|enqueue|cover|sume)|stuck|stalled|missed|unsent)(_|$)", name.lower())
        is not None
    )


def is_tried_later(node: ast.AST) -> bool:
    """Whether a comment or log line in or just above this code says that something comes back to it."""
    first, last = getattr(node, "lineno", 1), getattr(node, "end_lineno", 1)
    lines = scope_of(node).source.lines[max(0, first - 5) : min(last, first + 60)]
    return any(re.search(_COMES_BACK, remark) for line in lines for remark in re.findall(r"""[#"'].*""", line[:300]))
