"""Which database writes a message or a delivery has to agree with, and which are only near it."""

import ast
import re
from bisect import bisect_left, bisect_right

from seawall._check.model.codebase import Codebase
from seawall._check.model.intent import is_history, is_mark, only_reads
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    LOOPS,
    ancestors,
    can_both_run,
    dotted,
    enclosing,
    find,
    last_name,
    receiver,
    start,
    walk,
    words,
)

NEARBY = 15
_SET_BEFORE = 4
_EVERYWHERE = {"request", "cls"}
_CHANGES = (
    r"(^|_)a?(create|save|update|add|set|mark|claim|delete|remove|register|insert|store|record|new|make|start|cancel"
    r"|upsert|import|persist|reset|accept|approve|submit|copy|clone)"
)
_SENDERS = r"_*a?(send|notify)(_|$)"


def writes_around(send: ast.Call, code: Codebase) -> list[ast.Call]:
    """The writes that may run with it. One that only records a failure is not the other half."""
    every = code.database.writes_in(scope_of(send))
    here = bisect_left(every, start(send), key=start)
    nearby, handling = every[max(0, here - NEARBY) : here + NEARBY], enclosing(send, ast.ExceptHandler)
    writes = [call for call in nearby if call is not send and enclosing(call, ast.ExceptHandler) is handling]
    return [call for call in writes if can_both_run(call, send)]


def unsaved_change(send: ast.Call, code: Codebase) -> ast.Attribute | None:
    """A column that was set before the message about its row. A session writes it only when some caller commits."""
    changes = (each for each in code.database.columns_set_in(scope_of(send)) if start(each) < start(send))
    return next((each for each in changes if can_both_run(each, send) and subjects(each.value) & subjects(send)), None)


def belong_together(write: ast.Call, send: ast.Call, code: Codebase) -> bool:
    """Whether they are neighbours, or speak of the same object."""
    distance = code.database.distance(write)
    if start(write) < start(send) and _hands_over(write, send):
        return True
    if is_incidental(write, code):
        return False
    if start(write) < start(send) and (marks_as_sent(write) or dotted(write) == "super.save"):
        return True
    is_indirect = (distance or 0) + (send not in code.outbounds.at) > 1
    if is_indirect and not share_subject(write, send):
        return False
    one, other = ({node for node in ancestors(call) if isinstance(node, LOOPS)} for call in (write, send))
    in_two_loops = one and other and one.isdisjoint(other)
    first, second = sorted((write, send), key=start)
    if second.lineno - (first.end_lineno or 0) <= NEARBY:
        return not in_two_loops or bool(subjects(write) & subjects(send)) or last_name(write) == "commit"
    return not in_two_loops and (bool(subjects(write) & subjects(send)) or share_subject(write, send))


def _hands_over(write: ast.Call, send: ast.Call) -> bool:
    """Whether the message is about the rows that this write gave back."""
    kept = enclosing(write, ast.Assign)
    rows = {name for target in (kept.targets if kept else ()) for name in _variables(target)}
    return not only_reads(last_name(write)) and not rows.isdisjoint(_with_origins(send))


def share_subject(write: ast.AST, send: ast.Call) -> bool:
    """Whether one speaks of a variable of the other's, or of one from which that was made."""
    shared = (_with_origins(write) & subjects(send)) | (subjects(write) & _with_origins(send))
    return bool(shared - {"self"})


def _with_origins(step: ast.AST) -> set[str]:
    names, function = subjects(step), scope_of(step)
    earlier = (each for name in names for each in function.bindings[name][:NEARBY] if start(each.at) < start(step))
    origins = {name for each in earlier if each.value for name in _variables(each.value)}
    return names | (origins.intersection(function.bindings) - _EVERYWHERE)


def is_incidental(write: ast.Call, code: Codebase) -> bool:
    """Whether no message has to agree with this write."""
    return bool(code.database.distance(write) and _only_looks_up(write)) or _keeps_history(write, code)


def _only_looks_up(helper: ast.Call) -> bool:
    """A function that is called for its result may write on the side, and a sender may note what it sent."""
    name = last_name(helper)
    is_for_result = not isinstance(enclosing(helper, ast.stmt), ast.Expr) and not name[:1].isupper()
    return only_reads(name) or re.match(_SENDERS, name) is not None or (is_for_result and not re.search(_CHANGES, name))


def subjects(call: ast.AST) -> set[str]:
    """The local variables in its statement."""
    names = find(enclosing(call, (ast.Assign, ast.AnnAssign)) or call, ast.Name)
    return {name.id for name in names if name.id in scope_of(call).bindings} - _EVERYWHERE


def _keeps_history(write: ast.Call, code: Codebase) -> bool:
    rows = [each for each in (receiver(write), *write.args[:1]) if isinstance(each, ast.Name)]
    made = [each.value for row in rows for each in code.reader.bindings(row) if isinstance(each.value, ast.Call)]
    models = [name for name in map(dotted, (*made, *write.args[:1])) if name[:1].isupper()]
    return is_history(dotted(write), *models)


def marks_as_sent(write: ast.Call) -> bool:
    """Whether it, or what is set just before it, notes that the message has gone."""
    stores = (each for each in scope_of(write).stores if 0 <= write.lineno - each.lineno <= _SET_BEFORE)
    assignments = [each for store in stores if (each := enclosing(store, ast.Assign))]
    return is_mark(words([write, *assignments]))


def holds_result(later: ast.AST, earlier: ast.Call) -> bool:
    """Whether one step is given something of what an earlier one gave back."""
    kept = enclosing(earlier, (ast.Assign, ast.AnnAssign))
    if kept is None or start(later) < start(earlier):
        return False
    carriers: set[str] = set()
    body = scope_of(earlier).node.body
    first, last = (bisect_right(body, start(each), key=start) for each in (kept, later))
    for each in walk(body[max(0, first - 1) : last]):
        if not isinstance(each, (ast.Assign, ast.AnnAssign)):
            continue
        if each is kept or (each.value and start(each) < start(later) and carriers & _variables(each.value)):
            targets = each.targets if isinstance(each, ast.Assign) else [each.target]
            carriers.update(name for target in targets for name in _variables(target))
    return bool(carriers & _variables(later))


def _variables(node: ast.AST) -> set[str]:
    return {each.id for each in find(node, ast.Name)}
