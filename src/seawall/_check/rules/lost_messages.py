"""More faults for `dead-letter`: an item that stops its batch, and a webhook that answers a failure with success."""

import ast
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import deliveries, is_retried
from seawall._check.model.entries import is_relay
from seawall._check.model.outbound import Reach
from seawall._check.model.results import ERROR_STATUS
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    always_exits,
    ancestors,
    block_of,
    dotted,
    enclosing,
    find,
    following,
    handlers_around,
    holds,
    mentions,
    quoted,
)
from seawall._check.rules.contract import Level, RuleVerdict


def stopped_batches(code: Codebase) -> Iterator[RuleVerdict]:
    """A task delivers something for each row of a query, and the first failure leaves the other rows out."""
    for function in (each for each in code.scopes if each.loops and code.outbounds.may_alter(each)):
        if function not in code.contexts.in_tasks or function in code.contexts.in_requests or is_relay(function):
            continue
        for delivery in deliveries(function.calls, code):
            loops = [each for each in ancestors(delivery.site) if isinstance(each, ast.For)]
            statement = enclosing(delivery.site, ast.stmt)
            is_last = statement is None or always_exits(block_of(statement), (ast.Return, ast.Break, ast.Raise))
            if is_last or enclosing(delivery.site, ast.ExceptHandler):
                continue
            if any(map(handlers_around, delivery.calls)) or is_retried(delivery, code):
                continue
            if any(holds(each.body, delivery.site) and code.database.gives_rows(each.iter) for each in loops):
                message = f"If {quoted(delivery.site)} fails for one row, the rest of the batch is left undone."
                dependency = code.dependency(delivery.outbound)
                level: Level = "review" if _is_taken_up_again(delivery, loops[0], code) else "defect"
                yield RuleVerdict(level, delivery.site, message, dependency, delivery, fix_at=loops[0])
                break


def _is_taken_up_again(delivery: Reach, loop: ast.For, code: Codebase) -> bool:
    """Whether the job can be run again: it is safe to repeat, a caller retries it, or it marks each row as done."""
    if any(each.outbound is delivery.outbound for reaches in code.retries.values() for each in reaches):
        return True
    marks = any(code.database.distance(each) in (0, 1) for each in find(loop, ast.Call))
    return not code.outbounds.is_write(delivery) or (marks and scope_of(loop) in code.periodic)


def swallowing_webhooks(code: Codebase) -> Iterator[RuleVerdict]:
    """A sender delivers again only what was answered with an error."""
    for receiver in code.webhooks:
        for attempt in (each for each in receiver.scope.tries if not enclosing(each, (ast.Try, ast.For))):
            if not any(code.database.distance(each) is not None for each in find(attempt.body, ast.Call)):
                continue
            for handler in (each for each in attempt.handlers if not each.type or dotted(each.type) == "Exception"):
                rest = [*handler.body, *([] if always_exits(handler.body) else following(attempt))]
                keeps = any(code.database.writes(each) or each in code.outbounds.at for each in find(rest, ast.Call))
                if not keeps and not find(rest, ast.Raise) and not mentions(rest, ERROR_STATUS):
                    message = "This webhook answers any failure with success, so its sender never delivers it again."
                    yield RuleVerdict("defect", handler, message, receiver.broker, handler=handler)
