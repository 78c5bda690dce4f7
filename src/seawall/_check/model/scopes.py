"""One pass over each file records its scopes, what each name is bound to, and the nodes that rules start from."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast

from seawall._check.model.syntax import DEFINITIONS, FUNCTIONS, LOOPS, children, find, last_name, parent, words
from seawall._check.reading.sources import TOO_DEEP, Source, Unreadable

_MOST_DEPTH = 400


@dataclass(frozen=True, slots=True)
class Binding:
    kind: Literal["value", "item", "import", "definition", "parameter", "unknown"]
    at: ast.AST
    value: ast.expr | None = None
    annotation: ast.expr | None = None
    name: str = ""
    """For an import, the dotted name, with leading dots if it is relative."""


@dataclass(eq=False, repr=False)
class Scope:
    """A module, class or function. A lambda counts as part of the function around it."""

    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    source: Source
    outer: Scope | None = None
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    attributes: dict[str, list[Binding]] = field(default_factory=dict)
    """For a class, what its methods assign to `self`."""
    shared_names: dict[str, Scope] = field(default_factory=dict)
    """Where each `global` or `nonlocal` name lives."""
    calls: list[ast.Call] = field(default_factory=list)
    results: list[ast.expr] = field(default_factory=list)
    loops: list[ast.For | ast.AsyncFor | ast.While] = field(default_factory=list)
    tries: list[ast.Try] = field(default_factory=list)
    suppressions: list[ast.With] = field(default_factory=list)
    branches: list[ast.If] = field(default_factory=list)
    stores: list[ast.Subscript | ast.Attribute] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "" if isinstance(self.node, ast.Module) else self.node.name

    @property
    def qualified_name(self) -> str:
        return f"{self.outer.qualified_name}.{self.name}".lstrip(".") if self.outer else ""

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, FUNCTIONS)

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def module(self) -> Scope:
        return self.outer.module if self.outer else self

    @property
    def owner(self) -> Scope | None:
        """The class of which this is a method."""
        return self.outer if self.outer and self.outer.is_class else None

    @property
    def decorators(self) -> list[ast.expr]:
        return [] if isinstance(self.node, ast.Module) else self.node.decorator_list

    def decorated(self, *names: str) -> bool:
        return any(last_name(decorator) in names for decorator in self.decorators)

    @cached_property
    def positional(self) -> list[str]:
        """The parameters that a caller fills by position, so without `self`."""
        if not isinstance(self.node, FUNCTIONS):
            return []
        names = [parameter.arg for parameter in (*self.node.args.posonlyargs, *self.node.args.args)]
        return names[1:] if self.owner and not self.decorated("staticmethod") else names

    def mentions(self, pattern: str) -> bool:
        """Whether a name or string of its body matches. Many calls in one function ask the same."""
        if pattern not in self._mentioned:
            self._mentioned[pattern] = re.search(pattern, self._words, re.MULTILINE) is not None
        return self._mentioned[pattern]

    @cached_property
    def _mentioned(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _words(self) -> str:
        return words(self.node.body)


def scope_of(node: ast.AST) -> Scope:
    scope: Scope = node.__dict__["scope"]
    return scope


def defined_by(node: ast.AST) -> Scope:
    scope: Scope = node.__dict__["defines"]
    return scope


def is_lambda_parameter(name: ast.Name) -> bool:
    return "of_lambda" in name.__dict__


def inner_call(outer: ast.Call, position: int) -> ast.Call:
    """The call that `to_thread(function, *arguments)` will make. It stands under `function` in the tree."""
    function = outer.args[position]
    call = ast.copy_location(ast.Call(function, outer.args[position + 1 :], outer.keywords), outer)
    call.__dict__.update(parent=function, scope=scope_of(outer))
    return call


def scopes_of(source: Source) -> list[Scope]:
    """The module's scope, then the others."""
    scopes = [Scope(source.tree, source)]
    source.tree.__dict__["scope"] = scopes[0]
    pending: list[tuple[ast.AST, Scope, int]] = [(source.tree, scopes[0], 0)]
    while pending:
        node, scope, depth = pending.pop()
        if depth > _MOST_DEPTH:
            raise Unreadable(TOO_DEEP)
        inner = scope
        if isinstance(node, DEFINITIONS):
            inner = node.__dict__["defines"] = Scope(node, source, scope)
            scopes.append(inner)
        _record(node, scope, inner)
        for child in reversed(children(node)):
            home = inner if isinstance(child, ast.stmt) else scope  # Decorators and defaults belong outside.
            child.__dict__["parent"], child.__dict__["scope"] = node, home
            if not isinstance(child, ast.Constant):
                pending.append((child, home, depth + 1))
    return scopes


