"""Which assignments a variable may have its value from, and what a framework keeps for a whole application."""

import ast
from bisect import bisect_left

from seawall._check.model.scopes import Binding, LexicalScope, scope_of
from seawall._check.model.syntax import LOOPS, ancestors, block_of, enclosing, holds, last_name, parent, start
from seawall._check.model.values import MOST_VALUES


def bindings_of(name: ast.Name) -> list[Binding]:
    """The assignments that may have given this name its value."""
    home = scope_of(name)
    scope: LexicalScope | None = home
    while scope and (name.id not in scope.bindings or (scope.is_class and scope is not home)):
        scope = scope.outer
    bindings = scope.bindings[name.id] if scope else []
    if scope is not home or len(bindings) == 1:
        return bindings[-MOST_VALUES:]
    around, found = {name, *ancestors(name)}, []
    end = bisect_left(bindings, start(name), key=lambda binding: start(binding.at))
    for binding in reversed(bindings[max(0, end - MOST_VALUES) : end]):
        if binding.at not in around:
            found.append(binding)
            if isinstance(binding.at, ast.stmt) and holds(block_of(binding.at), name):
                break  # It always runs first, so it hides the earlier ones.
            if isinstance(item := parent(binding.at), ast.withitem) and parent(item) in around:
                break
    loop = enclosing(name, LOOPS)
    if loop and not any(start(binding.at) > start(loop) for binding in found):  # The last round may have set it.
        found += [each for each in bindings[end : end + MOST_VALUES] if start(each.at)[0] <= (loop.end_lineno or 0)]
    return found or bindings[-MOST_VALUES:]


def uses_in(function: LexicalScope) -> dict[ast.AST, list[ast.expr]]:
    """For each value that a function keeps in a variable, the names that may read it."""
    uses: dict[ast.AST, list[ast.expr]] = {}
    names = (each for each in ast.walk(function.node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load))
    for name in names:
        for value in filter(None, (each.value for each in bindings_of(name))):
            uses.setdefault(value, []).append(name)
    return uses


def only_binding_of(name: ast.Name) -> Binding | None:
    """The binding of a local variable or parameter that is given a value once."""
    scope = scope_of(name)
    bindings = scope.bindings.get(name.id, ())
    return bindings[0] if len(bindings) == 1 and name not in scope.lambda_parameters else None


def slot_of(node: ast.Attribute | ast.Subscript) -> str:
    """Its name, if this is something that a framework keeps for the whole application, as in `app.state.client`."""
    if isinstance(node, ast.Attribute):
        return node.attr if last_name(node.value) in ("state", "ctx", "g", "app", "current_app") else ""
    if last_name(node.value) not in ("app", "ctx", "extensions"):
        return ""
    return str(node.slice.value) if isinstance(node.slice, ast.Constant) else last_name(node.slice)
