"""One pass over each file records its scopes, what each name is bound to, and the nodes that rules start from."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, cast

from seawall._check.model.syntax import DEFINITIONS, FUNCTIONS, LOOPS, find, last_name, parent, words
from seawall._check.model.trees import link
from seawall._check.reading.sources import SourceFile


@cache
def _nothing() -> Mapping[Any, Any]:
    """One empty mapping for the many scopes that have nothing to put in theirs."""
    return {}


@dataclass(eq=False, slots=True)
class Binding:
    kind: Literal["value", "item", "import", "definition", "parameter", "unknown"]
    at: ast.AST
    value: ast.expr | None = None
    annotation: ast.expr | None = None
    name: str = ""
    """For an import, the dotted name, with leading dots if it is relative."""


@dataclass(eq=False, repr=False, slots=True)
class LexicalScope:
    """A module, class or function. A lambda counts as part of the function around it."""

    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    source: SourceFile
    outer: LexicalScope | None = None
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    attributes: Mapping[str, list[Binding]] = field(default_factory=_nothing)
    """For a class, what its methods assign to `self`."""
    shared_names: Mapping[str, LexicalScope] = field(default_factory=_nothing)
    """Where each `global` or `nonlocal` name lives."""
    calls: Sequence[ast.Call] = ()
    results: Sequence[ast.expr] = ()
    loops: Sequence[ast.For | ast.AsyncFor | ast.While] = ()
    tries: Sequence[ast.Try] = ()
    suppressions: Sequence[ast.With] = ()
    branches: Sequence[ast.If] = ()
    stores: Sequence[ast.Subscript | ast.Attribute] = ()
    lambda_parameters: Sequence[ast.Name] = ()
    """The names that stand for a lambda's parameter."""
    aliases: Mapping[ast.expr, ast.Call] = field(default_factory=_nothing)
    """For a decorator that was kept in a variable, the call that made it. `Linker` fills it in."""
    _mentioned: dict[str, bool] | None = None
    _words: str = ""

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
    def module(self) -> LexicalScope:
        return self.outer.module if self.outer else self

    @property
    def owner(self) -> LexicalScope | None:
        """The class of which this is a method."""
        return self.outer if self.outer and self.outer.is_class else None

    @property
    def decorators(self) -> list[ast.expr]:
        return [] if isinstance(self.node, ast.Module) else self.node.decorator_list

    def decorated(self, *names: str) -> bool:
        return any(last_name(decorator) in names for decorator in self.decorators)

    @property
    def positional(self) -> list[str]:
        """The parameters that a caller fills by position, so without `self`."""
        if not isinstance(self.node, FUNCTIONS):
            return []
        names = [parameter.arg for parameter in (*self.node.args.posonlyargs, *self.node.args.args)]
        return names[1:] if self.owner and not self.decorated("staticmethod") else names

    def accepts(self, call: ast.Call) -> bool:
        """Whether the call's arguments fit this function's parameters."""
        if not isinstance(self.node, FUNCTIONS):
            return False
        parameters, keywords = self.node.args, {keyword.arg for keyword in call.keywords}
        positional = self.positional
        names = {None, *positional, *(each.arg for each in parameters.kwonlyargs)}
        if (len(call.args) > len(positional) and not parameters.vararg) or not (keywords <= names or parameters.kwarg):
            return False
        is_open = None in keywords or any(isinstance(each, ast.Starred) for each in call.args)
        return is_open or len(call.args) + len(keywords) >= len(positional) - len(parameters.defaults)

    def mentions(self, pattern: str) -> bool:
        """Whether a name or string of its body matches. Many calls in one function ask the same."""
        if self._mentioned is None:
            self._mentioned, self._words = {}, words(self.node.body)
        if pattern not in self._mentioned:
            self._mentioned[pattern] = re.search(pattern, self._words, re.MULTILINE) is not None
        return self._mentioned[pattern]


def scope_of(node: Any) -> LexicalScope:
    scope: LexicalScope = node.home.defines
    return scope


def defined_by(node: Any) -> LexicalScope:
    scope: LexicalScope = node.defines
    return scope


def owner_of(node: ast.AST) -> LexicalScope:
    """The function that this node is, decorates or lies in."""
    above = parent(node)
    if node in getattr(above, "decorator_list", ()):
        return defined_by(above)
    return defined_by(node) if isinstance(node, DEFINITIONS) else scope_of(node)


def spelled_out(decorator: ast.expr) -> ast.expr:
    """`task(retries=3)` for `@patient`, after `patient = task(retries=3)`."""
    return owner_of(decorator).aliases.get(decorator, decorator) if parent(decorator) else decorator


def inner_call(outer: ast.Call, position: int) -> ast.Call:
    """The call that `to_thread(function, *arguments)` will make. It stands under `function` in the tree."""
    function = outer.args[position]
    call = ast.copy_location(ast.Call(function, outer.args[position + 1 :], outer.keywords), outer)
    call.__dict__.update(parent=function, home=scope_of(outer).node)
    return call


