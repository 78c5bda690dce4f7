"""Logs the error that a handler swallows. What the handler returns stays the same."""

import ast

from seawall._check.edits import Edit, insert
from seawall._check.fixes.writing import Project, Unsafe, bindings_at, imported, indent_of, replace, text_before
from seawall._check.model.calls import bases_of
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import enclosing, start
from seawall._check.rules.contract import Verdict


def add_log(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    handler, scope = verdict.handler, scope_of(at)
    if handler is None or not handler.body:
        raise Unsafe
    if scope.owner and any(base.startswith("logging.") for base in bases_of(scope.owner, project.code.reader)):
        raise Unsafe  # A log handler that logs would call itself.
    first = handler.body[0]
    logger, imports = _logger(first, project)
    where = f" in {scope.name}" if scope.name else ""
    log = f'{logger}.warning("A remote call failed{where}", exc_info=True)'
    before = text_before(first)
    if before.strip():  # As in `except Timeout: return []`.
        attempt = enclosing(handler, ast.Try)
        inner = indent_of(attempt.body[0]) if attempt else ""
        indent = inner if len(inner) > len(indent_of(handler)) else f"{indent_of(handler)}    "
        line, column = start(first)
        return [*imports, Edit(line, len(before.rstrip().encode()), column, f"\n{indent}{log}\n{indent}")]
    if isinstance(first, ast.Pass):
        return [*imports, replace(first, log)]
    if getattr(first, "decorator_list", None):
        raise Unsafe
    return [*imports, insert((first.lineno, 0), f"{before}{log}\n")]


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
