"""The part of the `dual-write` rule that judges a mail or a remote write beside a database write."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import (
    branches,
    deliveries,
    follows_failure,
    is_likely,
    is_repaired,
    is_retried,
    speaks_of_retries,
)
from seawall._check.model.entries import is_relay
from seawall._check.model.idempotency_keys import has_key
from seawall._check.model.intent import is_sender, is_transport, is_tried_later
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    dotted,
    enclosing,
    find,
    handlers_around,
    is_discarded,
    is_log,
    last_name,
    quoted,
    start,
)
from seawall._check.rules.contract import Level, RuleVerdict
from seawall._check.rules.write_pairs import (
    NEARBY,
    belong_together,
    holds_result,
    marks_as_sent,
    share_subject,
    subjects,
    writes_around,
)

_UNDOES = r"undo|compensat|revert|release|cancel|delete|remove|clean"
_MAKES = r"create|submit|provision|upload|open|make|new|mint|publish|start"
_ASKED_FOR = r"resend|forgot|^request_|reset_(password|request)|password_reset"
_MOST_HELPERS = 2


def remote_writes(code: Codebase) -> Iterator[RuleVerdict]:
    for function in filter(code.outbounds.may_alter, code.scopes):
        if is_relay(function) or not (function in code.database.listeners or code.database.writes_in(function)):
            continue
        if function.owner and function.name == "send_messages":
            continue  # A mail backend's failure is judged where the mail is sent.
        for delivery in deliveries(function.calls, code):
            outbound = delivery.outbound
            if code.outbounds.is_payment(delivery) or (outbound.library.name == "Stripe" and outbound.writes):
                continue  # The rule on compensation judges these.
            does_both = delivery.hops and code.database.distance(delivery.site) in (0, 1)
            if does_both and not is_sender(last_name(delivery.site)):
                continue  # That helper is judged by itself.
            if not follows_failure(delivery.site) and (found := _judge(delivery, code)):
                level, message = found
                dependency = code.dependency(outbound)
                yield RuleVerdict(level, delivery.site, message, dependency, delivery, outbound.scope.node)
    yield from _after_commit(code)


def _after_commit(code: Codebase) -> Iterator[RuleVerdict]:
    """A mail that waits for the commit is not sent for a change that is rolled back, but is lost if it fails."""
    for hook in (each for each in code.calls_named("on_commit") if each.args):
        callback = hook.args[0]
        reaches = code.outbounds.reached(callback.body) if isinstance(callback, ast.Lambda) else []
        reaches += [each for f in code.reader.functions(callback) for each in code.outbounds.below(f, hook)]
        mails = (each for each in reaches if each.outbound.library.kind == "mail" and is_likely(each, code))
        if mail := next((each for each in mails if not _is_recovered(each, code)), None):
            message = "This mail waits for the commit, but if it then fails, nothing sends it again."
            yield RuleVerdict("defect", hook, message, code.dependency(mail.outbound), cause=mail.outbound.scope.node)


def _judge(delivery: Reach, code: Codebase) -> tuple[Level, str] | None:
    site = delivery.site
    if scope_of(site) in code.database.listeners:
        return "defect", f"{quoted(site)} makes a remote write from a database signal, apart from the commit."
    near = (each for each in writes_around(site, code) if code.database.distance(each) in range(_MOST_HELPERS + 1))
    writes = [each for each in near if belong_together(each, site, code)]
    before = [each for each in writes if start(each) < start(site)]
    after = [each for each in writes if start(each) > start(site)]
    if not writes:
        return None
    if fault := _fault(delivery, before, after, code):
        return "defect", fault
    return "review", "A function writes to the database and to another service; a failure may leave one undone."


def _fault(delivery: Reach, before: list[ast.Call], after: list[ast.Call], code: Codebase) -> str:
    site, is_mail = delivery.site, delivery.outbound.library.kind == "mail"
    if is_tried_later(enclosing(site, ast.Try) or site) or _is_undone(site):
        return ""
    record = next((each for each in after if holds_result(each, site)), None)
    below = code.database.distance(site)
    is_recorded_below = below is not None and below <= max(1, delivery.hops - 1)
    is_new_each_time = not is_mail and code.outbounds.is_write(delivery)  # Another PUT replaces what the first left.
    is_direct = not delivery.hops or is_transport(last_name(site))
    makes = is_new_each_time and (is_direct or re.search(_MAKES, last_name(site)))
    if (
        record
        and makes
        and not (is_recorded_below or has_key(delivery, [site], code) or _is_looked_for(delivery, code))
    ):
        return f"{quoted(site)} makes something remote before line {record.lineno} records it, so a failure orphans it."
    is_pending = any(code.database.is_uncommitted(each, site) for each in before)
    if is_pending or (code.database.in_transaction(site) and (before or not any(map(marks_as_sent, after)))):
        return f"{quoted(site)} makes a remote write inside a transaction, and a rollback does not take it back."
    if (copy := _local_copy(delivery, after, code)) and not is_retried(delivery, code):
        return f"{quoted(site)} changes billing before line {copy.lineno} records that, so a failure parts the two."
    latest = (each for each in reversed(before) if each is before[-1] or site.lineno - each.lineno <= NEARBY)
    owing = next((each for each in latest if _is_owed(delivery, each, code)), None)
    if owing and not any(map(marks_as_sent, after)) and not _is_recovered(delivery, code):
        return f"If {quoted(site)} fails after the database write at line {owing.lineno}, nothing sends it again."
    return ""


def _local_copy(change: Reach, later: list[ast.Call], code: Codebase) -> ast.Call | None:
    """The write that records a change to billing, if the helper that makes the change does not."""
    if not change.outbound.changes or code.database.distance(change.site) is not None:
        return None
    copies = (each for each in later if code.database.writes(each) and subjects(each) & subjects(change.site))
    return next(copies, None) or next((each for each in later if holds_result(each, change.site)), None)


def _is_looked_for(made: Reach, code: Codebase) -> bool:
    """Whether the variable that takes the new thing may also be filled by asking the same service for an old one."""
    kept = enclosing(made.site, (ast.Assign, ast.AnnAssign))
    target = kept.targets[0] if isinstance(kept, ast.Assign) else getattr(kept, "target", None)
    others = (each.value for each in scope_of(made.site).bindings.get(dotted(target), ()) if each.value)
    reads = (each for each in code.outbounds.reached(list(others)) if each.outbound.verbs == {"get"})
    return any(each.site is not made.site and each.outbound.dependency == made.outbound.dependency for each in reads)


def _is_owed(delivery: Reach, write: ast.Call, code: Codebase) -> bool:
    """Whether the write commits the application to the delivery: it is a mail about it, or a copy that has to follow.

    A message to a chat, or a call after some helper's write, may well be neither.
    """
    only_sends = code.database.distance(delivery.site) is None
    if delivery.outbound.library.kind == "mail":
        is_aside = not set(branches(write)) <= set(branches(delivery.site))
        is_far = delivery.site.lineno - write.lineno > NEARBY
        is_about_it = code.database.distance(write) in (0, 1) or (only_sends and share_subject(write, delivery.site))
        is_report = any(map(follows_failure, delivery.calls)) or (delivery.hops > _MOST_HELPERS and not only_sends)
        return is_about_it and not (is_aside and is_far) and not is_report
    if delivery.outbound.changes:
        return only_sends and bool(subjects(write) & subjects(delivery.site) or share_subject(write, delivery.site))
    is_made_up_for = scope_of(write) in code.periodic and not code.outbounds.is_write(delivery)
    is_plain_step = code.database.distance(write) == 1 and is_discarded(write) and only_sends and len(write.args) == 1
    shared = (subjects(write) & subjects(delivery.site)) - {"self"}
    return (code.database.writes(write) or is_plain_step) and bool(shared) and not is_made_up_for


def _is_undone(site: ast.Call) -> bool:
    """Whether its function has a handler that takes a step back."""
    handlers = [handler for attempt in scope_of(site).tries for handler in attempt.handlers]
    return any(re.search(_UNDOES, last_name(call)) for call in find(handlers, ast.Call))


def _is_recovered(delivery: Reach, code: Codebase) -> bool:
    """Whether a failure is retried, stored or shown to the user, who can then try again."""
    if is_retried(delivery, code) or speaks_of_retries(delivery) or re.search(_ASKED_FOR, scope_of(delivery.site).name):
        return True
    if is_repaired(delivery, code):
        return True
    callers = [scope_of(each) for each in code.graph.callers.get(scope_of(delivery.site), ())]
    is_let_out = not any(map(handlers_around, delivery.calls))
    if callers and is_let_out and all(each in code.retrying or each in code.redelivered for each in callers):
        return True
    acts = (call for call in find(handlers_around(delivery.site), ast.Call) if not is_log(call))
    below = (call for each in delivery.calls[1:] for call in find(handlers_around(each), ast.Call))
    is_stored = any(code.database.distance(call) is not None for call in below)
    return is_stored or any(last_name(call) not in ("str", "repr", "format") for call in acts)