def scopes_of(source: SourceFile) -> list[LexicalScope]:
    """The module's scope, then the others."""
    scopes = [LexicalScope(source.tree, source)]
    source.tree.__dict__["defines"] = scopes[0]
    node: Any
    for kind, node in link(source.tree, _RECORDED):
        scope = node.home.defines
        if kind in DEFINITIONS:
            node.defines = LexicalScope(node, source, scope)
            scopes.append(node.defines)
        _RECORDERS[kind](node, scope)
    return scopes


def _add(scope: LexicalScope, part: str, node: ast.AST) -> None:
    """Most scopes have none of most kinds of node, so a list is made only for the first."""
    if found := getattr(scope, part):
        found.append(node)
    else:
        setattr(scope, part, [node])


def _bind(scope: LexicalScope, name: str, binding: Binding) -> None:
    bindings = scope.shared_names.get(name, scope).bindings
    if name in bindings:
        bindings[name].append(binding)
    else:
        bindings[name] = [binding]


def _record_result(node: ast.Return | ast.Yield, scope: LexicalScope) -> None:
    if node.value:
        _add(scope, "results", node.value)


def _record_with(node: ast.With, scope: LexicalScope) -> None:
    if last_name(node.items[0].context_expr) == "suppress":
        _add(scope, "suppressions", node)


def _record_definition(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, scope: LexicalScope) -> None:
    _bind(scope, node.name, Binding("definition", node))
    if isinstance(node, FUNCTIONS):
        _record_parameters(node.args, defined_by(node))


def _record_import(node: ast.Import, scope: LexicalScope) -> None:
    for alias in node.names:
        top = alias.name.partition(".")[0]
        _bind(scope, alias.asname or top, Binding("import", node, name=alias.name if alias.asname else top))


def _record_import_from(node: ast.ImportFrom, scope: LexicalScope) -> None:
    origin = "." * node.level + (f"{node.module}." if node.module else "")
    for alias in node.names:
        _bind(scope, alias.asname or alias.name, Binding("import", node, name=origin + alias.name))


def _record_shared(node: ast.Global | ast.Nonlocal, scope: LexicalScope) -> None:
    home = scope.module if isinstance(node, ast.Global) else scope.outer
    if home:
        scope.shared_names = {**scope.shared_names, **dict.fromkeys(node.names, home)}


def _record_lambda(node: ast.Lambda, scope: LexicalScope) -> None:
    required = {each.arg for each in node.args.args[: len(node.args.args) - len(node.args.defaults)]}
    for name in find(node.body, ast.Name) if required else ():
        if name.id in required:
            _add(scope, "lambda_parameters", name)


def _record_handler(node: ast.ExceptHandler, scope: LexicalScope) -> None:
    if node.name:
        _bind(scope, node.name, Binding("unknown", node))


def _record_store(target: ast.Name | ast.Attribute | ast.Subscript, scope: LexicalScope) -> None:
    if not isinstance(target.ctx, ast.Store):
        return
    if isinstance(target, ast.Name):
        _bind(scope, target.id, binding_of(target))
        return
    _add(scope, "stores", target)
    if isinstance(target, ast.Attribute) and scope.owner and last_name(target.value) in ("self", "cls"):
        attributes = scope.owner.attributes = cast(dict[str, list[Binding]], scope.owner.attributes or {})
        attributes.setdefault(target.attr, []).append(binding_of(target))


_RECORDERS: dict[type, Callable[[Any, LexicalScope], None]] = {
    ast.Call: lambda node, scope: _add(scope, "calls", node),
    ast.If: lambda node, scope: _add(scope, "branches", node),
    **dict.fromkeys(LOOPS, lambda node, scope: _add(scope, "loops", node)),
    **dict.fromkeys((ast.Try, ast.TryStar), lambda node, scope: _add(scope, "tries", node)),
    **dict.fromkeys((ast.Name, ast.Attribute, ast.Subscript), _record_store),
    **dict.fromkeys((ast.Return, ast.Yield), _record_result),
    **dict.fromkeys(DEFINITIONS, _record_definition),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _record_shared),
    ast.With: _record_with,
    ast.Import: _record_import,
    ast.ImportFrom: _record_import_from,
    ast.Lambda: _record_lambda,
    ast.ExceptHandler: _record_handler,
}
_RECORDED = frozenset(_RECORDERS)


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


def _record_parameters(parameters: ast.arguments, function: LexicalScope) -> None:
    positional = [*parameters.posonlyargs, *parameters.args]
    defaults: dict[ast.arg, ast.expr | None] = defaultdict(lambda: None)
    defaults.update(zip(reversed(positional), reversed(parameters.defaults), strict=False))
    defaults.update(zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True))
    for each in (*positional, *parameters.kwonlyargs):
        _bind(function, each.arg, Binding("parameter", each, defaults[each], each.annotation, each.arg))
    for rest in filter(None, (parameters.vararg, parameters.kwarg)):
        _bind(function, rest.arg, Binding("unknown", rest))
