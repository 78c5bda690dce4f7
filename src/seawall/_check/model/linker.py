"""Links each call to what it calls: one of the project's functions, or a library's. It builds on `Resolver`."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import cast

from seawall._check.model.imports import Imports
from seawall._check.model.resolver import Resolver
from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import dotted, last_name, receiver


class Linker(Resolver):
    def __init__(self, scopes: list[LexicalScope], imports: Imports) -> None:
        super().__init__(scopes, imports)
        calls = [call for scope in scopes for call in scope.calls]
        self.named: dict[str, list[ast.Call]] = defaultdict(list)
        """Every call, by the last name of what it calls."""
        for call in calls:
            self.named[last_name(call)].append(call)
        self.targets: dict[ast.Call, list[LexicalScope]] = {}
        for _ in range(2):  # The second round knows the callers, and so what the parameters hold.
            self._values.clear()
            self._lineages.clear()
            self._link(calls)
        for scope in (each for each in scopes if each.is_function and each.decorators):
            if aliases := {each: made for each in scope.decorators if (made := self._made_by(each))}:
                scope.aliases = aliases
        self.library_calls = {
            call: found for call in calls if (found := self.foreign(call.func)) and any("." in v.path for v in found)
        }
        """The calls of something that was imported from outside the project, and what each may be calling."""

    def calls_named(self, *names: str) -> Iterator[ast.Call]:
        return (call for name in names for call in self.named.get(name, ()))

    def _link(self, calls: list[ast.Call]) -> None:
        self.targets = {call: found for call in calls if (found := self.functions(call.func) or self._by_name(call))}
        self.callers = {}
        for call, functions in self.targets.items():
            for function in functions:
                self.callers.setdefault(function, []).append(call)

    def _made_by(self, decorator: ast.expr) -> ast.Call | None:
        """The call of a library's that gave a variable its decorator."""
        values = () if isinstance(decorator, ast.Call) else self.foreign(decorator)
        return next((each.calls[-1] for each in values if each.calls and each.path.endswith("()")), None)

    def callbacks(self, expression: ast.expr | None) -> list[LexicalScope]:
        """As `functions`, and also the function that a lambda only calls."""
        bodies = (v.body for v in self.values(expression) if isinstance(v, ast.Lambda)) if expression else ()
        return [
            *self.functions(expression),
            *(f for body in bodies for f in self.targets.get(cast(ast.Call, body), ())),
        ]

    def modules_imported_by(self, module: LexicalScope) -> set[LexicalScope]:
        found = set()
        for binding in (each for bound in module.bindings.values() for each in bound if each.kind == "import"):
            if located := self._imports.locate(binding.name, module.source.path):
                places = accumulate(located[1], os.path.join, initial=located[0])
                found.update([self._imports.modules[each] for each in places if each in self._imports.modules][-1:])
        return found

    def _by_name(self, call: ast.Call) -> list[LexicalScope]:
        """An unknown object's method, where the name is distinctive and one class alone has it."""
        name, target = last_name(call), receiver(call)
        methods = self.methods.get(name, [])
        if len(methods) != 1 or "_" not in name.strip("_") or target is None:
            return []
        is_ours = self.is_unknown(target) or (self.may_be_ours(target) and is_new_method(methods[0], call))
        return methods if is_ours else []


def is_new_method(method: LexicalScope, call: ast.Call) -> bool:
    """Whether it fits the call, and extends no inherited method. That could be a framework's, on any of its objects."""
    return method.accepts(call) and not any(dotted(each) == f"super.{method.name}" for each in method.calls)
