"""Which of the project's functions a call may run, also by way of an interface, an executor or a signal."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from seawall._check.model.intent import is_stand_in
from seawall._check.model.libraries import is_one_of, unlisted_library
from seawall._check.model.linker import is_new_method
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import argument, dotted, enclosing, is_discarded, last_name, parent, receiver
from seawall._check.model.values import Foreign, Instance

RUNNERS = {
    **dict.fromkeys(["to_thread", "run_in_threadpool", "run_sync", "submit", "spawn", "call", "acall"], 0),
    "run_in_executor": 1,
}
"""Functions that call one of their arguments with the rest, and that argument's position."""

_MAPS = ("map", "imap", "imap_unordered", "starmap", "apply")
_TO_THREAD = ("sync_to_async", "database_sync_to_async", "asyncify")
_SENDS = ("send", "send_robust", "asend", "asend_robust", "send_async")
_MOST_IMPLEMENTATIONS, _MOST_NAMESAKES = 16, 30
_TELLING_ARGUMENTS = 3
_SHORTEST_ROLE = 4
_ANY_ROLE = ("client", "request", "response", "session", "service", "manager", "data", "file", "form", "list", "path")


class CallGraph:
    def __init__(self, scopes: list[LexicalScope], reader: Reader) -> None:
        self._reader = reader
        self.runs: dict[ast.Call, list[LexicalScope]] = dict(reader.targets)
        """What has run by the time that the call's result is there."""
        self.threaded: set[ast.Call] = set()
        """The calls that run their function on another thread."""
        self.detached: dict[ast.Call, list[LexicalScope]] = {}
        """What is started on another thread and not waited for."""
        self.wrapped_by: dict[LexicalScope, list[tuple[ast.expr, LexicalScope]]] = defaultdict(list)
        """For each inner function of a decorator, each use of the decorator and the function under it."""
        self._add_implementations()
        self._add_overrides(scopes)
        self._add_threads()
        self._add_signals(scopes)
        self._add_decorators(scopes)
        self.callers: dict[LexicalScope, list[ast.Call]] = {}
        for call, functions in self.runs.items():
            for function in functions:
                self.callers.setdefault(function, []).append(call)

    def _add_implementations(self) -> None:
        """A method of an object that a registry or container hands out may be that of any class which fits."""
        for name, methods in self._reader.methods.items():
            if len(methods) > _MOST_NAMESAKES or name.startswith("__"):
                continue
            for call in self._reader.named.get(name, ()):
                fitting = [] if call in self.runs else self._implementations(call, methods)
                if 0 < len(fitting) <= _MOST_IMPLEMENTATIONS:
                    self.runs[call] = _real(fitting)

    def _add_overrides(self, scopes: list[LexicalScope]) -> None:
        """Where only an object's base class is known, as for `self` or a parameter, the method may be a subclass's."""
        overrides: dict[str, dict[object, list[LexicalScope]]] = defaultdict(lambda: defaultdict(list))
        for method in (each for each in scopes if each.is_function and not each.name.startswith("__")):
            for base in self._reader.lineage(method.owner)[1:] if method.owner else ():
                if isinstance(base, LexicalScope):
                    overrides[method.name][base].append(method)
        for call in self._reader.calls_named(*overrides):
            target, by_base = receiver(call), overrides[last_name(call)]
            for value in self._reader.values(target) if target else ():
                is_declared = isinstance(value, Instance) and not value.call and not value.inherited_only
                found = by_base.get(value.of, []) if isinstance(value, Instance) and is_declared else []
                if 0 < len(found) <= _MOST_IMPLEMENTATIONS:
                    self.runs[call] = list(dict.fromkeys([*self.runs.get(call, ()), *_real(found)]))

    def _implementations(self, call: ast.Call, methods: list[LexicalScope]) -> list[LexicalScope]:
        target = receiver(call)
        if target is None:
            return []
        if not self._reader.may_be_ours(target):
            return [each for each in methods if _spells_out(call, each)] if self._is_handed_out(target) else []
        if named := [each for each in methods if self._has_role(each, last_name(target)) and each.accepts(call)]:
            return named
        is_distinctive = "_" in last_name(call).strip("_")
        if not is_distinctive and len(call.args) <= _TELLING_ARGUMENTS:
            return []
        methods = [method for method in methods if method.accepts(call)]
        if not self._reader.is_unknown(target) and not all(is_new_method(each, call) for each in methods):
            return []
        is_one_interface = len({tuple(method.positional) for method in methods}) == 1
        if is_distinctive:
            has_arguments = bool(call.args or call.keywords)
            return methods if (is_one_interface and has_arguments) or self._are_related(methods) else []
        is_telling = is_one_interface and len(methods[0].positional) > _TELLING_ARGUMENTS
        return methods if is_telling else []

    def _has_role(self, method: LexicalScope, variable: str) -> bool:
        """Whether a variable is named after the method's class, as `gateway` is after `CardGateway`."""
        role = variable.replace("_", "").lower()
        if len(role) < _SHORTEST_ROLE or role in _ANY_ROLE:
            return False
        return any(each.name.lower().endswith(role) for each in self._classes_of(method))

    def _are_related(self, methods: list[LexicalScope]) -> bool:
        """Whether their classes have a base in common that is there for them, as that of some backends is."""
        shared = set.intersection(*(set(self._classes_of(each)) for each in methods)) if methods else set()
        return any(methods[0].name in each.bindings for each in shared)

    def _classes_of(self, method: LexicalScope) -> list[LexicalScope]:
        classes = self._reader.lineage(method.owner) if method.owner else []
        return [each for each in classes if isinstance(each, LexicalScope)]

    def _is_handed_out(self, target: ast.expr) -> bool:
        """Whether it comes from an unlisted library's method, which may hand back an object of the project's."""
        return all(
            isinstance(value, Foreign) and value.path.count("()") > 1 and unlisted_library(value.path.partition(".")[0])
            for value in self._reader.values(target)
        )

    def _add_threads(self) -> None:
        reader = self._reader
        for call in reader.calls_named(*RUNNERS, *_MAPS):
            position = RUNNERS.get(last_name(call), 0)
            is_pool = re.search("pool|executor", f"{reader.path(call.func)} {dotted(call.func)}".lower())
            is_builtin = reader.path(call.func) == "map"
            if call in reader.targets or len(call.args) <= position:
                continue
            if last_name(call) in _MAPS and not (is_pool or is_builtin):
                continue
            if not is_builtin:
                self.threaded.add(call)
            if functions := reader.callbacks(call.args[position]):
                is_left = is_discarded(call) and last_name(call) in ("submit", "spawn", "run_in_executor")
                (self.detached if is_left else self.runs)[call] = functions
        for call in reader.calls_named(*_TO_THREAD):
            if isinstance(outer := parent(call), ast.Call) and outer.func is call:
                self.threaded.add(outer)
        for call in reader.calls_named("Thread", "Timer"):
            if is_one_of("threads", reader.path(call.func)):
                self.detached[call] = reader.callbacks(argument(call, "target", 1) or argument(call, "function"))

    def _add_signals(self, scopes: list[LexicalScope]) -> None:
        receivers: dict[ast.Call, list[LexicalScope]] = defaultdict(list)
        for signal, function in subscriptions(scopes, self._reader):
            for made in self._signals(signal):
                receivers[made].append(function)
        for call in self._reader.calls_named(*_SENDS) if receivers else ():
            if found := [function for made in self._signals(receiver(call)) for function in receivers[made]]:
                self.runs[call] = found

    def _signals(self, expression: ast.expr | None) -> list[ast.Call]:
        made = (value for value in self._reader.foreign(expression) if value.calls)
        return [value.calls[-1] for value in made if value.path.lower().endswith("signal()")]

    def _add_decorators(self, scopes: list[LexicalScope]) -> None:
        inner: dict[LexicalScope | None, list[LexicalScope]] = defaultdict(list)
        for scope in scopes:
            if scope.is_function and scope.outer and scope.outer.is_function:
                inner[scope.outer].append(scope)
        for function in (scope for scope in scopes if scope.is_function):
            for use in function.decorators:
                layer = self._reader.functions(use.func if isinstance(use, ast.Call) else use)
                while layer := [each for outer in layer for each in inner.get(outer, ())]:
                    for wrapper in layer:
                        self.wrapped_by[wrapper].append((use, function))
                        if self._replaces(wrapper, function):
                            self._add_wrapper(wrapper, function)

    def _replaces(self, wrapper: LexicalScope, function: LexicalScope) -> bool:
        """Whether a decorator returns this in the function's place. It may hold a sync and an async wrapper."""
        if wrapper.outer is None or type(wrapper.node) is not type(function.node):
            return False
        is_factory = any(
            isinstance(each, LexicalScope) and each.outer is wrapper for each in self._reader.returned(wrapper)
        )
        return not is_factory and wrapper in self._reader.returned(wrapper.outer)

    def _add_wrapper(self, wrapper: LexicalScope, function: LexicalScope) -> None:
        """A call of a decorated function also runs what its decorator does around it."""
        for call in self._reader.callers.get(function, ()):
            if wrapper not in self.runs[call]:
                self.runs[call] = [*self.runs[call], wrapper]

    def below(self, calls: list[ast.Call], most: int) -> list[LexicalScope]:
        """The functions to which these calls lead, nearest first."""
        found = {function: None for call in calls for function in self.runs.get(call, ())}
        order = list(found)
        for function in order:
            if len(order) >= most:
                break
            new = [each for call in function.calls for each in self.runs.get(call, ()) if each not in found]
            order += dict.fromkeys(new)
            found.update(dict.fromkeys(new))
        return order[:most]

    def is_in_place(self, call: ast.Call) -> bool:
        """Whether it runs on its function's own thread, as far as can be seen."""
        return call not in self.threaded and not enclosing(call, ast.Lambda)