def _record(node: ast.AST, scope: Scope, inner: Scope) -> None:
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        if isinstance(node.ctx, ast.Store):
            _record_store(node, scope)
    elif isinstance(node, ast.Call):
        scope.calls.append(node)
    elif isinstance(node, (ast.Return, ast.Yield)):
        scope.results += [node.value] if node.value else []
    elif isinstance(node, LOOPS):
        scope.loops.append(node)
    elif isinstance(node, ast.With) and last_name(node.items[0].context_expr) == "suppress":
        scope.suppressions.append(node)
    elif isinstance(node, ast.If):
        scope.branches.append(node)
    elif isinstance(node, (ast.Try, ast.TryStar)):
        scope.tries.append(cast(ast.Try, node))
    elif isinstance(node, DEFINITIONS):
        _bind(scope, node.name, Binding("definition", node))
        if isinstance(node, FUNCTIONS):
            _record_parameters(node.args, inner)
    elif isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            _bind(scope, alias.asname or top, Binding("import", node, name=alias.name if alias.asname else top))
    elif isinstance(node, ast.ImportFrom):
        origin = "." * node.level + (f"{node.module}." if node.module else "")
        for alias in node.names:
            _bind(scope, alias.asname or alias.name, Binding("import", node, name=origin + alias.name))
    elif isinstance(node, ast.Global):
        scope.shared_names.update(dict.fromkeys(node.names, scope.module))
    elif isinstance(node, ast.Nonlocal) and scope.outer:
        scope.shared_names.update(dict.fromkeys(node.names, scope.outer))
    elif isinstance(node, ast.Lambda):
        required = {each.arg for each in node.args.args[: len(node.args.args) - len(node.args.defaults)]}
        for name in find(node.body, ast.Name):
            if name.id in required:
                name.__dict__["of_lambda"] = True
    elif isinstance(node, ast.ExceptHandler) and node.name:
        _bind(scope, node.name, Binding("unknown", node))


def _bind(scope: Scope, name: str, binding: Binding) -> None:
    scope.shared_names.get(name, scope).bindings.setdefault(name, []).append(binding)


def _record_store(target: ast.Name | ast.Attribute | ast.Subscript, scope: Scope) -> None:
    if isinstance(target, ast.Name):
        _bind(scope, target.id, binding_of(target))
        return
    scope.stores.append(target)
    if isinstance(target, ast.Attribute) and scope.owner and last_name(target.value) in ("self", "cls"):
        scope.owner.attributes.setdefault(target.attr, []).append(binding_of(target))


def binding_of(target: ast.expr) -> Binding:
    match above := parent(target):
        case ast.Assign(value=value) | ast.NamedExpr(value=value):
            return Binding("value", above, value)
        case ast.AnnAssign(value=optional, annotation=annotation):
            return Binding("value", above, optional, annotation)
        case ast.Tuple(elts=targets) if isinstance(whole := parent(above), ast.Assign):
            values = whole.value.elts if isinstance(whole.value, ast.Tuple) else []
            if len(values) == len(targets) < 20:
                return Binding("value", whole, values[targets.index(target)])
        case ast.withitem(context_expr=value):
            return Binding("value", target, value)
        case ast.For(iter=value) | ast.AsyncFor(iter=value) | ast.comprehension(iter=value):
            return Binding("item", target, value)
    return Binding("unknown", target)


def _record_parameters(parameters: ast.arguments, function: Scope) -> None:
    positional = [*parameters.posonlyargs, *parameters.args]
    defaults: dict[ast.arg, ast.expr | None] = defaultdict(lambda: None)
    defaults.update(zip(reversed(positional), reversed(parameters.defaults), strict=False))
    defaults.update(zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True))
    for each in (*positional, *parameters.kwonlyargs):
        _bind(function, each.arg, Binding("parameter", each, defaults[each], each.annotation, each.arg))
    for rest in filter(None, (parameters.vararg, parameters.kwarg)):
        _bind(function, rest.arg, Binding("unknown", rest))
