"""Links each node of a syntax tree to what is around it, and makes the tree small.

A name can lead to any file, so every tree stays in memory. The parser gives each node a dictionary, which takes three
quarters of that memory. Here each node is replaced by one of a subclass that has slots. Nodes of the same shape also
share one *extent*: their first column, how many lines further they end, and their last column.
"""

import ast
from functools import lru_cache
from typing import Any

from seawall._check.reading.sources import TOO_DEEP, Unreadable

_MOST_DEPTH = 400
_SHARED = (ast.expr_context, ast.operator, ast.boolop, ast.cmpop, ast.unaryop)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FURTHER_SLOTS: dict[type, tuple[str, ...]] = dict.fromkeys(_DEFINITIONS, ("defines",))
_NUMBERS = tuple(range(20_000))  # The parser makes a new integer for each node's line.
_EMPTY: list[Any] = []
_FROM_EXTENT = {
    "col_offset": property(lambda node: node.extent[0]),
    "end_lineno": property(lambda node: node.lineno + node.extent[1]),
    "end_col_offset": property(lambda node: node.extent[2]),
}


def _fields(kind: Any) -> tuple[str, ...]:
    """The parser never fills `type_comment`, and the class already has None for it."""
    return tuple(name for name in kind._fields if name != "type_comment")


def _with_slots(kind: Any) -> type:
    slots = (*_fields(kind), "parent", "home", *_FURTHER_SLOTS.get(kind, ()))
    if not kind._attributes:
        return type(kind.__name__, (kind,), {"__slots__": slots})
    return type(kind.__name__, (kind,), {"__slots__": (*slots, "lineno", "extent"), **_FROM_EXTENT})


@lru_cache(maxsize=50_000)
def _extent(column: int, more_lines: int, end_column: int) -> tuple[int, int, int]:
    return column, more_lines, end_column


def _kinds(base: type) -> list[type]:
    subclasses: list[type] = base.__subclasses__()
    below = [each for each in subclasses if each.__module__ == "ast" and not issubclass(each, _SHARED)]
    return [base, *(kind for each in below if base is not ast.Constant for kind in _kinds(each))]


_SLOTTED: dict[type, Any] = {kind: _with_slots(kind) for kind in _kinds(ast.AST)}
_FIELDS = {kind: _fields(kind) for kind in _SLOTTED}


def link(module: ast.Module, wanted: frozenset[type]) -> list[tuple[type, ast.AST]]:
    """Give each node its `parent`, and as its `home` the module, class or function in whose body it is.

    Returns the nodes of the wanted kinds in source order, each with its kind. A name that is only read is left out.
    """
    found: list[tuple[type, ast.AST]] = []
    slotted, new, numbers = _SLOTTED, ast.AST.__new__, _NUMBERS

    def copied(node: Any, above: ast.AST, home: ast.AST, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise Unreadable(TOO_DEEP)
        kind = type(node)
        copy: Any = new(slotted[kind])
        copy.parent, copy.home = above, home
        if kind._attributes:
            line = node.lineno
            copy.lineno = numbers[line] if line < len(numbers) else line
            copy.extent = _extent(node.col_offset, node.end_lineno - line, node.end_col_offset)
        if kind in wanted and type(getattr(node, "ctx", None)) is not ast.Load:
            found.append((kind, copy))
        if kind is ast.Expr and type(node.value) is ast.Constant:
            node.value.value = ""  # No rule reads a docstring.
        for name in _FIELDS[kind]:
            value = getattr(node, name)
            if type(value) in slotted:
                value = copied(value, copy, home, depth + 1)
            elif type(value) is list:
                inner = copy if name == "body" and kind in _DEFINITIONS else home  # Decorators belong outside.
                for position, item in enumerate(value):
                    if type(item) in slotted:
                        value[position] = copied(item, copy, inner, depth + 1)
                value = value or _EMPTY
            setattr(copy, name, value)
        return copy

    module.__dict__["home"] = module
    module.body = [copied(statement, module, module, 1) for statement in module.body]
    # `copied` refers to itself, so what it holds lasts until the garbage collector runs.
    result = found.copy()
    found.clear()
    return result
