"""Follows a name to what it holds: through imports, variables, `self`, `with`, factories, parameters and callers."""

import ast
import builtins
import os
import re
from collections import defaultdict

from seawall._check.model import orm
from seawall._check.model.imports import Imports
from seawall._check.model.libraries import import_names
from seawall._check.model.scopes import Binding, LexicalScope, binding_of, defined_by, scope_of
from seawall._check.model.syntax import (
    FUNCTIONS,
    LOOPS,
    argument,
    enclosing,
    find,
    is_constant,
    last_name,
    parent,
    receiver,
)
from seawall._check.model.values import (
    MOST_VALUES,
    NOTHING_KNOWN,
    UNKNOWN,
    Foreign,
    Instance,
    Package,
    Rows,
    Value,
    Values,
    union,
)
from seawall._check.model.variables import bindings_of, only_binding_of, slot_of

_MOST_STEPS = 40
_MOST_NAMESAKES = 40
_SEQUENCES = (ast.List, ast.Tuple, ast.Set)
_PROXIES = ("LocalProxy", "SimpleLazyObject", "Proxy", "PromiseProxy")
_LOOK_UPS = (
    "get_object_or_404",
    "aget_object_or_404",
    "find_service",
    "getUtility",
    "queryUtility",
    "resolve",
    "inject",
)
"""Functions that are given a class and find an object of it."""
_FRAMEWORKS = re.compile(
    r"(django|rest_framework|flask(_login|_sqlalchemy)?|werkzeug|pyramid|sqlalchemy|sqlmodel|importlib|pkgutil"
    r"|stevedore)\.|(next|list|sorted)\("
)
_OWN_OBJECT = re.compile(r"[\w.]+(\.[A-Z]\w*\(\))?")
"""The path of a library's module or class, or of an object that is made from that class."""
_WRAPPING_TYPES = ("Optional", "Annotated", "Union", "Final", "ClassVar", "Iterator", "AsyncIterator", "Generator")


