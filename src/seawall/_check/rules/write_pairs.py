"""Which database writes a message or a delivery has to agree with, and which are only near it."""

import ast
import re
from bisect import bisect_left

from seawall._check.model.codebase import Codebase
from seawall._check.model.intent import is_history, is_mark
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
_CHANGES = (
    r"(^|_)a?(create|save|update|add|set|mark|claim|delete|remove|register|insert|store|record|new|make|start|cancel"
    r"|upsert|import|persist|reset|accept|approve|submit)"
)
_LOOKS_UP = r"_*a?(get|fetch|load|find|check|validate|is|has)_"


def writes_around(send: ast.Call, code: Codebase) -> list[ast.Call]:
    """The writes that may run with it. One that only records a failure is not the other half."""
    every = code.database.writes_in(scope_of(send))
    here = bisect_left(every, start(send), key=start)
    nearby, handling = every[max(0, here - NEARBY) : here + NEARBY], enclosing(send, ast.ExceptHandler)
    writes = [call for call in nearby if call is not send and enclosing(call, ast.ExceptHandler) is handling]
    return [call for call in writes if can_both_run(call, send)]


def belong_together(write: ast.Call, send: ast.Call, code: Codebase) -> bool:
    """Whether they are neighbours, or speak of the same object."""
    distance = code.database.distance(write)
    if is_incidental(write, code):
        return False
    if start(write) < start(send) and marks_as_sent(write):
        return True
    is_indirect = (distance or 0) + (send not in code.outbounds.at) > 1
    if is_indirect and not (subjects(write) & subjects(send)) - {"self"}:
        return False
    one, other = ({node for node in ancestors(call) if isinstance(node, LOOPS)} for call in (write, send))
    in_two_loops = one and other and one.isdisjoint(other)
    first, second = sorted((write, send), key=start)
    if second.lineno - (first.end_lineno or 0) <= NEARBY:
        return not in_two_loops or bool(subjects(write) & subjects(send)) or last_name(write) == "commit"
    return not in_two_loops and bool(subjects(write) & subjects(send))


def is_incidental(write: ast.Call, code: Codebase) -> bool:
    """Whether no message has to agree with this write."""
    return bool(code.database.distance(write) and _only_looks_up(write)) or _keeps_history(write, code)


def _only_looks_up(helper: ast.Call) -> bool:
    """A function that is called for its result may write on the side, as one does that makes a missing row."""
    name = last_name(helper)
    is_for_result = not isinstance(enclosing(helper, ast.stmt), ast.Expr) and not name[:1].isupper()
    return re.match(_LOOKS_UP, name) is not None or (is_for_result and not re.search(_CHANGES, name))


def subjects(call: ast.Call) -> set[str]:
    """The local variables in its statement."""
    names = find(enclosing(call, (ast.Assign, ast.AnnAssign)) or call, ast.Name)
    return {name.id for name in names if name.id in scope_of(call).bindings} - {"request", "cls"}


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


def holds_result(later: ast.Call, earlier: ast.Call) -> bool:
    """Whether one call is given something of what an earlier one gave back."""
    kept = enclosing(earlier, (ast.Assign, ast.AnnAssign))
    if kept is None or start(later) < start(earlier):
        return False
    carriers: set[str] = set()
    for each in walk(scope_of(earlier).node.body):
        if not isinstance(each, (ast.Assign, ast.AnnAssign)):
            continue
        if each is kept or (each.value and start(each) < start(later) and carriers & _variables(each.value)):
            targets = each.targets if isinstance(each, ast.Assign) else [each.target]
            carriers.update(name for target in targets for name in _variables(target))
    return bool(carriers & _variables(later))


def _variables(node: ast.expr) -> set[str]:
    return {each.id for each in find(node, ast.Name)}
