"""The edits from which sketches are made. A sketch is never applied, so these take risks that `writing` refuses."""

import ast
from collections.abc import Callable
from contextlib import suppress

from seawall._check.edits import Edit, insert
from seawall._check.fixes.writing import Project, Unsafe, add_keyword, end, indent_of, text_before, wrap
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import EXITS, FUNCTIONS, argument, enclosing, parent, start
from seawall._check.rules.contract import RuleVerdict

Sketch = Callable[[ast.AST, RuleVerdict, Project], list[Edit]]

_STEP = "    "


def statement_of(node: ast.AST) -> ast.AST:
    """The statement that holds it. A decorator stands for itself."""
    if isinstance(node, ast.stmt) or node in getattr(parent(node), "decorator_list", ()):
        return node
    return enclosing(node, ast.stmt) or node


def _width(node: ast.AST, line: int) -> int:
    return len(scope_of(node).source.lines[line - 1].encode())


def before(node: ast.AST, *lines: str) -> list[Edit]:
    statement = statement_of(node)
    return [insert((start(statement)[0], 0), "".join(f"{indent_of(statement)}{line}\n" for line in lines))]


def after(node: ast.AST, *lines: str) -> list[Edit]:
    statement = statement_of(node)
    last = end(statement)[0]
    return [insert((last, _width(node, last)), "".join(f"\n{indent_of(statement)}{line}" for line in lines))]


def guard(node: ast.AST, test: str, action: str) -> list[Edit]:
    return before(node, f"if {test}:", f"{_STEP}{action}")


def at_start(block: list[ast.stmt], test: str, action: str) -> list[Edit]:
    """A guard before the block's first statement, a docstring aside."""
    code = (each for each in block if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)))
    return guard(next(code, block[0]), test, action)


def at_end(block: list[ast.stmt], text: str) -> list[Edit]:
    """A last statement for the block, before the one with which it leaves."""
    if not block:
        raise Unsafe
    last = block[-1]
    takes_its_place = isinstance(last, ast.Pass) or (isinstance(last, EXITS) and text.startswith("raise"))
    if takes_its_place:
        return instead(last, text)
    if text_before(last).strip():
        return [insert(start(last), f"{text.partition('  #')[0]}; ")]
    return before(last, text) if isinstance(last, EXITS) else after(last, text)


def in_try(node: ast.AST, *recovery: str) -> list[Edit]:
    """Puts its statement in a `try`, with these lines for any failure."""
    statement = statement_of(node)
    if isinstance(statement, FUNCTIONS) or text_before(statement).strip():
        raise Unsafe
    first, last, indent = start(statement)[0], end(statement)[0], indent_of(statement)
    moved = [insert((line, 0), _STEP) for line in range(first + 1, last + 1)]
    ending = after(statement, "except Exception:", *(f"{_STEP}{line}" for line in recovery))
    return [insert((first, 0), f"{indent}try:\n{_STEP}"), *moved, *ending]


def instead(node: ast.AST, text: str) -> list[Edit]:
    """Of a node that has several lines, only what follows it on the last one is kept."""
    (first, column), (last, after_it) = start(node), end(node)
    if first == last:
        return [Edit(first, column, after_it, text)]
    rest = scope_of(node).source.lines[last - 1].encode()[after_it:].decode().partition("#")[0].rstrip()
    emptied = (Edit(line, 0, _width(node, line), "") for line in range(first + 1, last + 1))
    return [Edit(first, column, _width(node, first), text + rest), *emptied]


def with_option(call: ast.AST, name: str, value: str) -> list[Edit]:
    if not isinstance(call, ast.Call):
        raise Unsafe
    if given := argument(call, name):
        return instead(given, value)
    if spread := next((each for each in call.keywords if each.arg is None), None):
        return wrap(spread.value, "{**", f', "{name}": {value}}}')
    with suppress(Unsafe):
        return add_keyword(call, name, value)
    return [insert(max(map(end, [*call.args, *call.keywords]), default=end(call.func)), f", {name}={value}")]


def handed_to(function: str, call: ast.AST) -> list[Edit]:
    """Turns `work(a, b)` into `function(work, a, b)`."""
    if not isinstance(call, ast.Call):
        raise Unsafe
    line, column = end(call.func)
    if scope_of(call).source.lines[line - 1].encode()[column : column + 1] != b"(":
        raise Unsafe
    is_chained = function.startswith("await") and isinstance(parent(call), (ast.Attribute, ast.Subscript))
    around = wrap(call, f"{'(' * is_chained}{function}(", ")" * is_chained)
    is_last_on_line = not scope_of(call).source.lines[line - 1].encode()[column + 1 :].strip()
    separator = "," if is_last_on_line else ", "
    return [*around, Edit(line, column, column + 1, separator * bool(call.args or call.keywords))]


def in_file_of(at: ast.AST, *nodes: ast.AST | None) -> ast.AST:
    """The first of the nodes that is in the finding's own file, which is the one that a sketch quotes."""
    source = scope_of(at).source
    return next((each for each in nodes if each and scope_of(each).source is source), at)
