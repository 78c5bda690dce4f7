"""What a loop does apart from its remote call: whether it does one thing again, and what ends it."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.reader import Reader
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import EXITS, dotted, enclosing, find, following, is_log, last_name, mentions, start
from seawall._check.model.values import UNKNOWN

Loop = ast.For | ast.AsyncFor | ast.While

_CLOCK = r"^(time|monotonic|now|utcnow|perf_counter|time_left)$|deadline|elapsed|expire"
_ARITHMETIC = ("min", "max", "pow", "int", "float", "uniform", "random", "randint", "str", "format")


def is_sleep(call: ast.Call) -> bool:
    return last_name(call) == "sleep"


def repeats(loop: ast.For | ast.AsyncFor) -> bool:
    """Whether it does one thing several times, and not one thing for each item.

    It does so if its variable is used only to count, to wait and to log.
    """
    if last_name(loop.iter) in ("range", "count") and mentions(loop.target, r"attempt|retr[yi]|^tr(y|ies)"):
        return True  # The number of the attempt may be sent along.
    names = {name.id for name in find(loop.target, ast.Name)}
    for assignment in find(loop.body, ast.Assign):
        if any(name.id in names for name in find(assignment.value, ast.Name)):
            names.update(name.id for name in find(assignment.targets, ast.Name))
    uses = [name for name in find(loop.body, ast.Name) if name.id in names and isinstance(name.ctx, ast.Load)]
    if not isinstance(loop.iter, (ast.Call, ast.Tuple, ast.List)) and not any(map(_is_waited_for, uses)):
        return False
    return not any(map(_is_worked_on, uses))


def _is_waited_for(use: ast.Name) -> bool:
    call = enclosing(use, ast.Call)
    return call is not None and is_sleep(call)


def _is_worked_on(use: ast.Name) -> bool:
    call = enclosing(use, ast.Call)
    if call is None or enclosing(use, (ast.ExceptHandler, ast.Raise)):
        return bool(enclosing(use, (ast.Return, ast.Await, ast.withitem, ast.Attribute))) and call is None
    is_about_waiting = re.search("sleep|wait|backoff|delay|pause", last_name(call).lower())
    return not (is_log(call) or is_about_waiting or last_name(call) in _ARITHMETIC)


def awaited_names(test: ast.expr) -> set[str]:
    """The flags of a `while`: `x` for `x`, `not x` and `x is None`."""
    match test:
        case ast.BoolOp(op=ast.And(), values=parts):
            return {name for part in parts for name in awaited_names(part)}
        case ast.UnaryOp(op=ast.Not(), operand=ast.Name() | ast.Attribute() as name):
            return {dotted(name)}
        case ast.Compare(left=name, ops=[ast.Is()], comparators=[ast.Constant(value=None | False)]):
            return {dotted(name)}
    return {test.id} if isinstance(test, ast.Name) else set()


def result_tests(loop: Loop, own: list[ast.AST]) -> Iterator[tuple[ast.expr, list[ast.stmt] | None, list[ast.stmt]]]:
    """Each value that the loop tests, what runs if it is true, and what runs if not. None stands for leaving."""
    if isinstance(loop, ast.While):
        parts = loop.test.values if isinstance(loop.test, ast.BoolOp) and isinstance(loop.test.op, ast.And) else []
        for value, is_wanted in map(_tested, parts or [loop.test]):
            yield from [] if is_wanted else [(value, None, loop.body)]
    for branch in (each for each in own if isinstance(each, ast.If)):
        value, is_wanted = _tested(branch.test)
        taken, other = ([*block, *following(branch)] for block in (branch.body, branch.orelse))
        yield (value, taken, other) if is_wanted else (value, other, taken)


def _tested(test: ast.expr) -> tuple[ast.expr, bool]:
    """The value, and whether the test holds when that is true."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return inner, False
        case ast.Compare(left=inner, ops=[op], comparators=[ast.Constant(value=None | False)]):
            return inner, isinstance(op, (ast.IsNot, ast.NotEq))
    return test, True


def call_behind(value: ast.expr, own: list[ast.AST]) -> ast.Call | None:
    """The call that this is, or whose result the loop assigns to it."""
    if isinstance(value, ast.Name):
        given = (
            each.value for each in own if isinstance(each, ast.Assign) and dotted(each.targets[0]) == dotted(value)
        )
        value = next(given, value)
    while isinstance(value, (ast.Await, ast.NamedExpr)):
        value = value.value
    return value if isinstance(value, ast.Call) else None


