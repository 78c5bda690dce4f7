"""What names and remarks say that code is for. They are only hints, so they turn a defect into a review, no more."""

import ast
import re

from seawall._check.model.scopes import LexicalScope, scope_of

DELIVERS = (
    r"(^_*|_and_|^a|^async_|^do_)(publish|emit|broadcast|push|post|forward|trigger)(_|$)"
    r"|(^a?|_)(send|notify|deliver)(_|$)"
)
_BEST_EFFORT = (
    r"telemetry|analytics|record_event|metric|heartbeat|(?<![a-z])(ping|track(ing)?|usage|stats|progress|(pre)?warm\w*|logs?|tests?"
    r"|fake|dummy)(?![a-z])"
)
_ASKS = (
    r"(?<![a-z])(search|query|graphql|token|login|auth\w*|oauth2?|lookup|embed\w*|completions?|rerank|verify|validate"
    r"|fetch|get|list|read|check|predict|translat\w+|generate|refresh|download|convert|parse|extract|scrape|render"
    r"|classify|transcribe|chat|count|info|find|load|retrieve|poll|execute|introspect|detect|\w*captcha|connect)(?![a-z])"
)
_READS = r"_*a?(get|fetch|list|search|query|count|read|load|find|check|retrieve|validate|is|has)(_|$)"
_KEEPS_HISTORY = r"(?<![a-z])(audit\w*|logs?|history|journal|activity|record_(\w+_)?event|attempts?|last_\w+)(?![a-z])"
_MARKS = (
    r"(?<![a-z])(mark(ed)?|claim|sent|\w*mailed|notified|reminded|announced|(en)?queued|dispatched|delivered|synced"
    r"|complete|latest|checkpoint)(?![a-z])"
)
_COMES_BACK = (
    r"(?i)sweep|reconcil|watchdog|re-?(enqueue|queue)|will (be )?retr|next (beat|run|tick|cycle)|beat task|periodic"
)


def _has_word(pattern: str, names: tuple[str, ...]) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", " ".join(names))  # `AuditLogRecord` has the word `log`.
    return re.search(pattern, spaced.lower()) is not None


def is_best_effort(*names: str) -> bool:
    """Whether these name a message whose loss harms nobody."""
    return _has_word(_BEST_EFFORT, names)


def is_stand_in(method: LexicalScope) -> bool:
    """Whether its class takes a service's place during development."""
    return method.owner is not None and re.search(r"(Dummy|Fake|Mock|Stub)(?![a-z])", method.owner.name) is not None


def is_sender(name: str) -> bool:
    """Whether this names a function that is there to send something."""
    return re.search(rf"{DELIVERS}|(^|_)(send)?e?mails?(_|$)|notification|webhook", name.lower()) is not None


def is_transport(name: str) -> bool:
    """Whether this names a wrapper that makes any request, so that its caller says what the request is for."""
    return re.fullmatch(r"_*(a?(call|request|post|send|execute|make|do|api|http|json)_?)+", name) is not None


def is_question(*names: str) -> bool:
    """Whether these name a request that only asks. Many APIs use POST for those."""
    return _has_word(_ASKS, names)


def only_reads(name: str) -> bool:
    """Whether this names a function that is called to learn something, whatever it writes on the side."""
    return re.match(_READS, name) is not None


def is_history(*names: str) -> bool:
    """Whether these name a row that only records what happened, so that no message has to agree with it."""
    return _has_word(_KEEPS_HISTORY, names)


def is_mark(*names: str) -> bool:
    """Whether these name the note that a message has gone."""
    return _has_word(_MARKS, names)


def is_periodic(name: str) -> bool:
    """Whether this names work that looks for what is due, and so finds it again next time."""
    return re.match(r"_*(check_for|poll|probe|scan_for|sweep|monitor|watch|reconcile)(_|$)", name.lower()) is not None


def makes_up_for_losses(name: str) -> bool:
    """Whether this names a job that looks for work which was left undone."""
    return (
        re.search(r"(^|_)(re(play|send|queue|enqueue|cover|sume)|stuck|stalled|missed|unsent)(_|$)", name.lower())
        is not None
    )


def is_repair(name: str) -> bool:
    """Whether this names a job that does again what has failed or was left undone."""
    return makes_up_for_losses(name) or re.search(r"(^|_)(retry|repair|reconcile)(_|$)", name.lower()) is not None


def is_tried_later(node: ast.AST) -> bool:
    """Whether a comment or log line in or just above this code says that something comes back to it."""
    first, last = getattr(node, "lineno", 1), getattr(node, "end_lineno", 1)
    lines = scope_of(node).source.lines[max(0, first - 5) : min(last, first + 60)]
    return any(re.search(_COMES_BACK, remark) for line in lines for remark in re.findall(r"""[#"'].*""", line[:300]))


def may_be_lost(attempt: ast.AST) -> bool:
    """Whether its function's docstring, or a comment in it, says that a failure is accepted or made up for."""
    function = scope_of(attempt)
    first, last = getattr(attempt, "lineno", 1), getattr(attempt, "end_lineno", 1)
    comments = [line.partition("#")[2] for line in function.source.lines[max(0, first - 4) : min(last, first + 60)]]
    if function.is_function and isinstance(function.node.body[0], ast.Expr):
        comments += function.source.lines[function.node.body[0].lineno - 1 : function.node.body[0].end_lineno]
    return any(re.search(r"(?i)best.effort|watchdog|(are|is|be) retried by", each[:300]) for each in comments)