class Resolver:
    def __init__(self, scopes: list[LexicalScope], imports: Imports) -> None:
        self._imports = imports
        self._values: dict[object, Values] = {}
        self._steps = 0
        self._lineages: dict[LexicalScope, list[LexicalScope | Foreign]] = {}
        self.methods: dict[str, list[LexicalScope]] = defaultdict(list)
        self._classes: dict[str, list[LexicalScope]] = defaultdict(list)
        self._app_state: dict[str, list[Binding]] = defaultdict(list)
        self._settings = [s for s in scopes if not s.outer and "settings" in "/".join(s.source.path.parts[-2:])][:20]
        self.callers: dict[LexicalScope, list[ast.Call]] = {}
        """The calls of each function, which tell what its parameters hold. `Linker` fills it in."""
        for scope in scopes:
            if scope.owner and scope.is_function:
                self.methods[scope.name].append(scope)
            elif scope.is_class and "migrations" not in scope.source.path.parts:
                self._classes[scope.name].append(scope)
            for store in scope.stores:
                if slot := slot_of(store):
                    self._app_state[slot].append(binding_of(store))

    def functions(self, expression: ast.expr | None) -> list[LexicalScope]:
        """The project's functions that run when this is called."""
        found: list[Value] = []
        for value in self.values(expression) if expression else ():
            if isinstance(value, LexicalScope):
                found += self.member(Instance(value), "__init__") if value.is_class else [value]
        return [value for value in found if isinstance(value, LexicalScope) and value.is_function] if found else []

    def is_unknown(self, expression: ast.expr) -> bool:
        """Whether nothing is known of it, except that it may be None."""
        values = self.values(expression)
        return UNKNOWN in values and all(value is UNKNOWN or is_constant(value, None) for value in values)

    def may_be_ours(self, expression: ast.expr) -> bool:
        """Whether it may be an object of any of the project's classes: it is unknown, or a framework hands it out."""
        values = [value for value in self.values(expression) if not is_constant(value, None)]
        return bool(values) and all(value is UNKNOWN or _is_handed_out(value) for value in values)

    def foreign(self, expression: ast.expr | None) -> list[Foreign]:
        return [value for value in self.values(expression) if isinstance(value, Foreign)] if expression else []

    def path(self, expression: ast.expr | None) -> str:
        return next((value.path for value in self.foreign(expression)), "")

    def values(self, subject: ast.expr | Binding) -> Values:
        if (known := self._values.get(subject)) is not None:
            return known
        if isinstance(subject, ast.Constant):
            return (subject,)
        if isinstance(subject, ast.Name) and (only := only_binding_of(subject)):
            return self.values(only)  # Most names have one, and an entry for each of their uses would be large.
        if self._steps > _MOST_STEPS:
            return (UNKNOWN,)
        self._values[subject] = (UNKNOWN,)  # What a cycle sees.
        self._steps += 1
        found = self._values[subject] = self._bound(subject) if isinstance(subject, Binding) else self._of(subject)
        self._steps -= 1
        return found

    def _of(self, node: ast.expr) -> Values:
        match node:
            case ast.Name():
                if node in scope_of(node).lambda_parameters:
                    return NOTHING_KNOWN
                bindings = self.bindings(node)
                if len(bindings) == 1:
                    return self.values(bindings[0])
                return union(map(self.values, bindings)) if bindings else self._unbound(node.id, scope_of(node).module)
            case ast.Attribute() | ast.Subscript() if self._app_state and (slot := slot_of(node)) in self._app_state:
                return union(map(self.values, self._app_state[slot][:MOST_VALUES]))
            case ast.Attribute(value=owner, attr=name):
                if (owners := self.values(owner)) == NOTHING_KNOWN:
                    return self._only_property(name)
                return union([self.member(value, name) for value in owners])
            case ast.Call():
                return self._special(node) or self._result(node)
            case ast.Await(value=inner) | ast.NamedExpr(value=inner):
                return self.values(inner)
            case ast.BinOp(left=left, op=ast.BitOr(), right=right):  # A LangChain pipeline does what its steps do.
                steps = (each for side in (left, right) for each in self.foreign(side))
                return tuple(each for each in steps if each.path.startswith("langchain"))[:MOST_VALUES] or (node,)
            case ast.IfExp(body=one, orelse=other):
                return union(map(self.values, (one, other)))
            case ast.BoolOp(values=[*earlier, last]):
                truthy = (v for each in earlier for v in self.values(each) if not is_constant(v, None))
                return union([truthy, self.values(last)])
            case ast.Subscript(value=owner, slice=key):
                return union(self._item(value, key) for value in self.values(owner))
        return (node,)

    bindings = staticmethod(bindings_of)

    def _result(self, call: ast.Call) -> Values:
        found = union([self._called(value, call) for value in self.values(call.func)])
        if (target := receiver(call)) is None or any(isinstance(value, (Instance, Rows)) for value in found):
            return found
        name, owners = last_name(call), self.values(target)
        if queries := [each for each in owners if isinstance(each, Rows)]:
            is_own = bool(self.functions(call.func))  # A manager's own method most often narrows the query.
            return union([(each, UNKNOWN) if is_own else orm.result_of(each, name) for each in queries])
        if name == "get" and call.args and any(isinstance(each, ast.Dict) for each in owners):
            return union([found, *(self._registered(each) for each in owners if isinstance(each, ast.Dict))])
        return found

    def _registered(self, registry: ast.Dict) -> Values:
        """The project's functions, classes and objects in a table, for a key that is known only at run time."""
        entries = (value for each in registry.values[:MOST_VALUES] for value in self.values(each))
        return union([(each for each in entries if isinstance(each, (LexicalScope, Instance))), NOTHING_KNOWN])

    def _models(self, given: ast.expr) -> list[LexicalScope]:
        """The class that an ORM is given, itself or by name. A serializer or a type may share a model's name."""
        if found := [each for each in self.values(given) if isinstance(each, LexicalScope) and each.is_class]:
            return found
        named = self._classes.get(orm.model_name(given), [])
        named = [each for each in named if "models" in "/".join(each.source.path.parts[-3:])] or named
        return named if len(named) == 1 else []

    def _of_manager(self, model: LexicalScope, name: str) -> Values:
        """A method that the model's own managers or query sets have. Any other is the ORM's."""
        if name not in self.methods:
            return NOTHING_KNOWN
        classes = (each for each in self.lineage(model) if isinstance(each, LexicalScope))
        bound = (b for each in classes for key in filter(orm.is_manager, each.bindings) for b in each.bindings[key])
        named = find([each.value for each in bound if each.value], (ast.Name, ast.Attribute))
        managers = (v for each in named for v in self.values(each) if isinstance(v, LexicalScope) and v.is_class)
        found = (value for each in managers for value in self._of_instance(Instance(each), name))
        return union([(each for each in found if isinstance(each, LexicalScope))])

    def _only_property(self, name: str) -> Values:
        """An unknown object's attribute, where the name is distinctive and one class alone has it as a property."""
        methods = self.methods.get(name, ())
        if len(methods) == 1 and "_" in name.strip("_") and methods[0].decorated("property", "cached_property"):
            return union([(each for each in self.returned(methods[0]) if _was_seen_made(each)), NOTHING_KNOWN])
        return NOTHING_KNOWN

    def _unbound(self, name: str, module: LexicalScope) -> Values:
        for star in module.bindings.get("*", []):
            if (key := (module, name, star)) not in self._values and self._steps <= _MOST_STEPS:
                self._values[key] = (UNKNOWN,)
                self._steps += 1
                self._values[key] = self._imported(star.name[:-1] + name, module)
                self._steps -= 1
            found = self._values.get(key, (UNKNOWN,))
            ours = self._imports.locate(star.name, module.source.path)
            if found != (UNKNOWN,) and (ours or not hasattr(builtins, name)):
                return found
        return (Foreign(name),) if hasattr(builtins, name) else (UNKNOWN,)

    def _bound(self, binding: Binding) -> Values:
        if binding.kind == "definition":
            return (defined_by(binding.at),)
        if binding.kind == "import":
            return self._imported(binding.name, scope_of(binding.at))
        if binding.kind == "parameter":
            return self._or_declared(self._passed(binding), binding.annotation)
        found = self.values(binding.value) if binding.value else (UNKNOWN,)
        if binding.kind == "item":
            return union(self._item(value, None) for value in found)
        return self._or_declared(found, binding.annotation)

    def _imported(self, name: str, importer: LexicalScope) -> Values:
        located = self._imports.locate(name, importer.source.path)
        if located is None:
            return (Foreign(name),)
        found: Values = (Package(located[0]),)
        for position, step in enumerate(located[1], 1):
            inner = os.path.join(found[0].location, step) if isinstance(found[0], Package) else ""
            is_module = position < len(located[1]) and self._imports.exists(inner)
            found = (Package(inner),) if is_module else union(self.member(value, step) for value in found)
        return found

    def function_of(self, parameter: Binding) -> LexicalScope:
        return defined_by(parent(parent(parameter.at) or parameter.at) or parameter.at)

    def given(self, parameter: Binding, call: ast.Call) -> ast.expr | None:
        names = self.function_of(parameter).positional
        return argument(call, parameter.name, names.index(parameter.name) if parameter.name in names else None)

    def _passed(self, parameter: Binding) -> Values:
        function = self.function_of(parameter)
        if function.owner and parameter.name in ("self", "cls"):
            return (Instance(function.owner) if parameter.name == "self" else function.owner,)
        calls = self.callers.get(function, [])
        given = [self.given(parameter, call) or parameter.value for call in calls[: 2 * MOST_VALUES]]
        open_ended = not calls or len(calls) > len(given) or any(k.arg is None for c in calls for k in c.keywords)
        found = [self.values(each) if each else (UNKNOWN,) for each in given or [parameter.value]]
        return union([*found, [UNKNOWN] * open_ended])

    def _or_declared(self, found: Values, annotation: ast.expr | None) -> Values:
        if annotation is None or any(map(_was_seen_made, found)):
            declared = self._instances(annotation) if annotation and last_name(annotation)[:1].isupper() else ()
            roots = {v.path.partition(".")[0] for v in found if isinstance(v, Foreign)}
            return union([found, (v for v in declared if isinstance(v, Foreign) and v.path.split(".")[0] not in roots)])
        return union([self._instances(annotation), found])

    def _instances(self, annotation: ast.expr) -> Values:
        match annotation:
            case ast.BinOp(left=left, right=right):
                return (*self._instances(left), *self._instances(right))[:MOST_VALUES]
            case ast.Subscript(value=generic, slice=inner) if last_name(generic) in _WRAPPING_TYPES:
                parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
                provided = [v for part in parts if isinstance(part, ast.Call) for v in self._special(part) or ()]
                return self._or_declared(tuple(provided), parts[0]) if parts else ()
            case ast.Subscript(value=generic):
                return self._instances(generic)
            case ast.Constant(value=str(text)) if text.replace(".", "").isidentifier():
                first, *rest = text.split(".")
                types = self._global(scope_of(annotation).module, first)
                for step in rest:
                    types = union(self.member(value, step) for value in types)
            case ast.Name() if (alias := self.bindings(annotation)) and isinstance(alias[0].value, ast.Subscript):
                key = (alias[0], "alias")
                if key not in self._values:
                    self._values[key] = ()
                    self._values[key] = self._instances(alias[0].value)
                return self._values[key]
            case _:
                types = self.values(annotation)
        classes = [Instance(v) for v in types if isinstance(v, LexicalScope) and v.is_class]
        libraries = [v for v in types if isinstance(v, Foreign) and "." in v.path and not v.path.startswith("typing")]
        return (*classes, *(value.then("()") for value in libraries))

    def _global(self, module: LexicalScope, name: str) -> Values:
        if name in module.bindings:
            return union(map(self.values, module.bindings[name][-MOST_VALUES:]))
        return self._unbound(name, module) if "*" in module.bindings else (UNKNOWN,)

    def member(self, owner: Value, name: str) -> Values:
        if isinstance(owner, Foreign):
            if owner.path == "django.conf.settings":
                return union(self._global(module, name) for module in self._settings if name in module.bindings)
            return (owner.then(f".{name}"),)
        if isinstance(owner, Package):
            module, location = self._imports.modules.get(owner.location), os.path.join(owner.location, name)
            found = self._global(module, name) if module else (UNKNOWN,)
            if found == (UNKNOWN,) and self._imports.exists(location):
                return (Package(location),)
            return (Foreign(name),) if name.endswith("_pb2_grpc") else found
        if isinstance(owner, LexicalScope) and owner.is_class:
            found = self._of_instance(Instance(owner), name)
            is_query = orm.is_manager(name) and all(isinstance(each, (Foreign, Instance)) for each in found)
            return (Rows(owner),) if is_query else found
        if isinstance(owner, Rows):
            return self._of_manager(owner.model, name)
        return self._of_instance(owner, name) if isinstance(owner, Instance) else (UNKNOWN,)

    def lineage(self, cls: LexicalScope) -> list[LexicalScope | Foreign]:
        """The class, then those from which it inherits."""
        if cls not in self._lineages:
            line = self._lineages[cls] = [cls]
            for each in line:
                if isinstance(each, LexicalScope) and isinstance(each.node, ast.ClassDef) and len(line) < 30:
                    bases = (value for base in each.node.bases for value in self.values(base))
                    line += [base for base in bases if isinstance(base, (LexicalScope, Foreign)) and base not in line]
        return self._lineages[cls]

    def _of_instance(self, instance: Instance, name: str) -> Values:
        inherited: list[Value] = []
        for cls in self.lineage(instance.of)[instance.inherited_only :]:
            if isinstance(cls, Foreign):
                if "." in cls.path and not cls.path.startswith(("typing", "abc.")):
                    base = Foreign(cls.path, subclass=instance.of).then("()", instance.call)
                    inherited += self.member(base, name)
            elif bindings := [*cls.attributes.get(name, [])[:MOST_VALUES], *cls.bindings.get(name, [])[-2:]]:
                found = union(self._read(value) for binding in bindings for value in self.values(binding))
                field = argument(instance.call, name) if instance.call and "__init__" not in cls.bindings else None
                return self.values(field) if field else found
        if any(isinstance(cls, Foreign) and cls.path.startswith("zope.interface") for cls in self.lineage(instance.of)):
            namesakes = self.methods.get(name, [])[:_MOST_NAMESAKES]  # Callers also use what the interface leaves out.
            return union([(each for each in namesakes if each.owner and self._implements(each.owner, instance.of))])
        return union([inherited])

    def _read(self, value: Value) -> Values:
        if isinstance(value, Foreign) and (related := orm.related_model(value)):
            return tuple(orm.across(value, each) for each in self._models(related)) or NOTHING_KNOWN
        if not isinstance(value, LexicalScope) or not value.owner:
            return (value,)
        if value.decorated("property", "cached_property"):
            return self.returned(value)
        if _is_abstract(value) and len(namesakes := self.methods[value.name]) <= _MOST_NAMESAKES:
            is_protocol = any(last_name(base) == "Protocol" for base in getattr(value.owner.node, "bases", ()))
            return tuple(
                each
                for each in namesakes
                if (is_protocol and each.positional == value.positional)
                or (each.owner and self._implements(each.owner, value.owner))
            )
        return (value,)

    def _implements(self, cls: LexicalScope, interface: LexicalScope) -> bool:
        classes = [each for each in self.lineage(cls) if isinstance(each, LexicalScope)]
        claims = (
            d for each in classes for d in each.decorators if isinstance(d, ast.Call) and last_name(d) == "implementer"
        )
        return interface in classes or any(interface in self.values(given) for claim in claims for given in claim.args)

    def returned(self, function: LexicalScope) -> Values:
        annotation = function.node.returns if isinstance(function.node, FUNCTIONS) else None
        results = (_as_returned(each, function) for each in function.results[:MOST_VALUES])
        return self._or_declared(union(map(self.values, results)), annotation)

    def _called(self, callee: Value, call: ast.Call | None) -> Values:
        if isinstance(callee, ast.Lambda):
            return self.values(callee.body)
        if isinstance(callee, Foreign):
            return (callee.then("()", call),)
        if isinstance(callee, LexicalScope):
            return (Instance(callee, call),) if callee.is_class else self.returned(callee)
        return (UNKNOWN,)

    def _special(self, call: ast.Call) -> Values | None:
        """Calls that hand on one of their arguments."""
        match last_name(call), call.args:
            case "super", _ if owner := scope_of(call).owner:
                return (Instance(owner, inherited_only=True),)
            case "get_app_config", [_] if self.path(call.func).startswith("django."):
                return NOTHING_KNOWN  # It is an object of the project's, and none of Django's.
            case "get_model", [*_, name] if self.path(call.func).startswith("django."):
                return tuple(self._models(name)) or NOTHING_KNOWN
            case "getattr", [target, name, *_]:
                return union(self._looked_up(owner, key) for owner in self.values(target) for key in self.values(name))
            case ("cast", [_, inner]) | ("enter_context" | "enter_async_context" | "closing", [inner]):
                return self.values(inner)
            case "sync_to_async" | "database_sync_to_async" | "async_to_sync" | "asyncify", [inner]:
                return self.values(inner)
            case "partial", [inner, *_]:
                found = self.values(inner)
                return tuple(v.then("", call) if isinstance(v, Foreign) else v for v in found)
            case "protect", [engine, _] if self.path(call.func) == "seawall.sqlalchemy.protect":
                return self.values(engine)
            case "field" | "Field", [] if factory := argument(call, "default_factory"):
                if isinstance(factory, ast.Lambda):
                    return self.values(factory.body)
                return union(self._called(value, call) for value in self.values(factory))
            case "delay" | "apply_async", _ if self.functions(receiver(call)):
                return (Foreign("celery.result.AsyncResult()", (call,)),)
            case name, [ast.Name() | ast.Attribute() as wanted, *_] if name in _LOOK_UPS and not self.functions(
                call.func
            ):
                classes = (value for value in self.values(wanted) if isinstance(value, LexicalScope) and value.is_class)
                return tuple(map(Instance, classes))
            case name, [provider, *_] if name == "Depends" or (name in _PROXIES and self.foreign(call.func)):
                return union(self._called(value, None) for value in self.values(provider))
        return None

    def _looked_up(self, owner: Value, name: Value) -> Values:
        """What `getattr` finds. For a name such as `f"on_{event}"`, that is any method which starts so."""
        if isinstance(name, ast.Constant):
            return self.member(owner, str(name.value))
        if isinstance(owner, Instance) and (prefix := _fixed_start(name)):
            classes = (each for each in self.lineage(owner.of) if isinstance(each, LexicalScope))
            names = dict.fromkeys(key for each in classes for key in each.bindings if key.startswith(prefix))
            return union([*(self.member(owner, each) for each in names), NOTHING_KNOWN])
        return self.member(owner, "_")

    def _item(self, owner: Value, key: ast.expr | None) -> Values:
        if isinstance(owner, ast.Dict) and isinstance(key, ast.Constant):
            pairs = zip(owner.keys, owner.values, strict=True)
            return union(self.values(v) for k, v in pairs if isinstance(k, ast.Constant) and k.value == key.value)
        if isinstance(owner, ast.Dict) and key:
            return self._registered(owner)
        if isinstance(owner, Rows):
            return (owner if isinstance(key, ast.Slice) else Instance(owner.model),)
        if isinstance(owner, ast.Yield) and owner.value:
            return self.values(owner.value)
        if isinstance(owner, _SEQUENCES):
            return union(map(self.values, owner.elts[: MOST_VALUES + 1]))
        if isinstance(owner, Foreign):
            is_generic_class = re.search(r"\.[A-Z][a-z]\w*$", owner.path)
            return (owner if is_generic_class else owner.then("[]"),)
        return (owner,) if isinstance(owner, LexicalScope) and owner.is_class else (UNKNOWN,)


