"""The ways through a block of code, given the HTTP status with which its remote call was answered.

A test of the status is worked out. Any other test is a guess, and both of its branches are followed. So "does a 404
go round again?" is answered by what the code does, however its branches are arranged and whatever it says.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from seawall._check.model.libraries import is_one_of
from seawall._check.model.reader import Reader
from seawall._check.model.syntax import EXITS, LOOPS, always_exits, as_try, find, is_constant, last_name, walk

End = Literal["next", "continue", "break", "return", "raise"]

_MOST_PATHS = 48
_ENDS: dict[type, End] = {ast.Continue: "continue", ast.Break: "break", ast.Return: "return", ast.Raise: "raise"}
_STATUS_NAMES = r"(?i)(\w+_)?(status(_?code|_int)?|code)|getcode|httpstatuscode"
_FLAGS = {
    "ok": range(400),
    "is_success": range(200, 300),
    "is_error": range(400, 600),
    "is_client_error": range(400, 500),
    "is_server_error": range(500, 600),
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}


class Path(NamedTuple):
    steps: tuple[ast.AST, ...] = ()
    """The statements that run. A `try` or `except` that is entered is in `entered`, and its statements are here."""
    guesses: tuple[tuple[ast.expr, bool], ...] = ()
    """Each test that could not be worked out, and which way it went."""
    entered: tuple[ast.AST, ...] = ()
    end: End = "next"

    def then(self, rest: "Path") -> "Path":
        return Path(self.steps + rest.steps, self.guesses + rest.guesses, self.entered + rest.entered, rest.end)

    def rests_on(self, names: Iterable[str | None], reader: Reader) -> bool:
        """Whether a guess about one of these variables leads here."""
        choices = [each.test for each in find(self.steps, ast.IfExp)]
        tests = [*(test for test, _ in self.guesses), *choices]
        return bool(tests) and not {name.lower() for name in names if name}.isdisjoint(reader.behind(tests, 1).split())


class Flow:
    def __init__(self, reader: Reader, status: int | None) -> None:
        self._reader = reader
        self._status = status

    def paths(self, block: Sequence[ast.stmt]) -> list[Path]:
        found = [Path()]
        for statement in block:
            if all(path.end != "next" for path in found):
                break
            found = _joined(found, self._through(statement))
        return found

    def _through(self, statement: ast.stmt) -> list[Path]:
        if isinstance(statement, ast.If):
            return self._branch(statement)
        if attempt := as_try(statement):
            return [Path(entered=(statement,)).then(path) for path in self._try(attempt)]
        if isinstance(statement, (ast.With, ast.AsyncWith)):
            opening = Path(tuple(item.context_expr for item in statement.items))
            return [opening.then(path) for path in self.paths(statement.body)]
        if isinstance(statement, ast.Match):
            return self._match(statement)
        if isinstance(statement, LOOPS):
            never_ends = is_constant(getattr(statement, "test", None), True) and not find(statement, EXITS)
            return [Path((statement,), end="raise" if never_ends else "next")]
        if (self._status or 0) >= 400 and any(last_name(c) == "raise_for_status" for c in find(statement, ast.Call)):
            return [Path((statement,), end="raise")]
        end = next((end for kind, end in _ENDS.items() if isinstance(statement, kind)), None)
        return [Path((statement,), end=end or ("raise" if always_exits([statement]) else "next"))]

    def _branch(self, branch: ast.If) -> list[Path]:
        outcome = self.decide(branch.test)
        if outcome is not None:
            return [Path((branch.test,)).then(path) for path in self.paths(branch.body if outcome else branch.orelse)]
        if not any(map(_steers, walk(branch))):
            return [Path((branch,))]
        ways = ((True, branch.body), (False, branch.orelse))
        return [
            Path((branch.test,), ((self._open_part(branch.test), taken),)).then(path)
            for taken, block in ways
            for path in self.paths(block)
        ]

    def _open_part(self, test: ast.expr) -> ast.expr:
        """`tries > 3` for `status == 404 or tries > 3`."""
        parts = [part for part in test.values if self.decide(part) is None] if isinstance(test, ast.BoolOp) else []
        return parts[0] if len(parts) == 1 else test

    def _match(self, statement: ast.Match) -> list[Path]:
        is_known = self._status is not None and self._is_status(statement.subject)
        found: list[Path] = []
        for case in statement.cases:
            is_default = isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern
            fits = is_default or self._status in self._reader.numbers(case.pattern)
            if is_known and fits and not case.guard:
                return found + [Path((statement.subject,)).then(path) for path in self.paths(case.body)]
            if fits or not is_known:
                found += [Path(guesses=((statement.subject, True),)).then(path) for path in self.paths(case.body)]
        return [*found, Path((statement.subject,), () if is_known else ((statement.subject, False),))]

    def _try(self, attempt: ast.Try) -> list[Path]:
        found: list[Path] = []
        for path in self.paths(attempt.body):
            handler = self._handler_for(path.steps[-1], attempt) if path.end == "raise" and path.steps else None
            if handler:
                found += _joined(
                    [path._replace(entered=(*path.entered, handler), end="next")], self.paths(handler.body)
                )
            else:
                found += _joined([path], self.paths(attempt.orelse))
        return [path._replace(steps=(*path.steps, *attempt.finalbody)) for path in found]

    def _handler_for(self, raising: ast.AST, attempt: ast.Try) -> ast.ExceptHandler | None:
        for handler in attempt.handlers:
            caught = self._reader.type_names(handler.type)
            if isinstance(raising, ast.Raise):
                fits = last_name(raising.exc) in {name.rpartition(".")[2] for name in caught}
            else:
                fits = any(is_one_of("status_errors", name) for name in caught)
            if fits or {"Exception", "BaseException"}.intersection(caught):
                return handler
        return None

    def decide(self, test: ast.expr, depth: int = 0) -> bool | None:
        """None unless the status settles it."""
        if self._status is None:
            return None
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return None if (outcome := self.decide(inner, depth)) is None else not outcome
            case ast.BoolOp(op=op, values=parts):
                settles = isinstance(op, ast.Or)
                outcomes = [self.decide(part, depth) for part in parts]
                if not settles and True in outcomes:  # The rest of `reply and reply.ok` only guards the test.
                    outcomes = [True if _is_guard(part) else each for part, each in zip(parts, outcomes, strict=True)]
                return settles if settles in outcomes else None if None in outcomes else not settles
            case ast.Attribute(attr=name) if name in _FLAGS:
                return self._status in _FLAGS[name]
            case ast.Compare():
                return self._compare(test)
            case ast.Name() if depth < 2 and len(bindings := self._reader.bindings(test)) == 1:
                value = bindings[0].value if bindings[0].kind == "value" else None
                return self.decide(value, depth + 1) if value else None
        return None

    def _compare(self, test: ast.Compare) -> bool | None:
        sides = [test.left, *test.comparators]
        if not any(self._is_status(side.left if isinstance(side, ast.BinOp) else side) for side in sides):
            return None
        values = [self._value(side) for side in sides]
        for op, left, right in zip(test.ops, values, values[1:], strict=False):
            is_group = isinstance(op, (ast.In, ast.NotIn))
            if not isinstance(left, (int, float)) or right is None or isinstance(right, (int, float)) == is_group:
                return None
            if not _COMPARISONS[type(op)](left, right):
                return False
        return True

    def _value(self, side: ast.expr) -> float | set[float] | range | None:
        if self._is_status(side):
            return self._status
        if isinstance(side, ast.BinOp) and isinstance(side.op, ast.FloorDiv) and self._is_status(side.left):
            return (self._status or 0) // 100
        if isinstance(side, ast.Call) and last_name(side) == "range" and len(side.args) == 2:
            first, last = map(self._reader.number, side.args)
            return range(int(first), int(last)) if first and last and last <= 1000 else None
        if (number := self._reader.number(side)) is not None:
            return number if 100 <= number <= 600 or 2 <= number <= 5 else None
        return {each for each in self._reader.numbers(side) if 100 <= each < 600} or None

    def _is_status(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="int"), args=[inner]) | ast.NamedExpr(value=inner):
                return self._is_status(inner)
            case (
                ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_])
            ):
                return re.fullmatch(_STATUS_NAMES, name) is not None
        return re.fullmatch(_STATUS_NAMES, last_name(node)) is not None and self._reader.number(node) is None


def tests_status(test: ast.expr, reader: Reader) -> bool:
    """Whether some statuses take this test one way and some another."""
    named = [int(number) for number in reader.numbers(test) if 200 <= number < 600][:5]
    return len({Flow(reader, status).decide(test) for status in (200, 418, 599, *named)}) > 1


def status_tests(nodes: Iterable[ast.AST], reader: Reader) -> dict[ast.expr, set[float]]:
    """The tests and `match` subjects that tell statuses apart, each with the numbers that it names."""
    found = {}
    for node in nodes:
        if isinstance(node, (ast.If, ast.While)) and tests_status(node.test, reader):
            found[node.test] = reader.numbers(node.test)
        elif isinstance(node, ast.Match) and re.fullmatch(_STATUS_NAMES, last_name(node.subject)):
            found[node.subject] = reader.numbers([case.pattern for case in node.cases])
    return found


def _joined(before: list[Path], after: list[Path]) -> list[Path]:
    ended = [path for path in before if path.end != "next"]
    longer = (path.then(rest) for path in before if path.end == "next" for rest in after)
    return [*ended[-_MOST_PATHS:], *islice(longer, _MOST_PATHS)]


def _steers(node: ast.AST) -> bool:
    """Whether it matters to a loop which way a branch that holds this node goes."""
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, EXITS) or (
        isinstance(node, ast.Call) and last_name(node) in ("retry", "raise_for_status", "exit", "abort")
    )


def _is_guard(part: ast.expr) -> bool:
    match part:
        case ast.Compare(ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return True
        case ast.Name() | ast.Attribute():
            return last_name(part) in ("response", "resp", "reply", "r", "res")
    return last_name(part) in ("isinstance", "hasattr")