def _real(methods: list[LexicalScope]) -> list[LexicalScope]:
    """Without those of the classes that stand in for a service during development."""
    return [each for each in methods if not is_stand_in(each)] or methods


def _spells_out(call: ast.Call, method: LexicalScope) -> bool:
    """Whether the call names so many of the method's parameters that a namesake is unlikely."""
    named = [each for each in call.keywords if each.arg in method.bindings]
    return len(named) >= _TELLING_ARGUMENTS and method.accepts(call)


def subscriptions(scopes: list[LexicalScope], reader: Reader) -> Iterator[tuple[ast.expr, LexicalScope]]:
    """Each signal that has a function connected to it, and that function."""
    for scope in scopes:
        for decorator in scope.decorators:
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            if isinstance(callee, ast.Attribute) and callee.attr in ("connect", "connect_via"):
                yield callee.value, scope
            elif isinstance(decorator, ast.Call) and last_name(decorator) == "receiver" and decorator.args:
                yield from ((signal, scope) for signal in reader.elements(decorator.args[0]))
    for call in reader.calls_named("connect"):
        if signal := receiver(call):
            yield from ((signal, function) for function in reader.callbacks(argument(call, "receiver", 0)))


def bases_of(cls: LexicalScope, reader: Reader) -> list[str]:
    """The full names of the libraries' classes from which this one inherits."""
    return [base.path for base in reader.lineage(cls) if isinstance(base, Foreign)]


def thread_targets(thread: ast.expr | None, graph: CallGraph, reader: Reader) -> list[LexicalScope]:
    found: list[LexicalScope] = []
    for value in reader.values(thread) if thread else ():
        if isinstance(value, Foreign) and value.calls:
            found += graph.detached.get(value.calls[0], [])
        elif isinstance(value, Instance) and any(is_one_of("threads", base) for base in bases_of(value.of, reader)):
            found += [run for run in reader.member(value, "run") if isinstance(run, LexicalScope)]
    return found
