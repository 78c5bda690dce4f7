"""Deliveries: mail, and calls that change what another service holds. No rollback takes one back."""

import ast
import re
from collections.abc import Iterable, Iterator

from seawall._check.model.calls import bases_of
from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_task, makes_task
from seawall._check.model.intent import is_best_effort, is_question, is_sender, is_transport, only_reads
from seawall._check.model.outbound import MOST_READ, Reach
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import ancestors, enclosing, holds, is_constant, last_name, start

_MOST_HOPS = 4
_NOT_THERE = r"\w*DoesNotExist|NoResultFound|KeyError"
_QUEUES_MAIL = r"djcelery_email|post_office|mailer\.backend|django_q_email|django_yubin"


def is_delivery(reach: Reach, code: Codebase) -> bool:
    outbound = reach.outbound
    if not outbound.is_slow or outbound.publishes or outbound.library.kind == "model":
        return False
    if not (code.outbounds.is_write(reach) or (outbound.alters and not outbound.writes)):
        return False
    names = [last_name(call) for call in reach.calls[:-1]] or [outbound.scope.name]
    if outbound.library.kind == "http" and is_question(outbound.url, outbound.scope.name, *names):
        return False
    if reach.hops and outbound.library.kind != "mail" and only_reads(last_name(reach.site)):
        return False
    return not is_best_effort(outbound.url, *names)


def deliveries(calls: Iterable[ast.Call], code: Codebase) -> Iterator[Reach]:
    """The nearest delivery that each of these calls waits for."""
    for call in calls:
        reaches = (each for each in code.outbounds.through(call) if is_delivery(each, code))
        if found := next((each for each in reaches if is_likely(each, code) and not is_deferred(each)), None):
            yield found


def only_removes(delivery: Reach) -> bool:
    """A failed clean-up leaves something behind, and loses nothing."""
    outbound = delivery.outbound
    is_removal = outbound.verbs == {"delete"} or last_name(outbound.call).startswith(("delete", "remove"))
    return is_removal and not outbound.changes and not outbound.publishes


def is_likely(reach: Reach, code: Codebase, most_branches: int = 1) -> bool:
    """False for a call that lies far down, or on a branch that this caller may never take.

    A sender's branches only choose how to send, so they do not count.
    """
    if reach.hops > _MOST_HOPS:
        return False
    below = reach.calls[1:]
    if any(is_switched_off(call, caller, code) for caller, call in zip(reach.calls, below, strict=False)):
        return False
    return sum(len(branches(call)) for call in below if not is_sender(scope_of(call).name)) <= most_branches


def branches(call: ast.Call) -> list[ast.AST]:
    """The `if`, `case` and `except` blocks that it is in."""
    blocks = (each for each in ancestors(call) if isinstance(each, (ast.If, ast.match_case, ast.ExceptHandler)))
    return [each for each in blocks if start(call) >= start(each.body[0])]


def is_switched_off(call: ast.Call, caller: ast.Call, code: Codebase) -> bool:
    """As a call under `if notify:` is, for a caller that passes `notify=False` or leaves it at that."""
    if any(is_constant(each.value, False) and is_sender(each.arg or "") for each in caller.keywords):
        return True
    for branch in (each for each in branches(call) if isinstance(each, ast.If) and holds(each.body, call)):
        is_all = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.And)
        for test in getattr(branch.test, "values", ()) if is_all else [branch.test]:
            bindings = code.reader.bindings(test) if isinstance(test, ast.Name) else []
            if [each.kind for each in bindings] == ["parameter"] and all(each.arg for each in caller.keywords):
                given = code.reader.given(bindings[0], caller) or bindings[0].value
                if isinstance(given, ast.Constant) and not given.value:
                    return True
    return False


def is_deferred(reach: Reach) -> bool:
    """A lambda on the way is most often for `on_commit`, and a decorator above a task's own may queue the task."""
    if any(is_task(each) and not makes_task(each.decorators[0]) for each in map(scope_of, reach.calls[1:])):
        return True
    return any(enclosing(call, ast.Lambda) for call in reach.calls) or "on_commit" in last_name(reach.outbound.call)


def follows_failure(call: ast.Call) -> bool:
    """Whether it is in an `except`, other than one for a row or key that is not there yet."""
    handlers = (each for each in ancestors(call) if isinstance(each, ast.ExceptHandler))
    return not all(each.type and re.fullmatch(_NOT_THERE, last_name(each.type)) for each in handlers)


def is_retried(reach: Reach, code: Codebase) -> bool:
    """Whether a retry or Seawall's redelivery repeats a function on the way, or a queue takes its mail."""
    if is_queued_mail(reach, code):
        return True
    functions = {scope_of(call) for call in reach.calls[:MOST_READ]}
    return reach.outbound in code.guard or any(each in code.retrying or each in code.redelivered for each in functions)


def is_repaired(reach: Reach, code: Codebase) -> bool:
    """Whether a periodic job that repairs failures makes the same delivery. Sharing a general sender is not enough."""
    names = ((call, scope_of(call).name) for call in reversed(reach.calls))
    particular = (call for call, name in names if not is_transport(name) and not is_sender(name))
    return next(particular, reach.site) in code.repairs


def speaks_of_retries(reach: Reach) -> bool:
    """Whether a function on the way has a retry in some form that was not recognised."""
    return any(scope_of(each).mentions("retr(y|ie[sd])") for each in reach.calls[:MOST_READ])


def is_queued_mail(reach: Reach, code: Codebase) -> bool:
    """Whether it goes to Django's mail backend, and that only queues or stores what it is given."""
    if reach.outbound.library.name not in ("Django mail", "mailer", "a mailer") or "django" not in code.imported:
        return False
    methods = code.reader.methods.get("send_messages", ())
    backends = (each for each in methods if each.owner and "django.core.mail" in str(bases_of(each.owner, code.reader)))
    calls = [call for each in backends for call in each.calls]
    publishes = any(reach.outbound.publishes for call in calls for reach in code.outbounds.through(call))
    stores = any(code.database.distance(each) is not None for each in calls)
    sends_too = any(last_name(each) in ("send", "send_messages") for each in calls)
    return publishes or (stores and not sends_too) or code.anywhere(_QUEUES_MAIL)