def bound_of(loop: Loop, own: list[ast.AST], body: list[ast.AST], reader: Reader) -> tuple[bool | None, float | None]:
    """Whether failures alone can end it, or None if that cannot be seen, and the number of attempts.

    `body` is what it retries, which may stand in its test.
    """
    if not isinstance(loop, ast.While) and last_name(loop.iter) not in ("count", "cycle"):
        ends = [reader.number(each) for each in getattr(loop.iter, "args", [])[:2]]
        known = last_name(loop.iter) == "range" and ends and None not in ends
        return True, (ends[-1] or 0) - ((ends[0] or 0) if len(ends) == 2 else 0) if known else None
    changed = {dotted(node.target) for node in own if isinstance(node, ast.AugAssign)}
    assignments = [node for node in own if isinstance(node, ast.Assign)]
    changed |= {dotted(each.targets[0]) for each in assignments if _is_count(each)}
    tests = [n.test for n in own if isinstance(n, ast.Assert) or (isinstance(n, ast.If) and _gives_up(n))]
    tests_result = isinstance(loop, ast.While) and call_behind(_tested(loop.test)[0], []) in body
    if isinstance(loop, ast.While) and not tests_result:
        set_anyway = {dotted(each.targets[0]) for each in loop.body if isinstance(each, ast.Assign)}
        if awaited_names(loop.test) & set_anyway:
            return True, None
        tests.append(loop.test)
    elif not isinstance(loop, ast.While):
        changed.add(dotted(loop.target))
    read = {dotted(node) for node in find(tests, (ast.Name, ast.Attribute))}
    derived = (each for each in assignments if dotted(each.targets[0]) in read)
    read |= {dotted(node) for each in derived for node in find(each.value, (ast.Name, ast.Attribute))}
    if read & changed or re.search(_CLOCK, reader.behind(tests, 1) if _mentions_time(tests) else "", re.MULTILINE):
        return True, None
    # An object that is asked whether to go on, or told of each failure, may keep the count.
    asks = [call for call in find(tests, ast.Call) if not isinstance(call.func, ast.Name) or call in reader.targets]
    asks = [call for call in asks if last_name(call) not in ("get", "json", "lower", "startswith")]
    handling = find([node for node in own if isinstance(node, ast.ExceptHandler)], ast.Call)
    told = [call for call in handling if not is_log(call) and not is_sleep(call) and _may_give_up(call, reader)]
    is_stoppable = isinstance(loop, ast.While) and not tests_result and _is_set_elsewhere(loop)
    return (None if asks or told or is_stoppable else False), None


def _mentions_time(tests: list[ast.expr]) -> bool:
    return any(isinstance(op, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) for c in find(tests, ast.Compare) for op in c.ops)


def _is_count(assignment: ast.Assign) -> bool:
    """As in `tries = tries + 1`."""
    target = dotted(assignment.targets[0])
    return any(dotted(node) == target for each in find(assignment.value, ast.BinOp) for node in (each.left, each.right))


def _gives_up(branch: ast.If) -> bool:
    return bool(find(branch, EXITS)) or any(
        last_name(each) == "exit" or isinstance(each, ast.Assign) for each in find(branch, (ast.Call, ast.Assign))
    )


def _may_give_up(call: ast.Call, reader: Reader) -> bool:
    if functions := reader.targets.get(call):
        return any(find(function.node.body, ast.Raise) for function in functions)
    is_policy = re.search("retr|attempt|backoff|policy|budget", dotted(call).lower())
    return last_name(call) in ("next", "pop") or bool(is_policy and UNKNOWN in reader.values(call.func))


def _is_set_elsewhere(loop: ast.While) -> bool:
    """Whether its test reads something other than this function's variables, such as a flag for shutting down."""
    scope = scope_of(loop)
    assigned = {dotted(each.targets[0]) for each in find(loop.body, ast.Assign)}
    attributes = [each for each in find(loop.test, ast.Attribute) if dotted(each).partition(".")[0] not in assigned]
    outer = [name for name in find(loop.test, ast.Name) if name.id not in scope.bindings and not name.id.isupper()]
    moved = (
        b for name in find(loop.test, ast.Name) for b in scope.bindings.get(name.id, []) if start(b.at) > start(loop)
    )
    is_moved = (
        isinstance(loop.test, ast.Compare)
        and not awaited_names(loop.test)
        and not attributes
        and any(not isinstance(each.value, (ast.Call, ast.Await)) for each in moved)
    )
    return bool(outer or is_moved or any(dotted(each) not in assigned for each in attributes))