def _as_returned(result: ast.expr, function: LexicalScope) -> ast.expr:
    """A `yield` in a loop stands for the series of its values. Any other is most often a context manager's."""
    above = parent(result)
    return above if isinstance(above, ast.Yield) and enclosing(above, LOOPS) and not function.decorators else result


def _fixed_start(text: Value) -> str:
    match text:
        case ast.JoinedStr(values=[ast.Constant(str(first)), *_]) | ast.BinOp(left=ast.Constant(str(first))):
            return first.partition("%")[0] if first.strip("_") else ""
    return ""


def _is_abstract(method: LexicalScope) -> bool:
    """Whether it only holds a place for its subclasses' methods."""
    match method.node.body[-2:]:
        case [*remark, ast.Raise(exc=error)] if last_name(error) == "NotImplementedError":
            return all(isinstance(each, ast.Expr) for each in remark)
        case [ast.Expr(value=ast.Constant())] | [ast.Expr(value=ast.Constant()), ast.Expr(value=ast.Constant())]:
            return True
    return method.decorated("abstractmethod")


def _is_handed_out(value: Value) -> bool:
    """As `request.user` and `import_string(name)()` are, and what a library's base class keeps for its subclass."""
    if not isinstance(value, Foreign):
        return False
    if _OWN_OBJECT.fullmatch(value.path):
        return value.path.endswith((".current_user", ".request.user"))
    is_inherited = value.subclass is not None and value.path.partition(".")[0] not in import_names()
    return is_inherited or _FRAMEWORKS.match(value.path) is not None


def _was_seen_made(value: Value) -> bool:
    """Such a value tells more than an annotation does. What a context variable holds tells nothing."""
    if isinstance(value, Foreign):
        return bool(value.calls) and not value.path.startswith("contextvars.")
    return isinstance(value, Instance)
