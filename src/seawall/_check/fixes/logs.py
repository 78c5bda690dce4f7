"""Logs the error that a handler swallows. What the handler returns stays the same.

Only the error's class is logged. Its text and traceback often have the address that was called, with its token.
"""

import ast

from seawall._check.edits import Edit, insert
from seawall._check.fixes.writing import Project, Unsafe, bindings_at, end, imported, indent_of, replace, text_before
from seawall._check.model.calls import bases_of
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import enclosing, find, start
from seawall._check.rules.contract import RuleVerdict


def add_log(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    handler, scope = verdict.handler, scope_of(at)
    if handler is None or not handler.body:
        raise Unsafe
    if scope.owner and any(base.startswith("logging.") for base in bases_of(scope.owner, project.code.reader)):
        raise Unsafe  # A log handler that logs would call itself.
    first = handler.body[0]
    logger, edits = _logger(first, project)
    where = f" in {scope.name}" if scope.name else ""
    error, naming = _error(handler)
    edits += naming
    details = f': %s", type({error}).__name__' if error else '"'
    log = f'{logger}.warning("A remote call failed{where}{details})'
    before = text_before(first)
    if before.strip():  # As in `except Timeout: return []`.
        attempt = enclosing(handler, ast.Try)
        inner = indent_of(attempt.body[0]) if attempt else ""
        indent = inner if len(inner) > len(indent_of(handler)) else f"{indent_of(handler)}    "
        line, column = start(first)
        return [*edits, Edit(line, len(before.rstrip().encode()), column, f"\n{indent}{log}\n{indent}")]
    if isinstance(first, ast.Pass):
        return [*edits, replace(first, log)]
    if getattr(first, "decorator_list", None):
        raise Unsafe
    return [*edits, insert((first.lineno, 0), f"{before}{log}\n")]


def _error(handler: ast.ExceptHandler) -> tuple[str, list[Edit]]:
    """The name of the error that it caught, and the `as` that it lacks. With no sure way to write that, no name."""
    if handler.type is None or any(bindings_at(handler, "type")):
        return "", []
    if handler.name:
        return handler.name, []
    line, column = end(handler.type)
    source = scope_of(handler).source
    is_before_colon = source.lines[line - 1].encode()[column:].lstrip().startswith(b":")
    used = {name.id for name in find(scope_of(handler).node.body, ast.Name)}
    free = [name for name in ("error", "failure") if name not in used and not any(bindings_at(handler, name))]
    return (free[0], [insert((line, column), f" as {free[0]}")]) if is_before_colon and free else ("", [])


def _logger(node: ast.stmt, project: Project) -> tuple[str, list[Edit]]:
    """The file's own logger if it has one."""
    module = scope_of(node).module
    for name, [binding, *_] in module.bindings.items():
        is_logger = binding.kind == "value" and project.code.reader.path(binding.value) == "logging.getLogger()"
        is_set = is_logger and start(binding.at) < start(node) and binding.at in module.node.body
        if is_set and len(list(bindings_at(node, name))) == 1:
            return name, []
    name, imports = imported(node, "logging", "getLogger")
    return f"{name}(__name__)", imports
